"""The built-in stages, such as `ingest`, that the commands pass to a node.

The table is here because the node may not import the catalog. Each stage is imported only if
`xfer.toml` names it.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xfer.config.toml_tables import Table
    from xfer.sink.pipeline.step_interface import Builtin, Step


def _gunzip(settings: "Table", home: Path) -> "Step":
    from xfer.sink.pipeline.gunzip_step import Gunzip

    return Gunzip(settings, home)


def _ingest(settings: "Table", home: Path) -> "Step":
    from xfer.catalog.ingest_stage import Ingest

    return Ingest(settings, home)


STAGES: "dict[str, Builtin]" = {"gunzip": _gunzip, "ingest": _ingest}
