"""Index the names that notices have brought, and the notices that are not yet finished.

A notice's `announced` lines count only once its `judged` line follows, so a crash between them
leaves no name on record.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import cast

import msgspec
from msgspec import Struct

from bus.signed_streams import Batch, Chain
from xfer.formats.events import Announced, Completed, Event, Finished, Judged
from xfer.ledger.fold import events_in
from xfer.ledger.holders import Holders
from xfer.ledger.indexes import sqlite_file
from xfer.ledger.indexes.index_base import POSITIONS_SCHEMA, LogIndex, Pruning

_SCHEMA = """
-- `holders` are the sinks that had the file's set when that was completed, and NULL until then.
CREATE TABLE IF NOT EXISTS received (
    source BLOB PRIMARY KEY, notice TEXT, holders TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS notices (
    notice TEXT PRIMARY KEY, watch BLOB, source BLOB, was BLOB, judged BLOB, completed BLOB);
CREATE INDEX IF NOT EXISTS by_source ON notices (source);
CREATE INDEX IF NOT EXISTS by_was ON notices (was);
-- The files that each notice lists, in the order of their rowids.
CREATE TABLE IF NOT EXISTS members (notice TEXT, path BLOB, source BLOB, status TEXT, digest TEXT);
CREATE INDEX IF NOT EXISTS by_notice ON members (notice);
-- The notice whose members are being read, until it is judged.
CREATE TABLE IF NOT EXISTS unjudged (notice TEXT PRIMARY KEY);
"""
_OWN = "notice = :notice AND source IN (SELECT source FROM members WHERE notice = :notice)"
_ACCEPT = "REPLACE INTO received SELECT source, notice, NULL FROM members WHERE notice = :notice"
_decode_judged = msgspec.msgpack.Decoder(Judged).decode
_decode_completed = msgspec.msgpack.Decoder(Completed).decode


class NoticeDelivery(Struct):
    """A notice that is judged and not yet finished."""

    judged: Judged
    completed: Completed | None


class ReceivedName(Struct, gc=False):
    """Which accepted notice listed a file."""

    notice: str
    holders: Holders | None  # The sinks that had its set when that was completed. None until then.


class NoticeDeliveriesIndex(LogIndex):
    """Tells a notice watch which notice listed a file, and which notices are unfinished."""

    FILE, SCHEMA = "deliveries.1.db", _SCHEMA + POSITIONS_SCHEMA
    TABLES = ("received", "notices", "members", "unjudged")

    def received(self, sources: Sequence[bytes]) -> dict[bytes, ReceivedName]:
        rows = self._select_among("SELECT * FROM received WHERE source IN ({})", sources)
        return {
            source: ReceivedName(notice, None if holders is None else Holders.decode(holders))
            for source, notice, holders in rows
        }

    def open_in(
        self, watch: bytes, touching: Collection[bytes] | None = None
    ) -> list[NoticeDelivery]:
        """The watch's unfinished notices, oldest first.

        With `touching`, only those that are or were at one of these paths, or that list one.
        """
        select = "SELECT notice, watch, judged, completed FROM notices WHERE"
        if touching is None:
            rows = self.ask(f"{select} watch = ?", watch)
        else:
            paths = list(touching)
            with self._lock:
                listing = list({entry.notice for entry in self.received(paths).values()})
                rows = self._select_among(f"{select} notice IN ({{}})", listing)
                for column in ("source", "was"):
                    rows += self._select_among(f"{select} {column} IN ({{}})", paths)
        return [
            NoticeDelivery(_decode_judged(judged), completed and _decode_completed(completed))
            for _, directory, judged, completed in sorted(set(rows))
            if directory == watch
        ]

    def members(self, notice: str) -> list[Announced]:
        rows = self.ask("SELECT * FROM members WHERE notice = ? ORDER BY rowid", notice)
        return [Announced(*row) for row in rows]

    def _follows(self, chain: Chain) -> bool:
        """A node logs its notices on the topic that has no sinks."""
        return super()._follows(chain) and not chain.topic.sinks

    def _needs_twin(self, pruning: Pruning) -> bool:
        return pruning.ledger.has_judged

    def _fold(self, batch: Batch) -> None:
        for notice, group in groupby(events_in(batch, b" notice="), _announced_by):
            if notice:
                self._add_members(notice, cast(Iterator[Announced], group))
            else:
                for event in group:
                    self._on_event(event)

    def _on_event(self, event: Event) -> None:
        run, encode = self._db.execute, msgspec.msgpack.encode
        match event:
            case Judged():
                self._on_judged(event)
            case Completed(notice):
                holders = Holders.of(event.holders).encode()
                values = {"notice": notice, "to": holders, "is": encode(event)}
                run(f"UPDATE received SET holders = :to WHERE {_OWN}", values)
                run("UPDATE notices SET completed = :is WHERE notice = :notice", values)
            case Finished(notice):
                run("DELETE FROM members WHERE notice = ?", (notice,))
                run("DELETE FROM notices WHERE notice = ?", (notice,))

    def _add_members(self, notice: str, members: Iterator[Announced]) -> None:
        """Replace any earlier members, since a restored log makes the index read lines again."""
        if self._db.execute("INSERT OR IGNORE INTO unjudged VALUES (?)", (notice,)).rowcount:
            self._db.execute("DELETE FROM members WHERE notice = ?", (notice,))
        rows = ((notice, each.path, each.source, each.status, each.digest) for each in members)
        sqlite_file.insert_many(self._db, "INSERT INTO members {}", rows)

    def _on_judged(self, judged: Judged) -> None:
        run, notice = self._db.execute, judged.notice
        run("DELETE FROM unjudged WHERE notice = ?", (notice,))
        run("DELETE FROM members WHERE notice IN unjudged")
        run("DELETE FROM unjudged")
        row = (notice, judged.watch, judged.source, judged.was, msgspec.msgpack.encode(judged))
        run("REPLACE INTO notices VALUES (?, ?, ?, ?, ?, NULL)", row)
        if judged.verdict == "done":
            run(_ACCEPT, {"notice": notice})
        elif judged.forgets:
            run(f"DELETE FROM received WHERE {_OWN}", {"notice": notice})


def _announced_by(event: Event) -> str:
    return event.notice if isinstance(event, Announced) else ""
