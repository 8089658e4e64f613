"""Link a node to its own inbox. A packet takes the same steps there as after any other hop."""

import itertools
from collections.abc import Callable

from bus.link.session import PacketTaken
from xfer.base.actions import Arrived

_MOST_UNTAKEN = 4


class Loopback:
    """Hands each packet back to this node as one that has arrived."""

    def __init__(self, link: int, name: str, emit: Callable[[Arrived | PacketTaken], None]) -> None:
        self.link, self.peer, self._emit = link, name, emit
        self._serials = itertools.count()
        self._untaken: set[int] = set()

    def wants_packet(self, size: int, priority: int) -> bool:
        return len(self._untaken) < _MOST_UNTAKEN

    def send_packet(self, label: bytes, data: memoryview, priority: int) -> int:
        self._untaken.add(serial := next(self._serials))

        def done(kept: bool) -> None:
            self._untaken.discard(serial)
            self._emit(PacketTaken(self.link, serial, kept))

        self._emit(Arrived(data, (self.peer,), (self.peer,), done))
        return serial

    def withdraw(self, serial: int) -> None:
        """Nothing is saved by stopping, because the sink has the packet already."""
