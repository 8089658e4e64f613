"""When each leg next needs attention, so that a tick costs nothing for those that do not.

When a relay restarts, every leg through it falls due at once. They are served a few at a tick, the
most urgent first, or their questions would stand on the bus in front of all new work.
"""

import heapq
import math

from bus.clock import Clock
from xfer.origin.ship.shipment import Shipment

_MOST_AT_A_TICK = 400

_Rank = tuple[int, int, int]


class TimerQueue:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entries: dict[tuple[_Rank, str], tuple[float, Shipment]] = {}
        # Heaps, which may list what has been put earlier or discarded. So they hold no shipment.
        self._coming: list[tuple[float, tuple[_Rank, str]]] = []
        self._due: list[tuple[_Rank, str]] = []

    def add(self, at_s: float, shipment: Shipment, sink: str) -> None:
        """The earliest time counts."""
        key = shipment.rank, sink
        if at_s < self._entries.get(key, (math.inf,))[0]:
            self._entries[key] = at_s, shipment
            if at_s <= self._clock.now_s:
                heapq.heappush(self._due, key)
            else:
                heapq.heappush(self._coming, (at_s, key))

    def discard(self, shipment: Shipment, sink: str) -> None:
        self._entries.pop((shipment.rank, sink), None)

    def take_due(self, now_s: float) -> list[tuple[Shipment, str]]:
        while self._coming and self._coming[0][0] <= now_s:
            heapq.heappush(self._due, heapq.heappop(self._coming)[1])
        taken: list[tuple[Shipment, str]] = []
        while self._due and len(taken) < _MOST_AT_A_TICK:
            key = heapq.heappop(self._due)
            if self._entries.get(key, (math.inf,))[0] <= now_s:
                taken.append((self._entries.pop(key)[1], key[1]))
        return taken
