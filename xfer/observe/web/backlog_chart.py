"""Keep a history, in memory, of the bytes waiting for each sink, for the page's chart."""

from collections import Counter, deque

from msgspec import Struct

from xfer.observe.status.snapshot import Snapshot

STEP_S = 5
# The chart's time ranges, by title: the seconds in a step, and how many steps are kept.
_SPANS = {"15 minutes": (STEP_S, 180), "24 hours": (240, 360)}
_SINKS = 5  # A sample names this many sinks. The others are summed under "".


class Sample(Struct, array_like=True):
    """The bytes that were waiting for each sink at one time."""

    time_s: float
    waiting: dict[str, int]


class BacklogChart:
    """The chart's samples, for the last 15 minutes and the last 24 hours."""

    def __init__(self) -> None:
        self._samples = {title: deque[Sample](maxlen=most) for title, (_, most) in _SPANS.items()}

    @property
    def spans(self) -> list[dict[str, object]]:
        return [{"title": title, "samples": list(kept)} for title, kept in self._samples.items()]

    def add(self, snapshot: Snapshot) -> None:
        waiting: Counter[str] = Counter()
        for queue in snapshot.queues:
            waiting[queue.sink] += queue.waiting.bytes
        largest = dict((+waiting).most_common(_SINKS))
        if rest := waiting.total() - sum(largest.values()):
            largest[""] = rest
        sample = Sample(snapshot.taken_us / 1e6, largest)
        for title, (step_s, _) in _SPANS.items():
            samples = self._samples[title]
            while samples and samples[-1].time_s >= sample.time_s:  # The clock was set back.
                samples.pop()
            # Keep only the newest sample of each step, so that every span ends at the present.
            if samples and samples[-1].time_s // step_s == sample.time_s // step_s:
                samples.pop()
            samples.append(sample)
