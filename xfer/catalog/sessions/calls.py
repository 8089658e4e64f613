"""The protocol between a module and its master, on a socket that only the home's user can reach.

Each call has one reply. A connection keeps no state, so a module may open any number of them.
"""

import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from xfer.catalog.interfaces import OpenUnit
from xfer.fs import durable, linux

VARIABLE = "XFER_SESSION"  # The environment variable that holds the socket's path.
PREFIX = "session-"  # How the socket's name starts, in the home's `control/`.


class Call(Struct, array_like=True):
    """A module's request: a method's name, and its encoded arguments."""

    verb: str
    arguments: Raw
    block: str = ""  # An id that all calls within one `begin(write=True)` share.


class CallReply(Struct, array_like=True):
    """The master's reply: an encoded result, or the text of an error."""

    result: Raw = Raw(b"\xc0")
    error: str = ""
    is_usage: bool = False


class RowPage(Struct, array_like=True):
    """One page of a query's result."""

    rows: list[list[Any]] | None = None
    cursor: int = 0  # Asks the master for the next page. 0 if there is none.


class SessionState(Struct):
    """A running session, and the units that it has open."""

    pid: int  # The master's process id.
    units: list[OpenUnit]


def digest_of(where: str | Path) -> str:
    """Identify a catalog by a digest of its location, since a URL may hold a password."""
    return hashlib.sha256(os.fsencode(where)).hexdigest()


@contextmanager
def address(file: Path) -> Iterator[str]:
    """Yield a short path to the socket, since a Unix socket's address has only 107 bytes."""
    with durable.opened(file.parent, durable.DIRECTORY) as fd:
        yield f"{linux.short_path(fd) or file.parent}/{file.name}"


def raw(value: object) -> Raw:
    return Raw(msgspec.msgpack.encode(value))


def send(connection: socket.socket, message: Call | CallReply) -> None:
    data = msgspec.msgpack.encode(message)
    connection.sendall(len(data).to_bytes(8) + data)


def receive(connection: socket.socket) -> bytearray:
    def exactly(size: int) -> bytearray:
        view = memoryview(data := bytearray(size))
        while view:
            if not (count := connection.recv_into(view)):
                raise ConnectionResetError
            view = view[count:]
        return data

    return exactly(int.from_bytes(exactly(8)))
