"""The core of one inbox: takes packets, has them staged and committed, and gives receipts.

A packet counts only while the ledger has its shipment open and without our receipt. So a
shipment is delivered once, however late or often its packets come.
"""

from collections.abc import Callable
from functools import partial

from bus.clock import Clock
from bus.names import is_shipment, owner
from bus.streams import Topic
from xfer.base.actions import Arrived, Emit, Post, Report, Work, ignore
from xfer.base.errors import DamagedPacket, Unexpected, XferError, cause, show
from xfer.base.lanes import Lane
from xfer.base.ranges import Ranges
from xfer.formats.events import (
    Asked,
    Lacks,
    OfSink,
    Planned,
    Received,
    Refused,
    Released,
    Waiting,
)
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Header
from xfer.formats.shipment_kinds import AtomicSet, Delivery
from xfer.ledger.flow_stats import MOST
from xfer.ledger.fold import Fact, OpenShipment
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log.gaps import AwaitsMending, LogDamaged
from xfer.sink import receipts, space_waiters
from xfer.sink.committer import Committer
from xfer.sink.packet_collector import PacketCollector
from xfer.sink.postponed_topics import PostponedTopics
from xfer.sink.stores.directory import commit, compare, file_writer, staging
from xfer.sink.stores.directory.commit import Committed
from xfer.sink.stores.directory.inbox import Inbox, NoRoom
from xfer.sink.stores.directory.staging import MISPLACED, Staged, StagingSpoilt

_SMALL_MANIFEST_BYTES = 3000  # About sixteen files.
_IDLE_S = 600.0
_COLLECTORS_AN_ORIGIN = 32  # Each holds three descriptors.


class Sink:
    def __init__(
        self,
        inbox: Inbox,
        ledger_store: LedgerStore,
        owners: PathOwnersIndex,
        clock: Clock,
        emit: Emit,
    ) -> None:
        ledger, self._postponed = ledger_store.ledger, PostponedTopics(ledger_store)
        self.inbox, self._ledger, self._owners, self._emit = inbox, ledger, owners, emit
        self._name, self._clock = ledger.node, clock
        self._ticked_at_s = clock.now_s
        self._collectors: dict[str, PacketCollector] = {}  # By stage.
        self._committer = Committer(
            ledger.node, inbox, owners, self._awaited, self._wait, clock, emit
        )
        self._busy = self._committer.busy
        self._space = space_waiters.SpaceWaiters(inbox, self._awaited, clock, emit)
        self._deferred: list[Callable[[], None]] | None = []  # Until recovery is over.
        self._is_recovering = False
        self._owes_sweep = False  # Damage in the log kept it from removing leftover stages.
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
                self._committer.conclude(committed)
            self._emit(Post(Topic(self._name), then=sweep))

        def sweep() -> None:
            self._owes_sweep = not self._postponed.may_sweep()
            if self._owes_sweep:
                swept(None)
                return
            wanted = {self._dir_name_of(s) for s in self._open_here() if s.plan.packets > 1}
            self._emit(
                Work(
                    "commit",
                    partial(commit.sweep, self.inbox, wanted | set(self._busy)),
                    swept,
                    failed,
                )
            )

        def swept(_: None) -> None:
            self._is_recovering = False
            deferred, self._deferred = self._deferred or [], None
            for call in deferred:
                call()

        def failed(error: Exception) -> None:
            self._is_recovering, self._unavailable = False, error
            deferred, self._deferred = self._deferred or [], []
            for call in deferred:
                call()
            self._unavailable = None

        is_due = self._postponed.sorter()
        work = partial(commit.recover, self.inbox, self._owners, awaited.__contains__, is_due)
        self._emit(Work("commit", work, recovered, failed))

    def _catch_up_after_mending(self) -> None:
        if due := self._postponed.due():
            self._recover_postponed(due)
        elif self._owes_sweep and self._postponed.may_sweep() and self.is_idle() and not self._busy:
            self._deferred = []  # New packets wait, as at a start.
            self.recover()

    def _recover_postponed(self, intents: set[str]) -> None:
        """Other commits are under way by now, so no other intent may be touched."""
        self._is_recovering = True
        awaited = {shipment.plan.shipment for shipment in self._open_here()}

        def recovered(done: list[Committed] | Exception) -> None:
            self._is_recovering = False
            if not isinstance(done, Exception):  # After a failure, the next tick tries again.
                self._postponed.forget(intents)
                for committed in done:
                    self._committer.conclude(committed)

        def work() -> list[Committed]:
            return commit.recover(
                self.inbox, self._owners, awaited.__contains__, lambda name, _: name in intents
            )

        self._emit(Work("commit", work, recovered, recovered))

    def pump(self, is_busy: bool) -> None:
        self._committer.pump(is_busy)

    def tick(self) -> None:
        self._committer.tick()
        self._space.tick()
        if self._deferred is None and not self._is_recovering:
            self._catch_up_after_mending()
        elapsed_s, self._ticked_at_s = self._clock.now_s - self._ticked_at_s, self._clock.now_s
        for dir_name, collector in list(self._collectors.items()):
            collector.idle_s += elapsed_s
            if collector.idle_s > _IDLE_S:  # Its pieces stay on disk.
                self._collectors.pop(dir_name).is_cancelled = True

    def is_idle(self) -> bool:
        is_collecting = any(collector.is_at_work() for collector in self._collectors.values())
        return self._committer.is_idle() and not (is_collecting or self._deferred)

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        header = packet.header
        arrived.done = self._space.watching(header.shipment, arrived.done)
        if self._unavailable:
            self._wait(header.bus_topic(), header.shipment, self._unavailable)
            arrived.done(False)
        elif self._deferred is not None:
            self._deferred.append(partial(self.on_packet, packet, arrived))
            self.recover()
        elif self._postponed.holds(header.bus_topic()):
            self._wait(header.bus_topic(), header.shipment, AwaitsMending())
            arrived.done(False)
        elif header.purpose == "survey":
            self._survey(packet, arrived)
        elif (shipment := self._awaited(header.shipment)) is None:
            arrived.done(header.shipment in self._ledger.shipments)
        elif _shape(header) != _shape(shipment.plan):
            self.on_failure(shipment, arrived.via, DamagedPacket("it does not match its plan"))
            arrived.done(False)
        elif self._is_straggler(packet, shipment):
            self._on_straggler(shipment, packet, arrived)
        elif self._dir_name_of(shipment) in self._busy:
            arrived.done(self._busy[self._dir_name_of(shipment)] == header.shipment)
        elif header.packets == 1:
            self._write_small_files(shipment, packet, arrived)
        elif collector := self._collector(shipment):
            collector.on_packet(packet, arrived)
        else:
            arrived.done(False)

    def on_fact(self, fact: Fact, shipment: OpenShipment) -> None:
        event = fact.event
        if event is shipment.plan and self._deferred is None:
            self._on_planned(shipment)
        if not (
            isinstance(event, Released) or (isinstance(event, Asked) and event.sink == self._name)
        ):
            return
        if self._unavailable:
            self._wait(shipment.topic, shipment.plan.shipment, self._unavailable)
        elif self._deferred is not None:
            self._deferred.append(partial(self.on_fact, fact, shipment))
            self.recover()
        elif self._postponed.holds(shipment.topic):
            if isinstance(event, Asked):
                self._wait(shipment.topic, event.shipment, AwaitsMending())
        elif isinstance(event, Asked):
            self._on_asked(shipment, event)
        elif shipment.plan.packets > 1 and self._name not in shipment.receipts:
            self._on_cancelled(shipment)

    def is_own(self, shipment: OpenShipment) -> bool:
        return shipment.topic.origin == self._name

    def on_collected(self, collector: PacketCollector, staged: Staged, last: Arrived) -> None:
        if not collector.is_cancelled:
            del self._collectors[collector.dir_name]
            staged.dir_name = (
                collector.dir_name
            )  # A comparison too must clear the one that it took over.
            self._on_staged(collector.shipment, staged, last)

    def on_failure(self, shipment: OpenShipment, via: str, error: Exception) -> None:
        plan, dir_name = shipment.plan, self._dir_name_of(shipment)
        if isinstance(error, compare.Differs):
            self._collectors.pop(dir_name).is_cancelled = True
            self._say_and_rest(shipment, [Lacks(plan.shipment)])
        elif plan.packets > 1 and file_writer.is_refusal(error):
            self._discard(dir_name)
            files = max(shipment.kind.files, 1) if isinstance(shipment.kind, AtomicSet) else 1
            receipt = receipts.for_refusal(
                plan.shipment, Ranges.below(files), bytes(self.inbox.path)
            )
            self._say_and_rest(
                shipment, [Refused(plan.shipment, 0, plan.path, cause(error)), receipt]
            )
        else:
            if isinstance(error, (StagingSpoilt, Unexpected, *MISPLACED)):
                self._discard(dir_name)
            if isinstance(error, NoRoom):
                self._wait_for_room(shipment, error)
            else:
                self._wait(shipment.topic, plan.shipment, error, via)

    def _say_and_rest(self, shipment: OpenShipment, events: list[OfSink]) -> None:
        """Take none of its packets until the ledger knows."""
        dir_name = self._dir_name_of(shipment)
        self._busy[dir_name] = shipment.plan.shipment
        self._emit(Post(shipment.topic, events, then=partial(self._idle, dir_name)))

    def _is_straggler(self, packet: Packet, shipment: OpenShipment) -> bool:
        """Whether it has a payload where we compare, or none where we do not.

        A set may be compared in part.
        """
        if packet.may_be_hole() or (packet.header.set_files and not packet.is_hollow):
            return False
        return packet.is_hollow != self._compares(shipment)

    def _on_straggler(self, shipment: OpenShipment, packet: Packet, arrived: Arrived) -> None:
        """A payload comes only once we have said that we lack it. A restore has undone that."""
        dir_name = self._dir_name_of(shipment)
        if not (packet.is_hollow or dir_name in self._busy):
            if collector := self._collectors.pop(dir_name, None):
                collector.is_cancelled = True
            self._say_and_rest(shipment, [Lacks(shipment.plan.shipment)])
        arrived.done(packet.is_hollow)

    def _compares(self, shipment: OpenShipment) -> bool:
        return self._name in shipment.plan.compare and self._name not in shipment.lacking

    def _awaited(self, name: str) -> OpenShipment | None:
        shipment = self._ledger.shipments.get(name)
        if shipment is None or self._name not in shipment.plan.to:
            return None
        is_sound = shipment.plan.algorithm in ALGORITHMS and shipment.plan.packets >= 1
        is_sound &= isinstance(shipment.kind, (Delivery, AtomicSet))
        return shipment if is_sound and self._name not in shipment.receipts else None

    def _open_here(self) -> list[OpenShipment]:
        return list(filter(None, map(self._awaited, self._ledger.shipments)))

    def _dir_name_of(self, shipment: OpenShipment) -> str:
        """A shipment that resumes another takes over its stage."""
        plan = shipment.plan
        resumes = is_shipment(plan.resumes) and owner(plan.resumes) == owner(plan.shipment)
        takes_over = resumes and plan.packets > 1
        return staging.directory_name(plan.resumes if takes_over else plan.shipment)

    def _collector(self, shipment: OpenShipment) -> PacketCollector | None:
        dir_name = self._dir_name_of(shipment)
        collector = self._collectors.get(dir_name)
        if collector is None and not self._has_room_for(shipment.topic.origin):
            return None
        if collector is None or collector.shipment.plan.shipment < shipment.plan.shipment:
            if collector:
                collector.is_cancelled = True
            compares = self._owners if self._compares(shipment) else None
            collector = PacketCollector(self, self.inbox, shipment, dir_name, compares, self._emit)
            self._collectors[dir_name] = collector
        return collector if collector.shipment is shipment else None

    def _has_room_for(self, origin: str) -> bool:
        """Closes the origin's idlest collector if need be. Its pieces stay on disk."""
        own = [c for c in self._collectors.values() if c.shipment.topic.origin == origin]
        if len(own) < _COLLECTORS_AN_ORIGIN:
            return True
        idlest = max(
            (c for c in own if not c.is_at_work()), key=PacketCollector.idleness, default=None
        )
        if idlest:
            self._collectors.pop(idlest.dir_name).is_cancelled = True
        return idlest is not None

    def _survey(self, packet: Packet, arrived: Arrived) -> None:
        topic = packet.header.bus_topic()

        def surveyed(result: OfSink | Exception) -> None:
            arrived.done(not isinstance(result, Exception))
            if isinstance(result, Exception):
                self._wait(topic, packet.header.shipment, result, arrived.via)
            else:
                self._emit(Post(topic, [result]))

        work = partial(compare.survey, self.inbox, self._owners, packet)
        self._emit(Work("staging", work, surveyed, surveyed))

    def _write_small_files(self, shipment: OpenShipment, packet: Packet, arrived: Arrived) -> None:
        dir_name = self._dir_name_of(shipment)
        self._busy[dir_name] = shipment.plan.shipment

        def staged(result: Staged | Exception) -> None:
            if isinstance(result, Exception):
                arrived.done(False)
                self._idle(dir_name)
                self.on_failure(shipment, arrived.via, result)
            else:
                self._committer.when_there_is_room(partial(arrived.done, True))
                self._on_staged(shipment, result, arrived)

        # Threads that each make many small calls only fight over the interpreter lock.
        lane: Lane = "write" if len(packet.manifest.text) < _SMALL_MANIFEST_BYTES else "staging"
        if packet.is_hollow:
            work = partial(compare.compare_small_files, self.inbox, self._owners, packet)
        else:
            work = partial(staging.write_small_files, self.inbox, packet)
        self._emit(Work(lane, work, staged, staged))

    def _on_staged(self, shipment: OpenShipment, staged: Staged, last: Arrived) -> None:
        name = shipment.plan.shipment
        if staged.matches is not None and len(staged.matches) < len(staged.entries):
            self._say_and_rest(shipment, [Lacks(name)])
            return
        self._busy[staged.dir_name], self._last_trouble = name, ""
        # This also makes sure that its plan is on our disk before anything of it shows.
        received = Received(name, last.via, len(last.came_by))
        self._emit(Post(shipment.topic, [received], then=partial(self._committer.add, staged)))

    def _idle(self, dir_name: str) -> None:
        self._busy.pop(dir_name, None)

    def _on_planned(self, shipment: OpenShipment) -> None:
        """Say at once if it cannot fit, so that as little as possible of it sets out."""
        plan = shipment.plan

        def checked(error: Exception | None) -> None:
            if isinstance(error, NoRoom) and self._awaited(plan.shipment):
                self._wait_for_room(shipment, error)

        if not self._compares(shipment) and (size := space_waiters.stated_in(shipment)):
            self._space.check(plan.shipment, self._dir_name_of(shipment), size, checked)

    def _on_asked(self, shipment: OpenShipment, asked: Asked) -> None:
        name, dir_name = shipment.plan.shipment, self._dir_name_of(shipment)

        def checked(error: Exception | None) -> None:
            if isinstance(error, NoRoom) and self._awaited(name) and dir_name not in self._busy:
                self._wait_for_room(shipment, error)
            else:
                self._answer(shipment, asked)

        if asked.needs > 0 and not asked.withdrawn:
            self._space.check(name, dir_name, asked.needs, checked)
        else:
            self._answer(shipment, asked)

    def _answer(self, shipment: OpenShipment, asked: Asked) -> None:
        name, dir_name = shipment.plan.shipment, self._dir_name_of(shipment)
        self._space.discard(name)
        say_held = partial(receipts.answer, self._ledger, shipment, asked)
        if self._name in shipment.receipts or self._busy.get(dir_name) == name:
            self._emit(say_held(asked.packets))
        elif self._awaited(name) is None:
            return
        elif dir_name in self._busy:
            self._wait(shipment.topic, name, XferError("an earlier attempt is being cleared up"))
        elif asked.withdrawn:
            self._discard(dir_name)
            self._say_and_rest(shipment, [receipts.for_refusal(name, asked.withdrawn)])
        elif shipment.plan.packets > 1 and (collector := self._collector(shipment)):
            collector.tell_held(lambda held: self._emit(say_held(held)))
        else:
            self._emit(say_held(Ranges()))

    def _on_cancelled(self, shipment: OpenShipment) -> None:
        dir_name = self._dir_name_of(shipment)
        if dir_name not in self._busy and dir_name not in map(self._dir_name_of, self._open_here()):
            self._discard(dir_name)

    def _discard(self, dir_name: str) -> None:
        if collector := self._collectors.pop(dir_name, None):
            collector.is_cancelled = True
        self._emit(Work("staging", partial(self.inbox.discard, dir_name), failed=ignore))

    def _wait_for_room(self, shipment: OpenShipment, error: NoRoom) -> None:
        self._space.add(shipment, error)
        needs = min(max(error.size, 1), MOST)
        self._wait(shipment.topic, shipment.plan.shipment, error, needs=needs)

    def _wait(
        self, topic: Topic, shipment: str, error: Exception, via: str = "", needs: int = 0
    ) -> None:
        if isinstance(error, DamagedPacket):
            reason = f"a packet from {via} is damaged: {error}"
        elif isinstance(error, LogDamaged):
            reason = str(AwaitsMending())
        elif isinstance(error, XferError):
            reason = str(error)
        else:
            reason = f"cannot write to {show(self.inbox.path)}: {cause(error)}"
        self._emit(Post(topic, [Waiting(shipment, reason, needs)]))
        if reason != self._last_trouble:
            self._last_trouble = reason
            self._emit(Report("note", reason))


def _shape(of: Header | Planned) -> tuple[object, ...]:
    return of.packets, of.algorithm, of.set_files, of.notice
