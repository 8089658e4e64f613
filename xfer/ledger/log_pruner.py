"""Delete the log's old streams, oldest first, and nothing that a promise still needs.

What stays of each chain:

- its newest stream, which holds its position and key, and whose preface restates the rest;
- all from the first word of a shipment that is still open;
- of an origin's chain, all from its last restatement, which a late neighbour needs.

The order of writes that makes a crash safe:

1. Open a new stream in each of our own chains that has old ones.
2. Sync the log, so that nothing goes on the strength of an event that may yet be lost.
3. Fold what the streams say of paths into `log/.kept/`, and sync that.
4. Strike them from the record of lengths, and sync that.
5. Unlink them. Whichever of them come back after a power loss, they are only folded again.
"""

from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

from bus.broadcast import Broadcast
from bus.clock import Clock
from bus.lines import timestamp
from bus.streams import Chain, Position, Topic
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.errors import cause
from xfer.formats.events import Pruned
from xfer.fs import durable
from xfer.ledger.fold import events_in
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log.log_files import batches_in

_ROUNDS = 8  # In each span of retention, but at most one a second and at least one a day.
_ABOVE_ALL = "~"


class LogPruner:
    """Its work shares a lane with the watches, whose index must not read a stream as it goes."""

    def __init__(
        self, index: Path, ledger_store: LedgerStore, bus: Broadcast, clock: Clock, emit: Emit
    ) -> None:
        self._ledger, self._log, self._name = (
            ledger_store.ledger,
            ledger_store.log,
            ledger_store.ledger.node,
        )
        self._ledger_store = ledger_store
        self._index, self._bus, self._clock, self._emit = index, bus, clock, emit
        self.keep_s: float | None = None
        self.is_busy = False
        # On disk, because a home may only ever run for moments.
        self._stamp, self._looked_us = index / "pruned", 0
        with suppress(OSError, ValueError):
            self._looked_us = int(self._stamp.read_bytes())

    def tick(self) -> None:
        # A ledger that lacks some events cannot tell which streams are still needed.
        if self.keep_s is None or self.is_busy or self._ledger_store.unfolded:
            return
        utc_us, pause_s = self._clock.utc_us, min(max(self.keep_s / _ROUNDS, 1), 86400)
        if abs(utc_us - self._looked_us) >= pause_s * 1e6:
            self.is_busy, self._looked_us = True, utc_us
            before_us = utc_us - int(self.keep_s * 1e6)
            find = partial(self._find, self._needed(once_renewed=True), before_us)
            self._emit(Work("watch", find, partial(self._on_found, before_us), self._on_failed))

    def _needed(self, once_renewed: bool = False) -> dict[Chain, str]:
        """The first stream of each chain that must stay, now or after step 1."""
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

    def _find(self, needed: dict[Chain, str], before_us: int) -> list[Chain]:
        """In a worker. The chains that have something to prune."""
        found = []
        for chain, first in needed.items():
            old = self._old(chain, first, before_us)
            # The word that the last round left is not worth another round.
            if old and not (len(old) == 1 and _only_says_pruned(old[0])):
                found.append(chain)
        if not found:
            self._save_stamp()
        return found

    def _on_found(self, before_us: int, chains: list[Chain]) -> None:
        self.is_busy = bool(chains)
        if chains:
            own = [chain.topic for chain in chains if chain.author == self._name]
            for topic in dict.fromkeys([*own, Topic(self._name)]):
                if topic in own:
                    self._bus.end_stream(topic)
                self._emit(Post(topic, [Pruned(timestamp(before_us))]))
            self._emit(Post(Topic(self._name), then=partial(self._on_restated, before_us, chains)))

    def _on_restated(self, before_us: int, chains: list[Chain]) -> None:
        ledger, needed = self._ledger, self._needed()
        synced, has_watched = ledger.own_positions(), ledger.has_watched
        has_judged = ledger.has_judged
        deferrals = self._ledger_store.deferrals if ledger.has_deferred else None
        own = {chain: at for chain, at in ledger.positions.items() if chain.author == self._name}

        def prune() -> None:
            from xfer.ledger.indexes import (
                notice_deliveries,
                path_owners,
                stage_statuses,
                watched_versions,
            )

            old = {chain: self._old(chain, needed[chain], before_us) for chain in chains}
            ends = {c: Position(f[-1].stem, f[-1].stat().st_size) for c, f in old.items() if f}
            watched_versions.WatchedVersionsIndex.keep(self._log, synced, ends, has_watched)
            notice_deliveries.NoticeDeliveriesIndex.keep(
                self._log, notice_deliveries.own_notes(synced), ends, has_judged
            )
            if deferrals:
                deferrals.catch_up(synced)
            path_owners.keep(self._log, self._name, ends)
            stage_statuses.keep(self._index, self._log, self._name, own, old)
            for chain, files in old.items():
                self._log.remove(chain, files)
            self._save_stamp()

        work = Work("watch", prune, self._on_done, self._on_failed)
        self._emit(Post(Topic(self._name), then=partial(self._emit, work)))

    def _old(self, chain: Chain, needed: str, before_us: int) -> list[Path]:
        """Age goes by when we wrote the file. Its author's clock may be years off."""

        def is_old(file: Path) -> bool:
            return file.stem < needed and file.stat().st_mtime_ns < before_us * 1000

        return list(takewhile(is_old, self._log.files(chain)))

    def _save_stamp(self) -> None:
        with suppress(OSError):
            self._stamp.parent.mkdir(exist_ok=True)
            durable.write_file(self._stamp, b"%d\n" % self._looked_us, synced=False)

    def _on_done(self, _: None) -> None:
        self.is_busy = False

    def _on_failed(self, error: Exception) -> None:
        self.is_busy = False
        self._emit(Report("note", f"cannot prune the log: {cause(error)}"))


def _only_says_pruned(file: Path) -> bool:
    batches = list(batches_in(file))
    last = list(events_in(batches[0], b""))[-1:] if len(batches) == 1 else []
    return any(isinstance(event, Pruned) for event in last)
