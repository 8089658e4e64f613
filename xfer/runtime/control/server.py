"""The running node's end of the socket on which commands hand it their tasks.

A task ends when its command goes away, unless it was handed over with `--no-wait`. Those are kept
in `jobs/` until they are done, so that they outlast a restart.
"""

import os
import socket
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgpack
import msgspec
from msgspec import structs

from bus import wire
from bus.link.messages import CONTROL_LIMIT
from xfer.base.actions import Report
from xfer.base.errors import Unexpected, as_expected
from xfer.fs import durable
from xfer.origin.inputs.send import files_from_list
from xfer.runtime import tasks
from xfer.runtime.control.client import ControlReply, address
from xfer.runtime.control.requests import NewerSendRequest, SendRequest
from xfer.runtime.node_runtime import NodeRuntime
from xfer.runtime.tasks import Request, Task


class _Client:
    def __init__(self, connection: socket.socket | None) -> None:
        self.connection = connection
        self.incoming = msgpack.Unpacker(max_buffer_size=CONTROL_LIMIT)
        self.outgoing = b""
        self.reports: list[Report] = []
        self.task: Task | None = None
        self.kept: Path | None = None
        self.is_awaiting_log = self.is_over = False


class ControlServer:
    def __init__(self, runtime: NodeRuntime) -> None:
        self._runtime, self._jobs = runtime, runtime.home.path / "jobs"
        self._clients: list[_Client] = []
        runtime.loop.after_each_turn.append(self._conclude)
        self._open()

    def _open(self) -> None:
        runtime = self._runtime
        self._socket = socket.socket(socket.AF_UNIX)
        with address(runtime.home.path) as path:
            with suppress(FileNotFoundError):
                os.unlink(path)
            self._socket.bind(path)
        self._socket.listen()
        runtime.loop.readers[self._socket.fileno()] = self._accept
        for file in sorted(self._jobs.glob("*.job")):
            try:
                self._detach(wire.decode(file.read_bytes(), SendRequest | NewerSendRequest), file)
            except Exception as raised:
                error = as_expected(raised)
                runtime.on_report(Report("problem", f"the job {file.name} cannot go on: {error}"))

    def tick(self) -> None:
        for client in self._clients:
            if client.task and client.task.progress.is_done:
                if self._runtime.node.bus.trouble and client.connection:  # It could wait for ever.
                    self._end(client)
            elif client.task and not client.outgoing:
                self._reply(client, ControlReply(client.reports, client.task.progress))
            self._write(client)

    def _accept(self) -> None:
        with suppress(OSError):
            self._adopt(self._socket.accept()[0])

    def _adopt(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._clients.append(client := _Client(connection))
        self._runtime.loop.readers[connection.fileno()] = lambda: self._read(client)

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
                file = self._jobs / f"{self._runtime.loop.clock.utc_us}-{os.urandom(4).hex()}.job"
                durable.make_directories(self._jobs, 0o700)
                durable.write_file(file, wire.encode(request), 0o600)
                self._detach(request, file)
                client.is_over = True
                self._reply(client, ControlReply())
            else:
                client.task = tasks.begin(self._runtime, request, client.reports.append)
        except Exception as raised:
            error = as_expected(raised)
            if isinstance(error, Unexpected):
                self._runtime.loop.on_unexpected(error)
            client.is_over = True
            self._reply(client, ControlReply.refusing(error))

    def _detach(self, request: SendRequest, file: Path) -> None:
        client = _Client(None)
        patient = structs.replace(request, job=structs.replace(request.job, timeout_s=float("inf")))
        try:
            client.task = tasks.begin(self._runtime, patient, self._runtime.on_report)
        except Exception:  # The job would fail in the same way at each start.
            file.unlink()
            raise
        client.kept = file
        self._clients.append(client)

    def _conclude(self) -> None:
        """A command hears that its task is done only once the log has the task's events."""
        for client in self._clients:
            if client.task and client.task.progress.is_done and not client.is_awaiting_log:
                client.is_awaiting_log = True
                if client.task.is_logged:
                    self._runtime.node.bus.when_synced(partial(self._end, client))
                else:
                    self._end(client)

    def _end(self, client: _Client) -> None:
        if task := client.task:
            client.task, client.is_over = None, True
            self._runtime.loop.later(task.finish)  # Its last events should cross first.
            if client.kept:
                client.kept.unlink(missing_ok=True)
                files_from_list.sweep(self._runtime.home.path)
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
            del self._runtime.loop.readers[client.connection.fileno()]
            client.connection.close()
            client.connection, client.outgoing = None, b""
        if client.task:
            client.task.abandon()
        else:
            self._clients = [other for other in self._clients if other is not client]
