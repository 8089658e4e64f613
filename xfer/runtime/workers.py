"""The worker threads, one set for each lane, and the way their results come back."""

import os
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from xfer.base.actions import OnUnexpected, Work
from xfer.base.lanes import Lane, LaneKind, kind_of

_HALF_THE_CORES = (os.cpu_count() or 1) // 2
# A direct write waits for the disk, which does best with several. They also check the digests.
_WRITERS = max(3, min(_HALF_THE_CORES, 16))
_PARTITIONS = max(2, min(_HALF_THE_CORES, 12))  # An origin packs only twelve full packets ahead.

_Result = list[Callable[[], None]]  # Empty until the work is done.
_Queue = SimpleQueue[tuple[Work[Any], _Result] | None]  # None ends the thread that takes it.


class Workers:
    def __init__(self, on_unexpected: OnUnexpected | None = None) -> None:
        self._on_unexpected = on_unexpected
        self._queues: dict[tuple[Lane, int], _Queue] = {}
        self._threads: list[tuple[threading.Thread, _Queue]] = []
        self._in_order: defaultdict[Lane, deque[_Result]] = defaultdict(deque)
        self._results: SimpleQueue[tuple[Lane, Callable[[], None]]] = SimpleQueue()
        self._pending: Counter[LaneKind] = Counter()
        self.wake_fd, self.waker_fd = os.pipe()
        os.set_blocking(self.wake_fd, False)
        os.set_blocking(self.waker_fd, False)

    def submit(self, work: Work[Any]) -> None:
        kind = kind_of(work.lane)
        key = (work.lane, work.partition % _PARTITIONS)
        if key not in self._queues:
            queue = self._queues[key] = SimpleQueue()
            for _ in range(_WRITERS if kind == "write" else 1):
                # Any work may be cut off at any point, as by kill -9, so exit waits for none.
                thread = threading.Thread(target=self._run, args=(queue,), name=kind, daemon=True)
                thread.start()
                self._threads.append((thread, queue))
        self._pending[kind] += 1
        result: _Result = []
        if kind != "write":
            self._in_order[work.lane].append(result)
        self._queues[key].put((work, result))

    def is_busy(self, *kinds: LaneKind) -> bool:
        return any(self._pending[kind] for kind in kinds)

    def finish(self) -> None:
        """Wait until all submitted work is done, and end the threads. No result is reported."""
        for _, queue in self._threads:
            queue.put(None)
        for thread, _ in self._threads:
            thread.join()

    def hand_over(self, call: Callable[[], None], lane: Lane = "now") -> None:
        """From any thread: have the cores' thread make this call."""
        self._results.put((lane, call))
        with suppress(BlockingIOError):
            os.write(self.waker_fd, b"\0")

    def report(self) -> None:
        """Hand the cores what has been done."""
        with suppress(BlockingIOError):
            os.read(self.wake_fd, 1 << 16)
        while not self._results.empty():
            lane, then = self._results.get()
            self._pending[kind_of(lane)] -= 1
            then()

    def _run(self, queue: _Queue) -> None:
        while item := queue.get():
            work, result = item
            then = work.perform(self._on_unexpected)
            self.hand_over(partial(self._on_done, work.lane, result, then), work.lane)
            del item, work, result, then  # They may hold a buffer.

    def _on_done(self, lane: Lane, result: _Result, then: Callable[[], None]) -> None:
        if kind_of(lane) == "write":
            then()
            return
        result.append(then)
        waiting = self._in_order[lane]
        while waiting and waiting[0]:
            waiting.popleft().pop()()
