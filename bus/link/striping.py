"""One ordered stream of messages over several connections, with no socket.

Messages are cut into numbered slices, and each slice takes the least loaded connection. The far end
puts them back in order, so a session cannot tell several connections from one. Nothing is sent
twice, so the loss of any connection must end the whole link.
"""

from collections.abc import Callable, Iterator

from bus import wire
from bus.errors import BusError
from bus.link.messages import CHUNK_BYTES, MARK, Frames, Slice, SliceAck
from bus.link.window import OUTSTANDING_LIMIT

_FIRST_CAPACITY_BYTES = 32 << 10  # A new TCP connection delivers this in two round trips.
_FULL_CAPACITY_BYTES = 2 << 20
_EARLY_SLICES = 4096  # This is four times the slices that the largest window holds.


class _ConnectionLoad:
    """The bytes in flight on one connection, and an estimate of how many it can carry.

    The estimate starts low, because TCP starts slowly and one late slice delays all later ones.
    """

    def __init__(self, capacity: int) -> None:
        self.in_flight, self.capacity = 0, capacity

    def slice_bytes(self) -> int:
        return max(self.capacity // 4, _FIRST_CAPACITY_BYTES)

    def fullness(self) -> float:
        return self.in_flight / self.capacity


class Striper:
    """Owns the order of one link's slices: it cuts outgoing messages, and joins incoming ones."""

    def __init__(self, first: int, transmit: Callable[[int, Frames], None]) -> None:
        self.first, self._transmit = first, transmit
        self._loads = {first: _ConnectionLoad(_FULL_CAPACITY_BYTES)}
        self._sent = self._due = 0
        self._early: dict[int, tuple[Slice, Frames]] = {}
        self._early_bytes = 0
        self._begun = bytearray()

    def add(self, connection: int) -> None:
        self._loads[connection] = _ConnectionLoad(_FIRST_CAPACITY_BYTES)

    def use_first_only(self) -> None:
        """Send on the first connection alone. The others may still bring slices."""
        self._loads = {self.first: self._loads[self.first]}

    def send(self, frames: Frames) -> None:
        head, *rest = frames
        if not rest:
            self._send_slice(self.first, bytes(head))
            return
        data = memoryview(rest[0])
        while True:
            connection, load = min(self._loads.items(), key=lambda item: item[1].fullness())
            size = load.slice_bytes() if len(self._loads) > 1 else len(data)
            if len(data) <= size * 3 // 2:
                load.in_flight += len(data)
                self._send_slice(connection, bytes(head), data)
                return
            load.in_flight += size
            self._send_slice(connection, None, data[:size])
            data = data[size:]

    def on_ack(self, connection: int, size: int) -> None:
        if (load := self._loads.get(connection)) is None:
            return
        if size > load.in_flight:
            raise BusError("slices were acknowledged that were never sent")
        load.in_flight -= size
        load.capacity = min(load.capacity + size, _FULL_CAPACITY_BYTES)

    def on_slice(self, connection: int, piece: Slice, rest: Frames) -> Iterator[Frames]:
        """Yield each message that is now complete and next in order."""
        if piece.number < self._due or piece.number in self._early or len(rest) > 1:
            raise BusError("a slice came out of turn")
        self._early[piece.number] = piece, rest
        self._early_bytes += _size(piece, rest)
        if self._early_bytes > OUTSTANDING_LIMIT or len(self._early) > _EARLY_SLICES:
            limit = f"{OUTSTANDING_LIMIT >> 20} MiB, or {_EARLY_SLICES} of them"
            raise BusError(f"slices that came early are past the limit of {limit}")
        if rest:
            self._transmit(connection, [MARK, wire.encode(SliceAck(len(rest[0])))])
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
