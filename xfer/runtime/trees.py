"""Walk and remove directory trees of any depth. No symlink inside a tree is followed.

Before Python 3.13, `os.walk`, `Path.rglob` or `shutil.rmtree` recurse once for each level.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from xfer import durable
from xfer.errors import XferError, show


def walk(
    top: str | Path, enters: Callable[[os.DirEntry[str]], bool] = lambda _: True
) -> Iterator[os.DirEntry[str]]:
    """Yield everything below the directory, in no fixed order. Raises OSError."""
    pending = [os.fspath(top)]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False) and enters(entry):
                    pending.append(entry.path)


def remove(top: str | Path) -> None:
    """Delete the directory with all that is in it. One descriptor is open, whatever the depth."""
    flags = durable.DIRECTORY | os.O_NOFOLLOW
    here = durable.Descriptor(os.open(top, flags))
    # For each level that is entered: its status, and the subdirectories that it still has.
    levels = [(os.fstat(here.fd), _remove_files(here.fd))]
    while len(levels) > 1 or levels[0][1]:
        if subdirectories := levels[-1][1]:
            here = durable.Descriptor(os.open(subdirectories[-1], flags, dir_fd=here.fd))
            levels.append((os.fstat(here.fd), _remove_files(here.fd)))
            continue
        levels.pop()
        here = durable.Descriptor(os.open("..", flags, dir_fd=here.fd))
        status, subdirectories = levels[-1]
        if not os.path.samestat(status, os.fstat(here.fd)):
            raise XferError(f"a directory in {show(top)} was moved while it was being deleted.")
        os.rmdir(subdirectories.pop(), dir_fd=here.fd)
    os.rmdir(top)


def discard(top: str | Path) -> None:
    """As `remove`, for a tree that may be missing, and that does no harm if it stays."""
    with suppress(OSError, XferError):
        remove(top)


def _remove_files(directory: int) -> list[str]:
    """Return the names of the subdirectories, which are all that is left."""
    subdirectories = []
    for entry in list(os.scandir(directory)):
        if entry.is_dir(follow_symlinks=False):
            subdirectories.append(entry.name)
        else:
            with suppress(FileNotFoundError):
                os.unlink(entry.name, dir_fd=directory)
    return subdirectories
