"""Back off from the originals of a watch that have failed, for longer after each failure."""

from msgspec import Struct

from bus.backoff import Backoff
from bus.clock import Clock
from bus.timers import Timers
from xfer.formats.events import Failed
from xfer.origin.originals import Original

BACKOFF = Backoff(first_s=2.0, longest_s=600.0)


class Failure(Struct, frozen=True):
    """The last failure of one original."""

    event: Failed
    count: int
    failed_ns: int


class Retries:
    """The failures of one watch's originals, and when each is to be tried again."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.failures: dict[bytes, Failure] = {}
        self._timers = Timers[bytes]()

    def is_news(self, event: Failed) -> bool:
        last = self.failures.get(event.source)
        return last is None or last.event.reason != event.reason

    def add(self, event: Failed) -> None:
        last = self.failures.get(event.source)
        count = last.count + 1 if last else 1
        self.failures[event.source] = Failure(event, count, self._clock.utc_us * 1000)
        self._timers.set(event.source, self._clock.now_s + BACKOFF.delay_s(count))

    def is_backing_off(self, source: bytes) -> bool:
        return source in self._timers

    def holds_back(self, original: Original) -> bool:
        """As `is_backing_off`, but a change to the file ends the back-off.

        A scan's worker calls this too, so that it sees a failure that comes during the scan. It
        only looks up single keys, which is safe while the cores' thread changes the dictionaries.
        """
        failure = self.failures.get(original.source)
        is_unchanged = failure is not None and original.status.st_ctime_ns <= failure.failed_ns
        return is_unchanged and original.source in self._timers

    def take_due(self) -> list[bytes]:
        return self._timers.take_due(self._clock.now_s)

    def prune(self) -> None:
        self.failures = {source: self.failures[source] for source in self._timers}
