"""Fold the log's events into the ledger: which shipments are open, and who has confirmed them.

The fold also decides which events count. Only an origin plans and releases its shipments, and only
a sink of a shipment gives a receipt for it. Any other event stays in the log as text and changes
nothing.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

from msgspec import Struct, field, structs

from bus import log_lines
from bus.errors import BusError
from bus.names import id_of, is_id, is_node, is_shipment, owner
from bus.signed_streams import Batch, Chain, Position, Topic
from xfer.base.ranges import Ranges
from xfer.formats import event_lines, events
from xfer.formats.events import Event, Judged, Packed, Planned, Receipt, Released, Restated, Sent
from xfer.formats.shipment_kinds import FETCH, Child, Reply, ShipmentKind, kind_of
from xfer.ledger import open_shipment_limits
from xfer.ledger.flow_stats import FlowStats
from xfer.ledger.open_shipment_limits import OriginQuotas
from xfer.ledger.operator_decisions import OperatorDecisions
from xfer.ledger.restored_sinks import RestoredSinks

REPORT_BYTES = 64 << 10
MOST_REPORTS = 1024  # Bounded, because a relay can invent any number of nodes.
_OF_A_FILE = (b"file ", b"listed ", b"announced ", b"queued ", b"processed ", b"deferred ")
_TIME_BYTES = len(log_lines.timestamp(0))

_WasOpen = Callable[[str], bool]  # Takes a shipment's name.


class OpenShipment(Struct, omit_defaults=True, dict=True):
    """What the log says about a shipment that is planned and not yet closed."""

    topic: Topic
    plan: Planned
    receipts: dict[str, Receipt] = {}
    lacking: list[str] = []  # Sinks that compared it, and need its payload.
    sent: dict[str, Sent] = {}  # What this node has sent to each sink.
    since: dict[str, str] = {}  # The first stream in which each author mentions the shipment.
    reordered: int | None = None  # The priority that an operator has given it.
    cost: int = 0  # What it takes of its origin's quota.
    # The rest is kept at the origin only.
    packed: Packed | None = None
    packed_at: Position = Position()  # The shipment's `file` lines follow, in the origin's chain.
    satisfied_us: int = 0
    deleting: Released | None = None  # Released here, and its originals not yet dealt with.

    @cached_property
    def kind(self) -> ShipmentKind:
        """This is not a field, so that a checkpoint does not store it."""
        return kind_of(self.plan)

    def priority(self) -> int:
        return self.plan.priority if self.reordered is None else self.reordered


class Fact(Struct):
    """An event that counts, as the fold hands it to the cores."""

    topic: Topic
    author: str
    event: Event
    shipment: OpenShipment | None  # None for a survey, and once the shipment has closed.


class Ledger(Struct):
    """Owns the state that a node derives from its log. Only the cores' thread changes it.

    A checkpoint stores the fields by name, so a field that is renamed must keep its stored `name`.
    """

    node: str
    positions: dict[Chain, Position] = {}
    shipments: dict[str, OpenShipment] = {}
    open_ids: dict[Topic, dict[str, None]] = {}  # So that a restatement scans only its own topic.
    keys: dict[Chain, bytes] = {}  # As first seen, for authors that are not our peers.
    # The neighbours that carry each topic, and whether the topic came from that neighbour.
    carriers: dict[Topic, dict[str, bool]] = {}
    loads: dict[str, int] = {}  # When the newest disk unloaded from each peer was loaded.
    highest: dict[Topic, str] = {}  # The highest shipment id in each topic.
    has_watched: bool = False  # Whether a watch of this node has shipped anything.
    restated: dict[Topic, str] = {}  # The stream that has each topic's last restatement.
    decisions: OperatorDecisions = field(default_factory=OperatorDecisions)
    restored_sinks: RestoredSinks = field(default_factory=RestoredSinks, name="doubts")
    flows: FlowStats = field(default_factory=FlowStats)
    heard: dict[str, str] = {}  # The time of each author's newest events, by its own clock.
    reports: dict[str, bytes] = {}  # The newest status of each node that this one monitors.
    has_judged: bool = False  # Whether this node has judged a notice.
    has_deferred: bool = False  # Whether it has deferred a deletion.
    has_unsound: bool = False  # Whether an audit of its own has found an unsound copy.
    quotas: OriginQuotas = field(default_factory=OriginQuotas, name="allowances")

    def fold(self, batch: Batch, was_open: _WasOpen = lambda _: False) -> list[Fact]:
        """Apply a batch, and return its events that count.

        A replay gives `was_open`, for the plans that must be opened whatever their origin's quota.
        """
        chain = batch.chain
        self.positions[chain], self.keys[chain] = batch.end, batch.key
        self.heard[chain.author] = max(time_of(batch), self.heard.get(chain.author, ""))
        return [
            Fact(chain.topic, chain.author, event, self._apply(batch, event, was_open))
            for said in events_in(batch)
            if self._counts(chain, said)
            for event in self._implied_by(batch, said)
        ]

    def adopt(self, fresh: "Ledger") -> list[Fact]:
        """Take on the state of a newer fold, and return a release for each shipment that it closed.

        The cores hold references to the decisions and to open shipments, so those change in place.
        """
        closed = []
        for name, known in self.shipments.items():
            if name in fresh.shipments:
                _assign(known, fresh.shipments[name])
                known.kind = kind_of(known.plan)
                fresh.shipments[name] = known
            else:
                released = Released(name, cancelled="restated")
                closed.append(Fact(known.topic, known.topic.origin, released, known))
        _assign(self.decisions, fresh.decisions)
        fresh.decisions = self.decisions
        _assign(self, fresh)
        return closed

    def own_shipments(self) -> list[OpenShipment]:
        return [known for known in self.shipments.values() if known.topic.origin == self.node]

    def holders_of(self, known: OpenShipment) -> dict[str, Ranges]:
        """The files of our own shipment that each sink has confirmed, without restored sinks."""
        packed, plan, restored = known.packed, known.plan, self.restored_sinks.of(self.node)
        if packed is None:
            return {}
        confirmed = {sink: packed.confirmed_by(r, plan) for sink, r in known.receipts.items()}
        holders = packed.holders(confirmed, plan)
        return {sink: files for sink, files in holders.items() if sink not in restored}

    def has_no_room_for(self, name: str) -> bool:
        """Whether that shipment is not open, and its origin may open no more."""
        return name not in self.shipments and self.quotas.is_spent(owner(name))

    def asked_on(self, name: str) -> Topic | None:
        """If the shipment is a sink's reply to an open fetch, the topic of that fetch."""
        answer = self.shipments.get(name)
        if answer is None or not isinstance(answer.kind, Reply):
            return None
        question = self.shipments.get(answer.kind.query)
        if question is None or question.kind != FETCH:
            return None
        is_to_asker = answer.topic.sinks == (question.topic.origin,)
        return question.topic if is_to_asker and owner(name) in question.plan.to else None

    def own_positions(self) -> dict[Chain, Position]:
        """How far this node's own chains as an origin are synced."""
        positions = self.positions.items()
        return {c: at for c, at in positions if c.author == self.node == c.topic.origin}

    def unloaded(self, topic: Topic) -> tuple[str, ...]:
        """The newest disk unloaded from each peer that has a part in the topic.

        Other peers are left out, because the topic's origin must not learn of them.
        """
        loads = self.loads.items()
        return tuple(f"{peer}:{at}" for peer, at in loads if Chain(topic, peer) in self.positions)

    def _counts(self, chain: Chain, event: Event) -> bool:
        """Whether the chain's author is entitled to say this."""
        if isinstance(event, Restated | events.Audited | events.Unsound):
            return chain.author == chain.topic.origin
        if isinstance(event, events.Doubted | events.Cleared):
            return chain.author == chain.topic.origin and event.sink in chain.topic.sinks
        if isinstance(event, events.OfRestore):
            return chain.author in chain.topic.sinks
        if isinstance(event, events.Reported):
            is_for_us = chain.author == chain.topic.origin and self.node in chain.topic.sinks
            return is_for_us and len(event.status) <= REPORT_BYTES
        if not isinstance(event, events.OfShipment):
            if chain.author != self.node:
                return isinstance(event, events.Started)
            return isinstance(event, events.Carried | events.Unloaded | events.Decision | Judged)
        topic, shipment = chain.topic, self.shipments.get(event.shipment)
        if not is_shipment(event.shipment) or owner(event.shipment) != topic.origin:
            return False
        if shipment is not None and shipment.topic != topic:
            return False
        if isinstance(event, Planned) and not _is_sound(event):
            return False
        if isinstance(event, events.Reordered):
            return chain.author in (topic.origin, self.node) and 0 <= event.priority <= 9
        if isinstance(event, events.OfOrigin):
            return chain.author == topic.origin
        if isinstance(event, events.Lacks) and shipment and chain.author in shipment.lacking:
            return False
        is_sink = chain.author in (shipment.plan.to if shipment else topic.sinks)
        return is_sink or isinstance(event, events.OfHolder)

    def _implied_by(self, batch: Batch, said: Event) -> list[Event]:
        if isinstance(said, Restated):
            return self._releases(batch, said)
        # A stream that opens during a deletion restates its shipment as open, and has no release.
        is_foreign = batch.chain.author != self.node
        if is_foreign and isinstance(said, events.Deleted) and said.shipment in self.shipments:
            return [Released(said.shipment, cancelled="restated"), said]
        return [said]

    def _releases(self, batch: Batch, restated: Restated) -> list[Event]:
        """A restatement stands in for each release that this node has missed."""
        topic = batch.chain.topic
        self.restated[topic] = batch.start.stream
        if is_id(restated.highest):
            self.highest[topic] = max(restated.highest, self.highest.get(topic, ""))
        closed = sorted(set(self.open_ids.get(topic, ())) - set(restated.open))
        return [Released(f"{topic.origin}/{each}", cancelled="restated") for each in closed]

    def _open(self, topic: Topic, plan: Planned, was_open: _WasOpen) -> OpenShipment | None:
        """Open a shipment, unless its id is too low or its origin's quota is spent.

        A sink takes ids only in rising order, so that it never delivers a closed shipment again,
        nor mistakes a new version for a late one. The rule starts at the topic's first restatement.
        A stored log may predate restatements and have plans out of order, and its replay must open
        the shipments that the node opened then. An origin that has too many open shipments to list
        may also have yet to restate.
        """
        new, highest = id_of(plan.shipment), self.highest.get(topic, "")
        is_sink = self.node in plan.to and self.node != topic.origin
        if new <= highest and is_sink and topic in self.restated:
            return None
        self.highest[topic] = max(new, highest)
        if self.quotas.is_spent(topic.origin) and not was_open(plan.shipment):
            return None
        cost = 0 if topic.origin == self.node else open_shipment_limits.cost_of(plan)
        self.quotas.charge(topic.origin, cost)
        self.open_ids.setdefault(topic, {})[new] = None
        return self.shipments.setdefault(plan.shipment, OpenShipment(topic, plan, cost=cost))

    def _apply(self, batch: Batch, event: Event, was_open: _WasOpen) -> OpenShipment | None:
        topic, author = batch.chain.topic, batch.chain.author
        if isinstance(event, events.Carried):
            carriers = self.carriers.setdefault(topic, {})
            carriers[event.by] = carriers.get(event.by, False) or not event.onward
        if isinstance(event, events.Unloaded):
            self.loads[event.peer] = max(event.loaded_us, self.loads.get(event.peer, 0))
        if isinstance(event, events.OfRestore | Receipt):
            self.restored_sinks.fold(self.node, batch, event)
        if isinstance(event, events.Audited):
            self.flows.audited(author, event)
        if isinstance(event, events.Decision):
            self.decisions.fold(event)
        self.has_judged |= isinstance(event, Judged)
        self.has_unsound |= isinstance(event, events.Unsound) and author == self.node
        if isinstance(event, events.Reported):
            self.reports.pop(author, None)
            self.reports[author] = event.status
            if len(self.reports) > MOST_REPORTS:
                del self.reports[next(iter(self.reports))]
        if not isinstance(event, events.OfShipment):
            return None
        shipment, is_own = self.shipments.get(event.shipment), topic.origin == self.node
        if shipment is None and isinstance(event, Planned):
            shipment = self._open(topic, event, was_open)
        if shipment is None:
            return None
        shipment.since.setdefault(author, batch.start.stream)
        if not isinstance(shipment.kind, Child):  # A child's bytes are counted with its parent.
            self.flows.fold(time_of(batch), author, event, topic, shipment.plan)
        match event:
            case Planned(watch=watch) if watch and is_own:
                self.has_watched = True
            case Packed() if is_own:
                shipment.packed, shipment.packed_at = event, batch.start
            case Sent() if is_own:
                shipment.sent[event.sink] = event
            case events.Loaded() if author == self.node:
                sent = Sent(event.shipment, event.sink, (), event.packets, event.loaded_us)
                shipment.sent[event.sink] = sent
            case events.Satisfied() if is_own:
                shipment.satisfied_us = event.since_us
            case events.Reordered():
                shipment.reordered = event.priority
            case events.Lacks():
                shipment.lacking.append(author)
                shipment.sent.pop(author, None)
            case Receipt():
                shipment.receipts.setdefault(author, event)
            case events.Holds() if event.lacks and event.sink == author != self.node and not is_own:
                # The sink was restored, and the origin may never hear the receipt that it lost.
                # A relay that went by that receipt would drop the packets for ever.
                shipment.receipts.pop(author, None)
            case Released() if event.delete and is_own:
                shipment.deleting = event
            case Released() | events.Deleted():
                if is_own and isinstance(event, events.Deleted) and event.deferred > 0:
                    self.has_deferred = True
                self.quotas.charge(topic.origin, -shipment.cost)
                del self.shipments[event.shipment], self.open_ids[topic][id_of(event.shipment)]
        return shipment


def _assign(target: Struct, source: Struct) -> None:
    for name, value in structs.asdict(source).items():
        setattr(target, name, value)


def time_of(batch: Batch) -> str:
    return batch.text[:_TIME_BYTES].decode()


def _is_sound(plan: Planned) -> bool:
    """Check the fields by which a relay queues after a restart, and labels a rebuilt packet."""
    hops = (hop == "?" or is_node(hop) for hop in plan.came_by)
    return 0 <= plan.priority <= 9 and all(hops) and all(map(is_shipment, plan.inherits))


def events_in(batch: Batch, containing: bytes | None = None) -> Iterator[Event]:
    """The batch's events, without the lines about single files, which are most of a log.

    With `containing`, it yields every event whose line has that text instead. That only saves
    parsing: any path may contain the text, so the caller must still select by the fields.
    """
    return (event for _, event in timed_events_in(batch, containing))


def timed_events_in(batch: Batch, containing: bytes | None) -> Iterator[tuple[str, Event]]:
    verb_at = _TIME_BYTES + len(batch.chain.author) + 2
    for text in batch.lines():
        if not text.startswith(_OF_A_FILE, verb_at) if containing is None else containing in text:
            try:
                time, event = event_lines.parse(text)
            except BusError:
                continue
            if event is not None:
                yield time, event
