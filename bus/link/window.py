"""How many bytes may be in flight on a link, following the path's bandwidth and delay.

The window grows while round trips stay near the shortest seen, and shrinks once they lengthen. So a
fast path is filled, and on a slow one little is queued in front of an urgent message.
"""

from bus.link.messages import CHUNK_BYTES

_QUEUEING_S = 0.1
_SMALLEST = 16 << 10
_LARGEST = 32 << 20
OUTSTANDING_LIMIT = 40 << 20  # No honest peer is so far ahead of what we have read.


class Window:
    """Owns the count of one session's unacknowledged bytes, and their limit."""

    def __init__(self) -> None:
        self._size = 48 << 10
        self._in_flight = self._since_ack_request = 0
        self._best_round_trip_s = float("inf")

    def is_open(self) -> bool:
        return self._in_flight < self._size

    def chunk_bytes(self) -> int:
        return min(self._size // 4, CHUNK_BYTES)

    def sent(self, size: int) -> bool:
        """Count sent bytes, and return whether to ask for an `Ack`. A few a window are enough."""
        self._in_flight += size
        self._since_ack_request += size
        if self._since_ack_request < self._size // 4 and self.is_open():
            return False
        self._since_ack_request = 0
        return True

    def acknowledged(self, size: int, round_trip_s: float) -> None:
        self._in_flight -= size
        self._best_round_trip_s = min(self._best_round_trip_s, round_trip_s)
        queueing = round_trip_s > 1.5 * self._best_round_trip_s + _QUEUEING_S
        change = -size // 2 if queueing else size
        self._size = max(_SMALLEST, min(self._size + change, _LARGEST))
