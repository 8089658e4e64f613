"""Lock an original for freeing, and foresee the locks and permissions that would prevent it."""

import fcntl
import os
from contextlib import suppress

from xfer.base.errors import XferError, cause, show
from xfer.fs import durable, filesystems, linux
from xfer.origin.originals import Original, ancestors

HAS_A_WRITER = "a writer has it open; run again when that is done"


def lock_out_others(directory: int, name: bytes, fd: int) -> bool:
    """Lock the file, or raise if another process has. Return False if our lock is not exclusive."""
    try:
        is_unlocked, is_exclusive = durable.lock(fd, fcntl.LOCK_EX), True
    except durable.NoLock:
        is_unlocked, is_exclusive = _is_unlocked(directory, name, fd), False
    if not is_unlocked:
        raise XferError("another process has it locked; run again when that is done")
    return is_exclusive


def _is_unlocked(directory: int, name: bytes, fd: int) -> bool:
    """NFS gives an exclusive lock only to a descriptor that is open for writing."""
    try:
        if not durable.lock(fd, fcntl.LOCK_SH):
            return False
        fcntl.flock(fd, fcntl.LOCK_UN)
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        with durable.opened(name, flags, dir_fd=directory) as writable:
            return durable.lock(writable, fcntl.LOCK_EX)
    except OSError:
        # Locks are unsupported, or we cannot open it for writing and nobody has an exclusive lock.
        return True


def why_not_freed(original: Original, move_to: bytes) -> str:
    """Why freeing the original would fail now, as far as that shows without reading it, or ""."""
    parent, name = os.path.split(original.source)
    try:
        with durable.opened(parent, durable.DIRECTORY) as directory:
            linux.check_may_unlink(directory, name)
            if original.kind == "file":
                with durable.opened(name, durable.READ, dir_fd=directory) as fd:
                    lock_out_others(directory, name, fd)
                    if filesystems.has_writer(fd):
                        raise XferError(HAS_A_WRITER)
        if move_to:
            _check_target(original, os.path.join(move_to, original.path))
    except FileNotFoundError:
        pass
    except (OSError, XferError) as error:
        return cause(error)
    return ""


def _check_target(original: Original, target: bytes) -> None:
    nearest = next(filter(os.path.lexists, ancestors(target)))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        raise XferError(f"cannot write in {show(nearest)}")
    if os.stat(nearest).st_dev != os.lstat(original.source).st_dev:
        with suppress(OSError):
            disk = os.statvfs(nearest)
            if disk.f_bavail * disk.f_frsize < min(original.size, original.status.st_blocks * 512):
                raise XferError(f"there is no room for it in {show(nearest)}")
