"""Time `xfer send` in turns with rsync over ssh and with `cp`. docs/performance.md has the method.

Needs rsync, ssh and sshd, and 25 GiB free in the work directory. Exits 1 if a target is missed.
"""

import mmap
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from scenarios.nodes import Argument, Node, Receiver, describe
from scenarios.sshd import Sshd

MIB = 1 << 20
MEMORY_TARGET_MIB = 300

Tools = dict[str, Callable[[str], float]]


class Case(NamedTuple):
    title: str
    make: Callable[[Path], None]
    target: float | None  # How many times rsync's speed.


def write_random(file: Path, size: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as opened:
        for start in range(0, size, 16 * MIB):
            opened.write(os.urandom(min(16 * MIB, size - start)))


def make_medium(root: Path) -> None:
    for number in range(256):
        write_random(root / f"{number:03d}.dat", 4 * MIB)


def make_small(root: Path) -> None:
    for number in range(20_000):
        write_random(root / f"{number // 100:03d}" / f"{number}.dat", random.randint(100, 8000))


def make_library(root: Path) -> None:
    skip = shutil.ignore_patterns("site-packages")
    shutil.copytree(Path(os.__file__).parent, root, symlinks=True, ignore=skip)


CASES = {
    "large": Case("One file of 1 GiB", lambda root: write_random(root / "a.dat", 1024 * MIB), 2),
    "medium": Case("256 files of 4 MiB", make_medium, 2),
    "small": Case("20,000 files of 0.1 to 8 kB", make_small, 1),
    "library": Case("Python's standard library", make_library, None),
    "tiny": Case("One file of 1 kB", lambda root: write_random(root / "a.dat", 1000), None),
}


def timed(*commands: Sequence[Argument]) -> float:
    """From a clean start: nothing waits to be written, and the machine's free pages are warm."""
    os.sync()
    with mmap.mmap(-1, 2048 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        pass
    began = time.perf_counter()
    for command in commands:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def tools(source: Path, sender: Node, receiver: Receiver, sshd: Sshd) -> Tools:
    send = sender.command("send", source, "--to", receiver.invitation, "--into")
    rsync: list[Argument] = ["rsync", "-a", "-e", sshd.ssh, source]
    return {
        "xfer": lambda into: timed([*send, into]),
        "rsync": lambda into: timed([*rsync, f"127.0.0.1:{receiver.inbox / into}/"], ["sync"]),
        "cp": lambda into: timed(["cp", "-r", source, receiver.inbox / into], ["sync"]),
    }


def race(source: Path, inbox: Path, rounds: int, tools: Tools) -> dict[str, list[float]]:
    """Each tool copies the source into a new directory of the inbox, whose name it is given."""
    expected = {times: describe(source, times) for times in (True, False)}
    seconds: dict[str, list[float]] = {name: [] for name in tools}
    names = list(tools)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            into = f"{source.name}-{name}-{turn}"
            (inbox / into).mkdir()
            describe(source)  # So that every tool finds it in the page cache.
            seconds[name].append(tools[name](into))
            times = name == "xfer"  # The others keep directories' mtimes less exactly, or not.
            if describe(inbox / into / source.name, times) != expected[times]:
                sys.exit(f"The copy that {name} made of {source} differs.")
            # Only large files go at once: ext4 is slow to make files just after many were deleted.
            for file in (inbox / into).rglob("*"):
                if file.lstat().st_size > MIB:
                    file.unlink()
    return seconds


def row(title: str, seconds: dict[str, list[float]], target: float | None) -> bool:
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    cells = [f"{medians[n]:.2f} ({min(t):.2f} to {max(t):.2f})" for n, t in seconds.items()]
    ratio = medians["rsync"] / medians["xfer"]
    print(f"| {title} | {' | '.join(cells)} | {ratio:.2f} | {target or ''} |", flush=True)
    return ratio >= (target or 0)


def compare(work: Path, cases: Sequence[str], rounds: int) -> bool:
    sender, is_met = Node(work / "summit", "summit"), True
    with Sshd(work / "ssh") as sshd, Receiver(Node(work / "archive"), work / "inbox") as receiver:
        print("| Seconds: median (range) | xfer | rsync, sync | cp, sync | rsync / xfer | Target |")
        print("|---|---|---|---|---|---|")
        for name in cases:
            case, source = CASES[name], work / name
            case.make(source)
            seconds = race(source, receiver.inbox, rounds, tools(source, sender, receiver, sshd))
            is_met &= row(case.title, seconds, case.target)
    return is_met


def peak_mib(process: "subprocess.Popen[str]") -> float:
    """Read from /proc while it lives: getrusage would count what it inherited from us."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024 if "VmHWM:" in status else 0


def memory(work: Path) -> bool:
    source = work / "huge.dat"
    write_random(source, 10 * 1024 * MIB)
    with Receiver(Node(work / "memory-sink"), work / "memory-inbox") as receiver:
        origin_mib = 0.0
        with Node(work / "memory-origin").start(
            "send", source, "--to", receiver.invitation
        ) as send:
            while send.poll() is None:
                origin_mib = max(origin_mib, peak_mib(send))
                time.sleep(0.01)
        sink_mib = peak_mib(receiver.process)
    if send.returncode or describe(receiver.inbox / source.name) != describe(source):
        sys.exit("The 10 GiB file did not arrive whole.")
    print(
        f"\nPeak memory on one file of 10 GiB: send {origin_mib:.0f} MiB, recv {sink_mib:.0f} MiB"
    )
    return max(origin_mib, sink_mib) < MEMORY_TARGET_MIB


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice([*CASES, "memory"]))
@click.option("--rounds", default=7, show_default=True)
@click.option("--work", type=Path, help="A directory on the disk to measure.")
def main(cases: tuple[str, ...], rounds: int, work: Path | None) -> None:
    with tempfile.TemporaryDirectory(prefix="xfer-bench-", dir=work) as scratch:
        raced = [name for name in cases or CASES if name in CASES]
        is_met = not raced or compare(Path(scratch), raced, rounds)
        if not cases or "memory" in cases:
            is_met &= memory(Path(scratch))
    sys.exit(0 if is_met else "A target was missed.")


if __name__ == "__main__":
    main()
