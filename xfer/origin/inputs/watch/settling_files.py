"""The originals of a watch that wait to be quiet for long enough, or for their writer to finish."""

import heapq
import itertools
import math

from msgspec import Struct

from xfer.fs.paths import fingerprint
from xfer.origin.inputs.watch.scanner import PlannedAction
from xfer.origin.originals import Original

_WRITER_POLL_S = 1.0


class _Item(Struct, gc=False):
    original: Original
    need: PlannedAction
    due_s: float
    has_waited: bool  # It has missed its turn once, so nobody should wait for it.
    is_blocked: bool = False


class SettlingFiles:
    def __init__(self) -> None:
        self._items: dict[bytes, _Item] = {}
        self._due: list[tuple[float, int, bytes]] = []  # A heap, which may list earlier times too.
        self._serials = itertools.count()  # Those that are due together stay in their order.
        self._blocked: list[bytes] = []
        self._poll_at_s = 0.0

    def __len__(self) -> int:
        return len(self._items)

    def add(self, original: Original, need: PlannedAction, now_s: float, wait_s: float) -> None:
        """Seeing the same version again does not start its wait anew."""
        before, due_s = self._items.get(original.source), now_s + wait_s
        has_waited = wait_s > 0 if need.growing else bool(before and before.has_waited)
        is_same = before and fingerprint(before.original.status) == fingerprint(original.status)
        if before and is_same and not need.growing:
            due_s = now_s if before.is_blocked else before.due_s
        self._items[original.source] = _Item(original, need, due_s, has_waited)
        if before is None or before.due_s != due_s:
            heapq.heappush(self._due, (due_s, next(self._serials), original.source))

    def is_due(self, now_s: float) -> bool:
        return bool(self._due) and self._due[0][0] <= now_s

    def is_expecting(self) -> bool:
        """Whether any is still in its first wait."""
        return not all(item.has_waited for item in self._items.values())

    def blocked(self) -> set[bytes]:
        return {source for source, item in self._items.items() if item.is_blocked}

    def take_due(self, now_s: float, most: int) -> list[tuple[Original, PlannedAction]]:
        """Each must then be `done` or `block`ed."""
        due: dict[bytes, _Item] = {}
        while self.is_due(now_s) and len(due) < most:
            due_s, _, source = heapq.heappop(self._due)
            if (item := self._items.get(source)) and item.due_s == due_s:
                due[source] = item
        return [(item.original, item.need) for item in due.values()]

    def done(self, source: bytes) -> None:
        del self._items[source]

    def block(self, source: bytes) -> None:
        """It has a writer, or has changed."""
        item = self._items[source]
        item.due_s, item.has_waited, item.is_blocked = math.inf, True, True
        self._blocked.append(source)

    def to_poll(self, now_s: float) -> list[bytes]:
        """The blocked ones that it is time to look at again."""
        if now_s < self._poll_at_s:
            return []
        self._poll_at_s, blocked, self._blocked = now_s + _WRITER_POLL_S, self._blocked, []
        for source in blocked:
            if (item := self._items.get(source)) and item.due_s == math.inf:
                item.due_s = self._poll_at_s  # So that one that has gone is dropped.
                heapq.heappush(self._due, (item.due_s, next(self._serials), source))
        return blocked
