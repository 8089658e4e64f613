"""Decide who may hear a topic, and whose events are believed.

A topic's events go to its origin and sinks, to the nodes on the routes to those, to its carriers,
and to this node's monitors. A carrier is a neighbour that has brought us the topic, or has taken
its packets from us. No other node learns that the topic exists.
"""

from collections import Counter, defaultdict

from bus import keys
from bus.errors import BusError
from bus.signed_streams import Batch, Chain, Position, Topic
from xfer.base.actions import Emit, Post
from xfer.formats.events import Carried, Planned, Rejected, Started
from xfer.formats.packet.manifest import Header
from xfer.formats.shipment_kinds import FETCH, kind_of
from xfer.ledger.fold import Ledger, OpenShipment, events_in
from xfer.transport.routes import Routes

# The limits on the new chains that a peer may bring for one origin, in one run of this node.
# A chain counts as its size in a `Have` message.
_CHAIN_BYTES = 40  # That size, without the names.
_LISTED_BYTES = 8 << 20
_INVITED_BYTES = 128 << 10
_ACCOUNTS = 4  # For all origins together, a peer may bring that many times as much.


class TopicAccess:
    """The bus's access policy. Owns each topic's carriers, and the key seen for each chain."""

    def __init__(self, ledger: Ledger, key: bytes, routes: Routes, emit: Emit) -> None:
        self._name, self._ledger, self._routes, self._emit = ledger.node, ledger, routes, emit
        self.monitors: tuple[str, ...] = ()
        self.has_new_audience = False  # Once this is set, the node has the bus reconsider.
        # A carrier is marked True if it brought the topic, and False if it only took packets.
        self._carriers = {topic: dict(names) for topic, names in ledger.carriers.items()}
        self._key, self._pinned = key, dict(ledger.keys)
        self._started: set[Topic] = set()
        self._brought_bytes: dict[str, Counter[tuple[str, bool]]] = defaultdict(Counter)
        self._total_bytes: Counter[str] = Counter()
        self._rejected: set[tuple[str, str]] = set()
        self._seen_asking: set[Topic] = set()  # Topics on which a fetch's packet has come.

    def announce(self) -> None:
        """Tell the origin of each open shipment to ask again which packets are held here."""
        self._started = set()
        for shipment in self._ledger.shipments.values():
            self._start(shipment.topic)

    def keys_of(self, chain: Chain) -> tuple[bytes, ...]:
        """The keys that may sign the chain. For an author that is no peer, the one seen before."""
        if chain.author == self._name:
            return (self._key,)
        if peer := self._routes.peers.get(chain.author):
            return peer.keys
        return (self._pinned[chain],) if chain in self._pinned else ()

    def is_signed_by_origin(self, header: Header) -> bool:
        known = self.keys_of(Chain(header.bus_topic(), header.origin))
        return header.origin_key in map(keys.to_text, known)

    def take_rejected_neighbours(self) -> set[str]:
        """Return the neighbours whose events were rejected since the last call."""
        rejected, self._rejected = self._rejected, set()
        return {neighbour for neighbour, _ in rejected}

    def reaches(self, chain: Chain, node: str) -> bool:
        """Whether the chain's events may be sent to that neighbour."""
        topic, toward = chain.topic, self._routes.toward
        if any(node in toward(monitor) for monitor in self.monitors):
            return True
        if not (self._routes.is_configured(node) or topic.origin in (node, self._name)):
            return False  # A guest chooses its own name, and could choose a member's.
        origin = self._routes.peers.get(topic.origin)
        if origin and not origin.is_configured:  # Nothing is relayed for a guest.
            return node == topic.origin
        # Ask only about peers. Others have no routes, and their names would fill the routes' cache.
        members = (m for m in (topic.origin, *topic.sinks) if m in self._routes.peers)
        return node in self._carriers.get(topic, ()) or any(node in toward(m) for m in members)

    def admits(self, batch: Batch, neighbour: str) -> bool:
        """Whether to accept a batch. A bad one raises BusError if the neighbour is at fault."""
        chain, topic = batch.chain, batch.chain.topic
        known = self.keys_of(chain)
        is_our_sink = topic.origin == self._name != chain.author and chain.author in topic.sinks
        if is_our_sink and chain.author not in self._routes.peers:
            return False  # A sink that is no longer a peer can give no receipt, with any key.
        is_believed = not known or batch.key in known or self._is_new_key(batch, neighbour)
        if chain.author == self._name or not is_believed:
            reason = f"events in the name of {chain.author} are signed by another key"
            # A neighbour's own log may begin with what it signed before it changed its key.
            return self._reject(neighbour, reason, chain.author == self._name)
        is_listed = self._routes.is_configured(neighbour)
        if not (is_listed or topic.origin in (neighbour, self._name)):
            return False  # Otherwise a guest could name itself a sink of any topic.
        is_known_way = self.reaches(chain, neighbour)
        # Holding the origin's own events shows that a neighbour is on the topic's route.
        if not (is_known_way or (chain.author == topic.origin and is_listed)):
            return False
        if chain not in self._pinned and (spent := self._charge(chain, neighbour)):
            reason = f"{spent} is past the limit on new topics"
            return self._reject(neighbour, reason, neighbour == topic.origin == chain.author)
        # Record the carrier even if a route to some sink leads there too, since routes can change.
        is_first = chain.author == topic.origin and chain not in self._pinned
        if not is_known_way or (is_first and neighbour not in self._routes.toward(topic.origin)):
            self._carriers.setdefault(topic, {})[neighbour] = True
            self._emit(Post(topic, [Carried(neighbour)]))
            self.has_new_audience = True
        self._pinned[chain] = batch.key
        if chain.author == topic.origin:
            self._start(topic)
            is_fresh = batch.end > self._ledger.positions.get(chain, Position())
            if is_fresh and _plans_a_fetch(batch):
                self._guess_way_back(topic, neighbour)
        return True

    def add_carrier(self, topic: Topic, neighbour: str) -> None:
        """A neighbour that has taken packets must hear of their release, even if routes change."""
        if neighbour not in topic.sinks and neighbour not in self._carriers.get(topic, ()):
            self._carriers.setdefault(topic, {})[neighbour] = False
            self._emit(Post(topic, [Carried(neighbour, onward=True)]))

    def note_way_back(self, question: Header, via: str) -> None:
        """A reply goes back the way that its fetch came, if the asker has no `via` here."""
        if via not in question.sinks:
            self._seen_asking.add(question.bus_topic())
            self._learn_way_back(question.bus_topic(), via)

    def route_reply(self, answer: OpenShipment) -> None:
        """Let the events of a reply go where its packets will."""
        topic = self._ledger.asked_on(answer.plan.shipment)
        if topic is None:
            return
        for neighbour, came in self._carriers.get(topic, {}).items():
            if came and topic not in self._routes.back:  # We have restarted since the question.
                self._guess_way_back(topic, neighbour)
        for neighbour in sorted(self._routes.hops_back(topic)):
            self.has_new_audience |= neighbour not in self._carriers.get(answer.topic, ())
            self.add_carrier(answer.topic, neighbour)

    def _guess_way_back(self, topic: Topic, via: str) -> None:
        """Guess from who brought the fetch's events, since a split hop hides the fetch's packet.

        A packet that was seen counts for more: a monitor may bring the events too, and must not be
        sent the files.
        """
        if topic not in self._seen_asking and via not in topic.sinks:
            self._learn_way_back(topic, via)

    def _learn_way_back(self, topic: Topic, via: str) -> None:
        peer = self._routes.peers.get(topic.origin)
        if self._routes.is_configured(via) and not (peer and peer.via + peer.fallback):
            self._routes.learn_way_back(topic, via)

    def _reject(self, neighbour: str, reason: str, is_at_fault: bool) -> bool:
        if is_at_fault:
            raise BusError(reason)
        if (neighbour, reason) not in self._rejected:
            self._rejected.add((neighbour, reason))
            self._emit(Post(Topic(self._name), [Rejected(neighbour, reason)]))
        return False

    def _charge(self, chain: Chain, neighbour: str) -> str | None:
        """Count a new chain, which costs memory and files. Return who is past a limit, if any.

        An author that is a configured peer pays for its own chains, and else the neighbour pays.
        The payer has two accounts for each origin: for the origin's own chains, and for other
        authors' on its topics. So no single node can use up all that an honest relay may bring.
        """
        payer = chain.author if self._routes.is_configured(chain.author) else neighbour
        origin, size = chain.topic.origin, len(f"{chain.topic}{chain.author}") + _CHAIN_BYTES
        limit = _LISTED_BYTES if self._routes.is_configured(payer) else _INVITED_BYTES
        accounts, account = self._brought_bytes[payer], (origin, chain.author == origin)
        if self._total_bytes[payer] + size > _ACCOUNTS * limit:
            return payer
        if accounts[account] + size > limit:
            return payer if payer == origin else f"{payer}, for {origin},"
        accounts[account] += size
        self._total_bytes[payer] += size
        return None

    def _is_new_key(self, batch: Batch, neighbour: str) -> bool:
        """Whether to believe the topic's carrier that an origin that is no peer has a new key."""
        chain = batch.chain
        is_unlisted = chain.author == chain.topic.origin and chain.author not in self._routes.peers
        is_newer = batch.start > self._ledger.positions.get(chain, Position())
        has_brought_topic = self._carriers.get(chain.topic, {}).get(neighbour, False)
        return is_unlisted and is_newer and has_brought_topic

    def _start(self, topic: Topic) -> None:
        if topic.origin != self._name and topic.sinks and topic not in self._started:
            self._started.add(topic)
            self._emit(Post(topic, [Started()]))


def _plans_a_fetch(batch: Batch) -> bool:
    events = events_in(batch, b" asks=fetch") if b" asks=fetch" in batch.text else ()
    return any(isinstance(event, Planned) and kind_of(event) == FETCH for event in events)
