"""Run the one thread that owns a node's cores and its sockets, which is called the cores' thread.

Each turn ticks the node if that is due, performs the node's effects, and waits for the sockets and
the workers. Whatever blocks this thread stops the whole node, `xfer status` included.
"""

import gc
import resource
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from random import SystemRandom
from typing import TypeVar

from bus import buffers
from bus.clock import Clock
from bus.link.session import LULL_S, Down, Transmit
from bus.link.sockets import Sockets
from bus.timers import Timers
from xfer.base.actions import OnReport, Report, Work
from xfer.base.coroutine_runner import Future
from xfer.base.errors import Unexpected, XferError
from xfer.config.home import Home
from xfer.fs import linux
from xfer.ledger.ledger_store import LedgerStore
from xfer.runtime.node import Node
from xfer.runtime.workers import Workers

_TICK_S = 0.1
_GOODBYE_S = 3.0  # How long last events may take to reach the neighbours.
_REPEAT_BUG_S = 60.0
_BLOCKING_S = 5.0  # Well below the time after which neighbours and `xfer status` give a node up.
_DESCRIPTORS = 65_536

T = TypeVar("T")


class EventLoop:
    """Owns a node with its clock, sockets and workers."""

    def __init__(self, home: Home, on_report: OnReport, on_link_up: Callable[[str], None]) -> None:
        _tune_process()
        self.clock = Clock()
        self._set_clock()
        # Reference counting frees the objects made at start-up, so the cycle collector need not
        # scan them. It is off while they are made, and then they are frozen.
        gc.disable()
        try:
            self.node = Node(
                home=home,
                ledger_store=LedgerStore(home),
                clock=self.clock,
                random=SystemRandom(),
                on_link_up=on_link_up,
                on_unexpected=self.on_unexpected,
            )
        finally:
            gc.freeze()
            gc.enable()
        self.sockets = Sockets(
            name=home.name, key=home.key, clock=self.clock, handler=self.node.links, tcp_info=linux
        )
        self.stopped_by: int | None = None  # The number of the signal.
        self._on_report = on_report
        self._workers = Workers(self.on_unexpected)
        self._quiet_until_s: dict[str, float] = {}  # For each place where a bug was met.
        self._tick_at_s = 0.0
        self._later: Timers[Callable[[], None]] = Timers()
        # What to call when a descriptor becomes readable.
        self.readers: dict[int, Callable[[], None]] = {self._workers.wake_fd: self._workers.report}
        self.after_each_turn: list[Callable[[], None]] = []
        self.from_another_thread = self._workers.hand_over

    def later(self, call: Callable[[], None]) -> None:
        """Make the call once the events of this moment have had time to reach the neighbours."""
        self._later.set(call, self.clock.now_s + _GOODBYE_S)

    def call_blocking(self, call: Callable[[], T], what: str) -> T:
        """Make a call that touches a user's file system, for a caller that cannot use a lane.

        Once the loop runs, this raises if `what` has not answered in a few seconds. The call then
        goes on alone in its thread, so it must be safe for it to finish at any later time.
        """
        if not self._tick_at_s:  # At start-up nothing else is waiting.
            return call()
        outcome: Future[T] = Future()
        work = Work("now", call, outcome.give, outcome.fail)
        finished: SimpleQueue[Callable[[], None]] = SimpleQueue()
        threading.Thread(target=lambda: finished.put(work.perform()), daemon=True).start()
        try:
            finished.get(timeout=_BLOCKING_S)()
        except Empty:
            text = f"{what} has not answered for {_BLOCKING_S:.0f} s. Check the network mounts."
            raise XferError(text) from None
        return outcome.result()

    def stop_on_signals(self) -> None:
        def stop(number: int, _: object) -> None:
            self.stopped_by = number
            signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.

        signal.set_wakeup_fd(self._workers.waker_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGTERM, stop)

    def run(self, is_done: Callable[[], bool], on_tick: Callable[[], None] = lambda: None) -> None:
        """Run until done or stopped by a signal, and then say goodbye to the neighbours.

        Work that is under way gets a few seconds to finish, so a hung mount cannot delay the end.
        """
        self._run(lambda: is_done() or self.stopped_by is not None, on_tick)
        node, deadline_s = self.node, self.clock.now_s + _GOODBYE_S
        node.wind_down()

        def is_quiet() -> bool:
            is_settled = node.bus.is_synced() if self.stopped_by else node.is_flushed()
            return is_settled and not self._workers.is_busy("free", "commit", "spool")

        self._run(lambda: is_quiet() or self.clock.now_s > deadline_s, on_tick)
        if node.bus.is_synced():
            node.ledger_store.save()
        node.links.say_goodbye()
        self._perform()
        self.sockets.shut_down()

    def when_workers_end(self, then: Callable[[], None]) -> None:
        """After `run`, call `then` once no worker is busy. Another thread does the waiting."""

        def wait() -> None:
            self._workers.finish()
            then()

        waiter = threading.Thread(target=wait, name="await workers", daemon=True)
        waiter.start()
        waiter.join(_TICK_S)

    def on_unexpected(self, error: Unexpected) -> None:
        """Log and print a bug that failed one piece of work, at most once a minute for each bug."""
        if self.clock.now_s >= self._quiet_until_s.get(error.place, 0.0):
            self._quiet_until_s[error.place] = self.clock.now_s + _REPEAT_BUG_S
            text = f"{error}. That work has failed, and the rest goes on. Please report this."
            self.node.tell_operator(text)

    def _run(self, is_over: Callable[[], bool], on_tick: Callable[[], None]) -> None:
        while True:
            self.sockets.tick()
            if self.clock.now_s >= self._tick_at_s:
                self._tick_at_s = self.clock.now_s + _TICK_S
                self.node.tick()
                on_tick()
                for call in self._later.take_due(self.clock.now_s):
                    call()
            self._perform()
            for call in self.after_each_turn:
                call()
            if is_over():
                return
            until_tick_s = max(0.001, self._tick_at_s - self.clock.now_s)
            timeout_s = LULL_S if self.node.links.is_busy() else until_tick_s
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
    buffers.on_new_memory[:] = [linux.prefer_huge_pages]
    # A sink keeps a few descriptors for each file that is arriving, and may have many senders.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
