"""All of a node's ZeroMQ sockets, for the one thread that owns them."""

import itertools
from collections.abc import Iterable
from typing import Any

import zmq

from bus.clock import Clock
from bus.errors import BusError
from bus.keys import SecretKey
from bus.link.address import Address
from bus.link.connections import Context, Handler
from bus.link.dialler import Dial, Dialler
from bus.link.listener import Gate, Listener
from bus.link.session import Frames

_LINKS_A_READ = 16


class Sockets:
    def __init__(self, name: str, key: SecretKey, clock: Clock) -> None:
        if not zmq.has("curve"):
            raise BusError("this pyzmq has no CURVE encryption. Install its binary wheel.")
        self._name, self._key, self._clock = name, key, clock
        self._context: Context = zmq.Context()
        self._links = itertools.count(1)
        self._ends: list[Listener | Dialler] = []
        self._listener: Listener | None = None

    def listen(self, address: Address | None, gate: Gate) -> Address | None:
        if self._listener is None:
            self._listener = Listener(self._context, self._key, gate, self._links)
            self._ends.append(self._listener)
        return self._listener.bind(address)

    def dial(self, dials: list[Dial], handler: Handler) -> None:
        """These, and no others."""
        kept = []
        for end in [end for end in self._ends if isinstance(end, Dialler)]:
            if end.dial in dials:
                kept.append(end.dial)
            else:
                self._ends.remove(end)
                end.stop(handler)
        for dial in (dial for dial in dials if dial not in kept):
            new = Dialler(self._context, self._name, self._key, dial, self._clock, self._links)
            self._ends.append(new)

    def send(self, link: int, frames: Frames, handler: Handler) -> None:
        for end in self._ends:
            if end.owns(link) and not end.send(link, frames):
                end.close(link)
                handler.disconnected(link, "the connection was lost")

    def close(self, link: int) -> None:
        for end in self._ends:
            if end.owns(link):
                end.close(link)

    def tick(self, handler: Handler) -> None:
        for end in self._ends:
            if isinstance(end, Dialler):
                end.tick(handler)
            else:
                end.tick(self._clock.now_s, handler)

    def wait(self, fds: Iterable[int], timeout_s: float) -> list[object]:
        """Sleep until a socket or a descriptor can be read, and return those that can."""
        watched: list[Any] = [*fds, *(socket for end in self._ends for socket in end.sockets())]
        ready = zmq.zmq_poll([(item, zmq.POLLIN) for item in watched], int(timeout_s * 1000))
        return [item for item, _ in ready]

    def read(self, ready: list[object], handler: Handler, links: int = 1) -> None:
        """Enough to hear each of so many links, or a busy node would take some for silent.

        That also spreads what a turn costs for each link over as many messages.
        """
        for end in list(self._ends):
            for socket in end.sockets():
                if socket in ready:
                    for _ in range(1 + links // _LINKS_A_READ if end is self._listener else 1):
                        end.read(socket, handler)

    def shut_down(self) -> None:
        self._context.destroy(linger=100)
