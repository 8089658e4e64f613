"""What an operator asks of the stages. Every command that drives a node imports this."""

from typing import Literal

from msgspec import Struct

from xfer.base.request_requirements import RequestRequirements

Order = Literal["retried", "held", "released", "skipped"]


class EntrySelection(Struct, frozen=True):
    """An entry must fit each part that is given."""

    # Shipments, patterns and paths in an inbox, each with the absolute path that it may mean.
    targets: tuple[tuple[bytes, bytes], ...] = ()
    stage: str = ""  # That it has come to.
    statuses: tuple[str, ...] = ()
    origin: str = ""


class StagesRequest(Struct, tag="stages"):
    order: Order
    selection: EntrySelection
    by: str = ""

    def needs(self) -> RequestRequirements:
        return RequestRequirements()
