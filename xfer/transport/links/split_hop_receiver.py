"""Rebuild the packets that cross a split hop in pieces.

Each packet comes as a child shipment from `xfer.origin.inputs.split_hop_sender`. It is rebuilt
byte for byte, and then arrives as if it had come whole. The child's receipt is given only once
this node has kept or refused that packet.
"""

from functools import partial

from msgspec import Struct

from bus import buffers
from bus.link.messages import PACKET_LIMIT
from bus.names import owner
from xfer.base.actions import Arrived, Emit, Post, Work
from xfer.base.errors import DamagedPacket, cause
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Waiting
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Entry, Header
from xfer.formats.shipment_kinds import Child
from xfer.ledger.fold import Fact, Ledger, OpenShipment
from xfer.sink import receipts
from xfer.transport.links.link import HOP_LIMIT

_QUICK_BYTES = 2 << 20  # XXH3 checks this much in less time than it takes to call a worker.
_REBUILDING_BYTES = 256 << 20

_Parts = tuple[list[Entry], list[memoryview]]  # A verified packet's entries and their payloads.


class _Rebuilding(Struct):
    kind: Child
    data: memoryview
    held: Ranges
    digest: str = ""
    is_whole: bool = False
    nesting: int = 0


class Rebuilder:
    """Owns the packets that are being rebuilt here, in memory, for all split hops to this node."""

    def __init__(self, ledger: Ledger, emit: Emit) -> None:
        self._name, self._ledger, self._emit = ledger.node, ledger, emit
        self._children: dict[str, _Rebuilding] = {}

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        verified = partial(self._on_verified, packet, arrived)
        is_quick = packet.header.algorithm == "xxh3" and len(arrived.data) <= _QUICK_BYTES
        self._emit(Work("now" if is_quick else "write", packet.verify, verified, verified))

    def on_fact(self, fact: Fact, child: OpenShipment) -> None:
        if isinstance(fact.event, Asked) and fact.event.sink == self._name:
            rebuilding = self._children.get(child.plan.shipment)
            held = rebuilding.held.copy() if rebuilding else Ranges()
            self._emit(receipts.answer(self._ledger, child, fact.event, held))

    def on_released(self, released: str) -> None:
        """Drop the pieces of each child that has closed, or that has this shipment for ancestor."""
        for name, rebuilding in list(self._children.items()):
            if name not in self._ledger.shipments or released in rebuilding.kind.ancestors:
                del self._children[name]

    def _on_verified(self, packet: Packet, arrived: Arrived, parts: _Parts | Exception) -> None:
        header, child = packet.header, self._ledger.shipments.get(packet.header.shipment)
        if child is None or self._name in child.receipts:
            arrived.done(child is not None)
            return
        try:
            if isinstance(parts, Exception):
                raise DamagedPacket(f"a packet from {arrived.via} is damaged: {cause(parts)}")
            rebuilding = self._add_piece(child, header, parts)
        except DamagedPacket as error:
            self._emit(Post(child.topic, [Waiting(header.shipment, str(error))]))
            arrived.done(False)
            return
        arrived.done(True)
        rebuilding.nesting = max(rebuilding.nesting, arrived.nesting + 1)
        if header.packet == header.packets - 1:
            rebuilding.digest = packet.manifest.digest.hex()
        if len(rebuilding.held) == child.plan.packets and not rebuilding.is_whole:
            rebuilding.is_whole = True
            # The last hop is the node that signed the child, whatever the plan claims.
            earlier_hops, sinks = rebuilding.kind.came_by[:-1], rebuilding.kind.onward_to
            came_by = (*earlier_hops[: HOP_LIMIT - 1], child.topic.origin)
            done = partial(self._on_taken, child, rebuilding.digest)
            self._emit(Arrived(rebuilding.data, came_by, sinks, done, nesting=rebuilding.nesting))

    def _add_piece(self, child: OpenShipment, header: Header, parts: _Parts) -> _Rebuilding:
        entries, payloads = parts
        is_one_piece = len(payloads) == 1 and entries[0].size <= PACKET_LIMIT
        has_planned_count = header.packets == child.plan.packets
        if not (isinstance(child.kind, Child) and is_one_piece and has_planned_count):
            raise DamagedPacket("a child packet does not match its plan")
        (entry,), rebuilding = entries, self._children.get(header.shipment)
        if rebuilding is None:  # The first piece claims memory for the whole packet.
            sizes = [(owner(name), len(r.data)) for name, r in self._children.items()]
            own = sum(size for origin, size in sizes if origin == header.origin)
            # The sender's own bytes count twice, so it gets at most half of what others leave.
            if sum(size for _, size in sizes) + own + entry.size > _REBUILDING_BYTES:
                raise DamagedPacket(f"{self._name} is rebuilding too many packets at once")
            rebuilding = _Rebuilding(child.kind, buffers.take(entry.size), Ranges())
            self._children[header.shipment] = rebuilding
        if entry.size != len(rebuilding.data):
            raise DamagedPacket("child packets disagree on the size of their parent")
        if header.packet not in rebuilding.held:
            rebuilding.data[entry.offset : entry.offset + entry.length] = payloads[0]
            rebuilding.held.add(header.packet)
        return rebuilding

    def _on_taken(self, child: OpenShipment, digest: str, kept: bool) -> None:
        name = child.plan.shipment
        receipt = receipts.for_child_or_reply(name, digest, kept)
        self._emit(Post(child.topic, [receipt], then=partial(self._forget, name)))

    def _forget(self, name: str) -> None:
        self._children.pop(name, None)
