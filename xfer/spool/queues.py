"""What waits for each sink, and what goes next. It holds handles; the store holds the bytes.

A packet leaves its queue when the next hop has taken it, or when one of its names is released.
"""

import heapq
import itertools
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct

from bus.names import Holdings
from xfer.actions import Emit, Passed, Work, ignore
from xfer.packet.manifest import Header
from xfer.spool.stores import Store


class Queued(Struct, eq=False):
    shipment: str
    number: int
    sink: str
    hops: int
    size: int
    rank: tuple[int, int]  # The lowest goes first.

    @property
    def name(self) -> str:
        return f"{self.shipment.replace('/', '.')}.{self.number:06d}"

    def __lt__(self, other: "Queued") -> bool:
        return self.rank < other.rank


class Queues:
    def __init__(self, store: Store, emit: Emit) -> None:
        self._store, self._emit = store, emit
        self._waiting: dict[str, list[Queued]] = {}  # Heaps, which may still list the released.
        self._holdings: Holdings[Queued] = Holdings()
        self._serials = itertools.count()
        emit(Work(store.lane, self._clear, failed=ignore))

    def __len__(self) -> int:
        return len(self._holdings)

    def add(self, header: Header, sinks: Sequence[str], data: memoryview, hops: int = 0) -> None:
        rank = (-header.priority, next(self._serials))
        packets = [Queued(header.shipment, header.packet, s, hops, len(data), rank) for s in sinks]
        for packet in packets:
            self._holdings.hold(packet, [f"{header.shipment}/{packet.sink}", *header.names])

        def stored(_: None) -> None:
            for packet in packets:
                self.put_back(packet)

        def failed(_: Exception) -> None:
            for packet in packets:
                self.passed(packet, kept=False)

        put = partial(self._store.put, packets[0].name, sinks, data)
        self._emit(Work(self._store.lane, put, stored, failed))

    def peek(self, sink: str) -> Queued | None:
        waiting = self._waiting.get(sink)
        while waiting and waiting[0] not in self._holdings:
            heapq.heappop(waiting)
        return waiting[0] if waiting else None

    def take(self, sink: str, then: Callable[[Queued, memoryview | None], None]) -> None:
        """Load what `peek` showed. It stays held until it is `passed` or `put_back`."""
        packet = heapq.heappop(self._waiting[sink])

        def failed(_: Exception) -> None:
            self.passed(packet, kept=False)
            then(packet, None)

        get = partial(self._store.get, packet.name, sink)
        self._emit(Work(self._store.lane, get, partial(then, packet), failed))

    def put_back(self, packet: Queued) -> None:
        if packet in self._holdings:
            heapq.heappush(self._waiting.setdefault(packet.sink, []), packet)

    def passed(self, packet: Queued, kept: bool) -> None:
        if packet in self._holdings:
            self._holdings.drop(packet)
            self._remove(packet)
            self._emit(Passed(packet.shipment, packet.number, packet.sink, kept))

    def release(self, name: str) -> None:
        for packet in self._holdings.release(name):
            self._remove(packet)

    def _clear(self) -> None:
        """What an earlier process queued belongs to shipments that are made anew or cancelled."""
        for name, sink in self._store.held():
            self._store.remove(name, sink)

    def _remove(self, packet: Queued) -> None:
        remove = partial(self._store.remove, packet.name, packet.sink)
        self._emit(Work(self._store.lane, remove, failed=ignore))
