"""Measure the CPU use of an idle node, which only watches files that it has shipped."""

import subprocess
import time
from pathlib import Path

from scenarios.benchmark.common import check_watched, figure_row, processor_s, write_many
from scenarios.network import Network, configurations, wait_until

_STEP_S = 0.5
_BUSY_SHARE = 0.1
_LONGEST_S = 700  # A watch scans at least every ten minutes.


def is_busy(*processes: "subprocess.Popen[str]") -> bool:
    """Sample the processes' CPU time for half a second, and say whether they are working."""
    before_s = sum(sum(processor_s(process)) for process in processes)
    time.sleep(_STEP_S)
    after_s = sum(sum(processor_s(process)) for process in processes)
    return after_s - before_s >= _BUSY_SHARE * _STEP_S


def await_idle(*processes: "subprocess.Popen[str]", steps: int = 4) -> None:
    wait_until(lambda: not any(is_busy(*processes) for _ in range(steps)), _LONGEST_S)


def idle(work: Path, size: float) -> bool:
    count, texts = int(100_000 * size), configurations("single-hop")
    texts["summit"] = texts["summit"].replace('after = "delete"', 'after = "keep"')
    with Network(work, texts) as network:
        source = write_many(work / "summit/out/data", range(count))
        network.start()
        while len(network.files("archive/in")) < count:
            await_idle(*network.processes.values())
        # A restarted node scans at once. Measure from then, over one whole pause and the next scan.
        network.stop("summit")
        network.start("summit")
        summit = network.processes["summit"]
        await_idle(summit)
        began, before_s = time.perf_counter(), sum(processor_s(summit))
        wait_until(lambda: is_busy(summit), _LONGEST_S)
        await_idle(summit, steps=1)
        ended, after_s = time.perf_counter(), sum(processor_s(summit))
    check_watched(source, work / "archive/in/data")
    share = (after_s - before_s) / (ended - began)
    figure = f"{share:.1%} of a core, over a pause and a scan: {ended - began:.0f} s"
    return figure_row(f"An idle watch of {count:,} files", figure, "under 2%", share < 0.02)
