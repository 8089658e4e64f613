"""Check each packet that arrives, and either deliver it here or queue it for its sinks.

A relay's copies are only caches, so it never gives a receipt for a sink. It says which packets it
holds when the origin asks, and logs each that it drops, so that the origin sends them again.
"""

from collections.abc import Callable

from msgspec import Struct

from bus.clock import Clock
from bus.names import owner
from bus.signed_streams import Topic
from xfer.base.actions import Arrived, Emit, Lost, Passed, Post, Report, Work
from xfer.base.errors import DamagedPacket, cause
from xfer.base.ranges import Ranges
from xfer.formats import events
from xfer.formats.events import Asked, Planned
from xfer.formats.packet.jar import NESTING_LIMIT, Packet
from xfer.formats.packet.manifest import Header
from xfer.formats.shipment_kinds import Reply
from xfer.ledger import open_shipment_limits
from xfer.ledger.fold import Fact, Ledger
from xfer.transport.routes import Routes
from xfer.transport.spool.queues import Queues
from xfer.transport.topic_access import TopicAccess

_REPEAT_AFTER_S = 1.0
_RETIRED = "its operator has retired {}"


class _Progress(Struct):
    """What this process has done for one shipment."""

    vias: set[str] = set()  # The neighbours from which its packets have come.
    is_logged: bool = False  # Its plan is known to be on our disk.
    passed: dict[str, Ranges] = {}  # For each sink, the packets that a next hop has taken.
    onward: dict[str, set[str]] = {}  # For each sink, the next hops used.
    loaded_us: dict[str, int] = {}  # For each sink, when its last packet went onto a disk.
    dropped_at_s: dict[str, float] = {}  # For each sink, when a drop was last logged.


class Relay:
    """Owns the checks on arriving packets, and the record of what was passed on for others."""

    def __init__(
        self,
        ledger: Ledger,
        routes: Routes,
        topic_access: TopicAccess,
        queues: Queues,
        deliver: Callable[[Packet, Arrived], None],
        clock: Clock,
        emit: Emit,
    ) -> None:
        self._name, self._ledger = ledger.node, ledger
        self._routes, self._topic_access = routes, topic_access
        self._queues, self._deliver, self._clock, self._emit = queues, deliver, clock, emit
        self._progress: dict[str, _Progress] = {}
        self._last_note = ""
        self._unlogged: dict[tuple[str, str], None] = {}
        for name, shipment in ledger.shipments.items():
            if shipment.sent and owner(name) != self._name:
                passed = {sink: sent.packets.copy() for sink, sent in shipment.sent.items()}
                loaded_us = {sink: sent.loaded_us for sink, sent in shipment.sent.items()}
                self._progress[name] = _Progress(passed=passed, loaded_us=loaded_us)
        queues.reload(self._plan_for)

    def on_arrived(self, arrived: Arrived) -> None:
        try:
            packet = self._opened(arrived)
        except DamagedPacket as error:
            self._emit(Post(Topic(self._name), [events.Rejected(arrived.via, cause(error))]))
            self._note(f"a packet from {arrived.via} is damaged: {error}")
            arrived.done(False)
            return
        header = packet.header
        if header.origin in self._ledger.decisions.paused_peers:
            for sink in arrived.sinks:
                lost = Lost(header.shipment, sink, f"its operator has paused {header.origin}")
                self.on_lost(lost, header.bus_topic())
            arrived.done(False)
            return
        is_fetch = header.asks == "fetch" and header.shipment in self._ledger.shipments
        if is_fetch and not arrived.nesting:
            self._topic_access.note_way_back(header, arrived.via)
        onward = [sink for sink in arrived.sinks if sink != self._name]
        if onward and self._name in arrived.sinks:
            arrived.done = _after_both(arrived.done)
        if self._name in arrived.sinks:
            self._deliver(packet, arrived)
        if onward:
            self._forward(packet, arrived, onward)

    def on_passed(self, passed: Passed) -> None:
        if passed.via and self._plan_for(passed.shipment, passed.sink):
            progress = self._progress.setdefault(passed.shipment, _Progress())
            progress.passed.setdefault(passed.sink, Ranges()).add(passed.number)
            progress.onward.setdefault(passed.sink, set()).add(passed.via)
            if passed.loaded_us:
                progress.loaded_us[passed.sink] = passed.loaded_us
                self._unlogged[passed.shipment, passed.sink] = None

    def log_progress(self) -> None:
        """Log the packets that went onto a carried disk, which may travel past our next restart."""
        unlogged, self._unlogged = self._unlogged, {}
        for name, sink in unlogged:
            if progress := self._progress.get(name):
                passed = progress.passed[sink].copy()
                loaded = events.Loaded(name, sink, passed, progress.loaded_us[sink])
                self._emit(Post(self._ledger.shipments[name].topic, [loaded]))

    def on_lost(self, lost: Lost, topic: Topic | None = None) -> None:
        """Log a dropped packet, at most once a second for each open shipment and sink."""
        shipment = self._ledger.shipments.get(lost.shipment)
        if shipment:
            said_at_s = self._progress.setdefault(lost.shipment, _Progress()).dropped_at_s
            if self._clock.now_s < said_at_s.get(lost.sink, -_REPEAT_AFTER_S) + _REPEAT_AFTER_S:
                return
            said_at_s[lost.sink], topic = self._clock.now_s, shipment.topic
        if topic:
            self._emit(Post(topic, [events.Dropped(lost.shipment, lost.sink, lost.reason)]))
            self._note(f"dropped a packet of {owner(lost.shipment)}: {lost.reason}")

    def on_fact(self, fact: Fact) -> None:
        event, known = fact.event, fact.shipment
        if isinstance(event, events.Released):
            self._progress.pop(event.shipment, None)
        elif isinstance(event, Planned | Asked) and known and isinstance(known.kind, Reply):
            self._topic_access.route_reply(known)
        elif isinstance(event, events.Reordered):
            self._queues.reorder(event.shipment, event.priority)
        elif isinstance(event, events.Retired):
            self._queues.drop_all(event.sink, _RETIRED.format(event.sink))
        elif fact.topic.origin != self._name:
            self._follow_sink_space(fact)
        if isinstance(event, Asked) and self._name not in (event.sink, fact.topic.origin):
            self._answer(fact, event)

    def _answer(self, fact: Fact, event: Asked) -> None:
        """Tell the origin which of the packets for a sink are held here, or have gone on."""
        # The sink hears of a withdrawal before any packet from here, and would refuse the packet.
        if event.withdrawn:
            self._queues.release(f"{event.shipment}/{event.sink}")
        known, plan = fact.shipment, self._plan_for(event.shipment, event.sink)
        has_way_back = self._ledger.asked_on(event.shipment) in self._routes.back
        if plan and (self._routes.is_configured(event.sink) or has_way_back):
            progress = self._progress.get(event.shipment, _Progress())
            holds = events.Holds(
                event.shipment,
                event.sink,
                event.serial,
                self._queues.numbers(event.shipment, event.sink),
                passed=progress.passed.get(event.sink, Ranges()).copy(),
                stuck=not self._routes.is_live(event.sink, priority_of(self._ledger, plan)),
                forks=self._routes.has_another(event.sink, progress.onward.get(event.sink, set())),
                loaded_us=progress.loaded_us.get(event.sink, 0),
                unloaded=self._ledger.unloaded(fact.topic),
            )
            self._emit(Post(fact.topic, [holds]))
        elif known and event.sink not in known.receipts and event.shipment in self._progress:
            # There is no route to the sink any more, so the origin must not count on this relay.
            self._emit(Post(fact.topic, [events.Holds(event.shipment, event.sink, event.serial)]))

    def _follow_sink_space(self, fact: Fact) -> None:
        """Hold a shipment back while its sink has no room for it.

        A sink that restarts forgets what it was waiting to have room for, so that ends all holds.
        """
        event, sink = fact.event, fact.author
        if isinstance(event, events.Waiting) and event.needs > 0 and fact.shipment:
            self._queues.hold_back(event.shipment, sink)
        elif isinstance(event, events.Fits | events.Holds):
            self._queues.end_hold(sink, event.shipment)
        elif isinstance(event, events.Started):
            self._queues.end_hold(sink)

    def _opened(self, arrived: Arrived) -> Packet:
        """Raise unless the packet is signed by its origin, and may come from that neighbour."""
        packet = Packet(arrived.data)
        header, topic = packet.header, packet.header.bus_topic()
        if not self._topic_access.is_signed_by_origin(header):
            raise DamagedPacket(f"it is not signed by the key of {header.origin}")
        shipment = self._ledger.shipments.get(header.shipment)
        is_addressed = arrived.sinks and set(arrived.sinks) <= set(header.sinks) <= set(topic.sinks)
        if not is_addressed or (shipment and shipment.topic != topic):
            raise DamagedPacket("it is not meant for where it was sent")
        if max(len(header.names) - 1, arrived.nesting) > NESTING_LIMIT:
            raise DamagedPacket(f"it is past the limit of packets nested {NESTING_LIMIT} deep")
        is_direct = arrived.sinks == (self._name,) and header.origin == arrived.via
        # A rebuilt packet came in pieces, and each of those has passed this check.
        is_trusted = arrived.nesting or self._routes.is_configured(arrived.via)
        if not (is_trusted or (is_direct and not header.parent)):
            raise DamagedPacket(f"{arrived.via} was only invited, and may only deliver here")
        return packet

    def _forward(self, packet: Packet, arrived: Arrived, onward: list[str]) -> None:
        header, topic, sinks = packet.header, packet.header.bus_topic(), []
        asked_on = self._ledger.asked_on(header.shipment)
        for sink in onward:
            if header.purpose != "survey" and not self._plan_for(header.shipment, sink):
                if self._ledger.has_no_room_for(header.shipment):
                    why = open_shipment_limits.REASON.format(header.origin, self._name)
                    self.on_lost(Lost(header.shipment, sink, why), topic)
                continue
            if sink in self._ledger.decisions.retired:
                self.on_lost(Lost(header.shipment, sink, _RETIRED.format(sink)), topic)
            elif reason := self._routes.refusal(sink, arrived.came_by, asked_on):
                self.on_lost(Lost(header.shipment, sink, reason), topic)
            else:
                sinks.append(sink)
        if not sinks:
            arrived.done(False)
            return

        def queue() -> None:
            progress.is_logged = True
            is_survey = header.purpose == "survey"
            wanted = [s for s in sinks if is_survey or self._plan_for(header.shipment, s)]
            data, is_hollow = arrived.data, packet.is_hollow
            self._queues.add(header, wanted, data, is_hollow, arrived.came_by, arrived.done)

        def verified(_: object) -> None:
            said = events.Relayed(header.shipment, arrived.via, len(arrived.came_by), tuple(sinks))
            is_news = header.purpose != "survey" and arrived.via not in progress.vias
            progress.vias.add(arrived.via)
            # The first packet waits until its plan is on our disk, so it cannot overtake the plan.
            then = None if progress.is_logged else queue
            self._emit(Post(topic, [said] if is_news else [], then=then))
            if progress.is_logged:
                queue()

        def damaged(error: Exception) -> None:
            reason = f"a packet from {arrived.via} is damaged: {cause(error)}"
            for sink in sinks:
                self.on_lost(Lost(header.shipment, sink, reason), topic)
            arrived.done(False)

        progress = _Progress()
        if header.shipment in self._ledger.shipments:
            progress = self._progress.setdefault(header.shipment, progress)
        self._emit(Work("write", packet.verify, verified, damaged))

    def _plan_for(self, name: str, sink: str) -> Planned | None:
        """The plan, if the sink still needs that shipment."""
        shipment = self._ledger.shipments.get(name)
        if shipment and sink in shipment.plan.to and sink not in shipment.receipts:
            return shipment.plan
        return None

    def _note(self, text: str) -> None:
        if text != self._last_note:
            self._last_note = text
            self._emit(Report("note", text))


def priority_of(ledger: Ledger, planned: Planned | Header) -> int:
    """The shipment's priority now. A packet's header gives the one that it was planned with."""
    shipment = ledger.shipments.get(planned.shipment)
    return planned.priority if shipment is None else shipment.priority()


def _after_both(done: Callable[[bool], None]) -> Callable[[bool], None]:
    """For a packet that is both delivered and relayed. It counts as kept if either kept it."""
    results: list[bool] = []

    def collect(kept: bool) -> None:
        results.append(kept)
        if len(results) == 2:
            done(any(results))

    return collect
