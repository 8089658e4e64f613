"""Measure how fast a quantity changes, such as a link's count of bytes or a disk's free space."""

from collections import deque


class Trend:
    """How fast a quantity has changed over a sliding window of time."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._samples: deque[tuple[float, int]] = deque()

    def add(self, now_s: float, value: int) -> None:
        self._samples.append((now_s, value))
        while len(self._samples) > 2 and self._samples[1][0] <= now_s - self._window_s:
            self._samples.popleft()

    def span_s(self) -> float:
        return self._samples[-1][0] - self._samples[0][0] if self._samples else 0.0

    def rate(self) -> float:
        span_s = self.span_s()
        return span_s and (self._samples[-1][1] - self._samples[0][1]) / span_s
