"""The base of the indexes that follow the log: their positions, catching up, and their twins.

An index records how far it has read each chain in the same transaction as its rows, so it is right
after any crash. Before streams are pruned, a twin of the index in `log/.kept/` reads them. An index
that is deleted, or that has missed a pruned stream, starts again from a copy of its twin.
"""

import heapq
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import starmap, takewhile
from pathlib import Path
from typing import ClassVar, Self

from msgspec import Struct

from bus.signed_streams import Batch, Chain, Position, Topic
from xfer.ledger.fold import Ledger, time_of
from xfer.ledger.indexes.sqlite_file import SqliteFile
from xfer.ledger.log.damaged_ranges import Gap
from xfer.ledger.log.log_files import LogFiles

Positions = Mapping[Chain, Position]

_COLUMNS = "(chain TEXT PRIMARY KEY, stream TEXT, at INTEGER)"
POSITIONS_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS positions {_COLUMNS};
-- Only in a twin: up to where each chain may have been pruned.
CREATE TABLE IF NOT EXISTS pruned {_COLUMNS};
"""
# The most log that one transaction folds, so that no other user of the index waits long.
_STEP_BYTES = 4 << 20
_START = Position()


class Pruning(Struct):
    """The streams that are about to be deleted from a log."""

    log: LogFiles
    ledger: Ledger
    streams: dict[Chain, list[Path]]
    ends: Positions  # Where the last of those streams ends in each chain.
    synced: Positions  # How far each chain that this node writes is on disk.


class LogIndex(SqliteFile, ABC):
    """Owns the tables that one fold of the log fills. Several threads may use it at once."""

    FILE: ClassVar[str]  # A `{}` in it stands for the node.
    TABLES: ClassVar[tuple[str, ...]] = ()  # Those to copy from the twin.
    VERSION = 2

    def __init__(self, directory: Path, log: LogFiles, node: str = "") -> None:
        """`node` is for an index that covers the events of one origin or sink."""
        super().__init__(directory / self.FILE.format(node))
        self._log, self._node, self._twin_file = log, node, log.kept / self.FILE.format(node)

    def catch_up(self, synced: Positions) -> None:
        """Read the chains at least this far. Another thread may have read further already."""
        for _ in self.catch_up_in_steps(synced):
            pass

    def catch_up_in_steps(self, synced: Positions) -> Iterator[None]:
        """Yields between transactions, when it holds no lock."""
        ends = self._followed(synced)
        with self._using():
            is_current = self._positions() == ends
        while not (is_current or self._step(ends, lambda: False)):
            yield

    def keep(self, pruning: Pruning) -> None:
        """Make durable whatever this index needs of the streams that are about to be deleted."""
        synced = self._followed(pruning.synced)
        ends = {chain: end for chain, end in pruning.ends.items() if chain in synced}
        if not (ends and (self._twin_file.exists() or self._needs_twin(pruning))):
            return
        with self._log.index_lock, closing(self._twin()) as twin:
            twin._read_past(ends, synced)
        if self.IS_SHARED:  # The lock does not stop a command from reading a stream being deleted.
            with closing(self):
                self.catch_up(synced)

    @abstractmethod
    def _fold(self, batch: Batch) -> None:
        """Apply the batch's events to the tables."""

    def _follows(self, chain: Chain) -> bool:
        return chain.author == chain.topic.origin

    def _needs_twin(self, pruning: Pruning) -> bool:
        """Whether the streams may say anything that this index stores."""
        return True

    def _twin(self) -> Self:
        return type(self)(self._log.kept, self._log, self._node)

    def _on_loss(self, lost: Gap) -> None:
        """Skip a part of the log whose loss an operator has accepted."""
        self._set_position(lost.chain, lost.end)

    def _migrate(self, db: sqlite3.Connection, version: int) -> None:
        """Version 1 named a chain by its topic alone, since the author was always the origin."""
        for table in ("positions", "pruned"):
            chain = "topic || '/' || substr(topic, 1, instr(topic, ':') - 1)"
            convert_positions(db, table, "topic, stream, at", f"{chain}, stream, at")

    def _followed(self, positions: Positions) -> Positions:
        return {chain: at for chain, at in positions.items() if self._follows(chain)}

    def _read_past(self, ends: Positions, synced: Positions) -> None:
        """As the twin: read no further than it takes to pass the ends, and record them."""

        def has_passed() -> bool:
            positions = self._positions()
            return all(positions.get(chain, _START) >= end for chain, end in ends.items())

        while not self._step(synced, has_passed):
            pass
        with self._transaction():
            before = self._positions("pruned")
            for chain, end in ends.items():
                self._set_position(chain, max(end, before.get(chain, _START)), "pruned")
        self._sync_directories()

    def _step(self, ends: Positions, is_enough: Callable[[], bool]) -> bool:
        """Fold one transaction's worth of the log. Returns whether that was the last."""
        size = 0
        with self._log.index_lock, self._transaction():
            self._align(ends)
            for batch in self._unread(ends):
                if is_enough():
                    break
                self._fold(batch)
                self._set_position(batch.chain, batch.end)
                size += len(batch.text)
                if size > _STEP_BYTES:
                    return False
        return True

    def _align(self, ends: Positions) -> None:
        """Deal with a log that no longer has what the index needs next, or what it has read."""
        positions = self._positions()
        # A chain's newest stream is never pruned, so most calls need not open the twin.
        behind = [c for c, end in ends.items() if positions.get(c, _START).stream < end.stream]
        behind += self._lost(ends, {})  # The stream at which `ends` stop may be pruned by now.
        if not behind:
            return
        pruned = self._pruned()
        has_missed = any(positions.get(c, _START) < pruned.get(c, _START) for c in behind)
        # A command reads unsynced events too. If those were lost, their rows must go with them.
        if not self._is_twin and (has_missed or (self.IS_SHARED and self._lost(ends, pruned))):
            self._start_again()
        for chain in self._lost(ends, pruned):
            # The index has read what the log held at the node's start. To read that again would
            # revive the receipts that an audit has voided since.
            if restored := self._log.synced_at_start.get(chain):
                self._set_position(chain, min(restored, self._positions()[chain]))
            else:
                self._db.execute("DELETE FROM positions WHERE chain = ?", (_key(chain),))

    def _lost(self, ends: Positions, pruned: Positions) -> list[Chain]:
        """The chains in which the log has gone backwards.

        Such a chain lacks the position that the index has reached, and pruning does not explain
        that. The log was restored from a backup, or lost and begun again. To be ahead of `ends` is
        no sign of it, since a caller's `ends` may be older than another thread's.
        """
        return [
            chain
            for chain, at in self._positions().items()
            if at != ends.get(chain) and not self._log.holds(chain, at)
            if at > min(pruned.get(chain, _START), ends.get(chain, _START))
        ]

    def _pruned(self) -> Positions:
        if self._is_twin:
            return self._positions("pruned")
        if not self._twin_file.exists():
            return {}
        with closing(self._twin()) as twin, twin._using():
            return twin._pruned()

    def _start_again(self) -> None:
        tables = (*self.TABLES, "positions")
        for table in tables:
            self._db.execute(f"DELETE FROM {table}")
        if self._twin_file.exists():
            self._copy_from(self._twin(), tables)

    def _unread(self, ends: Positions) -> Iterator[Batch]:
        """The chains are merged by time, so that the newest event about a file is folded last."""
        starts = self._positions()

        def unread(chain: Chain, end: Position) -> Iterator[Batch]:
            start = starts.get(chain, _START)
            batches = self._log.after(chain, start, self._on_loss) if start < end else ()
            return takewhile(lambda batch: batch.end <= end, batches)

        return heapq.merge(*starmap(unread, ends.items()), key=time_of)

    def _positions(self, table: str = "positions") -> Positions:
        rows = self._db.execute(f"SELECT chain, stream, at FROM {table}")
        return {_chain(key): Position(stream, offset) for key, stream, offset in rows}

    def _set_position(self, chain: Chain, position: Position, table: str = "positions") -> None:
        row = (_key(chain), position.stream, position.offset)
        self._db.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", row)


def convert_positions(db: sqlite3.Connection, table: str, old_columns: str, select: str) -> None:
    """Rebuild a table of positions in its present form. `select` makes a new row of an old one."""
    db.execute(f"CREATE TABLE IF NOT EXISTS {table} ({old_columns})")
    rows = db.execute(f"SELECT {select} FROM {table}").fetchall()
    db.execute(f"DROP TABLE {table}")
    db.execute(f"CREATE TABLE {table} {_COLUMNS}")
    db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?)", rows)


def _key(chain: Chain) -> str:
    return f"{chain.topic}/{chain.author}"


def _chain(key: str) -> Chain:
    topic, author = key.split("/")
    origin, sinks = topic.split(":")
    return Chain(Topic(origin, tuple(sinks.split(",")) if sinks else ()), author)
