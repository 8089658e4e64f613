"""Index the delivered originals that wait to be freed because their writers cannot be seen.

For each, the index has the receipts that still count and the time at which its wait began. If the
index is lost after the log was pruned, such a file is only sent again and waits anew.
"""

from collections.abc import Callable, Mapping
from itertools import chain

import msgspec
from msgspec import Struct, structs

from bus.signed_streams import Batch
from xfer.formats.events import Changed, Deferred, Doubted, Unsound
from xfer.ledger.fold import events_in
from xfer.ledger.indexes.index_base import POSITIONS_SCHEMA, LogIndex, Pruning
from xfer.ledger.log.damaged_ranges import Gap

_SCHEMA = """
CREATE TABLE IF NOT EXISTS deferrals (source BLOB PRIMARY KEY, deferral BLOB) WITHOUT ROWID;
"""
_AMONG = "SELECT * FROM deferrals WHERE source IN ({})"
_IGNORING_CTIME = slice(3)  # The first fields of a status.
_VERBS = (b" deferred ", b" changed ", b" doubted ", b" unsound ")


class Deferral(Struct, array_like=True, gc=False):
    """One original's wait. It is stored by position, so new fields must go last."""

    status: str
    path: bytes
    algorithm: str
    digest: str  # Empty if the file has since been found to differ.
    inboxes: dict[str, str]  # For each sink whose receipt counts, its inbox's marker.
    reason: str
    boot: str
    uptime_s: float  # When the wait began, on the monotonic clock of that boot.
    age_s: float  # How old the file's times were when the wait began.
    last_age_s: float  # The same, when it was last deferred.
    times_lie: bool = False  # The content has changed while the times did not.


_decode = msgspec.msgpack.Decoder(Deferral).decode


class DeferralsIndex(LogIndex):
    """Remembers each deferred deletion, so that the file is not sent again while it waits."""

    FILE, SCHEMA = "deferrals.1.db", _SCHEMA + POSITIONS_SCHEMA

    def of(self, statuses: Mapping[bytes, str]) -> dict[bytes, Deferral]:
        """The deferrals of those sources that still have the same inode, size and mtime.

        A touch voids a file's receipts, because a sink may have touched the file while telling
        another node that it already holds it.
        """
        rows = self._select_among(_AMONG, list(statuses))
        found = {source: _decode(encoded) for source, encoded in rows}
        for source, deferral in found.items():
            if not _is_untouched(deferral.status, statuses[source]):
                deferral.inboxes = {}
        return {source: d for source, d in found.items() if _is_same(d.status, statuses[source])}

    def forget(self, top: bytes, is_gone: Callable[[bytes], bool]) -> None:
        """Drop the files at or under this path that have gone."""
        below = self._select_under("SELECT * FROM deferrals WHERE true", top)
        gone = [row for row in chain(self._select_among(_AMONG, [top]), below) if is_gone(row[0])]
        with self._transaction() as db:  # A row that has changed meanwhile is of a new file.
            db.executemany("DELETE FROM deferrals WHERE source = ? AND deferral = ?", gone)

    def keep(self, pruning: Pruning) -> None:
        """This index has no twin, so it reads the streams itself."""
        if pruning.ledger.has_deferred:
            self.catch_up(pruning.synced)

    def _fold(self, batch: Batch) -> None:
        if not any(verb in batch.text for verb in _VERBS):
            return
        for event in events_in(batch, b""):
            match event:
                case Deferred():
                    self._put(event.source, _after(self._get(event.source), event))
                case Changed() if known := self._get(event.source):
                    self._put(event.source, structs.replace(known, digest="", times_lie=True))
                case Unsound() if known := self._get(event.source):
                    if known.digest == event.digest:
                        known.inboxes.pop(event.sink, None)
                        self._put(event.source, known)
                case Doubted(restated=False):
                    self._void_receipts(event.sink)

    def _on_loss(self, lost: Gap) -> None:
        """The lost part may have said that a sink was restored, or that a file had changed."""
        super()._on_loss(lost)
        self._db.execute("DELETE FROM deferrals")

    def _void_receipts(self, sink: str) -> None:
        for source, row in self._db.execute("SELECT * FROM deferrals"):
            deferral = _decode(row)
            if deferral.inboxes.pop(sink, None) is not None:
                query = "UPDATE deferrals SET deferral = ? WHERE source = ?"
                self._db.execute(query, (msgspec.msgpack.encode(deferral), source))

    def _get(self, source: bytes) -> Deferral | None:
        encoded = self._value("SELECT deferral FROM deferrals WHERE source = ?", source)
        return _decode(encoded) if encoded else None

    def _put(self, source: bytes, deferral: Deferral) -> None:
        row = (source, msgspec.msgpack.encode(deferral))
        self._db.execute("REPLACE INTO deferrals VALUES (?, ?)", row)


def _after(known: Deferral | None, event: Deferred) -> Deferral:
    """A file that is deferred again, unchanged, keeps its receipts and the start of its wait."""
    new = Deferral(
        status=event.status,
        path=event.path,
        algorithm=event.algorithm,
        digest=event.digest,
        inboxes={sink: marker for sink, _, marker in (i.partition(":") for i in event.inboxes)},
        reason=event.reason,
        boot=event.boot,
        uptime_s=event.uptime_ms / 1000,
        age_s=event.age_ms / 1000,
        last_age_s=event.age_ms / 1000,
        times_lie=not event.digest,
    )
    if known and _is_same(known.status, new.status):
        is_unchanged = known.digest == new.digest
        if _is_untouched(known.status, new.status):
            has_changed = known.algorithm == new.algorithm and not is_unchanged
            new.times_lie |= known.times_lie or has_changed
            if is_unchanged and known.path == new.path:
                new.inboxes = known.inboxes | new.inboxes
        # The age that the times give now may come from a clock that has jumped since.
        if known.boot == new.boot and is_unchanged:
            new.uptime_s, new.age_s = known.uptime_s, known.age_s
        elif known.boot == new.boot:
            new.age_s = 0
    if new.times_lie:
        new.age_s = new.last_age_s = 0.0
    return new


def _is_same(status: str, other: str) -> bool:
    """Whether the inode, size and mtime agree."""
    return status.split(":")[_IGNORING_CTIME] == other.split(":")[_IGNORING_CTIME]


def _is_untouched(status: str, other: str) -> bool:
    """Compare all but the last field, the flag for sparseness, which write-back may change."""
    return status.rpartition(":")[0] == other.rpartition(":")[0]
