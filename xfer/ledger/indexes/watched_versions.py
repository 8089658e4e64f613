"""Index the newest shipped version of each watched file, and the sinks that hold it."""

import datetime
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import ClassVar

from msgspec import Struct, structs

from bus.signed_streams import Batch
from xfer.formats import events
from xfer.ledger.fold import timed_events_in
from xfer.ledger.holders import Holders
from xfer.ledger.indexes import sqlite_file
from xfer.ledger.indexes.index_base import POSITIONS_SCHEMA, LogIndex, Positions, Pruning
from xfer.ledger.log.damaged_ranges import Gap

_SCHEMA = """
CREATE TABLE IF NOT EXISTS versions (
    source BLOB PRIMARY KEY, status TEXT, digest TEXT, holders TEXT, held_us INTEGER,
    state TEXT, algorithm TEXT, shipment TEXT, n INTEGER) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_shipment ON versions (shipment) WHERE state = 'open';
-- Sinks that have answered a version's open shipment without taking the file. `shipment` is the
-- retry to that sink, or '' if there is none.
CREATE TABLE IF NOT EXISTS owed (
    source BLOB, sink TEXT, shipment TEXT, n INTEGER, PRIMARY KEY (source, sink)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS owed_by_shipment ON owed (shipment);
CREATE TRIGGER IF NOT EXISTS gone AFTER DELETE ON versions
    BEGIN DELETE FROM owed WHERE source = old.source; END;
CREATE TRIGGER IF NOT EXISTS shipped_anew AFTER UPDATE OF shipment ON versions
    BEGIN DELETE FROM owed WHERE source = old.source; END;
-- The open retries: shipments to one sink, beside a first one that stays open for the others.
CREATE TABLE IF NOT EXISTS besides (shipment TEXT PRIMARY KEY, sink TEXT);
CREATE TABLE IF NOT EXISTS plans (shipment TEXT PRIMARY KEY, algorithm TEXT);
-- The sinks whose earlier receipts an open shipment relies on, as `Holders` encodes them.
CREATE TABLE IF NOT EXISTS held_before (shipment TEXT PRIMARY KEY, sinks TEXT);
"""
_SHIPPED = """INSERT INTO versions SELECT column1, column2, column3, '', 0, 'open', ?, ?, column4
    FROM ({}) WHERE true ON CONFLICT (source) DO
    UPDATE SET status = excluded.status, digest = excluded.digest, state = 'open',
    holders = CASE WHEN instr(holders, '!') THEN still_unsound(holders,
        (SELECT sinks FROM held_before WHERE shipment = excluded.shipment)) ELSE '' END,
    held_us = CASE digest WHEN excluded.digest THEN held_us ELSE 0 END,
    algorithm = excluded.algorithm, shipment = excluded.shipment, n = excluded.n"""
_OPEN = "state = 'open' AND shipment = ?"
_KEPT = f"UPDATE versions SET status = ? WHERE {_OPEN} AND n = ?"
_OF_SHIPMENT = "state = 'open' AND shipment = :name AND {}"
_OF_BESIDE = "source IN (SELECT source FROM owed WHERE shipment = :name AND {})"
_CONFIRMED = "n IN (SELECT value FROM json_each(:files))"
_OWED = """INSERT OR IGNORE INTO owed SELECT source, :sink, '', 0 FROM versions
    WHERE state = 'open' AND shipment = :name AND NOT is_confirmed(holders, :sink)"""
_RESENT = "REPLACE INTO owed SELECT source, ?, ?, ? FROM versions WHERE source = ? AND digest = ?"
_OWED_AGAIN = """UPDATE owed SET shipment = '' WHERE shipment = :name AND sink = :sink
    AND NOT (SELECT is_confirmed(holders, :sink) FROM versions WHERE source = owed.source)"""
_CHANGED = """DELETE FROM versions WHERE source = :source
    AND (state != 'open' OR EXISTS (SELECT 1 FROM owed WHERE source = :source))"""
_HELD_SINCE = "held_us = CASE WHEN :is_new OR NOT held_us THEN :now_us ELSE held_us END"
_OWED_AFTER_RESTORE = """UPDATE owed SET shipment = ''
    WHERE sink = :sink AND shipment NOT IN (SELECT shipment FROM besides)"""
_MAY_CHANGE_A_VERSION = re.compile(rb"\n\S+ \S+ (?!asked |sealed |announced |listed )").search

_Change = Callable[[Holders, str], Holders]  # A method of `Holders` that takes a sink.


class Version(Struct, gc=False):
    """A watched file as it was last shipped."""

    source: bytes
    status: str
    digest: str
    holders: Holders
    held_us: int  # When the watch's rule came to hold, or else when the last holder was added.
    state: str  # "open" in a shipment, "closed", or "put back" after an interrupted deletion.
    algorithm: str
    shipment: str
    index: int
    # The sinks that did not take the file while others have yet to answer. Each has the name of
    # its retry, which is under way or has arrived, or else "".
    owed: dict[str, str] | None = None

    def is_under_way(self) -> bool:
        """Whether its shipment is open, or a retry is on its way to a sink that lacks the file."""
        owed = (self.owed or {}).items()
        is_resent = any(name and sink not in self.holders.confirmed for sink, name in owed)
        return self.state == "open" or is_resent


def _is_confirmed(holders: str, sink: str) -> bool:
    return sink in Holders.decode(holders).confirmed


def _still_unsound(holders: str, held_before: str | None) -> str:
    """A new shipment ends an audit's finding, unless it relies on that sink's earlier receipt."""
    relied_on = Holders.decode(held_before or "").confirmed
    return Holders(unsound=Holders.decode(holders).unsound & relied_on).encode()


def _with_finding(holders: Holders, sink: str) -> Holders:
    """For an open shipment, whose receipts the index may not have yet."""
    return structs.replace(holders, unsound=holders.unsound | {sink})


class WatchedVersionsIndex(LogIndex):
    """Tells a watch which of its files it has shipped as they are, and who has confirmed them."""

    FILE, SCHEMA = "versions.1.db", _SCHEMA + POSITIONS_SCHEMA
    TABLES = ("versions", "owed", "besides", "plans", "held_before")
    FUNCTIONS: ClassVar = {"is_confirmed": _is_confirmed, "still_unsound": _still_unsound}

    _open_at_start: set[str] | None = None
    _is_checked = False

    def check_against(self, open_at_start: set[str] | None) -> None:
        """Make the next catch-up close every shipment that is not in `open_at_start`.

        The index may have read a plan that the log has since lost, and no release would ever
        follow. Call this before any watch plans a shipment.
        """
        self._open_at_start = open_at_start

    def catch_up(self, synced: Positions) -> None:
        super().catch_up(synced)
        with self._lock:
            if self._is_checked or self._open_at_start is None:
                return
            with self._transaction() as db:
                for (name,) in db.execute("SELECT shipment FROM plans").fetchall():
                    if name not in self._open_at_start:
                        self._close(name, "closed")
            self._is_checked = True

    def of(self, sources: Sequence[bytes]) -> dict[bytes, Version]:
        with self._lock:
            rows = self._select_among("SELECT * FROM versions WHERE source IN ({})", sources)
            owed = self._select_among("SELECT * FROM owed WHERE source IN ({})", sources)
        decode = Holders.decode
        found = {
            source: Version(source, status, digest, decode(held), held_us, state, how, name, n)
            for source, status, digest, held, held_us, state, how, name, n in rows
        }
        for source, sink, name, _ in owed:
            version = found[source]
            version.owed = (version.owed or {}) | {sink: name}
        return found

    def restate(self, version: Version, status: str) -> None:
        """Store the new status of a file that was touched, but still has that version's digest."""
        query = "UPDATE versions SET status = ? WHERE source = ? AND digest = ?"
        with self._transaction() as db:  # Another thread may have folded a newer version meanwhile.
            db.execute(query, (status, version.source, version.digest))

    def closed_under(self, directory: bytes) -> Iterator[bytes]:
        rows = self._select_under("SELECT source FROM versions WHERE state != 'open'", directory)
        return (source for (source,) in rows)

    def forget(self, sources: Sequence[bytes]) -> None:
        """Drop the versions of files that have gone, unless they were shipped again meanwhile."""
        query = "DELETE FROM versions WHERE source = ? AND state != 'open'"
        with self._transaction() as db:
            db.executemany(query, [(source,) for source in sources])

    def _needs_twin(self, pruning: Pruning) -> bool:
        return pruning.ledger.has_watched

    def _on_loss(self, lost: Gap) -> None:
        """The lost part may have released any open shipment, whose files would wait for ever."""
        super()._on_loss(lost)
        self._db.execute("UPDATE versions SET state = 'closed' WHERE state = 'open'")

    def _fold(self, batch: Batch) -> None:
        # A relay's restart brings an `asked` line for each shipment, which need not be parsed.
        if not _MAY_CHANGE_A_VERSION(b"\n" + batch.text):
            return
        run = self._db.execute
        is_of_a_watch = self._value("SELECT 1 FROM plans LIMIT 1") or b" watch=" in batch.text
        besides = dict(run("SELECT * FROM besides").fetchall())
        files: list[events.File] = []
        for time, event in timed_events_in(batch, b"" if is_of_a_watch else None):
            if isinstance(event, events.File):
                files.append(event)
                continue
            self._add_files(files, besides)
            files = []
            match event:
                case events.Planned(shipment=name, watch=watch) if watch:
                    run("INSERT OR IGNORE INTO plans VALUES (?, ?)", (name, event.algorithm))
                    if event.held_by:
                        held_by = ",".join(event.held_by)
                        run("REPLACE INTO held_before VALUES (?, ?)", (name, held_by))
                    if event.beside:
                        besides[name] = event.to[0]
                        run("REPLACE INTO besides VALUES (?, ?)", (name, event.to[0]))
                case events.Kept(shipment=name, status=status) if status:
                    run(_KEPT, (status, name, event.index))
                case events.Doubted(sink=sink, restated=False):
                    self._change_holders(Holders.with_restored, sink, "true", {})
                    run(_OWED_AFTER_RESTORE, {"sink": sink})
                case events.Unsound(sink=sink, source=source, digest=digest):
                    which = "source = :source AND digest = :digest"
                    values = {"source": source, "digest": digest}
                    self._change_holders(Holders.with_unsound, sink, which, values)
                    self._change_holders(_with_finding, sink, f"{which} AND state = 'open'", values)
                case events.Changed(source=source):
                    run(_CHANGED, {"source": source})
                case events.Answered(shipment=name) if self._algorithm_of(name):
                    self._add_holders(_OF_SHIPMENT, event, time)
                    for sink in event.sinks:
                        run(_OWED, {"name": name, "sink": sink})
                case events.Released(shipment=name) if name in besides:
                    self._add_holders(_OF_BESIDE, event, time)
                    del besides[name]
                    self._close(name, "closed")
                case events.Released(shipment=name) if self._algorithm_of(name):
                    self._add_holders(_OF_SHIPMENT, event, time)
                    if not event.delete:
                        self._close(name, "closed")
                case events.Deleted(shipment=name) if self._algorithm_of(name):
                    rows = run(f"SELECT n, source FROM versions WHERE {_OPEN}", (name,)).fetchall()
                    gone = [(source,) for n, source in rows if n in event.files]
                    self._db.executemany("DELETE FROM versions WHERE source = ?", gone)
                    self._close(name, "put back" if event.interrupted else "closed")
        self._add_files(files, besides)

    def _algorithm_of(self, shipment: str) -> str:
        """The digest algorithm of an open shipment of a watch, and "" for any other shipment."""
        return self._value("SELECT algorithm FROM plans WHERE shipment = ?", shipment) or ""

    def _add_files(self, files: list[events.File], besides: dict[str, str]) -> None:
        for name, group in groupby(files, attrgetter("shipment")):
            if name in besides:
                resent = [(besides[name], name, f.index, f.source, f.digest) for f in group]
                self._db.executemany(_RESENT, resent)
            elif algorithm := self._algorithm_of(name):
                rows = ((f.source, f.status, f.digest, f.index) for f in group)
                sqlite_file.insert_many(self._db, _SHIPPED, rows, algorithm, name)

    def _add_holders(self, which: str, event: events.Released | events.Answered, time: str) -> None:
        since_us = event.satisfied_us if isinstance(event, events.Released) else 0
        now_us = since_us or int(datetime.datetime.fromisoformat(time).timestamp() * 1e6)
        for sink, files in event.holders.items():
            values: dict[str, object] = {"name": event.shipment, "now_us": now_us}
            values |= {"files": json.dumps(list(files)), "is_new": sink not in event.held_before}
            confirmed = which.format(_CONFIRMED)
            self._change_holders(Holders.with_receipt, sink, confirmed, values, _HELD_SINCE)

    def _change_holders(
        self, change: _Change, sink: str, which: str, values: Mapping[str, object], *also_set: str
    ) -> None:
        """Apply `change` to the holders of the rows that the condition `which` selects.

        Many rows share few values, so this runs one statement for each value rather than each row.
        """
        assignments = ", ".join(["holders = :new", *also_set])
        update = f"UPDATE versions SET {assignments} WHERE {which} AND holders = :old"
        select = f"SELECT DISTINCT holders FROM versions WHERE {which}"
        for (text,) in self._db.execute(select, values).fetchall():
            old = Holders.decode(text)
            if (new := change(old, sink)) != old:
                self._db.execute(update, {**values, "old": text, "new": new.encode()})

    def _close(self, shipment: str, state: str) -> None:
        for table in ("plans", "held_before"):
            self._db.execute(f"DELETE FROM {table} WHERE shipment = ?", (shipment,))
        if sink := self._value("SELECT sink FROM besides WHERE shipment = ?", shipment):
            self._db.execute(_OWED_AGAIN, {"name": shipment, "sink": sink})
            self._db.execute("DELETE FROM besides WHERE shipment = ?", (shipment,))
        self._db.execute(f"UPDATE versions SET state = ? WHERE {_OPEN}", (state, shipment))
