"""Benchmarks of commands that need no standing node: start-up time, and resuming a send."""

import statistics
import subprocess
import time
from contextlib import closing
from pathlib import Path

from scenarios.benchmark.common import MIB, Row, check, spread, write_random
from scenarios.network import wait_until
from scenarios.nodes import XFER, Node, Receiver, describe
from scenarios.proxy import UP, Proxy


def start_up(work: Path, rounds: int, factor: float) -> Row:
    times_ms = []
    for _ in range(7 * rounds):
        began = time.perf_counter()
        subprocess.run([XFER, "--help"], check=True, stdout=subprocess.DEVNULL)
        times_ms.append(1000 * (time.perf_counter() - began))
    figure, is_met = f"{spread(times_ms, 0)} ms", statistics.median(times_ms) < 80
    return Row("start-up", "`xfer --help`", figure, target="under 80 ms", is_met=is_met)


def resume(work: Path, rounds: int, factor: float) -> Row:
    size, again = int(2048 * MIB * factor), {}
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
    title = "sent again after kill -9 halfway through 2 GiB"
    return Row(title, "xfer", figure, target="at most 128 MiB", is_met=max(again.values()) <= 128)
