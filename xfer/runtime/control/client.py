"""A command's end of the control socket, which only the home's user can reach.

The command sends `VERSION` and one request. A node of the same version answers with `VERSION`, and
then with a `ControlReply` at each tick until the task is done. All of these are msgpack.

This module imports little, so that a command such as `xfer status` starts quickly.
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
from xfer.base.actions import OnReport, Report
from xfer.base.errors import UsageError, XferError, cause
from xfer.fs import durable, linux

VERSION = 2  # Raise it with any change to a request, a reply or a task's progress.


class OtherVersion(XferError):
    """The running node does not speak this command's `VERSION`, as after an upgrade."""

    def __init__(self) -> None:
        super().__init__(
            "the running node is another version of xfer than this command. "
            "Restart the node with this version, and run this again. Nothing is lost."
        )


class TaskProgress(Protocol):
    """A task's running totals. Each kind of request has its own type."""

    is_done: bool


P = TypeVar("P", bound=TaskProgress)
OnProgress = Callable[[P], None]


class ControlReply(Struct):
    """The reports since the last reply and the task's progress, or else why it was refused."""

    reports: list[Report] = []
    progress: Any = None
    error: str = ""
    is_usage: bool = False

    @classmethod
    def refusing(cls, error: Exception) -> "ControlReply":
        return cls(error=cause(error), is_usage=isinstance(error, UsageError))


class StatusRequest(Struct, tag="status"):
    """Asks for a snapshot. It is here because `requests.py` is slow to import."""


class StatusAnswer(Struct):
    """The progress of a `StatusRequest`."""

    snapshot: str = ""  # A `Snapshot` as JSON.
    is_done: bool = False


def connect(home: Path) -> socket.socket | None:
    """Connect to the node that runs in that home, or return None if none does."""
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
    on_progress: OnProgress[P] = lambda _: None,
) -> P | None:
    """Send the request and return its last progress, or None if the node goes on with it alone."""
    with connection, connection.makefile("rb", buffering=0) as stream, suppress(ConnectionError):
        if len(encoded := wire.encode((VERSION, request))) > CONTROL_LIMIT:
            problem = f"the paths and patterns are past the limit of {CONTROL_LIMIT >> 20} MiB"
            fix = "Give the names with --files-from, or in Python as files_from."
            raise UsageError(f"{problem}. {fix}")
        connection.sendall(encoded)
        replies = msgpack.Unpacker(stream, read_size=1 << 16)
        # Release 0.2.0 reads the request and hangs up. A node that stops without having read the
        # request resets the connection instead.
        if next(replies, None) != VERSION:
            raise OtherVersion
        for raw in replies:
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
    raise XferError("the running node stopped. Nothing is lost; start it and run this again.")


@contextmanager
def address(home: Path) -> Iterator[str]:
    """Yield the socket's path. A socket's address holds only 107 bytes, so the path is short."""
    directory = home / "control"
    directory.mkdir(0o700, exist_ok=True)
    with durable.opened(directory, durable.DIRECTORY) as fd:
        if os.fstat(fd).st_mode & 0o077:  # A copy or a restore may have lost its mode.
            os.fchmod(fd, 0o700)
        yield f"{linux.short_path(fd) or directory}/socket"
