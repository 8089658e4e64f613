"""Connect a node's links to its bus, its router and its origin.

`Sockets`, or the simulation's stand-in, reports each connection and its frames here.
"""

import itertools
from collections.abc import Callable, Container
from typing import Any

from bus.broadcast import Broadcast
from bus.clock import Clock
from bus.errors import BusError
from bus.link import session
from bus.link.messages import Frames
from bus.link.receive_credit import ReceiveBudget
from bus.link.session import Neighbour, Session, trim_partials
from bus.log_lines import harmless
from bus.signed_streams import Topic
from xfer.base.actions import Post, Report
from xfer.config.model import Peer
from xfer.formats.events import Disconnected
from xfer.origin.inputs.split_hop_sender import Splitter
from xfer.origin.origin import Origin
from xfer.transport.router import ADVERT, Router
from xfer.transport.routes import TOP_PRIORITY, Routes

_LONGEST_REASON = 1000  # A peer's goodbye may give a reason of any length.


class LinkManager:
    """Owns the sessions and split hops of one node, and knows why a peer has no link."""

    def __init__(
        self,
        *,
        bus: Broadcast,
        routes: Routes,
        router: Router,
        origin: Origin,
        on_up: Callable[[str], None],
        clock: Clock,
        emit: Callable[[Any], None],
    ) -> None:
        self._name, self._bus, self._routes, self._router = routes.name, bus, routes, router
        self._origin, self._clock, self._emit = origin, clock, emit
        self.sessions: dict[int, Session] = {}
        self.own_numbers = itertools.count(-1, -1)  # For links with no socket. Sockets count up.
        self._on_up = on_up
        self._budget = ReceiveBudget()
        self.neighbours: dict[str, Neighbour] = {}
        self._splitters: dict[str, Splitter] = {}
        self._troubles: dict[str, str] = {}

    def set_peers(self, peers: dict[str, Peer]) -> None:
        before = self._routes.peers
        self._routes.configure(peers)
        for link in list(self.sessions.values()):
            peer = peers.get(link.peer)
            if peer is None or set(before.get(link.peer, peer).keys) - set(peer.keys):
                link.close("its key is no longer known here")
        self._origin.troubled(before.keys() - peers.keys(), "it is no longer a peer", True)
        self._origin.troubled(peers.keys() - before.keys(), "")
        for name in [name for name in self._splitters if not (name in peers and peers[name].split)]:
            self._router.link_down(self._splitters[name].link)
            self._splitters.pop(name).close()
        for name, peer in peers.items():
            if name in self.neighbours:
                self.neighbours[name].throttle.timetable = peer.rate
            if peer.split:
                self._splitter(name).piece_bytes = peer.split

    def cut(self, peers: Container[str], reason: str) -> None:
        for link in [link for link in self.sessions.values() if link.peer in peers]:
            link.close(reason)

    def tick(self) -> None:
        """Tell the sends that a pause holds up why they are waiting."""
        for peer, where in self._routes.pauses().items():
            sinks = self._routes.served_by(peer)
            held = [sink for sink in sinks if not self._routes.is_live(sink, TOP_PRIORITY)]
            whom = self._name if where == peer else peer
            self._origin.troubled(held, f"{where} has paused {whom}; `xfer resume {whom}` there")

    def connected(self, link: int, peer: str) -> None:
        neighbour = self.neighbours.setdefault(peer, Neighbour(peer, self._clock, self._budget))
        neighbour.throttle.timetable = self._routes.peers[peer].rate
        opened = Session(link, name=self._name, peer=neighbour, clock=self._clock, emit=self._emit)
        self.sessions[link] = opened

    def received(self, link: int, frames: Frames) -> None:
        if link in self.sessions:
            self.sessions[link].on_frames(frames)

    def disconnected(self, link: int, reason: str) -> None:
        if link in self.sessions:
            self.sessions[link].end(reason)

    def unreachable(self, peer: str, reason: str, final: bool) -> None:
        """Unless the peer has another link, tell the sends that go through it why they wait."""
        reason = harmless(reason)
        if all(link.peer != peer for link in self.sessions.values()):
            self._origin.troubled(set(self._routes.served_by(peer)) - {peer}, f"{peer}: {reason}")
            self._origin.troubled([peer], reason, final and self._routes.count(peer) == 1)
            self._set_trouble(peer, reason)

    def on_log_trouble(self, node: str, cause: str) -> None:
        reason = f"{node} cannot write its log: {harmless(cause)}"
        sinks = self._routes.peers if node == self._name else self._routes.served_by(node)
        self._origin.troubled(sinks, reason)
        self._set_trouble(node, reason)

    def trouble_of(self, peer: str) -> str:
        """Why the peer has no link, if that is known."""
        return self._troubles.get(peer, "")

    def refused_version(self, peer: str) -> int | None:
        """The link version for which the peer was last refused, unless it has linked since."""
        neighbour = self.neighbours.get(peer)
        return neighbour.mismatch.version if neighbour and neighbour.mismatch else None

    def received_toward(self, sink: str) -> int:
        """The bytes of packets that have come from the neighbours on the way to that sink."""
        hops = self._routes.toward(sink) & self.neighbours.keys()
        return sum(self.neighbours[hop].received_bytes for hop in hops)

    def is_busy(self) -> bool:
        """Whether packets are streaming. The log delays its syncs meanwhile, until a lull."""
        return any(map(Session.is_busy, self.sessions.values()))

    def say_goodbye(self) -> None:
        for link in list(self.sessions.values()):
            link.close()

    def route(self, action: session.Action) -> None:
        match action:
            case session.Up(link, peer):
                self._on_up(peer)
                self._bus.link_up(link, peer)
                self._router.live_link_up(self.sessions[link])
                self._origin.troubled(self._routes.served_by(peer), "")
                self._set_trouble(peer, "")
            case session.Down():
                self._on_down(action)
            case session.ControlArrived(link, label, data):
                try:
                    if label == ADVERT:
                        self._router.on_advert(self.sessions[link], data)
                    else:
                        self._bus.on_message(link, data)
                except BusError as error:
                    self.sessions[link].close(str(error))
            case session.PacketArrived():
                self._router.on_packet(self.sessions[action.link], action)
            case session.PacketTaken():
                self._router.on_taken(action)
            case session.LinkProgress(peer, packet_bytes):
                self._routes.moved(peer)
                self._origin.moved(self._routes.served_by(peer), packet_bytes)

    def _on_down(self, down: session.Down) -> None:
        del self.sessions[down.link]
        linked = {other.peer for other in self.sessions.values()}
        gone = (n for n in self.neighbours.values() if n.name not in linked)
        trim_partials(gone, self._clock.now_s)
        self._bus.link_down(down.link)
        self._router.link_down(down.link)
        if not (reason := down.reason[:_LONGEST_REASON]):
            return
        if down.mismatch:
            self._set_trouble(down.peer, reason, is_for_sends=True)
        # A peer of another link version is refused every few seconds, but is logged only once.
        if down.mismatch is None or down.mismatch.is_news:
            self._emit(Post(Topic(self._name), [Disconnected(down.peer, reason)]))
        self.unreachable(down.peer, reason, down.final)

    def _splitter(self, peer: str) -> Splitter:
        if peer not in self._splitters:
            number, shipper = next(self.own_numbers), self._origin.child_shipper
            splitter = Splitter(number, self._name, peer, shipper, self._clock, self._emit)
            self._splitters[peer] = splitter
            self._router.link_up(splitter, is_split=True)
        return self._splitters[peer]

    def _set_trouble(self, peer: str, trouble: str, is_for_sends: bool = False) -> None:
        """Remember and print a change in a peer's trouble. An empty trouble means that it linked.

        A guest comes and goes, so its trouble matters only if its link version was refused.
        """
        is_standing = peer == self._name or self._routes.is_configured(peer)
        if not is_standing and self.refused_version(peer) is None:
            self._troubles.pop(peer, None)
        elif self._troubles.get(peer) != trouble:
            self._troubles[peer] = trouble
            # A send that runs its own node prints the node's notes, but not its status lines.
            text = f"{peer}: {trouble or 'linked'}"
            self._emit(Report("note" if is_for_sends else "status", text))
