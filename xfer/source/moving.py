"""`after = { move = DIR }`: move a released original there, overwriting nothing."""

import errno
import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xfer import durable, linux
from xfer.paths import CARRIED_MODE


def move(
    directory: int, private: bytes, target: bytes, read: os.stat_result, check: Callable[[], None]
) -> None:
    """`check` raises if the original has changed, as it may while it is copied."""
    parent, name = os.path.split(target)
    durable.make_directories(Path(os.fsdecode(parent)))
    with durable.opened(parent, durable.DIRECTORY) as there:
        try:
            durable.rename_to_free_name((directory, private), there, name)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy(directory, private, there, name, read)
            check()
            os.unlink(private, dir_fd=directory)
        else:
            with suppress(OSError):  # It is in one of its two places, whatever happens.
                durable.sync(there)


def clear_up(private: bytes, target: bytes) -> None:
    """Remove what a crash left of a copy to another file system."""
    with suppress(OSError):
        os.unlink(os.path.join(os.path.dirname(target), private))


def _copy(directory: int, private: bytes, there: int, name: bytes, read: os.stat_result) -> None:
    """To another file system. It shows there only when whole and synced."""
    try:
        if stat.S_ISLNK(read.st_mode):
            os.symlink(os.readlink(private, dir_fd=directory), private, dir_fd=there)
        else:
            with (
                open(os.open(private, durable.READ, dir_fd=directory), "rb") as source,
                open(os.open(private, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=there), "wb") as copy,
            ):
                shutil.copyfileobj(source, copy, 1 << 20)
                copy.flush()
                linux.write_attributes(copy.fileno(), linux.read_attributes(source.fileno()))
                os.fchmod(copy.fileno(), read.st_mode & CARRIED_MODE["file"])
                os.utime(copy.fileno(), ns=(time.time_ns(), read.st_mtime_ns))
                durable.sync(copy.fileno())
        durable.rename_to_free_name((there, private), there, name)
    except OSError:
        with suppress(OSError):
            os.unlink(private, dir_fd=there)
        raise
    durable.sync(there)
