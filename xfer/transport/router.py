"""Hand queued packets to links.

Each link that has room takes the best packet that may go its way. No packet is assigned to a link
in advance, so several links to one sink share the load, and the rest take over if one fails.
"""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from bus import wire
from bus.errors import BusError
from bus.link.session import PacketArrived, PacketTaken, Session
from xfer.base.actions import Arrived, Emit, Rerouted
from xfer.transport.links.link import Label, Link, LiveLink
from xfer.transport.routes import TOP_PRIORITY, Advert, Exit, Routes
from xfer.transport.spool.queued_packet import QueuedPacket, RouteClass
from xfer.transport.spool.queues import Queues

ADVERT = b"routes"  # The label of the control messages that hold an `Advert`.


class _LinkState(Struct):
    link: Link
    exit: Exit
    loaded_us: int = 0
    live: LiveLink | None = None  # The same link, if it is a live one.
    is_loading: bool = False  # Its next packet is being read from the spool.
    untaken: dict[int, list[QueuedPacket]] = {}  # Sent and not yet acknowledged, by serial.
    advert: Advert | None = None  # The last that was sent.


class Router:
    """Owns the links that are up, and the packets that are on their way across each."""

    def __init__(
        self, routes: Routes, queues: Queues, is_current: Callable[[int], bool], emit: Emit
    ) -> None:
        """`is_current` says whether the bus has put all its events on that link."""
        self._name, self._routes, self._queues = routes.name, routes, queues
        self._is_current, self._emit = is_current, emit
        self._links: dict[int, _LinkState] = {}
        self._last_exits: dict[str, list[Exit]] = {}  # By sink.

    def link_up(self, link: Link, is_split: bool = False, loaded_us: int = 0) -> None:
        """For a carried disk, `loaded_us` is the time of this load."""
        self._add(_LinkState(link, Exit(link.peer, is_split), loaded_us))

    def live_link_up(self, link: LiveLink) -> None:
        self._add(_LinkState(link, Exit(link.peer), live=link))

    def link_down(self, link: int) -> None:
        if state := self._links.pop(link, None):
            if not state.exit.is_split:
                self._routes.link_changed(state.exit.peer, -1, is_disk=bool(state.loaded_us))
            for packets in state.untaken.values():
                self._queues.put_back(*packets)

    def on_advert(self, session: Session, data: memoryview) -> None:
        self._routes.on_advert(session.peer, wire.decode(data, Advert))
        self._advertise()

    def on_taken(self, taken: PacketTaken) -> None:
        if state := self._links.get(taken.link):
            via = state.exit.peer if taken.kept else None
            for packet in state.untaken.pop(taken.serial, ()):
                if taken.kept or not packet.came_by or packet.is_hollow:
                    self._queues.passed(packet, via, state.loaded_us)
                else:  # Keep a relayed packet, which may have taken days to get here.
                    self._queues.refused(packet)

    def on_packet(self, session: Session, arrived: PacketArrived) -> None:
        try:
            label: Label = wire.decode(arrived.label, Label)
        except BusError as error:
            session.close(str(error))
            return
        if label.sinks != (self._name,):
            session.pass_on(arrived.serial)
        came_by = (*label.came_by[:-1], session.peer)  # A neighbour cannot pose as another.
        done = partial(session.take, arrived.serial)
        self._emit(Arrived(arrived.data, came_by, label.sinks, done))

    def has_waiting_for(self, link: int) -> bool:
        state = self._links[link]
        return state.is_loading or self._best(state) is not None

    def tick(self) -> None:
        waiting = {route.sink for route in self._queues.send_order.route_classes()}
        self._routes.tick(waiting.__contains__)
        self._advertise()
        for state in self._links.values():
            self._withdraw_unwanted(state)
        self._report_lost_exits()

    def pump(self) -> None:
        # A hub has many links, and most of them lead nowhere that a waiting packet must go.
        exits = {exit for route in self._queues.send_order for exit in self._routes.chosen(route)}
        if not exits:
            return
        for state in [state for state in self._links.values() if state.exit in exits]:
            packet = None if state.is_loading else self._best(state)
            if not (packet and state.link.wants_packet(packet.size, packet.priority)):
                continue
            # No packet may overtake its own plan. Split hops and the loopback carry no events.
            carries_events = not state.exit.is_split and state.exit.peer != self._name
            if not carries_events or self._is_current(state.link.link):
                state.is_loading = True
                self._queues.take(packet, partial(self._serves, state), partial(self._send, state))

    def _add(self, state: _LinkState) -> None:
        self._links[state.link.link] = state
        if not state.exit.is_split:
            self._routes.link_changed(state.exit.peer, 1, is_disk=bool(state.loaded_us))
        self._advertise()

    def _best(self, state: _LinkState) -> QueuedPacket | None:
        peer = self._routes.peers.get(state.exit.peer)
        min_priority = peer.min_priority if peer and state.live else 0
        return self._queues.send_order.best(partial(self._serves, state), min_priority)

    def _serves(self, state: _LinkState, route: RouteClass) -> bool:
        if route.pace and state.live and not state.live.wants_paced(route.pace):
            return False
        return state.exit in self._routes.chosen(route)

    def _send(
        self, state: _LinkState, packets: list[QueuedPacket], data: memoryview | None
    ) -> None:
        state.is_loading = False
        if data is None:
            return
        if state.link.link not in self._links:
            self._queues.put_back(*packets)
            return
        first, sinks = packets[0], tuple(packet.sink for packet in packets)
        label = wire.encode(Label(first.name, sinks, (*first.came_by, self._name)))
        if state.live:
            serial = state.live.send_packet(label, data, first.priority, first.route.pace)
        else:
            serial = state.link.send_packet(label, data, first.priority)
        state.untaken[serial] = packets

    def _withdraw_unwanted(self, state: _LinkState) -> None:
        for serial, packets in list(state.untaken.items()):
            wanted = [packet for packet in packets if packet in self._queues]
            if not wanted or self._is_bypassed(state, wanted[0].route):
                del state.untaken[serial]
                state.link.withdraw(serial)
                self._queues.put_back(*wanted)

    def _is_bypassed(self, state: _LinkState, route: RouteClass) -> bool:
        """A split hop never goes down, so it gives its packets back once other exits are chosen."""
        is_split = state.exit.is_split
        return is_split and self._routes.is_open(route) and not self._serves(state, route)

    def _report_lost_exits(self) -> None:
        """A relay that is lost may hold packets, which the origin can send again by another."""
        for sink, peer in self._routes.peers.items():
            if peer.via and (exits := self._routes.chosen(RouteClass(sink, True, TOP_PRIORITY))):
                if not set(self._last_exits.get(sink, ())) <= set(exits):
                    self._emit(Rerouted(sink))
                self._last_exits[sink] = exits

    def _advertise(self) -> None:
        full = list(self._queues.full_sinks)
        for state in self._links.values():
            if link := state.live:
                advert = self._routes.advert_for(link.peer, full)
                is_wanted = state.advert or advert.pauses or self._routes.is_configured(link.peer)
                if is_wanted and advert != state.advert:
                    state.advert = advert
                    link.send_control(wire.encode(advert), ADVERT)
