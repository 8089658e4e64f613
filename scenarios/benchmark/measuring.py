"""What the benchmarks share: their data, a fair start, and the turns that tools take."""

import mmap
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from scenarios.nodes import Argument, describe

MIB = 1 << 20

# Each copies the source into the directory that it is given, and returns the seconds taken.
Tools = dict[str, Callable[[Path], float]]


def write_random(file: Path, size: int) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as opened:
        for start in range(0, size, 16 * MIB):
            opened.write(os.urandom(min(16 * MIB, size - start)))
    return file


def timed(*commands: Sequence[Argument]) -> float:
    """From a clean start: nothing waits to be written, and the machine's free pages are warm."""
    os.sync()
    with mmap.mmap(-1, 2560 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        pass
    began = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def race(source: Path, inbox: Path, rounds: int, tools: Tools) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in tools}
    names = list(tools)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            into = inbox / f"{source.name}-{name}-{turn}"
            into.mkdir()
            times = name == "xfer"  # The others keep directories' mtimes less exactly, or not.
            expected = describe(source, times)  # So every tool finds it in the page cache, too.
            seconds[name].append(tools[name](into))
            check(describe(into / source.name, times) == expected, f"the copy that {name} made")
            # Only large files go at once: ext4 is slow to make files just after many were deleted.
            for file in into.rglob("*"):
                if file.lstat().st_size > MIB:
                    file.unlink()
    return seconds


def check(is_same: bool, what: str) -> None:
    if not is_same:
        sys.exit(f"Wrong result: {what} differs from its source.")


def spread(values: Sequence[float], digits: int = 2) -> str:
    middle = statistics.median(values)
    return f"{middle:.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def race_row(title: str, seconds: dict[str, list[float]], target: float | None) -> bool:
    ratio = statistics.median(seconds["rsync"]) / statistics.median(seconds["xfer"])
    cells = [spread(seconds[name]) if name in seconds else "" for name in ("xfer", "rsync", "cp")]
    print(f"| {title} | {' | '.join(cells)} | {ratio:.2f} | {target or ''} |", flush=True)
    return ratio >= (target or 0)


def figure_row(title: str, figure: str, target: str, is_met: bool) -> bool:
    print(f"| {title} | {figure} | {target} |", flush=True)
    return is_met
