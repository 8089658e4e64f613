"""`xfer send` to `xfer recv`: speed, memory and resuming."""

import os
import random
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from scenarios.benchmark.measuring import (
    MIB,
    Tools,
    check,
    figure_row,
    peak_mib,
    peak_mib_until_exit,
    race,
    race_row,
    timed,
    write_random,
)
from scenarios.benchmark.sshd import Sshd
from scenarios.network import wait_until
from scenarios.nodes import Node, Receiver, describe
from scenarios.proxy import UP, Proxy


def _make_medium(root: Path) -> None:
    for number in range(256):
        write_random(root / f"{number:03d}.dat", 4 * MIB)


def _make_small(root: Path) -> None:
    for number in range(20_000):
        write_random(root / f"{number // 100:03d}" / f"{number}.dat", random.randint(100, 8000))


def _make_library(root: Path) -> None:
    skip = shutil.ignore_patterns("site-packages")
    shutil.copytree(Path(os.__file__).parent, root, symlinks=True, ignore=skip)


class Shape(NamedTuple):
    title: str
    make: Callable[[Path], object]
    target: float | None  # How many times rsync's speed.

    def run(self, work: Path, rounds: int) -> bool:
        source, sender = work / "data", Node(work / "summit")
        self.make(source)
        with Sshd(work / "ssh") as sshd, Receiver(Node(work / "archive"), work / "in") as receiver:
            send = sender.command("send", source, "--to", receiver.invitation, "--into")
            tools: Tools = {
                "xfer": lambda into: timed([*send, into.name]),
                "rsync": lambda into: timed(sshd.rsync(source, into), ["sync"]),
                "cp": lambda into: timed(["cp", "-r", source, into], ["sync"]),
            }
            return race_row(self.title, race(source, receiver.inbox, rounds, tools), self.target)


SHAPES = {
    "large": Shape("One file of 1 GiB", lambda root: write_random(root / "a", 1024 * MIB), 2),
    "medium": Shape("256 files of 4 MiB", _make_medium, 2),
    "small": Shape("20,000 files of 0.1 to 8 kB", _make_small, 1),
    "library": Shape("Python's standard library", _make_library, None),
    "tiny": Shape("One file of 1 kB", lambda root: write_random(root / "a", 1000), None),
}


def memory(work: Path, rounds: int) -> bool:
    source = write_random(work / "a", 10 * 1024 * MIB)
    with Receiver(Node(work / "archive"), work / "in") as receiver:
        with Node(work / "summit").start("send", source, "--to", receiver.invitation) as send:
            origin_mib = peak_mib_until_exit(send)
        sink_mib = peak_mib(receiver.process)
    check(describe(receiver.inbox / "a") == describe(source), "the 10 GiB file")
    figure = f"`send` {origin_mib:.0f} MiB, `recv` {sink_mib:.0f} MiB"
    is_met = max(origin_mib, sink_mib) < 300
    return figure_row("Peak memory on one file of 10 GiB", figure, "under 300 MiB", is_met)


def resume(work: Path, rounds: int) -> bool:
    size, again = 2048 * MIB, {}
    source, sender = write_random(work / "a", size), Node(work / "summit")
    with Receiver(Node(work / "archive"), work / "in") as receiver:
        for victim in ("send", "recv"):
            with closing(Proxy(receiver.port)) as proxy:
                target = receiver.invitation.replace(f":{receiver.port}/", f":{proxy.port}/")
                send = ("send", source, "--to", target, "--into", victim)
                with sender.start(*send, "--timeout", "2s") as first:
                    wait_until(lambda: proxy.passed[UP] > size // 2)
                    first.kill() if victim == "send" else receiver.kill()
                if victim == "recv":
                    receiver.start()
                sender.run(*send).check_returncode()
                again[victim] = (proxy.passed[UP] - size) / MIB
            check(describe(receiver.inbox / victim / "a") == describe(source), "the resumed file")
    figure = ", ".join(f"{mib:.0f} MiB if `{victim}` is killed" for victim, mib in again.items())
    title = "Sent again after kill -9 halfway through 2 GiB"
    return figure_row(title, figure, "at most 128 MiB", max(again.values()) <= 128)
