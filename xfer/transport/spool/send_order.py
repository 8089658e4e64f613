"""Choose the next packet: by priority, then fairly between origins, then by rank."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator

from bus.clock import Clock
from xfer.transport.spool.queued_packet import QueuedPacket, RouteClass

_REFUSALS_IN_A_ROW = 12
_PAUSE_S = 5.0

IsServed = Callable[[RouteClass], bool]  # Whether a link may take packets of that class.


class SendOrder:
    """Owns the order of the packets that wait for a link."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # A heap for each origin. It may still list packets that have left or changed priority.
        self._heaps: dict[RouteClass, dict[str, list[QueuedPacket]]] = {}
        # Fair queuing: the origin with the lowest count of bytes goes next.
        self._served: Counter[str] = Counter()
        self._floor = 0
        # By sink and origin: the refusals in a row, and when the pause that they caused ends.
        self._refusals: dict[tuple[str, str], tuple[int, float]] = {}

    def __iter__(self) -> Iterator[RouteClass]:
        """Cheaper than `route_classes`, but may include classes whose last packet has gone."""
        return iter(self._heaps)

    def add(self, packet: QueuedPacket) -> None:
        packet.is_waiting = True
        heaps = self._heaps.setdefault(packet.route, {})
        heapq.heappush(heaps.setdefault(packet.origin, []), packet)

    def route_classes(self) -> list[RouteClass]:
        return [route for route in list(self._heaps) if self._first_packets(route)]

    def best(self, is_served: IsServed, min_priority: int) -> QueuedPacket | None:
        routes = filter(is_served, list(self._heaps))
        heads = (packet for route in routes for packet in self._first_packets(route))
        allowed = (p for p in heads if p.priority >= min_priority and not self._is_paused(p))
        return min(allowed, key=self._place_in_order, default=None)

    def charge(self, packet: QueuedPacket) -> None:
        """Count a packet against its origin. An origin earns no credit while it is idle."""
        self._floor = max(self._floor, self._served[packet.origin])
        self._served[packet.origin] = self._floor + packet.size

    def refused(self, packet: QueuedPacket) -> None:
        """After many refusals in a row, pause between offers of that origin's packets."""
        count = self._refusals.get((packet.sink, packet.origin), (0, 0.0))[0] + 1
        pause_s = _PAUSE_S if count > _REFUSALS_IN_A_ROW else 0.0
        self._refusals[packet.sink, packet.origin] = (count, self._clock.now_s + pause_s)

    def clear_refusals(self, sink: str, origin: str) -> None:
        self._refusals.pop((sink, origin), None)

    def clear_all_refusals(self) -> None:
        self._refusals = {}

    def _place_in_order(self, packet: QueuedPacket) -> tuple[int, int, tuple[int, int]]:
        return -packet.priority, max(self._served[packet.origin], self._floor), packet.rank

    def _is_paused(self, packet: QueuedPacket) -> bool:
        return self._refusals.get((packet.sink, packet.origin), (0, 0.0))[1] > self._clock.now_s

    def _first_packets(self, route: RouteClass) -> list[QueuedPacket]:
        heaps = self._heaps[route]
        for origin, heap in list(heaps.items()):
            while heap and not (heap[0].is_waiting and heap[0].priority == route.priority):
                heapq.heappop(heap)
            if not heap:
                del heaps[origin]
        if not heaps:
            del self._heaps[route]
        return [heap[0] for heap in heaps.values()]
