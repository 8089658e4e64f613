"""An index that follows this node's own events in the log, and so is right after any crash.

If it is deleted, or has yet to read a stream that is pruned, it is begun again from its kept twin.
One worker uses it.
"""

import heapq
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import starmap, takewhile
from pathlib import Path
from typing import ClassVar

from bus.streams import Batch, Chain, Position
from xfer.ledger.indexes import database
from xfer.ledger.log.gaps import Gap
from xfer.ledger.log.log_files import LogFiles

_POSITIONS = """
CREATE TABLE IF NOT EXISTS positions (topic TEXT PRIMARY KEY, stream TEXT, at INTEGER);
CREATE TABLE IF NOT EXISTS pruned (topic TEXT PRIMARY KEY, stream TEXT, at INTEGER);
"""


class LogIndex(ABC):
    FILE: ClassVar[str]
    SCHEMA: ClassVar[str]
    TABLES: ClassVar[tuple[str, ...]]

    def __init__(self, index: Path, log: LogFiles) -> None:
        self._file, self._log = index / self.FILE, log
        self._connection: sqlite3.Connection | None = None

    @classmethod
    def keep(
        cls,
        log: LogFiles,
        synced: dict[Chain, Position],
        ends: dict[Chain, Position],
        is_needed: bool,
    ) -> None:
        """Before each chain is pruned up to its end."""
        own = {chain: end for chain, end in ends.items() if chain in synced}
        if own and (is_needed or (log.kept / cls.FILE).exists()):
            with closing(cls(log.kept, log)) as twin:
                twin._stand_in_for(synced, own)
            database.sync_names(log.kept / cls.FILE)

    @property
    def _db(self) -> sqlite3.Connection:
        if self._connection is None:
            synchronous = "FULL" if self._file.parent == self._log.kept else "NORMAL"
            self._connection = database.connect(self._file, self.SCHEMA + _POSITIONS, synchronous)
            self._prepare(self._connection)
        return self._connection

    def _prepare(self, db: sqlite3.Connection) -> None:  # noqa: B027
        """Register any SQL functions that the index uses."""

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def catch_up(self, synced: dict[Chain, Position]) -> None:
        with database.explained(self._file), self._db:
            if self._has_missed_pruned(synced):
                database.copy(self._log.kept / self.FILE, self._db, *self.TABLES, "positions")
            self._read(synced, lambda: False)

    @abstractmethod
    def _take(self, batch: Batch) -> None: ...

    def _pass(self, lost: Gap) -> None:
        """Go on behind a part of the log that an operator has given up."""
        self._set_position(lost.chain, lost.end)

    def _stand_in_for(self, synced: dict[Chain, Position], ends: dict[Chain, Position]) -> None:
        """As the twin: read as far as it takes to pass those ends."""

        def has_passed() -> bool:
            return all(self._position(chain) >= end for chain, end in ends.items())

        with database.explained(self._file), self._db:
            self._read(synced, has_passed)
            for chain, end in ends.items():
                self._set_position(chain, max(end, self._position(chain, "pruned")), "pruned")

    def _read(self, synced: dict[Chain, Position], is_enough: Callable[[], bool]) -> None:
        # One is past its end if the log was lost, and begun again with the clock set back.
        starts = {c: at for c, end in synced.items() if (at := self._position(c)) <= end}
        for batch in in_order(self._log, starts, synced, self._pass):
            if is_enough():
                return
            self._take(batch)
            self._set_position(batch.chain, batch.end)

    def _position(self, chain: Chain, table: str = "positions") -> Position:
        query = f"SELECT stream, at FROM {table} WHERE topic = ?"
        return Position(*self._db.execute(query, (str(chain.topic),)).fetchone() or ())

    def _set_position(self, chain: Chain, position: Position, table: str = "positions") -> None:
        row = (str(chain.topic), position.stream, position.offset)
        self._db.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", row)

    def _has_missed_pruned(self, synced: dict[Chain, Position]) -> bool:
        """The newest stream is never pruned, so most calls need not look."""
        behind = [c for c, end in synced.items() if self._position(c).stream < end.stream]
        if not (behind and (self._log.kept / self.FILE).exists()):
            return False
        with closing(type(self)(self._log.kept, self._log)) as twin:
            return any(self._position(c) < twin._position(c, "pruned") for c in behind)


def in_order(
    log: LogFiles,
    starts: Mapping[Chain, Position],
    ends: Mapping[Chain, Position],
    on_loss: Callable[[Gap], None] | None = None,
) -> Iterator[Batch]:
    """Topics are merged by time, so that the newest word on a file is folded last."""

    def unread(chain: Chain, end: Position) -> Iterator[Batch]:
        start = starts.get(chain, Position())
        batches = log.after(chain, start, on_loss) if start < end else ()
        return takewhile(lambda batch: batch.end <= end, batches)

    return heapq.merge(*starmap(unread, ends.items()), key=lambda batch: batch.text[:27])
