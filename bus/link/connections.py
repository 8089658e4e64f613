"""What the listener and the dialler share: their socket options, and the news that they bring."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

import zmq
from msgspec import Struct

from bus.clock import Clock
from bus.keys import SecretKey
from bus.link.messages import CHUNK_BYTES, Frames

if TYPE_CHECKING:
    from socket import socket as TcpSocket

# The only word that reaches a refused client is its ZAP status.
UNKNOWN_KEY = 400
USED_INVITATION = 500

# A ZAP request has nine frames. A peer's message has fewer, so one cut to this is still refused.
_FRAMES_KEPT = 9
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]


class TcpInfo(Protocol):
    """What the kernel knows of a connection. A system that cannot tell answers 0."""

    def bytes_received(self, connection: "TcpSocket") -> int: ...

    def least_round_trip_s(self, connection: "TcpSocket") -> float:
        """Unlike a round trip that we time ourselves, this does not grow in a busy process."""


class LinkHandler(Protocol):
    def connected(self, link: int, peer: str) -> None: ...

    def received(self, link: int, frames: Frames) -> None: ...

    def disconnected(self, link: int, reason: str) -> None: ...

    def unreachable(self, peer: str, reason: str, final: bool) -> None: ...


class LocalNode(Struct, frozen=True, kw_only=True):
    """What the listener and all the diallers of one node share."""

    name: str
    key: SecretKey
    clock: Clock
    context: Context
    numbers: Iterator[int]  # Gives each connection a number of its own.
    handler: LinkHandler
    tcp_info: TcpInfo


def open_socket(context: Context, kind: int) -> Socket:
    socket = context.socket(kind)
    socket.linger = 0
    # A stranger can make us allocate one frame, for as long as a handshake may last.
    socket.maxmsgsize = CHUNK_BYTES + 1024
    socket.handshake_ivl = 10_000
    socket.rcvhwm = 64
    socket.sndhwm = 4096  # Well above what the window allows.
    return socket


def receive(socket: Socket) -> list[zmq.Frame] | None:
    try:
        frames = [socket.recv(zmq.DONTWAIT, copy=False)]
    except zmq.Again:
        return None
    while frames[-1].more:
        frames[_FRAMES_KEPT:] = [socket.recv(copy=False)]
    return frames


def event_in(frames: list[zmq.Frame]) -> tuple[int, int]:
    """What a monitor reports, and its value."""
    event = frames[0].buffer
    return event[:2].cast("H")[0], event[2:6].cast("I")[0]


def descriptor_of(frame: zmq.Frame) -> int:
    return int(frame.get(zmq.SRCFD))


@contextmanager
def borrowed(fd: int) -> Iterator["TcpSocket"]:
    """libzmq may have closed it a moment ago, so expect an OSError."""
    import socket

    connection = socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0, fd)
    try:
        yield connection
    finally:
        connection.detach()


def send(socket: Socket, frames: Frames) -> bool:
    """Never blocks: a peer that is gone, or reads nothing, must not stall the others."""
    try:
        for frame in frames[:-1]:
            socket.send(frame, _MORE)
        socket.send(frames[-1], zmq.DONTWAIT, copy=False)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True
