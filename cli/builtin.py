"""The built-in stages, which a node is handed. Each is imported only if xfer.toml names it."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xfer.stages.steps import Builtin, Step
    from xfer.tables import Table


def _gunzip(settings: "Table", home: Path) -> "Step":
    from xfer.stages.gunzip import Gunzip

    return Gunzip(settings, home)


def _ingest(settings: "Table", home: Path) -> "Step":
    from xfer.catalog.stage import Ingest

    return Ingest(settings, home)


STAGES: "dict[str, Builtin]" = {"gunzip": _gunzip, "ingest": _ingest}
