"""The storage units that one transaction has open, for reading or for creation.

New units are written under `.creating/`, synced before the commit, and moved into place after it.
"""

import fcntl
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import sqlalchemy as sql
from msgspec import Struct

from bus import buffers
from xfer.base.errors import XferError, cause, show
from xfer.catalog.database.schema import SESSIONS, UNITS, insert_numbered
from xfer.catalog.interfaces import OpenUnit, SegmentFile, place_of
from xfer.catalog.language.model import Series
from xfer.catalog.storage import unit_table
from xfer.catalog.storage.directory import SHA256, StoredFile, session_byte, verify
from xfer.catalog.storage.local_catalog import LocalCatalog
from xfer.catalog.storage.unit_table import DAY_S, Unit
from xfer.fs import durable, linux, walk_by_path
from xfer.fs.paths import is_private

_OfflineUnit = tuple[Unit, list[StoredFile]]  # A unit to fetch back, and its files.


class _NewUnit(Struct):
    """A unit that this transaction is creating."""

    sunum: int
    series: Series
    path: Path
    slots: list[list[StoredFile]] = []


class OpenUnits:
    """The `TransactionFiles` of one transaction. It owns the new units until they are published."""

    def __init__(self, local: LocalCatalog, connection: sql.Connection) -> None:
        self._local, self._connection, self._storage = local, connection, local.storage
        self.session = os.urandom(16).hex()
        self.drafts = self._storage.creating / self.session
        self._reading: dict[int, Unit] = {}
        self._new: dict[int, _NewUnit] = {}
        self._filling: dict[str, _NewUnit] = {}  # The unit that is being filled for each series.
        # Holds the session's lock, which tells other processes that the session is alive.
        self._alive: durable.Descriptor | None = None
        self._barrier: durable.SyncBarrier | None = None

    def table(self) -> list[OpenUnit]:
        read = [OpenUnit(u.sunum, u.series, "reading") for u in self._reading.values()]
        return read + [
            OpenUnit(u.sunum, u.series.name, "creation", len(u.slots), u.series.unit_size)
            for u in self._new.values()
        ]

    def place(self, series: Series, files: list[list[SegmentFile]]) -> list[tuple[int, int]]:
        taken: list[tuple[_NewUnit, int]] = []
        try:
            for record in files:
                unit = self._filling.get(series.name)
                if unit is None or len(unit.slots) >= series.unit_size:
                    unit = self._filling[series.name] = self._open_new(series)
                taken.append((unit, slot := len(unit.slots)))
                unit.slots.append([])
                self._fill(unit, slot, record)
        except BaseException as error:
            for unit, slot in reversed(taken):
                del unit.slots[slot]
                walk_by_path.discard(self.drafts / place_of(unit.sunum, slot, ""))
                self._filling[series.name] = unit
            if isinstance(error, OSError):
                raise self._cannot_store(error) from None
            raise
        return [(unit.sunum, slot) for unit, slot in taken]

    def locate(self, places: list[str], fetch: bool) -> list[bytes | None]:
        if fetch:
            self.recall(self.open_for_reading(places, fetch=True))
        sunums = list(map(_sunum, places))
        roots = dict.fromkeys(set(sunums) & self._new.keys(), self.drafts)
        unseen = {n for n in set(sunums) - roots.keys() if not self._storage.path_of(n).is_dir()}
        halfway = unit_table.numbered(self._connection, list(unseen))
        unseen -= {unit.sunum for unit in halfway if self._local.is_online(unit, hold=False)}
        self._local.require_right_files(self._connection, set(sunums) - unseen - roots.keys())
        return [
            None if sunum in unseen else bytes(roots.get(sunum, self._storage.root) / place)
            for sunum, place in zip(sunums, places, strict=True)
        ]

    def open_for_reading(self, places: list[str], fetch: bool) -> list[_OfflineUnit]:
        """Hold the units of these places online. Return the units to fetch, with their files."""
        wanted = set(map(_sunum, places)) - self._new.keys()
        wanted -= {n for n in wanted if n in self._reading and self._storage.path_of(n).is_dir()}
        found = unit_table.numbered(self._connection, list(wanted))
        if not fetch:
            found = [unit for unit in found if self._local.is_online(unit, hold=False)]
        self._reading |= {unit.sunum: unit for unit in found}
        offline = [unit for unit in found if not self._local.is_online(unit, hold=True)]
        return [(u, unit_table.files_of(self._connection, u.sunum)) for u in offline if fetch]

    def recall(self, offline: list[_OfflineUnit]) -> None:
        """Fetch the units that `open_for_reading` returned. This does not use the transaction."""
        for unit, files in offline:
            from xfer.catalog.storage import archive  # Late, since it imports the transfer API.

            archive.recall(self._local, unit, files)

    def prepare(self) -> None:
        barrier, self._barrier, now = self._barrier, None, time.time()
        if barrier is None:
            return
        for unit in list(self._new.values()):
            if not unit.slots:
                self._connection.execute(UNITS.delete().where(UNITS.c.sunum == unit.sunum))
                walk_by_path.remove(self._new.pop(unit.sunum).path)
                continue
            files, days = [file for slot in unit.slots for file in slot], unit.series.retention_days
            verify(unit.path, files, by_bytes=False)  # A module may have written into the unit.
            _add_directory(barrier, unit.path)
            expires = None if days is None else now + days * DAY_S
            unit_table.change(
                self._connection,
                unit.sunum,
                expires=expires,
                due=0 if unit.series.archive == 1 else expires,  # 0 makes shipping due at once.
                size=sum(file.size for file in files),
                files=msgspec.json.encode(files).decode(),
            )
        _add_directory(barrier, self.drafts)
        try:
            durable.SyncBarrier.wait(barrier)
        except OSError as error:
            raise self._cannot_store(error) from None
        self._local.expect_work()

    def finish(self, committed: bool | None) -> None:
        if self._alive is None:
            return
        with suppress(OSError):  # `clear_up` deals with whatever is left, as after a crash.
            if committed:
                self._storage.publish(self.session)
            elif committed is False:
                self._storage.discard(self.session)
        linux.lock_byte(self._alive.fd, fcntl.F_UNLCK, session_byte(self.session), False)
        if committed:
            made = (unit.series for unit in self._new.values())
            self._local.announce_work({each.tape_group for each in made if each.archive == 1})

    def _cannot_store(self, error: OSError) -> XferError:
        return XferError(f"cannot store files in {show(self._storage.root)}: {cause(error)}.")

    def _open_new(self, series: Series) -> _NewUnit:
        if self._alive is None:
            self._local.make_root()
            self._alive = self._storage.locks()
            linux.lock_byte(self._alive.fd, fcntl.F_WRLCK, session_byte(self.session), True)
            self._connection.execute(SESSIONS.insert().values(id=self.session, is_committed=True))
        if self._barrier is None:
            durable.make_directories(self.drafts)
            with durable.opened(self.drafts, durable.DIRECTORY) as directory:
                self._barrier = durable.SyncBarrier(directory)
        row = {"series": series.id, "session": self.session, "node": self._local.home.name}
        while True:
            sunum = insert_numbered(self._connection, UNITS, row)
            if not self._storage.may_have_used(sunum):
                break
            self._connection.execute(UNITS.delete().where(UNITS.c.sunum == sunum))
        unit = self._new[sunum] = _NewUnit(sunum, series, self.drafts / f"D{sunum}")
        unit.path.mkdir()
        return unit

    def _fill(self, unit: _NewUnit, slot: int, files: list[SegmentFile]) -> None:
        assert self._barrier is not None
        (directory := self.drafts / place_of(unit.sunum, slot, "")).mkdir()
        for file in files:
            is_xfers = file.name.lower() == ".xfer" or is_private(file.name.encode())
            if is_xfers or "/" in file.name or file.name in ("", ".", ".."):
                raise XferError(f"{file.name!r} cannot name a file in a storage unit.")
            name = f"{directory.name}/{file.name}"
            unit.slots[slot].append(_copy(file.source, unit.path, name, self._barrier))
        _add_directory(self._barrier, directory)


def _sunum(place: str) -> int:
    return int(place[1 : place.index("/")])


def _add_directory(barrier: durable.SyncBarrier, path: Path) -> None:
    with durable.opened(path, durable.DIRECTORY) as fd:
        barrier.add(fd)


def _copy(source: bytes, unit: Path, name: str, barrier: durable.SyncBarrier) -> StoredFile:
    """Copy and hash a file. The copy is read-only, and no more widely readable than the source."""
    try:
        original = durable.Descriptor(os.open(source, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        raise XferError(f"cannot read {show(source)}: {cause(error)}.") from None
    before, hasher = os.fstat(original.fd), SHA256.new()
    if not stat.S_ISREG(before.st_mode):
        raise XferError(f"{show(source)} is not a regular file.")
    buffer, mode = buffers.take(min(before.st_size, 1 << 20)), before.st_mode & 0o444 | 0o400
    with durable.opened(unit / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) as fd:
        for offset in range(0, before.st_size, 1 << 20):
            if not durable.read_at(original.fd, part := buffer[: before.st_size - offset], offset):
                break
            hasher.update(part)
            durable.write_at(fd, part, offset)
        after, copy = os.fstat(original.fd), os.fstat(fd)
        if (after.st_size, after.st_mtime_ns) != (copy.st_size, before.st_mtime_ns):
            advice = "Add it once it is complete."
            raise XferError(f"{show(source)} changed while it was read. {advice}")
        barrier.add(fd)
    return StoredFile(name, copy.st_size, copy.st_mode, copy.st_mtime_ns, hasher.digest().hex())
