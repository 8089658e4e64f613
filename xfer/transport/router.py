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


class _LinkState:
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
        self._links: dict[int, _LinkState] = {}
        self._chosen: dict[str, list[Exit]] = {}

    def link_up(self, link: Link, is_split: bool = False, loaded_us: int = 0) -> None:
        """`loaded_us` marks a disk, with the time of this load."""
        self._links[link.link] = _LinkState(link, Exit(link.peer, is_split), loaded_us)
        if not is_split:
            self._routes.link_changed(link.peer, 1, bool(loaded_us))
        self._advertise()

    def link_down(self, link: int) -> None:
        if state := self._links.pop(link, None):
            if not state.exit.is_split:
                self._routes.link_changed(state.exit.peer, -1, bool(state.loaded_us))
            for packet in (packet for packets in state.untaken.values() for packet in packets):
                self._queues.put_back(packet)

    def on_advert(self, session: Session, data: memoryview) -> None:
        self._routes.on_advert(session.peer, wire.decode(data, Advert))
        self._advertise()

    def on_taken(self, taken: PacketTaken) -> None:
        if state := self._links.get(taken.link):
            for packet in state.untaken.pop(taken.serial, ()):
                if taken.kept or not packet.came_by or packet.is_hollow:
                    self._queues.passed(
                        packet, state.exit.peer if taken.kept else None, state.loaded_us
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
        state = self._links[link]
        return state.is_loading or self._best(state) is not None

    def tick(self) -> None:
        waiting = {route.sink for route in self._queues.send_order.route_classes()}
        self._routes.tick(waiting.__contains__)
        self._advertise()
        for state in self._links.values():
            for serial, packets in list(state.untaken.items()):
                wanted = [packet for packet in packets if packet in self._queues]
                if not wanted or (
                    state.exit.is_split and self._is_bypassed(state, wanted[0].route)
                ):
                    del state.untaken[serial]
                    state.link.withdraw(serial)
                    for packet in wanted:
                        self._queues.put_back(packet)
        for sink in [sink for sink in self._routes.peers if self._routes.peers[sink].via]:
            before, now = self._chosen.get(sink, []), self._routes.chosen(RouteClass(sink, True, 9))
            if now:  # Only then is there another state for what the lost one may have held.
                self._chosen[sink] = now
                if not set(before) <= set(now):
                    self._emit(Rerouted(sink))

    def pump(self) -> None:
        # Of many links, most lead nowhere that a packet wants to go.
        exits = {exit for route in self._queues.send_order for exit in self._routes.chosen(route)}
        for state in (
            [state for state in self._links.values() if state.exit in exits] if exits else ()
        ):
            packet = None if state.is_loading else self._best(state)
            if not (packet and state.link.wants_packet(packet.size, packet.priority)):
                continue
            if state.exit.is_split or self._is_current(state.link.link):
                state.is_loading = True
                self._queues.take(packet, partial(self._serves, state), partial(self._send, state))

    def _best(self, state: _LinkState) -> QueuedPacket | None:
        peer = self._routes.peers.get(state.exit.peer)
        is_thin = peer is not None and isinstance(state.link, Session)
        least = peer.min_priority if peer and is_thin else 0
        return self._queues.send_order.best(partial(self._serves, state), least)

    def _serves(self, state: _LinkState, route: RouteClass) -> bool:
        if (
            route.pace
            and isinstance(state.link, Session)
            and not state.link.wants_paced(route.pace)
        ):
            return False
        return state.exit in self._routes.chosen(route)

    def _is_bypassed(self, state: _LinkState, route: RouteClass) -> bool:
        """A split hop has no link to lose, so it gives its packets back when others are chosen."""
        return bool(self._routes.chosen(route)) and not self._serves(state, route)

    def _send(
        self, state: _LinkState, packets: list[QueuedPacket], data: memoryview | None
    ) -> None:
        state.is_loading = False
        if data is None:
            return
        if state.link.link not in self._links:
            for packet in packets:
                self._queues.put_back(packet)
            return
        first, sinks = packets[0], tuple(packet.sink for packet in packets)
        label = wire.encode(Label(first.name, sinks, (*first.came_by, self._name)))
        link, pace = state.link, first.route.pace
        if pace and isinstance(link, Session):
            state.untaken[link.send_packet(label, data, first.priority, pace)] = packets
        else:
            state.untaken[link.send_packet(label, data, first.priority)] = packets

    def _advertise(self) -> None:
        full = list(self._queues.full_sinks)
        for state in self._links.values():
            if isinstance(state.link, Session):
                advert = self._routes.advert_for(state.exit.peer, full)
                is_due = (
                    state.advert or advert.pauses or self._routes.is_configured(state.exit.peer)
                )
                if is_due and advert != state.advert:
                    state.advert = advert
                    state.link.send_control(wire.encode(advert), ADVERT)
