"""Order one shipment's steps: by time, except that nothing comes before its cause.

Sites' clocks may disagree by years, so time only decides between steps that are independent.
"""

from xfer.formats import events as ev
from xfer.observe.log.search import LoggedEvent

_CAUSES = (ev.Planned, ev.File, ev.Relayed, ev.Received, ev.Receipt, ev.Released)


def in_causal_order(steps: list[LoggedEvent]) -> list[LoggedEvent]:
    # A shipment of one packet is logged whole before that packet leaves.
    is_small = any(isinstance(s.event, ev.Planned) and s.event.packets == 1 for s in steps)
    causes = [step for step in steps if isinstance(step.event, _CAUSES)]
    waiting = sorted(steps, key=lambda step: step.time)
    ordered = []
    while waiting:
        free = (
            s for s in waiting if not any(_precedes(c, s, is_small) for c in causes if c is not s)
        )
        ordered.append(step := next(free, waiting[0]))
        waiting.remove(step)
        causes = [cause for cause in causes if cause is not step]
    return ordered


def _precedes(cause: LoggedEvent, step: LoggedEvent, is_small: bool) -> bool:
    later = step.event
    if isinstance(later, ev.Restated):
        return True
    match cause.event:
        case ev.Planned():
            return True
        case ev.File():  # A large file is logged only once its last piece has been read.
            is_whole = isinstance(later, ev.Received | ev.Released)
            return is_whole or (is_small and not isinstance(later, ev.Planned))
        case ev.Relayed(hops=hops):
            is_next = isinstance(later, ev.Relayed | ev.Received) and later.via == cause.node
            return is_next and getattr(later, "hops", 0) > hops
        case ev.Received():
            is_verdict = isinstance(later, ev.Receipt | ev.Refused | ev.Displaced)
            return is_verdict and step.node == cause.node
        case ev.Receipt() if isinstance(later, ev.Processed):
            return step.node == cause.node
        case ev.Receipt():
            return isinstance(later, ev.Released) and not (
                later.cancelled or cause.node in later.skipped
            )
    return isinstance(later, ev.Kept | ev.Deferred | ev.Deleted)
