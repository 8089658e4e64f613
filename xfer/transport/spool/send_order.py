"""What goes next: by priority, then fairly between origins, then in each origin's order."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator

from xfer.transport.spool.queued_packet import QueuedPacket, RouteClass

_REFUSALS_IN_A_ROW = 12
_PAUSE_S = 5.0


class SendOrder:
    def __init__(self) -> None:
        # Heaps, which may still list packets that no longer wait, or wait in another.
        self._heaps: dict[RouteClass, dict[str, list[QueuedPacket]]] = {}  # By origin.
        self._served: Counter[str] = Counter()
        self._floor = 0
        self._refusals: dict[tuple[str, str], tuple[int, float]] = {}  # In a row, and the pause.
        self.now_s = 0.0

    def __iter__(self) -> Iterator[RouteClass]:
        """Cheaper than `route_classes`, but may name some that have just emptied."""
        return iter(self._heaps)

    def add(self, packet: QueuedPacket) -> None:
        packet.is_waiting = True
        heaps = self._heaps.setdefault(packet.route, {})
        heapq.heappush(heaps.setdefault(packet.origin, []), packet)

    def route_classes(self) -> list[RouteClass]:
        return [route for route in list(self._heaps) if self._first_packets(route)]

    def best(
        self, is_served: Callable[[RouteClass], bool], min_priority: int
    ) -> QueuedPacket | None:
        heads = (
            p for route in list(self._heaps) if is_served(route) for p in self._first_packets(route)
        )
        return min(
            (
                packet
                for packet in heads
                if packet.priority >= min_priority and not self._is_paused(packet)
            ),
            key=lambda p: (-p.priority, max(self._served[p.origin], self._floor), p.rank),
            default=None,
        )

    def charge(self, packet: QueuedPacket) -> None:
        """An origin that has been quiet starts level with the others, not ahead of them."""
        self._floor = max(self._floor, self._served[packet.origin])
        self._served[packet.origin] = self._floor + packet.size

    def refused(self, packet: QueuedPacket, now_s: float) -> None:
        """A sink that takes nothing of an origin is offered one packet now and then, not all."""
        count = self._refusals.get((packet.sink, packet.origin), (0, 0.0))[0] + 1
        pause_s = _PAUSE_S if count > _REFUSALS_IN_A_ROW else 0.0
        self._refusals[packet.sink, packet.origin] = (count, now_s + pause_s)

    def accepted(self, packet: QueuedPacket) -> None:
        self.clear_refusals(packet.sink, packet.origin)

    def clear_refusals(self, sink: str, origin: str) -> None:
        """The sink's refusals so far say nothing about that origin's other packets."""
        self._refusals.pop((sink, origin), None)

    def clear_all_refusals(self) -> None:
        self._refusals = {}

    def _is_paused(self, packet: QueuedPacket) -> bool:
        return self._refusals.get((packet.sink, packet.origin), (0, 0.0))[1] > self.now_s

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
