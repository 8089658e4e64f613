"""For each sink: which shipment is packed next, and whether its queue has room for that."""

import heapq
from collections import Counter
from collections.abc import Iterator

from xfer.origin.ship.shipment import Shipment
from xfer.origin.ship.sink_transfer import Leg

_AHEAD_BYTES = 96 << 20  # Shared among the sinks, down to a third each.
_LEAST_WEIGHT = 1 << 20  # So that the bound on bytes bounds the number of packets too.


class _Line:
    def __init__(self) -> None:
        self.legs: dict[Shipment, Leg] = {}
        self.wanting: list[Shipment] = []  # A heap, which may still list the finished.
        self.ahead_bytes: Counter[int] = Counter()  # By priority.
        self.making = 0


class Lineup:
    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}

    def sinks(self) -> list[str]:
        return list(self._lines)

    def legs_to(self, sink: str) -> list[tuple[Shipment, Leg]]:
        return list(self._lines[sink].legs.items()) if sink in self._lines else []

    def add(self, shipment: Shipment, leg: Leg) -> None:
        self._lines.setdefault(leg.sink, _Line()).legs[shipment] = leg

    def remove(self, shipment: Shipment, sink: str) -> None:
        del self._lines[sink].legs[shipment]

    def update(self, shipment: Shipment, leg: Leg) -> None:
        if leg.is_ready() and not leg.is_listed:
            leg.is_listed = True
            heapq.heappush(self._lines[leg.sink].wanting, shipment)

    def in_turn(self, sink: str) -> Iterator[tuple[Shipment, Leg]]:
        """The first that is ready, again and again, for as long as there is room."""
        wanting = self._lines[sink].wanting
        while wanting and self.has_room(sink, shipment := wanting[0]):
            leg = shipment.legs.get(sink)
            if leg and leg.is_ready():
                yield shipment, leg
                continue
            heapq.heappop(wanting)
            if leg:
                leg.is_listed = False

    def has_room(self, sink: str, shipment: Shipment) -> bool:
        """What is less urgent takes no room from it."""
        levels = self._lines[sink].ahead_bytes.items()
        ahead = sum(size for level, size in levels if level >= shipment.priority)
        return ahead < _AHEAD_BYTES // min(len(self._lines), 3)

    def begin_making(self, shipment: Shipment, leg: Leg, number: int) -> None:
        weight = max(shipment.order.cargo.payload_bytes(number), _LEAST_WEIGHT)
        leg.start(number, weight)
        self._lines[leg.sink].ahead_bytes[shipment.priority] += weight
        self._lines[leg.sink].making += 1

    def end_making(self, sink: str) -> None:
        self._lines[sink].making -= 1

    def give_back(self, shipment: Shipment, sink: str, weight: int) -> None:
        """Packets have left the queue."""
        self._lines[sink].ahead_bytes[shipment.priority] -= weight

    def reorder(self, priorities: dict[Shipment, int]) -> None:
        for shipment, priority in priorities.items():
            for sink, leg in shipment.legs.items():
                self.give_back(shipment, sink, sum(leg.out.values()))
                self._lines[sink].ahead_bytes[priority] += sum(leg.out.values())
            shipment.rank = (-priority, *shipment.rank[1:])
        for line in self._lines.values() if priorities else ():
            heapq.heapify(line.wanting)

    def is_making_for(self, sink: str) -> bool:
        return sink in self._lines and self._lines[sink].making > 0

    def has_more_for(self, sink: str, now_s: float) -> bool:
        """Whether more packets, or a question, are about to be queued for it."""
        line = self._lines.get(sink, _Line())
        is_due = any(leg.is_due(now_s) for leg in line.legs.values())
        has_room = bool(line.wanting) and self.has_room(sink, line.wanting[0])
        return line.making > 0 or has_room or is_due
