"""Receive the deliveries and sets of one inbox: have their packets staged, and then committed.

A packet counts only while the ledger has its shipment open and without our receipt. So a shipment
is delivered once, however late or often its packets come. `receipts.py` makes the receipts.
"""

from functools import partial

from bus.signed_streams import Topic
from xfer.base.actions import Arrived, Post, Report, Work, ignore
from xfer.base.errors import DamagedPacket, Unexpected, XferError, cause, show
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Lacks, OfSink, Planned, Received, Refused, Released, Waiting
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Header
from xfer.formats.shipment_kinds import AtomicSet
from xfer.ledger.flow_stats import MAX_COUNT
from xfer.ledger.fold import Fact, OpenShipment
from xfer.ledger.log.damaged_ranges import AwaitsMending, LogDamaged
from xfer.sink import receipts
from xfer.sink.committer import Committer
from xfer.sink.context import SinkContext
from xfer.sink.mount_watchdog import MountWatchdog
from xfer.sink.packet_collector import PacketCollector
from xfer.sink.recovery import InboxRecovery
from xfer.sink.space_waiters import SpaceWaiters, stated_size
from xfer.sink.stores.directory import compare, file_writer, staging
from xfer.sink.stores.directory.inbox import NoRoom
from xfer.sink.stores.directory.staging import MISPLACED, Staged, StagingSpoilt, directory_for

_SMALL_MANIFEST_BYTES = 3000  # About sixteen files.
_COLLECTOR_IDLE_S = 600.0
# How many large files and sets one origin may have open at once. Each holds three descriptors.
_MOST_COLLECTORS_PER_ORIGIN = 32


class Sink:
    """The `Receiver` for one inbox. It decides what becomes of each packet, and answers origins."""

    def __init__(self, context: SinkContext) -> None:
        self._context, self._ledger = context, context.ledger_store.ledger
        self.inbox, self._owners, self._awaited = context.inbox, context.owners, context.awaited
        self._name, self._clock, self._emit = context.name, context.clock, context.emit
        self._collectors: dict[str, PacketCollector] = {}  # By staging directory.
        self._committer = Committer(context, self._say_waiting)
        self._busy = self._committer.busy
        self._recovery = InboxRecovery(context, self._committer)
        self._space, self._watchdog = SpaceWaiters(context), MountWatchdog(context)
        self._last_trouble = ""
        self._recovery.start()

    def pump(self, is_busy: bool) -> None:
        self._committer.pump(is_busy)

    def tick(self) -> None:
        self._committer.tick()
        self._space.tick()
        self._watchdog.tick()
        self._recovery.tick(self.is_idle)
        for dir_name, collector in list(self._collectors.items()):
            if self._clock.now_s > collector.used_at_s + _COLLECTOR_IDLE_S:
                self._close_collector(dir_name)

    def is_idle(self) -> bool:
        is_collecting = any(collector.is_at_work() for collector in self._collectors.values())
        return self._committer.is_idle() and not (is_collecting or self._recovery.waiting)

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        topic = packet.header.bus_topic()

        def turn_away(error: Exception) -> None:
            self._say_waiting(topic, packet.header.shipment, error)
            arrived.done(False)

        if self._watchdog.trouble:
            turn_away(self._watchdog.trouble)
        else:
            arrived = self._watchdog.track(arrived)
            self._recovery.admit(topic, partial(self._take, packet, arrived), turn_away)

    def on_fact(self, fact: Fact, shipment: OpenShipment) -> None:
        event, topic = fact.event, shipment.topic
        if event is shipment.plan and self._recovery.is_finished:
            self._on_planned(shipment)
        elif isinstance(event, Released):
            self._recovery.admit(topic, partial(self._on_released, shipment), ignore)
        elif isinstance(event, Asked) and event.sink == self._name:
            turn_away = partial(self._say_waiting, topic, event.shipment)
            if self._watchdog.trouble and self._name not in shipment.receipts:
                turn_away(self._watchdog.trouble)
            else:
                self._recovery.admit(topic, partial(self._on_asked, shipment, event), turn_away)

    # What a `PacketCollector` calls.

    def on_collected(self, collector: PacketCollector, staged: Staged, last: Arrived) -> None:
        if not collector.is_closed:
            self._close_collector(collector.dir_name)
            # A shipment that was only compared must still clear the directory that it took over.
            staged.dir_name = collector.dir_name
            self._on_staged(collector.shipment, staged, last)

    def on_failure(self, shipment: OpenShipment, via: str, error: Exception) -> None:
        plan, kind, dir_name = shipment.plan, shipment.kind, directory_for(shipment.plan)
        if isinstance(error, compare.Differs):
            self._ask_for_payload(shipment)
        elif plan.packets > 1 and file_writer.is_refusal(error):
            self._discard(dir_name)
            files = Ranges.below(max(kind.files, 1) if isinstance(kind, AtomicSet) else 1)
            refused = Refused(plan.shipment, 0, plan.path, cause(error))
            receipt = receipts.for_refusal(plan.shipment, files, bytes(self.inbox.path))
            self._say_and_block(shipment, [refused, receipt])
        elif isinstance(error, NoRoom):
            self._wait_for_room(shipment, error)
        else:
            if isinstance(error, (StagingSpoilt, Unexpected, *MISPLACED)):
                self._discard(dir_name)
            self._say_waiting(shipment.topic, plan.shipment, error, via=via)

    # Packets.

    def _take(self, packet: Packet, arrived: Arrived) -> None:
        header = packet.header
        arrived.done = self._space.watching(header.shipment, arrived.done)
        if header.purpose == "survey":
            self._survey(packet, arrived)
        elif (shipment := self._awaited(header.shipment)) is None:
            arrived.done(header.shipment in self._ledger.shipments)
        elif _shape(header) != _shape(shipment.plan):
            self.on_failure(shipment, arrived.via, DamagedPacket("it does not match its plan"))
            arrived.done(False)
        elif self._is_in_wrong_form(packet, shipment):
            # An origin sends a payload only after our `lacks`, so a restore must have lost that.
            if not (packet.is_hollow or directory_for(shipment.plan) in self._busy):
                self._ask_for_payload(shipment)
            arrived.done(packet.is_hollow)
        elif (dir_name := directory_for(shipment.plan)) in self._busy:
            arrived.done(self._busy[dir_name] == header.shipment)
        elif header.packets == 1:
            self._write_small_files(shipment, packet, arrived)
        elif collector := self._collector(shipment):
            collector.on_packet(packet, arrived)
        else:
            arrived.done(False)

    def _is_in_wrong_form(self, packet: Packet, shipment: OpenShipment) -> bool:
        """Whether the packet is hollow when we need its payload, or the other way round.

        A hollow packet has only a manifest. We expect those while we compare a shipment with the
        files that the inbox has already, and payloads otherwise. A set may be compared in part, so
        its payloads are always taken.
        """
        if packet.may_be_hole() or (packet.header.set_files and not packet.is_hollow):
            return False
        return packet.is_hollow != self._compares(shipment)

    def _survey(self, packet: Packet, arrived: Arrived) -> None:
        topic = packet.header.bus_topic()

        def surveyed(result: OfSink | Exception) -> None:
            arrived.done(not isinstance(result, Exception))
            if isinstance(result, Exception):
                self._say_waiting(topic, packet.header.shipment, result, via=arrived.via)
            else:
                self._emit(Post(topic, [result]))

        work = partial(compare.survey, self.inbox, self._owners, packet)
        self._emit(Work(self.inbox.lane("staging"), work, surveyed, surveyed))

    def _write_small_files(self, shipment: OpenShipment, packet: Packet, arrived: Arrived) -> None:
        dir_name = directory_for(shipment.plan)
        self._busy[dir_name] = shipment.plan.shipment

        def staged(result: Staged | Exception) -> None:
            if isinstance(result, Exception):
                arrived.done(False)
                self._unblock(dir_name)
                self.on_failure(shipment, arrived.via, result)
            else:
                self._committer.when_there_is_room(partial(arrived.done, True))
                self._on_staged(shipment, result, arrived)

        if packet.is_hollow:
            work = partial(compare.compare_small_files, self.inbox, self._owners, packet)
        else:
            work = partial(staging.write_small_files, self.inbox, packet)
        # Packets of many files share one thread. Several would only contend for the GIL.
        has_few_files = len(packet.manifest.text) < _SMALL_MANIFEST_BYTES
        lane = self.inbox.lane("write" if has_few_files else "staging")
        self._emit(Work(lane, work, staged, staged))

    def _on_staged(self, shipment: OpenShipment, staged: Staged, last: Arrived) -> None:
        name = shipment.plan.shipment
        if staged.matches is not None and len(staged.matches) < len(staged.entries):
            self._ask_for_payload(shipment)
            return
        self._busy[staged.dir_name], self._last_trouble = name, ""
        # Waiting for this sync also puts the plan on our disk before any of its files appears.
        received = Received(name, last.via, len(last.came_by))
        self._emit(Post(shipment.topic, [received], then=partial(self._committer.add, staged)))

    # Collectors, for the shipments that come in several packets.

    def _collector(self, shipment: OpenShipment) -> PacketCollector | None:
        """None if the origin has too many at work, or a later shipment has taken the directory."""
        dir_name = directory_for(shipment.plan)
        collector = self._collectors.get(dir_name)
        if collector is None and not self._make_room_for_collector(shipment.topic.origin):
            return None
        if collector is None or collector.shipment.plan.shipment < shipment.plan.shipment:
            self._close_collector(dir_name)
            collector = PacketCollector(self, self._context, shipment, self._compares(shipment))
            self._collectors[dir_name] = collector
        return collector if collector.shipment is shipment else None

    def _make_room_for_collector(self, origin: str) -> bool:
        own = [c for c in self._collectors.values() if c.shipment.topic.origin == origin]
        if len(own) < _MOST_COLLECTORS_PER_ORIGIN:
            return True
        if idle := [collector for collector in own if not collector.is_at_work()]:
            self._close_collector(min(idle, key=PacketCollector.worth_keeping).dir_name)
        return bool(idle)

    def _close_collector(self, dir_name: str) -> None:
        """Its pieces stay on disk, where a later collector finds them."""
        if collector := self._collectors.pop(dir_name, None):
            collector.close()

    def _discard(self, dir_name: str) -> None:
        self._close_collector(dir_name)
        discard = partial(self.inbox.discard, dir_name)
        self._emit(Work(self.inbox.lane("staging"), discard, failed=ignore))

    # Events from the origin.

    def _on_planned(self, shipment: OpenShipment) -> None:
        """Say at once if the shipment cannot fit, so that as little as possible of it is sent."""

        def checked(error: Exception | None) -> None:
            if isinstance(error, NoRoom) and self._awaited(shipment.plan.shipment):
                self._wait_for_room(shipment, error)

        if not self._compares(shipment) and (size := stated_size(shipment)):
            self._space.check(shipment.plan, size, checked)

    def _on_asked(self, shipment: OpenShipment, asked: Asked) -> None:
        def checked(error: Exception | None) -> None:
            is_busy = directory_for(shipment.plan) in self._busy
            if isinstance(error, NoRoom) and self._awaited(asked.shipment) and not is_busy:
                self._wait_for_room(shipment, error)
            else:
                self._answer(shipment, asked)

        if asked.needs > 0 and not asked.withdrawn:
            self._space.check(shipment.plan, asked.needs, checked)
        else:
            self._answer(shipment, asked)

    def _answer(self, shipment: OpenShipment, asked: Asked) -> None:
        name, dir_name = shipment.plan.shipment, directory_for(shipment.plan)

        def answer(held: Ranges) -> None:
            self._emit(receipts.answer(self._ledger, shipment, asked, held))

        self._space.discard(name)
        has_receipt = self._name in shipment.receipts
        if not (has_receipt or self._awaited(name)):
            return
        if has_receipt or self._busy.get(dir_name) == name:
            answer(asked.packets)
        elif dir_name in self._busy:
            clearing = XferError("an earlier attempt is being cleared up")
            self._say_waiting(shipment.topic, name, clearing)
        elif asked.withdrawn:
            self._discard(dir_name)
            self._say_and_block(shipment, [receipts.for_refusal(name, asked.withdrawn)])
        elif shipment.plan.packets > 1 and (collector := self._collector(shipment)):
            collector.tell_held(answer)
        else:
            answer(Ranges())

    def _on_released(self, shipment: OpenShipment) -> None:
        """Remove the pieces of a cancelled shipment, unless another shipment resumes it."""
        if shipment.plan.packets > 1 and self._name not in shipment.receipts:
            dir_name = directory_for(shipment.plan)
            if dir_name not in (*self._busy, *map(directory_for, self._context.awaited_plans())):
                self._discard(dir_name)

    # What the ledger says.

    def _compares(self, shipment: OpenShipment) -> bool:
        return self._name in shipment.plan.compare and self._name not in shipment.lacking

    # What we tell the origin.

    def _ask_for_payload(self, shipment: OpenShipment) -> None:
        self._close_collector(directory_for(shipment.plan))
        self._say_and_block(shipment, [Lacks(shipment.plan.shipment)])

    def _say_and_block(self, shipment: OpenShipment, events: list[OfSink]) -> None:
        """Post the events, and take none of the shipment's packets until the ledger has them."""
        dir_name = directory_for(shipment.plan)
        self._busy[dir_name] = shipment.plan.shipment
        self._emit(Post(shipment.topic, events, then=partial(self._unblock, dir_name)))

    def _unblock(self, dir_name: str) -> None:
        self._busy.pop(dir_name, None)

    def _wait_for_room(self, shipment: OpenShipment, error: NoRoom) -> None:
        self._space.add(shipment, error)
        needs = min(max(error.size, 1), MAX_COUNT)
        self._say_waiting(shipment.topic, shipment.plan.shipment, error, needs=needs)

    def _say_waiting(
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
    """What a packet's header must have in common with its shipment's plan."""
    return of.packets, of.algorithm, of.set_files, of.notice
