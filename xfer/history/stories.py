"""The way in to `xfer trace`, for the command, the Python API and the web page."""

import os
from collections.abc import Sequence
from pathlib import Path

from xfer.history import reading, telling, trace
from xfer.history.story import Story

LIMIT = 100


def stories(
    query: str | bytes | os.PathLike[str],
    home: Path | None = None,
    *,
    logs: Sequence[Path] = (),
    limit: int = LIMIT,
) -> list[Story]:
    """The story of each file that a path, name, glob, digest or shipment name stands for.

    It reads the home's log or, if there are any, the copied `logs` alone. It blocks, writes
    nothing and needs no running node. The search stops at `limit` files, so ask for one more to
    learn whether there are more. Raises `XferError` if it finds none and the log was pruned.
    """
    own = [home / "log"] if home and (home / "log").exists() else []
    histories = trace.trace(os.fsencode(query), reading.log_files(logs or own))
    return list(map(telling.tell, histories[:limit]))
