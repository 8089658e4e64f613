"""What passes between a module and its master, on a socket that only the home's user can reach.

Each call has one reply. A connection keeps no state, so a module may have any number of them.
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

VARIABLE = "XFER_SESSION"  # The socket's path.
PREFIX = "session-"  # Of its name, in the home's `control/`.


class Call(Struct, array_like=True):
    verb: str
    arguments: Raw
    block: str = ""  # The same for all calls of one `begin(write=True)`.


class CallReply(Struct, array_like=True):
    result: Raw = Raw(b"\xc0")
    error: str = ""
    is_usage: bool = False


class RowPage(Struct, array_like=True):
    rows: list[list[Any]] | None = None
    cursor: int = 0  # For the next, if there is one.


class SessionState(Struct):
    pid: int  # The master's.
    units: list[OpenUnit]


def digest_of(where: str | Path) -> str:
    """Tells catalogs apart. A URL may hold a password."""
    return hashlib.sha256(os.fsencode(where)).hexdigest()


@contextmanager
def address(file: Path) -> Iterator[str]:
    """An address has room for 107 bytes."""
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
