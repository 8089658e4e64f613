"""Benchmarks of standing nodes: two routes, slow links, and the delay from a watch to an inbox."""

import os
import statistics
import time
from pathlib import Path

from scenarios.benchmark.common import MIB, Row, check, spread, write_random
from scenarios.network import Network, configurations, wait_until
from scenarios.nodes import describe
from scenarios.proxy import UP


def one_relay() -> dict[str, str]:
    """Return the configurations of summit > north > archive, with no rate limit."""
    texts = configurations("two-routes")
    del texts["south"]
    for name, text in texts.items():
        tables = [table for table in text.split("\n\n") if not table.startswith("[peers.south]")]
        texts[name] = "\n\n".join(tables).replace(', "south"', "").replace('rate = "20M"', "")
    return texts


def start_linked(network: Network, links: int) -> None:
    network.start()
    wait_until(
        lambda: sum(network.said(name).count("linked") for name in network.nodes) == 2 * links
    )
    time.sleep(0.3)  # Let the nodes announce their routes.


def _deliver(network: Network, size: int, watch: str = "out") -> float:
    """Return the seconds from a file's rename into a watch until it is in the archive's inbox."""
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


def latency(work: Path, rounds: int, factor: float) -> Row:
    with Network(work, one_relay()) as network:
        start_linked(network, 2)
        delays_ms = []
        for _ in range(17 * rounds):
            delays_ms.append(1000 * _deliver(network, 100_000))
            time.sleep(0.1)
    title = "from a rename into a watch to an inbox two hops away, 100 kB"
    is_met = statistics.median(delays_ms) < 100
    return Row(title, "xfer", f"{spread(delays_ms, 0)} ms", target="under 100 ms", is_met=is_met)


def routes(work: Path, rounds: int, factor: float) -> Row:
    with Network(work, configurations("two-routes")) as network:
        start_linked(network, 4)
        size = int(1024 * MIB * factor)
        rate = size / _deliver(network, size) / 1e6
    title = "one file of 1 GiB over routes capped at 20 and 40 MB/s"
    return Row(title, "xfer", f"{rate:.1f} MB/s", target="54 MB/s or more", is_met=rate >= 54)


def urgent(work: Path, rounds: int, factor: float) -> Row:
    texts = configurations("single-hop")
    texts["summit"] += '[[watch]]\ndir = "urgent"\nto = "archive"\nsettle = "0s"\npriority = 9\n'
    with Network(work, texts) as network:
        proxy = network.proxy("summit", 7001, bytes_per_s=1e6)
        waiting = write_random(work / "waiting", int(10**9 * factor))
        for number in range(10):
            os.link(waiting, work / f"summit/out/{number}")
        network.start()
        wait_until(lambda: proxy.passed[UP] > 2e6)
        seconds = []
        for _ in range(rounds):
            seconds.append(_deliver(network, 100_000, "urgent"))
            time.sleep(1)
    title = "an urgent 100 kB on a 1 MB/s link with 10 GB waiting"
    return Row(title, "xfer", f"{spread(seconds)} s", target="within 2 s", is_met=max(seconds) <= 2)


def flapping(work: Path, rounds: int, factor: float) -> Row:
    size, texts = int(5_000_000 * factor), configurations("single-hop")
    texts["summit"] = texts["summit"].replace('settle = "1s"\n', "")
    with Network(work, texts) as network:
        proxy, cuts = network.proxy("summit", 7001, bytes_per_s=32_000), 0
        expected, copy = describe(write_random(work / "summit/out/a", size)), work / "archive/in/a"
        network.start()
        began = time.monotonic()
        while not copy.exists():
            check(cuts < 30 * max(1, factor), "a file that never came")
            time.sleep(0.1)
            if time.monotonic() - began > 20 * (cuts + 1):
                proxy.cut()
                cuts += 1
        check(describe(copy) == expected, "the file")
    ratio = (sum(proxy.passed) + proxy.swallowed) / size
    title = "5 MB on a 256 kbit/s link that is cut every 20 s"
    figure = f"{ratio:.2f} times its size sent, {cuts} cuts"
    return Row(title, "xfer", figure, target="under 1.3", is_met=ratio < 1.3)
