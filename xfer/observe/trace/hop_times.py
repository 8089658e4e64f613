"""Work out how long a file spent on each hop, where the sites' clocks agree well enough."""

from xfer.base.times import micros
from xfer.formats import events as ev
from xfer.observe.log.search import LoggedEvent
from xfer.observe.trace.file_history import Episode
from xfer.observe.trace.result import Hop

_TOLERANCE = 0.1  # No time is given if the clocks differ by more than this share of it.


def hops_of(episode: Episode) -> list[Hop]:
    plan = episode.first(ev.Planned)
    if plan is None:
        return []
    had: dict[str, LoggedEvent] = {}  # When each node first had the file.
    spans: dict[tuple[str, str], tuple[LoggedEvent, LoggedEvent]] = {}
    for step in episode.steps:
        if isinstance(step.event, ev.Relayed | ev.Received) and step.event.via in had:
            spans.setdefault((step.event.via, step.node), (had[step.event.via], step))
        if isinstance(step.event, ev.Planned | ev.Relayed):
            had.setdefault(step.node, step)
    # An effect that is dated before its cause shows how far apart the clocks are at the least.
    answers = [
        (arrival, release)
        for release, released in episode.said(ev.Released)
        for arrival, _ in episode.said(ev.Received)
        if arrival.node in released.holders and (arrival.node not in released.held_before)
    ]
    skew_s = max((-_seconds(*pair) for pair in [*spans.values(), *answers]), default=0.0)
    hops = []
    for began, ended in spans.values():
        seconds = _seconds(began, ended)
        known = seconds if seconds >= 0 and skew_s <= _TOLERANCE * seconds else None
        hops.append(Hop(plan.shipment, began.node, ended.node, began.time, ended.time, known))
    return hops


def _seconds(began: LoggedEvent, ended: LoggedEvent) -> float:
    return (micros(ended.time) - micros(began.time)) / 1e6
