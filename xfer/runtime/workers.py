"""The worker threads, one set for each lane, and the way their results come back."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from xfer.actions import Lane, Work

# A direct write waits for the disk, which does best with several. They also check the digests.
_THREADS = {"write": max(3, min((os.cpu_count() or 1) // 2, 16))}


class Workers:
    def __init__(self) -> None:
        self._queues: dict[Lane, SimpleQueue[Work[Any]]] = {}
        self._results: SimpleQueue[tuple[Lane, Callable[[], None]]] = SimpleQueue()
        self._pending: Counter[Lane] = Counter()
        self.wake_fd, self.waker_fd = os.pipe()
        os.set_blocking(self.wake_fd, False)
        os.set_blocking(self.waker_fd, False)

    def submit(self, work: Work[Any]) -> None:
        if work.lane not in self._queues:
            queue = self._queues[work.lane] = SimpleQueue()
            for _ in range(_THREADS.get(work.lane, 1)):
                # Any work may be cut off at any point, as by kill -9, so exit waits for none.
                threading.Thread(
                    target=self._run, args=(queue,), name=work.lane, daemon=True
                ).start()
        self._pending[work.lane] += 1
        self._queues[work.lane].put(work)

    def is_busy(self, *lanes: Lane) -> bool:
        return any(self._pending[lane] for lane in lanes)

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
            self._pending[lane] -= 1
            then()

    def _run(self, queue: SimpleQueue[Work[Any]]) -> None:
        while True:
            work = queue.get()
            self.hand_over(work.perform(), work.lane)
            del work  # It may hold a buffer.
