"""The operator's decisions that still apply: pauses, retired sinks, and marks on paths."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from msgspec import Struct, field, structs

from xfer.formats import events

M = TypeVar("M", bound=events.Mark)


class PathMarks(Struct):
    """Cancels, retries and priorities for the watched files at or under a path.

    A mark covers the files as they were when it was made, and not their later versions.
    """

    cancelled: dict[bytes, events.Cancelled] = {}
    retried: dict[bytes, events.Retried] = {}
    prioritised: dict[bytes, events.Prioritised] = {}

    def __bool__(self) -> bool:
        return bool(self.cancelled or self.prioritised)

    def copy(self) -> "PathMarks":
        """A copy for a worker, which must not see the marks change."""
        return PathMarks(*(each.copy() for each in structs.astuple(self)))

    def paths(self) -> set[bytes]:
        return {*self.cancelled, *self.retried, *self.prioritised}

    def is_cancelled(self, source: bytes, ctime_ns: int) -> bool:
        cancel = _latest(self.cancelled, source, ctime_ns)
        retry = cancel and _latest(self.retried, source, ctime_ns)
        return cancel is not None and not (retry and retry.since_us > cancel.since_us)

    def priority(self, source: bytes, ctime_ns: int) -> int | None:
        mark = _latest(self.prioritised, source, ctime_ns)
        return mark.priority if mark else None


class OperatorDecisions(Struct):
    """Owns the decisions that were made at this node and have not been undone."""

    paused_peers: dict[str, events.Paused] = {}
    paused_watches: dict[bytes, events.Paused] = {}
    retired: dict[str, events.Retired] = {}
    marks: PathMarks = field(default_factory=PathMarks)

    def fold(self, event: events.Decision) -> None:
        marks = self.marks
        match event:
            case events.Paused(peer=peer) if peer:
                self.paused_peers.setdefault(peer, event)
            case events.Paused(watch=watch):
                self.paused_watches.setdefault(watch, event)
            case events.Retired(sink=sink):
                self.retired.setdefault(sink, event)
            case events.Resumed(peer=peer, watch=watch):
                self.paused_peers.pop(peer, None)
                self.retired.pop(peer, None)
                self.paused_watches.pop(watch, None)
            case events.Cancelled(path=path):
                marks.cancelled[path] = event
                marks.retried.pop(path, None)
            case events.Retried(path=path):
                marks.cancelled.pop(path, None)
                if path and marks.cancelled:
                    marks.retried[path] = event
            case events.Prioritised(path=path):
                marks.prioritised[path] = event
            case events.Lapsed(path=path):
                for each in structs.astuple(marks):
                    each.pop(path, None)

    def standing(self) -> Iterator[events.Decision]:
        """Events that would bring an empty ledger to these decisions."""
        yield from self.paused_peers.values()
        yield from self.paused_watches.values()
        yield from self.retired.values()
        for each in structs.astuple(self.marks):
            yield from each.values()


def _latest(marks: Mapping[bytes, M], path: bytes, ctime_ns: int) -> M | None:
    """The newest mark on the path or a directory above it, if made after the file's ctime."""
    found: M | None = None
    while marks and path:
        mark = marks.get(path)
        if mark and mark.since_us * 1000 >= (found.since_us * 1000 if found else ctime_ns):
            found = mark
        path = b"" if path == b"/" else path.rpartition(b"/")[0] or b"/"
    return found
