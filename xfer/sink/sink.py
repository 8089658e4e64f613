"""The core of one inbox: takes packets, has them staged and committed, and gives receipts.

A packet counts only while the ledger has its shipment open and without our receipt. So a
shipment is delivered once, however late or often its packets come.
"""

from collections.abc import Callable
from functools import partial

from bus.clock import Clock
from bus.names import is_shipment, owner
from bus.streams import Topic
from xfer.actions import Arrived, Emit, Lane, Post, Report, Work, ignore
from xfer.config import Peers
from xfer.errors import DamagedPacket, XferError, cause, show
from xfer.events import Asked, Holds, OfSink, Receipt, Received, Refused, Released, Waiting
from xfer.ledger.fold import Fact, Ledger, OpenShipment
from xfer.ledger.owners import Owners
from xfer.packet.digests import ALGORITHMS
from xfer.packet.jar import Packet
from xfer.packet.manifest import Header
from xfer.ranges import Ranges
from xfer.sink import commit, comparing, staging, writing
from xfer.sink.collector import Collector, Spoilt
from xfer.sink.commit import Committed
from xfer.sink.inbox import Inbox
from xfer.sink.staging import Staged

_SMALL_MANIFEST_BYTES = 3000  # About sixteen files.
_GATHER_S = 0.2


class Sink:
    def __init__(
        self, inbox: Inbox, ledger: Ledger, owners: Owners, clock: Clock, emit: Emit
    ) -> None:
        self._inbox, self._ledger, self._owners, self._emit = inbox, ledger, owners, emit
        self._name, self._clock = ledger.node, clock
        self._committed_at_s = -_GATHER_S
        self._collectors: dict[str, Collector] = {}  # By stage.
        self._busy: dict[str, str] = {}  # Stages that a bundle or a commit is using, and for what.
        self._ready: list[Staged] = []
        self._is_committing = False
        self._deferred: list[Callable[[], None]] | None = []  # Until recovery is over.
        self._is_recovering = False
        self._unavailable: Exception | None = None  # While what was deferred is turned away.
        self._last_trouble = ""

    def recover(self) -> None:
        """Finish what an earlier process began. It is tried again whenever there is work."""
        if self._is_recovering:
            return
        self._is_recovering = True
        awaited = {name for name in self._ledger.shipments if self._awaited(name)}

        def recovered(done: list[Committed]) -> None:
            for committed in done:
                self._give_receipts(committed)
            self._emit(Post(Topic(self._name), then=sweep))

        def sweep() -> None:
            wanted = {self._stage_of(s) for s in self._open_here() if s.plan.packets > 1}
            self._emit(Work("commit", partial(commit.sweep, self._inbox, wanted), swept, failed))

        def swept(_: None) -> None:
            deferred, self._deferred = self._deferred or [], None
            for call in deferred:
                call()

        def failed(error: Exception) -> None:
            self._is_recovering, self._unavailable = False, error
            deferred, self._deferred = self._deferred or [], []
            for call in deferred:
                call()
            self._unavailable = None

        work = partial(commit.recover, self._inbox, self._owners, awaited.__contains__)
        self._emit(Work("commit", work, recovered, failed))

    def check_sender(self, header: Header, peers: Peers) -> None:
        """The manifest is signed by the key that it names. That must be the origin's."""
        if not peers.may_deliver(header.origin) or (
            header.origin_key != peers.known[header.origin].key
        ):
            raise DamagedPacket(f"it is not signed by a key that may deliver as {header.origin}")
        shipment = self._ledger.shipments.get(header.shipment)
        is_its_topic = shipment is None or shipment.topic == header.bus_topic()
        if self._name not in header.sinks or self._name not in header.topic or not is_its_topic:
            raise DamagedPacket("it is not meant for this node")

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        header = packet.header
        if self._unavailable:
            self._wait(header.bus_topic(), header.shipment, self._unavailable)
            arrived.done(False)
        elif self._deferred is not None:
            self._deferred.append(partial(self.on_packet, packet, arrived))
            self.recover()
        elif header.purpose == "survey":
            self._survey(packet, arrived)
        elif (shipment := self._awaited(header.shipment)) is None:
            arrived.done(header.shipment in self._ledger.shipments)
        elif (header.packets, header.algorithm) != (shipment.plan.packets, shipment.plan.algorithm):
            self.on_failure(shipment, arrived.via, DamagedPacket("it does not match its plan"))
            arrived.done(False)
        elif self._stage_of(shipment) in self._busy:
            arrived.done(self._busy[self._stage_of(shipment)] == header.shipment)
        elif header.packets == 1:
            self._stage_bundle(shipment, packet, arrived)
        elif collector := self._collector(shipment):
            collector.on_packet(packet, arrived)
        else:
            arrived.done(False)

    def on_fact(self, fact: Fact) -> None:
        shipment = fact.shipment
        if shipment is None or self._name not in shipment.plan.to:
            return
        is_asked = isinstance(fact.event, Asked) and fact.event.sink == self._name
        if not (is_asked or isinstance(fact.event, Released)):
            return
        if self._unavailable:
            self._wait(shipment.topic, shipment.plan.shipment, self._unavailable)
        elif self._deferred is not None:
            self._deferred.append(partial(self.on_fact, fact))
            self.recover()
        elif is_asked:
            self._on_asked(shipment)
        elif shipment.plan.packets > 1 and self._name not in shipment.receipts:
            self._on_cancelled(shipment)

    def on_collected(self, collector: Collector, staged: Staged, last: Arrived) -> None:
        if not collector.is_cancelled:
            del self._collectors[collector.stage]
            self._on_staged(collector.shipment, staged, last)

    def on_failure(self, shipment: OpenShipment, via: str, error: Exception) -> None:
        plan, stage = shipment.plan, self._stage_of(shipment)
        differs = isinstance(error, comparing.Differs)
        if plan.packets > 1 and (differs or writing.is_refusal(error)):
            self._discard(stage)
            self._busy[stage] = plan.shipment
            first = Ranges([0])
            receipt = Receipt(plan.shipment, "", bytes(self._inbox.path), "", lacks=first)
            events: list[OfSink] = [receipt]
            if not differs:
                receipt = Receipt(plan.shipment, "", receipt.inbox, "", refused=first)
                events = [Refused(plan.shipment, 0, plan.path, cause(error)), receipt]
            self._emit(Post(shipment.topic, events, then=partial(self._idle, [stage])))
            return
        if isinstance(error, Spoilt):
            self._discard(stage)
        self._wait(shipment.topic, plan.shipment, error, via)

    def _awaited(self, name: str) -> OpenShipment | None:
        shipment = self._ledger.shipments.get(name)
        if shipment is None or self._name not in shipment.plan.to:
            return None
        is_sound = shipment.plan.algorithm in ALGORITHMS and shipment.plan.packets >= 1
        return shipment if is_sound and self._name not in shipment.receipts else None

    def _open_here(self) -> list[OpenShipment]:
        return list(filter(None, map(self._awaited, self._ledger.shipments)))

    def _stage_of(self, shipment: OpenShipment) -> str:
        """A shipment that resumes another takes over its stage."""
        plan = shipment.plan
        resumes = is_shipment(plan.resumes) and owner(plan.resumes) == owner(plan.shipment)
        takes_over = resumes and plan.packets > 1 and self._name not in plan.compare
        return staging.stage_name(plan.resumes if takes_over else plan.shipment)

    def _collector(self, shipment: OpenShipment) -> Collector | None:
        stage = self._stage_of(shipment)
        collector = self._collectors.get(stage)
        if collector is None or collector.shipment.plan.shipment < shipment.plan.shipment:
            if collector:
                collector.is_cancelled = True
            compares = self._name in shipment.plan.compare
            collector = Collector(self, self._inbox, shipment, stage, compares, self._emit)
            self._collectors[stage] = collector
        return collector if collector.shipment is shipment else None

    def _survey(self, packet: Packet, arrived: Arrived) -> None:
        topic = packet.header.bus_topic()

        def surveyed(result: OfSink | Exception) -> None:
            arrived.done(not isinstance(result, Exception))
            if isinstance(result, Exception):
                self._wait(topic, packet.header.shipment, result, arrived.via)
            else:
                self._emit(Post(topic, [result]))

        work = partial(comparing.survey, self._inbox, self._owners, packet)
        self._emit(Work("stage", work, surveyed, surveyed))

    def _stage_bundle(self, shipment: OpenShipment, packet: Packet, arrived: Arrived) -> None:
        stage = self._stage_of(shipment)
        self._busy[stage] = shipment.plan.shipment

        def staged(result: Staged | Exception) -> None:
            arrived.done(not isinstance(result, Exception))
            if isinstance(result, Exception):
                self._idle([stage])
                self.on_failure(shipment, arrived.via, result)
            else:
                self._on_staged(shipment, result, arrived)

        # Threads that each make many small calls only fight over the interpreter lock.
        lane: Lane = "write" if len(packet.manifest.text) < _SMALL_MANIFEST_BYTES else "stage"
        work = comparing.compare_bundle if packet.is_hollow else staging.stage_bundle
        self._emit(Work(lane, partial(work, self._inbox, packet), staged, staged))

    def _on_staged(self, shipment: OpenShipment, staged: Staged, last: Arrived) -> None:
        def logged() -> None:
            self._ready.append(staged)

        self._busy[staged.stage] = name = shipment.plan.shipment
        # This also makes sure that its plan is on our disk before anything of it shows.
        self._emit(Post(shipment.topic, [Received(name, last.via, last.hops)], then=logged))

    def pump(self, is_busy: bool) -> None:
        """Start the next commit. While packets stream in, more are left to share its syncs."""
        if self._is_committing or not self._ready:
            return
        if is_busy and self._clock.now_s < self._committed_at_s + _GATHER_S:
            return
        self._committed_at_s = self._clock.now_s
        ready, self._ready = self._ready, []
        batch = [staged for staged in ready if self._awaited(staged.header.shipment)]
        if cancelled := [staged for staged in ready if staged not in batch]:
            self._tidy(partial(commit.abandon, self._inbox, cancelled), cancelled)
        if not batch:
            return

        def committed(result: Committed | Exception) -> None:
            self._is_committing = False
            if isinstance(result, Committed):
                self._last_trouble = ""
                self._give_receipts(result)
                return
            self._tidy(partial(commit.abandon, self._inbox, batch), batch)
            for staged in batch:
                self._wait(staged.header.bus_topic(), staged.header.shipment, result)

        self._is_committing = True
        work = partial(commit.commit, self._inbox, self._owners, batch)
        self._emit(Work("commit", work, committed, committed))

    def _give_receipts(self, committed: Committed) -> None:
        for staged, events in committed.shipments:
            self._emit(Post(staged.header.bus_topic(), events))
            for refused in (event for event in events if isinstance(event, Refused)):
                text = f"refused {show(refused.path)} from {staged.header.origin}: {refused.reason}"
                self._emit(Report("note", text))
        batch = [staged for staged, _ in committed.shipments]
        work = partial(commit.tidy, self._inbox, committed.intent, [s.stage for s in batch])
        self._emit(Post(Topic(self._name), then=partial(self._tidy, work, batch)))

    def _tidy(self, work: Callable[[], None], batch: list[Staged]) -> None:
        def tidied(_: object) -> None:
            self._idle([staged.stage for staged in batch])

        self._emit(Work("commit", work, tidied, tidied))

    def _idle(self, stages: list[str]) -> None:
        for stage in stages:
            self._busy.pop(stage, None)

    def _on_asked(self, shipment: OpenShipment) -> None:
        name, stage = shipment.plan.shipment, self._stage_of(shipment)
        if receipt := shipment.receipts.get(self._name):
            self._emit(Post(shipment.topic, [receipt]))
        elif self._awaited(name) is None:
            return
        elif self._busy.get(stage) == name:
            self._emit(Post(shipment.topic, [Holds(name, Ranges.below(shipment.plan.packets))]))
        elif shipment.plan.packets == 1:
            self._emit(Post(shipment.topic, [Holds(name)]))
        elif stage not in self._busy and (collector := self._collector(shipment)):
            collector.on_asked()

    def _on_cancelled(self, shipment: OpenShipment) -> None:
        stage = self._stage_of(shipment)
        if stage not in self._busy and stage not in map(self._stage_of, self._open_here()):
            self._discard(stage)

    def _discard(self, stage: str) -> None:
        if collector := self._collectors.pop(stage, None):
            collector.is_cancelled = True
        self._emit(Work("stage", partial(self._inbox.discard, stage), failed=ignore))

    def _wait(self, topic: Topic, shipment: str, error: Exception, via: str = "") -> None:
        if isinstance(error, DamagedPacket):
            reason = f"a packet from {via} is damaged: {error}"
        elif isinstance(error, XferError):
            reason = str(error)
        else:
            reason = f"cannot write to {show(self._inbox.path)}: {cause(error)}"
        self._emit(Post(topic, [Waiting(shipment, reason)]))
        if reason != self._last_trouble:
            self._last_trouble = reason
            self._emit(Report("note", reason))
