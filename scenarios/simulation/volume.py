"""An in-memory file system that tracks what is on its disk, and what is only in the page cache.

It promises no more than POSIX and a journal do. Data is durable once its file is synced, and a name
once its directory is. A rename is atomic, and changes to one name keep their order.
"""

import errno
import itertools
import os
import stat
from collections.abc import Callable, Iterator
from random import Random

_ROOMY_BYTES = 1 << 40

Slot = tuple["Inode", bytes]  # A name in a directory.


def error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Errors:
    """Counts failed write-backs.

    As on Linux, each open descriptor is told of a failure once. A descriptor that is opened after
    any has been told is not told.
    """

    def __init__(self) -> None:
        self.count, self.told = 0, 0

    def check(self, known: int) -> None:
        if known != self.count:
            self.told = self.count
            raise error(errno.EIO)


class Clock:
    """A machine's time of day, which may jump."""

    def __init__(self, random: Random) -> None:
        self.offset_ns = 1_800_000_000 * 10**9 + random.randrange(10**9)


class Inode:
    """A file or directory. `data` is what a read sees, and `stored` is what is on the disk."""

    def __init__(self, volume: "Volume", mode: int, now_ns: int) -> None:
        self.volume, self.number = volume, next(volume.numbers)
        self.mode, self.mtime_ns, self.ctime_ns = mode, now_ns, now_ns
        self.atime_ns, self.owner = now_ns, 0
        self.is_directory = stat.S_ISDIR(mode)
        self.links = self.writers = self.opened_to_write = self.reserved = 0
        self.data = self.stored = b""
        self.dirty: list[tuple[int, int]] = []
        # The mode, mtime and ctime on the disk, if they differ from the cached ones.
        self.stored_status: tuple[int, int, int] | None = None
        # Whether the latest power loss that found it unsynced left it partly written.
        self.is_torn = False
        self.errors = Errors()
        self.locks: dict[object, int] = {}
        self.entries: dict[bytes, Inode] = {}
        self.place: Slot | None = None  # The name that it was given last.

    def path(self) -> bytes:
        return self.place[0].path() + b"/" + self.place[1] if self.place else b""

    def walk(self, above: bytes = b"") -> Iterator[tuple[bytes, "Inode"]]:
        for name, inode in self.entries.items():
            yield above + name, inode
            yield from inode.walk(above + name + b"/")

    def touch(self, now_ns: int) -> None:
        """Mark the inode dirty. Call this before any change to its data or status."""
        self.stored_status = self.stored_status or (self.mode, self.mtime_ns, self.ctime_ns)
        self.ctime_ns = now_ns
        self.volume.dirty[self] = None

    def write(self, data: bytes, offset: int, now_ns: int) -> int:
        room = max(len(self.data), self.reserved)
        data = data[: max(0, room + self.volume.free_bytes - offset)] if data else data
        end = offset + len(data)
        self.volume.free_bytes -= max(0, end - room)
        self.touch(now_ns)
        self.data = _patched(self.data, offset, data)
        self.dirty.append((offset, end))
        self.mtime_ns = now_ns
        return len(data)

    def write_back(self, fails: bool = False) -> None:
        """Write the dirty pages. After a failure they count as clean, but still read as written."""
        if fails:
            self.errors.count += 1
            self.volume.errors.count += 1
        else:
            self._store(self.dirty, len(self.data))
            self.stored_status = None
            self.volume.dirty.pop(self, None)
        self.dirty = []

    def drop_clean_pages(self) -> None:
        cached, self.data = self.data, self.stored[: len(self.data)].ljust(len(self.data), b"\0")
        for start, end in self.dirty:
            self.data = _patched(self.data, start, cached[start:end])

    def lose_power(self, random: Random) -> None:
        def fate(start: int, end: int) -> tuple[int, int]:
            tear = random.randint(start, end)
            return random.choice([(start, end), (start, start), (start, tear), (tear, end)])

        sizes = len(self.stored), len(self.data)
        size = random.choice([*sizes, random.randint(min(sizes), max(sizes))])
        whole = self.stored, self.data
        self._store([fate(*span) for span in self.dirty], size)
        self.is_torn = self.stored not in whole
        if self.stored_status and random.random() < 0.5:
            self.mode, self.mtime_ns, self.ctime_ns = self.stored_status
        self.data, self.dirty, self.stored_status = self.stored, [], None

    def _store(self, spans: list[tuple[int, int]], size: int) -> None:
        for start, end in spans:
            self.stored = _patched(self.stored, start, self.data[start:end])
        self.stored = self.stored[:size].ljust(size, b"\0")


def _patched(data: bytes, offset: int, part: bytes) -> bytes:
    return data[:offset].ljust(offset, b"\0") + part + data[offset + len(part) :] if part else data


class Change:
    """One change to the directories: an inode gains a name, loses one, or both."""

    def __init__(self, inode: Inode, old: Slot | None, new: Slot | None) -> None:
        self.inode, self.old, self.new = inode, old, new
        self.replaced = new[0].entries.get(new[1]) if new else None
        self.before = (inode.ctime_ns, inode.place)
        self.slots = [slot for slot in (old, new) if slot]
        self.follows: list[Change] = []
        self.is_synced = False

    def sync(self) -> None:
        if not self.is_synced:
            self.is_synced = True
            for earlier in self.follows:
                earlier.sync()

    def paths(self) -> tuple[bytes, bytes]:
        old, new = (at[0].path() + b"/" + at[1] if at else b"" for at in (self.old, self.new))
        return old, new

    def undone(self) -> Iterator[tuple[Slot, Inode | None]]:
        if self.new:
            yield self.new, self.replaced
        if self.old:
            yield self.old, self.inode


class Volume:
    """One file system, with a journal of the changes of names that a power loss may undo."""

    def __init__(self, device: int, server_clock: Clock | None = None) -> None:
        """A `server_clock` makes it shared: the server sets times, and syncs names at once."""
        self.device, self.numbers = device, itertools.count(2)
        self.server_clock = server_clock
        self.root = Inode(self, stat.S_IFDIR | 0o755, 0)
        self.root.links = 1
        self.errors = Errors()
        self.dirty: dict[Inode, None] = {}
        self.free_bytes = _ROOMY_BYTES
        self.hides_fullness = False  # Report free space even when full, as under a quota.
        self._journal: list[Change] = []
        self._latest: dict[Slot, Change] = {}
        self._unsynced: dict[Inode, list[Change]] = {}

    def reported_free_bytes(self) -> int:
        return _ROOMY_BYTES if self.hides_fullness else self.free_bytes

    def make_room(self) -> None:
        self.free_bytes = _ROOMY_BYTES

    def apply(self, change: Change, now_ns: int) -> None:
        inode = change.inode
        change.follows = [self._latest[slot] for slot in change.slots if slot in self._latest]
        if inode.is_directory and not change.new:
            change.follows += [c for (parent, _), c in self._latest.items() if parent is inode]
        for slot in change.slots:
            self._latest[slot] = change
            slot[0].mtime_ns = slot[0].ctime_ns = now_ns
        if change.old:
            self._set(change.old, None)
        if change.new:
            self._set(change.new, inode)
            inode.place = change.new
        if not inode.links:
            self.free_bytes += max(len(inode.data), inode.reserved)
        inode.ctime_ns = now_ns
        change.is_synced = self.server_clock is not None
        self._journal.append(change)
        self._unsynced.setdefault(change.slots[-1][0], []).append(change)

    def sync_directory(self, directory: Inode) -> None:
        for change in self._unsynced.pop(directory, ()):
            change.sync()

    def flush(self) -> None:
        for inode in list(self.dirty):
            inode.write_back()
        self._forget()

    def lose_power(self, random: Random) -> None:
        keeps = random.choice([0.0, 0.5, 0.9])
        for change in reversed(self._dropped(lambda: random.random() < keeps)):
            for slot, inode in change.undone():
                self._set(slot, inode)
            change.inode.ctime_ns, change.inode.place = change.before
        for inode in self.dirty:
            inode.lose_power(random)
        for _, inode in self.root.walk():
            inode.data = inode.stored if inode.volume is self else inode.data
        self.dirty = {}
        self._forget()

    def lasting(self, directory: bytes) -> dict[bytes, bytes]:
        """Return the files, with their content, that the worst power loss would leave in a
        directory.
        """
        undone = dict(pair for c in reversed(self._dropped(lambda: False)) for pair in c.undone())

        def entries(parent: Inode) -> dict[bytes, Inode]:
            changed = {name: inode for (where, name), inode in undone.items() if where is parent}
            return {name: inode for name, inode in (parent.entries | changed).items() if inode}

        found = entries(self.root)
        for name in filter(None, directory.split(b"/")):
            found = entries(found[name]) if name in found else {}
        return {name: inode.stored for name, inode in found.items() if not inode.is_directory}

    def _dropped(self, is_kept: Callable[[], bool]) -> list[Change]:
        dropped: dict[Change, None] = {}
        unmade: set[Inode] = set()
        for change in self._journal:
            has_no_ground = any(earlier in dropped for earlier in change.follows) or any(
                parent in unmade for parent, _ in change.slots
            )
            if has_no_ground or not (change.is_synced or is_kept()):
                dropped[change] = None
                if not change.old:
                    unmade.add(change.inode)
        return list(dropped)

    def _forget(self) -> None:
        self._journal, self._latest, self._unsynced = [], {}, {}

    def _set(self, slot: Slot, inode: Inode | None) -> None:
        parent, name = slot
        if before := parent.entries.pop(name, None):
            before.links -= 1
        if inode:
            parent.entries[name] = inode
            inode.links += 1
