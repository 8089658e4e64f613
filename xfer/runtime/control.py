"""How a command hands its task to the running node: a socket that only the home's user can reach.

A task ends when its command goes away, unless it was handed over with `--no-wait`. Those are kept
in `jobs/` until they are done, so that they outlast a restart.
"""

import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgpack
import msgspec
from msgspec import Struct, structs

from bus import wire
from bus.link.messages import CONTROL_LIMIT
from xfer import durable, linux
from xfer.actions import Report
from xfer.carrying import Visited
from xfer.errors import EXPECTED, UsageError, XferError, cause
from xfer.home import Home
from xfer.runtime import tasks
from xfer.runtime.station import Station
from xfer.runtime.tasks import OnReport, Progress, Request, SendRequest, Task
from xfer.source.job import Tally


class _Reply(Struct):
    reports: list[Report] = []
    progress: Any = None
    error: str = ""
    is_usage: bool = False


class _Client:
    def __init__(self, connection: socket.socket | None) -> None:
        self.connection = connection
        self.incoming = msgpack.Unpacker(max_buffer_size=CONTROL_LIMIT)
        self.outgoing = b""
        self.reports: list[Report] = []
        self.task: Task | None = None
        self.kept: Path | None = None
        self.is_over = False


class Server:
    def __init__(self, station: Station) -> None:
        self._station, self._jobs = station, station.home.path / "jobs"
        self._clients: list[_Client] = []
        self._socket = socket.socket(socket.AF_UNIX)
        with _address(station.home) as address:
            with suppress(FileNotFoundError):
                os.unlink(address)
            self._socket.bind(address)
        self._socket.listen()
        station.loop.readers[self._socket.fileno()] = self._accept
        station.loop.after_each_turn.append(self._conclude)
        for file in sorted(self._jobs.glob("*.job")):
            try:
                self._detach(wire.decode(file.read_bytes(), SendRequest), file)
            except EXPECTED as error:
                station.on_report(Report("problem", f"the job {file.name} cannot go on: {error}"))

    def tick(self) -> None:
        for client in self._clients:
            if client.task and not client.outgoing:
                self._reply(client, _Reply(client.reports, client.task.progress))
            self._write(client)

    def _accept(self) -> None:
        with suppress(OSError):
            connection = self._socket.accept()[0]
            connection.setblocking(False)
            self._clients.append(client := _Client(connection))
            self._station.loop.readers[connection.fileno()] = lambda: self._read(client)

    def _read(self, client: _Client) -> None:
        try:
            data = client.connection.recv(1 << 16) if client.connection else b""
            client.incoming.feed(data)
            requests = [
                msgspec.convert(r, Request, builtin_types=(bytes,)) for r in client.incoming
            ]
        except (OSError, ValueError, msgpack.UnpackException, msgspec.ValidationError):
            data = b""
        if not data:
            self._hang_up(client)
        elif requests and not (client.task or client.is_over):
            self._begin(client, requests[0])

    def _begin(self, client: _Client, request: Request) -> None:
        try:
            if isinstance(request, SendRequest) and not request.wait:
                file = self._jobs / f"{self._station.loop.clock.utc_us}-{os.urandom(4).hex()}.job"
                durable.make_directories(self._jobs, 0o700)
                durable.write_file(file, wire.encode(request), 0o600)
                self._detach(request, file)
                client.is_over = True
                self._reply(client, _Reply())
            else:
                client.task = tasks.begin(self._station, request, client.reports.append)
        except EXPECTED as error:
            client.is_over = True
            self._reply(client, _Reply(error=cause(error), is_usage=isinstance(error, UsageError)))

    def _detach(self, request: SendRequest, file: Path) -> None:
        client = _Client(None)
        patient = structs.replace(request, job=structs.replace(request.job, timeout_s=float("inf")))
        try:
            client.task = tasks.begin(self._station, patient, self._station.on_report)
        except EXPECTED:
            file.unlink()
            raise
        client.kept = file
        self._clients.append(client)

    def _conclude(self) -> None:
        node = self._station.node
        for client in [c for c in self._clients if c.task and c.task.progress.is_done]:
            if client.task and node.bus.is_synced():
                task, client.task, client.is_over = client.task, None, True
                self._station.loop.later(task.finish)  # Its last events should cross first.
                if client.kept:
                    client.kept.unlink(missing_ok=True)
                self._reply(client, _Reply(client.reports, task.progress))

    def _reply(self, client: _Client, reply: _Reply) -> None:
        if client.connection:
            client.outgoing += wire.encode(reply)
        client.reports.clear()
        self._write(client)

    def _write(self, client: _Client) -> None:
        try:
            if client.connection and client.outgoing:
                client.outgoing = client.outgoing[client.connection.send(client.outgoing) :]
        except BlockingIOError:
            return
        except OSError:
            self._hang_up(client)
        if client.is_over and not client.outgoing:
            self._hang_up(client)

    def _hang_up(self, client: _Client) -> None:
        if client.connection:
            del self._station.loop.readers[client.connection.fileno()]
            client.connection.close()
            client.connection, client.outgoing = None, b""
        if client.task:
            client.task.abandon()
        else:
            self._clients = [other for other in self._clients if other is not client]


def connect(home: Home) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _address(home) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        return None
    return connection


def follow(
    connection: socket.socket,
    request: Request,
    on_report: OnReport,
    on_progress: Callable[[Progress], None],
) -> tuple[Progress | None, bool]:
    progress: Progress | None = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    is_send = isinstance(request, SendRequest)
    with connection, suppress(ConnectionError):
        try:
            connection.sendall(wire.encode(_anchored(request)))
            for raw in msgpack.Unpacker(connection.makefile("rb", buffering=0), read_size=1 << 16):
                reply = msgspec.convert(raw, _Reply)
                if reply.error:
                    raise (UsageError if reply.is_usage else XferError)(reply.error)
                for report in reply.reports:
                    on_report(report)
                if reply.progress is None:
                    return None, False
                progress = (
                    msgspec.convert(reply.progress, Tally)
                    if is_send
                    else msgspec.convert(reply.progress, Visited)
                )
                if progress.is_done:
                    return progress, False
                on_progress(progress)
        except KeyboardInterrupt:
            return progress, True
    raise XferError("the running node stopped. Nothing is lost; run this again to resume.")


def _anchored(request: Request) -> Request:
    """The node has another working directory."""
    if not isinstance(request, SendRequest):
        return request
    paths = tuple(path and os.path.join(os.getcwdb(), path) for path in request.job.paths)
    return structs.replace(request, job=structs.replace(request.job, paths=paths))


@contextmanager
def _address(home: Home) -> Iterator[str]:
    directory = home.path / "control"
    directory.mkdir(0o700, exist_ok=True)
    with durable.opened(directory, durable.DIRECTORY) as fd:
        if os.fstat(fd).st_mode & 0o077:  # A copy or a restore may have lost its mode.
            os.fchmod(fd, 0o700)
        yield f"{linux.short_path(fd) or directory}/socket"  # An address has room for 107 bytes.
