"""Decide, for each sink, which shipment is packed next and whether there is room to pack it.

Packets that are being read or are queued count against the sink's read-ahead. A lane whose reads
have stalled, as on a hung mount, gives its share back and starts no more reads until one returns,
so that it cannot starve the other sends and watches.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator

from bus.clock import Clock
from bus.timers import Timers
from xfer.base.worker_lanes import Lane
from xfer.origin.ship.shipment import Shipment
from xfer.origin.ship.sink_transfer import SinkTransfer

_AHEAD_BYTES = 96 << 20  # Shared among the sinks, down to a third each.
_LEAST_WEIGHT = 1 << 20  # A packet counts as at least this, which bounds the number of packets.
STALLED_AFTER_S = 2.0


class PacketRead:
    """A packet that a worker is making, and the transfers that it is for."""

    def __init__(self, shipment: Shipment, number: int, transfers: list[SinkTransfer]) -> None:
        self.shipment, self.number = shipment, number
        self.weight = max(shipment.order.packer.payload_bytes(number), _LEAST_WEIGHT)
        self.sinks = [transfer.sink for transfer in transfers]
        self._transfers = [(transfer, transfer.out) for transfer in transfers]

    def waiting(self) -> list[SinkTransfer]:
        """The transfers that still want the packet. One that starts over gets a new `out`."""
        live = self.shipment.transfers
        return [each for each, out in self._transfers if each.sink in live and each.out is out]


class _SinkSchedule:
    def __init__(self) -> None:
        self.transfers: dict[Shipment, SinkTransfer] = {}
        self.ready: list[Shipment] = []  # A heap. Those that have ceased to be ready leave lazily.
        self.ahead_bytes: Counter[int] = Counter()  # By priority.


class PackScheduler:
    """Owns the order in which one shipper's packets are made, and each sink's read-ahead."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._sinks: defaultdict[str, _SinkSchedule] = defaultdict(_SinkSchedule)
        self._reads: dict[Lane, dict[PacketRead, None]] = {}
        # A lane that has reads and no timer is stalled.
        self._stall_timers: Timers[Lane] = Timers()

    def sinks(self) -> list[str]:
        return list(self._sinks)

    def transfers_to(self, sink: str) -> list[tuple[Shipment, SinkTransfer]]:
        return list(self._sinks[sink].transfers.items()) if sink in self._sinks else []

    def add(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        self._sinks[transfer.sink].transfers[shipment] = transfer

    def remove(self, shipment: Shipment, sink: str) -> None:
        del self._sinks[sink].transfers[shipment]

    def update(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        if transfer.is_ready() and not transfer.is_scheduled:
            transfer.is_scheduled = True
            heapq.heappush(self._sinks[transfer.sink].ready, shipment)

    def in_turn(self, sink: str) -> Iterator[tuple[Shipment, SinkTransfer]]:
        """Yield the most urgent transfer that is ready, repeatedly, while the sink has room."""
        ready = self._sinks[sink].ready
        while ready and self.has_room(sink, shipment := ready[0]):
            transfer = shipment.transfers.get(sink)
            if transfer and transfer.is_ready() and not self._is_stalled(shipment.order.lane):
                yield shipment, transfer
                continue
            heapq.heappop(ready)
            if transfer:
                transfer.is_scheduled = False

    def has_room(self, sink: str, shipment: Shipment) -> bool:
        """Packets of a lower priority do not count against the shipment."""
        levels = self._sinks[sink].ahead_bytes.items()
        ahead = sum(size for level, size in levels if level >= shipment.priority)
        return ahead < _AHEAD_BYTES // min(len(self._sinks), 3)

    def begin_read(self, read: PacketRead) -> None:
        for transfer in read.waiting():
            transfer.start(read.number, read.weight)
            self._sinks[transfer.sink].ahead_bytes[read.shipment.priority] += read.weight
        lane = read.shipment.order.lane
        if lane not in self._reads:
            self._start_stall_timer(lane)
        self._reads.setdefault(lane, {})[read] = None

    def end_read(self, read: PacketRead) -> None:
        lane = read.shipment.order.lane
        if read not in self._reads.get(lane, ()):  # An error in handling a result reports it twice.
            return
        if self._is_stalled(lane):
            self._resume(lane)
        del self._reads[lane][read]
        if self._reads[lane]:
            self._start_stall_timer(lane)
        else:
            del self._reads[lane]
            self._stall_timers.cancel(lane)

    def tick(self) -> None:
        for lane in self._stall_timers.take_due(self._clock.now_s):
            for read in self._reads[lane]:
                self._reweigh(read, 0)

    def give_back(self, shipment: Shipment, sink: str, weight: int) -> None:
        """Packets of that weight have left the sink's queue."""
        self._sinks[sink].ahead_bytes[shipment.priority] -= weight

    def reorder(self, priorities: dict[Shipment, int]) -> None:
        for shipment, priority in priorities.items():
            for sink, transfer in shipment.transfers.items():
                self.give_back(shipment, sink, sum(transfer.out.values()))
                self._sinks[sink].ahead_bytes[priority] += sum(transfer.out.values())
            shipment.rank = (-priority, *shipment.rank[1:])
        if priorities:
            for schedule in self._sinks.values():
                heapq.heapify(schedule.ready)

    def is_reading_for(self, sink: str, own_lane: Lane) -> bool:
        """Whether the sink waits for a read, not counting those in others' stalled lanes."""
        if self._is_stalled(own_lane):  # It starts no reads, so the sink may be waiting for one.
            for shipment, transfer in self.transfers_to(sink):
                is_own = shipment.order.lane == own_lane
                if is_own and transfer.is_ready() and self.has_room(sink, shipment):
                    return True
        lanes = (lane for lane in self._reads if lane == own_lane or not self._is_stalled(lane))
        return any(sink in read.sinks for lane in lanes for read in self._reads[lane])

    def has_more_for(self, sink: str) -> bool:
        """Whether more packets, or a question, are about to be queued for the sink."""
        schedule, now_s = self._sinks.get(sink, _SinkSchedule()), self._clock.now_s
        return (
            any(sink in read.sinks for reads in self._reads.values() for read in reads)
            or (bool(schedule.ready) and self.has_room(sink, schedule.ready[0]))
            or any(transfer.is_due(now_s) for transfer in schedule.transfers.values())
        )

    def _is_stalled(self, lane: Lane) -> bool:
        return lane in self._reads and lane not in self._stall_timers

    def _start_stall_timer(self, lane: Lane) -> None:
        # Each stalled lane holds memory beyond the read-ahead. The wait grows with their number,
        # or many sends from a disk that is merely overloaded would all be let in to read at once.
        stalled = len(self._reads) - len(self._stall_timers)
        self._stall_timers.set(lane, self._clock.now_s + STALLED_AFTER_S * (1 + stalled))

    def _resume(self, lane: Lane) -> None:
        for read in self._reads[lane]:
            self._reweigh(read, read.weight)
        for schedule in self._sinks.values():
            for shipment, transfer in schedule.transfers.items():
                if shipment.order.lane == lane:
                    self.update(shipment, transfer)

    def _reweigh(self, read: PacketRead, weight: int) -> None:
        for transfer in read.waiting():
            if read.number in transfer.out:
                self.give_back(read.shipment, transfer.sink, transfer.out[read.number] - weight)
                transfer.out[read.number] = weight
