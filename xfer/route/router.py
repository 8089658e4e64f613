"""Each link pulls from the queues that it can serve, and hands over what arrives on it."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from bus import wire
from bus.errors import BusError
from bus.link.session import PacketArrived, PacketTaken, Session
from bus.streams import Node
from xfer.actions import Arrived, Emit
from xfer.spool.queues import Queued, Queues

HOP_LIMIT = 16


class Label(Struct):
    """What changes from hop to hop, and so cannot stand in the signed manifest."""

    sinks: tuple[Node, ...]
    hops: Annotated[int, Meta(ge=1, le=HOP_LIMIT)]


class _Link:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.is_loading = False
        self.untaken: dict[int, Queued] = {}


class Router:
    def __init__(
        self, name: str, queues: Queues, is_current: Callable[[int], bool], emit: Emit
    ) -> None:
        """A link carries packets only while `is_current`, so none overtakes its own plan."""
        self._name, self._queues, self._is_current, self._emit = name, queues, is_current, emit
        self._links: dict[int, _Link] = {}

    def link_up(self, session: Session) -> None:
        self._links[session.link] = _Link(session)

    def link_down(self, link: int) -> None:
        if lost := self._links.pop(link, None):
            for packet in lost.untaken.values():
                self._queues.put_back(packet)

    def on_taken(self, taken: PacketTaken) -> None:
        if link := self._links.get(taken.link):
            self._queues.passed(link.untaken.pop(taken.serial), taken.kept)

    def on_packet(self, arrived: PacketArrived) -> None:
        link = self._links.get(arrived.link)
        if link is None:
            return
        done = partial(link.session.take, arrived.serial)
        try:
            label: Label = wire.decode(arrived.label, Label)
        except BusError as error:
            link.session.close(str(error))
            return
        if self._name in label.sinks:
            self._emit(Arrived(arrived.data, arrived.peer, label.hops, done))
        else:
            done(False)

    def pump(self) -> None:
        for link in self._links.values():
            session = link.session
            packet = None if link.is_loading else self._queues.peek(session.peer)
            if packet and session.wants_packet(packet.size) and self._is_current(session.link):
                link.is_loading = True
                self._queues.take(session.peer, partial(self._send, link))

    def _send(self, link: _Link, packet: Queued, data: memoryview | None) -> None:
        link.is_loading = False
        if data is None:
            return
        if link.session.link not in self._links:
            self._queues.put_back(packet)
            return
        label = wire.encode(Label((packet.sink,), packet.hops + 1))
        link.untaken[link.session.send_packet(label, data)] = packet
