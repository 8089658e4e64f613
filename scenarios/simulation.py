"""A seeded simulation of one origin and one sink, running the cores and the work that ship.

The clock, the randomness, the link and the order in which workers run are simulated. The files
are real, in a scratch directory. Faults: the link is cut or goes silent, either node is killed,
originals are rewritten. `python -m scenarios.simulation FIRST LAST` runs a range of seeds.
"""

import itertools
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from bus.clock import Clock
from bus.link.session import Down, Frames, Transmit
from xfer.actions import Report, Work
from xfer.config import Config, Peer
from xfer.home import Home
from xfer.ledger.keeper import Keeper
from xfer.ledger.owners import Owners
from xfer.node import Node
from xfer.packet.jar import PAYLOAD_BYTES
from xfer.sink.inbox import Inbox
from xfer.sink.sinks import Sinks
from xfer.source.job import Job, Tally

_STEPS_WITH_FAULTS = 1500
_STEP_LIMIT = 60_000


class Process:
    """One run of a node. Killing it is dropping this object, with all its unfinished work."""

    def __init__(self, home: Home, peers: dict[str, Peer], clock: Clock, random: Random) -> None:
        self.keeper = Keeper(home)
        self.node = Node(home, self.keeper, clock, Random(random.random()))
        config = Config(home.name, spool_bytes=random.choice([0, None]), min_free_bytes=0)
        self.node.configure(config, {n: p for n, p in peers.items() if n != home.name}, False)
        self.waiting: dict[str, deque[Work[Any]]] = {}
        self.done: deque[Callable[[], None]] = deque()
        self.arriving: deque[tuple[int, Frames]] = deque()
        self.link: int | None = None

    def moves(self, random: Random) -> list[Callable[[], None]]:
        def work(lane: str) -> None:
            queue = self.waiting[lane]
            if lane == "write":  # Its several threads keep no order.
                queue.rotate(-random.randrange(min(3, len(queue))))
            self.done.append(queue.popleft().perform())

        moves: list[Callable[[], None]] = [
            partial(work, lane) for lane, queue in self.waiting.items() if queue
        ]
        if self.done:
            moves.append(lambda: self.done.popleft()())
        if self.arriving:
            moves += 3 * [lambda: self.node.links.received(*self.arriving.popleft())]
        return moves


class Simulation:
    def __init__(self, seed: int, scratch: Path) -> None:
        self._random = random = Random(seed)
        self._clock = Clock()
        self._clock.utc_us = 1_800_000_000_000_000
        self.source, self.inbox = scratch / "night", scratch / "inbox"
        self._homes = {name: Home(scratch / name, name) for name in ("summit", "archive")}
        self._peers = {name: Peer(home.key.public) for name, home in self._homes.items()}
        self._links = itertools.count(1)
        self._is_silent = False
        self._job = Job(
            paths=(bytes(self.source),),
            sinks=("archive",),
            move=random.random() < 0.8,
            checksum=True,
            algorithm=random.choice(["xxh3", "xxh3", "sha256", "md5"]),
            timeout_s=120,
        )
        self.history: list[str] = []
        self._versions: dict[str, list[bytes]] = {}
        self._checked: dict[str, tuple[int, int]] = {}
        for number in range(random.randint(1, 25)):
            self._write(f"{random.choice(['', 'a/', 'a/b/', 'c/'])}{number}.dat")
        self._owners: Owners | None = None
        self._start_sink()
        self._start_origin()

    def run(self) -> None:
        fault_rate = self._random.choice([0, 0.003, 0.01, 0.03])
        is_last_send = False
        for step in range(_STEP_LIMIT):
            has_faults = step < _STEPS_WITH_FAULTS
            if has_faults and self._random.random() < fault_rate:
                self._fault()
            is_idle = self._step()
            self._check_safety()
            if self._tally.is_done and is_idle and self._origin.node.is_flushed():
                if is_last_send and not has_faults:
                    self._check_the_end()
                    return
                is_last_send = not has_faults
                if is_last_send or self._random.random() < 0.05:
                    self._start_origin()
        raise AssertionError(f"no end in sight; {self.history[-5:]}")

    def _step(self) -> bool:
        origin, sink = self._origin, self._sink
        moves = origin.moves(self._random) + sink.moves(self._random)
        if moves and self._random.random() < 0.98:
            self._random.choice(moves)()
        else:
            self._pass_time(self._random.choice([0.01, 0.1, 0.9]))
        for process, other in ((origin, sink), (sink, origin)):
            for effect in process.node.drain():
                self._perform(effect, process, other)
        return not (origin.moves(self._random) or sink.moves(self._random))

    def _perform(self, effect: object, process: Process, other: Process) -> None:
        match effect:
            case Transmit(link, frames) if link == other.link and not self._is_silent:
                other.arriving.append((link, [bytes(frame) for frame in frames]))
            case Down(link) if link == process.link:
                process.link = None
            case Report(kind, text) if kind != "status":
                self.history.append(text.replace(str(self.source.parent), ""))
            case Work():
                process.waiting.setdefault(effect.lane, deque()).append(effect)

    def _pass_time(self, seconds: float) -> None:
        self._clock.now_s += seconds
        self._clock.utc_us += int(seconds * 1e6)
        if self._origin.link is None:
            self._is_silent = False
            self._origin.link = self._sink.link = link = next(self._links)
            self._origin.node.links.connected(link, "archive")
            self._sink.node.links.connected(link, "summit")
        self._origin.node.tick()
        self._sink.node.tick()

    def _fault(self) -> None:
        fault = self._random.choice(
            ["cut", "cut", "silence", "kill origin", "kill sink", "rewrite"]
        )
        self.history.append(fault)
        if fault == "silence":
            self._is_silent = True
        elif fault == "rewrite":
            self._write(self._random.choice(list(self._versions)))
        elif fault == "kill origin":
            self._start_origin()
        else:
            if fault == "kill sink":
                self._start_sink()
            for process in (self._origin, self._sink):
                if process.link is not None:
                    process.node.links.disconnected(process.link, "cut")

    def _start_origin(self) -> None:
        self._origin = Process(self._homes["summit"], self._peers, self._clock, self._random)
        node = self._origin.node
        self._tally: Tally = node.origin.send(self._job, node.emit).account.tally

    def _start_sink(self) -> None:
        home = self._homes["archive"]
        self._sink = sink = Process(home, self._peers, self._clock, self._random)
        if self._owners:
            self._owners.close()
        self._owners = Owners.open(home.index, home.name, sink.keeper.log)
        inbox = Inbox(self.inbox, home.name)
        inbox.create()
        sink.node.sinks = Sinks(sink.keeper.ledger, self._owners, self._clock, sink.node.emit)
        sink.node.sinks.configure([inbox], lambda _: inbox.path)

    def _write(self, name: str) -> None:
        """A new version: in place and with the old size and mtime, if there is an old one."""
        file, random = self.source / name, self._random
        is_large = random.random() < 0.04
        size = random.randint(PAYLOAD_BYTES + 1, 3 * PAYLOAD_BYTES) if is_large else None
        size = len(self._versions[name][0]) if name in self._versions else size
        size = random.choice([0, 20, 5000, 300_000]) if size is None else size
        content = (random.randbytes(1021) * (size // 1021 + 1))[:size]
        self._versions.setdefault(name, []).append(content)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        os.utime(file, ns=(0, 1_700_000_000_123_456_789))

    def _check_safety(self) -> None:
        """Knows only what was written, and looks only at the two directories."""
        for name, versions in self._versions.items():
            delivered = f"{self.inbox}/night/{name}"
            is_gone = not os.path.exists(f"{self.source}/{name}")
            assert self._job.move or not is_gone, f"{name} was deleted without --move"
            if not os.path.exists(delivered):
                assert not is_gone, f"{name} is lost"
                continue
            state = (os.stat(delivered).st_ctime_ns, is_gone * len(versions))
            if self._checked.get(name) != state:
                self._checked[name] = state
                content = Path(delivered).read_bytes()
                assert content in versions, f"{name} shows with content that it never had"
                assert not is_gone or content == versions[-1], f"the newest {name} is lost"

    def _check_the_end(self) -> None:
        for name, versions in self._versions.items():
            assert (self.inbox / "night" / name).read_bytes() == versions[-1], f"{name} is stale"
            copies = list((self.inbox / "night").glob(f"{name}.~*~"))
            assert len(copies) < len(versions), f"{name} was delivered twice"
        assert self.source.exists() != self._job.move, f"originals remain; {self.history[-5:]}"
        assert not list(self.inbox.glob(".xfer/*/*")), "something is still staged"
        for process in (self._origin, self._sink):
            assert not process.keeper.ledger.shipments, "a shipment is still open"
            assert not (len(process.node.queues) or process.node.spool.held()), (
                "a packet is still queued"
            )


def simulate(seed: int) -> list[str]:
    """Raises if a promise is broken. Returns the faults and reports, in order."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="xfer-sim-", dir=memory) as scratch:
        simulation = Simulation(seed, Path(scratch).resolve())
        try:
            simulation.run()
        except Exception as error:
            error.add_note(f"Replay with: python -m scenarios.simulation {seed} {seed}")
            raise
        return simulation.history


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    for number in range(first, last + 1):
        simulate(number)
    print(f"Seeds {first} to {last} kept every promise.")
