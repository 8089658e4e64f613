"""The time as the cores see it. They never read a real clock, so a simulation can drive them."""


class Clock:
    """Holds the current time. The event loop, or the simulation, sets it at each turn."""

    def __init__(self) -> None:
        self.now_s = 0.0  # This is monotonic. Use it for every delay and timeout.
        self.utc_us = 0  # This may jump. Use it only for event lines, ids and timetables.
