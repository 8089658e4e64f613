"""Durable writes: the only module that syncs, and the renames that must survive a crash.

Never retry a file's failed fsync, because Linux may have marked its dirty pages clean. The caller
must write the data again, or give the file up. A directory's fsync may be retried: names go through
the journal, and a file system that cannot write its journal fails every later sync too.
"""

import errno
import fcntl
import itertools
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

import xxhash

from xfer.base.errors import bare
from xfer.fs import filesystems, linux

DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
# O_NONBLOCK keeps the open from hanging if a FIFO has taken the file's place.
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_NAME_BYTES = 255
_OWN_PREFIX = b".xfer-"
_PAGE = 4096
_LARGE_BYTES = 4 << 20
_FEW = 16  # Up to this many files, one fsync each is faster than one syncfs.
_MOST_HELD = 128  # The limit on descriptors that all barriers keep open for a later fsync.
# A directory whose sync fails in these ways is not one that xfer can have changed.
_NOT_OURS = (errno.EACCES, errno.EINVAL, errno.EROFS)
_FULL_FSYNC = getattr(fcntl, "F_FULLFSYNC", None)  # On macOS, fsync stops at the drive's cache.

_Buffer = bytes | memoryview
_Place = tuple[int, bytes]  # A directory's descriptor, and a name in that directory.
# The device and inode of each directory whose whole path is known to be durable.
_Rooted = set[tuple[int, int]]


@contextmanager
def opened(
    path: bytes | Path, flags: int, mode: int = 0o666, dir_fd: int | None = None
) -> Iterator[int]:
    fd = os.open(path, flags, mode, dir_fd=dir_fd)
    try:
        yield fd
    finally:
        os.close(fd)


def sync(fd: int) -> None:
    if _FULL_FSYNC is None:
        os.fsync(fd)
    else:
        fcntl.fcntl(fd, _FULL_FSYNC)


def sync_path(path: bytes | Path) -> None:
    with opened(path, os.O_RDONLY) as fd:
        sync(fd)


def write_at(fd: int, data: _Buffer, offset: int) -> None:
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, memoryview(data)[written:], offset + written)


def write_large(fd: int, payload: memoryview, offset: int) -> None:
    """Write with O_DIRECT if possible, which saves a copy and leaves fsync little to do."""
    written = 0
    if linux.set_direct(fd, True):
        try:
            written = os.pwrite(fd, payload[: len(payload) // _PAGE * _PAGE], offset)
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL means misalignment, so write normally below.
                raise
        linux.set_direct(fd, False)
    if written < len(payload):
        write_at(fd, payload[written:], offset + written)
        linux.start_writeback(fd, offset + written, len(payload) - written)


def read_at(fd: int, buffer: memoryview, offset: int) -> bool:
    """Fill the buffer from the offset. Return False if the file ends first."""
    filled = 0
    while filled < len(buffer):
        count = os.preadv(fd, [buffer[filled:] if filled else buffer], offset + filled)
        if not count:
            return False
        filled += count
    return True


def make_directories(path: Path, mode: int = 0o777) -> None:
    """Make the directory and its missing parents durably. `mode` applies only to the last.

    Each directory's name is synced before the next is made. After a crash, only the deepest one
    that exists can be unsynced, so its parent is synced first.
    """
    missing, deepest = [], path
    while not deepest.is_dir() and deepest != deepest.parent:
        missing.append(deepest)
        deepest = deepest.parent
    try:
        sync_path(deepest.parent)
    except OSError as error:
        if error.errno not in _NOT_OURS:
            raise
    for directory in reversed(missing):
        directory.mkdir(mode if directory is path else 0o777, exist_ok=True)
        sync_path(directory.parent)


def write_file(
    path: Path, data: _Buffer, mode: int = 0o666, replace: bool = True, synced: bool = True
) -> None:
    """Write a file under a temporary name and rename it, so that it appears whole or not at all.

    Without `synced`, that promise does not survive a power loss. Without `replace`, an existing
    file raises FileExistsError.
    """
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        with opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) as fd:
            if synced and len(data) > _LARGE_BYTES:
                write_large(fd, memoryview(data), 0)
            else:
                write_at(fd, data, 0)
            if synced:
                sync(fd)
        if replace:
            os.rename(draft, path)
        else:
            rename_new(None, bytes(draft), None, bytes(path))
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if synced:
        sync_path(path.parent)


def replace(old: Path, new: Path) -> None:
    """Rename, overwriting any file at `new`, and sync both directories."""
    os.rename(old, new)
    for parent in dict.fromkeys((new.parent, old.parent)):
        sync_path(parent)


def rename_new(
    old_dir: int | None, old: bytes, new_dir: int | None, new: bytes, rooted: _Rooted | None = None
) -> None:
    """Rename, but raise FileExistsError rather than overwrite.

    Some file systems need a link and an unlink for that, with syncs in between. `rooted` is a cache
    that saves most of those syncs, and this call adds to it.
    """
    if new_dir is None or b"/" in new:
        parent, name = os.path.split(new)
        with opened(parent or b".", DIRECTORY, dir_fd=new_dir) as directory:
            if (old_dir, os.path.dirname(old)) == (new_dir, parent):
                old_dir, old = directory, os.path.basename(old)
            rename_new(old_dir, old, directory, name, rooted)
    elif not filesystems.rename_no_replace(old_dir, old, new_dir, new):
        _rename_by_link(old_dir, old, new_dir, new, set() if rooted is None else rooted)


def _rename_by_link(
    old_dir: int | None, old: bytes, new_dir: int, new: bytes, rooted: _Rooted
) -> None:
    linked = os.lstat(old, dir_fd=old_dir)
    try:
        os.link(old, new, src_dir_fd=old_dir, dst_dir_fd=new_dir, follow_symlinks=False)
    except FileExistsError:
        if not os.path.samestat(linked, os.lstat(new, dir_fd=new_dir)):
            raise  # If both are one file, an interrupted earlier attempt made the link.
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP):
            raise
        # This file system has no hard links either, as on FAT. All that can be done is to check
        # that the name is free just before the rename.
        with suppress(FileNotFoundError):
            os.lstat(new, dir_fd=new_dir)
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        os.rename(old, new, src_dir_fd=old_dir, dst_dir_fd=new_dir)
        return
    is_beside = old_dir == new_dir and b"/" not in old
    # Sync before the unlink. Otherwise a power loss could keep the unlink, but lose the link or a
    # new directory above it.
    if not filesystems.keeps_order(new_dir):
        sync(new_dir)
        if not is_beside:
            _sync_above(new_dir, rooted)
    # Another program may rename its own file onto the old name at any moment, and that file must
    # not be unlinked. Names that only xfer uses are safe from that.
    if is_beside and not _is_own(old):
        _unlink_if_linked(new_dir, old, linked)
    else:
        os.unlink(old, dir_fd=old_dir)


def _unlink_if_linked(directory: int, name: bytes, linked: os.stat_result) -> None:
    """Remove the old name, unless another file has taken it since the link was made."""
    private = _renaming_name(name)
    finish_rename(directory, name)
    take_away(directory, name, private)
    if os.path.samestat(os.lstat(private, dir_fd=directory), linked):
        os.unlink(private, dir_fd=directory)
    else:
        rename_to_free_name((directory, private), directory, name)


def finish_rename(directory: int, name: bytes) -> None:
    """Clean up if a crash interrupted a rename, by link and unlink, of the file with this name."""
    private = _renaming_name(name)
    with suppress(FileNotFoundError):
        if os.lstat(private, dir_fd=directory).st_nlink > 1:
            os.unlink(private, dir_fd=directory)
        else:  # This is the only link, and may be another program's file, so put it back.
            rename_to_free_name((directory, private), directory, name)


def _is_own(name: bytes) -> bool:
    return name.startswith(_OWN_PREFIX) or (name.startswith(b".") and name.endswith(b".draft"))


def _renaming_name(name: bytes) -> bytes:
    return b"%brenaming-%b" % (_OWN_PREFIX, xxhash.xxh3_64_hexdigest(name).encode())


def _sync_above(directory: int, rooted: _Rooted) -> None:
    """Sync each ancestor of the directory, and add the directories passed to `rooted`.

    The climb stops at a directory in `rooted`, at the top of the file system, or where permission
    is denied.
    """
    here, climbed = Descriptor(os.dup(directory)), []
    with suppress(PermissionError):
        while True:
            status, above = os.fstat(here.fd), os.stat(b"..", dir_fd=here.fd)
            is_top = status.st_dev != above.st_dev or status.st_ino == above.st_ino
            if is_top or (status.st_dev, status.st_ino) in rooted:
                break
            climbed.append((status.st_dev, status.st_ino))
            here = Descriptor(os.open(b"..", DIRECTORY, dir_fd=here.fd))
            sync(here.fd)
    rooted.update(climbed)


def rename_to_free_name(
    what: _Place, directory: int, name: bytes, first: int = 0, rooted: _Rooted | None = None
) -> bytes:
    """Rename `what` into the directory, and return the name that it got.

    That is `name` if free, or else the first free `NAME.~N~`, shortened to fit. With `first=1`,
    `name` itself is never used.
    """
    for number in itertools.count(first):
        suffix = b".~%d~" % number if number else b""
        stem = name[: _NAME_BYTES - len(suffix)]
        while stem != name and len(stem) > 1 and name[len(stem)] & 0xC0 == 0x80:
            stem = stem[:-1]  # Do not cut in the middle of a UTF-8 character.
        with suppress(FileExistsError):
            rename_new(*what, directory, stem + suffix, rooted)
            break
    return stem + suffix


def take_away(directory: int, name: bytes, private: bytes) -> None:
    """Atomically rename whichever file has `name` to `private`, a name that only xfer uses.

    Unlike link and unlink, this cannot destroy a file that is renamed onto `name` meanwhile.
    """
    os.rename(name, private, src_dir_fd=directory, dst_dir_fd=directory)


class Descriptor:
    """Owns a file descriptor, and closes it when the last reference goes.

    A worker that holds a reference therefore never uses a closed descriptor.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd).atexit = False


class SyncBarrier(Descriptor):
    """Collects files and directories of one file system, and makes them durable together.

    A few are synced one by one, and many with one syncfs. Create the barrier before the writes,
    because syncfs reports only the errors that came after its descriptor was opened.
    """

    _serials = itertools.count()
    _all_held: ClassVar["weakref.WeakSet[Descriptor]"] = weakref.WeakSet()

    def __init__(self, directory: int, expected: int = 0) -> None:
        super().__init__(os.open(".", DIRECTORY, dir_fd=directory))
        self._serial = next(self._serials)
        self._can_syncfs = filesystems.can_syncfs(self.fd)
        self._needs_syncfs = self._can_syncfs and expected > _FEW
        self._held: list[Descriptor] = []
        self._error: OSError | None = None

    def add(self, fd: int) -> None:
        """Include a file or directory, after its last change. `wait` raises any failure."""
        if self._needs_syncfs:
            return
        try:
            if len(self._all_held) < _MOST_HELD:
                self._held.append(Descriptor(os.dup(fd)))
                self._all_held.add(self._held[-1])
            elif self._can_syncfs:
                self._needs_syncfs = True
            else:
                sync(fd)
        except OSError as error:
            self._error = bare(error)

    @staticmethod
    def wait(*barriers: "SyncBarrier") -> None:
        """Make all that was added to the barriers durable. They must be of one file system."""
        held = [descriptor for barrier in barriers for descriptor in barrier._held]
        for barrier in barriers:
            barrier._held = []
        if error := next((barrier._error for barrier in barriers if barrier._error), None):
            raise error
        oldest = min(barriers, key=lambda barrier: barrier._serial)
        is_many = len(held) > _FEW or any(barrier._needs_syncfs for barrier in barriers)
        if is_many and oldest._can_syncfs:
            linux.syncfs(oldest.fd)
        else:
            for descriptor in held:
                sync(descriptor.fd)


class NoLock(OSError):
    """The file system has no flock, or none for a descriptor that was opened in this mode."""


def lock(fd: int, kind: int) -> bool:
    """Take an flock until the descriptor is closed. Return False if another process holds it."""
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in (errno.EBADF, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise NoLock(error.errno, error.strerror) from None
        raise
    return True
