"""Keep this process's threads from freeing one file, or moving into one directory, at once.

Each watch and each send frees its originals in a lane of its own. Two of them can still reach one
file, through a hard link or through overlapping paths, and not every file system has flock. The
lock is for one inode, so a thread that hangs on a dead mount blocks nobody who works elsewhere.
"""

import threading
from typing import Literal

_held: dict[tuple[str, int, int], threading.Lock] = {}


class InodeLock:
    """A context manager, which waits while another thread has the same inode."""

    def __init__(self, role: Literal["original", "target"], device: int, inode: int) -> None:
        """A thread that has an original's lock may take a target's, but never the reverse."""
        self._key, self._lock = (role, device, inode), threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()
        while (holder := _held.setdefault(self._key, self._lock)) is not self._lock:
            with holder:  # Only to wait until that thread has finished.
                pass

    def __exit__(self, *_: object) -> None:
        del _held[self._key]
        self._lock.release()
