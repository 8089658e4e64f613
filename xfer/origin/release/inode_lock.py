"""Keep this process's threads from freeing one file, or moving into one directory, at once.

Each watch and each send frees its originals in a lane of its own. Two of them can still reach one
file, through a hard link or through overlapping paths, and not every file system has flock. The
lock is for one inode, so a thread that hangs on a dead mount blocks nobody who works elsewhere.
"""

import errno
import time
from typing import Literal

_POLL_S, _MOST_POLLS = 0.001, 5000

# Not `threading.Lock`s, since the simulation runs no other worker while one of those is held.
_held: dict[tuple[str, int, int], "InodeLock"] = {}


class InodeLock:
    """A context manager. It waits a few seconds for another holder, and then raises OSError."""

    def __init__(self, role: Literal["original", "target"], device: int, inode: int) -> None:
        self._key = role, device, inode

    def __enter__(self) -> None:
        for _ in range(_MOST_POLLS):
            if _held.setdefault(self._key, self) is self:
                return
            time.sleep(_POLL_S)
        raise OSError(errno.EBUSY, "another send or a watch is freeing files there; run again")

    def __exit__(self, *_: object) -> None:
        del _held[self._key]
