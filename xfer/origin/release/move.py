"""Move a released original to the directory of `after = { move = DIR }`, overwriting nothing."""

import errno
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xfer.fs import durable, linux, sparse
from xfer.fs.paths import CARRIED_MODE
from xfer.origin.release.inode_lock import InodeLock

_STRIDE = 4 << 20


class MoveChecks(NamedTuple):
    """The original may change while it is copied. Each of these raises if it has."""

    original: Callable[[], None]
    copy: Callable[[int], None]  # Gets the descriptor of the finished copy.


def move(
    directory: int, private: bytes, target: bytes, read: os.stat_result, checks: MoveChecks
) -> None:
    parent, name = os.path.split(target)
    durable.make_directories(Path(os.fsdecode(parent)))
    with durable.opened(parent, durable.DIRECTORY) as there:
        try:
            _rename((directory, private), there, name)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy((directory, private), there, name, read, checks)
            checks.original()
            os.unlink(private, dir_fd=directory)
        else:
            with suppress(OSError):  # After a crash the file is in one place or the other.
                durable.sync(there)


def clear_up(private: bytes, target: bytes) -> None:
    """Remove what a crash left of a copy to another file system."""
    with suppress(OSError):
        os.unlink(os.path.join(os.path.dirname(target), private))


def _rename(source: tuple[int, bytes], there: int, name: bytes) -> None:
    """Locked, because on FAT a check that the name is free and the rename are separate calls."""
    status = os.fstat(there)
    identity = status.st_dev, status.st_ino
    with InodeLock("target", *identity):
        durable.rename_to_free_name(source, there, name, rooted={identity})


def _copy(
    source: tuple[int, bytes], there: int, name: bytes, read: os.stat_result, checks: MoveChecks
) -> None:
    """Copy to another file system. The copy gets its name once it is whole, synced and checked."""
    directory, private = source
    with suppress(FileNotFoundError):
        os.unlink(private, dir_fd=there)
    try:
        if stat.S_ISLNK(read.st_mode):
            os.symlink(os.readlink(private, dir_fd=directory), private, dir_fd=there)
        else:
            with (
                durable.opened(private, durable.READ, dir_fd=directory) as original,
                durable.opened(private, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, there) as copy,
            ):
                _copy_content(original, copy, read.st_size, checks)
                linux.write_attributes(copy, linux.read_attributes(original))
                os.fchmod(copy, read.st_mode & CARRIED_MODE["file"])
                os.utime(copy, ns=(time.time_ns(), read.st_mtime_ns))
                durable.sync(copy)
                checks.copy(copy)
        checks.original()
        _rename((there, private), there, name)
    except Exception:
        with suppress(OSError):
            os.unlink(private, dir_fd=there)
        raise
    durable.sync(there)


def _copy_content(original: int, copy: int, size: int, checks: MoveChecks) -> None:
    """Checks after each stride, so that a new writer does not wait long for our lease."""
    for start, end, is_hole in sparse.spans(original, 0, size):
        if not is_hole:
            for offset in range(start, end, _STRIDE):
                data = os.pread(original, min(_STRIDE, end - offset), offset)
                durable.write_at(copy, data, offset)
                checks.original()
    os.ftruncate(copy, size)
