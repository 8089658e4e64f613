"""Turn orders into shipments, and make their packets a bounded way ahead of each sink's queue.

A plan is synced before its first packet is queued. A packet is read once for all the sinks that
have room for it, and again for a sink that lags. When shipments hold too many files in memory,
the oldest drop their lists, and read them back from the log when they need them.
"""

from collections.abc import Callable, Mapping
from functools import partial

from msgspec import structs

from bus.clock import Clock
from bus.keys import SecretKey
from bus.names import Ids
from xfer.base.actions import Emit, Passed, Post, Work
from xfer.base.ranges import Ranges
from xfer.formats import events
from xfer.formats.packet.manifest import header_of
from xfer.ledger.fold import Fact, OpenShipment
from xfer.ledger.ledger_store import LedgerStore
from xfer.origin.originals import advice
from xfer.origin.release.delete import Freer
from xfer.origin.ship import originals_from_log, set_packing
from xfer.origin.ship.pack_scheduler import PacketRead
from xfer.origin.ship.packing import BuiltPacket, Contents, HasChanged
from xfer.origin.ship.recovery import RecoveredShipments
from xfer.origin.ship.releaser import Releaser
from xfer.origin.ship.retransmit import Retransmitter
from xfer.origin.ship.shipment import Observer, Order, Shipment
from xfer.origin.ship.shipment_table import ShipmentTable
from xfer.origin.ship.sink_transfer import SinkTransfer
from xfer.transport.spool.queues import Queues

_PARALLEL_FILES = 16  # A packet of so few files is mostly read outside the interpreter lock.
_LOG_SENT_EVERY = 128


class Shipper:
    """Takes orders, plans their shipments, and makes and queues their packets.

    Its retransmitter follows up the packets that have left, and its releaser closes shipments.
    Calls go one way: from the shipper to the retransmitter, to the releaser, to the table.
    """

    def __init__(
        self,
        *,
        key: SecretKey,
        ledger_store: LedgerStore,
        queues: Queues,
        recovered: RecoveredShipments,
        freer: Freer,
        has_another_route: Callable[[str, set[str]], bool],
        busy_paths: Callable[[Observer], list[bytes]],
        clock: Clock,
        ids: Ids,
        emit: Emit,
    ) -> None:
        self._key, self._queues, self._recovered = key, queues, recovered
        self._ledger, self._log = ledger_store.ledger, ledger_store.log
        self._clock, self._ids, self._emit = clock, ids, emit
        self._table = table = ShipmentTable(queues, clock)
        self.scheduler = table.scheduler
        self._releaser = Releaser(
            table, recovered=recovered, freer=freer, busy_paths=busy_paths, clock=clock, emit=emit
        )
        self._retransmitter = Retransmitter(
            table, self._releaser, has_another_route=has_another_route, clock=clock, emit=emit
        )

    def ship(self, order: Order) -> None:
        shipment = self._table.add(order, order.plan.priority)
        self._table.unread.add(shipment)
        if order.plan.beside:  # Until they are in the log, its files can go to no other sink.
            self._read_through(shipment)
        self._releaser.review(shipment)

    def restore(self, order: Order, known: OpenShipment) -> None:
        """Carry on with a shipment that an earlier process left open."""
        shipment = self._table.add(order, known.priority())
        self._table.by_name[shipment.name] = shipment
        shipment.packed, shipment.has_said_satisfied = known.packed, bool(known.satisfied_us)
        if known.packed:
            shipment.readings = partial(originals_from_log.readings, self._log, known)
        for sink, transfer in list(shipment.transfers.items()):
            if sink in known.receipts:
                shipment.on_receipt(sink, known.receipts[sink])
                self._table.end_transfer(shipment, sink)
            elif sink in self._ledger.decisions.retired:
                shipment.retired += (sink,)
                self._table.end_transfer(shipment, sink)
            else:
                self._retransmitter.restore(shipment, transfer, known)
        for sink in self._ledger.restored_sinks.of(known.topic.origin):
            shipment.on_sink_restored(sink)
        self._releaser.review(shipment)

    def on_sink_restored(self, sink: str) -> None:
        """The sink was restored from a backup, so its receipts until now must free nothing."""
        for shipment in list(self._table.by_order.values()):
            shipment.on_sink_restored(sink)
            # The review lets a watch send to that sink again without waiting for the others.
            if shipment.transfers:
                self._releaser.review(shipment)

    def set_gate(self, order: Order, sink: str, is_closed: bool) -> None:
        """While its gate is closed, no packet of the order is made for that sink."""
        shipment = self._table.by_order.get(order)
        if shipment and sink in shipment.transfers:
            shipment.transfers[sink].is_gated = is_closed
            self._table.update(shipment, shipment.transfers[sink])

    def order_of(self, name: str) -> Order | None:
        return self._table.by_name[name].order if name in self._table.by_name else None

    def orders_of(self, observer: Observer) -> list[Order]:
        return [order for order in self._table.by_order if order.observer is observer]

    def withdraw(self, order: Order) -> None:
        """Stop the order for the operator. Sinks that may be delivering a watch's must agree."""
        shipment = self._table.by_order[order]
        if shipment.must_not_be_cancelled():
            transfers = [each for each in shipment.transfers.values() if not each.withdrawn]
            self._retransmitter.withdraw(shipment, transfers)
        else:
            self._releaser.close(shipment, "by the operator")

    def reorder(self, priorities: Mapping[Order, int]) -> None:
        wanted = {self._table.by_order[order]: new for order, new in priorities.items()}
        changed = {s: new for s, new in wanted.items() if s.priority != new and not s.is_closed}
        self.scheduler.reorder(changed)
        for shipment, priority in changed.items():
            order = shipment.order
            if shipment.name:
                self._emit(Post(order.topic, [events.Reordered(shipment.name, priority)]))
            else:
                order.plan = structs.replace(order.plan, priority=priority)

    def retire(self, sink: str) -> None:
        """Stop waiting for the sink. That confirms nothing: only receipts free originals."""
        for shipment, _ in self.scheduler.transfers_to(sink):
            shipment.retired += (sink,)
            self._releaser.stop_waiting_for(shipment, sink)

    def retry(self) -> None:
        """Ask every sink now about what has left for it, without waiting for the back-off."""
        for sink in self.scheduler.sinks():
            for shipment, transfer in self.scheduler.transfers_to(sink):
                transfer.retry(self._clock.now_s)
                self._table.update(shipment, transfer)

    def cancel(self, order: Order, reason: str) -> None:
        if shipment := self._table.by_order.get(order):
            self._releaser.close(shipment, reason)

    def reconsider(self, order: Order) -> None:
        """Review the order, because its client has changed its terms of release."""
        self._releaser.review(self._table.by_order[order])

    def give_up(self, sink: str, observer: Observer) -> None:
        for shipment, _ in self.scheduler.transfers_to(sink):
            if shipment.order.observer is observer and sink in shipment.transfers:
                shipment.given_up.append(sink)
                self._releaser.stop_waiting_for(shipment, sink)

    def end_grace(self, observer: Observer) -> None:
        """The disk runs short, so the grace of this observer's shipments ends now."""
        self._releaser.end_grace(observer)

    def is_idle(self) -> bool:
        return not self._table.by_order

    def disturbed(self, sink: str, by_relay: bool = False) -> None:
        """Something on the way to the sink has restarted or been cut off."""
        for shipment, transfer in self.scheduler.transfers_to(sink):
            transfer.disturbed(self._clock.now_s, by_relay)
            self._table.update(shipment, transfer)

    def log_progress(self) -> None:
        """Log which packets have left, so that the next process does not send them again."""
        for shipment in self._table.by_name.values():
            for transfer in shipment.transfers.values():
                self._log_sent(shipment, transfer)

    def tick(self) -> None:
        self.scheduler.tick()
        self._retransmitter.tick()
        self._releaser.tick()

    def pump(self) -> None:
        """Start making every packet for which there is room."""
        table, sinks = self._table, self.scheduler.sinks()
        for shipment in table.to_read:
            if not shipment.is_closed:
                self._read_through(shipment)
        table.to_read.clear()
        for sink in sinks:
            for shipment, transfer in self.scheduler.in_turn(sink):
                self._make_next(shipment, transfer)
        # These wait for a sink that lags. Once read, their files are in the log and can be dropped.
        if len(sinks) > 1 and (oldest := table.unread.excess()):
            self._read_through(oldest)

    def on_passed(self, passed: Passed) -> None:
        shipment = self._table.by_name.get(passed.shipment)
        transfer = shipment.transfers.get(passed.sink) if shipment else None
        if not (shipment and transfer and passed.number in transfer.out):
            return
        order = shipment.order
        self.scheduler.give_back(shipment, transfer.sink, transfer.out[passed.number])
        transfer.loaded_us = max(transfer.loaded_us, passed.loaded_us)
        if transfer.passed(passed.number, passed.via, self._clock.now_s):
            order.observer.progressed(transfer.sink, order.packer.payload_bytes(passed.number))
        if transfer.unlogged >= _LOG_SENT_EVERY or not (transfer.todo or transfer.out):
            self._log_sent(shipment, transfer)
        self._table.update(shipment, transfer)

    def on_fact(self, fact: Fact) -> None:
        event = fact.event
        if isinstance(event, events.Started):
            for sink in fact.topic.sinks:
                self.disturbed(sink, by_relay=fact.author not in fact.topic.sinks)
        if not isinstance(event, events.OfShipment) or event.shipment not in self._table.by_name:
            return
        shipment = self._table.by_name[event.shipment]
        if isinstance(event, events.Released):
            self._releaser.on_released(shipment, event)
        elif isinstance(event, events.Packed) and fact.shipment:
            self._on_logged(shipment)
        elif not isinstance(event, events.OfOrigin):
            self._retransmitter.on_event(shipment, fact.author, event)

    def _make_next(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        """Make the transfer's next packet, for every sink that wants it and has room for it."""
        number, transfers = transfer.todo.first(), shipment.transfers.values()
        if shipment.order.is_at_hand and not shipment.order.is_at_hand(number):
            transfer.is_gated = True
            return
        self._plan(shipment)
        for each in transfers:
            self._retransmitter.ask_if_short_of_room(shipment, each)
        if transfer.is_ready():  # Unless it has just had to ask the sink a question.
            ready = (each for each in transfers if each.is_ready() and number in each.todo)
            takers = [each for each in ready if self.scheduler.has_room(each.sink, shipment)]
            self._make(PacketRead(shipment, number, takers))

    def _plan(self, shipment: Shipment) -> None:
        """Name the shipment and log its plan, unless that is done."""
        if shipment.name:
            return
        order = shipment.order
        name = f"{order.topic.origin}/{self._ids.next()}"
        resumes = self._recovered.resumed_by(order.plan)
        order.plan = structs.replace(order.plan, shipment=name, resumes=resumes)
        self._table.by_name[name] = shipment
        self._emit(Post(order.topic, [order.plan, *set_packing.listed(order.plan, order.packer)]))
        for transfer in shipment.transfers.values():
            self._retransmitter.ask_before_resuming(shipment, transfer)

    def _log_sent(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        # Only a watch resumes from `sent` events, and a trace needs them only for carried disks.
        if transfer.unlogged and (shipment.order.plan.watch or transfer.loaded_us):
            transfer.unlogged = 0
            vias, packets = tuple(sorted(transfer.vias)), transfer.gone.copy()
            sent = events.Sent(shipment.name, transfer.sink, vias, packets, transfer.loaded_us)
            self._emit(Post(shipment.order.topic, [sent]))

    def _read_through(self, shipment: Shipment) -> None:
        """Read the shipment to its end for no sink, so that its files and digests are logged."""
        self._make(PacketRead(shipment, shipment.order.plan.packets - 1, []))

    def _make(self, read: PacketRead) -> None:
        shipment, order = read.shipment, read.shipment.order
        self._plan(shipment)
        self._table.unread.discard(shipment)
        self.scheduler.begin_read(read)
        header = header_of(order.plan, order.topic, self._key.public)
        make = partial(order.packer.make, header, self._key, read.number, self._clock.utc_us)
        made = partial(self._on_made, read)
        # A packer is not thread-safe, so all of a shipment stays in one partition. Packets of many
        # files share one, because threads that make many small calls fight over the GIL.
        serial = shipment.rank[-1]
        partition = serial if order.files <= _PARALLEL_FILES else 0
        self._emit(Work(order.lane, make, then=made, failed=made, partition=partition))

    def _on_made(self, read: PacketRead, made: BuiltPacket | Exception) -> None:
        shipment = read.shipment
        self.scheduler.end_read(read)
        if shipment.is_closed:
            return
        if isinstance(made, Exception):
            self._on_packing_failed(read, made)
            return
        if made.contents and shipment.packed is None:
            self._log_contents(shipment, made.contents)
            if not made.contents.files:
                self._releaser.close(shipment, "none of its files could be read")
                return
        self._emit(Post(shipment.order.topic, then=partial(self._enqueue, read, made)))

    def _log_contents(self, shipment: Shipment, contents: Contents) -> None:
        order, shipment.readings = shipment.order, contents.readings
        if contents.readings and contents.readings[-1].original.kind == "directory":
            numbered = enumerate(contents.readings)
            shipment.staying |= Ranges(n for n, each in numbered if each.original.must_stay())
        shipment.outcome.changed, shipment.outcome.spare = contents.changed, contents.spare
        packed = events.Packed(shipment.name, contents.digest, contents.files, contents.size)
        shipment.packed = packed
        for failure in contents.failed:
            order.observer.failed(failure)
        changes = [events.Changed(original.path, original.source) for original in contents.changed]
        self._emit(Post(order.topic, [*contents.failed, *changes, packed], contents.lines))

    def _on_packing_failed(self, read: PacketRead, error: Exception) -> None:
        shipment, order, transfers = read.shipment, read.shipment.order, read.waiting()
        has_changed, must_stay = isinstance(error, HasChanged), shipment.must_not_be_cancelled()
        if isinstance(error, set_packing.FaultySet):
            # A send logs `changed` to end any deferral of the file. If its times have not moved,
            # the deferred digest would otherwise fail every later set too.
            changed = (f for f in error.failures if f.code == events.CHANGED)
            changes = [events.Changed(f.path, f.source) for f in changed if not order.plan.watch]
            self._emit(Post(order.topic, [*error.failures, *changes]))
            for failure in error.failures:
                order.observer.failed(failure)
        elif not must_stay or (transfers and not has_changed):
            # What is not reported here is left to the watch's next scan.
            self._releaser.report_packing_failure(shipment, has_changed, advice(error))
        if must_stay:
            self._retransmitter.withdraw(shipment, transfers)
        else:
            self._releaser.close(shipment, advice(error))

    def _enqueue(self, read: PacketRead, made: BuiltPacket) -> None:
        waiting = read.waiting()
        full = [each.sink for each in waiting if not (each.compares(read.number) or made.is_hole)]
        if full:
            self._queues.add(made.header, full, made.jar)
        if hollow := [each.sink for each in waiting if each.sink not in full]:
            self._queues.add(made.header, hollow, made.manifest.hollow(), is_hollow=True)

    def _on_logged(self, shipment: Shipment) -> None:
        shipment.order.client.logged(shipment.order)
        budget = self._table.logged
        budget.add(shipment)
        while oldest := budget.excess():
            budget.discard(oldest)
            if known := self._ledger.shipments.get(oldest.name):
                oldest.readings = partial(originals_from_log.readings, self._log, known)
                oldest.order.packer = originals_from_log.packer(self._log, known)
        self._releaser.review(shipment)
