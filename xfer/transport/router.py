"""Each link pulls from the queues that it can serve. Striping and failover follow from that."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from bus import wire
from bus.errors import BusError
from bus.link.session import PacketArrived, PacketTaken, Session
from bus.names import NODE
from bus.streams import Sinks
from xfer.base.actions import Arrived, Emit, Rerouted
from xfer.transport.routes import HOP_LIMIT, Advert, Exit, Routes
from xfer.transport.spool.queued_packet import QueuedPacket, RouteClass
from xfer.transport.spool.queues import Queues

ADVERT = b"routes"  # The label of these control messages.

_Hop = Annotated[str, Meta(pattern=rf"\A(?:{NODE}|\?)\Z")]  # A restart forgets their names.


class Label(Struct):
    """What changes from hop to hop, and so cannot stand in the signed manifest."""

    packet: str
    sinks: Sinks
    came_by: Annotated[tuple[_Hop, ...], Meta(min_length=1, max_length=HOP_LIMIT)]


class Link(Protocol):
    """A session, a carried disk, or the splitting of a hop."""

    link: int
    peer: str

    def wants_packet(self, size: int, priority: int) -> bool: ...

    def send_packet(self, label: bytes, data: memoryview, priority: int) -> int:
        """Returns the serial that `PacketTaken` will quote."""

    def withdraw(self, serial: int) -> None:
        """Nobody needs that packet any more. Saves work, if the link can."""


class _Way:
    def __init__(self, link: Link, exit: Exit, loaded_us: int) -> None:
        self.link, self.exit, self.loaded_us = link, exit, loaded_us
        self.is_loading = False
        self.untaken: dict[int, list[QueuedPacket]] = {}
        self.advert: Advert | None = None


class Router:
    def __init__(
        self,
        name: str,
        routes: Routes,
        queues: Queues,
        is_current: Callable[[int], bool],
        emit: Emit,
    ) -> None:
        """A link carries packets only while `is_current`, so none overtakes its own plan."""
        self._name, self._routes, self._queues = name, routes, queues
        self._is_current, self._emit = is_current, emit
        self._ways: dict[int, _Way] = {}
        self._chosen: dict[str, list[Exit]] = {}
        queues.avoided = routes.avoided
        queues.is_open = lambda line: bool(routes.chosen(line))
        queues.is_stalled = routes.is_stalled

    def link_up(self, link: Link, is_split: bool = False, loaded_us: int = 0) -> None:
        """`loaded_us` marks a disk, with the time of this load."""
        self._ways[link.link] = _Way(link, Exit(link.peer, is_split), loaded_us)
        if not is_split:
            self._routes.link_changed(link.peer, 1, bool(loaded_us))
        self._advertise()

    def link_down(self, link: int) -> None:
        if way := self._ways.pop(link, None):
            if not way.exit.is_split:
                self._routes.link_changed(way.exit.peer, -1, bool(way.loaded_us))
            for packet in (packet for packets in way.untaken.values() for packet in packets):
                self._queues.put_back(packet)

    def on_advert(self, session: Session, data: memoryview) -> None:
        self._routes.on_advert(session.peer, wire.decode(data, Advert))
        self._advertise()

    def on_taken(self, taken: PacketTaken) -> None:
        if way := self._ways.get(taken.link):
            for packet in way.untaken.pop(taken.serial, ()):
                if taken.kept or not packet.came_by or packet.is_hollow:
                    self._queues.passed(
                        packet, way.exit.peer if taken.kept else None, way.loaded_us
                    )
                else:  # An origin can make it again, but it may have been days on its way to us.
                    self._queues.refused(packet)

    def on_packet(self, session: Session, arrived: PacketArrived) -> None:
        try:
            label: Label = wire.decode(arrived.label, Label)
        except BusError as error:
            session.close(str(error))
            return
        if label.sinks != (self._name,):
            session.pass_on(arrived.serial)
        done = partial(session.take, arrived.serial)
        self._emit(Arrived(arrived.data, (*label.came_by[:-1], session.peer), label.sinks, done))

    def has_waiting_for(self, link: int) -> bool:
        way = self._ways[link]
        return way.is_loading or self._best(way) is not None

    def tick(self) -> None:
        waiting = {line.sink for line in self._queues.selection.lines()}
        self._routes.tick(waiting.__contains__)
        self._advertise()
        for way in self._ways.values():
            for serial, packets in list(way.untaken.items()):
                wanted = [packet for packet in packets if packet in self._queues]
                if not wanted or (way.exit.is_split and self._is_bypassed(way, wanted[0].line)):
                    del way.untaken[serial]
                    way.link.withdraw(serial)
                    for packet in wanted:
                        self._queues.put_back(packet)
        for sink in [sink for sink in self._routes.peers if self._routes.peers[sink].via]:
            before, now = self._chosen.get(sink, []), self._routes.chosen(RouteClass(sink, True, 9))
            if now:  # Only then is there another way for what the lost one may have held.
                self._chosen[sink] = now
                if not set(before) <= set(now):
                    self._emit(Rerouted(sink))

    def pump(self) -> None:
        # Of many links, most lead nowhere that a packet wants to go.
        exits = {exit for line in self._queues.selection for exit in self._routes.chosen(line)}
        for way in [way for way in self._ways.values() if way.exit in exits] if exits else ():
            packet = None if way.is_loading else self._best(way)
            if not (packet and way.link.wants_packet(packet.size, packet.priority)):
                continue
            if way.exit.is_split or self._is_current(way.link.link):
                way.is_loading = True
                self._queues.take(packet, partial(self._serves, way), partial(self._send, way))

    def _best(self, way: _Way) -> QueuedPacket | None:
        peer = self._routes.peers.get(way.exit.peer)
        is_thin = peer is not None and isinstance(way.link, Session)
        least = peer.min_priority if peer and is_thin else 0
        return self._queues.selection.best(partial(self._serves, way), least)

    def _serves(self, way: _Way, line: RouteClass) -> bool:
        if line.pace and isinstance(way.link, Session) and not way.link.wants_paced(line.pace):
            return False
        return way.exit in self._routes.chosen(line)

    def _is_bypassed(self, way: _Way, line: RouteClass) -> bool:
        """A split hop has no link to lose, so it gives its packets back when others are chosen."""
        return bool(self._routes.chosen(line)) and not self._serves(way, line)

    def _send(self, way: _Way, packets: list[QueuedPacket], data: memoryview | None) -> None:
        way.is_loading = False
        if data is None:
            return
        if way.link.link not in self._ways:
            for packet in packets:
                self._queues.put_back(packet)
            return
        first, sinks = packets[0], tuple(packet.sink for packet in packets)
        label = wire.encode(Label(first.name, sinks, (*first.came_by, self._name)))
        link, pace = way.link, first.line.pace
        if pace and isinstance(link, Session):
            way.untaken[link.send_packet(label, data, first.priority, pace)] = packets
        else:
            way.untaken[link.send_packet(label, data, first.priority)] = packets

    def _advertise(self) -> None:
        full = self._queues.full_for()
        for way in self._ways.values():
            if isinstance(way.link, Session):
                advert = self._routes.advert_for(way.exit.peer, full)
                is_due = way.advert or advert.pauses or self._routes.is_configured(way.exit.peer)
                if is_due and advert != way.advert:
                    way.advert = advert
                    way.link.send_control(wire.encode(advert), ADVERT)
