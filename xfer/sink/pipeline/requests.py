"""The requests of `xfer stages`. Every command that drives a node imports this module."""

from typing import Literal

from msgspec import Struct

from xfer.base.one_off_node_needs import RequestRequirements

Order = Literal["retried", "held", "released", "skipped"]


class EntrySelection(Struct, frozen=True):
    """Selects files in the stages. A file must match each field that is given."""

    # Shipments, patterns and paths in an inbox, each with the absolute path that it may mean.
    targets: tuple[tuple[bytes, bytes], ...] = ()
    stage: str = ""  # The stage that the file has reached.
    statuses: tuple[str, ...] = ()
    origin: str = ""


class StagesRequest(Struct, tag="stages"):
    """Asks a node to retry, hold, release or skip the selected files."""

    order: Order
    selection: EntrySelection
    by: str = ""

    def needs(self) -> RequestRequirements:
        return RequestRequirements()
