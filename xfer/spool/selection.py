"""What goes next: by priority, then fairly between origins, then in each origin's order."""

import heapq
from collections import Counter
from collections.abc import Callable

from xfer.spool.queued import Line, Queued


class Selection:
    def __init__(self) -> None:
        # Heaps, which may still list packets that no longer wait.
        self._heaps: dict[Line, dict[tuple[int, str], list[Queued]]] = {}
        self._served: Counter[str] = Counter()
        self._floor = 0

    def add(self, packet: Queued) -> None:
        packet.is_waiting = True
        heaps = self._heaps.setdefault(packet.line, {})
        heapq.heappush(heaps.setdefault((packet.priority, packet.origin), []), packet)

    def lines(self) -> list[Line]:
        return [line for line in list(self._heaps) if self._heads(line)]

    def best(self, is_served: Callable[[Line], bool], min_priority: int) -> Queued | None:
        heads = (p for line in list(self._heaps) if is_served(line) for p in self._heads(line))
        return min(
            (packet for packet in heads if packet.priority >= min_priority),
            key=lambda p: (-p.priority, max(self._served[p.origin], self._floor), p.rank),
            default=None,
        )

    def charge(self, packet: Queued) -> None:
        """An origin that has been quiet starts level with the others, not ahead of them."""
        self._floor = max(self._floor, self._served[packet.origin])
        self._served[packet.origin] = self._floor + packet.size

    def _heads(self, line: Line) -> list[Queued]:
        heaps = self._heaps[line]
        for key, heap in list(heaps.items()):
            while heap and not heap[0].is_waiting:
                heapq.heappop(heap)
            if not heap:
                del heaps[key]
        if not heaps:
            del self._heaps[line]
        return [heap[0] for heap in heaps.values()]
