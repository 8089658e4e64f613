"""Keep a shipper's open shipments, and the schedules and queues that must follow their state."""

import heapq
import itertools

from bus.clock import Clock
from bus.timers import Timers
from xfer.formats.shipment_kinds import AtomicSet
from xfer.origin.ship.pack_scheduler import PackScheduler
from xfer.origin.ship.shipment import Order, Shipment
from xfer.origin.ship.sink_transfer import SinkTransfer
from xfer.transport.spool.queues import Queues

# When a relay restarts, every transfer through it falls due at once. Only this many are served at a
# tick, or their questions would stand on the bus in front of all new work.
_MOST_DUE_PER_TICK = 400
FILES_IN_MEMORY = 20_000
_FEW_FILES = 2  # A shipment of so few files would save no memory by dropping them.


class MemoryBudget:
    """Counts the files that shipments keep in memory, and picks one to drop its list of them."""

    def __init__(self) -> None:
        self._shipments: dict[Shipment, None] = {}
        self._files = 0

    def add(self, shipment: Shipment) -> None:
        plan = shipment.order.plan
        # Among atomic sets, only a watch's can be rebuilt from the log.
        can_be_rebuilt = plan.watch or not isinstance(shipment.kind, AtomicSet)
        if shipment.order.files > _FEW_FILES and can_be_rebuilt:
            self._shipments[shipment] = None
            self._files += shipment.order.files

    def discard(self, shipment: Shipment) -> None:
        if shipment in self._shipments:
            del self._shipments[shipment]
            self._files -= shipment.order.files

    def excess(self) -> Shipment | None:
        """The oldest shipment, if the budget is exceeded."""
        return next(iter(self._shipments)) if self._files > FILES_IN_MEMORY else None


class ShipmentTable:
    """Owns the state that the shipper, its retransmitter and its releaser share."""

    def __init__(self, queues: Queues, clock: Clock) -> None:
        self._queues, self._clock = queues, clock
        self.by_order: dict[Order, Shipment] = {}
        self.by_name: dict[str, Shipment] = {}  # A shipment is named when its plan is logged.
        self.scheduler = PackScheduler(clock)
        # The shipments that keep their files in memory, before and after those are in the log.
        self.unread, self.logged = MemoryBudget(), MemoryBudget()
        self.to_read: list[Shipment] = []  # The shipper reads these through, though for no sink.
        self._serials = itertools.count()
        # Both name a shipment and a sink, so that stale entries keep no shipment in memory.
        self._timers: Timers[tuple[str, str]] = Timers()
        self._due: list[tuple[tuple[int, ...], str, str]] = []  # A heap, by the shipment's rank.

    def add(self, order: Order, priority: int) -> Shipment:
        shipment = self.by_order[order] = Shipment(order, priority, next(self._serials))
        for transfer in shipment.transfers.values():
            self.scheduler.add(shipment, transfer)
            transfer.is_gated = order.is_gated
            self.update(shipment, transfer)
        return shipment

    def update(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        """Call after any change to a transfer, so that `pump` and `tick` need not search."""
        if transfer.sink in shipment.transfers:
            self.scheduler.update(shipment, transfer)
            key = shipment.name, transfer.sink
            due_s = min(transfer.ask_at_s, transfer.decide_at_s)
            if due_s < self._timers.due_s(key):
                self._timers.set(key, due_s)

    def take_due(self) -> list[tuple[Shipment, SinkTransfer]]:
        """The transfers that are due to ask or to act on answers, the most urgent first."""
        now_s = self._clock.now_s
        for name, sink in self._timers.take_due(now_s):
            if shipment := self.by_name.get(name):
                heapq.heappush(self._due, (shipment.rank, name, sink))
        taken: dict[SinkTransfer, Shipment] = {}
        while self._due and len(taken) < _MOST_DUE_PER_TICK:
            _, name, sink = heapq.heappop(self._due)
            if (shipment := self.by_name.get(name)) and sink in shipment.transfers:
                taken[shipment.transfers[sink]] = shipment
        return [(shipment, transfer) for transfer, shipment in taken.items()]

    def clear_queue(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        """Drop the transfer's queued packets. The caller must then end it or reset its `out`."""
        self.scheduler.give_back(shipment, transfer.sink, sum(transfer.out.values()))
        if shipment.name:
            self._queues.release(f"{shipment.name}/{transfer.sink}")

    def end_transfer(self, shipment: Shipment, sink: str) -> None:
        self.clear_queue(shipment, shipment.transfers.pop(sink))
        self.scheduler.remove(shipment, sink)
        self._timers.cancel((shipment.name, sink))
        shipment.order.client.answered(shipment.order, sink, bool(shipment.confirmed.get(sink)))

    def remove(self, shipment: Shipment) -> None:
        self.by_name.pop(shipment.name, None)
        del self.by_order[shipment.order]
        self.logged.discard(shipment)
        self.unread.discard(shipment)
