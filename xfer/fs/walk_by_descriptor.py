"""List or remove a tree of any depth, with no recursion and only one directory open at a time."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from xfer.base.errors import XferError, show
from xfer.fs import durable

SUBDIRECTORY = durable.DIRECTORY | os.O_NOFOLLOW
_REMOVAL_TRIES = 8


class DirectoryListing(Struct):
    """The entries of one directory. `fd` is valid only until the walk moves on."""

    fd: int
    # Relative to the top of the walk. It ends with a slash, but is empty for the top itself.
    path: bytes
    files: list[bytes]  # Every entry that is not a directory.
    directories: list[bytes]


class _Visit(Struct):
    listing: DirectoryListing
    status: os.stat_result
    unvisited: list[bytes]


def walk(parent: int, top: bytes, unlocks: bool = False) -> Iterator[DirectoryListing]:
    """Yield a listing of each directory in the tree, children before their parent.

    With `unlocks`, each directory's owner is first given full permissions on it.
    """
    fd = _open(parent, top, unlocks)
    try:
        visits = [_visit(fd, b"")]
        while visits:
            visit = visits[-1]
            if visit.unvisited:
                name = visit.unvisited.pop()
                fd, outer = _open(fd, name, unlocks), fd
                os.close(outer)
                visits.append(_visit(fd, visit.listing.path + name + b"/"))
                continue
            visit.listing.fd = fd
            yield visits.pop().listing
            if visits:
                fd, inner = os.open(b"..", SUBDIRECTORY, dir_fd=fd), fd
                os.close(inner)
                if not os.path.samestat(os.fstat(fd), visits[-1].status):
                    raise XferError(f"a directory in {show(top)} was moved while it was read")
    finally:
        os.close(fd)


def remove(parent: int, name: bytes) -> None:
    """Remove the file or the whole tree with that name, if there is one. Follow no symlink."""
    for tries_left in reversed(range(_REMOVAL_TRIES)):
        try:
            _remove(parent, name)
            return
        except OSError as error:
            if not os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
                return
            # Try again, because a worker that is still writing a late piece may have added or
            # removed a file meanwhile.
            if not tries_left or error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                raise


def _remove(parent: int, name: bytes) -> None:
    if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
        os.unlink(name, dir_fd=parent)
        return
    for listing in walk(parent, name, unlocks=True):
        for file in listing.files:
            os.unlink(file, dir_fd=listing.fd)
        for directory in listing.directories:
            os.rmdir(directory, dir_fd=listing.fd)
    os.rmdir(name, dir_fd=parent)


def _open(parent: int, name: bytes, unlocks: bool) -> int:
    if unlocks:
        mode = os.lstat(name, dir_fd=parent).st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            # Another user's directory cannot be changed, but may be accessible anyway.
            with suppress(PermissionError):
                os.chmod(name, stat.S_IRWXU, dir_fd=parent)
    return os.open(name, SUBDIRECTORY, dir_fd=parent)


def _visit(fd: int, path: bytes) -> _Visit:
    listing = DirectoryListing(fd, path, [], [])
    with os.scandir(fd) as entries:
        for entry in entries:
            names = listing.directories if entry.is_dir(follow_symlinks=False) else listing.files
            names.append(os.fsencode(entry.name))
    return _Visit(listing, os.fstat(fd), list(listing.directories))
