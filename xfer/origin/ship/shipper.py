"""Turn orders into shipments, and keep each sink's queue a bounded way ahead.

A plan is synced before its first packet is queued. A packet is read once for all the sinks that
have room for it, and again for one that lags. What a shipment knows of its files is dropped from
memory when too much piles up, and is read back from the log when it is needed.
"""

import itertools
from collections.abc import Callable, Mapping
from functools import partial

from msgspec import structs

from bus.clock import Clock
from bus.keys import SecretKey
from bus.names import Ids
from xfer.base.actions import Emit, Passed, Post, Work
from xfer.base.ranges import Ranges
from xfer.formats import events
from xfer.formats.events import Changed, Packed, Reordered, Sent
from xfer.formats.packet.manifest import header_of
from xfer.ledger.fold import Fact, OpenShipment
from xfer.ledger.ledger_store import LedgerStore
from xfer.origin.originals import advice
from xfer.origin.release.delete import Freer
from xfer.origin.ship import originals_from_log, set_packing
from xfer.origin.ship.memory_budget import MemoryBudget
from xfer.origin.ship.pack_scheduler import PackScheduler
from xfer.origin.ship.packing import BuiltPacket, HasChanged
from xfer.origin.ship.recovery import RecoveredShipments
from xfer.origin.ship.releaser import Releaser
from xfer.origin.ship.retransmit import Retransmitter
from xfer.origin.ship.shipment import Observer, Order, Shipment
from xfer.origin.ship.sink_transfer import SinkTransfer
from xfer.origin.ship.timer_queue import TimerQueue
from xfer.transport.spool.queues import Queues

_PARALLEL_FILES = 16  # A packet of so few is mostly read outside the interpreter lock.
_LOG_SENT_EVERY = 128


class Shipper:
    def __init__(
        self,
        key: SecretKey,
        ledger_store: LedgerStore,
        queues: Queues,
        recovered: RecoveredShipments,
        freer: Freer,
        has_another_route: Callable[[str, set[str]], bool],
        covered: Callable[[Observer], list[bytes]],
        clock: Clock,
        ids: Ids,
        emit: Emit,
    ) -> None:
        self._key, self._ledger_store, self._queues, self._recovered = (
            key,
            ledger_store,
            queues,
            recovered,
        )
        self._clock, self._ids, self._emit = clock, ids, emit
        self._releaser = Releaser(
            self._end_transfer, self._forget, self._read, recovered, freer, covered, clock, emit
        )
        self._retransmitter = Retransmitter(
            ledger_store.ledger.node,
            self._releaser,
            self._clear_queue,
            has_another_route,
            clock,
            emit,
        )
        self._serials = itertools.count()
        self._scheduler = PackScheduler()
        self._shipments: dict[Order, Shipment] = {}
        self._planned: dict[str, Shipment] = {}
        self._timers = TimerQueue(clock)
        self._unread, self._in_memory = MemoryBudget(), MemoryBudget()

    def ship(self, order: Order) -> None:
        shipment = self._add(order, order.plan.priority)
        self._unread.add(shipment)
        if order.plan.beside:  # Until they are in the log, its files can go to no other sink.
            self._read(shipment)
        self._releaser.review(shipment)

    def restore(self, order: Order, known: OpenShipment) -> None:
        """Carry on with a shipment of an earlier process."""
        shipment = self._planned[order.plan.shipment] = self._add(order, known.priority())
        shipment.packed, shipment.has_said_satisfied = known.packed, bool(known.satisfied_us)
        if known.packed:
            shipment.readings = partial(originals_from_log.readings, self._ledger_store.log, known)
        for sink, transfer in list(shipment.transfers.items()):
            if sink in known.receipts:
                shipment.on_receipt(sink, known.receipts[sink])
                self._end_transfer(shipment, sink)
                continue
            if sink in self._ledger_store.ledger.decisions.retired:
                self._retire(shipment, sink)
                continue
            if sink in known.lacking:
                transfer.send_in_full()
            if sent := known.sent.get(sink):
                transfer.gone, transfer.todo = (
                    sent.packets & transfer.todo,
                    transfer.todo - sent.packets,
                )
                transfer.vias, transfer.loaded_us = set(sent.via), sent.loaded_us
            if sent and not transfer.todo:  # There may be very many of these, so they take turns.
                transfer.disturbed(self._clock.now_s)
                self._update(shipment, transfer)
            elif sent or order.plan.packets > 1:
                self._retransmitter.ask(shipment, transfer)
        for sink in self._ledger_store.ledger.doubts.of(known.topic.origin):
            shipment.doubt(sink)
        self._releaser.review(shipment)

    def doubt(self, sink: str) -> None:
        for shipment in list(self._shipments.values()):
            shipment.doubt(sink)
            if (
                shipment.transfers
            ):  # A watch need not wait for those sinks to send to this one again.
                self._releaser.review(shipment)

    def open_gate(self, order: Order, sink: str) -> None:
        self.set_gate(order, sink, is_closed=False)

    def set_gate(self, order: Order, sink: str, is_closed: bool) -> None:
        shipment = self._shipments.get(order)
        if shipment and sink in shipment.transfers:
            shipment.transfers[sink].is_gated = is_closed
            self._update(shipment, shipment.transfers[sink])

    def order_of(self, name: str) -> Order | None:
        return self._planned[name].order if name in self._planned else None

    def orders_of(self, observer: Observer) -> list[Order]:
        return [order for order in self._shipments if order.observer is observer]

    def withdraw(self, order: Order) -> None:
        """Stop it. What a watch's sinks may be delivering is left to their last word."""
        shipment = self._shipments[order]
        if shipment.must_not_be_cancelled():
            self._retransmitter.withdraw(
                shipment, [g for g in shipment.transfers.values() if not g.withdrawn]
            )
        else:
            self._releaser.close(shipment, "by the operator")

    def reorder(self, priorities: Mapping[Order, int]) -> None:
        wanted = {self._shipments[order]: new for order, new in priorities.items()}
        changed = {s: new for s, new in wanted.items() if s.priority != new and not s.is_closed}
        for shipment, priority in changed.items():
            order = shipment.order
            for sink in shipment.transfers:
                self._timers.discard(shipment, sink)
            if shipment.name:
                self._emit(Post(order.topic, [Reordered(shipment.name, priority)]))
            else:
                order.plan = structs.replace(order.plan, priority=priority)
        self._scheduler.reorder(changed)
        for shipment in changed:
            for transfer in shipment.transfers.values():
                self._update(shipment, transfer)

    def retire(self, sink: str) -> None:
        """Wait for it no longer. That confirms nothing: only receipts free originals."""
        for shipment, _ in self._scheduler.transfers_to(sink):
            self._retire(shipment, sink)
            self._releaser.review(shipment)

    def retry(self) -> None:
        for sink in self._scheduler.sinks():
            for shipment, transfer in self._scheduler.transfers_to(sink):
                transfer.retry(self._clock.now_s)
                self._update(shipment, transfer)

    def cancel(self, order: Order, reason: str) -> None:
        if shipment := self._shipments.get(order):
            self._releaser.close(shipment, reason)

    def reconsider(self, order: Order) -> None:
        """Its terms of release have changed."""
        self._releaser.review(self._shipments[order])

    def give_up(self, sink: str, observer: Observer) -> None:
        for shipment, _ in self._scheduler.transfers_to(sink):
            if shipment.order.observer is observer and sink in shipment.transfers:
                shipment.given_up.append(sink)
                self._end_transfer(shipment, sink)
                self._releaser.review(shipment)

    def hurry(self, observer: Observer) -> None:
        """The disk runs short, so the grace of this observer's shipments ends now."""
        self._releaser.hurry(observer)

    def has_planned(self, name: str) -> bool:
        return name in self._planned

    def is_idle(self) -> bool:
        return not self._shipments

    def is_reading_for(self, sink: str) -> bool:
        return self._scheduler.is_making_for(sink)

    def has_more_for(self, sink: str) -> bool:
        return self._scheduler.has_more_for(sink, self._clock.now_s)

    def disturbed(self, sink: str, by_relay: bool = False) -> None:
        """Something on the way to the sink has restarted or been cut off."""
        for shipment, transfer in self._scheduler.transfers_to(sink):
            transfer.disturbed(self._clock.now_s, by_relay)
            self._update(shipment, transfer)

    def log_progress(self) -> None:
        """So that the next process does not send again what has gone."""
        for shipment in self._planned.values():
            for transfer in shipment.transfers.values():
                self._log_sent(shipment, transfer)

    def tick(self) -> None:
        for shipment, sink in self._timers.take_due(self._clock.now_s):
            if transfer := shipment.transfers.get(sink):
                self._retransmitter.on_due(shipment, transfer)
                self._update(shipment, transfer)
        self._releaser.tick()

    def pump(self) -> None:
        sinks = self._scheduler.sinks()
        for sink in sinks:
            for shipment, transfer in self._scheduler.in_turn(sink):
                if shipment.order.is_at_hand:
                    transfer.is_gated = not shipment.order.is_at_hand(transfer.todo.first())
                if transfer.is_ready():
                    self._plan(shipment)  # One that resumes another must ask first.
                    for each in shipment.transfers.values():
                        self._retransmitter.ask_if_short_of_room(shipment, each)
                if transfer.is_ready():
                    self._make(
                        shipment,
                        transfer.todo.first(),
                        self._takers(shipment, transfer.todo.first()),
                    )
        # Only a sink that lags wants these. Once they are in the log, memory can let them go.
        if len(sinks) > 1 and (oldest := self._unread.excess()):
            self._read(oldest)

    def on_passed(self, passed: Passed) -> None:
        shipment = self._planned.get(passed.shipment)
        transfer = shipment.transfers.get(passed.sink) if shipment else None
        if not (shipment and transfer and passed.number in transfer.out):
            return
        order = shipment.order
        self._scheduler.give_back(shipment, transfer.sink, transfer.out[passed.number])
        transfer.loaded_us = max(transfer.loaded_us, passed.loaded_us)
        if transfer.passed(passed.number, passed.via, self._clock.now_s):
            order.observer.progressed(transfer.sink, order.packer.payload_bytes(passed.number))
        if transfer.unlogged >= _LOG_SENT_EVERY or not (transfer.todo or transfer.out):
            self._log_sent(shipment, transfer)
        self._update(shipment, transfer)

    def on_fact(self, fact: Fact) -> None:
        event = fact.event
        if isinstance(event, events.Started):
            for sink in fact.topic.sinks:
                self.disturbed(sink, by_relay=fact.author not in fact.topic.sinks)
        if not isinstance(event, events.OfShipment) or event.shipment not in self._planned:
            return
        shipment = self._planned[event.shipment]
        if isinstance(event, events.Released):
            self._releaser.on_released(shipment, event)
        elif isinstance(event, Packed) and fact.shipment:
            self._on_logged(shipment)
        elif not isinstance(event, events.OfOrigin) and (
            transfer := self._retransmitter.on_word(shipment, fact.author, event)
        ):
            self._update(shipment, transfer)

    def _add(self, order: Order, priority: int) -> Shipment:
        shipment = self._shipments[order] = Shipment(order, priority, next(self._serials))
        for transfer in shipment.transfers.values():
            self._scheduler.add(shipment, transfer)
            transfer.is_gated = order.is_gated
            self._update(shipment, transfer)
        return shipment

    def _update(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        """Call after any change to a leg, so that `pump` and `tick` need not search."""
        if transfer.sink not in shipment.transfers:
            return
        self._scheduler.update(shipment, transfer)
        for at_s in (transfer.ask_at_s, transfer.decide_at_s):
            if at_s is not None:
                self._timers.add(at_s, shipment, transfer.sink)

    def _takers(self, shipment: Shipment, number: int) -> list[SinkTransfer]:
        ready = (
            transfer
            for transfer in shipment.transfers.values()
            if transfer.is_ready() and number in transfer.todo
        )
        return [transfer for transfer in ready if self._scheduler.has_room(transfer.sink, shipment)]

    def _plan(self, shipment: Shipment) -> None:
        if shipment.name:
            return
        order = shipment.order
        name = f"{order.topic.origin}/{self._ids.next()}"
        resumes = self._recovered.resumed_by(order.plan)
        order.plan = structs.replace(order.plan, shipment=name, resumes=resumes)
        self._planned[name] = shipment
        self._emit(Post(order.topic, [order.plan, *set_packing.listed(order.plan, order.packer)]))
        for transfer in shipment.transfers.values():
            self._retransmitter.ask_before_resuming(shipment, transfer)

    def _log_sent(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        # A restart needs it only of a watch, and a trace only of a disk.
        if transfer.unlogged and (shipment.order.plan.watch or transfer.loaded_us):
            transfer.unlogged = 0
            sent = Sent(
                shipment.name,
                transfer.sink,
                tuple(sorted(transfer.vias)),
                transfer.gone.copy(),
                transfer.loaded_us,
            )
            self._emit(Post(shipment.order.topic, [sent]))

    def _read(self, shipment: Shipment) -> None:
        """To its end, for no sink."""
        self._make(shipment, shipment.order.plan.packets - 1, [])

    def _make(self, shipment: Shipment, number: int, transfers: list[SinkTransfer]) -> None:
        self._plan(shipment)
        order = shipment.order
        self._unread.discard(shipment)
        for transfer in transfers:
            self._scheduler.begin_making(shipment, transfer, number)
        header = header_of(order.plan, order.topic, self._key.public)
        make = partial(order.packer.make, header, self._key, number, self._clock.utc_us)
        # A leg that turns from hollow to full meanwhile starts over, with another `out`.
        made = partial(
            self._on_made, shipment, [(transfer, transfer.out) for transfer in transfers]
        )
        # Threads that each make many small calls only fight over the interpreter lock.
        partition = shipment.rank[-1] if order.files <= _PARALLEL_FILES else 0
        self._emit(Work(order.lane, make, made, made, partition))

    def _on_made(
        self,
        shipment: Shipment,
        takers: list[tuple[SinkTransfer, dict[int, int]]],
        made: BuiltPacket | Exception,
    ) -> None:
        for transfer, _ in takers:
            self._scheduler.end_making(transfer.sink)
        if shipment.is_closed:
            return
        if isinstance(made, Exception):
            self._on_unmade(shipment, takers, made)
            return
        order, contents = shipment.order, made.contents
        if contents and shipment.packed is None:
            shipment.readings = contents.readings
            if contents.readings and contents.readings[-1].original.kind == "directory":
                read = enumerate(contents.readings)
                shipment.staying |= Ranges(n for n, each in read if each.original.must_stay())
            shipment.outcome.changed, shipment.outcome.spare = contents.changed, contents.spare
            shipment.packed = Packed(shipment.name, contents.digest, contents.files, contents.size)
            for failure in contents.failed:
                order.observer.failed(failure)
            changes = [Changed(original.path, original.source) for original in contents.changed]
            self._emit(
                Post(order.topic, [*contents.failed, *changes, shipment.packed], contents.lines)
            )
            if not contents.files:
                self._releaser.close(shipment, "none of its files could be read")
                return
        self._emit(Post(order.topic, then=partial(self._enqueue, shipment, takers, made)))

    def _on_unmade(
        self,
        shipment: Shipment,
        takers: list[tuple[SinkTransfer, dict[int, int]]],
        error: Exception,
    ) -> None:
        has_changed, transfers = isinstance(error, HasChanged), _still_waiting(shipment, takers)
        must_stay = shipment.must_not_be_cancelled()
        if isinstance(error, set_packing.FaultySet):
            # Or a deferred file whose times have not moved would fail every later set too.
            changed = (f for f in error.failures if f.code == events.CHANGED)
            changes = [Changed(f.path, f.source) for f in changed if not shipment.order.plan.watch]
            self._emit(Post(shipment.order.topic, [*error.failures, *changes]))
            for failure in error.failures:
                shipment.order.observer.failed(failure)
        elif not must_stay or (
            transfers and not has_changed
        ):  # Else it is the next scan's business.
            self._releaser.report_unmade(shipment, has_changed, advice(error))
        if must_stay:
            self._retransmitter.withdraw(shipment, transfers)
        else:
            self._releaser.close(shipment, advice(error))

    def _enqueue(
        self,
        shipment: Shipment,
        takers: list[tuple[SinkTransfer, dict[int, int]]],
        made: BuiltPacket,
    ) -> None:
        live, number = _still_waiting(shipment, takers), made.header.packet
        if full := [
            transfer.sink for transfer in live if not (transfer.compares(number) or made.is_hole)
        ]:
            self._queues.add(made.header, full, made.jar)
        if hollow := [transfer.sink for transfer in live if transfer.sink not in full]:
            self._queues.add(made.header, hollow, made.manifest.hollow(), is_hollow=True)

    def _on_logged(self, shipment: Shipment) -> None:
        shipment.order.client.logged(shipment.order)
        self._in_memory.add(shipment)
        while oldest := self._in_memory.excess():
            self._in_memory.discard(oldest)
            if known := self._ledger_store.ledger.shipments.get(oldest.name):
                oldest.readings = partial(
                    originals_from_log.readings, self._ledger_store.log, known
                )
                oldest.order.packer = originals_from_log.packer(self._ledger_store.log, known)
        self._releaser.review(shipment)

    def _end_transfer(self, shipment: Shipment, sink: str) -> None:
        self._clear_queue(shipment, shipment.transfers.pop(sink))
        self._scheduler.remove(shipment, sink)
        self._timers.discard(shipment, sink)
        shipment.order.client.answered(shipment.order, sink, bool(shipment.confirmed.get(sink)))

    def _retire(self, shipment: Shipment, sink: str) -> None:
        shipment.retired += (sink,)
        self._end_transfer(shipment, sink)

    def _clear_queue(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        self._scheduler.give_back(shipment, transfer.sink, sum(transfer.out.values()))
        if shipment.name:
            self._queues.release(f"{shipment.name}/{transfer.sink}")

    def _forget(self, shipment: Shipment) -> None:
        self._planned.pop(shipment.name, None)
        del self._shipments[shipment.order]
        self._in_memory.discard(shipment)
        self._unread.discard(shipment)


def _still_waiting(
    shipment: Shipment, takers: list[tuple[SinkTransfer, dict[int, int]]]
) -> list[SinkTransfer]:
    return [
        transfer
        for transfer, out in takers
        if transfer.sink in shipment.transfers and transfer.out is out
    ]
