"""Index every version of each file that one origin has shipped, and the sinks that confirmed it.

The index is brought up to date when an audit or a fetch begins. To fold an event twice does no
harm. The index has no twin, but its rows outlast the streams that they came from.
"""

import itertools
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from bus.names import id_of, is_shipment, owner
from bus.signed_streams import Batch, Chain
from xfer.base.ranges import Ranges
from xfer.formats import events
from xfer.formats.events import Planned
from xfer.formats.packet.digests import ALGORITHMS
from xfer.fs import durable, path_arguments
from xfer.fs.paths import KINDS, Kind, status_from
from xfer.ledger.fold import timed_events_in
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.index_base import POSITIONS_SCHEMA, LogIndex
from xfer.ledger.log.log_files import LogFiles

_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (
    id TEXT, n INTEGER, version TEXT, path BLOB, source BLOB, digest TEXT, status TEXT,
    UNIQUE (id, n));
CREATE INDEX IF NOT EXISTS by_path ON files (path, version DESC);
CREATE INDEX IF NOT EXISTS by_source ON files (source);
CREATE TABLE IF NOT EXISTS plans (
    id TEXT PRIMARY KEY, plan BLOB, version TEXT, digest TEXT, count INTEGER, skipped TEXT,
    moved_to BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS receipts (
    id TEXT, sink TEXT, digest TEXT, refused TEXT, PRIMARY KEY (id, sink)) WITHOUT ROWID;
-- From the origin's releases, which may stay in the log longer than the sinks' receipts.
CREATE TABLE IF NOT EXISTS holders (
    id TEXT, sink TEXT, files TEXT, PRIMARY KEY (id, sink)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS inboxes (sink TEXT, inbox BLOB, UNIQUE (sink, inbox));
-- Restatements that mention shipments which were pruned before the index read them.
CREATE TABLE IF NOT EXISTS gaps (sinks TEXT, time TEXT, UNIQUE (sinks, time));
"""
_COLUMNS = "id, n, files.version, path, source, digest, status"
_ALL = f"SELECT {_COLUMNS}, path, 0 FROM files ORDER BY path, version DESC"
_CHUNK_FILES = 1000
_CHUNK_NAME_BYTES = 500_000
_MOST_OLDER_VERSIONS = 100  # To search for holders. A growing file may have very many.
_ABOVE_ALL = b"\xff" * 4097
_is_mode = re.compile("[0-7]{3}").fullmatch
_is_digest = re.compile("(?:[0-9a-f]{2}){1,32}").fullmatch
_is_status = re.compile(r"\d+:\d{1,18}(?::-?\d+){2}:(?:4|10|12)[0-7]{4}:[01]", re.ASCII).fullmatch


class LoggedShipment(Struct):
    """What the log says about the shipment that carried a file."""

    plan: Planned
    holders: dict[str, Ranges]  # By this shipment's own receipts.
    meant_for: set[str]
    moved_to: bytes


class ShippedFile(Struct):
    """One file of one shipment."""

    shipped: LoggedShipment
    version: str  # The id by which sinks rank it.
    path: bytes
    source: bytes
    kind: Kind
    status: os.stat_result
    digest: bytes
    holders: Holders  # For a chosen file, every sink that confirmed these bytes at this path.
    name: bytes  # As `cp -r` would call it.
    patterns: set[int]  # The numbers of the patterns that match the file.

    @property
    def size(self) -> int:
        return 0 if self.kind == "directory" else self.status.st_size

    def is_at(self, path: bytes, size: int, dir_fd: int | None = None) -> bool:
        """Whether the local file or symlink, which has that size, has this version's digest."""
        algorithm = ALGORITHMS[self.shipped.plan.algorithm]
        if self.kind == "symlink":
            return algorithm.of(os.readlink(path, dir_fd=dir_fd)) == self.digest
        if self.kind != "file" or size != self.size:
            return False
        with durable.opened(path, durable.READ, dir_fd=dir_fd) as fd:
            return algorithm.of_file(fd, 0, size) == self.digest


Choose = Callable[[Iterator[ShippedFile]], ShippedFile | None]
Meanings = list[list[path_arguments.PathPattern]]  # By the number of the pattern as it was typed.


class ShippedFilesIndex(LogIndex):
    """Finds the logged files that an audit or a fetch names. Use it only inside `opened`."""

    FILE, SCHEMA, VERSION = "sent.1.{}.db", _SCHEMA + POSITIONS_SCHEMA, 1

    def __init__(self, directory: Path, log: LogFiles, origin: str) -> None:
        super().__init__(directory, log, origin)
        self._users, self._serials = 0, itertools.count()
        self._recently_shipped = lru_cache(2000)(self._shipped)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """The last user to leave closes the file, which drops the temporary tables of matches."""
        with self._lock:
            self._users += 1
        try:
            with self._explained():
                yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._recently_shipped.cache_clear()
                    self.close()

    def covers_since(self, sinks: set[str]) -> str:
        """The time before which shipments to those sinks were pruned unread, or ""."""
        gaps = self._rows("SELECT sinks, time FROM gaps")
        return max((time for names, time in gaps if sinks & set(names.split(","))), default="")

    def inboxes_of(self, sink: str) -> list[bytes]:
        return [inbox for (inbox,) in self._rows("SELECT inbox FROM inboxes WHERE sink = ?", sink)]

    def meanings(self, typed: Sequence[bytes], cwd: bytes, sink: str) -> Meanings:
        """What each typed pattern may mean, here or in the sink's inboxes. This reads the disk."""
        inboxes = self.inboxes_of(sink)
        return [list(path_arguments.meanings(text, cwd, inboxes)) for text in typed]

    def versions_of(self, source: bytes) -> Iterator[ShippedFile]:
        """Every version that was shipped from this source, newest first."""
        query = f"SELECT {_COLUMNS}, path, 0 FROM files WHERE source = ? ORDER BY version DESC"
        return map(self._file_of, list(self._rows(query, source)))

    def chunks(
        self, patterns: Meanings, by_name: bool, choose: Choose
    ) -> Iterator[list[ShippedFile]]:
        """The file that `choose` takes from each path's versions, which it gets newest first.

        With `by_name`, versions are grouped by `ShippedFile.name` instead. With no patterns,
        every path is taken.
        """
        chunk: list[ShippedFile] = []
        name_bytes = 0
        rows = self._matching(patterns, by_name) if patterns else self._rows(_ALL)
        versions = map(self._file_of, rows)
        for _, group in itertools.groupby(versions, lambda v: v.name if by_name else v.path):
            if chosen := _choose_from(group, choose):
                chunk.append(chosen)
                name_bytes += len(chosen.path)
            if len(chunk) >= _CHUNK_FILES or name_bytes > _CHUNK_NAME_BYTES:
                yield chunk
                chunk, name_bytes = [], 0
        yield chunk

    def _rows(self, query: str, *values: object) -> Iterator[Any]:
        """The lock is free while a row is yielded, since the caller may read originals."""
        with self._lock:
            cursor = self._db.execute(query, values)
        while True:
            with self._lock:
                rows = cursor.fetchmany(_CHUNK_FILES)
            if not rows:
                return
            yield from rows

    def _matching(self, patterns: Meanings, by_name: bool) -> Iterator[Any]:
        table = f"temp.matches{next(self._serials)}"
        numbered = [(number, each) for number, meant in enumerate(patterns) for each in meant]
        with self._using() as db:
            # Outside the transaction: to roll back a CREATE would abort other threads' queries.
            db.execute(f"CREATE TABLE {table} (file INTEGER, name BLOB, pattern INTEGER)")
        with self._transaction() as db:
            for number, pattern in numbered:
                end, prefix = pattern.end, pattern.prefix
                query = f"SELECT rowid, {end} FROM files WHERE {end} >= ? AND {end} < ?"
                # `a/1` must not have to pass over all of `a/10` to `a/199999`.
                above = prefix + (b"0" if prefix and prefix == pattern.text else _ABOVE_ALL)
                rows = db.execute(query, (prefix, above))
                named = ((row, pattern.name_of(path)) for row, path in rows)
                found = ((row, name, number) for row, name in named if name)
                db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", found)
        return self._rows(
            f"SELECT {_COLUMNS}, name, pattern FROM {table} JOIN files ON files.rowid = file"
            f" ORDER BY {'name' if by_name else 'path'}, version DESC"
        )

    def _file_of(self, row: tuple[object, ...]) -> ShippedFile:
        shipment, index, version, path, source, digest, text, name, pattern = msgspec.convert(
            row, tuple[str, int, str, bytes, bytes, str, str, bytes, int], builtin_types=(bytes,)
        )
        with self._lock:
            shipped = self._recently_shipped(shipment)
        status = status_from(text)
        holders = Holders(frozenset(s for s, files in shipped.holders.items() if index in files))
        kind, raw = KINDS[status.st_mode & 0o170000], bytes.fromhex(digest)
        return ShippedFile(
            shipped, version, path, source, kind, status, raw, holders, name, {pattern}
        )

    def _shipped(self, shipment: str) -> LoggedShipment:
        def rows(columns: str, table: str) -> sqlite3.Cursor:
            return self._db.execute(f"SELECT {columns} FROM {table} WHERE id = ?", (shipment,))

        columns = "plan, digest, count, skipped, moved_to"
        encoded, digest, count, skipped, moved_to = rows(columns, "plans").fetchone()
        plan = msgspec.msgpack.decode(encoded, type=Planned)
        holders = {sink: Ranges.parse(files) for sink, files in rows("sink, files", "holders")}
        for sink, quoted, refused in rows("sink, digest, refused", "receipts"):
            if quoted == digest:
                holders[sink] = Ranges.below(count) - Ranges.parse(refused)
        holders = {sink: files for sink, files in holders.items() if sink in plan.to}
        return LoggedShipment(plan, holders, {*plan.to, *skipped.split(",")}, moved_to)

    def _follows(self, chain: Chain) -> bool:
        topic = chain.topic
        return topic.origin == self._node and chain.author in (topic.origin, *topic.sinks)

    def _fold(self, batch: Batch) -> None:
        run, author = self._db.execute, batch.chain.author
        self._recently_shipped.cache_clear()
        version_of = cache(partial(self._value, "SELECT version FROM plans WHERE id = ?"))
        for time, event in timed_events_in(batch, b""):
            if isinstance(event, events.Restated) and author == self._node:
                if event.highest and version_of(event.highest) is None:
                    sinks = ",".join(batch.chain.topic.sinks)
                    run("INSERT OR IGNORE INTO gaps VALUES (?, ?)", (sinks, time))
                continue
            name = event.shipment if isinstance(event, events.OfShipment) else ""
            is_genuine = author == self._node or not isinstance(event, events.OfOrigin)
            if not (is_genuine and is_shipment(name) and owner(name) == self._node):
                continue
            shipment = id_of(name)
            match event:
                case events.File() if _is_sound(event) and (version := version_of(shipment)):
                    file = (event.path, event.source, event.digest, event.status)
                    row = (shipment, event.index, version, *file)
                    run("INSERT OR IGNORE INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", row)
                case Planned() if event.algorithm in ALGORITHMS and _is_mode(event.directory_mode):
                    encoded = msgspec.msgpack.encode(structs.replace(event, needs={}))
                    plan = (shipment, encoded, event.restores or shipment)
                    run("INSERT OR IGNORE INTO plans VALUES (?, ?, ?, NULL, 0, '', x'')", plan)
                case events.Packed():
                    packed = (event.digest, event.files, shipment)
                    run("UPDATE plans SET digest = ?, count = ? WHERE id = ?", packed)
                case events.Receipt() if event.is_from_inbox():
                    receipt = (shipment, author, event.digest, str(event.refused))
                    run("INSERT OR IGNORE INTO receipts VALUES (?, ?, ?, ?)", receipt)
                    run("INSERT OR IGNORE INTO inboxes VALUES (?, ?)", (author, event.inbox))
                case events.Released():
                    released = (",".join(event.skipped), event.move_to(), shipment)
                    run("UPDATE plans SET skipped = ?, moved_to = ? WHERE id = ?", released)
                    held = [(shipment, sink, str(files)) for sink, files in event.holders.items()]
                    self._db.executemany("REPLACE INTO holders VALUES (?, ?, ?)", held)


def _is_sound(file: events.File) -> bool:
    """Check the fields that are parsed later, since another node may have written them."""
    return bool(_is_digest(file.digest) and _is_status(file.status))


def _choose_from(versions: Iterator[ShippedFile], choose: Choose) -> ShippedFile | None:
    """Choose a version, and credit it with the holders of other versions with the same bytes."""
    holders: dict[tuple[bytes, bytes], set[str]] = {}
    matching: set[int] = set()

    def noted() -> Iterator[ShippedFile]:
        for version in versions:
            known = holders.setdefault((version.path, version.digest), set())
            known.update(version.holders.confirmed, version.shipped.plan.held_by)
            matching.update(version.patterns)
            yield version

    chosen = choose(rest := noted())
    if chosen:
        for _ in itertools.islice(rest, _MOST_OLDER_VERSIONS):
            pass
        chosen.holders = Holders.of(holders[chosen.path, chosen.digest])
        chosen.patterns = matching
    return chosen
