"""Walk and remove directory trees of any depth. No symlink inside a tree is followed.

Before Python 3.13, `os.walk`, `Path.rglob` or `shutil.rmtree` recurse once for each level.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from xfer.base.errors import XferError
from xfer.fs import durable, tree_walk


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
    parent, name = os.path.split(os.fsencode(os.path.abspath(top)))
    with durable.opened(parent, durable.DIRECTORY) as directory:
        tree_walk.remove(directory, name)


def discard(top: str | Path) -> None:
    """As `remove`, for a tree that may be missing, and that does no harm if it stays."""
    with suppress(OSError, XferError):
        remove(top)
