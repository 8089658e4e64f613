"""Nesting: a queued packet becomes the original of a child shipment to the far end of a hop.

The near end looks like a link to the router and like a client to a shipper. The far end rebuilds
the packet byte for byte, takes it as if it had come whole, and only then gives the child's
receipt. A child inherits its parent's names, so releasing the parent frees both.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial

from msgspec import Struct, structs

from bus import buffers, wire
from bus.clock import Clock
from bus.keys import SecretKey
from bus.link.messages import PACKET_LIMIT
from bus.link.session import PacketTaken
from bus.names import owner
from bus.streams import Topic
from xfer.base.actions import Arrived, Emit, Post, Report, Work
from xfer.base.errors import DamagedPacket, cause
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Planned, Waiting
from xfer.formats.packet import manifest
from xfer.formats.packet.jar import Packet, PacketWriter
from xfer.formats.packet.manifest import Entry, Header
from xfer.formats.shipment_kinds import Child
from xfer.ledger.fold import Fact, Ledger, OpenShipment
from xfer.origin.originals import Original
from xfer.origin.ship.packing import BuiltPacket, Contents
from xfer.origin.ship.shipment import Client, Observer, Order, Release
from xfer.origin.ship.shipper import Shipper
from xfer.sink import receipts
from xfer.transport.router import Label
from xfer.transport.routes import HOP_LIMIT

_WINDOW_BYTES = 48 << 20
_WINDOW_PACKETS = 64
_LEAST_UNSENT_BYTES = 9 << 20
_LEAD_S = 0.5
_QUICK_BYTES = 2 << 20  # XXH3 takes less time over so many than handing them to a worker does.
_REBUILDING_BYTES = 256 << 20


class _Pieces:
    """The cargo of a child shipment."""

    def __init__(self, name: str, data: memoryview, piece_bytes: int) -> None:
        self._path, self._data, self._piece_bytes = f"{name}.jar".encode(), data, piece_bytes

    def originals(self) -> list[Original]:
        return []

    def payload_bytes(self, number: int) -> int:
        return min(self._piece_bytes, len(self._data) - number * self._piece_bytes)

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        header, size = structs.replace(header, packet=number), len(self._data)
        offset, length = number * self._piece_bytes, self.payload_bytes(number)
        name = manifest.entry_name(header, self._path, "file")
        writer = PacketWriter(header, length, 1, len(name))
        payload = writer.place(name, length)
        payload[:] = self._data[offset : offset + length]
        digest = header.digests().of(payload)
        writer.add(Entry(name, self._path, "file", size, 0o600, 0, offset, length, digest), payload)
        signed, jar = writer.finish(header, key)
        is_last = number == header.packets - 1
        return BuiltPacket(
            header, signed, jar, Contents(signed.digest.hex(), 1, size) if is_last else None
        )


class Splitter(Client, Observer):
    """The near end of the hop to one peer."""

    def __init__(
        self,
        link: int,
        name: str,
        peer: str,
        shipper: Shipper,
        clock: Clock,
        emit: Callable[[PacketTaken | Report], None],
    ) -> None:
        self.link, self.peer, self.piece_bytes = link, peer, 0
        self._topic, self._shipper, self._emit = Topic(name, (peer,)), shipper, emit
        self._serials = itertools.count(1)
        self._orders: dict[int, tuple[Order, int]] = {}
        self._unsent_bytes = 0
        self._clock, self._moved_bytes, self._moved_at_s = clock, 0.0, clock.now_s
        self._last_trouble = ""

    def wants_packet(self, size: int, priority: int) -> bool:
        ahead = [n for order, n in self._orders.values() if order.plan.priority >= priority]
        lead = max(_LEAST_UNSENT_BYTES, self._moved_lately())
        if ahead and self._unsent_bytes > lead:  # Else a slow hop would hoard what others can take.
            return False
        return not ahead or (sum(ahead) + size <= _WINDOW_BYTES and len(ahead) < _WINDOW_PACKETS)

    def send_packet(self, label: bytes, data: memoryview, priority: int) -> int:
        where: Label = wire.decode(label, Label)
        parent = Packet(data).header
        plan = Planned(
            "",
            (self.peer,),
            "xxh3",
            -(-len(data) // self.piece_bytes),
            priority=priority,
            rank=parent.rank,
            inherits=parent.names,
            onward_to=where.sinks,
            came_by=where.came_by,
        )
        packer = _Pieces(where.packet, data, self.piece_bytes)
        order = Order(self, self, self._topic, plan, packer, Release(), 1)
        serial = next(self._serials)
        self._orders[serial] = (order, len(data))
        self._unsent_bytes += len(data)
        self._shipper.ship(order)
        return serial

    def withdraw(self, serial: int) -> None:
        if serial in self._orders:
            self._shipper.cancel(self._orders[serial][0], "its parent no longer needs it")

    def close(self) -> None:
        for serial in list(self._orders):
            self.withdraw(serial)

    def answered(self, order: Order, sink: str, confirmed: bool) -> None:
        serial = next(serial for serial, (other, _) in self._orders.items() if other is order)
        del self._orders[serial]
        self._unsent_bytes = min(self._unsent_bytes, sum(n for _, n in self._orders.values()))
        self._emit(PacketTaken(self.link, serial, confirmed))

    def progressed(self, sink: str, payload_bytes: int) -> None:
        self._unsent_bytes -= payload_bytes
        self._moved_bytes = self._moved_lately() + payload_bytes
        self._moved_at_s = self._clock.now_s

    def troubled(self, sink: str, reason: str) -> None:
        if reason != self._last_trouble:
            self._last_trouble = reason
            self._emit(Report("note", f"{sink}: {reason}"))

    def _moved_lately(self) -> float:
        """About as many bytes as the hop carries in `_LEAD_S`."""
        return self._moved_bytes * math.exp((self._moved_at_s - self._clock.now_s) / _LEAD_S)


class _Rebuilding(Struct):
    kind: Child
    data: memoryview
    held: Ranges
    digest: str = ""
    is_whole: bool = False
    nesting: int = 0


class Rebuilder:
    """The far end, for every node that splits a hop to this one."""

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

    def _on_verified(
        self,
        packet: Packet,
        arrived: Arrived,
        parts: tuple[list[Entry], list[memoryview]] | Exception,
    ) -> None:
        header, child = packet.header, self._ledger.shipments.get(packet.header.shipment)
        if child is None or self._name in child.receipts:
            arrived.done(child is not None)
            return
        try:
            if isinstance(parts, Exception):
                raise DamagedPacket(f"a packet from {arrived.via} is damaged: {cause(parts)}")
            rebuilding = self._put_in(child, header, *parts)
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
            came_by = (*rebuilding.kind.came_by[:-1][: HOP_LIMIT - 1], child.topic.origin)
            done = partial(self._on_taken, child, rebuilding.digest)
            self._emit(
                Arrived(
                    rebuilding.data, came_by, rebuilding.kind.onward_to, done, rebuilding.nesting
                )
            )

    def _put_in(
        self, child: OpenShipment, header: Header, entries: list[Entry], payloads: list[memoryview]
    ) -> _Rebuilding:
        if (
            not isinstance(child.kind, Child)
            or len(payloads) != 1
            or entries[0].size > PACKET_LIMIT
            or header.packets != child.plan.packets
        ):
            raise DamagedPacket("a child packet does not match its plan")
        (entry,), rebuilding = entries, self._children.get(header.shipment)
        if rebuilding is None:  # Space for all of it is claimed at its first piece.
            sizes = [(owner(name), len(r.data)) for name, r in self._children.items()]
            own = sum(size for origin, size in sizes if origin == header.origin)
            # One origin's count twice, so that it can take no more than half of what is left.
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
        receipt = receipts.for_transfer(name, digest, kept)
        self._emit(Post(child.topic, [receipt], then=partial(self._forget, name)))

    def _forget(self, name: str) -> None:
        self._children.pop(name, None)
