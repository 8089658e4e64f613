"""The running node's end of the control socket, on which commands hand it their requests.

A task ends when its command goes away, unless it is a send with `--no-wait`. Such a send is stored
in `jobs/` until it is done, so that it outlasts a restart.
"""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgpack
import msgspec
from msgspec import structs

from bus import wire
from bus.link.messages import CONTROL_LIMIT
from xfer.base.actions import OnReport, Report
from xfer.base.errors import Unexpected, as_expected
from xfer.fs import durable
from xfer.origin.inputs.send import files_from_list
from xfer.runtime.control.client import VERSION, ControlReply, OtherVersion, address
from xfer.runtime.control.requests import Request, SendRequest, Task
from xfer.runtime.event_loop import EventLoop

BeginTask = Callable[[Request, OnReport], Task]


class _StoredSend(SendRequest, tag=False):
    """A file in `jobs/`. Its tag is ignored, because release 0.2.0 also stored `send-2`."""


class _Client:
    """One command and its task. A stored send has no connection."""

    def __init__(self, connection: socket.socket | None) -> None:
        self.connection = connection
        self.incoming = msgpack.Unpacker(max_buffer_size=CONTROL_LIMIT)
        self.outgoing = b""
        self.reports: list[Report] = []
        self.task: Task | None = None
        self.job_file: Path | None = None
        self.is_awaiting_log = self.is_over = False


class ControlServer:
    """Owns the connections of commands, and the tasks that they and `jobs/` have started."""

    def __init__(self, loop: EventLoop, begin: BeginTask, on_report: OnReport) -> None:
        self._loop, self._bus, self._home = loop, loop.node.bus, loop.node.home.path
        self._jobs = self._home / "jobs"
        self._begin_task, self._on_report = begin, on_report
        self._clients: list[_Client] = []
        loop.after_each_turn.append(self._end_done_tasks)

    def listen(self) -> socket.socket:
        """Open the home's control socket, and resume the stored sends."""
        listener = socket.socket(socket.AF_UNIX)
        with address(self._home) as path:
            Path(path).unlink(missing_ok=True)
            listener.bind(path)
        listener.listen()
        self._loop.readers[listener.fileno()] = partial(self._accept, listener)
        for file in sorted(self._jobs.glob("*.job")):
            try:
                self._begin_stored(wire.decode(file.read_bytes(), _StoredSend), file)
            except Exception as raised:
                error = as_expected(raised)
                self._on_report(Report("problem", f"the job {file.name} cannot go on: {error}"))
        return listener

    def serve(self, connection: socket.socket) -> None:
        """Take over a command's connection, and wait for its request."""
        connection.setblocking(False)
        self._clients.append(client := _Client(connection))
        self._loop.readers[connection.fileno()] = partial(self._read, client)

    def tell_all(self, reports: list[Report]) -> bool:
        """Pass the reports to every command, and return whether there was any."""
        for client in self._clients:
            client.reports += reports
        return bool(self._clients)

    def hang_up_all(self) -> None:
        for client in self._clients:
            self._hang_up(client)

    def tick(self) -> None:
        for client in self._clients:
            if client.task and client.task.progress.is_done:
                # While the log cannot be written, the command could wait for it for ever.
                if self._bus.trouble and client.connection:
                    self._end(client)
            elif client.task and not client.outgoing:
                self._reply(client, ControlReply(client.reports, client.task.progress))
            self._write(client)

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            self.serve(listener.accept()[0])

    def _read(self, client: _Client) -> None:
        try:
            data = client.connection.recv(1 << 16) if client.connection else b""
            client.incoming.feed(data)
            messages = list(client.incoming)
        except (OSError, ValueError, msgpack.UnpackException):
            data = b""
        if not data:
            self._hang_up(client)
        elif messages and not (client.task or client.is_over):
            self._on_request(client, messages[0])

    def _on_request(self, client: _Client, message: object) -> None:
        try:
            request = _request_in(message)
            client.outgoing = wire.encode(VERSION)
            self._write(client)
            if isinstance(request, SendRequest) and not request.wait:
                file = self._jobs / f"{self._loop.clock.utc_us}-{os.urandom(4).hex()}.job"
                durable.make_directories(self._jobs, 0o700)
                durable.write_file(file, wire.encode(request), 0o600)
                self._begin_stored(request, file)
                client.is_over = True
                self._reply(client, ControlReply())
            elif client.connection:  # The write above may have found that the command is gone.
                client.task = self._begin_task(request, client.reports.append)
        except Exception as raised:
            error = as_expected(raised)
            if isinstance(error, Unexpected):
                self._loop.on_unexpected(error)
            client.is_over = True
            self._reply(client, ControlReply.refusing(error))

    def _begin_stored(self, request: SendRequest, file: Path) -> None:
        client = _Client(None)
        patient = structs.replace(request, job=structs.replace(request.job, timeout_s=float("inf")))
        try:
            client.task = self._begin_task(patient, self._on_report)
        except Exception:  # The job would fail in the same way at each start.
            file.unlink()
            raise
        client.job_file = file
        self._clients.append(client)

    def _end_done_tasks(self) -> None:
        """A command hears that its task is done only once the log has the task's events."""
        for client in self._clients:
            if client.task and client.task.progress.is_done and not client.is_awaiting_log:
                client.is_awaiting_log = True
                if client.task.is_logged:
                    self._bus.when_synced(partial(self._end, client))
                else:
                    self._end(client)

    def _end(self, client: _Client) -> None:
        if task := client.task:
            client.task, client.is_over = None, True
            # `finish` may close a link, which the task's last events should cross first.
            self._loop.later(task.finish)
            if client.job_file:
                client.job_file.unlink(missing_ok=True)
                files_from_list.sweep(self._home)
            self._reply(client, ControlReply(client.reports, task.progress))

    def _reply(self, client: _Client, reply: ControlReply) -> None:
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
            del self._loop.readers[client.connection.fileno()]
            client.connection.close()
            client.connection, client.outgoing = None, b""
        if client.task:
            client.task.abandon()
        else:  # Build a new list, because a caller may be iterating over this one.
            self._clients = [other for other in self._clients if other is not client]


def _request_in(message: object) -> Request:
    with suppress(msgspec.ValidationError):
        version, request = msgspec.convert(message, tuple[int, Request], builtin_types=(bytes,))
        if version == VERSION:
            return request
    raise OtherVersion
