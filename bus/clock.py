"""The time as the cores see it. Whoever drives them sets it; they never read a real clock."""


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0  # Monotonic: for every delay and timeout.
        self.utc_us = 0  # May jump: only for event lines and ids.
