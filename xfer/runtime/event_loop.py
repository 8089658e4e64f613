"""The one thread that owns a node's cores and its sockets."""

import gc
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from random import SystemRandom

from bus.clock import Clock
from bus.link.session import LULL_S, Down, Transmit
from bus.link.sockets import Sockets
from xfer.base.actions import Report
from xfer.base.errors import Unexpected
from xfer.config.home import Home
from xfer.formats.events import Noted
from xfer.fs import linux
from xfer.ledger.ledger_store import LedgerStore
from xfer.runtime.node import Node
from xfer.runtime.workers import Workers

_TICK_S = 0.1
_FAREWELL_S = 3.0
_REPEAT_BUG_S = 60.0
_DESCRIPTORS = 65_536


class EventLoop:
    def __init__(self, home: Home, on_report: Callable[[Report], None]) -> None:
        _tune_process()
        self.clock = Clock()
        self._set_clock()
        with _out_of_the_collectors_sight():
            self.ledger_store = LedgerStore(home)
            self.node = Node(home, self.ledger_store, self.clock, SystemRandom())
        self.sockets = Sockets(
            name=home.name, key=home.key, clock=self.clock, handler=self.node.links, tcp_info=linux
        )
        self.stopped_by: int | None = None
        self._on_report = on_report
        self._workers = Workers(self.on_unexpected)
        self.node.on_unexpected = self.on_unexpected
        self._quiet_until_s: dict[str, float] = {}  # For each place where a bug was met.
        self._tick_at_s = 0.0
        self._later: deque[tuple[float, Callable[[], None]]] = deque()
        self.readers: dict[int, Callable[[], None]] = {self._workers.wake_fd: self._workers.report}
        self.after_each_turn: list[Callable[[], None]] = []
        self.from_another_thread = self._workers.hand_over

    def later(self, call: Callable[[], None]) -> None:
        self._later.append((self.clock.now_s + _FAREWELL_S, call))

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
            is_settled = node.bus.is_synced() if self.stopped_by else node.is_flushed()
            return is_settled and not self._workers.is_busy("free", "commit", "spool")

        self._run(lambda: is_quiet() or self.clock.now_s > deadline_s, on_tick)
        if node.bus.is_synced():
            self.ledger_store.save()
        node.links.say_goodbye()
        self._perform()
        self.sockets.shut_down()

    def when_workers_end(self, then: Callable[[], None]) -> None:
        """For after `run`. If a worker is still busy, another thread makes the call later."""

        def wait() -> None:
            self._workers.finish()
            then()

        waiter = threading.Thread(target=wait, name="farewell", daemon=True)
        waiter.start()
        waiter.join(_TICK_S)

    def on_unexpected(self, error: Unexpected) -> None:
        """Log and print a bug that failed one piece of work. Retries repeat it only so often."""
        if self.clock.now_s >= self._quiet_until_s.get(error.place, 0.0):
            self._quiet_until_s[error.place] = self.clock.now_s + _REPEAT_BUG_S
            text = f"{error}. That work has failed, and the rest goes on. Please report this."
            self.node.note(Noted(text))
            self.node.emit(Report("note", text))

    def _run(self, is_over: Callable[[], bool], on_tick: Callable[[], None]) -> None:
        while True:
            self.sockets.tick()
            if self.clock.now_s >= self._tick_at_s:
                self._tick_at_s = self.clock.now_s + _TICK_S
                self.node.tick()
                on_tick()
                while self._later and self._later[0][0] <= self.clock.now_s:
                    self._later.popleft()[1]()
            self._perform()
            for call in self.after_each_turn:
                call()
            if is_over():
                return
            timeout_s = (
                LULL_S
                if self.node.links.is_busy()
                else max(0.001, self._tick_at_s - self.clock.now_s)
            )
            ready = self.sockets.wait(self.readers, timeout_s)
            self._set_clock()
            self.sockets.read(ready, len(self.node.links.sessions))
            for fd in ready:
                if isinstance(fd, int) and fd in self.readers:
                    self.readers[fd]()

    def _perform(self) -> None:
        while effects := self.node.drain():
            for effect in effects:
                match effect:
                    case Transmit(link, frames):
                        self.sockets.send(link, frames)
                    case Down(link, mismatch=mismatch):
                        self.sockets.close(link, is_mismatched=mismatch is not None)
                    case Report():
                        self._on_report(effect)
                    case _:
                        self._workers.submit(effect)

    def _set_clock(self) -> None:
        self.clock.now_s = time.monotonic()
        self.clock.utc_us = time.time_ns() // 1000


def _tune_process() -> None:
    linux.keep_freed_memory()
    # A sink keeps a few descriptors for each file that is arriving, and may have many senders.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


@contextmanager
def _out_of_the_collectors_sight() -> Iterator[None]:
    """It need never look at what the imports and the ledger made. Those die by their counts."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
