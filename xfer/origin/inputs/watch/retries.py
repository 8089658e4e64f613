"""The originals of a watch that have failed. Each rests, for longer each time."""

import heapq

from msgspec import Struct

from bus.clock import Clock
from xfer.formats.events import Failed
from xfer.origin.originals import Original

FIRST_RETRY_S, _LONGEST_RETRY_S = 2.0, 600.0


class Failure(Struct):
    due_s: float  # 0 once its rest is over.
    delay_s: float
    event: Failed
    failed_ns: int


class Retries:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.failures: dict[bytes, Failure] = {}
        self._times: list[tuple[float, bytes]] = []  # A heap.

    def is_news(self, failure: Failed) -> bool:
        last = self.failures.get(failure.source)
        return last is None or last.event.reason != failure.reason

    def add(self, failure: Failed) -> None:
        last = self.failures.get(failure.source)
        delay_s = min(2 * last.delay_s, _LONGEST_RETRY_S) if last else FIRST_RETRY_S
        due_s, now_ns = self._clock.now_s + delay_s, self._clock.utc_us * 1000
        self.failures[failure.source] = Failure(due_s, delay_s, failure, now_ns)
        heapq.heappush(self._times, (due_s, failure.source))

    def is_resting(self, source: bytes) -> bool:
        failure = self.failures.get(source)
        return bool(failure and failure.due_s)

    def holds_back(self, original: Original) -> bool:
        """Called by a worker too. A change ends the rest."""
        failure = self.failures.get(original.source)
        return bool(failure and failure.due_s and original.status.st_ctime_ns <= failure.failed_ns)

    def take_due(self) -> list[bytes]:
        due, now_s = [], self._clock.now_s
        while self._times and self._times[0][0] <= now_s:
            _, source = heapq.heappop(self._times)
            if (failure := self.failures.get(source)) and 0 < failure.due_s <= now_s:
                failure.due_s = 0.0
                due.append(source)
        return due

    def prune(self) -> None:
        self.failures = {source: each for source, each in self.failures.items() if each.due_s}
