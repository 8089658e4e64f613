"""A TCP proxy on loopback that acts as a bad link: it counts, holds back, throttles and cuts."""

import socket
import threading
import time
from contextlib import suppress

UP, DOWN = 0, 1  # UP is from the end that dials, and DOWN is back to it.


class Proxy:
    def __init__(self, target_port: int, bytes_per_s: float | None = None) -> None:
        self._target_port, self._bytes_per_s = target_port, bytes_per_s
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = int(self._server.getsockname()[1])
        self.passed = [0, 0]
        self.swallowed = 0  # Bytes that the proxy received and discarded.
        self.recorded: bytearray | None = None
        self._hold: tuple[int, int, int] | None = None
        self._silenced: set[socket.socket] = set()
        self._changed = threading.Condition()
        self._sockets: list[socket.socket] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, direction: int, after_bytes: int, counted: int = UP) -> None:
        """Block `direction` once `after_bytes` have passed in the direction `counted`."""
        self._hold = (direction, after_bytes, counted)

    def release(self) -> None:
        with self._changed:
            self._hold = None
            self._changed.notify_all()

    def silence(self) -> None:
        """Make the open connections discard everything, and never close. New connections work."""
        self._silenced.update(self._sockets)

    def cut(self) -> None:
        ends, self._sockets = self._sockets, []
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.release()

    def close(self) -> None:
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.cut()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near = self._server.accept()[0]
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with (
            near,
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self._target_port)) as far,
        ):
            self._sockets += [near, far]
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            down = threading.Thread(target=self._pump, args=(far, near, DOWN), daemon=True)
            down.start()
            self._pump(near, far, UP)
            down.join()

    def _pump(self, source: socket.socket, target: socket.socket, direction: int) -> None:
        size = min(1 << 20, int(self._bytes_per_s / 50)) if self._bytes_per_s else 1 << 20
        with suppress(OSError):
            while data := source.recv(size):
                with self._changed:
                    self._changed.wait_for(lambda: not self._is_held(direction))
                if source in self._silenced or source not in self._sockets:
                    self.swallowed += len(data)
                    continue
                if self._bytes_per_s:
                    time.sleep(len(data) / self._bytes_per_s)
                if self.recorded is not None:
                    self.recorded += data
                self.passed[direction] += len(data)
                target.sendall(data)
        if source not in self._silenced:
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

    def _is_held(self, direction: int) -> bool:
        hold = self._hold
        return hold is not None and hold[0] == direction and self.passed[hold[2]] >= hold[1]
