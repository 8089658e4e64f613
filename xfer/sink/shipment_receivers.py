"""The protocol of whatever takes the shipments that are addressed to this node.

Each kind of shipment has one receiver: an inbox's `Sink`, a split hop's `Rebuilder`, the
`QueryServer` or the `QueryClient`. The node holds the table from kind to receiver.
"""

from typing import Protocol

from bus.signed_streams import Topic
from xfer.base.actions import Arrived, Emit, Post
from xfer.formats.events import Asked, Waiting
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Header
from xfer.formats.shipment_kinds import Child, Delivery, Query, Reply, ShipmentKind
from xfer.ledger.fold import Fact, OpenShipment


class Receiver(Protocol):
    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        """Take a signed packet, and call `arrived.done` once. It might have no open plan."""

    def on_fact(self, fact: Fact, shipment: OpenShipment) -> None:
        """Hear an event of a shipment that is of this receiver's kind and addressed to us."""


def kind_of_packet(header: Header, shipment: OpenShipment | None) -> type[ShipmentKind]:
    """Which kind's receiver gets a packet. Surveys and sets go where deliveries go.

    A child's packet is recognised by its header alone, as the relay did when it checked that the
    sender may send one. A node that was only invited may not.
    """
    if header.parent:
        return Child
    if shipment and isinstance(shipment.kind, Query | Reply):
        return type(shipment.kind)
    return Query if header.asks else Delivery


class NoInbox:
    """Receives the files of an origin that has no inbox here, and tells that origin why not."""

    def __init__(self, name: str, emit: Emit) -> None:
        self._name, self._emit = name, emit

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        self._turn_away(packet.header.bus_topic(), packet.header.shipment)
        arrived.done(False)

    def on_fact(self, fact: Fact, shipment: OpenShipment) -> None:
        if isinstance(fact.event, Asked) and fact.event.sink == self._name:
            self._turn_away(fact.topic, shipment.plan.shipment)

    def _turn_away(self, topic: Topic, shipment: str) -> None:
        reason = f"it has no inbox for {topic.origin}. List that under `from` in an [[inbox]] there"
        self._emit(Post(topic, [Waiting(shipment, reason)]))
