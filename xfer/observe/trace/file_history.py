"""Hold a file's logged events, by shipment and in causal order, and say which sinks have it."""

import os
import re
from collections.abc import Iterable
from typing import TypeVar

from msgspec import Struct

from bus import log_lines
from bus.names import ID, id_of
from xfer.formats import events as ev
from xfer.fs import paths
from xfer.observe.log.search import LoggedEvent

E = TypeVar("E", bound=ev.Event)

_CAUSES = (ev.Planned, ev.File, ev.Relayed, ev.Received, ev.Receipt, ev.Released)


class Episode(Struct):
    """A file's part in one shipment, or one event about the file outside any shipment."""

    steps: list[LoggedEvent]
    index: int = 0

    def said(self, kind: type[E]) -> list[tuple[LoggedEvent, E]]:
        return of_kind(kind, self.steps)

    def first(self, kind: type[E]) -> E | None:
        return next((step.event for step in self.steps if isinstance(step.event, kind)), None)

    def confirmed(self) -> set[str]:
        """The sinks whose receipts here cover the file."""
        return {s.node for s, receipt in self.said(ev.Receipt) if self.index not in receipt.refused}

    def digest(self) -> str:
        return file.digest if (file := self.first(ev.File)) else ""

    def is_an_aside(self) -> bool:
        """Whether the shipment is only a retry or a repair for one sink."""
        return any(plan.beside or plan.restores for _, plan in self.said(ev.Planned))

    def is_closed(self) -> bool:
        return any(isinstance(s.event, ev.Released | ev.Deleted | ev.Restated) for s in self.steps)

    def is_deleted(self) -> bool:
        return any(self.index in deleted.files for _, deleted in self.said(ev.Deleted))

    def status(self) -> os.stat_result | None:
        """The original's status when it was read, if the log has a valid one."""
        event = self.first(ev.File) or self.first(ev.Listed) or self.first(ev.Planned)
        is_sound = event and re.fullmatch(r"(-?\d{1,20}:){4}[0-7]{1,7}:[01]", event.status)
        return paths.status_from(event.status) if event and is_sound else None


class FileHistory(Struct):
    """All that the logs say about one original."""

    origin: str
    source: bytes
    path: bytes
    episodes: list[Episode] = []
    pruned_before: str = ""  # Set if pruning may have removed some of its events.
    is_cut: bool = False  # Older episodes were left out.
    has_changed: bool = False  # The original differs from the newest version that was read.

    def steps(self) -> list[LoggedEvent]:
        return [step for episode in self.episodes for step in episode.steps]

    def of_newest(self) -> list[Episode]:
        """The newest version's shipments. The last one decides what becomes of the original."""
        shipped = [e for e in self.episodes if e.first(ev.File) or e.first(ev.Planned)]
        if not shipped:
            return []
        last = ([e for e in shipped if not e.is_an_aside()] or shipped)[-1]
        version = last.digest()
        return [*(e for e in shipped if e is not last and version and e.digest() == version), last]

    def holders(self) -> list[str]:
        """The sinks that have confirmed the newest version."""
        found: set[str] = set()
        for episode in self.of_newest():
            found |= episode.confirmed()
            for _, released in episode.said(ev.Released):  # The receipts may have been pruned.
                found.update(s for s, files in released.holders.items() if episode.index in files)
        return sorted(found - self.faults().keys())

    def faults(self) -> dict[str, str]:
        """What an audit found wrong with the newest version at each sink, unless repaired since."""
        found: dict[str, str] = {}
        newest = self.of_newest()
        for episode in self.episodes:
            for _, unsound in episode.said(ev.Unsound):
                if not newest or unsound.digest == newest[-1].digest():
                    found[unsound.sink] = unsound.found
            for sink in episode.confirmed():
                found.pop(sink, None)
        return found

    def doubts(self) -> list[tuple[LoggedEvent, ev.Doubted]]:
        """The restores that still void a receipt, since their sink has not given a new one."""
        found: dict[str, tuple[LoggedEvent, ev.Doubted]] = {}
        for episode in self.episodes:
            if not episode.first(ev.Cleared):
                found |= {doubt.sink: (step, doubt) for step, doubt in episode.said(ev.Doubted)}
            for step, _ in episode.said(ev.Receipt):
                found.pop(step.node, None)
        return list(found.values())

    def has_gaps(self) -> bool:
        return any(map(_has_gaps, self.episodes))


def of_kind(kind: type[E], steps: Iterable[LoggedEvent]) -> list[tuple[LoggedEvent, E]]:
    return [(step, step.event) for step in steps if isinstance(step.event, kind)]


def _has_gaps(episode: Episode) -> bool:
    """Chains are pruned one by one, so a file's line may outlast its plan or its receipts."""
    gave = {step.node for step, _ in episode.said(ev.Receipt)}
    return bool(episode.first(ev.File) and not episode.first(ev.Planned)) or any(
        set(event.holders) - set(event.held_before) - gave for _, event in episode.said(ev.Released)
    )


def began(first: LoggedEvent) -> tuple[str, str]:
    """An episode's sort key, by the origin's clock. An id begins with the time that it was made."""
    if isinstance(first.event, ev.OfShipment) and re.fullmatch(f".+/{ID}", first.event.shipment):
        counter = id_of(first.event.shipment)
        return log_lines.timestamp(int(counter[:14], 16)), counter
    return first.time, ""


def in_causal_order(steps: list[LoggedEvent]) -> list[LoggedEvent]:
    """Order one shipment's steps: by time, except that nothing comes before its cause.

    Sites' clocks may disagree by years, so time only decides between steps that are independent.
    """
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
