"""Hold a watch's originals until they have been unchanged for long enough and have no writer."""

from msgspec import Struct

from bus.timers import Timers
from xfer.fs.paths import fingerprint
from xfer.origin.inputs.watch.next_action import PlannedAction, Wanted
from xfer.origin.originals import Original

_WRITER_POLL_S = 1.0


class _Item(Struct, gc=False):
    original: Original
    action: PlannedAction
    is_late: bool  # It was not ready after its first wait, so nothing should wait for it.
    is_blocked: bool = False


class SettlingFiles:
    """The originals that scans have found, and that are not yet ordered."""

    def __init__(self) -> None:
        self._items: dict[bytes, _Item] = {}
        self._timers = Timers[bytes]()
        self._blocked: list[bytes] = []  # Since the last poll.
        self._poll_at_s = 0.0

    def __len__(self) -> int:
        return len(self._items)

    def add(self, original: Original, action: PlannedAction, now_s: float, wait_s: float) -> None:
        """Seeing the same version again does not restart its wait."""
        source, before = original.source, self._items.get(original.source)
        is_late = wait_s > 0 if action.growing else bool(before and before.is_late)
        is_same = before and fingerprint(before.original.status) == fingerprint(original.status)
        self._items[source] = _Item(original, action, is_late)
        if action.growing or not (before and is_same):
            self._timers.set(source, now_s + wait_s)
        elif before.is_blocked:
            self._timers.set(source, now_s)

    def is_due(self, now_s: float) -> bool:
        return self._timers.is_due(now_s)

    def is_expecting(self) -> bool:
        """Whether any original is still in its first wait."""
        return not all(item.is_late for item in self._items.values())

    def blocked(self) -> set[bytes]:
        return {source for source, item in self._items.items() if item.is_blocked}

    def take_due(self, now_s: float, most: int) -> Wanted:
        """The caller must then call `done` or `block` for each."""
        due = (self._items[source] for source in self._timers.take_due(now_s, most))
        return [(item.original, item.action) for item in due]

    def done(self, source: bytes) -> None:
        del self._items[source]
        self._timers.cancel(source)

    def block(self, source: bytes) -> None:
        """The original has a writer, or has changed."""
        item = self._items[source]
        item.is_late = item.is_blocked = True
        self._blocked.append(source)

    def to_poll(self, now_s: float) -> list[bytes]:
        """The blocked originals that are to be scanned again now."""
        if now_s < self._poll_at_s:
            return []
        self._poll_at_s, blocked, self._blocked = now_s + _WRITER_POLL_S, self._blocked, []
        for source in blocked:
            # If the file has gone, no scan will add it again. Falling due then drops it.
            item = self._items.get(source)
            if item and item.is_blocked and source not in self._timers:
                self._timers.set(source, self._poll_at_s)
        return blocked
