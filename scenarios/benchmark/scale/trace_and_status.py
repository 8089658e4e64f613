"""Time `xfer trace` and `xfer status` on running nodes whose logs hold a million files.

The log is made of one real shipment's lines, repeated under new names and signed with the nodes'
keys.
"""

import json
import re
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from bus import log_lines, signed_streams
from bus.signed_streams import Chain, Position, Topic
from scenarios.benchmark.common import check, figure_row, write_random
from scenarios.benchmark.scale.idle_watch import await_idle
from scenarios.network import Network, configurations, wait_until
from scenarios.nodes import Node
from xfer.config.home import Home
from xfer.observe.log.word_index import WordIndex

_TOPIC = Topic("summit", ("archive",))
_BATCH_BYTES, _STREAM_BYTES = 32 << 10, 4 << 20
_ROUNDS = 5


def ask(work: Path, size: float) -> bool:
    count = 1000 * max(1, int(1000 * size))
    results = []
    for each in (1000, 1):
        results.append(_ask(work / str(each), count, each))
        shutil.rmtree(work / str(each))
    return all(results)


def _ask(work: Path, count: int, each: int) -> bool:
    with Network(work, configurations("single-hop")) as network:
        history = _ForgedHistory(network, each)
        for author in network.nodes:
            history.write(author, count)
        network.start()
        await_idle(*network.processes.values())
        number = count // 2 // each * each
        queries = [
            str(work / "summit/out" / _path(number)),
            _path(number).rpartition("/")[2],
            _digest(number),
            history.shipment(number),
        ]
        nodes = list(network.nodes.values())
        cold_s = max(_trace_s(node, queries[1], number, 1) for node in nodes)
        for node in nodes:  # Build the index now, since a node does so slowly.
            list(WordIndex(node.home).refresh())
        trace_s = max(_trace_s(node, q, number, _ROUNDS) for node in nodes for q in queries)
        status_s = max(_seconds(node, _ROUNDS, "status")[0] for node in nodes)
    shape = f"{count:,} files in {count // each:,} shipments"
    figure = f"{trace_s:.2f} s; by name, before the index is built, {cold_s:.2f} s"
    title = f"The slowest trace by path, name, digest or shipment, at either end, of {shape}"
    is_met = figure_row(title, figure, "within 0.5 s", trace_s <= 0.5)
    figure = f"{status_s:.2f} s"
    return figure_row("`status` on those", figure, "within 0.3 s", status_s <= 0.3) and is_met


def _trace_s(node: Node, query: str, number: int, rounds: int) -> float:
    seconds, printed = _seconds(node, rounds, "trace", query)
    states = {story["path"]: story["state"] for story in json.loads(printed)}
    # A trace stops at 100 files.
    check(_path(number) in states or len(states) == 100, "the files of a trace")
    check(set(states.values()) == {"delivered to archive; the original is deleted"}, "a trace")
    return seconds


def _seconds(node: Node, rounds: int, *arguments: str) -> tuple[float, str]:
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        result = node.run(*arguments, "--json")
        times.append(time.perf_counter() - began)
        result.check_returncode()
    return statistics.median(times), result.stdout


def _path(number: int) -> str:
    return f"data/{number // 1000:04d}/{_digest(number)[-8:]}-{number}.fits"


def _digest(number: int) -> str:
    return xxh3_128_hexdigest(b"%d" % number)


class _ForgedHistory:
    """Forges a long history from the log of one real shipment."""

    def __init__(self, network: Network, each: int) -> None:
        self._network, self._each = network, each
        summit = network.nodes["summit"]
        write_random(network.root / "summit/out/SAMPLE", 100)
        network.start()
        wait_until(lambda: summit.run("log", "--verb", "deleted").stdout)
        for name in network.nodes:
            network.stop(name)
        self._sample = summit.run("log", "SAMPLE").stdout.splitlines(keepends=True)
        self._first_us = time.time_ns() // 1000

    def shipment(self, number: int) -> str:
        return f"summit/{self._id(number)}"

    def write(self, author: str, count: int) -> None:
        """Write one node's events for `count` files into both homes."""
        key, chain = Home(self._network.nodes[author].home).key, Chain(_TOPIC, author)
        at, stream, batch = Position(self._id(0)), bytearray(), bytearray()
        for number, text in self._texts(author, count):
            batch += text.encode()
            is_last = number + self._each >= count
            if len(batch) >= _BATCH_BYTES or is_last:
                now = log_lines.timestamp(self._first_us + number)
                sealed = signed_streams.seal(chain, at, bytes(batch), now, key)
                at, stream, batch = sealed.end, stream + sealed.text, bytearray()
            if len(stream) >= _STREAM_BYTES or is_last:
                for node in self._network.nodes.values():
                    (node.home / f"log/summit+archive/{author}/{at.stream}.log").write_bytes(stream)
                at, stream = Position(self._id(number + 1)), bytearray()

    def _texts(self, author: str, count: int) -> Iterator[tuple[int, str]]:
        own = "".join(line for line in self._sample if line.split()[1] == author)
        own = re.sub(r"shipment=\S+", "shipment={name}", own)
        own = re.sub(r"( packed .* files=)1", rf"\g<1>{self._each}", own)
        every = f"0-{self._each - 1}" if self._each > 1 else "0"
        own = re.sub(r"( delete=| holders=archive:| deleted .* files=)0", rf"\g<1>{every}", own)
        file = "".join(re.findall(r".* file shipment=.*\n", own))
        own = own.replace(file, "{files}") if file else own
        file = re.sub(r"digest=\w+", "digest={digest}", file.replace("SAMPLE", "{path}"))
        file = file.replace("index=0", "index={index}")
        for first in range(0, count, self._each):
            name = self.shipment(first)
            files = (
                file.format(name=name, index=n - first, path=_path(n), digest=_digest(n))
                for n in range(first, first + self._each if file else first)
            )
            yield first, own.format(name=name, files="".join(files))

    def _id(self, number: int) -> str:
        return f"{self._first_us + number:014x}-{_digest(number)[:8]}"
