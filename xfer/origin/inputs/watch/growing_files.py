"""Limit how often a watch ships a file that is still growing."""

from msgspec import Struct

from bus.clock import Clock
from xfer.origin.originals import Original
from xfer.origin.ship.shipment import Order

# Each version is sent whole, so a larger file waits longer before its next version.
_PAUSE_S, _BYTES_PER_S = 10.0, 1e6


class _File(Struct):
    due_s: float = 0.0
    orders: dict[str, Order] = {}  # By the sink that has yet to answer.


class GrowingFiles:
    """For each growing file: when its next version may go, and which sinks are getting one."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._files: dict[bytes, _File] = {}
        self._file_of: dict[Order, _File] = {}

    def wait_s(self, source: bytes) -> float:
        return max(0, self._files.get(source, _File()).due_s - self._clock.now_s)

    def idle_sinks(self, source: bytes, sinks: tuple[str, ...]) -> tuple[str, ...]:
        """A sink that is still getting one version is not sent the next."""
        busy = self._files.get(source, _File()).orders
        return tuple(sink for sink in sinks if sink not in busy)

    def ordered(self, original: Original, order: Order) -> None:
        file = self._file_of[order] = self._files.setdefault(original.source, _File())
        file.due_s = self._clock.now_s + max(_PAUSE_S, original.size / _BYTES_PER_S)
        file.orders |= dict.fromkeys(order.plan.to, order)

    def answered(self, order: Order, sink: str) -> None:
        if (file := self._file_of.get(order)) and file.orders.get(sink) is order:
            del file.orders[sink]

    def closed(self, order: Order) -> None:
        self._file_of.pop(order, None)

    def prune(self) -> None:
        now_s = self._clock.now_s
        self._files = {s: f for s, f in self._files.items() if f.orders or f.due_s > now_s}
