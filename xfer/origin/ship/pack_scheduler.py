"""For each sink: which shipment is packed next, and whether its queue has room for that."""

import heapq
from collections import Counter
from collections.abc import Iterator

from xfer.origin.ship.shipment import Shipment
from xfer.origin.ship.sink_transfer import SinkTransfer

_AHEAD_BYTES = 96 << 20  # Shared among the sinks, down to a third each.
_LEAST_WEIGHT = 1 << 20  # So that the bound on bytes bounds the number of packets too.


class _Line:
    def __init__(self) -> None:
        self.transfers: dict[Shipment, SinkTransfer] = {}
        self.wanting: list[Shipment] = []  # A heap, which may still list the finished.
        self.ahead_bytes: Counter[int] = Counter()  # By priority.
        self.making = 0


class PackScheduler:
    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}

    def sinks(self) -> list[str]:
        return list(self._lines)

    def transfers_to(self, sink: str) -> list[tuple[Shipment, SinkTransfer]]:
        return list(self._lines[sink].transfers.items()) if sink in self._lines else []

    def add(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        self._lines.setdefault(transfer.sink, _Line()).transfers[shipment] = transfer

    def remove(self, shipment: Shipment, sink: str) -> None:
        del self._lines[sink].transfers[shipment]

    def update(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        if transfer.is_ready() and not transfer.is_listed:
            transfer.is_listed = True
            heapq.heappush(self._lines[transfer.sink].wanting, shipment)

    def in_turn(self, sink: str) -> Iterator[tuple[Shipment, SinkTransfer]]:
        """The first that is ready, again and again, for as long as there is room."""
        wanting = self._lines[sink].wanting
        while wanting and self.has_room(sink, shipment := wanting[0]):
            transfer = shipment.transfers.get(sink)
            if transfer and transfer.is_ready():
                yield shipment, transfer
                continue
            heapq.heappop(wanting)
            if transfer:
                transfer.is_listed = False

    def has_room(self, sink: str, shipment: Shipment) -> bool:
        """What is less urgent takes no room from it."""
        levels = self._lines[sink].ahead_bytes.items()
        ahead = sum(size for level, size in levels if level >= shipment.priority)
        return ahead < _AHEAD_BYTES // min(len(self._lines), 3)

    def begin_making(self, shipment: Shipment, transfer: SinkTransfer, number: int) -> None:
        weight = max(shipment.order.packer.payload_bytes(number), _LEAST_WEIGHT)
        transfer.start(number, weight)
        self._lines[transfer.sink].ahead_bytes[shipment.priority] += weight
        self._lines[transfer.sink].making += 1

    def end_making(self, sink: str) -> None:
        self._lines[sink].making -= 1

    def give_back(self, shipment: Shipment, sink: str, weight: int) -> None:
        """Packets have left the queue."""
        self._lines[sink].ahead_bytes[shipment.priority] -= weight

    def reorder(self, priorities: dict[Shipment, int]) -> None:
        for shipment, priority in priorities.items():
            for sink, transfer in shipment.transfers.items():
                self.give_back(shipment, sink, sum(transfer.out.values()))
                self._lines[sink].ahead_bytes[priority] += sum(transfer.out.values())
            shipment.rank = (-priority, *shipment.rank[1:])
        for line in self._lines.values() if priorities else ():
            heapq.heapify(line.wanting)

    def is_making_for(self, sink: str) -> bool:
        return sink in self._lines and self._lines[sink].making > 0

    def has_more_for(self, sink: str, now_s: float) -> bool:
        """Whether more packets, or a question, are about to be queued for it."""
        line = self._lines.get(sink, _Line())
        is_due = any(transfer.is_due(now_s) for transfer in line.transfers.values())
        has_room = bool(line.wanting) and self.has_room(sink, line.wanting[0])
        return line.making > 0 or has_room or is_due
