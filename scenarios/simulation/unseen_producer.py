"""A producer whose open files the origin cannot see: another user, or another machine."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from scenarios.simulation.kernel import Kernel
from scenarios.simulation.layout import ASSUME_CLOSED_S, OUT, Flow
from scenarios.simulation.machine import Machine
from scenarios.simulation.oracle import Oracle
from scenarios.simulation.users import Producer, by_hand

_USER = 1000
_LONGEST_PAUSE_S = ASSUME_CLOSED_S - 8  # Leave room for the timer to fire one long tick late.
# After write-back, the next write to a mapped page changes the file's times again.
_WRITE_BACK_NS = 35 * 10**9


class UnseenProducer(Producer):
    """Keeps files open, and pauses for less than `assume_closed_after` between writes."""

    def __init__(
        self,
        flow: Flow,
        machine: Machine,
        kernel: Kernel,
        oracle: Oracle,
        later: Callable[[float, Callable[[], None]], None],
    ) -> None:
        super().__init__(flow, machine, kernel, oracle)
        self._later = later
        self._is_local = flow.unseen == "another user"
        self._has_events &= self._is_local
        # A watch that keeps its files reads one again only if its times change.
        self._maps_files = flow.frees and self._random.random() < 0.5
        self._stamped_ns: dict[int, int] = {}

    def rewrite(self, path: str | None = None) -> None:
        before = set(self._unfinished.items())
        super().rewrite(path)
        for opened, fd in set(self._unfinished.items()) - before:
            self._pause(opened, fd, writes_left=self._random.randint(1, 3))

    def finish(self) -> None:
        """Do nothing: a timer closes each file, which may be after the faults have stopped."""

    def on_power_loss(self) -> None:
        while self._is_local and self._unfinished:
            os.close(self._unfinished.popitem()[1])

    def _keeps_open(self) -> bool:
        return self._random.random() < 0.3

    def _may_hide_write(self) -> bool:
        """Allow a write that restores the mtime, except in a race with the node.

        Just before the origin's rename, only a lease could reveal such a write. No promise covers
        that here, since the file has by then been unchanged for `assume_closed_after`.
        """
        return not self._oracle.is_racing

    def _pause(self, path: str, fd: int, writes_left: int) -> None:
        pause_s = self._random.choice([1, _LONGEST_PAUSE_S, _LONGEST_PAUSE_S])
        self._later(pause_s, partial(self._go_on, path, fd, writes_left - 1))

    def _go_on(self, path: str, fd: int, writes_left: int) -> None:
        if self._unfinished.get(path) != fd:
            return
        with by_hand(self._kernel, self._machine):
            if self._oracle.was_freed(self._kernel.inode_of(fd)):
                # The oracle checked the file when it was freed.
                os.close(self._unfinished.pop(path))
                return
            if self._maps_files and self._kernel.now_ns < self._stamped_ns[fd] + _WRITE_BACK_NS:
                self._write_through_mapping(path, fd)
            else:
                self._write(path, fd, self._content(300), is_more=True)
                self._hint(Path(OUT, path))
            if writes_left:
                self._pause(path, fd, writes_left)
            else:
                os.close(self._unfinished.pop(path))

    def _write_through_mapping(self, path: str, fd: int) -> None:
        """Write without changing the file's times, and within one packet, so no read is torn."""
        inode = self._kernel.inode_of(fd)
        inode.data = inode.stored = self._content(8) + inode.data[8:]
        self._oracle.wrote(self._flow, path.encode(), inode, inode.data, moves_times=False)

    def _write(self, path: str, fd: int, data: bytes, is_more: bool = False) -> None:
        self._kernel.inode_of(fd).owner = _USER if self._is_local else 0
        self._stamped_ns[fd] = self._kernel.now_ns
        super()._write(path, fd, data, is_more)
