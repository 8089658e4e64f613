"""One node's machine: its process, its worker lanes, and the ways in which it can die."""

import errno
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Protocol

from bus import wire
from bus.clock import Clock
from bus.link import session
from bus.link.address import Address
from bus.link.session import ControlArrived, Down, PacketArrived, Transmit
from scenarios.simulation.kernel import Host, Kernel, Killed, Process
from scenarios.simulation.volume import Change, Inode, error
from xfer.base.actions import Arrived, Report, Work, ignore
from xfer.base.errors import EXPECTED
from xfer.base.worker_lanes import Lane, lane_kind
from xfer.config.home import Home
from xfer.ledger.ledger_store import LedgerStore
from xfer.runtime.apply_config import NodeRuntime
from xfer.runtime.node import Node
from xfer.transport.links.link import Label

HOME = Path("/home")
# Listening on this port fails, as if another program had it.
TAKEN_PORT = 80
_WRITE_THREADS = 3


class Surroundings(Protocol):
    """What a machine needs from the simulated world."""

    kernel: Kernel
    random: Random

    def on_effect(self, machine: "Machine", effect: Transmit | Down) -> None: ...

    def on_call(self, machine: "Machine", inode: Inode, is_change: bool) -> None: ...

    def on_change(self, machine: "Machine", change: Change) -> None: ...

    def on_death(self, machine: "Machine", lost_power: bool) -> None: ...

    def say(self, text: str) -> None: ...


class Loop:
    """The part of `EventLoop` that a `NodeRuntime` needs. `Machine` and `Wires` do the rest."""

    def __init__(self, home: Home, on_report: object, on_link_up: Callable[[str], None]) -> None:
        self.clock, self.sockets = Clock(), self
        set_clock(self.clock)
        self.node = Node(
            home=home,
            ledger_store=LedgerStore(home),
            clock=self.clock,
            random=Random(os.urandom(8)),
            on_link_up=on_link_up,
            on_unexpected=None,
        )

    def call_blocking(self, call: Callable[[], object], what: str) -> object:
        return call()

    def listen(self, address: Address, *_: object) -> None:
        if address.port == TAKEN_PORT:
            raise error(errno.EADDRINUSE)

    def dial(self, *_: object) -> None: ...


def set_clock(clock: Clock) -> None:
    clock.now_s, clock.utc_us = time.monotonic(), time.time_ns() // 1000


class Machine:
    """Runs one node on a simulated host, a step at a time and in an order that the seed picks."""

    def __init__(self, host: Host, world: Surroundings) -> None:
        self.name, self.host, self._world = host.name, host, world
        self.runtime: NodeRuntime | None = None
        self.process = Process(host)
        self.changes = 0  # How many calls could have changed a disk, over all the node's runs.
        # A fault to inject when `changes` reaches that count.
        self.trap: tuple[int, Callable[[], None]] | None = None
        self.tasks: deque[Callable[[], None]] = deque()  # Callbacks that wait for the event loop.
        self.arrived: list[PacketArrived | ControlArrived] = []
        self._lanes: dict[Lane, deque[Work[Any]]] = {}
        self._working: list[Lane] = []

    def start(self) -> None:
        self.process = process = Process(self.host)
        process.before = self._before
        process.after = lambda change: self._world.on_change(self, change)

        def run() -> None:
            try:
                home = Home(HOME)
                runtime = NodeRuntime(home, self.report)
                runtime.apply(home.config, True, True, home.config.listen)
            except EXPECTED as error:
                self._world.say(f"{self.name} cannot start: {error}")
                self.kill()
            else:
                self.runtime = None if process.is_dead else runtime
                runtime.node.links.route = partial(self._route, runtime.node.links.route)  # type: ignore[method-assign]

        self._as_process(run)
        self.act(lambda _: None)

    def kill(self, lose_power: bool = False) -> None:
        self._world.kernel.kill(self.process)
        self.runtime, self._lanes, self.trap = None, {}, None
        self.tasks.clear()
        if lose_power:
            self.host.lose_power(self._world.kernel.now_ns, self._world.random)
        self._world.on_death(self, lose_power)

    def act(self, call: Callable[[NodeRuntime], object]) -> None:
        """If the node is up, make a call as the event loop would, and carry out its effects."""
        runtime = self.runtime

        def run() -> None:
            assert runtime is not None
            set_clock(runtime.loop.clock)
            call(runtime)
            while effects := runtime.node.drain():
                for effect in effects:
                    if isinstance(effect, Work):
                        self._lanes.setdefault(effect.lane, deque()).append(effect)
                    elif isinstance(effect, Report):
                        self.report(effect)
                    elif self.runtime:
                        self._world.on_effect(self, effect)

        if runtime:
            self._as_process(run)

    def report(self, report: Report) -> None:
        if report.kind != "status":
            self._world.say(f"{self.name} says: {report.text}")

    def arrive_again(self, old: PacketArrived | ControlArrived) -> None:
        """Deliver an old message again, as another route or a long-forgotten disk might."""

        def repeat(runtime: NodeRuntime) -> None:
            node = runtime.node
            if isinstance(old, PacketArrived):
                label: Label = wire.decode(old.label, Label)
                node.emit(Arrived(old.data, label.came_by, label.sinks, ignore))
            elif old.link in node.links.sessions:
                node.emit(old)

        self.act(repeat)

    def is_busy(self) -> bool:
        return bool(self._lanes or self.tasks)

    def step(self) -> None:
        if self._lanes and not (self.tasks and self._world.random.random() < 0.5):
            self._work(self._world.random.choice(list(self._lanes)))
            if self._world.random.random() < 0.2:
                return
        self.act(self._run_tasks)

    def _route(self, route: Callable[[session.Action], None], action: session.Action) -> None:
        is_of_the_bus = isinstance(action, ControlArrived) and not action.label
        if isinstance(action, PacketArrived | ControlArrived) and (
            is_of_the_bus or isinstance(action, PacketArrived)
        ):
            self.arrived.append(action)
        route(action)

    def _run_tasks(self, _: NodeRuntime) -> None:
        while self.tasks:
            self.tasks.popleft()()

    def _work(self, lane: Lane) -> None:
        queue, process = self._lanes[lane], self.process
        place = self._world.random.randrange(
            min(len(queue), _WRITE_THREADS if lane_kind(lane) == "write" else 1)
        )
        work = queue[place]
        del queue[place]
        if not queue:
            del self._lanes[lane]
        self._working.append(lane)
        with self._world.kernel.running(process):
            then = work.perform()
        self._working.pop()
        if not process.is_dead:
            self.tasks.append(then)

    def _as_process(self, call: Callable[[], None]) -> None:
        process = self.process
        try:
            with self._world.kernel.running(process):
                call()
        except Killed:
            assert process.is_dead

    def _before(self, is_change: bool, inode: Inode | None) -> None:
        """Before each system call, maybe inject a fault, or let another worker run first."""
        world = self._world
        self.changes += is_change
        if self.trap and self.changes >= self.trap[0]:
            spring, self.trap = self.trap[1], None
            spring()
        elif self._lanes and len(self._working) == 1 and world.random.random() < 0.02:
            lane = world.random.choice(list(self._lanes))
            if lane not in self._working and not world.kernel.locks_held:
                self._work(lane)
        if inode and not inode.is_directory and not self.process.is_dead:
            world.on_call(self, inode, is_change)
