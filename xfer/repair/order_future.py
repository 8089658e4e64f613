"""Follow an order at a shipper, so that a coroutine can await its end."""

from xfer.base.coroutine_runner import Future
from xfer.formats.events import Displaced, Failed
from xfer.origin.originals import Original
from xfer.origin.ship.shipment import Client, Observer, Order, Outcome


class OrderFuture(Client, Observer):
    """The client and the observer of one order."""

    def __init__(self) -> None:
        self.over: Future[None] = Future()
        self.confirmed: set[bytes] = set()
        self.failures: dict[bytes, Failed] = {}
        # By path, where the name was taken and the sink gave one of the two files another name.
        self.displacements: dict[bytes, Displaced] = {}
        self.trouble = ""
        self.progress_reports = 0  # While this count stands still, the order is stalled.

    def closed(self, order: Order, outcome: Outcome) -> None:
        self.over.give(None)

    def progressed(self, sink: str, payload_bytes: int) -> None:
        self.progress_reports, self.trouble = self.progress_reports + 1, ""

    def troubled(self, sink: str, reason: str) -> None:
        self.trouble = reason

    def failed(self, failure: Failed) -> None:
        self.failures[failure.path] = failure

    def displaced(self, sink: str, event: Displaced) -> None:
        self.displacements[event.path] = event

    def delivered(self, sink: str, originals: list[Original], had: list[Original]) -> None:
        self.confirmed.update(original.path for original in originals + had)
