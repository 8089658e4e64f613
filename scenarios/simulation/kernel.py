"""The system calls that xfer makes, on simulated volumes, with Python's names and signatures."""

import errno
import fcntl
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

from scenarios.simulation.volume import Change, Clock, Inode, Slot, Volume, error

_CALL_NS = 20_000
_BLOCK = 512
_EXT4, _LUSTRE = 0xEF53, 0x0BD00BD0

AnyPath = str | bytes | os.PathLike[str]


class Killed(BaseException):
    """Unwinds the stack of a process that has been killed. Its later calls all raise this too."""


class Host:
    """One machine's volumes, clock and kernel features."""

    def __init__(self, name: str, device: int, random: Random) -> None:
        self.name, self.volume = name, Volume(device)
        self.mounts: dict[bytes, Volume] = {}
        self.shared: Volume | None = None
        self.clock = Clock(random)
        self.boots = self.uptime_offset_ns = 0
        self.tick_ns = random.choice([1, 4_000_000])  # The granularity of file times.
        self.has_syncfs = random.random() < 0.7
        self.has_noreplace = random.random() < 0.85
        # Whether flock works outside the home. In the home it always does.
        self.has_locks = random.random() < 0.85
        self.fails_next_sync = False

    def volumes(self) -> list[Volume]:
        return [self.volume, *self.mounts.values(), *filter(None, [self.shared])]

    def mount_shared(self, name: bytes, volume: Volume) -> None:
        """Mount a shared volume. Unlike a carried disk it is permanent, so it joins the tree."""
        self.shared = volume
        self.volume.root.entries[name], volume.root.place = volume.root, (self.volume.root, name)

    def boot_id(self) -> str:
        return f"{self.name}-{self.boots}"

    def lose_power(self, now_ns: int, random: Random) -> None:
        """Reboot. The monotonic clock may restart lower or higher than it was."""
        self.boots += 1
        self.uptime_offset_ns = random.choice([1, 100, 1000]) * 10**9 - now_ns
        for volume in self.volumes():
            volume.lose_power(random)


class Process:
    """One run of a node, or of a user's program, on a host."""

    def __init__(self, host: Host) -> None:
        self.host, self.is_dead = host, False
        # The clocks of file systems that this process has read, each with its offset at the time.
        self.clocks_read: set[tuple[Clock, int]] = set()
        # Hooks: `before` runs before each system call, and `after` after each change of a name.
        self.before: Callable[[bool, Inode | None], None] | None = None
        self.after: Callable[[Change], None] | None = None


class _Open:
    def __init__(self, process: Process, inode: Inode, writes: bool) -> None:
        self.process, self.inode, self.writes = process, inode, writes
        self.position, self.descriptors, self.leased_at = 0, 0, 0
        self.errors_known, self.volume_errors_known = inode.errors.told, inode.volume.errors.told


class Kernel:
    """Serves the system calls of every host, on behalf of the process that is `running`."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self.now_ns = self.locks_held = 0
        self.process: Process
        self._files: dict[int, _Open] = {}
        self._numbers = itertools.count(1 << 20)

    @contextmanager
    def running(self, process: Process) -> Iterator[None]:
        interrupted, self.process = getattr(self, "process", process), process
        try:
            yield
        finally:
            self.process = interrupted

    def kill(self, process: Process) -> None:
        process.is_dead = True
        for fd in [fd for fd, file in self._files.items() if file.process is process]:
            self.close(fd)

    def inode_of(self, fd: int) -> Inode:
        return self._file(fd).inode

    def find(self, path: AnyPath | int, dir_fd: int | None = None) -> Inode:
        if isinstance(path, int):
            return self.inode_of(path)
        return self._descend(_parts(path), dir_fd)

    # Time

    def time_ns(self) -> int:
        return self.now_ns + self.process.host.clock.offset_ns

    def time(self) -> float:
        return self.time_ns() / 1e9

    def monotonic(self) -> float:
        return (self.now_ns + self.process.host.uptime_offset_ns) / 1e9

    def kernel_time_s(self) -> float:
        clock = self.process.host.clock
        self.process.clocks_read.add((clock, clock.offset_ns))
        return self.time()

    def boot_id(self) -> str:
        return self.process.host.boot_id()

    def sleep(self, seconds: float) -> None:
        self.now_ns += int(seconds * 1e9)

    # Descriptors

    def open(self, path: AnyPath, flags: int, mode: int = 0o777, dir_fd: int | None = None) -> int:
        if flags & os.O_CREAT:
            slot = self._slot(path, dir_fd)
            self._enter(slot[1] not in slot[0].entries)
            if slot[1] not in slot[0].entries:
                self._make(slot, stat.S_IFREG | mode & 0o755)
            elif flags & os.O_EXCL:
                raise error(errno.EEXIST)
        inode = self._reach(path, dir_fd)
        if flags & os.O_DIRECTORY and not inode.is_directory:
            raise error(errno.ENOTDIR)
        file = _Open(self.process, inode, bool(flags & (os.O_WRONLY | os.O_RDWR)))
        inode.writers += file.writes
        inode.opened_to_write += file.writes
        fd = self._number(file)
        if flags & os.O_TRUNC:
            self.ftruncate(fd, 0)
        return fd

    def dup(self, fd: int) -> int:
        return self._number(self._file(fd))

    def close(self, fd: int) -> None:
        if file := self._files.pop(fd, None):
            # A finalizer may close a descriptor after its process has died.
            file.descriptors -= 1
            if not file.descriptors:
                file.inode.writers -= file.writes
                file.inode.locks.pop(file, None)

    def flock(self, fd: int, operation: int) -> None:
        file, kind = self._file(fd, False), operation & ~fcntl.LOCK_NB
        if not (self.process.host.has_locks or file.inode.path().startswith(b"/home")):
            raise error(errno.ENOSYS)
        held = [other for holder, other in file.inode.locks.items() if holder is not file]
        if held and fcntl.LOCK_EX in (kind, *held):
            raise error(errno.EAGAIN)
        file.inode.locks[file] = kind

    def take_read_lease(self, fd: int) -> bool | None:
        """Take a lease. On a shared volume it is granted even if another machine is writing."""
        file = self._file(fd, False)
        if file.inode.owner:
            return None
        file.leased_at = file.inode.opened_to_write
        return bool(file.inode.volume.server_clock) or not file.inode.writers

    def writer_came(self, fd: int) -> bool:
        file = self._file(fd, False)
        return not file.inode.volume.server_clock and file.leased_at != file.inode.opened_to_write

    # Data

    def pread(self, fd: int, length: int, offset: int) -> bytes:
        inode = self._file(fd, False).inode
        if inode.atime_ns <= inode.ctime_ns:  # As under the mount option `relatime`.
            inode.atime_ns = self._stamp(inode)
        return inode.data[offset : offset + length]

    def preadv(self, fd: int, buffers: list[memoryview], offset: int) -> int:
        data = self.pread(fd, len(buffers[0]), offset)
        buffers[0][: len(data)] = data
        return len(data)

    def read(self, fd: int, length: int) -> bytes:
        data = self.pread(fd, length, self._file(fd).position)
        self._file(fd).position += len(data)
        return data

    def lseek(self, fd: int, position: int, whence: int) -> int:
        file = self._file(fd)
        origins = {os.SEEK_CUR: file.position, os.SEEK_END: len(file.inode.data)}
        file.position = origins.get(whence, 0) + position
        return file.position

    def pwrite(self, fd: int, data: bytes | memoryview, offset: int) -> int:
        inode = self._file(fd, True).inode
        written = inode.write(bytes(data), offset, self._stamp(inode))
        if data and not written:
            raise error(errno.ENOSPC)
        return written

    def write(self, fd: int, data: bytes | memoryview) -> int:
        written = self.pwrite(fd, data, self._file(fd).position)
        self._file(fd).position += written
        return written

    def ftruncate(self, fd: int, size: int) -> None:
        inode = self._file(fd, True).inode
        inode.touch(self._stamp(inode))
        if size < inode.reserved:
            inode.volume.free_bytes, inode.reserved = (
                inode.volume.free_bytes + inode.reserved - size,
                size,
            )
        inode.data, inode.mtime_ns = inode.data[:size].ljust(size, b"\0"), inode.ctime_ns

    def reserve(self, fd: int, size: int) -> bool:
        inode = self._file(fd, True).inode
        more = max(0, size - max(inode.reserved, len(inode.data)))
        if more > inode.volume.free_bytes:
            raise error(errno.ENOSPC)
        inode.volume.free_bytes -= more
        inode.reserved = max(inode.reserved, size)
        return True

    def fsync(self, fd: int) -> None:
        file, fails = self._file(fd, True), self._does_sync_fail()
        inode, known = file.inode, file.errors_known
        inode.write_back(fails)
        file.errors_known = inode.errors.count
        inode.errors.check(known)
        inode.volume.sync_directory(inode)

    def syncfs(self, fd: int) -> None:
        file = self._file(fd, True)
        volume, known = file.inode.volume, file.volume_errors_known
        if self._does_sync_fail():
            volume.errors.count += 1
            if volume.dirty:
                self.random.choice(list(volume.dirty)).write_back(fails=True)
        volume.flush()
        file.volume_errors_known = volume.errors.count
        volume.errors.check(known)

    def posix_fadvise(self, fd: int, offset: int, length: int, advice: int) -> None:
        if advice == os.POSIX_FADV_DONTNEED:
            self._file(fd, False).inode.drop_clean_pages()

    # Status

    def stat(self, path: AnyPath | int, dir_fd: int | None = None, **_: bool) -> os.stat_result:
        inode = self._reach(path, dir_fd)
        size, times = len(inode.data), (inode.atime_ns, inode.mtime_ns, inode.ctime_ns)
        blocks = -(-max(size, inode.reserved) // _BLOCK)
        identity = (
            inode.mode,
            inode.number,
            inode.volume.device,
            inode.links,
            inode.owner,
            0,
            size,
        )
        return os.stat_result((*identity, 0, 0, 0, 0.0, 0.0, 0.0, *times, 4096, blocks))

    def access(self, path: AnyPath, mode: int, dir_fd: int | None = None, **_: bool) -> bool:
        try:
            return bool(self._reach(path, dir_fd))
        except OSError:
            return False

    def statvfs(self, path: AnyPath | int) -> os.statvfs_result:
        free = self._reach(path, None).volume.reported_free_bytes() // _BLOCK
        return os.statvfs_result((_BLOCK, _BLOCK, 1 << 32, free, free, 0, 0, 0, 0, 255))

    def file_system_type(self, fd: int) -> int:
        return _LUSTRE if self.inode_of(fd).volume.server_clock else _EXT4

    def chmod(self, path: AnyPath | int, mode: int, dir_fd: int | None = None, **_: bool) -> None:
        inode = self._reach(path, dir_fd, True)
        inode.touch(self._stamp(inode))
        inode.mode = stat.S_IFMT(inode.mode) | stat.S_IMODE(mode)

    def utime(
        self,
        path: AnyPath | int,
        ns: tuple[int, int] | None = None,
        dir_fd: int | None = None,
        **_: bool,
    ) -> None:
        inode = self._reach(path, dir_fd, True)
        inode.touch(self._stamp(inode))
        inode.atime_ns, inode.mtime_ns = ns or (inode.ctime_ns, inode.ctime_ns)
        if (clock := inode.volume.server_clock) and not ns:
            self.process.clocks_read.add((clock, clock.offset_ns))

    # Names

    def listdir(self, path: AnyPath | int) -> list[Any]:
        names = list(self._reach(path, None).entries)
        self.random.shuffle(names)
        return names if isinstance(path, bytes) else list(map(os.fsdecode, names))

    def mkdir(self, path: AnyPath, mode: int = 0o777, dir_fd: int | None = None) -> None:
        slot = self._slot(path, dir_fd)
        self._enter(slot[1] not in slot[0].entries)
        if slot[1] in slot[0].entries:
            raise error(errno.EEXIST)
        self._make(slot, stat.S_IFDIR | mode & 0o755)

    def unlink(self, path: AnyPath, dir_fd: int | None = None) -> None:
        inode = self._reach(path, dir_fd, True)
        if inode.entries:
            raise error(errno.ENOTEMPTY)
        self._change(Change(inode, self._slot(path, dir_fd), None))

    def rename(
        self,
        old: AnyPath,
        new: AnyPath,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        replaces: bool = True,
        keeps_old: bool = False,
    ) -> None:
        inode, slot = self._reach(old, src_dir_fd, True), self._slot(new, dst_dir_fd)
        if inode.volume is not slot[0].volume:
            raise error(errno.EXDEV)
        if slot[1] in slot[0].entries and not replaces:
            raise error(errno.EEXIST)
        if slot[0].entries.get(slot[1]) is not inode:
            self._change(Change(inode, None if keeps_old else self._slot(old, src_dir_fd), slot))

    def link(
        self,
        old: AnyPath,
        new: AnyPath,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        **_: bool,
    ) -> None:
        if self.find(old, src_dir_fd).is_directory:
            raise error(errno.EPERM)
        self.rename(old, new, src_dir_fd, dst_dir_fd, replaces=False, keeps_old=True)

    def rename_no_replace(
        self, old_dir: int | None, old: bytes, new_dir: int | None, new: bytes
    ) -> bool:
        if self.process.host.has_noreplace:
            self.rename(old, new, old_dir, new_dir, replaces=False)
        return self.process.host.has_noreplace

    def _enter(self, is_change: bool, inode: Inode | None = None) -> None:
        self.now_ns += _CALL_NS
        process = self.process
        if process.before and not process.is_dead:
            process.before(is_change, inode)
        if process.is_dead:
            raise Killed

    def _reach(self, path: AnyPath | int, dir_fd: int | None, is_change: bool = False) -> Inode:
        """Look up a path for a call, and again if something else ran just before the call."""
        began_ns, inode = self.now_ns, self.find(path, dir_fd)
        self._enter(is_change, inode)
        return inode if self.now_ns == began_ns + _CALL_NS else self.find(path, dir_fd)

    def _file(self, fd: int, is_change: bool | None = None) -> _Open:
        if self.process.is_dead:
            raise Killed
        file = self._files[fd]
        if is_change is not None:
            self._enter(is_change, file.inode)
        return file

    def _descend(self, parts: list[bytes], dir_fd: int | None) -> Inode:
        if self.process.is_dead:
            raise Killed
        host = self.process.host
        inode = host.volume.root if dir_fd is None else self.inode_of(dir_fd)
        for name in parts:
            if not inode.is_directory:
                raise error(errno.ENOTDIR)
            if inode is host.volume.root and name in host.mounts:
                inode = host.mounts[name].root
            elif name == b"..":
                inode = inode.place[0] if inode.place else host.volume.root
            elif (inode := inode.entries.get(name)) is None:  # type: ignore[assignment]
                raise error(errno.ENOENT)
        return inode

    def _slot(self, path: AnyPath, dir_fd: int | None) -> Slot:
        *above, name = _parts(path)
        parent = self._descend(above, dir_fd)
        if not (parent.is_directory and parent.links):
            raise error(errno.ENOENT if parent.is_directory else errno.ENOTDIR)
        return parent, name

    def _make(self, slot: Slot, mode: int) -> None:
        if not slot[0].volume.free_bytes:
            raise error(errno.ENOSPC)
        self._change(Change(Inode(slot[0].volume, mode, self._stamp(slot[0])), None, slot))

    def _change(self, change: Change) -> None:
        change.inode.volume.apply(change, self._stamp(change.inode))
        if self.process.after:
            self.process.after(change)

    def _number(self, file: _Open) -> int:
        file.descriptors += 1
        self._files[fd := next(self._numbers)] = file
        return fd

    def _stamp(self, inode: Inode) -> int:
        host = self.process.host
        now_ns = self.now_ns + (inode.volume.server_clock or host.clock).offset_ns
        return now_ns - now_ns % host.tick_ns

    def _does_sync_fail(self) -> bool:
        host = self.process.host
        fails, host.fails_next_sync = host.fails_next_sync, False
        return fails


def _parts(path: AnyPath) -> list[bytes]:
    return [part for part in os.fsencode(path).split(b"/") if part and part != b"."]
