"""Count the files that shipments keep in memory, and say which shipment should drop its list."""

from xfer.formats.shipment_kinds import AtomicSet
from xfer.origin.ship.shipment import Shipment

FILES_IN_MEMORY = 20_000
_FEW_FILES = 2  # A shipment of so few files would save no memory by dropping them.


class MemoryBudget:
    """Owns a count of the files of some shipments, which could be read back from the log."""

    def __init__(self) -> None:
        self._shipments: dict[Shipment, None] = {}
        self._files = 0

    def add(self, shipment: Shipment) -> None:
        plan = shipment.order.plan
        # Among atomic sets, only a watch's can be rebuilt from the log.
        can_be_rebuilt = plan.watch or not isinstance(shipment.kind, AtomicSet)
        if shipment.order.files > _FEW_FILES and can_be_rebuilt:
            self._shipments[shipment] = None
            self._files += shipment.order.files

    def discard(self, shipment: Shipment) -> None:
        if shipment in self._shipments:
            del self._shipments[shipment]
            self._files -= shipment.order.files

    def excess(self) -> Shipment | None:
        """The oldest shipment, if the budget is exceeded."""
        return next(iter(self._shipments)) if self._files > FILES_IN_MEMORY else None
