"""What the parts of one inbox's `Sink` share, and which shipments they still wait for."""

from msgspec import Struct

from bus.clock import Clock
from xfer.base.actions import Emit
from xfer.formats.events import Planned
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.shipment_kinds import AtomicSet, Delivery
from xfer.ledger.fold import OpenShipment
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.ledger_store import LedgerStore
from xfer.sink.stores.directory.inbox import Inbox


class SinkContext(Struct, frozen=True):
    """One inbox, and the parts of the node that are needed to deliver into it."""

    name: str  # This node's.
    ledger_store: LedgerStore
    owners: PathOwnersIndex
    clock: Clock
    emit: Emit
    inbox: Inbox

    def awaited(self, name: str) -> OpenShipment | None:
        """The shipment, if it is open, has files for this node, and lacks our receipt."""
        shipment = self.ledger_store.ledger.shipments.get(name)
        if shipment is None or self.name not in shipment.plan.to:
            return None
        is_sound = shipment.plan.algorithm in ALGORITHMS and shipment.plan.packets >= 1
        is_sound &= isinstance(shipment.kind, (Delivery, AtomicSet))
        return shipment if is_sound and self.name not in shipment.receipts else None

    def awaited_plans(self) -> list[Planned]:
        shipments = map(self.awaited, self.ledger_store.ledger.shipments)
        return [shipment.plan for shipment in shipments if shipment]
