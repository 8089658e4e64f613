"""Keep the bytes of queued packets on disk.

The store is only a cache, and syncs nothing, because an origin can make any packet again.
"""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from bus import buffers
from xfer.base.worker_lanes import Lane
from xfer.fs import durable


class PacketStore:
    """The spool on disk, as `queue/SINK/NAME.jar`. A packet for two sinks is two hard links."""

    # Calls run in this lane, so a removal cannot overtake the write before it.
    lane: Lane = "spool"

    def __init__(self, root: Path, min_free_of: Callable[[int], int]) -> None:
        """`min_free_of` gives the bytes to leave free on a disk of that size."""
        self._root, self._min_free_of = root, min_free_of

    def put(self, name: str, sinks: Sequence[str], data: memoryview) -> None:
        first, *others = files = [self._file(name, sink) for sink in sinks]
        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
        disk = os.statvfs(self._root)
        min_free = self._min_free_of(disk.f_blocks * disk.f_frsize)
        if disk.f_bavail * disk.f_frsize - len(data) < min_free:
            raise OSError(errno.ENOSPC, "its disk is down to `min_free`")
        durable.write_file(first, data, 0o600, synced=False)
        for file in others:
            file.unlink(missing_ok=True)
            file.hardlink_to(first)

    def get(self, name: str, sink: str) -> memoryview:
        with durable.opened(self._file(name, sink), durable.READ) as fd:
            data = buffers.take(os.fstat(fd).st_size)
            if not durable.read_at(fd, data, 0):
                raise OSError(errno.EIO, "the packet shrank while it was read")
        return data

    def remove(self, name: str, sink: str) -> None:
        self._file(name, sink).unlink(missing_ok=True)

    def held(self) -> dict[str, list[str]]:
        """The sorted names of each sink's packets. This also deletes half-written files."""
        found = {}
        for queue in sorted(self._root.glob("*/")):
            with suppress(OSError):
                names = os.listdir(queue)
                if jars := sorted(n.removesuffix(".jar") for n in names if n.endswith(".jar")):
                    found[queue.name] = jars
                for name in names:
                    if name.endswith(".draft") and name.startswith("."):
                        (queue / name).unlink()
        return found

    def size(self, name: str, sink: str) -> int | None:
        try:
            return os.stat(f"{self._root}/{sink}/{name}.jar").st_size
        except OSError:
            return None

    def set_aside(self, name: str, sink: str) -> None:
        """Keep the last damaged packet as evidence, beside the queues."""
        durable.write_file(self._root.with_name("damaged.jar"), self.get(name, sink), synced=False)

    def _file(self, name: str, sink: str) -> Path:
        return self._root / sink / f"{name}.jar"
