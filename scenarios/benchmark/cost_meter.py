"""Measure one run: its duration, and the processor time and memory of all its processes."""

import os
import resource
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from scenarios.benchmark.common import peak_mib_of, stat_of


class Cost(NamedTuple):
    seconds: float
    processor_s: float
    peak_mib: float  # Of the largest process. 0 if every process ended too soon to be seen.


_parents: dict[int, int] = {}  # Cached, so that each scan of /proc reads only new processes.


def children() -> set[int]:
    living = {int(name) for name in os.listdir("/proc") if name.isdigit()}
    for pid in _parents.keys() - living:
        del _parents[pid]
    for pid in living - _parents.keys():
        with suppress(OSError):
            _parents[pid] = int(stat_of(pid)[1])
    return _children_of(os.getpid())


@contextmanager
def metered(servers: set[int], costs: list[Cost]) -> Iterator[None]:
    """Append to `costs` the cost of the servers, the block's processes, and their descendants."""
    bystanders, peaks, ended = children() - servers, [0.0], threading.Event()

    def look() -> None:
        for pid in _families(children() - bystanders):
            with suppress(OSError):
                peaks.append(peak_mib_of(pid))

    def keep_looking() -> None:
        while not ended.wait(min(0.1, 0.02 + (time.perf_counter() - began) / 10)):
            look()

    for pid in _families(servers):
        with suppress(OSError):
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # Forget the earlier peak.
    before, began = _processor_s(servers), time.perf_counter()
    (scanner := threading.Thread(target=keep_looking)).start()
    try:
        yield
        seconds = time.perf_counter() - began
    finally:
        ended.set()
        scanner.join()
    look()
    # A reading misses a process that is being reaped just then, so take the highest of several.
    after = max(_processor_s(servers) for _ in range(3))
    costs.append(Cost(seconds, after - before, max(peaks)))


def _children_of(pid: int) -> set[int]:
    """Return a process's children, as of the last call of `children`."""
    return {child for child, parent in _parents.items() if parent == pid}


def _families(pids: Iterable[int]) -> Iterator[int]:
    for pid in pids:
        yield pid
        yield from _families(_children_of(pid))


def _processor_s(servers: set[int]) -> float:
    ticks = 0
    for pid in _families(servers):
        with suppress(OSError):
            ticks += sum(map(int, stat_of(pid)[11:15]))  # Its own, and its reaped children's.
    reaped = resource.getrusage(resource.RUSAGE_CHILDREN)
    return ticks / os.sysconf("SC_CLK_TCK") + reaped.ru_utime + reaped.ru_stime
