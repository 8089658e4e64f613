"""How many bytes a second we may send to a peer, by the time of day."""

import datetime
from collections import defaultdict

from msgspec import Struct

from bus.clock import Clock

_BURST_S = 0.25  # This must be longer than the event loop's tick, or the rate is never reached.


class Timetable(Struct, frozen=True):
    """A rate limit in bytes a second for each time of day."""

    # Each step is a minute of the day and the rate from then on, in order. A rate of None is
    # unlimited. The last step runs past midnight.
    steps: tuple[tuple[int, int | None], ...] = ((0, None),)
    zone: datetime.tzinfo = datetime.UTC

    def rate_at(self, utc_us: int) -> int | None:
        if len(self.steps) == 1:
            return self.steps[0][1]
        now = datetime.datetime.fromtimestamp(utc_us // 1_000_000, self.zone)
        begun = [step for step in self.steps if step[0] <= now.hour * 60 + now.minute]
        return (begun or self.steps)[-1][1]


class Throttle:
    """A token bucket that follows a timetable. All the sessions with one peer share one."""

    def __init__(self, clock: Clock, rate: int | None = None) -> None:
        self.timetable = Timetable(((0, rate),))
        self._clock = clock
        self._credit = 0.0
        self._counted_at_s = clock.now_s

    def rate(self) -> int | None:
        return self.timetable.rate_at(self._clock.utc_us)

    def allowance(self, wanted: int) -> int:
        """How many bytes may be sent now. Call `spend` with the number that were."""
        rate = self.rate()
        if not rate:  # A rate of 0 stops only packets, and the session sees to that.
            return wanted
        elapsed_s, self._counted_at_s = self._clock.now_s - self._counted_at_s, self._clock.now_s
        self._credit = min(self._credit + elapsed_s * rate, rate * _BURST_S)
        return min(wanted, max(rate // 20, 512)) if self._credit > 0 else 0

    def spend(self, size: int) -> None:
        if self.rate():
            self._credit -= size


class Pace:
    """A rate limit for some packets only, such as one send's. Each peer has the full rate."""

    def __init__(self, rate: int, clock: Clock) -> None:
        self._throttles: dict[str, Throttle] = defaultdict(lambda: Throttle(clock, rate))

    def toward(self, peer: str) -> Throttle:
        return self._throttles[peer]
