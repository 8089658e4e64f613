"""The one thread that owns a node's cores and its sockets."""

import gc
import signal
import time
from collections.abc import Callable
from random import SystemRandom

from bus import buffers
from bus.clock import Clock
from bus.link.session import Down, Transmit
from bus.link.sockets import Sockets
from xfer import linux
from xfer.actions import Report
from xfer.home import Home
from xfer.ledger.keeper import Keeper
from xfer.node import Node
from xfer.runtime.workers import Workers
from xfer.spool.stores import MemoryStore

_TICK_S = 0.1
_FAREWELL_S = 3.0


class Loop:
    def __init__(self, home: Home, on_report: Callable[[Report], None]) -> None:
        home.lock()
        _tune_process()
        self.clock = Clock()
        self._set_clock()
        self.peers = home.peers()
        self.keeper = Keeper(home)
        self.node = Node(home, self.peers, self.keeper, MemoryStore(), self.clock, SystemRandom())
        self.sockets = Sockets(home.name, home.key, self.clock)
        self.stopped_by: int | None = None
        self._on_report = on_report
        self._workers = Workers()
        self._tick_at_s = 0.0

    def stop_on_signals(self) -> None:
        def stop(number: int, _: object) -> None:
            self.stopped_by = number
            signal.signal(number, signal.SIG_DFL)  # A second one ends us at once.

        signal.set_wakeup_fd(self._workers.waker_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)

    def run(self, is_done: Callable[[], bool], on_tick: Callable[[], None] = lambda: None) -> None:
        """Run until done or stopped by a signal, and then take leave of the neighbours."""
        self._run(lambda: is_done() or self.stopped_by is not None, on_tick)
        node, deadline_s = self.node, self.clock.now_s + _FAREWELL_S
        node.wind_down()

        def is_quiet() -> bool:
            is_settled = node.is_synced() if self.stopped_by else node.is_flushed()
            return is_settled and not self._workers.is_busy("free", "commit")

        self._run(lambda: is_quiet() or self.clock.now_s > deadline_s, on_tick)
        if node.is_synced():
            self.keeper.save()
        node.say_goodbye()
        self._perform()
        self.sockets.shut_down()

    def _run(self, is_over: Callable[[], bool], on_tick: Callable[[], None]) -> None:
        while True:
            self.sockets.tick(self.node)
            if self.clock.now_s >= self._tick_at_s:
                self._tick_at_s = self.clock.now_s + _TICK_S
                self.node.tick()
                on_tick()
            self._perform()
            if is_over():
                return
            timeout_s = max(0.001, self._tick_at_s - self.clock.now_s)
            ready = self.sockets.wait(self._workers.wake_fd, timeout_s)
            self._set_clock()
            self.sockets.read(ready, self.node)
            if self._workers.wake_fd in ready:
                self._workers.report()

    def _perform(self) -> None:
        while effects := self.node.drain():
            for effect in effects:
                match effect:
                    case Transmit(link, frames):
                        self.sockets.send(link, frames, self.node)
                    case Down(link):
                        self.sockets.close(link)
                    case Report():
                        self._on_report(effect)
                    case _:
                        self._workers.submit(effect)

    def _set_clock(self) -> None:
        self.clock.now_s = time.monotonic()
        self.clock.utc_us = time.time_ns() // 1000


def _tune_process() -> None:
    linux.schedule_as_batch()
    linux.keep_freed_memory()
    buffers.on_new_memory[:] = [linux.prefer_huge_pages]
    gc.freeze()  # The collector need never look at what the imports made.
