"""The connections between machines. Each keeps messages in order, as TCP does, until it fails."""

import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from random import Random

from bus.link.messages import Frames
from bus.link.session import Down, Transmit
from scenarios.simulation.machine import Machine
from xfer.runtime.apply_config import NodeRuntime

_REDIAL_S = 2.0


class _End:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.is_open = machine, True
        self.arriving: deque[Frames | None] = deque()  # None means that the other end has hung up.
        self.stalled_until_s = 0.0


class Connection:
    """One connection, with the messages that are on their way to each end."""

    def __init__(self, link: int, dialler: Machine, listener: Machine) -> None:
        self.link, self.ends = link, (_End(dialler), _End(listener))
        self.is_silent = False  # If set, everything sent is lost, and neither end is told.

    def hang_up(self, machine: Machine) -> None:
        near, far = self.ends_from(machine)
        if near.is_open and not self.is_silent:
            far.arriving.append(None)
        near.is_open = False

    def cut(self) -> None:
        self.is_silent = True
        for end in self.ends:
            end.arriving = deque([None])

    def ends_from(self, machine: Machine) -> tuple[_End, _End]:
        first, second = self.ends
        return (first, second) if first.machine is machine else (second, first)


class Wires:
    """Dials the connections, and delivers their messages when the world picks them."""

    def __init__(self, pairs: list[tuple[Machine, Machine]], random: Random) -> None:
        self._random, self._links = random, itertools.count(1)
        self.connections: dict[int, Connection] = {}
        self.down_until_s = dict.fromkeys(pairs, 0.0)
        self._dialled: dict[tuple[Machine, Machine], Connection] = {}
        self._loaded: dict[tuple[Connection, _End], None] = {}

    def dial(self, now_s: float) -> None:
        for pair, until_s in self.down_until_s.items():
            before = self._dialled.get(pair)
            if now_s < until_s or (before and before.ends[0].is_open):
                continue
            if all(machine.runtime for machine in pair):
                self.down_until_s[pair] = now_s + self._random.uniform(0, _REDIAL_S)
                link = next(self._links)
                self.connections[link] = self._dialled[pair] = Connection(link, *pair)
                for machine, other in (pair, pair[::-1]):
                    machine.act(partial(_connected, link, other.name))

    def take_down(self, pair: tuple[Machine, Machine], until_s: float) -> None:
        self.down_until_s[pair] = until_s
        if connection := self._dialled.get(pair):
            connection.cut()
            self._review(connection)

    def on_effect(self, machine: Machine, effect: Transmit | Down) -> None:
        if connection := self.connections.get(effect.link):
            far = connection.ends_from(machine)[1]
            if isinstance(effect, Down):
                connection.hang_up(machine)
                self._review(connection)
            elif far.is_open and not connection.is_silent:
                far.arriving.append([bytes(frame) for frame in effect.frames])
                self._loaded[connection, far] = None

    def on_death(self, machine: Machine, lost_power: bool) -> None:
        """Close a dead process's sockets. After a power loss they are left half open instead."""
        for connection in self.connections_of(machine):
            connection.is_silent |= lost_power
            connection.hang_up(machine)
            self._review(connection)

    def connections_of(self, machine: Machine) -> list[Connection]:
        """Return the machine's connections, in random order."""
        own = [c for c in self.connections.values() if any(e.machine is machine for e in c.ends)]
        return self._random.sample(own, len(own))

    def deliveries(self, now_s: float) -> list[Callable[[], None]]:
        return [
            partial(self._deliver, *key) for key in self._loaded if key[1].stalled_until_s <= now_s
        ]

    def _deliver(self, connection: Connection, end: _End) -> None:
        def read(runtime: NodeRuntime) -> None:
            for _ in range(min(len(end.arriving), self._random.choice([1, 4, 16]))):
                if (frames := end.arriving.popleft()) is None:
                    runtime.node.links.disconnected(connection.link, "the connection was lost")
                else:
                    runtime.node.links.received(connection.link, frames)

        end.machine.act(read)
        self._review(connection)

    def _review(self, connection: Connection) -> None:
        for end in connection.ends:
            if end.is_open and end.arriving:
                self._loaded[connection, end] = None
            else:
                self._loaded.pop((connection, end), None)
        if not any(end.is_open for end in connection.ends):
            self.connections.pop(connection.link, None)


def _connected(link: int, peer: str, runtime: NodeRuntime) -> None:
    runtime.node.links.connected(link, peer)
