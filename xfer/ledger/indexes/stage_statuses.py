"""Index where each delivered file stands in its inbox's stages, from a sink's own events.

The node and commands share the file, and each brings it up to date before reading it.
"""

import sqlite3
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, structs

from bus.names import id_of, owner
from bus.signed_streams import Batch, Chain, Position, Topic
from xfer.formats.events import Entered, Processed, Queued
from xfer.ledger.fold import timed_events_in
from xfer.ledger.indexes.index_base import POSITIONS_SCHEMA, LogIndex, Pruning, convert_positions

_UP = """INSERT INTO counts VALUES (new.inbox, new.stage, new.status, 1)
    ON CONFLICT (inbox, stage, status) DO UPDATE SET files = files + 1;"""
_DOWN = """UPDATE counts SET files = files - 1
    WHERE (inbox, stage, status) = (old.inbox, old.stage, old.status);"""
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS files (number INTEGER PRIMARY KEY, inbox BLOB, path BLOB, shipment TEXT,
    nth INTEGER, sinks TEXT, digest TEXT, shoved INTEGER, newest TEXT, in_set TEXT,
    is_notice INTEGER, stages TEXT, stage TEXT, status TEXT, current BLOB, made BLOB, since TEXT,
    tries INTEGER, due_us INTEGER, reason BLOB, UNIQUE (inbox, path));
CREATE INDEX IF NOT EXISTS turns ON files (inbox, stage, status, in_set, due_us) WHERE stage != '';
CREATE INDEX IF NOT EXISTS sets ON files (in_set, stage) WHERE stage != '' AND in_set != '';
-- The files of a shipment whose `entered` line is yet to come.
CREATE TABLE IF NOT EXISTS queued (shipment TEXT, nth INTEGER, path BLOB, digest TEXT,
    PRIMARY KEY (shipment, nth)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS counts (inbox BLOB, stage TEXT, status TEXT, files INTEGER,
    PRIMARY KEY (inbox, stage, status));
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON files BEGIN {_UP} END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON files BEGIN {_DOWN} END;
CREATE TRIGGER IF NOT EXISTS moved AFTER UPDATE OF stage, status ON files BEGIN {_DOWN} {_UP} END;
"""
PAGE = 1000
_ANY_OFFSET = 1 << 59


class StageRow(Struct):
    """Where the newest version of a path stands in the stages."""

    number: int | None
    inbox: bytes
    path: bytes
    shipment: str  # The one that started its stages. `nth` is the file's index in that shipment.
    nth: int
    sinks: str  # Of that shipment's topic, with commas.
    digest: str
    shoved: bool
    newest: str  # The rank of the last shipment that delivered it or found it there.
    in_set: str  # The last atomic set that held it.
    is_notice: bool
    stages: str  # As the inbox listed them at the delivery, with commas.
    stage: str  # The first stage that the file has yet to pass. Empty once it is ready.
    status: str  # At that stage.
    current: bytes  # The file's present path, which a stage may have changed.
    made: bytes  # The last file that a stage made of any version.
    since: str
    tries: int = 0
    due_us: int = 0
    reason: bytes = b""

    @property
    def topic(self) -> Topic:
        return Topic(owner(self.shipment), tuple(self.sinks.split(",")))

    def passed(self) -> list[str]:
        names = self.stages.split(",")
        return names[: names.index(self.stage)] if self.stage else names

    def said(self, status: str, **keys: Any) -> Processed:
        """The event that gives this file a new status. `keys` are its optional fields."""
        return Processed(self.shipment, self.nth, self.path, self.stage, status, self.inbox, **keys)


class StageCount(Struct):
    """How many of an inbox's files have one status at one stage."""

    inbox: bytes
    stage: str  # Empty for those that are ready.
    status: str
    files: int


class StageStatusIndex(LogIndex):
    """Holds the stage and status of each file in the inboxes of the node that it is given."""

    FILE, SCHEMA, TABLES = "stages.1.db", _SCHEMA + POSITIONS_SCHEMA, ("files", "queued")
    IS_SHARED = True

    def catch_up_with_files(self) -> None:
        """For a command, which has no ledger: read all that the log's files hold, synced or not."""
        chains = filter(self._follows, self._log.chains())
        newest = {chain: max(self._log.streams(chain), default="") for chain in chains}
        self.catch_up({chain: Position(stream, _ANY_OFFSET) for chain, stream in newest.items()})

    def select(self, where: str, *values: object) -> list[StageRow]:
        return [StageRow(*found) for found in self.ask(f"SELECT * FROM files {where}", *values)]

    def counts(self) -> list[StageCount]:
        return [StageCount(*found) for found in self.ask("SELECT * FROM counts WHERE files > 0")]

    def pages(self, unfinished: bool) -> Iterator[list[StageRow]]:
        """All rows, or only those that are not ready, in the order of delivery."""
        after, only = 0, "AND stage != ''" * unfinished
        while page := self.select(f"WHERE number > ? {only} ORDER BY number LIMIT {PAGE}", after):
            yield page
            after = page[-1].number or 0

    def is_set_ready(self, name: str) -> bool:
        query = "SELECT 1 FROM files WHERE in_set = ? AND stage != '' AND in_set != '' LIMIT 1"
        return not self.ask(query, name)

    def _follows(self, chain: Chain) -> bool:
        return is_as_sink(chain, self._node)

    def _needs_twin(self, pruning: Pruning) -> bool:
        chains = filter(self._follows, pruning.streams)
        files = (file for chain in chains for file in pruning.streams[chain])
        return any(b" queued shipment=" in file.read_bytes() for file in files)

    def _migrate(self, db: sqlite3.Connection, version: int) -> None:
        """Version 1 named a chain by its origin and sinks, and did not record what was pruned."""
        select = f"origin || ':' || sinks || '/{self._node}', stream, offset"
        convert_positions(db, "positions", "origin, sinks, stream, offset", select)
        if self._is_twin:  # Any stream that the twin has read may be gone.
            convert_positions(db, "pruned", "chain", "*")
            db.execute("INSERT INTO pruned SELECT * FROM positions")

    def _fold(self, batch: Batch) -> None:
        sinks = ",".join(batch.chain.topic.sinks)
        if not any(verb in batch.text for verb in (b" queued ", b" entered ", b" processed ")):
            return
        for time, event in timed_events_in(batch, b" shipment="):
            if isinstance(event, Queued):
                self._db.execute("REPLACE INTO queued VALUES (?, ?, ?, ?)", structs.astuple(event))
            elif isinstance(event, Entered):
                query = "SELECT nth, path, digest FROM queued WHERE shipment = ? ORDER BY nth"
                for nth, path, digest in self._db.execute(query, (event.shipment,)):
                    self._enter(time, sinks, event, Queued(event.shipment, nth, path, digest))
                self._db.execute("DELETE FROM queued WHERE shipment = ?", (event.shipment,))
            elif isinstance(event, Processed):
                self._advance(time, event)

    def _row(self, inbox: bytes, path: bytes) -> StageRow | None:
        query = "SELECT * FROM files WHERE inbox = ? AND path = ?"
        found = self._db.execute(query, (inbox, path)).fetchone()
        return StageRow(*found) if found else None

    def _enter(self, time: str, sinks: str, entered: Entered, file: Queued) -> None:
        """Start a delivered file on its stages, unless that content has entered them already."""
        name, old = entered.shipment, self._row(entered.inbox, file.path)
        rank = f"{owner(name)}/{entered.restores or id_of(name)}"
        digest, in_set = f"{entered.algorithm}:{file.digest}", name if entered.is_set else ""
        is_notice, was_there = file.index == entered.notice, file.index in entered.had
        if old:
            is_older = owner(old.newest) == owner(name) and rank < old.newest
            # After a crash, the event may be logged twice. An older version is entered only if it
            # was really delivered, because a consumer had taken the newer one.
            if name in (old.shipment, old.newest) or (is_older and was_there):
                return
            is_same = old.digest == digest or not old.digest.startswith(f"{entered.algorithm}:")
            if was_there and is_same and not entered.shoved:
                is_notice = is_notice if in_set else old.is_notice
                query = "UPDATE files SET newest = ?, in_set = ?, is_notice = ? WHERE number = ?"
                self._db.execute(query, (rank, in_set or old.in_set, is_notice, old.number))
                return
            self._db.execute("DELETE FROM files WHERE number = ?", (old.number,))
        values = structs.astuple(StageRow(
            None, entered.inbox, file.path, name, file.index, sinks, digest, entered.shoved, rank,
            in_set, is_notice, ",".join(entered.stages), entered.stages[0], "waiting", file.path,
            old.made if old else b"", time,
        ))  # fmt: skip
        self._db.execute(f"INSERT INTO files VALUES ({','.join('?' * len(values))})", values)

    def _advance(self, time: str, event: Processed) -> None:
        row = self._row(event.inbox, event.path)
        if row and event.made:  # Also if a newer version has come meanwhile.
            self._db.execute("UPDATE files SET made = ? WHERE number = ?", (event.made, row.number))
        if row is None or (row.shipment, row.stage) != (event.shipment, event.stage):
            return
        stage = [*row.stages.split(","), ""][len(row.passed()) + event.has_passed()]
        status = event.status_after(row.status) if stage else "complete"
        self._db.execute(
            "UPDATE files SET stage = ?, status = ?, current = ?, since = ?, tries = ?, due_us = ?,"
            " reason = ? WHERE number = ?",
            (stage, status, event.made or row.current, time, event.tries, event.due_us,
             event.reason, row.number),
        )  # fmt: skip


def is_as_sink(chain: Chain, node: str) -> bool:
    return chain.author == node and node in chain.topic.sinks
