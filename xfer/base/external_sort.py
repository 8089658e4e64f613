"""Sort more keys than memory should hold."""

import heapq
import itertools
from collections.abc import Iterator
from pathlib import Path

import msgpack

_SORTED_AT_ONCE = 200_000
_READ_BYTES = 1 << 16


class ExternalSorter:
    """A priority queue of keys, lowest first, that spills sorted runs to temporary files.

    Keys may be added while others are taken. Every method but `add` may block on the disk.
    """

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._loose: list[bytes] = []  # The keys that are not in a sorted run yet.
        # A heap, ordered by each run's next key.
        self._runs: list[tuple[bytes, int, Iterator[bytes]]] = []
        self._serials = itertools.count()

    def add(self, key: bytes) -> None:
        self._loose.append(key)

    def spill(self) -> None:
        """Move the unsorted keys to a file if there are many. If this raises, they are lost.

        Call this now and then while adding.
        """
        if len(self._loose) >= _SORTED_AT_ONCE:
            self._begin(_through_a_file(self._take_loose(), self._scratch))

    def __bool__(self) -> bool:
        return bool(self._loose or self._runs)

    def __iter__(self) -> "ExternalSorter":
        return self

    def __next__(self) -> bytes:
        if self._loose:
            self._begin(iter(self._take_loose()))
        if not self._runs:
            raise StopIteration
        key, _, run = heapq.heappop(self._runs)
        self._begin(run)
        return key

    def _take_loose(self) -> list[bytes]:
        keys, self._loose = self._loose, []
        return sorted(keys)

    def _begin(self, run: Iterator[bytes]) -> None:
        if (key := next(run, None)) is not None:
            heapq.heappush(self._runs, (key, next(self._serials), run))


def _through_a_file(keys: list[bytes], scratch: Path) -> Iterator[bytes]:
    """Write the keys to a temporary file, and yield them back.

    This is not a method, so that it holds no reference to the sorter, and the file closes as soon
    as the sorter is dropped.
    """
    import tempfile  # Every node imports this module, and few need a file.

    with tempfile.TemporaryFile(dir=scratch) as file:
        file.writelines(map(msgpack.Packer().pack, keys))
        del keys
        file.seek(0)
        yield from msgpack.Unpacker(file, read_size=_READ_BYTES)
