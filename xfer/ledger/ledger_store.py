"""Load a home's log and ledger, keep them in step, and do the bus's reading and writing."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from bus.broadcast import BATCH_BYTES, Append, Broadcast, ReadBatches, ReadSpan, StreamSpan
from bus.signed_streams import Batch, Position, Topic
from xfer.base.actions import Emit, Work
from xfer.base.errors import XferError, cause, show
from xfer.config.home import Home
from xfer.ledger import checkpoint
from xfer.ledger.fold import Fact, Ledger
from xfer.ledger.log.damaged_ranges import Gap
from xfer.ledger.log.log_files import LogFiles
from xfer.ledger.log.topic_directories import directory_name

if TYPE_CHECKING:
    from xfer.ledger.indexes.deferred_deletions import DeferralsIndex

_CHECKPOINT_EVERY_BYTES = 4 << 20


class LedgerStore:
    """Owns a home's log files, its ledger and the ledger's checkpoint."""

    def __init__(self, home: Home) -> None:
        self.index = home.index
        self.log = LogFiles(home.log)
        try:
            # `unfolded` has the gaps whose events the ledger lacks. While there are any, the
            # ledger is neither saved nor restated.
            self.ledger, self.unfolded = checkpoint.load(home.name, home.index, self.log)
        except OSError as error:
            text = f"cannot use the log in {show(home.log)}: {cause(error)}. Check that disk."
            raise XferError(text) from None
        self.log.synced_at_start = dict(self.ledger.positions)
        self.log.reserve_space()
        self._unsaved_bytes = self._saved_bytes = 0
        self._await_mending: list[Callable[[], None]] = []
        self._heard_while_refolding: list[Batch] | None = None
        self._deferrals: DeferralsIndex | None = None
        self._deferrals_lock = threading.Lock()

    @property
    def deferrals(self) -> "DeferralsIndex":
        """Made on first use, so that a plain send need not import SQLite."""
        from xfer.ledger.indexes.deferred_deletions import DeferralsIndex

        with self._deferrals_lock:
            self._deferrals = self._deferrals or DeferralsIndex(self.index, self.log)
            return self._deferrals

    def fold(self, batch: Batch) -> list[Fact]:
        if self._heard_while_refolding is not None:
            self._heard_while_refolding.append(batch)
        return self.ledger.fold(batch)

    def knows_all_of(self, topic: Topic, gaps: list[Gap] | None = None) -> bool:
        """Whether the ledger lacks none of the topic's events, given these gaps or `unfolded`.

        Directories are compared, because a gap's topic may be known by its directory's name alone.
        """
        gaps = self.unfolded if gaps is None else gaps
        return all(directory_name(gap.chain.topic) != directory_name(topic) for gap in gaps)

    def is_held(self) -> bool:
        """Whether damage keeps this node from knowing how its own shipments stand."""
        is_own = any(gap.chain.topic.origin == self.ledger.node for gap in self.unfolded)
        return is_own or bool(self._await_mending)

    def after_mending(self, then: Callable[[], None]) -> None:
        """Call back when some damage has been mended. The caller must check if that is enough."""
        self._await_mending.append(then)

    def wake(self) -> None:
        waiting, self._await_mending = self._await_mending, []
        for then in waiting:
            then()

    def refold(
        self, bus: Broadcast, emit: Emit, then: Callable[[list[Fact] | None], None]
    ) -> Work[Any]:
        """Fold the log again, after a gap was mended or given up.

        `then` gets a release for each shipment that proves to be closed, or None after a failure.
        """
        heard = self._heard_while_refolding = bus.unsynced()

        def adopt(result: tuple[Ledger, list[Gap]] | Exception) -> None:
            self._heard_while_refolding = None
            # After a failed write, the files may show batches that the ledger has yet to get.
            if isinstance(result, Exception) or bus.trouble:
                then(None)
                return
            fresh, self.unfolded = result
            for batch in heard:
                if batch.end > fresh.positions.get(batch.chain, Position()):
                    fresh.fold(batch, self.ledger.shipments.__contains__)
            then(self.ledger.adopt(fresh))

        def loaded(result: tuple[Ledger, list[Gap]] | Exception) -> None:
            """Queue behind the batches that earlier writes have yet to hand to the ledger."""
            emit(Work("now", partial(adopt, result)))

        node, open_now = self.ledger.node, set(self.ledger.shipments)
        load = partial(checkpoint.load, node, self.index, self.log, open_now)
        return Work("log", load, loaded, loaded)

    def work_for(self, action: Append | ReadBatches | ReadSpan, bus: Broadcast) -> Work[Any]:
        if isinstance(action, ReadSpan):
            return _reading(partial(self._within, action.span), partial(bus.send_copy, action.link))
        if isinstance(action, ReadBatches):
            fetched = partial(bus.batches_read, action.link, action.chain)
            return _reading(partial(self._following, action), fetched)
        self._unsaved_bytes += sum(len(batch.text) for batch in action.batches)
        state = None
        # A byte of log takes ten times as long to fold as a byte of the checkpoint to read.
        is_due = self._unsaved_bytes > max(_CHECKPOINT_EVERY_BYTES, self._saved_bytes // 8)
        # Once this write is done, the log holds all that the ledger does. That is not so for a
        # retry, since more events may have been folded after the first attempt.
        if is_due and not (action.is_retry or self.unfolded):
            state = checkpoint.encode(self.ledger)
            self._unsaved_bytes, self._saved_bytes = 0, len(state)

        def append() -> None:
            # Our own batches come last, so that a power loss keeps no release without its receipts.
            self.log.append([b for b in action.batches if b.chain.author != self.ledger.node])
            self.log.append([b for b in action.batches if b.chain.author == self.ledger.node])
            if state:
                checkpoint.save(self.index, state)

        return Work("log", append, lambda _: bus.appended(), lambda e: bus.append_failed(cause(e)))

    def _following(self, fetch: ReadBatches) -> Iterator[Batch]:
        """A neighbour takes a stream only in order, so the part behind a gap is left out."""
        end = fetch.after
        for part in self.log.parts_after(fetch.chain, end):
            if isinstance(part, Batch) and part.follows(end):
                yield part
                end = part.end

    def _within(self, span: StreamSpan) -> Iterator[Batch]:
        end = Position(span.start.stream, max(0, span.end_offset))
        for part in self.log.parts_after(span.chain, span.start):
            if isinstance(part, Gap) or part.start >= end:
                return
            yield part

    def save(self) -> None:
        """Write a checkpoint. Call this only at a clean stop, when every folded event is synced."""
        if not self.unfolded:
            checkpoint.save(self.index, checkpoint.encode(self.ledger))


def _reading(read: Callable[[], Iterator[Batch]], then: Callable[[list[Batch]], None]) -> Work[Any]:
    """Work that reads one message's worth of batches. After a failure, `then` gets none."""
    return Work("log", lambda: _first_of(read()), then, lambda _: then([]))


def _first_of(batches: Iterator[Batch]) -> list[Batch]:
    """The first batches, as many as one message can hold."""
    found: list[Batch] = []
    size = 0
    for batch in batches:
        size += len(batch.text)
        if found and size > BATCH_BYTES:
            break
        found.append(batch)
    return found
