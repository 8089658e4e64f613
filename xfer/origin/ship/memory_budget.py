"""Count the files that shipments keep in memory. The log can stand in for them."""

from xfer.origin.ship.shipment import Shipment

FILES_IN_MEMORY = 20_000
_FEW_FILES = 2  # A shipment of so few is no smaller without them.


class MemoryBudget:
    def __init__(self) -> None:
        self._shipments: dict[Shipment, None] = {}
        self._files = 0

    def add(self, shipment: Shipment) -> None:
        plan = shipment.order.plan  # Only a watch's set can be made again from the log.
        if shipment.order.files > _FEW_FILES and (plan.watch or not plan.set_files):
            self._shipments[shipment] = None
            self._files += shipment.order.files

    def discard(self, shipment: Shipment) -> None:
        if shipment in self._shipments:
            del self._shipments[shipment]
            self._files -= shipment.order.files

    def excess(self) -> Shipment | None:
        """The oldest, while they hold too many."""
        return next(iter(self._shipments)) if self._files > FILES_IN_MEMORY else None
