"""Rules for paths inside an inbox, and the fingerprint that shows a file to be unchanged."""

import os
import re
import stat
from contextlib import suppress
from typing import Literal

from bus.names import ID
from xfer.base.errors import XferError
from xfer.fs import durable

# The staging directory in an inbox. Its presence also marks a directory as an inbox.
STAGING = b".xfer"
MARKER = b"id"  # A file in the staging directory, which holds the inbox's unique id.
PATH_LIMIT = 4096
IN_OWN_INBOX = "it lies in, or contains, the very inbox that it would go to; choose another"
_KERNEL_TICK_NS = 10_000_000
_FORBIDDEN = {b"", b".", b"..", STAGING}

# Matches the temporary name that an original gets just before it is unlinked.
is_private = re.compile(rf"\.xfer-deleting-({ID})-(\d+)".encode()).fullmatch

Fingerprint = tuple[int, int, int, int]
Kind = Literal["file", "directory", "symlink"]
KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
# The mode bits that are sent. Setuid and setgid are dropped from files, which would otherwise run
# as the sink's user.
CARRIED_MODE: dict[Kind, int] = {"file": 0o1777, "directory": 0o3777, "symlink": 0}


def fingerprint(status: os.stat_result) -> Fingerprint:
    """Return the inode, size, mtime and ctime, which together identify one version of a file.

    No program can set ctime back, but xfer's own renames change it too. The device is left out,
    because its number may differ after a reboot.
    """
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def fingerprint_ignoring_ctime(status: os.stat_result) -> tuple[int, int, int]:
    """The part of the fingerprint that stays the same when a file is renamed or linked to."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def size_and_mtime(status: os.stat_result) -> tuple[int, int]:
    """The part of the fingerprint that also stays the same in a copy that keeps times."""
    return status.st_size, status.st_mtime_ns


def tick_of(time_ns: int) -> int:
    """Return the span, in nanoseconds, in which later writes may get this same timestamp.

    The resolution is guessed from the timestamp. Some file systems keep only whole seconds, and FAT
    only even ones.
    """
    step_ns = next(step for step in (2 * 10**9, 10**9, 10**7, 1) if time_ns % step == 0)
    return step_ns + _KERNEL_TICK_NS


def has_few_blocks(status: os.stat_result) -> bool:
    """Whether the file uses fewer blocks than its size needs: it has holes, or is compressed."""
    return status.st_blocks * 512 + 4096 <= status.st_size


def status_text(status: os.stat_result) -> str:
    """Encode the fingerprint, the mode and `has_few_blocks` as the log stores them."""
    return "%d:%d:%d:%d:%o:%d" % (*fingerprint(status), status.st_mode, has_few_blocks(status))  # noqa: UP031


def status_from(text: str) -> os.stat_result:
    """Decode `status_text`. Fields that the text lacks get placeholder values."""
    inode, size, mtime_ns, ctime_ns, mode, holes = text.split(":")
    blocks = 0 if holes == "1" else int(size) // 512 + 1
    more = {"st_mtime_ns": int(mtime_ns), "st_ctime_ns": int(ctime_ns), "st_blocks": blocks}
    return os.stat_result((int(mode, 8), int(inode), 0, 1, 0, 0, int(size), 0, 0, 0), more)


def check_path(path: bytes) -> None:
    """Raise unless the path stays inside an inbox and out of its staging directory."""
    if len(path) > PATH_LIMIT:
        raise XferError(f"the path is past the limit of {PATH_LIMIT:,} bytes")
    # Compare in lower case, because some file systems ignore case.
    if not _FORBIDDEN.isdisjoint(path.lower().split(b"/")) or 0 in path:
        raise XferError("the path must be relative, and have no part '..', '.' or '.xfer'")


def lies_in(path: bytes, directory: bytes) -> bool:
    """Whether the path is the directory or lies below it. Both must be resolved already."""
    return (path + b"/").startswith(directory.rstrip(b"/") + b"/")


def is_gone(path: bytes) -> bool:
    """Whether the path is known not to exist. After any other error the answer is False."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def marker_of(inbox: bytes) -> str | None:
    """Return the id of the inbox at this path, or None if there is no inbox."""
    marker = b"/".join((inbox, STAGING, MARKER))
    with suppress(OSError, ValueError), durable.opened(marker, os.O_RDONLY | os.O_NONBLOCK) as fd:
        return os.read(fd, 64).decode("latin-1").strip()
    return None
