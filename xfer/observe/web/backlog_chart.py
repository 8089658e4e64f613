"""Keep a history, in memory, of the bytes waiting for each sink, for the page's chart."""

from collections import Counter, deque

from msgspec import Struct

from xfer.observe.status.snapshot import Snapshot

STEP_S = 5
_SINKS = 5  # A sample names this many sinks. The others are summed under "".


class Sample(Struct, array_like=True):
    """The bytes that were waiting for each sink at one time."""

    time_s: float
    waiting: dict[str, int]


class ChartSpan(Struct):
    """The samples of one of the chart's time ranges, at most one for each step."""

    title: str
    step_s: int
    samples: deque[Sample]


class BacklogChart:
    """The chart's samples, for the last 15 minutes and the last 24 hours."""

    def __init__(self) -> None:
        self._spans = [
            ChartSpan("15 minutes", STEP_S, deque(maxlen=180)),
            ChartSpan("24 hours", 240, deque(maxlen=360)),
        ]

    @property
    def spans(self) -> list[dict[str, object]]:
        return [{"title": span.title, "samples": list(span.samples)} for span in self._spans]

    def add(self, snapshot: Snapshot) -> None:
        waiting: Counter[str] = Counter()
        for queue in snapshot.queues:
            waiting[queue.sink] += queue.waiting.bytes
        largest = dict((+waiting).most_common(_SINKS))
        if rest := waiting.total() - sum(largest.values()):
            largest[""] = rest
        sample = Sample(snapshot.taken_us / 1e6, largest)
        for span in self._spans:
            samples = span.samples
            while samples and samples[-1].time_s >= sample.time_s:  # The clock was set back.
                samples.pop()
            # Keep only the newest sample of each step, so that every span ends at the present.
            if samples and samples[-1].time_s // span.step_s == sample.time_s // span.step_s:
                samples.pop()
            samples.append(sample)
