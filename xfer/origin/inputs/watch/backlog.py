"""The originals that a watch has found, and has no room for yet.

They are only hints: each is looked at again in its turn. That spares a scan for every handful.
"""

import struct
from itertools import islice
from pathlib import Path

from xfer.base.external_sort import ExternalSorter
from xfer.fs.paths import fingerprint
from xfer.origin.originals import Original

_KEY = struct.Struct(">BQqq")  # Lowest first: urgency, age and ctime. Then its stamp.
_MIDDLE = 1 << 63

Turn = tuple[int, int]  # Priority and age. The highest goes first.


class WatchBacklog:
    def __init__(self, scratch: Path) -> None:
        self._keys = ExternalSorter(scratch)
        self.spill = self._keys.spill
        self.seen_s = 0.0  # By when all had been seen.

    def __bool__(self) -> bool:
        return bool(self._keys)

    def add(self, turn: Turn, original: Original) -> None:
        age, ctime_ns = _clamped(-turn[1]), _clamped(original.status.st_ctime_ns)
        key = _KEY.pack(9 - turn[0], _MIDDLE + age, ctime_ns, stamp_of(original))
        self._keys.add(key + original.source)

    def take(self, count: int) -> dict[bytes, int]:
        """The next sources, with the stamp that each had."""
        return {key[_KEY.size :]: _KEY.unpack_from(key)[3] for key in islice(self._keys, count)}


def stamp_of(original: Original) -> int:
    """Tells its versions apart. The ctime alone may lag behind a write, as on a file server."""
    return hash(fingerprint(original.status))


def _clamped(time_ns: int) -> int:
    return max(-_MIDDLE, min(time_ns, _MIDDLE - 1))
