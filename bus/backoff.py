"""Exponential back-off, as a pure function of the number of failures."""

from msgspec import Struct

_MOST_STEPS = 64  # Enough to reach any longest delay, and too few to overflow a float.


class Backoff(Struct, frozen=True):
    """A schedule of growing delays. The caller keeps the count of failures."""

    first_s: float
    longest_s: float
    factor: int = 2

    def delay_s(self, failures: int) -> float:
        """The delay after that many failures in a row: 0 after none, and `first_s` after one."""
        if failures < 1:
            return 0.0
        growth: int = self.factor ** min(failures - 1, _MOST_STEPS)
        return min(self.first_s * growth, self.longest_s)
