"""Standing nodes: a relay, two routes, thin links, and the delay from a watch to an inbox."""

import os
import statistics
import time
from pathlib import Path

from scenarios.benchmark.measuring import (
    MIB,
    Tools,
    check,
    figure_row,
    race,
    race_row,
    spread,
    timed,
    write_random,
)
from scenarios.benchmark.sshd import Sshd
from scenarios.network import Network, configurations, wait_until
from scenarios.nodes import describe
from scenarios.proxy import UP


def _one_relay(work: Path) -> Network:
    """summit > north > archive, with no cap."""
    texts = configurations("two-routes")
    del texts["south"]
    for name, text in texts.items():
        tables = [table for table in text.split("\n\n") if not table.startswith("[peers.south]")]
        texts[name] = "\n\n".join(tables).replace(', "south"', "").replace('rate = "20M"', "")
    return Network(work, texts)


def _start(network: Network, links: int) -> None:
    network.start()
    wait_until(
        lambda: sum(network.said(name).count("linked") for name in network.nodes) == 2 * links
    )
    time.sleep(1)


def _deliver(network: Network, size: int, watch: str = "out") -> float:
    """Seconds from a file's rename into a watch until it shows in the archive's inbox."""
    name = os.urandom(4).hex()
    draft, copy = write_random(network.root / name, size), network.root / "archive/in" / name
    expected = describe(draft)
    os.sync()
    began = time.perf_counter()
    draft.rename(network.root / "summit" / watch / name)
    while not copy.exists():
        check(time.perf_counter() - began < 600, "a file that never came")
        time.sleep(0.001)
    seconds = time.perf_counter() - began
    check(describe(copy) == expected, "a watched file")
    copy.unlink()
    return seconds


def relay(work: Path, rounds: int) -> bool:
    source = write_random(work / "data/a", 1024 * MIB).parent
    with _one_relay(work) as network, Sshd(work / "ssh") as sshd:
        _start(network, 2)
        send = network.nodes["summit"].command("send", source, "--to", "archive", "--into")

        def two_rsyncs(into: Path) -> float:
            (halfway := into / "halfway").mkdir()
            return timed(sshd.rsync(source, halfway), sshd.rsync(halfway / "data", into), ["sync"])

        tools: Tools = {"xfer": lambda into: timed([*send, into.name]), "rsync": two_rsyncs}
        seconds = race(source, work / "archive/in", rounds, tools)
    return race_row("1 GiB through one relay; rsync twice", seconds, 2)


def latency(work: Path, rounds: int) -> bool:
    with _one_relay(work) as network:
        _start(network, 2)
        delays_ms = []
        for _ in range(51):
            delays_ms.append(1000 * _deliver(network, 100_000))
            time.sleep(0.1)
    title = "From a rename into a watch to an inbox two hops away, 100 kB"
    is_met = statistics.median(delays_ms) < 100
    return figure_row(title, f"{spread(delays_ms, 0)} ms", "under 100 ms", is_met)


def routes(work: Path, rounds: int) -> bool:
    with Network(work, configurations("two-routes")) as network:
        _start(network, 4)
        rate = 1024 * MIB / _deliver(network, 1024 * MIB) / 1e6
    title = "One file of 1 GiB over routes capped at 20 and 40 MB/s"
    return figure_row(title, f"{rate:.1f} MB/s", "54 MB/s or more", rate >= 54)


def urgent(work: Path, rounds: int) -> bool:
    texts = configurations("single-hop")
    texts["summit"] += '[[watch]]\ndir = "urgent"\nto = "archive"\nsettle = "0s"\npriority = 9\n'
    with Network(work, texts) as network:
        proxy = network.proxy("summit", 7001, bytes_per_s=1e6)
        for number in range(10):
            write_random(work / f"summit/out/{number}", 10**9)
        network.start()
        wait_until(lambda: proxy.passed[UP] > 2e6)
        seconds = []
        for _ in range(rounds):
            seconds.append(_deliver(network, 100_000, "urgent"))
            time.sleep(1)
    title = "An urgent 100 kB on a 1 MB/s link with 10 GB waiting"
    return figure_row(title, f"{spread(seconds)} s", "within 2 s", max(seconds) <= 2)


def flapping(work: Path, rounds: int) -> bool:
    size, texts = 5_000_000, configurations("single-hop")
    texts["summit"] = texts["summit"].replace('settle = "1s"\n', "")
    with Network(work, texts) as network:
        proxy, cuts = network.proxy("summit", 7001, bytes_per_s=32_000), 0
        expected, copy = describe(write_random(work / "summit/out/a", size)), work / "archive/in/a"
        network.start()
        began = time.monotonic()
        while not copy.exists():
            check(cuts < 30, "a file that never came")
            time.sleep(0.1)
            if time.monotonic() - began > 20 * (cuts + 1):
                proxy.cut()
                cuts += 1
        check(describe(copy) == expected, "the file")
    ratio = (sum(proxy.passed) + proxy.swallowed) / size
    title = "5 MB on a 256 kbit/s link that is cut every 20 s"
    return figure_row(
        title, f"{ratio:.2f} times its size sent, {cuts} cuts", "under 1.3", ratio < 1.3
    )
