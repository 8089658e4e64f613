"""Track the sinks that were restored from a backup older than their receipts, until cleared.

A sink opens each stream by saying how far it holds its own chain. If that is short of a receipt
that the origin has read, the sink's home was restored. A restored inbox does not show that way, so
the sink reports it with a `restored` event.
"""

from collections.abc import Iterator

from msgspec import Struct

from bus.signed_streams import Batch, Chain, Position, Topic
from xfer.base.errors import show
from xfer.formats.events import Cleared, Continued, Doubted, Event, Receipt, Restored

_REASON_CHARS = 1000


class RestoredSink(Struct):
    """The evidence that a sink was restored."""

    at: str  # The position in the sink's chain at which the restore showed.
    reason: str
    is_logged: bool = False  # Whether the origin has logged `doubted` for it.


class RestoredSinks(Struct):
    """Owns the restores that no audit has cleared, each keyed by the sink's chain."""

    standing: dict[Chain, RestoredSink] = {}
    cleared: dict[Chain, str] = {}  # The `at` of the last restore that was cleared.
    receipted: dict[Chain, str] = {}  # Where the last receipt ends. Only at origin and sink.

    def of(self, origin: str) -> dict[str, str]:
        """The origin's sinks that were restored from a backup, each with the evidence."""
        return {c.author: d.reason for c, d in self.standing.items() if c.topic.origin == origin}

    def fold(self, node: str, batch: Batch, event: Event) -> None:
        """A replay folds one chain after another, so the order between chains must not matter."""
        chain, is_origin = batch.chain, node == batch.chain.topic.origin
        match event:
            case Receipt() if event.is_from_inbox() and (is_origin or node == chain.author):
                self.receipted[chain] = _mark(batch.end)
            case Continued(after=after) if is_origin and after < self.receipted.get(chain, ""):
                del self.receipted[chain]
                self._record(chain, RestoredSink(_mark(batch.end), "its log has lost receipts"))
            case Restored(inbox=inbox) if is_origin:
                reason = f"its inbox {show(inbox[:500])} is older than its last receipt"
                self._record(chain, RestoredSink(_mark(batch.end), reason))
            case Doubted():
                restore = RestoredSink(event.at, event.reason[:_REASON_CHARS], True)
                self._record(Chain(chain.topic, event.sink), restore)
            case Cleared():
                chain = Chain(chain.topic, event.sink)
                self.cleared[chain] = event.at
                if chain in self.standing and self.standing[chain].at <= event.at:
                    del self.standing[chain]

    def restated(self, node: str, topic: Topic, own: Position) -> Iterator[Event]:
        """The events about restores with which the node opens a new stream of the topic."""
        if node in topic.sinks and node != topic.origin:
            yield Continued(_mark(own))
        if node != topic.origin:
            return
        for sink in topic.sinks:
            if at := self.cleared.get(Chain(topic, sink)):
                yield Cleared(sink, at, restated=True)
            if (restore := self.standing.get(Chain(topic, sink))) and restore.is_logged:
                yield Doubted(sink, restore.at, restore.reason, restated=True)

    def _record(self, chain: Chain, restore: RestoredSink) -> None:
        known = self.standing.get(chain)
        is_news = known is None or (restore.at, restore.is_logged) > (known.at, known.is_logged)
        if is_news and restore.at > self.cleared.get(chain, ""):
            self.standing[chain] = restore


def _mark(position: Position) -> str:
    """A position as text, which sorts as positions do."""
    return f"{position.stream}:{position.offset:010d}" if position.stream else ""
