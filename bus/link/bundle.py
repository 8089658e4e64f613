"""One ordered stream of messages over several connections, with no socket.

Messages are cut into numbered slices, and each slice takes the connection that has least on
its way. The far end puts them back in order, so a session cannot tell a bundle from one connection.
Nothing is sent twice: whoever loses a connection must end the whole link.
"""

from collections.abc import Callable, Iterator

from bus import wire
from bus.errors import BusError
from bus.link.messages import CHUNK_BYTES, MARK, Frames, Got, Slice
from bus.link.window import OUTSTANDING_LIMIT

_COLD_BYTES = 32 << 10  # A new connection brings this in two round trips.
_WARM_BYTES = 2 << 20
_EARLY_SLICES = 4096  # The largest window holds a quarter as many.


class _Strand:
    """A new one is given little at first, as TCP starts slowly and all wait for its slices."""

    def __init__(self, warmth: int) -> None:
        self.in_flight, self.warmth = 0, warmth

    def slice_bytes(self) -> int:
        return max(self.warmth // 4, _COLD_BYTES)

    def load(self) -> float:
        return self.in_flight / self.warmth


class Bundle:
    def __init__(self, first: int, transmit: Callable[[int, Frames], None]) -> None:
        self._first, self._transmit = first, transmit
        self._strands = {first: _Strand(_WARM_BYTES)}
        self._sent = self._due = 0
        self._early: dict[int, tuple[Slice, Frames]] = {}
        self._early_bytes = 0
        self._begun = bytearray()

    def add(self, connection: int) -> None:
        self._strands[connection] = _Strand(_COLD_BYTES)

    def narrow(self) -> None:
        """Send on the first connection alone. The others may still bring slices."""
        self._strands = {self._first: self._strands[self._first]}

    def send(self, frames: Frames) -> None:
        head, *rest = frames
        if not rest:
            self._send_slice(self._first, bytes(head))
            return
        data = memoryview(rest[0])
        while True:
            connection, strand = min(self._strands.items(), key=lambda item: item[1].load())
            size = strand.slice_bytes() if len(self._strands) > 1 else len(data)
            if len(data) <= size * 3 // 2:
                strand.in_flight += len(data)
                self._send_slice(connection, bytes(head), data)
                return
            strand.in_flight += size
            self._send_slice(connection, None, data[:size])
            data = data[size:]

    def on_got(self, connection: int, size: int) -> None:
        if (strand := self._strands.get(connection)) is None:
            return
        if size > strand.in_flight:
            raise BusError("slices were acknowledged that were never sent")
        strand.in_flight -= size
        strand.warmth = min(strand.warmth + size, _WARM_BYTES)

    def on_slice(self, connection: int, piece: Slice, rest: Frames) -> Iterator[Frames]:
        """Yields the messages that are now whole, and whose turn has come."""
        if piece.number < self._due or piece.number in self._early or len(rest) > 1:
            raise BusError("a slice came out of turn")
        self._early[piece.number] = piece, rest
        self._early_bytes += _size(piece, rest)
        if self._early_bytes > OUTSTANDING_LIMIT or len(self._early) > _EARLY_SLICES:
            limit = f"{OUTSTANDING_LIMIT >> 20} MiB, or {_EARLY_SLICES} of them"
            raise BusError(f"slices that came early are past the limit of {limit}")
        if rest:
            self._transmit(connection, [MARK, wire.encode(Got(len(rest[0])))])
        while self._due in self._early:
            piece, rest = self._early.pop(self._due)
            self._due += 1
            self._early_bytes -= _size(piece, rest)
            if rest and (self._begun or piece.head is None):
                self._begun += rest[0]
                if len(self._begun) > CHUNK_BYTES:
                    raise BusError("slices add up to more than a chunk")
            if piece.head is not None:
                begun, self._begun = self._begun, bytearray()
                yield [piece.head, memoryview(begun)] if begun else [piece.head, *rest]

    def _send_slice(self, connection: int, head: bytes | None, *data: memoryview) -> None:
        self._sent += 1
        self._transmit(connection, [MARK, wire.encode(Slice(self._sent - 1, head)), *data])


def _size(piece: Slice, rest: Frames) -> int:
    return len(piece.head or b"") + sum(map(len, rest))
