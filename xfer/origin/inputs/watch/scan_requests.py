"""Collect the requests to scan a watch: the whole of it, or some paths."""

from collections.abc import Iterable

from msgspec import Struct

_MOST_PATHS = 2000


class ScanSchedule(Struct):
    """The watcher reads this, and file events, its orders and its intake add to it."""

    whole_at_s: float = 0.0  # Infinite while a whole scan is under way.
    paths: set[bytes] = set()
    is_owed: bool = False  # The next whole scan is known to have work to do.
    more_for: set[tuple[str, ...]] = set()  # Sinks for which a whole scan would find more files.

    def request(self, paths: Iterable[bytes] | None) -> None:
        """Scan these paths as soon as possible. None means the whole directory."""
        self.paths.update(paths or ())
        if paths is None or len(self.paths) > _MOST_PATHS:
            self.whole_at_s, self.paths = 0.0, set()

    def request_whole_by(self, at_s: float) -> None:
        self.whole_at_s = min(self.whole_at_s, at_s)
