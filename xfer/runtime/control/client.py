"""A command's end of the socket to the running node, which only the home's user can reach.

It imports little, so that a command that only asks starts quickly.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import msgpack
import msgspec
from msgspec import Struct

from bus import wire
from bus.link.messages import CONTROL_LIMIT
from xfer.base.actions import Report
from xfer.base.errors import UsageError, XferError, cause
from xfer.fs import durable, linux

OnReport = Callable[[Report], None]


class TaskProgress(Protocol):
    is_done: bool


P = TypeVar("P", bound=TaskProgress)


class ControlReply(Struct):
    reports: list[Report] = []
    progress: Any = None
    error: str = ""
    is_usage: bool = False

    @classmethod
    def refusing(cls, error: Exception) -> "ControlReply":
        return cls(error=cause(error), is_usage=isinstance(error, UsageError))


class StatusRequest(Struct, tag="status"):
    """It is not in `requests.py`, which would slow `xfer status` down."""


class StatusAnswer(Struct):
    snapshot: str = ""  # In JSON, as it is everywhere else.
    is_done: bool = False


def connect(home: Path) -> socket.socket | None:
    """None if no node runs there."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        with address(home) as path:
            connection.connect(path)
    except OSError:
        connection.close()
        return None
    return connection


def is_running(home: Path) -> bool:
    if connection := connect(home):
        connection.close()
    return connection is not None


def follow(
    connection: socket.socket,
    request: Struct,
    kind: type[P],
    on_report: OnReport,
    on_progress: Callable[[P], None] = lambda _: None,
) -> P | None:
    """Returns the task's last progress, or None if the node goes on with it alone."""
    with connection, suppress(ConnectionError):
        if len(encoded := wire.encode(request)) > CONTROL_LIMIT:
            raise UsageError(
                f"the paths and patterns are past the limit of {CONTROL_LIMIT >> 20} MiB. "
                "Give the names with --files-from, or in Python as files_from."
            )
        connection.sendall(encoded)
        for raw in msgpack.Unpacker(connection.makefile("rb", buffering=0), read_size=1 << 16):
            reply = msgspec.convert(raw, ControlReply)
            if reply.error:
                raise (UsageError if reply.is_usage else XferError)(reply.error)
            for report in reply.reports:
                on_report(report)
            if reply.progress is None:
                return None
            progress = msgspec.convert(reply.progress, kind)
            if progress.is_done:
                return progress
            on_progress(progress)
    raise XferError(
        "the running node stopped, or is older than this command. "
        "Nothing is lost; start it and run this again."
    )


@contextmanager
def address(home: Path) -> Iterator[str]:
    directory = home / "control"
    directory.mkdir(0o700, exist_ok=True)
    with durable.opened(directory, durable.DIRECTORY) as fd:
        if os.fstat(fd).st_mode & 0o077:  # A copy or a restore may have lost its mode.
            os.fchmod(fd, 0o700)
        yield f"{linux.short_path(fd) or directory}/socket"  # An address has room for 107 bytes.
