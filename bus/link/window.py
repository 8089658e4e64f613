"""How many bytes may be on their way, following the path's bandwidth and delay.

The window grows while acknowledgements come about as fast as they ever have, and shrinks once
they queue. So a fat path fills, and on a thin one little stands in front of an urgent message.
"""

from bus.link.messages import CHUNK_BYTES

_QUEUEING_S = 0.1
_SMALLEST = 16 << 10
_LARGEST = 32 << 20
OUTSTANDING_LIMIT = 40 << 20  # No honest peer is so far ahead of what we have read.


class Window:
    def __init__(self) -> None:
        self._size = 48 << 10
        self._in_flight = self._since_ack_request = 0
        self._best_round_trip_s = float("inf")

    def is_open(self) -> bool:
        return self._in_flight < self._size

    def chunk_bytes(self) -> int:
        return min(self._size // 4, CHUNK_BYTES)

    def sent(self, size: int) -> bool:
        """Returns whether to ask for an acknowledgement: a few for each window are enough."""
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
