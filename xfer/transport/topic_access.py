"""Who may hear a topic, and whose events are believed.

A topic's events go to its members, along the routes to them, back the way that the topic came,
and to this node's monitors. Nobody else learns that it exists.
"""

from collections import Counter, defaultdict

from bus import keys
from bus.errors import BusError
from bus.streams import Batch, Chain, Position, Topic
from xfer.base.actions import Emit, Post
from xfer.formats.events import Carried, Planned, Rejected, Started
from xfer.formats.packet.manifest import Header
from xfer.formats.shipment_kinds import FETCH, kind_of
from xfer.ledger.fold import Ledger, OpenShipment, events_in
from xfer.transport.routes import Routes

# How much in new chains a peer may bring for one origin in one run, by their size in a `have`.
_CHAIN_BYTES = 40  # Besides the names.
_LISTED_BYTES = 8 << 20
_INVITED_BYTES = 128 << 10
_ACCOUNTS = 4  # For all origins together, a peer may bring that many times as much.


class TopicAccess:
    def __init__(self, ledger: Ledger, key: bytes, routes: Routes, emit: Emit) -> None:
        self._name, self._ledger, self._routes, self._emit = ledger.node, ledger, routes, emit
        self.monitors: tuple[str, ...] = ()
        self.has_new_audience = False  # So the bus must look again at who lacks what.
        self._carriers = {topic: dict(names) for topic, names in ledger.carriers.items()}
        self._key, self._pinned = key, dict(ledger.keys)
        self._started: set[Topic] = set()
        self._brought_bytes: dict[str, Counter[tuple[str, bool]]] = defaultdict(Counter)
        self._total_bytes: Counter[str] = Counter()
        self._rejected: set[tuple[str, str]] = set()
        self._seen_asking: set[Topic] = set()  # A question's own packet has come on these.

    def announce(self) -> None:
        """Tell the origins of all that is open here to ask again what we hold."""
        self._started = set()
        for shipment in self._ledger.shipments.values():
            self._start(shipment.topic)

    def keys_of(self, chain: Chain) -> tuple[bytes, ...]:
        """A relay need not know an origin. It then holds to the key that it has seen."""
        if chain.author == self._name:
            return (self._key,)
        if peer := self._routes.peers.get(chain.author):
            return peer.keys
        return (self._pinned[chain],) if chain in self._pinned else ()

    def is_signed_by_origin(self, header: Header) -> bool:
        known = self.keys_of(Chain(header.bus_topic(), header.origin))
        return header.origin_key in map(keys.to_text, known)

    def take_rejected_neighbours(self) -> set[str]:
        """The neighbours whose events were ignored. They say them again only on a new link."""
        rejected, self._rejected = self._rejected, set()
        return {neighbour for neighbour, _ in rejected}

    def reaches(self, chain: Chain, node: str) -> bool:
        topic, toward = chain.topic, self._routes.toward
        if any(node in toward(monitor) for monitor in self.monitors):
            return True
        if not (self._routes.is_configured(node) or topic.origin in (node, self._name)):
            return False  # A guest chooses its own name, and could choose a member's.
        origin = self._routes.peers.get(topic.origin)
        if origin and not origin.is_configured:  # We relay nothing for one that was only invited.
            return node == topic.origin
        # Only peers have routes, and the routes remember each name that they are asked about.
        members = (m for m in (topic.origin, *topic.sinks) if m in self._routes.peers)
        return node in self._carriers.get(topic, ()) or any(node in toward(m) for m in members)

    def admits(self, batch: Batch, neighbour: str) -> bool:
        """Raises if the neighbour is at fault. What it only passes on is ignored instead."""
        chain, topic = batch.chain, batch.chain.topic
        known = self.keys_of(chain)
        is_our_sink = topic.origin == self._name != chain.author and chain.author in topic.sinks
        if is_our_sink and chain.author not in self._routes.peers:
            return False  # It was removed, so neither its old key nor any other gives receipts.
        is_believed = not known or batch.key in known or self._is_new_key(batch, neighbour)
        if chain.author == self._name or not is_believed:
            reason = f"events in the name of {chain.author} are signed by another key"
            # A neighbour's own log may begin with what it signed before it changed its key.
            return self._reject(neighbour, reason, chain.author == self._name)
        is_listed = self._routes.is_configured(neighbour)
        if not (is_listed or topic.origin in (neighbour, self._name)):
            return False  # Or one that was only invited could name itself a sink of any topic.
        is_known_way = self.reaches(chain, neighbour)
        # Holding the origin's own events shows that a neighbour is on the topic's way.
        if not (is_known_way or (chain.author == topic.origin and is_listed)):
            return False
        if chain not in self._pinned and (spent := self._charge(chain, neighbour)):
            reason = f"{spent} is past the limit on new topics"
            return self._reject(neighbour, reason, neighbour == topic.origin == chain.author)
        # The way back is kept even if, for now, a route to some sink leads there too.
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
        """It holds packets now, and must hear of their release even if the routes change."""
        if neighbour not in topic.sinks and neighbour not in self._carriers.get(topic, ()):
            self._carriers.setdefault(topic, {})[neighbour] = False
            self._emit(Post(topic, [Carried(neighbour, onward=True)]))

    def note_way_back(self, question: Header, via: str) -> None:
        """What is fetched goes back the way that it was asked for, unless `via` says otherwise."""
        if via not in question.sinks:
            self._seen_asking.add(question.bus_topic())
            self._learn_way_back(question.bus_topic(), via)

    def route_reply(self, answer: OpenShipment) -> None:
        """Let the events of an answer go where its packet will."""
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
        """From events alone, since on a split hop a question's packet passes unseen in others.

        A monitor has those events too, and is not to have the files.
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
        """Each chain costs memory and files. Returns who has brought too many, if anyone has.

        No one node can use up an honest relay's share. A listed author pays for its own, each
        origin has an account, and what others say on its topics has another.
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
        """Whether an unlisted origin was set up anew, by the word of its topic's carrier."""
        chain = batch.chain
        is_unlisted = chain.author == chain.topic.origin and chain.author not in self._routes.peers
        is_newer = batch.start > self._ledger.positions.get(chain, Position())
        return (
            is_unlisted and is_newer and self._carriers.get(chain.topic, {}).get(neighbour, False)
        )

    def _start(self, topic: Topic) -> None:
        if topic.origin != self._name and topic.sinks and topic not in self._started:
            self._started.add(topic)
            self._emit(Post(topic, [Started()]))


def _plans_a_fetch(batch: Batch) -> bool:
    events = events_in(batch, b" asks=fetch") if b" asks=fetch" in batch.text else ()
    return any(isinstance(event, Planned) and kind_of(event) == FETCH for event in events)
