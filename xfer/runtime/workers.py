"""Run blocking work in threads, one set for each lane, and bring the results back to the cores."""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from xfer.base.actions import OnUnexpected, Work
from xfer.base.worker_lanes import Lane, LaneKind, lane_kind

_HALF_THE_CORES = (os.cpu_count() or 1) // 2
# Direct writes wait for the disk, which does best with several at once. Writers also check digests.
_WRITERS = max(3, min(_HALF_THE_CORES, 16))
_PARTITIONS = max(2, min(_HALF_THE_CORES, 12))  # An origin packs only twelve full packets ahead.
_IDLE_S = 5.0  # After this, a keyed lane's threads end. Each send has lanes of its own.

_Result = list[Callable[[], None]]  # Empty until the work is done.
_Queue = SimpleQueue[tuple[Work[Any], _Result] | None]  # None ends the thread that takes it.


class _LaneThreads:
    """The threads of one lane, and the work whose results the cores have yet to be given."""

    def __init__(self) -> None:
        self.queues: dict[int, _Queue] = {}  # By partition.
        self.threads: dict[threading.Thread, _Queue] = {}
        self.results: deque[_Result] = deque()  # In the order in which they must be reported.

    def end(self) -> None:
        for queue in self.threads.values():
            queue.put(None)


class Workers:
    """Runs `Work` in its lane, and calls back on the cores' thread when that calls `report`."""

    def __init__(self, on_unexpected: OnUnexpected | None = None) -> None:
        self._on_unexpected = on_unexpected
        self._lanes: dict[Lane, _LaneThreads] = defaultdict(_LaneThreads)
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.wake_fd, self.waker_fd = os.pipe()
        os.set_blocking(self.wake_fd, False)
        os.set_blocking(self.waker_fd, False)

    def submit(self, work: Work[Any]) -> None:
        lane, partition = self._lanes[work.lane], work.partition % _PARTITIONS
        if partition not in lane.queues:
            kind = lane_kind(work.lane)
            queue = lane.queues[partition] = SimpleQueue()
            for _ in range(_WRITERS if kind == "write" else 1):
                # Any work may be cut off at any point, as by kill -9, so exit waits for none.
                run = partial(self._run, work.lane, queue)
                thread = threading.Thread(target=run, name=kind, daemon=True)
                thread.start()
                lane.threads[thread] = queue
        lane.results.append([])
        lane.queues[partition].put((work, lane.results[-1]))

    def is_busy(self, *kinds: LaneKind) -> bool:
        return any(lane.results for name, lane in self._lanes.items() if lane_kind(name) in kinds)

    def finish(self) -> None:
        """Wait until all submitted work is done, and end the threads. No result is reported."""
        for lane in self._lanes.values():
            lane.end()
            for thread in lane.threads:
                thread.join()

    def hand_over(self, call: Callable[[], None]) -> None:
        """From any thread: have the cores' thread make this call."""
        self._calls.put(call)
        with suppress(BlockingIOError):
            os.write(self.waker_fd, b"\0")

    def report(self) -> None:
        """Hand the cores what has been done."""
        with suppress(BlockingIOError):
            os.read(self.wake_fd, 1 << 16)
        while not self._calls.empty():
            self._calls.get()()

    def _run(self, lane: Lane, queue: _Queue) -> None:
        while item := self._next_work(lane, queue):
            work, result = item
            then = work.perform(self._on_unexpected)
            self.hand_over(partial(self._on_done, lane, result, then))
            del item, work, result, then  # They may hold a buffer.

    def _next_work(self, lane: Lane, queue: _Queue) -> tuple[Work[Any], _Result] | None:
        while True:
            try:
                return queue.get(timeout=None if isinstance(lane, str) else _IDLE_S)
            except Empty:
                # Only the cores' thread can be sure that no work is about to be submitted.
                self.hand_over(partial(self._end_if_idle, lane))

    def _end_if_idle(self, lane: Lane) -> None:
        if lane in self._lanes and not self._lanes[lane].results:
            self._lanes.pop(lane).end()

    def _on_done(self, lane: Lane, result: _Result, then: Callable[[], None]) -> None:
        results = self._lanes[lane].results
        # Writes are reported as they finish, so each takes the first place in the order.
        (results[0] if lane_kind(lane) == "write" else result).append(then)
        while results and results[0]:
            results.popleft().pop()()
