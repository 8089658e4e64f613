"""Track the packets that an earlier process left in the spool, until the queues restore them."""

import heapq
from bisect import bisect_left
from itertools import islice

from xfer.transport.spool.queued_packet import parse_name


class StartupBacklog:
    """Owns the names that are still to be restored."""

    def __init__(self, names: dict[str, list[str]]) -> None:
        """`names` gives the sorted names of each sink's packets."""
        self._names, self._done = names, dict.fromkeys(names, 0)

    def __bool__(self) -> bool:
        return bool(self._names)

    def first(self, count: int) -> dict[str, list[str]]:
        """The next names, each with all its sinks, because their queues share one file."""
        heads = (
            [(name, sink) for name in self._names[sink][done : done + count]]
            for sink, done in self._done.items()
        )
        found: dict[str, list[str]] = {}
        for name, sink in heapq.merge(*heads):
            found.setdefault(name, []).append(sink)
        return dict(islice(found.items(), count))

    def remove(self, first: dict[str, list[str]]) -> None:
        """Remove the names that `first` returned."""
        for sink in (sink for sinks in first.values() for sink in sinks):
            self._done[sink] += 1
            if self._done[sink] == len(self._names[sink]):
                del self._names[sink], self._done[sink]

    def numbers(self, shipment: str, sink: str) -> list[int]:
        """The shipment's packets that will be restored. Its origin must not hear they are lost."""
        names, done = self._names.get(sink, []), self._done.get(sink, 0)
        stem = shipment.replace("/", ".")
        # "/" follows "." in ASCII, so these bound the names that begin with the stem and a dot.
        begin, end = (bisect_left(names, stem + mark, done) for mark in "./")
        parsed = filter(None, map(parse_name, names[begin:end]))
        return [parts.number for parts in parsed if parts.shipment == shipment and parts.hops]
