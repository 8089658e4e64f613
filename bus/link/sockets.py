"""All of a node's ZeroMQ sockets, for the one thread that owns them."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import zmq

from bus.clock import Clock
from bus.errors import BusError
from bus.keys import SecretKey
from bus.link import version_mismatch
from bus.link.address import Address
from bus.link.dialler import Dial, Dialler
from bus.link.listener import Admission, Listener
from bus.link.messages import Frames
from bus.link.multi_connection import LINK_EXTRAS, MultiConnection
from bus.link.socket_options import LinkHandler, LocalNode, TcpInfo

_LINKS_PER_READ = 16


class Sockets:
    """Owns the listener and the diallers, and reports their links to one handler."""

    def __init__(
        self, *, name: str, key: SecretKey, clock: Clock, handler: LinkHandler, tcp_info: TcpInfo
    ) -> None:
        if not zmq.has("curve"):
            raise BusError("this pyzmq has no CURVE encryption. Install its binary wheel.")
        # Encryption is about half of a node's work, so libzmq gets half of the cores.
        threads = max(1, min((os.cpu_count() or 1) // 2, 1 + LINK_EXTRAS))
        self._diallers: list[Dialler] = []
        self._listener: Listener | None = None
        self._multi_connection = MultiConnection(
            node=handler,
            threads=threads,
            clock=clock,
            send=self._send,
            close=self._close,
            dialler_of=self._dialler_of,
        )
        self._local = LocalNode(
            name=name,
            key=key,
            clock=clock,
            context=zmq.Context(io_threads=threads),
            numbers=itertools.count(1),
            handler=self._multi_connection,
            tcp_info=tcp_info,
        )

    def listen(self, address: Address | None, admission: Admission) -> Address | None:
        if self._listener is None:
            self._listener = Listener(self._local, admission, self._multi_connection.attach)
        return self._listener.bind(address)

    def dial(self, dials: list[Dial]) -> None:
        """Keep dialling these peers, and stop dialling any others."""
        for unwanted in [dialler for dialler in self._diallers if dialler.dial not in dials]:
            self._diallers.remove(unwanted)
            unwanted.stop()
        kept = [dialler.dial for dialler in self._diallers]
        self._diallers += [Dialler(self._local, dial) for dial in dials if dial not in kept]

    def send(self, link: int, frames: Frames) -> None:
        self._multi_connection.send(link, frames)

    def close(self, link: int, is_mismatched: bool = False) -> None:
        """Close a link. If its versions differ, delay the next one, whichever end dials."""
        if is_mismatched:
            for end in self._ends():
                if end.owns(link):
                    end.postpone(link, self._local.clock.now_s + version_mismatch.RETRY_S)
        self._multi_connection.close(link)

    def tick(self) -> None:
        self._multi_connection.tick()
        for end in self._ends():
            end.tick()

    def wait(self, fds: Iterable[int], timeout_s: float) -> list[object]:
        """Sleep until a socket or a descriptor can be read, and return those that can."""
        watched: list[Any] = [*fds, *(socket for end in self._ends() for socket in end.sockets())]
        ready = zmq.zmq_poll([(item, zmq.POLLIN) for item in watched], int(timeout_s * 1000))
        return [item for item, _ in ready]

    def read(self, ready: list[object], links: int = 1) -> None:
        """Read from the sockets that `wait` returned.

        The listener reads more when there are more `links`, or a busy node would take some of them
        for silent. That also spreads the cost of a turn, which grows with the links, over more
        messages.
        """
        for end in self._ends():
            for socket in end.sockets():
                if socket in ready:
                    for _ in range(1 + links // _LINKS_PER_READ if end is self._listener else 1):
                        end.read(socket)

    def shut_down(self) -> None:
        self._local.context.destroy(linger=100)

    def _ends(self) -> list[Listener | Dialler]:
        ends: list[Listener | Dialler] = [self._listener] if self._listener else []
        extras = (extra for extra, _ in self._multi_connection.diallers.values())
        return [*ends, *self._diallers, *extras]

    def _dialler_of(self, connection: int) -> Dialler | None:
        return next((dialler for dialler in self._diallers if dialler.owns(connection)), None)

    def _send(self, connection: int, frames: Frames) -> bool:
        return all(end.send(connection, frames) for end in self._ends() if end.owns(connection))

    def _close(self, connection: int) -> None:
        for end in self._ends():
            if end.owns(connection):
                end.close(connection)
