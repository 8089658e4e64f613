"""What the listener and the diallers share: socket options, I/O helpers and their callbacks."""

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

# ZAP status codes. The code is all that a refused client learns of the reason.
UNKNOWN_KEY = 400
USED_INVITATION = 500

# A message is cut to about this many frames, which bounds its memory. A ZAP request has nine. No
# valid message from a peer has so many, so one that was cut is still refused.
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
    """Is told when a connection opens, brings a message or closes, and when a dial fails."""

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
    # These two limits bound what an unauthenticated client can hold: one frame, for one handshake.
    socket.maxmsgsize = CHUNK_BYTES + 1024
    socket.handshake_ivl = 10_000
    socket.rcvhwm = 64
    socket.sndhwm = 4096  # This is never reached, because the window allows far fewer messages.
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
    """Decode a message from a socket monitor into its event and that event's value."""
    event = frames[0].buffer
    return event[:2].cast("H")[0], event[2:6].cast("I")[0]


def descriptor_of(frame: zmq.Frame) -> int:
    return int(frame.get(zmq.SRCFD))


@contextmanager
def borrowed(fd: int) -> Iterator["TcpSocket"]:
    """Wrap a descriptor that libzmq owns. It may just have been closed, so expect an OSError."""
    import socket

    connection = socket.socket(socket.AF_INET, socket.SOCK_STREAM, 0, fd)
    try:
        yield connection
    finally:
        connection.detach()


def send(socket: Socket, frames: Frames) -> bool:
    """Returns False if the peer is gone or its queue is full. Blocking would stall other links."""
    try:
        for frame in frames[:-1]:
            socket.send(frame, _MORE)
        socket.send(frames[-1], zmq.DONTWAIT, copy=False)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True
