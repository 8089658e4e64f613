"""Delete the log's old streams, oldest first, and nothing that a promise still needs.

What stays of each chain:

- its newest stream, which holds its position and key, and whose preface restates the rest;
- every stream from the first event of a shipment that is still open;
- of an origin's chain, every stream from its last restatement, which a late neighbour needs.

The order of writes that makes a crash safe:

1. Open a new stream in each of our own chains that has old ones.
2. Sync the log, so that no stream is deleted because of an event that may yet be lost.
3. Fold what the streams say about paths into the indexes' twins in `log/.kept/`, and sync those.
4. Remove the streams from the record of synced lengths, and sync that.
5. Unlink the streams. Any that come back after a power loss are harmlessly folded again.

`LogFiles.index_lock` keeps a stream from being deleted while an index reads it.
"""

from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

from bus.broadcast import Broadcast
from bus.clock import Clock
from bus.log_lines import timestamp
from bus.signed_streams import Chain, Position, Topic
from xfer.base.actions import Emit, Post, Report
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import EXPECTED, cause
from xfer.formats.events import Pruned
from xfer.fs import durable
from xfer.ledger.fold import events_in
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log.log_files import batches_in

_ROUNDS = 8  # In each span of retention, but at most one a second and at least one a day.
_ABOVE_ALL = "~"  # Sorts after the name of any stream.

_Needed = dict[Chain, str]  # The first stream of each chain that must stay.


class LogPruner:
    """Runs the rounds of pruning, one at a time."""

    def __init__(self, ledger_store: LedgerStore, bus: Broadcast, clock: Clock, emit: Emit) -> None:
        self._ledger_store, self._ledger = ledger_store, ledger_store.ledger
        self._log, self._name = ledger_store.log, ledger_store.ledger.node
        self._index, self._bus, self._clock, self._emit = ledger_store.index, bus, clock, emit
        self._runner = Runner(emit)
        self._round: Future[None] | None = None
        # The time of the last round is on disk, because a home may only ever run for moments.
        self._stamp, self._last_round_us = self._index / "pruned", 0
        with suppress(OSError, ValueError):
            self._last_round_us = int(self._stamp.read_bytes())

    @property
    def is_busy(self) -> bool:
        return self._round is not None and not self._round.is_done()

    def tick(self, keep_s: float | None) -> None:
        """Start a round if one is due. With no `keep_s`, the log is kept for ever."""
        # A ledger that lacks some events cannot tell which streams are still needed.
        if keep_s is None or self.is_busy or self._ledger_store.unfolded:
            return
        utc_us, pause_s = self._clock.utc_us, min(max(keep_s / _ROUNDS, 1), 86400)
        if abs(utc_us - self._last_round_us) >= pause_s * 1e6:
            self._last_round_us = utc_us
            self._round = self._runner.spawn(self._run_round(utc_us - int(keep_s * 1e6)))

    async def _run_round(self, before_us: int) -> None:
        work = self._runner.work
        try:
            needed = self._needed(once_renewed=True)
            if chains := await work("prune", partial(self._find, needed, before_us)):
                await self._prune(chains, before_us)
            await work("prune", self._save_stamp)
        except EXPECTED as error:
            self._emit(Report("note", f"cannot prune the log: {cause(error)}"))

    async def _prune(self, chains: list[Chain], before_us: int) -> None:
        own_topic = Topic(self._name)
        renewed = [chain.topic for chain in chains if chain.author == self._name]
        for topic in dict.fromkeys([*renewed, own_topic]):
            if topic in renewed:
                self._bus.end_stream(topic)
            self._emit(Post(topic, [Pruned(timestamp(before_us))]))
        await self._runner.synced(own_topic)
        needed = self._needed()
        synced = {c: at for c, at in self._ledger.positions.items() if c.author == self._name}
        await self._runner.synced(own_topic)  # Step 2, for the events that `needed` rests on.
        first_kept = {chain: needed[chain] for chain in chains}
        await self._runner.work("prune", partial(self._delete, first_kept, before_us, synced))

    def _needed(self, once_renewed: bool = False) -> _Needed:
        """The streams that are needed now, or else once step 1 is done."""
        ledger, needed = self._ledger, {}
        for chain, position in ledger.positions.items():
            if chain.author == self._name and once_renewed:
                needed[chain] = _ABOVE_ALL
            elif chain.author == chain.topic.origin and chain.topic.sinks:
                needed[chain] = ledger.restated.get(chain.topic, "")
            else:
                needed[chain] = position.stream
        for shipment in ledger.shipments.values():
            for author, stream in shipment.since.items():
                chain = Chain(shipment.topic, author)
                needed[chain] = min(stream, needed[chain])
        return needed

    def _find(self, needed: _Needed, before_us: int) -> list[Chain]:
        """In a worker. The chains that have something to prune."""
        old = {chain: self._old(chain, first, before_us) for chain, first in needed.items()}
        return [chain for chain, files in old.items() if files and not _only_says_pruned(files)]

    def _delete(self, needed: _Needed, before_us: int, synced: dict[Chain, Position]) -> None:
        """In a worker: steps 3 to 5. The indexes are imported late, since they import SQLite.

        `ShippedFilesIndex` is not among them. An audit reports which shipments were pruned before
        its index could read them.
        """
        from xfer.ledger.indexes.index_base import Pruning
        from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex
        from xfer.ledger.indexes.path_owners import PathOwnersIndex
        from xfer.ledger.indexes.stage_statuses import StageStatusIndex
        from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex

        old = {chain: self._old(chain, first, before_us) for chain, first in needed.items()}
        ends = {c: Position(f[-1].stem, f[-1].stat().st_size) for c, f in old.items() if f}
        pruning = Pruning(log=self._log, ledger=self._ledger, streams=old, ends=ends, synced=synced)
        WatchedVersionsIndex(self._index, self._log).keep(pruning)
        NoticeDeliveriesIndex(self._index, self._log).keep(pruning)
        # This one has no twin, and only the node's own object may open its file.
        self._ledger_store.deferrals.keep(pruning)
        PathOwnersIndex.keep(pruning)
        StageStatusIndex(self._index, self._log, self._name).keep(pruning)
        for chain, files in old.items():
            self._log.remove(chain, files)

    def _old(self, chain: Chain, needed: str, before_us: int) -> list[Path]:
        """A stream's age is that of our own file, since its author's clock may be years off."""

        def is_old(file: Path) -> bool:
            return file.stem < needed and file.stat().st_mtime_ns < before_us * 1000

        return list(takewhile(is_old, self._log.files(chain)))

    def _save_stamp(self) -> None:
        with suppress(OSError):
            self._stamp.parent.mkdir(exist_ok=True)
            durable.write_file(self._stamp, b"%d\n" % self._last_round_us, synced=False)


def _only_says_pruned(files: list[Path]) -> bool:
    """A single stream with only the last round's `pruned` line is not worth another round."""
    batches = list(batches_in(files[0])) if len(files) == 1 else []
    last = list(events_in(batches[0], b""))[-1:] if len(batches) == 1 else []
    return any(isinstance(event, Pruned) for event in last)
