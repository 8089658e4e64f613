"""Keep on disk, in shipping order, the originals that a watch has found and has no room for yet.

An entry is only a path to scan again when its turn comes. That spares a whole scan for each batch.
"""

import os
import struct
from collections import defaultdict
from itertools import islice
from pathlib import Path

from xfer.base.external_sort import ExternalSorter
from xfer.fs.paths import fingerprint
from xfer.origin.originals import Original

MOST_IN_MEMORY = 15_000  # Originals that are not yet in the log, for each set of sinks.
_KEY = struct.Struct(">BQqq")  # Sorts lowest first by priority, age and ctime. The stamp follows.
_MIDDLE = 1 << 63

Rank = tuple[int, int]  # Priority and age. The highest goes first.


class WatchBacklog:
    """The originals that wait for one set of sinks."""

    def __init__(self, scratch: Path) -> None:
        self._keys = ExternalSorter(scratch)
        self.spill = self._keys.spill
        self.seen_s = 0.0  # Every entry had been seen by this time, and has been settling since.

    def __bool__(self) -> bool:
        return bool(self._keys)

    def add(self, rank: Rank, original: Original) -> None:
        (priority, age), ctime_ns = rank, _clamped(original.status.st_ctime_ns)
        key = _KEY.pack(9 - priority, _MIDDLE + _clamped(-age), ctime_ns, stamp_of(original))
        self._keys.add(key + original.source)

    def take(self, count: int) -> dict[bytes, int]:
        """Remove the next sources, and return them with the stamp that each had."""
        return {key[_KEY.size :]: _KEY.unpack_from(key)[-1] for key in islice(self._keys, count)}


Backlogs = defaultdict[tuple[str, ...], WatchBacklog]  # By sinks.


def new_backlogs(home: bytes) -> Backlogs:
    return defaultdict(lambda: WatchBacklog(Path(os.fsdecode(home))))


def stamp_of(original: Original) -> int:
    """Tells a file's versions apart. The ctime alone may lag behind a write on a file server."""
    return hash(fingerprint(original.status))


def _clamped(time_ns: int) -> int:
    return max(-_MIDDLE, min(time_ns, _MIDDLE - 1))
