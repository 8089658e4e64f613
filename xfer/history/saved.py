"""The last snapshot of a node, kept in its index for when it has stopped. It may be deleted."""

from contextlib import suppress
from pathlib import Path

import msgspec

from xfer import durable
from xfer.history.status import Snapshot

_FILE = "status.1.json"


def write(index: Path, snapshot: Snapshot) -> None:
    index.mkdir(exist_ok=True)
    durable.write_file(index / _FILE, msgspec.json.encode(snapshot), synced=False)


def read(index: Path) -> Snapshot | None:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode((index / _FILE).read_bytes(), type=Snapshot)
    return None
