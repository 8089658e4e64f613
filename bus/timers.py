"""Timers for the cores, which have no threads and are told the time by their `tick`."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

_STALE_ENTRIES_ALLOWED = 1024


class Timers(Generic[K]):
    """Holds one due time for each key. A tick costs nothing for the keys that are not yet due."""

    def __init__(self) -> None:
        self._entries: dict[K, tuple[float, int, K]] = {}
        # The heap also holds entries that were replaced or cancelled. They are skipped when due.
        self._heap: list[tuple[float, int, K]] = []
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def due_s(self, key: K) -> float:
        """When the key is due, or infinity if it has no timer."""
        entry = self._entries.get(key)
        return entry[0] if entry else math.inf

    def set(self, key: K, due_s: float) -> None:
        """Start the key's timer, in place of any that it had."""
        entry = self._entries[key] = due_s, next(self._serials), key
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + _STALE_ENTRIES_ALLOWED:
            self._heap = list(self._entries.values())
            heapq.heapify(self._heap)

    def cancel(self, key: K) -> None:
        self._entries.pop(key, None)

    def is_due(self, now_s: float) -> bool:
        """Whether any key is due."""
        heap = self._heap
        while heap and heap[0][0] <= now_s:
            if self._entries.get(heap[0][2]) is heap[0]:
                return True
            heapq.heappop(heap)
        return False

    def take_due(self, now_s: float, most: float = math.inf) -> list[K]:
        """Remove and return the due keys: earliest first, and then in the order they were set."""
        due: list[K] = []
        while len(due) < most and self.is_due(now_s):
            key = heapq.heappop(self._heap)[2]
            del self._entries[key]
            due.append(key)
        return due
