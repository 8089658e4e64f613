"""The soak's faults: kills, wiped relays, partitions and full disks."""

import shutil
import signal
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random

from scenarios.disks import Ballast
from scenarios.network import Network
from scenarios.soak.hosts import Loopback, Namespaces
from scenarios.soak.layout import LINKS, NODES, ORIGIN, RELAYS, SINKS, WATCHED, inbox_of
from scenarios.soak.scheduler import Activity

_KILLERS = 2  # So that two nodes are sometimes down together.
_PATIENCE_S = 20.0


class Faults:
    def __init__(self, network: Network, random: Random, counts: Counter[str]) -> None:
        self._network, self._random, self._counts = network, random, counts
        # How often each node will have printed "is running" once its latest start is complete.
        self._runs = dict.fromkeys(NODES, 1)
        self._victims: set[str] = set()
        self._wiped_at_run: dict[str, int] = {}
        self._start_up_s = 0.3
        self.deaths: list[str] = []

    def killers(self, kills: int) -> list[Activity]:
        return [self._kill_until(kills) for _ in range(_KILLERS)]

    def partition(self, hosts: Namespaces | Loopback) -> Activity:
        random = self._random
        while True:
            node = random.choice(NODES)
            links = random.choice(
                [[random.choice(LINKS)], [link for link in LINKS if node in link]]
            )
            ways = random.choice([(1,), (-1,), (1, -1), (1, -1)])
            self._counts["partitions"] += 1
            try:
                for link in links:
                    for way in ways:
                        hosts.cut(*link[::way])
                # Some outlast the 15 s after which a silent link is given up.
                yield random.uniform(16, 20) if random.random() < 0.15 else random.uniform(0.5, 5)
            finally:
                hosts.heal()
            yield random.uniform(2, 12)

    def fill(self, disk: Path) -> Activity:
        random = self._random
        while True:
            yield random.uniform(0, 3)
            with Ballast(disk) as ballast:
                self._counts["full disks"] += 1
                room = random.choice([0, 0, 50_000, 3_000_000, 12_000_000])
                for _ in range(random.randint(5, 30)):
                    ballast.fill(room)  # Fill repeatedly, since the node keeps freeing space.
                    yield 0.2
            yield random.uniform(3, 20)

    def revive(self) -> None:
        """Start the nodes that are down. A node that exited by itself counts as a failure."""
        for node in NODES:
            if node in self._network.processes and self._network.processes[node].poll() is not None:
                self._stop(node)
            if node not in self._network.processes:
                self._launch(node)

    def _kill_until(self, kills: int) -> Activity:
        random = self._random
        while self._counts["kills"] < kills:
            node = random.choice([node for node in NODES if node not in self._victims])
            self._victims.add(node)
            yield random.uniform(0, 1.5)
            if node not in RELAYS and random.random() < 0.6:
                # Wait for a commit or a deletion, since chance would seldom hit those few
                # milliseconds.
                yield from _until(partial(self._critical_step, node), 1.5, 0.002)
            while self._counts["kills"] < kills:
                self._kill(node)
                yield random.choice([0, 0, 0, random.uniform(0, 1.5)])
                launched_at = self._launch(node)
                if random.random() > 0.45:
                    yield from _until(partial(self._is_up, node), _PATIENCE_S, 0.02)
                    self._start_up_s += (time.monotonic() - launched_at - self._start_up_s) / 4
                    break
                # Kill it again late in its start-up, while it reads its home or recovers.
                yield self._start_up_s * random.uniform(0.5, 1.3)
            self._victims.remove(node)

    def _kill(self, node: str) -> None:
        if not self._stop(node):
            return
        self._counts["kills"] += 1
        if self._runs_so_far(node) < self._runs[node]:
            self._counts["kills in start-up"] += 1
        elif step := self._critical_step(node):
            self._counts[f"kills in {step}"] += 1
        if node in RELAYS and self._random.random() < 0.15:
            self._wipe(node)

    def _stop(self, node: str) -> bool:
        status = self._network.stop(node, signal.SIGKILL)
        if status == -signal.SIGKILL:
            return True
        last_words = self._network.said(node).rstrip().rpartition("\n")[2]
        is_bare = self._wiped_at_run.get(node) == self._runs_so_far(node)
        if is_bare and status == 1 and "No space left on device" in last_words:
            self._counts["starts refused, to a wiped relay on a full disk"] += 1
        else:
            self.deaths.append(f"ended by itself: {node}, with status {status}: {last_words}")
        return False

    def _launch(self, node: str) -> float:
        self._runs[node] = self._runs_so_far(node) + 1
        self._network.launch(node)
        return time.monotonic()

    def _is_up(self, node: str) -> bool:
        has_ended = self._network.processes[node].poll() is not None
        return has_ended or self._runs_so_far(node) >= self._runs[node]

    def _runs_so_far(self, node: str) -> int:
        return self._network.said(node).count(" is running")

    def _critical_step(self, node: str) -> str | None:
        if node in SINKS and any((self._network.root / inbox_of(node)).glob(".xfer/*/*.intent")):
            return "a commit"
        if node == ORIGIN and any((self._network.root / WATCHED).glob("*/*/.xfer-deleting-*")):
            return "a deletion"
        return None

    def _wipe(self, relay: str) -> None:
        self._counts["relays wiped"] += 1
        self._wiped_at_run[relay] = self._runs_so_far(relay)
        for path in (self._network.root / relay).iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in ("secret.key", "xfer.toml"):
                path.unlink()


def _until(condition: Callable[[], object], seconds: float, step_s: float) -> Activity:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        yield step_s
