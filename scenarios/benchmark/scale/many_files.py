"""Compare the cost of one send of a million files with that of a tenth as many."""

import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from scenarios.benchmark.common import (
    check,
    digest_of_tree,
    figure_row,
    peak_mib,
    peak_mib_until_exit,
    processor_s,
    start_clean,
    write_many,
)
from scenarios.nodes import Node, Receiver


class _Cost(NamedTuple):
    """The cost of one send. Times are per file."""

    us: float
    sink_own_us: float
    sink_kernel_us: float
    origin_mib: float
    sink_mib: float


def _send(source: Path, count: int, work: Path) -> _Cost:
    """Measure one send between new homes."""
    work.mkdir()
    expected = digest_of_tree(source)
    with Receiver(Node(work / "archive"), work / "in") as receiver:
        start_clean(2560 + count // 200)  # The page cache takes 5 kB for each copy.
        before_s, began = processor_s(receiver.process), time.perf_counter()
        with Node(work / "summit").start("send", source, "--to", receiver.invitation) as send:
            origin_mib = peak_mib_until_exit(send)
        seconds, after_s = time.perf_counter() - began, processor_s(receiver.process)
        sink_mib = peak_mib(receiver.process)
    check(send.returncode == 0, "the copy of a send that failed")
    check(digest_of_tree(receiver.inbox / source.name) == expected, "the copy")
    spent = seconds, after_s[0] - before_s[0], after_s[1] - before_s[1]
    us, own_us, kernel_us = (1e6 * each / count for each in spent)
    return _Cost(us, own_us, kernel_us, origin_mib, sink_mib)


def _grow(work: Path, size: float, per_directory: int, shape: str) -> bool:
    few, many = int(100_000 * size), int(1_000_000 * size)
    # The source is in memory, since a machine that reclaims idle pages would keep the small set in
    # its page cache but not the large one.
    with tempfile.TemporaryDirectory(prefix="xfer-scale-", dir="/dev/shm") as memory:
        source = Path(memory, "data")
        small = _send(write_many(source, range(few), per_directory), few, work / "few")
        large = _send(write_many(source, range(few, many), per_directory), many, work / "many")
    growth = large.us / small.us
    figure = (
        f"{small.us:.0f} to {large.us:.0f} µs: {growth:.2f} times. The sink's processor time: "
        f"{small.sink_own_us:.0f} to {large.sink_own_us:.0f} µs its own, "
        f"{small.sink_kernel_us:.0f} to {large.sink_kernel_us:.0f} µs in the kernel"
    )
    title = f"Time for each file, from {few:,} to {many:,} in {shape}"
    is_linear = figure_row(title, figure, "under 1.3 times", growth < 1.3)
    figure = f"`send` {large.origin_mib:.0f} MiB, `recv` {large.sink_mib:.0f} MiB"
    is_small = max(large.origin_mib, large.sink_mib) < 400
    return figure_row("Peak memory on those", figure, "under 400 MiB", is_small) and is_linear


def tree(work: Path, size: float) -> bool:
    return _grow(work, size, 1000, "directories of 1,000")


def flat(work: Path, size: float) -> bool:
    return _grow(work, size, 1 << 60, "one directory")
