"""A small scheduler for generators that take turns on one thread."""

import heapq
import time
from collections.abc import Generator
from contextlib import ExitStack, closing

Activity = Generator[float, None, None]  # Yields the seconds until its next turn.


def take_turns(activities: list[Activity], seconds: float) -> bool:
    """Run the activities until one ends, and close them all. Return False if time ran out first."""
    deadline = time.monotonic() + seconds
    turns = [(0.0, index) for index in range(len(activities))]
    with ExitStack() as stack:
        for activity in activities:
            stack.enter_context(closing(activity))
        while time.monotonic() < deadline:
            due, index = heapq.heappop(turns)
            time.sleep(max(0, due - time.monotonic()))
            if (pause_s := next(activities[index], None)) is None:
                return True
            heapq.heappush(turns, (time.monotonic() + pause_s, index))
    return False
