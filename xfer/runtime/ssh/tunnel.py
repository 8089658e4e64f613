"""Carry TCP connections over ssh's stdin and stdout. This works where sshd forbids forwarding.

A frame is a connection's number, a length and so many bytes. The first frame of a number opens
that connection and an empty one closes it. Number 0 is the heartbeat.
"""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

HEARTBEAT_S = 5.0
_HEADER = struct.Struct(">II")
_FRAME_BYTES = 1 << 20
_CONNECTIONS = 16


class Tunnel:
    """Owns one end's connections, with a thread that reads each."""

    def __init__(self, incoming: IO[bytes], write: Callable[[memoryview], object]) -> None:
        """`write` must write all the bytes that it is given."""
        self._incoming, self._write = incoming, write
        self._connections: dict[int, socket.socket] = {}
        self._threads: list[threading.Thread] = []
        self._newest = 0
        self._writing, self._changing = threading.Lock(), threading.Lock()
        self.frames = 0  # The number received so far.

    def add(self, connection: socket.socket) -> None:
        """Carry a new connection. Only the sender's end calls this."""
        self._newest += 1
        self._carry(self._newest, connection, announce=True)

    def beat(self) -> None:
        self._send_empty_frame(0)

    def run(self, connect: Callable[[], socket.socket] | None = None) -> None:
        """Deliver incoming frames until ssh ends. Only the receiver's end passes `connect`."""
        while len(header := self._read(_HEADER.size)) == _HEADER.size:
            number, size = _HEADER.unpack(header)
            if size > _FRAME_BYTES:  # Something else writes to ssh's stdout.
                return
            data = self._read(size)
            self.frames += 1
            if connect and number > self._newest:
                self._newest = number
                try:
                    self._carry(number, connect(), announce=False)
                except OSError:
                    self._send_empty_frame(number)
            elif data and (connection := self._connections.get(number)):
                with suppress(OSError):
                    connection.sendall(data)
            elif not data:
                self._cut(number)

    def close(self) -> None:
        """Close every connection. First shut ssh's streams, and stop calling `add`."""
        for number in list(self._connections):
            self._cut(number)
        for thread in self._threads:
            thread.join()

    def _carry(self, number: int, connection: socket.socket, announce: bool) -> None:
        if len(self._connections) >= _CONNECTIONS:
            connection.close()
            return
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connections[number] = connection
        if announce:
            self._send_empty_frame(number)
        thread = threading.Thread(target=self._forward, args=(number, connection), daemon=True)
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]
        thread.start()

    def _forward(self, number: int, connection: socket.socket) -> None:
        frame = memoryview(bytearray(_HEADER.size + _FRAME_BYTES))
        with suppress(OSError):
            while size := connection.recv_into(frame[_HEADER.size :]):
                _HEADER.pack_into(frame, 0, number, size)
                with self._writing:
                    self._write(frame[: _HEADER.size + size])
        with self._changing:
            self._connections.pop(number).close()
        self._send_empty_frame(number)

    def _cut(self, number: int) -> None:
        with self._changing, suppress(KeyError, OSError):
            self._connections[number].shutdown(socket.SHUT_RDWR)

    def _send_empty_frame(self, number: int) -> None:
        with self._writing, suppress(OSError):
            self._write(memoryview(_HEADER.pack(number, 0)))

    def _read(self, size: int) -> bytes:
        try:
            return self._incoming.read(size)
        except OSError:
            return b""
