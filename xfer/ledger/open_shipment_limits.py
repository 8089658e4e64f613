"""Limit how much of this node's memory the open shipments of other origins may take.

A plan past the limit is not opened, and its origin is told to wait. Once some of that origin's
shipments have been released, it is told to plan the shipment again.
"""

from msgspec import Struct

from xfer.formats import event_lines
from xfer.formats.events import Planned

_LIMIT_BYTES = 150_000_000  # For one origin. That is over 100,000 ordinary shipments.
_ASSURED_BYTES = 100_000  # An origin may have so much open, whatever the others have.
_SHIPMENT_BYTES, _ITEM_BYTES, _SINK_BYTES = 1100, 100, 200
REASON = "{} has as many shipments open at {} as it may. This one waits until some are released"


class OriginQuotas(Struct):
    """Counts the memory that each other origin's open shipments take."""

    used: dict[str, int] = {}  # Bytes, by origin.
    total: int = 0

    def is_spent(self, origin: str) -> bool:
        """An origin's own bytes count twice, so it can take only half of what others leave."""
        own = self.used.get(origin, 0)
        return own >= _ASSURED_BYTES and self.total + own >= 2 * _LIMIT_BYTES

    def charge(self, origin: str, size: int) -> None:
        """A negative size is a refund."""
        self.total += size
        if used := self.used.pop(origin, 0) + size:
            self.used[origin] = used


def cost_of(plan: Planned) -> int:
    """Estimate the memory that an open plan takes. Each item of a list is a separate object."""
    line = event_lines.to_line("", "", plan)
    items = line.count(",") + line.count("+")
    return _SHIPMENT_BYTES + len(line) + _ITEM_BYTES * items + _SINK_BYTES * len(plan.to)
