"""Close a connection whose message never ends.

libzmq buffers every frame of a message until the last has come. It does not limit their number, and
we cannot see them. So this compares the kernel's count of received bytes with the count when a
message was last read. An honest peer is never more than its window ahead.
"""

from contextlib import suppress

from bus.link.socket_options import TcpInfo, borrowed
from bus.link.window import OUTSTANDING_LIMIT

MESSAGE_LIMIT = OUTSTANDING_LIMIT
REASON = f"a message is past the limit of {MESSAGE_LIMIT >> 20} MiB in all its frames"

_EVERY_S = 0.09  # This is just under the event loop's tick, so that every tick checks.


class MessageSizeGuard:
    """Tracks the unread bytes of each connection by its descriptor, which libzmq still owns."""

    def __init__(self, tcp_info: TcpInfo) -> None:
        self._tcp_info = tcp_info
        self._count_at_last_message: dict[int, int] = {}  # By descriptor.
        self._heard: set[int] = set()
        self._check_at_s = 0.0

    def opened(self, fd: int) -> None:
        self._count_at_last_message[fd] = 0

    def closed(self, fd: int) -> None:
        self._count_at_last_message.pop(fd, None)

    def heard(self, fd: int) -> None:
        self._heard.add(fd)

    def cut_overfull(self, now_s: float) -> list[int]:
        if now_s < self._check_at_s:
            return []
        self._check_at_s, heard, self._heard = now_s + _EVERY_S, self._heard, set()
        cut = [fd for fd in self._count_at_last_message if self._cut_if_overfull(fd, fd in heard)]
        for fd in cut:
            self.closed(fd)
        return cut

    def _cut_if_overfull(self, fd: int, was_heard: bool) -> bool:
        import socket

        with suppress(OSError), borrowed(fd) as connection:
            count = self._tcp_info.bytes_received(connection)
            if was_heard:
                self._count_at_last_message[fd] = count
            if count - self._count_at_last_message[fd] > MESSAGE_LIMIT:
                connection.shutdown(socket.SHUT_RDWR)
                return True
        return False
