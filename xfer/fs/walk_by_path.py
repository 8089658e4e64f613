"""Walk and remove directory trees of any depth, by path. Symlinks inside a tree are not followed.

Before Python 3.13, `os.walk`, `Path.rglob` or `shutil.rmtree` recurse once for each level, and so
fail on a deep tree. `walk_by_descriptor.py` does the same jobs by descriptor.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from xfer.base.errors import XferError
from xfer.fs import durable, walk_by_descriptor

_Entry = os.DirEntry[str]


def walk(top: str | Path, enters: Callable[[_Entry], bool] = lambda _: True) -> Iterator[_Entry]:
    """Yield every entry below `top`, in no fixed order. Raises OSError.

    The walk descends only into the directories for which `enters` is true.
    """
    pending = [os.fspath(top)]
    while pending:
        with os.scandir(pending.pop()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False) and enters(entry):
                    pending.append(entry.path)


def remove(top: str | Path) -> None:
    """Delete the directory and its contents, with no more descriptors for a deeper tree."""
    parent, name = os.path.split(os.fsencode(os.path.abspath(top)))
    with durable.opened(parent, durable.DIRECTORY) as directory:
        walk_by_descriptor.remove(directory, name)


def discard(top: str | Path) -> None:
    """Like `remove`, but ignore errors. Use this for a tree that does no harm if it stays."""
    with suppress(OSError, XferError):
        remove(top)
