"""The one fold of events into state: which shipments are open, and who has confirmed them.

It also decides what counts. Only an origin plans and releases its shipments, and only a sink of
a shipment gives a receipt for it. Anything else stays in the log as text and moves nothing.
"""

from collections.abc import Iterator

from msgspec import Struct

from bus import lines
from bus.errors import BusError
from bus.names import id_of, is_shipment, owner
from bus.streams import Batch, Chain, Position, Topic
from xfer import events
from xfer.events import Deleted, OfOrigin, OfShipment, Planned, Receipt, Released
from xfer.ranges import Ranges

_TIME_BYTES = len(lines.timestamp(0))


class OpenShipment(Struct):
    topic: Topic
    plan: Planned
    planned_at: Position  # Its `file` lines follow, in the origin's chain.
    receipts: dict[str, Receipt] = {}
    deleting: Ranges | None = None  # Released here, and its originals not yet dealt with.


class Fact(Struct):
    """An event that counts."""

    author: str
    event: OfShipment
    shipment: OpenShipment | None  # None for a survey, and once the shipment has closed.


class Ledger(Struct):
    node: str
    positions: dict[Chain, Position] = {}
    shipments: dict[str, OpenShipment] = {}
    last_id: str = ""  # The highest that this node has given a shipment.

    def fold(self, batch: Batch) -> list[Fact]:
        self.positions[batch.chain] = batch.end
        return [
            Fact(batch.chain.author, event, self._apply(batch, event))
            for event in events_in(batch)
            if self._counts(batch.chain, event)
        ]

    def _counts(self, chain: Chain, event: OfShipment) -> bool:
        topic, shipment = chain.topic, self.shipments.get(event.shipment)
        if not is_shipment(event.shipment) or owner(event.shipment) != topic.origin:
            return False
        if shipment is not None and shipment.topic != topic:
            return False
        if isinstance(event, OfOrigin):
            return chain.author == topic.origin
        return chain.author in (shipment.plan.to if shipment else topic.sinks)

    def _apply(self, batch: Batch, event: OfShipment) -> OpenShipment | None:
        shipment = self.shipments.get(event.shipment)
        match event:
            case Planned() if shipment is None:
                shipment = OpenShipment(batch.chain.topic, event, batch.start)
                self.shipments[event.shipment] = shipment
                if shipment.topic.origin == self.node:
                    self.last_id = max(self.last_id, id_of(event.shipment))
            case Receipt() if shipment:
                shipment.receipts.setdefault(batch.chain.author, event)
            case Released() if shipment and event.delete and shipment.topic.origin == self.node:
                shipment.deleting = event.delete
            case Released() | Deleted() if shipment:
                del self.shipments[event.shipment]
        return shipment


def events_in(batch: Batch, with_files: bool = False) -> Iterator[OfShipment]:
    """`file` lines are most of a log, and state never depends on them, so they go unparsed."""
    verb_at = _TIME_BYTES + len(batch.chain.author) + 2
    for text in batch.lines():
        if with_files or not text.startswith(b"file ", verb_at):
            try:
                event = events.from_line(lines.parse(text.decode()))
            except BusError:
                continue
            if isinstance(event, OfShipment):
                yield event
