"""Wrappers for the system calls that only Linux has.

Where a call is missing, its wrapper reports that or does nothing, and the caller works without it.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import signal
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_uint, c_ulong, c_void_p
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from socket import socket

_IS_LINUX = sys.platform == "linux"
_libc = ctypes.CDLL(None, use_errno=True)
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP}
_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_STATX_MNT_IDS, _STX_MNT_ID = 0x1000 | 0x4000, slice(144, 152)
_MADV_HUGEPAGE = 14  # Some builds of Python lack `mmap.MADV_HUGEPAGE`.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_RENAME_NOREPLACE = 1
_PR_SET_CHILD_SUBREAPER = 36
_SYNC_FILE_RANGE_WAIT_BEFORE, _SYNC_FILE_RANGE_WRITE = 1, 2
_NFS_VERSIONS, _NFS_EXPORTS = "/proc/fs/nfsd/versions", "/var/lib/nfs/etab"
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_LOWER, _CAP_LEASE = 47, 3, 28
# A Python that was built against an old C library, as conda's are, lacks these constants.
_RWF_NOWAIT, _F_OFD_SETLK, _F_OFD_SETLKW = 8, 37, 38
_IPPROTO_TCP, _TCP_INFO, _TCPI_BYTES_RECEIVED = 6, 11, slice(128, 136)
_TCPI_MIN_RTT_US = slice(148, 152)

_FICLONE, _FS_IOC_FSGETXATTR, _FS_XFLAG_PROJINHERIT = 0x40049409, 0x801C581F, 0x200
_FSXATTR = struct.Struct("IIII12x")  # The flags come first, and the project id fourth.
_AT_SYMLINK_NOFOLLOW, _AT_STATX_FORCE_SYNC = 0x100, 0x2000
_STATX_CTIME, _STX_CTIME = 0x80, struct.Struct("96xqI")

Attributes = tuple[tuple[bytes, bytes], ...]


def _missing(*_: object) -> int:
    """Stand in for a function that the C library lacks, and fail as an unknown system call does."""
    ctypes.set_errno(errno.ENOSYS)
    return -1


def _bind(name: str, *argtypes: type, restype: type = c_int) -> Callable[..., int]:
    if not (_IS_LINUX and hasattr(_libc, name)):
        return _missing
    function = _libc[name]
    function.argtypes, function.restype = argtypes, restype
    return function


_renameat2 = _bind("renameat2", c_int, c_char_p, c_int, c_char_p, c_uint)
_mallopt = _bind("mallopt", c_int, c_int)
_prctl = _bind("prctl", c_int, c_ulong, c_ulong, c_ulong, c_ulong)
_syncfs = _bind("syncfs", c_int)
_fstatfs = _bind("fstatfs", c_int, c_char_p)
_statx = _bind("statx", c_int, c_char_p, c_int, c_uint, c_char_p)
_fallocate = _bind("fallocate64", c_int, c_int, c_int64, c_int64)
_sync_file_range = _bind("sync_file_range", c_int, c_int64, c_int64, c_uint)
_preadv2 = _bind("preadv64v2", c_int, c_void_p, c_int, c_int64, c_int)
_ONE_BYTE = ctypes.create_string_buffer(1)
_ONE_BYTE_VECTOR = (c_size_t * 2)(ctypes.addressof(_ONE_BYTE), 1)  # A struct iovec.
_inotify_init1 = _bind("inotify_init1", c_int)
_inotify_add_watch = _bind("inotify_add_watch", c_int, c_char_p, c_uint)
_inotify_rm_watch = _bind("inotify_rm_watch", c_int, c_int)
_name_to_handle_at = _bind("name_to_handle_at", c_int, c_char_p, c_char_p, c_void_p, c_int)
_memmem = _bind("memmem", c_char_p, c_size_t, c_char_p, c_size_t, restype=c_void_p)


def contains(text: bytes, part: bytes) -> bool:
    """Return `part in text`, using memmem, which is about four times faster on a log."""
    if _memmem is _missing or len(text) < 4096:
        return part in text
    return bool(_memmem(text, len(text), part, len(part)))


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, instead of returning it to the kernel at once.

    libzmq allocates a new buffer for every frame. By default each frame then pays for fresh pages,
    which takes a tenth of a transfer's time.
    """
    _mallopt(_M_MMAP_THRESHOLD, 4 << 20)
    _mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def prefer_huge_pages(memory: mmap.mmap) -> None:
    if _IS_LINUX:
        with suppress(OSError):
            memory.madvise(_MADV_HUGEPAGE)


def _checked(result: int) -> int:
    """Return a call's result, or raise its error if it failed."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _succeeded(result: int) -> bool:
    """Return True if a call worked, and False if it is unsupported. Raise any other error."""
    is_unsupported = result < 0 and ctypes.get_errno() in _UNSUPPORTED
    return not is_unsupported and _checked(result) == 0


def file_system_type(fd: int) -> int:
    """Return the file system's magic number from statfs, or 0 if it cannot be had."""
    statfs = ctypes.create_string_buffer(256)
    if _fstatfs(fd, statfs) != 0:
        return 0
    return ctypes.c_ulong.from_buffer(statfs).value & 0xFFFFFFFF


def mount_id(fd: int) -> int:
    """Return the id of the descriptor's mount, or 0. Before Linux 6.8, ids may be reused."""
    statx = ctypes.create_string_buffer(256)
    is_answered = _statx(fd, b"", _AT_EMPTY_PATH, _STATX_MNT_IDS, statx) == 0
    if is_answered and (found := int.from_bytes(statx.raw[_STX_MNT_ID], sys.byteorder)):
        return found
    mount, handle = c_int(0), ctypes.create_string_buffer(8)
    # This call fails because the handle's buffer is too small, but still sets the mount id.
    _name_to_handle_at(fd, b"", handle, ctypes.byref(mount), _AT_EMPTY_PATH)
    return mount.value


def rename_no_replace(old_dir: int | None, old: bytes, new_dir: int, new: bytes) -> bool:
    old_dir = _AT_FDCWD if old_dir is None else old_dir
    return _succeeded(_renameat2(old_dir, old, new_dir, new, _RENAME_NOREPLACE))


def syncfs_reports_errors() -> bool:
    """Whether syncfs exists and reports write errors, which it does from Linux 5.8."""
    release = tuple(int(n) for n in re.findall(r"\d+", os.uname().release)[:2])
    return _syncfs is not _missing and release >= (5, 8)


def syncfs(fd: int) -> None:
    _checked(_syncfs(fd))


def reserve(fd: int, size: int) -> bool:
    """Preallocate the file's blocks. Return False if the file system cannot.

    posix_fallocate is not used, because in that case it would write every block.
    """
    return _succeeded(_fallocate(fd, 0, 0, size))


def start_writeback(fd: int, offset: int, length: int) -> None:
    """Start writing a range to disk, to shorten a later fsync. This makes nothing durable."""
    _sync_file_range(fd, offset, length, _SYNC_FILE_RANGE_WRITE)


def read_ahead(fd: int, length: int) -> bool:
    """Start to read the file into the page cache. Return False if it is cached, or may be."""
    if _preadv2(fd, _ONE_BYTE_VECTOR, 1, 0, _RWF_NOWAIT) >= 0:
        return False
    if ctypes.get_errno() != errno.EAGAIN:  # The read that follows will report any real error.
        return False
    os.posix_fadvise(fd, 0, length, os.POSIX_FADV_WILLNEED)
    return True


def drop_clean_pages(fd: int) -> None:
    """Drop the file's clean pages from the cache, so that later reads show what is on disk.

    Pages whose write failed count as clean too.
    """
    if _IS_LINUX:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def set_direct(fd: int, direct: bool) -> bool:
    """Turn O_DIRECT on or off, and return whether that worked."""
    if _IS_LINUX:
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
            return True
    return False


def take_read_lease(fd: int) -> bool | None:
    """Take a read lease, which lasts until the descriptor is closed.

    Return True if it is granted, False if it is refused (as when the file has a writer), and None
    if this process may not ask for one. `filesystems.py` knows what each answer proves.
    """
    return _take_lease(fd, fcntl.F_RDLCK)


def _take_lease(fd: int, kind: int) -> bool | None:
    if not _IS_LINUX:
        return None
    try:
        # A writer's arrival raises a signal. The default one, SIGIO, would end this process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, kind)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@cache
def may_lease_any_file() -> bool:
    """Whether this process has CAP_LEASE."""
    with suppress(OSError), open("/proc/self/status") as status:
        effective = next((line.split()[1] for line in status if line.startswith("CapEff:")), "0")
        return bool(int(effective, 16) >> _CAP_LEASE & 1)
    return False


def nfs3_exports() -> list[bytes]:
    """Return the directories that are exported writable by NFSv3, which hides open files."""
    try:
        with open(_NFS_VERSIONS, "rb") as versions, open(_NFS_EXPORTS, "rb") as table:
            exports = [line.split() for line in table] if b"+3" in versions.read().split() else []
    except OSError:
        return []
    return [
        re.sub(rb"\\([0-3][0-7]{2})", lambda escape: bytes([int(escape[1], 8)]), fields[0])
        for fields in exports
        if len(fields) == 2 and re.search(rb"[(,]rw[,)]", fields[1])
    ]


@cache
def boot_id() -> str:
    """Return an id for this boot. Monotonic times can be compared only within one such id.

    Where the kernel gives none, the id is random and lasts for this process.
    """
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return os.urandom(16).hex()


def kernel_time_s() -> float:
    """Return the timestamp that a local file would get now. A process's own clock can be faked."""
    reader, writer = os.pipe()
    try:
        return os.fstat(reader).st_ctime_ns / 1e9 if _IS_LINUX else time.time()
    finally:
        os.close(reader)
        os.close(writer)


def check_may_unlink(directory: int, name: bytes) -> None:
    """Raise the error that unlinking this file or symlink would raise, and change nothing."""
    if _IS_LINUX:
        # Linux checks every permission for rmdir before it finds that the name is no directory.
        with suppress(NotADirectoryError):
            os.rmdir(name, dir_fd=directory)
    # NFS leaves the permission check to its server, which that rmdir never reaches.
    if not os.access(b".", os.W_OK | os.X_OK, dir_fd=directory):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def expose_mapped_writes(fd: int) -> None:
    """Start writeback, so that the next write through a mapping updates the file's times."""
    _sync_file_range(fd, 0, 0, _SYNC_FILE_RANGE_WAIT_BEFORE | _SYNC_FILE_RANGE_WRITE)


def stop_watching(fd: int) -> None:
    """Give up the lease on a descriptor that stays open, or whose duplicate does.

    Otherwise the lease would block a new writer.
    """
    if _IS_LINUX:
        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def is_write_lease_refused(fd: int) -> bool:
    """Whether a write lease is refused, as it is if another descriptor or mapping has the file.

    The answer is also False if this process may not ask for a lease.
    """
    is_granted = _take_lease(fd, fcntl.F_WRLCK)
    if is_granted:
        stop_watching(fd)
    return is_granted is False


def lock_byte(fd: int, kind: int, offset: int, wait: bool) -> bool:
    """Lock or unlock one byte of a file. Return False if another holder is in the way.

    `kind` is F_RDLCK, F_WRLCK or F_UNLCK. On Linux the lock belongs to the open file description,
    and on other systems to the process.
    """
    try:
        if _IS_LINUX:
            span = struct.pack("hhqqi4x", kind, os.SEEK_SET, offset, 1, 0)
            fcntl.fcntl(fd, _F_OFD_SETLKW if wait else _F_OFD_SETLK, span)
        else:
            how = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX}
            blocking = 0 if wait else fcntl.LOCK_NB
            fcntl.lockf(fd, how.get(kind, fcntl.LOCK_UN) | blocking, 1, offset)
    except (BlockingIOError, PermissionError):
        return False
    return True


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent exits, even of one that detached."""
    if _prctl is not _missing:
        _checked(_prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def keep_lease_capability_from_children() -> None:
    """Keep CAP_LEASE from the programs that this thread, or threads that it starts later, run."""
    _prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_LOWER, _CAP_LEASE, 0, 0)


IN_CAME = 0x100 | 0x80  # IN_CREATE and IN_MOVED_TO
IN_LEFT = 0x200 | 0x40  # IN_DELETE and IN_MOVED_FROM
IN_Q_OVERFLOW, IN_IGNORED, IN_ISDIR = 0x4000, 0x8000, 0x40000000
_IN_CHANGED = 0x2 | 0x4 | 0x8  # IN_MODIFY, IN_ATTRIB and IN_CLOSE_WRITE
_IN_ONLYDIR, _IN_DONT_FOLLOW, _IN_EXCL_UNLINK = 0x1000000, 0x2000000, 0x4000000
_INOTIFY_EVENT = struct.Struct("iIII")


class Inotify:
    """An inotify(7) instance, which reports changes in directories but not in their subtrees."""

    def __init__(self) -> None:
        self.fd = _checked(_inotify_init1(os.O_CLOEXEC))

    def close(self) -> None:
        os.close(self.fd)

    def add(self, directory: bytes, follow_symlink: bool) -> int:
        """Watch the directory, and return the watch descriptor."""
        mask = IN_CAME | IN_LEFT | _IN_CHANGED | _IN_ONLYDIR | _IN_EXCL_UNLINK
        mask |= 0 if follow_symlink else _IN_DONT_FOLLOW
        return _checked(_inotify_add_watch(self.fd, directory, mask))

    def remove(self, watch: int) -> None:
        """Stop a watch. Errors are ignored, since the kernel drops a deleted directory's watch."""
        _inotify_rm_watch(self.fd, watch)

    def read(self) -> list[tuple[int, int, bytes]]:
        """Wait for events, and return the watch, the mask and the name of each."""
        data, events, end = os.read(self.fd, 1 << 20), [], 0
        while end < len(data):
            watch, mask, _, length = _INOTIFY_EVENT.unpack_from(data, end)
            end += _INOTIFY_EVENT.size + length
            events.append((watch, mask, data[end - length : end].rstrip(b"\0")))
        return events


def children() -> list[int]:
    """Return the process ids of this process's children."""
    found, own = [], b"%d" % os.getpid()
    for name in filter(str.isdecimal, os.listdir("/proc") if _IS_LINUX else ()):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if file.read().rpartition(b")")[2].split()[1] == own:
                found.append(int(name))
    return found


def bytes_received(connection: "socket") -> int:
    return _tcp_info(connection, _TCPI_BYTES_RECEIVED)


def least_round_trip_s(connection: "socket") -> float:
    return _tcp_info(connection, _TCPI_MIN_RTT_US) / 1e6


def _tcp_info(connection: "socket", field: slice) -> int:
    info = connection.getsockopt(_IPPROTO_TCP, _TCP_INFO, 256) if _IS_LINUX else b""
    return int.from_bytes(info[field], sys.byteorder)


def short_path(fd: int) -> str | None:
    """Return a short path to the open file or directory, if /proc offers one."""
    return f"/proc/self/fd/{fd}" if _IS_LINUX and os.path.isdir("/proc/self/fd") else None


def writer_came(fd: int) -> bool:
    """Whether a writer has tried to open the file since its read lease was taken."""
    return fcntl.fcntl(fd, fcntl.F_GETLEASE) != fcntl.F_RDLCK


def read_attributes(file: int | bytes) -> Attributes:
    """Return the file's `user.*` extended attributes, sorted by name."""
    if not _IS_LINUX:
        return ()
    try:
        names = os.listxattr(file)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return ()
        raise
    if not names:
        return ()
    ours = sorted(os.fsencode(name) for name in names if name.startswith("user."))
    return tuple((name, os.getxattr(file, name)) for name in ours)


def default_acl(directory: int) -> bytes:
    if _IS_LINUX:
        with suppress(OSError):
            return os.getxattr(directory, "system.posix_acl_default")
    return b""


def set_access_acl(fd: int, acl: bytes) -> None:
    """Set the file's access ACL, or remove it if `acl` is empty."""
    if acl:
        os.setxattr(fd, "system.posix_acl_access", acl)
    else:
        os.removexattr(fd, "system.posix_acl_access")


def inherited_project(directory: int) -> int:
    """Return the quota project id that new files in the directory get, or 0."""
    if _IS_LINUX:
        with suppress(OSError):
            answer = fcntl.ioctl(directory, _FS_IOC_FSGETXATTR, bytes(_FSXATTR.size))
            flags, _, _, project = _FSXATTR.unpack(answer)
            return int(project) if flags & _FS_XFLAG_PROJINHERIT else 0
    return 0


def fresh_ctime_ns(directory: int, name: bytes) -> int:
    """Return the file's ctime. On a network mount this asks the server, and not a cache."""
    answer, flags = ctypes.create_string_buffer(256), _AT_SYMLINK_NOFOLLOW | _AT_STATX_FORCE_SYNC
    if _statx(directory, name, flags, _STATX_CTIME, answer) != 0:
        return os.lstat(name, dir_fd=directory).st_ctime_ns
    seconds, nanoseconds = _STX_CTIME.unpack_from(answer)
    return int(seconds * 10**9 + nanoseconds)


def clone(source: int, target: int) -> bool:
    """Make the target a reflink of the source. Return False if the file system cannot."""
    if _IS_LINUX:
        with suppress(OSError):
            fcntl.ioctl(target, _FICLONE, source)
            return True
    return False


def write_attributes(fd: int, attributes: Attributes) -> None:
    if attributes and not _IS_LINUX:
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
    for name, value in attributes:
        os.setxattr(fd, name, value)
