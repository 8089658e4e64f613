"""Measure homes with a long history: a thousand sends, or a million files and a long queue."""

import os
import signal
import statistics
import time
from pathlib import Path

from scenarios.benchmark.common import (
    check,
    check_copies,
    check_watched,
    figure_row,
    start_clean,
    write_many,
    write_random,
)
from scenarios.benchmark.scale.idle_watch import await_idle
from scenarios.network import Network, configurations, wait_until
from scenarios.nodes import Node, Receiver, describe

_PAIRS = 11
_STOPS = {"kill -9": signal.SIGKILL, "a clean stop": signal.SIGTERM}

# Added to the network "two-sinks". Each growing file is a shipment of its own, and one packet.
_WATCHES = """
[[watch]]
dir = "backlog"
to = ["mirror"]
growing = ["*"]

[[watch]]
dir = "urgent"
to = ["archive"]
settle = "0s"
priority = 9
"""
_INBOX = """
[[inbox]]
dir = "in"
from = ["summit"]
"""


def sends(work: Path, size: float) -> bool:
    count, numbers = int(1000 * size), iter(range(10**9))

    def send(home: str, receiver: Receiver) -> float:
        file = write_random(work / "data" / str(next(numbers)), 1000)
        began = time.perf_counter()
        Node(work / home).run("send", file, "--to", receiver.invitation).check_returncode()
        seconds = time.perf_counter() - began
        check(describe(receiver.inbox / file.name) == describe(file), "a small file")
        return seconds

    with (
        Receiver(Node(work / "old-sink"), work / "old-in") as old,
        Receiver(Node(work / "new-sink"), work / "new-in") as new,
    ):
        for home, receiver, nth in ("old", old, count), ("new", new, 10):
            for _ in range(nth - 1 - _PAIRS // 2):
                send(home, receiver)
        # Alternate the two, so that a change in the machine's load affects both.
        pairs = [(send("new", new), send("old", old)) for _ in range(_PAIRS)]
    early_ms, late_ms = (1000 * statistics.median(each) for each in zip(*pairs, strict=True))
    figure = f"{late_ms:.0f} ms against {early_ms:.0f} ms: {late_ms / early_ms:.2f} times"
    title = f"Send number {count:,} from a home, against the tenth"
    return figure_row(title, figure, "under 1.1 times", late_ms < 1.1 * early_ms)


def restart(work: Path, size: float) -> bool:
    """Time a restart of `base`, which has received a million files and has a long queue.

    It relays to a mirror that is down and to an archive that is up.
    """
    packets = int(100_000 * size)
    with Network(work, _texts()) as network:
        source = write_many(work / "data", range(packets))
        network.start("archive", "summit", "base")
        for turn in range(10):
            send = ("send", source, "--to", "base", "--into", str(turn))
            network.nodes["summit"].run(*send).check_returncode()
        check_copies(source, *work.glob("base/in/*/data"))
        source = source.rename(work / "summit/backlog/data")
        queue = work / "base/queue/mirror"
        wait_until(queue.exists)
        _await_queue(network, queue, packets)
        seconds = {how: _restart(network, number) for how, number in _STOPS.items()}
        check(len(os.listdir(queue)) == packets, "the queue")
        network.start("mirror")
        _await_queue(network, queue, 0)
    check_watched(source, work / "mirror/in/data")
    figure = ", ".join(f"{each:.1f} s after {how}" for how, each in seconds.items())
    title = f"A node with {10 * packets:,} files delivered and {packets:,} packets queued serves"
    return figure_row(title, figure, "within 3 s", max(seconds.values()) <= 3)


def _texts() -> dict[str, str]:
    """Configure `base` to dial all its links, so that no neighbour's redial delay is measured."""
    texts, address = configurations("two-sinks"), 'address = "127.0.0.1:7001"\n'
    summit = texts["summit"].partition("[[watch]]")[0].replace(address, "")
    texts["summit"] = 'listen = "127.0.0.1:7004"\n' + summit + _WATCHES
    dialled = '[peers.summit]\naddress = "127.0.0.1:7004"'
    texts["base"] = texts["base"].replace("[peers.summit]", dialled) + _INBOX
    return texts


def _await_queue(network: Network, queue: Path, packets: int) -> None:
    def has_settled() -> bool:
        await_idle(*network.processes.values())
        return len(os.listdir(queue)) == packets

    wait_until(has_settled, 1800)


def _restart(network: Network, how: signal.Signals) -> float:
    """Return the seconds from the start of `base` until an urgent file has come through it."""
    network.stop("base", how)
    name = os.urandom(4).hex()
    draft, copy = write_random(network.root / name, 100_000), network.root / "archive/in" / name
    expected = describe(draft)
    start_clean()
    began = time.perf_counter()
    network.start("base")
    draft.rename(network.root / "summit/urgent" / name)
    wait_until(copy.exists, 600)
    seconds = time.perf_counter() - began
    check(describe(copy) == expected, "the urgent file")
    await_idle(*network.processes.values())
    return seconds
