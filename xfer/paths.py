"""The rules for paths inside an inbox, and how a file is known to be unchanged."""

import os
import re
import stat
from typing import Literal

from bus.names import ID
from xfer.errors import XferError

STAGING = b".xfer"  # In an inbox. It also marks the directory as one.
MARKER = b"id"  # In the staging directory: tells this inbox from every other.
PATH_LIMIT = 4096
IN_OWN_INBOX = "it lies in, or contains, the very inbox that it would go to; choose another"
_FORBIDDEN = {b"", b".", b"..", STAGING}

# The name that an original has for a moment before it is unlinked.
is_private = re.compile(rf"\.xfer-deleting-({ID})-(\d+)".encode()).fullmatch

Fingerprint = tuple[int, int, int, int]
Kind = Literal["file", "directory", "symlink"]
KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
# Setuid and setgid files would run as the sink's user.
CARRIED_MODE: dict[Kind, int] = {"file": 0o1777, "directory": 0o3777, "symlink": 0}


def fingerprint(status: os.stat_result) -> Fingerprint:
    """Ends with ctime, which nobody can set back, and which our own renames move too.

    The device is left out, because its number may differ after a reboot.
    """
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def has_holes(status: os.stat_result) -> bool:
    return status.st_blocks * 512 + 4096 <= status.st_size


def status_text(status: os.stat_result) -> str:
    """For the log: the fingerprint, the mode, and whether there are holes."""
    return "%d:%d:%d:%d:%o:%d" % (*fingerprint(status), status.st_mode, has_holes(status))  # noqa: UP031


def status_from(text: str) -> os.stat_result:
    inode, size, mtime_ns, ctime_ns, mode, holes = text.split(":")
    blocks = 0 if holes == "1" else int(size) // 512 + 1
    more = {"st_mtime_ns": int(mtime_ns), "st_ctime_ns": int(ctime_ns), "st_blocks": blocks}
    return os.stat_result((int(mode, 8), int(inode), 0, 1, 0, 0, int(size), 0, 0, 0), more)


def check_path(path: bytes) -> None:
    """Raise unless the path stays inside an inbox and out of its staging directory."""
    if len(path) > PATH_LIMIT:
        raise XferError(f"the path is past the limit of {PATH_LIMIT:,} bytes")
    # Lowered, because some file systems ignore case.
    if not _FORBIDDEN.isdisjoint(path.lower().split(b"/")) or 0 in path:
        raise XferError("the path must be relative, and have no part '..', '.' or '.xfer'")


def lies_in(path: bytes, directory: bytes) -> bool:
    """For paths already resolved. A directory lies in itself."""
    return (path + b"/").startswith(directory.rstrip(b"/") + b"/")


def marker_of(inbox: bytes) -> str | None:
    """The id of the inbox at this path, if there is one."""
    try:
        fd = os.open(b"/".join((inbox, STAGING, MARKER)), os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(fd, 64).decode("latin-1").strip()
        finally:
            os.close(fd)
    except (OSError, ValueError):
        return None
