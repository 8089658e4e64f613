"""Work out the exits that lead toward each sink, and choose which of them to use now.

Neighbours tell each other, in adverts, to which sinks they have a live route: one on which every
link is up. All live routes are used together. If there is none, packets go to the relays that are
up, which hold them. Fallbacks are used while the usual routes make no progress.
"""

from collections.abc import Callable, Iterable, Sequence, Set

from msgspec import Struct

from bus.clock import Clock
from bus.signed_streams import Node, Topic
from xfer.config.model import Peer
from xfer.transport.links.link import HOP_LIMIT
from xfer.transport.spool.queued_packet import RouteClass

_FALLBACK_AFTER_S = 5.0
TOP_PRIORITY = 9  # Every link accepts it, so it serves to ask whether any route is live.


class Exit(Struct, frozen=True):
    """A first hop by which a packet can leave this node."""

    peer: str
    is_split: bool = False  # The packet goes to that peer as a child shipment, in pieces.


class LiveRoute(Struct):
    """A route to a sink on which every link is up."""

    least_priority: int  # The highest `min_priority` on the route.
    nodes: list[Node]  # The relays between here and the sink.


class Advert(Struct):
    """What a node tells a neighbour about routes, whenever that changes."""

    asks: list[Node] = []  # The sinks that the speaker reaches through the hearer.
    live: dict[Node, LiveRoute] = {}  # For those sinks that the hearer has asked about.
    full: list[Node] = []  # Sinks that are out of reach, and for which the spool has no room.
    pauses: bool = False  # The speaker's operator has paused the hearer, who should send nothing.


class Routes:
    """Owns the peers, which of them are linked or paused, and their latest adverts."""

    def __init__(self, name: str, clock: Clock) -> None:
        self.name, self._clock = name, clock
        self.peers: dict[str, Peer] = {}
        self._paused: frozenset[str] = frozenset()
        # For each topic whose origin has no `via` here, the neighbour that brought its last fetch.
        self.back: dict[Topic, str] = {}
        self._linked: dict[str, int] = {}  # The number of links to each neighbour.
        self._disks_present: set[str] = set()  # Peers whose disk is plugged in.
        self._adverts: dict[str, Advert] = {}
        self._moved_at_s: dict[str, float] = {}
        self._fine_at_s: dict[str, float] = {}  # When each sink's usual routes last worked.
        self._falling_back: set[str] = set()
        # The rest are caches.
        self._exits_by_sink: dict[tuple[str, bool], tuple[list[Exit], list[Exit]]] = {}
        self._chosen: dict[RouteClass, list[Exit]] = {}
        self._toward: dict[str, frozenset[str]] = {}
        self._served: dict[str, tuple[str, ...]] = {}

    def configure(self, peers: dict[str, Peer]) -> None:
        self.peers, self._exits_by_sink, self._chosen, self._toward = peers, {}, {}, {}
        self._served = {}

    def pause(self, peers: Iterable[str]) -> None:
        """Pause these peers, and resume all others."""
        self._paused, self._chosen = frozenset(peers), {}

    def pauses(self) -> dict[str, str]:
        """The peers with which no packets pass, each with the node where that was decided."""
        theirs = {peer: peer for peer, advert in self._adverts.items() if advert.pauses}
        return theirs | dict.fromkeys(self._paused, self.name)

    def learn_way_back(self, asked_on: Topic, via: str) -> None:
        if self.back.get(asked_on) != via:
            self.back[asked_on], self._chosen = via, {}

    def hops_back(self, asked_on: Topic | None) -> frozenset[str]:
        """The hops that replies to that topic's fetches may take, besides the configured ones."""
        return self.toward(self.back[asked_on]) if asked_on in self.back else frozenset()

    def count(self, sink: str) -> int:
        """The number of first hops that the configuration names for the sink."""
        peer = self.peers.get(sink)
        if peer is None:
            return 0
        return len(peer.via + peer.fallback) + (bool(peer.address) or not peer.via)

    def has_another(self, sink: str, used: Set[str]) -> bool:
        """Whether packets that went by the first hops in `used` could take another route now."""
        back = (self.hops_back(topic) for topic in self.back if topic.origin == sink)
        return self.count(sink) > 1 or not used <= self.toward(sink).union(*back)

    def toward(self, node: str) -> frozenset[str]:
        """The peers that something for the node may pass through, itself included."""
        if node not in self._toward:
            peer = self.peers.get(node)
            hops = peer.via + peer.fallback if peer else ()
            self._toward[node] = frozenset([node]).union(*map(self.toward, hops))
        return self._toward[node]

    def served_by(self, peer: str) -> tuple[str, ...]:
        """The sinks whose packets may pass through that peer, itself included."""
        if peer not in self._served:
            self._served[peer] = tuple(sink for sink in self.peers if peer in self.toward(sink))
        return self._served[peer]

    def is_configured(self, name: str) -> bool:
        return name in self.peers and self.peers[name].is_configured

    def avoided(self, sink: str, came_by: Sequence[str]) -> frozenset[str]:
        return self.toward(sink).intersection(came_by)

    def refusal(self, sink: str, came_by: Sequence[str], asked_on: Topic | None = None) -> str:
        """Why a packet that came by those nodes cannot go on to the sink. Empty if it can."""
        peer = self.peers.get(sink, Peer(b"") if asked_on in self.back else None)
        if peer is None or not peer.is_configured:
            return f"there is no route to {sink}. Add [peers.{sink}] to its xfer.toml"
        way = " > ".join([*came_by, self.name])
        if len(came_by) >= HOP_LIMIT:
            return f"the route to {sink} is past the limit of {HOP_LIMIT} hops: {way}"
        hops = peer.via + peer.fallback
        is_direct = peer.address or peer.disk or not hops or sink in self._linked
        if self.name in came_by or not (is_direct or set(hops) - set(came_by)):
            back = "" if self.name in came_by else f" > {hops[0]}"
            return f"the route to {sink} is a loop: {way}{back}. Correct `via` on one of them"
        return ""

    def link_changed(self, peer: str, change: int, is_disk: bool = False) -> None:
        if is_disk:
            (self._disks_present.add if change > 0 else self._disks_present.discard)(peer)
        elif count := self._linked.pop(peer, 0) + change:
            self._linked[peer] = count
        else:
            self._adverts.pop(peer, None)
        self._chosen = {}

    def on_advert(self, peer: str, advert: Advert) -> None:
        self._adverts[peer], self._chosen = advert, {}

    def advert_for(self, neighbour: str, full: Sequence[str]) -> Advert:
        if neighbour in self._paused or not self.is_configured(neighbour):
            return Advert(pauses=neighbour in self._paused)
        asks = [sink for sink in self.served_by(neighbour) if sink != neighbour]
        asked = self._adverts.get(neighbour, Advert()).asks
        ways = {sink: self._live_route(sink, neighbour) for sink in asked if sink in self.peers}
        live = {sink: way for sink, way in ways.items() if way is not None}
        return Advert(asks, live, [sink for sink in asked if sink in full and sink not in live])

    def moved(self, peer: str) -> None:
        self._moved_at_s[peer] = self._clock.now_s

    def is_live(self, sink: str, priority: int) -> bool:
        way = self._live_route(sink)
        return way is not None and way.least_priority <= priority

    def tick(self, is_waiting: Callable[[str], bool]) -> None:
        """Start or end the use of fallbacks. `is_waiting` says if a sink has packets queued."""
        now_s, before = self._clock.now_s, set(self._falling_back)
        for sink, peer in self.peers.items():
            if not peer.fallback:
                continue
            usual, _ = self._exits(sink, True)
            live = [way for way in usual if self._is_live(way, sink, TOP_PRIORITY)]
            fine_at_s = self._fine_at_s.setdefault(sink, now_s)
            hops = frozenset().union(*(self.toward(way.peer) for way in live)) - set(peer.fallback)
            if live and not is_waiting(sink):
                fine_at_s = now_s
            fine_at_s = max([fine_at_s, *(self._moved_at_s.get(hop, 0.0) for hop in hops)])
            self._fine_at_s[sink] = fine_at_s
            is_stalled = now_s - fine_at_s >= _FALLBACK_AFTER_S
            (self._falling_back.add if is_stalled else self._falling_back.discard)(sink)
        if before != self._falling_back:
            self._chosen = {}

    def chosen(self, route: RouteClass) -> list[Exit]:
        """The exits that packets of this class may take now."""
        if route not in self._chosen:
            self._chosen[route] = self._choose(route)
        return self._chosen[route]

    def is_open(self, route: RouteClass) -> bool:
        """Whether packets of this class have any exit now."""
        return bool(self.chosen(route))

    def is_stalled(self, route: RouteClass) -> bool:
        """Whether the only exits are split hops whose far ends are out of reach.

        A split hop keeps a packet until its far end has it, however long that takes.
        """
        ways = self.chosen(route)
        return all(way.is_split and not self.is_live(way.peer, route.priority) for way in ways)

    def _is_paused(self, peer: str) -> bool:
        return peer in self._paused or (peer in self._adverts and self._adverts[peer].pauses)

    def _choose(self, route: RouteClass) -> list[Exit]:
        if route.sink in self._paused:
            return []
        usual, spare = self._exits(route.sink, route.is_child)
        back = map(Exit, sorted(self.hops_back(route.asked_on) - self.toward(route.sink)))
        usual, spare = (
            [way for way in ways if way.peer not in route.avoid and self._is_up(way, route)]
            for ways in ([*usual, *back], spare)
        )
        present = self._disks_present - route.avoid - self._paused
        disks = [Exit(peer) for peer in sorted(present & self.toward(route.sink))]
        live = [way for way in usual if self._is_live(way, route.sink, route.priority)]
        live_spare = [way for way in spare if self._is_live(way, route.sink, route.priority)]
        if route.sink in self._falling_back:
            return disks + (live + live_spare or spare or usual)
        return disks + (live if live or live_spare else usual)

    def _exits(self, sink: str, is_child: bool) -> tuple[list[Exit], list[Exit]]:
        """The sink's usual exits and its fallbacks, whether or not they are up."""
        if (sink, is_child) not in self._exits_by_sink:
            peer = self.peers.get(sink, Peer(b""))
            usual, spare = [Exit(sink, bool(peer.split) and not is_child)], list[Exit]()
            if not usual[0].is_split:  # A split packet's pieces are routed when they are queued.
                for hop in peer.via + peer.fallback:
                    first, second = self._exits(hop, False)
                    (usual if hop in peer.via else spare).extend(first)
                    spare += second
            self._exits_by_sink[sink, is_child] = usual, spare
        return self._exits_by_sink[sink, is_child]

    def _is_up(self, way: Exit, route: RouteClass) -> bool:
        if self._is_paused(way.peer):
            return False
        if way.is_split:  # A carried disk does not count, because it takes packets whole.
            onward = self.chosen(RouteClass(way.peer, True, route.priority))
            admitting = (other for other in onward if self._admits(other, route))
            return any(other.is_split or other.peer in self._linked for other in admitting)
        advert = self._adverts.get(way.peer)
        takes_it = way.peer == route.sink or (advert is not None and route.sink not in advert.full)
        return way.peer in self._linked and takes_it and self._admits(way, route)

    def _admits(self, way: Exit, route: RouteClass) -> bool:
        return way.is_split or route.priority >= self._least_priority(way.peer)

    def _least_priority(self, neighbour: str) -> int:
        return self.peers[neighbour].min_priority if neighbour in self.peers else 0

    def _is_live(self, way: Exit, sink: str, priority: int) -> bool:
        if way.is_split and way.peer not in self._linked:
            return self.is_live(way.peer, priority)
        found = self._route_through(way.peer, sink)
        return found is not None and found.least_priority <= priority

    def _route_through(self, peer: str, sink: str) -> LiveRoute | None:
        if self._is_paused(peer) or sink in self._paused:
            return None
        least = self._least_priority(peer)
        if peer == sink:
            return LiveRoute(least, []) if peer in self._linked else None
        way = self._adverts.get(peer, Advert()).live.get(sink)
        if way is None or self.name in way.nodes or len(way.nodes) >= HOP_LIMIT:
            return None
        return LiveRoute(max(least, way.least_priority), [peer, *way.nodes])

    def _live_route(self, sink: str, without: str = "") -> LiveRoute | None:
        """The live route that admits the most priorities, and of those the shortest."""
        ways = (self._route_through(peer, sink) for peer in sorted(self.toward(sink)))
        usable = (way for way in ways if way is not None and without not in way.nodes)
        return min(usable, key=lambda way: (way.least_priority, len(way.nodes)), default=None)
