"""Index which origin delivered each path of an inbox, and in which shipment.

A sink asks when a name is taken, to tell a newer version from a late one or from another origin's
file. If the index is missing or damaged, it is rebuilt from its twin and the log.
"""

import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from bus.names import id_of, is_id, owner
from bus.signed_streams import Batch, Chain, Position, Topic
from xfer.formats.events import File, Planned, Receipt
from xfer.ledger.fold import events_in
from xfer.ledger.indexes.index_base import Positions, Pruning
from xfer.ledger.indexes.sqlite_file import SqliteFile, user_version
from xfer.ledger.log.damaged_ranges import AwaitsMending, Gap, LogDamaged
from xfer.ledger.log.log_files import LogFiles

_FILE = "owners.1.db"
_SCHEMA = """CREATE TABLE IF NOT EXISTS owners (
    inbox TEXT, path TEXT, origin TEXT, id TEXT, PRIMARY KEY (inbox, path)) WITHOUT ROWID;
-- Origins that got a receipt for a file which was already there, and which they do not own.
CREATE TABLE IF NOT EXISTS sharers (
    inbox TEXT, path TEXT, origin TEXT, PRIMARY KEY (inbox, path, origin)) WITHOUT ROWID;
-- Has a row once the whole log has been replayed into the index.
CREATE TABLE IF NOT EXISTS built (is_built INTEGER)"""
_SHARE = """INSERT OR IGNORE INTO sharers SELECT :inbox, value, :origin FROM json_each(:paths)
    LEFT JOIN owners ON inbox = :inbox AND owners.path = value WHERE origin IS NOT :origin"""
# An origin that shared the old version has not shown that it knows the new one.
_UNSHARE = """DELETE FROM sharers WHERE inbox = :inbox
    AND path IN (SELECT value FROM json_each(:paths))"""
# One statement for a whole shipment: every step of SQLite's gives up the interpreter lock.
_RECORD = """INSERT INTO owners SELECT :inbox, value, :origin, :id FROM json_each(:paths) WHERE true
    ON CONFLICT (inbox, path) DO UPDATE SET origin = :origin, id = :id
    WHERE CASE origin WHEN :origin THEN :id > id ELSE :takes_over END"""
_OTHERS = """SELECT json_group_array(key) FROM json_each(?) AS asked CROSS JOIN owners
    ON inbox = ? AND owners.path = value WHERE origin != ?"""
_ORIGINS = "SELECT DISTINCT origin FROM owners WHERE inbox = ?"
_FOREIGN = """SELECT json_group_array(key) FROM json_each(:paths) AS asked WHERE NOT EXISTS (
    SELECT 1 FROM owners WHERE inbox = :inbox AND owners.path = asked.value AND origin = :origin
) AND NOT EXISTS (
    SELECT 1 FROM sharers WHERE inbox = :inbox AND sharers.path = asked.value AND origin = :origin
)"""
_SHIPMENTS_OF_FILES = re.compile(rb" file shipment=(\S+)")

_Record = dict[str, object]  # The values for `_RECORD`, `_SHARE` and `_UNSHARE`.


class PathOwnersIndex(SqliteFile):
    """Holds the owner of each delivered path. The commits of several inboxes may use it at once.

    It is no `LogIndex`: commits write to it before their receipts are logged, and it reads the log
    only to be rebuilt. Records wait in one transaction until any inbox calls `sync`. A record that
    becomes durable before its rename does no harm, since recovery repeats that rename.
    """

    SCHEMA, VERSION, IS_SYNCED = _SCHEMA, 2, True

    def __init__(self, file: Path | None) -> None:
        super().__init__(file)
        self._unsynced: list[_Record] = []
        self._origins: dict[str, set[str]] = {}  # By inbox. A cache for `hidden_from`.
        self._noted: dict[str, set[str]] = {}  # By inbox: the origins given to `note_origin`.
        self._source: tuple[str, LogFiles] | None = None  # The node and its log, until it is built.
        self._obstacle: Gap | None = None  # The gap at which the last attempt to build it stopped.

    @classmethod
    def open(cls, index: Path, node: str, log: LogFiles) -> "PathOwnersIndex":
        owners = cls(index / _FILE)
        owners._source = node, log
        owners._is_built()  # Even if this fails, the node must start, to mend its log.
        return owners

    @staticmethod
    def keep(pruning: Pruning) -> None:
        """Add to the twin the paths whose lines or receipts are about to be deleted."""
        log, node = pruning.log, pruning.ledger.node
        if topics := sorted({chain.topic for chain in pruning.ends if node in chain.topic.sinks}):
            with log.index_lock, closing(PathOwnersIndex(log.kept / _FILE)) as twin, twin._using():
                twin._replay(node, log, topics, pruning.ends)
                twin.sync()
            twin._sync_directories()

    def _migrate(self, db: sqlite3.Connection, version: int) -> None:
        """Version 1 kept the flag `built` in SQLite's `user_version`."""
        db.execute("CREATE TABLE built (is_built INTEGER)")
        if user_version(db):
            db.execute("INSERT INTO built VALUES (1)")

    def _is_built(self) -> bool:
        """Build the index if need be. Until the log allows that, any answer would be a guess."""
        if source := self._source:
            node, log = source
            try:
                if not self._is_marked_built():  # Only then wait for the pruner.
                    with log.index_lock, self._using():
                        self._build(node, log)
            except LogDamaged as error:
                self._obstacle = error.gaps[0]
                return False
            self._source = None
        return True

    def _is_marked_built(self) -> bool:
        return bool(self.ask("SELECT * FROM built"))

    def _build(self, node: str, log: LogFiles) -> None:
        if self._is_marked_built():  # By another thread, while this one waited for the locks.
            return
        if gap := self._obstacle:  # This raises if the gap is still there, and saves a replay.
            next(log.after(gap.chain, gap.start), None)
        if (log.kept / _FILE).exists():
            self._copy_from(PathOwnersIndex(log.kept / _FILE), ("owners", "sharers"))
        self._replay(node, log, [c.topic for c in log.chains() if c.author == node])
        self._db.execute("INSERT INTO built VALUES (1)")
        self.sync()

    def shipment_of(self, inbox: str, path: bytes) -> str | None:
        """The shipment that delivered the path. Raises while the index cannot be built."""
        if not self._is_built():
            raise AwaitsMending
        query = "SELECT origin || '/' || id FROM owners WHERE inbox = ? AND path = ?"
        rows = self.ask(query, inbox, _text(path))
        return rows[0][0] if rows else None

    def of_others(self, inbox: str, paths: Sequence[bytes], origin: str) -> list[int]:
        """The indexes of the paths that another origin delivered, or may have."""
        if not self._is_built():
            return list(range(len(paths)))
        ((found,),) = self.ask(_OTHERS, _json(paths), inbox, origin)
        return list(json.loads(found))

    def note_origin(self, inbox: str, origin: str) -> None:
        """Call this before a file of that origin is visible, since `record` comes only later."""
        with self._lock:
            self._noted.setdefault(inbox, set()).add(origin)

    def hidden_from(self, inbox: str, paths: Sequence[bytes], origin: str) -> set[int]:
        """The indexes of the paths about whose content that origin may not ask.

        In an inbox that other origins use, those are all that it has not delivered itself. A file
        that nobody delivered may be another's older version, or what a stage made of another's.
        """
        if not self._is_built():
            return set(range(len(paths)))
        with self._using():
            if inbox not in self._origins:
                self._origins[inbox] = {name for (name,) in self._db.execute(_ORIGINS, (inbox,))}
            if self._origins[inbox] | self._noted.get(inbox, set()) <= {origin}:
                return set()
            values = {"inbox": inbox, "origin": origin, "paths": _json(paths)}
            return set(json.loads(self._db.execute(_FOREIGN, values).fetchone()[0]))

    def record(self, inbox: str, shipment: str, paths: Sequence[bytes], takes_over: bool) -> None:
        """Note who delivered these paths, or found them there. `sync` makes that durable."""
        if paths:
            values = _record_of(inbox, shipment, paths, takes_over)
            with self._using():
                self._write(values)
                self._unsynced.append(values)

    def is_shared_with(self, inbox: str, path: bytes, origin: str) -> bool:
        if not self._is_built():
            raise AwaitsMending
        query = "SELECT 1 FROM sharers WHERE inbox = ? AND path = ? AND origin = ?"
        return bool(self.ask(query, inbox, _text(path), origin))

    def sync(self) -> None:
        with self._using() as db:
            db.commit()
            self._unsynced.clear()

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        """An error in one inbox's commit rolls back all inboxes' records, so they are redone."""
        with super()._using() as db:
            try:
                if not db.in_transaction:
                    for values in self._unsynced:
                        self._write(values)
                yield db
            except sqlite3.Error:
                db.rollback()
                raise

    def _write(self, values: _Record) -> None:
        if not values["takes_over"]:
            self._db.execute(_SHARE, values)
        elif self._db.execute("SELECT 1 FROM sharers LIMIT 1").fetchone():
            self._db.execute(_UNSHARE, values)
        self._db.execute(_RECORD, values)

    def _replay(
        self, node: str, log: LogFiles, topics: list[Topic], ends: Positions | None = None
    ) -> None:
        """Record every delivered file, or only those whose lines or receipts precede `ends`."""

        def is_wanted(batch: Batch) -> bool:
            return ends is None or batch.start < ends.get(batch.chain, Position())

        # A temporary table, because the log may name more files than memory holds.
        self._db.execute("DROP TABLE IF EXISTS temp.files")
        self._db.execute("CREATE TEMP TABLE files (shipment TEXT, n INTEGER, path BLOB)")
        self._db.execute("CREATE INDEX temp.by_shipment ON files (shipment)")
        receipts: dict[str, Receipt] = {}
        ranks: dict[str, str] = {}  # A repair ranks as the version that it restores.
        for topic in (topic for topic in topics if node in topic.sinks):
            wanted: set[bytes] = set()
            for batch in log.after(Chain(topic, node), Position()):
                given = {e.shipment: e for e in events_in(batch) if isinstance(e, Receipt)}
                receipts |= given
                wanted.update(name.encode() for name in given if is_wanted(batch))
            for batch in log.after(Chain(topic, topic.origin), Position()):
                ranks.update(_repairs_in(batch))
                if is_wanted(batch) or wanted.intersection(_SHIPMENTS_OF_FILES.findall(batch.text)):
                    files = (e for e in events_in(batch, b" file ") if isinstance(e, File))
                    own = (file for file in files if owner(file.shipment) == topic.origin)
                    rows = ((file.shipment, file.index, file.path) for file in own)
                    self._db.executemany("INSERT INTO files VALUES (?, ?, ?)", rows)
        for name in sorted(receipts, key=id_of):
            receipt = receipts[name]
            found = self._db.execute("SELECT n, path FROM files WHERE shipment = ?", (name,))
            held = [(n in receipt.had, path) for n, path in found if n not in receipt.refused]
            for had in (True, False):
                if paths := [p for h, p in held if h == had]:
                    self._write(_record_of(receipt.marker, ranks.get(name, name), paths, not had))
        self._db.execute("DROP TABLE files")


def _record_of(inbox: str, shipment: str, paths: Sequence[bytes], takes_over: bool) -> _Record:
    who = {"origin": owner(shipment), "id": id_of(shipment)}
    return {"inbox": inbox, "paths": _json(paths), "takes_over": takes_over, **who}


def _repairs_in(batch: Batch) -> Iterator[tuple[str, str]]:
    origin = batch.chain.topic.origin
    for plan in events_in(batch, b" restores=") if b" restores=" in batch.text else ():
        if isinstance(plan, Planned) and is_id(plan.restores) and owner(plan.shipment) == origin:
            yield plan.shipment, f"{origin}/{plan.restores}"


def _text(path: bytes) -> str:
    return path.decode("latin-1")  # Any bytes, reversibly.


def _json(paths: Sequence[bytes]) -> str:
    return json.dumps(list(map(_text, paths)))
