"""Send queued packets across a split hop, each as a child shipment of smaller packets.

To the router a `Splitter` is a link. It lies among the origin's inputs because it ships: the queued
packet is the child's only original. A child inherits its parent's names, so releasing the parent
releases the child too. `xfer.transport.links.split_hop_receiver` puts the pieces together.
"""

import itertools
import math
from collections.abc import Callable

from msgspec import structs

from bus import wire
from bus.clock import Clock
from bus.keys import SecretKey
from bus.link.session import PacketTaken
from bus.signed_streams import Topic
from xfer.base.actions import Report
from xfer.formats.events import Planned
from xfer.formats.packet import manifest
from xfer.formats.packet.jar import Packet, PacketWriter
from xfer.formats.packet.manifest import Entry, Header
from xfer.origin.ship.packing import BuiltPacket, Contents, Packer
from xfer.origin.ship.shipment import Client, Observer, Order, Release
from xfer.origin.ship.shipper import Shipper
from xfer.transport.links.link import Label

# The window: how much of the parents may wait for the far end's receipts.
_WINDOW_BYTES = 48 << 20
_WINDOW_PACKETS = 64
_LEAST_UNSENT_BYTES = 9 << 20  # So much may wait unsent, however slow the hop.
_LEAD_S = 0.5  # Beyond that, only as much waits unsent as the hop carries in this time.

_Emit = Callable[[PacketTaken | Report], None]


class _Pieces(Packer):
    """The packer of a child shipment, which cuts the parent packet into pieces."""

    def __init__(self, name: str, data: memoryview, piece_bytes: int) -> None:
        self._path, self._data, self._piece_bytes = f"{name}.jar".encode(), data, piece_bytes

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
        contents = Contents(signed.digest.hex(), 1, size) if is_last else None
        return BuiltPacket(header, signed, jar, contents)


class Splitter(Client, Observer):
    """Owns the child shipments that are on their way to one peer."""

    def __init__(
        self, link: int, name: str, peer: str, shipper: Shipper, clock: Clock, emit: _Emit
    ) -> None:
        self.link, self.peer, self.piece_bytes = link, peer, 0
        self._topic, self._shipper, self._emit = Topic(name, (peer,)), shipper, emit
        self._serials = itertools.count(1)
        self._orders: dict[int, tuple[Order, int]] = {}  # By serial, with the parent's size.
        self._unsent_bytes = 0
        self._clock, self._moved_bytes, self._moved_at_s = clock, 0.0, clock.now_s
        self._last_trouble = ""

    def wants_packet(self, size: int, priority: int) -> bool:
        ahead = [n for order, n in self._orders.values() if order.plan.priority >= priority]
        lead = max(_LEAST_UNSENT_BYTES, self._moved_lately())
        # A slow hop must not take many packets in advance that other links could carry sooner.
        if ahead and self._unsent_bytes > lead:
            return False
        return not ahead or (sum(ahead) + size <= _WINDOW_BYTES and len(ahead) < _WINDOW_PACKETS)

    def send_packet(self, label: bytes, data: memoryview, priority: int) -> int:
        where: Label = wire.decode(label, Label)
        parent = Packet(data).header
        plan = Planned(
            "",
            (self.peer,),
            "xxh3",
            math.ceil(len(data) / self.piece_bytes),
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
        """A decaying sum, of about as many bytes as the hop carries in `_LEAD_S`."""
        return self._moved_bytes * math.exp((self._moved_at_s - self._clock.now_s) / _LEAD_S)
