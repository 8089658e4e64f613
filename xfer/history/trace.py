"""Gather all that the logs say about a file, shipment by shipment."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from bus import lines
from bus.errors import BusError
from bus.names import ID, id_of, owner
from xfer import events as ev
from xfer import paths
from xfer.errors import XferError, show
from xfer.history.causality import Step, in_causal_order
from xfer.history.reading import lines_with

Mention = ev.File | ev.Planned | ev.Skipped | ev.Failed | ev.Changed


class Episode(Struct):
    """A file's part in one shipment, or one thing that befell it outside any."""

    steps: list[Step]
    index: int = 0


class History(Struct):
    origin: str
    source: bytes
    path: bytes
    episodes: list[Episode] = []
    pruned_before: str = ""  # If steps of it may be missing.


class _Query:
    """A path at either end, the end of a path, or a digest."""

    def __init__(self, text: bytes) -> None:
        self.tail = os.path.normpath(text)
        parent, self.name = os.path.split(os.path.abspath(text))
        self.absolute = os.path.join(os.path.realpath(parent), self.name)
        is_hex = re.fullmatch(rb"[0-9a-fA-F]{32}|[0-9a-fA-F]{64}", text.strip())
        self.digest = text.strip().decode().lower() if is_hex else None
        self.private = paths.is_private(self.name)

    def needles(self) -> list[str]:
        if self.private:
            return [f"/{self.private[1].decode()} index={self.private[2].decode()} "]
        return [lines.quote(self.name).strip('"') or "/", *([self.digest] if self.digest else [])]

    def may_match(self, event: Mention) -> bool:
        if isinstance(event, ev.File) and (self.private or event.digest == self.digest):
            return True
        return self._ends(event.source) or self._ends(event.path) or self._is_in_inbox(event.path)

    def matches(self, history: History) -> bool:
        """Whether a path that may be in an inbox is in one that the file went to."""
        steps = [step.event for episode in history.episodes for step in episode.steps]
        if self.private or any(isinstance(e, ev.File) and e.digest == self.digest for e in steps):
            return True
        places = [os.path.join(e.inbox, history.path) for e in steps if isinstance(e, ev.Receipt)]
        return any(map(self._ends, [history.source, history.path, *places]))

    def _ends(self, path: bytes) -> bool:
        return path in (self.absolute, self.tail) or path.endswith(b"/" + self.tail)

    def _is_in_inbox(self, path: bytes) -> bool:
        return bool(path) and self.absolute.endswith(b"/" + path)


def trace(text: bytes, files: list[Path]) -> list[History]:
    """Raises if nothing is found, and that may be because it was pruned."""
    query = _Query(text)
    mentions = [
        step
        for step in _steps(files, query.needles())
        if isinstance(step.event, Mention) and step.event.source and query.may_match(step.event)
    ]
    names = {s.event.shipment for s in mentions if isinstance(s.event, ev.OfShipment)}
    by_shipment: dict[str, list[Step]] = defaultdict(list)
    needles = [f" {verb} shipment=" for verb, kind in ev.VERBS.items() if kind is not ev.File]
    if len(names) < 50:
        needles = [needle + name for needle in needles for name in names]
    for step in _steps(files, needles if names else []):
        if isinstance(step.event, ev.OfShipment) and step.event.shipment in names:
            by_shipment[step.event.shipment].append(step)
    histories = [h for h in _histories(mentions, by_shipment) if query.matches(h)]
    _add_stalled_sends(query, histories, files)
    with_gaps = [history for history in histories if any(map(_has_gaps, history.episodes))]
    before = _pruned_before(files) if with_gaps or not histories else ""
    if before and not histories:
        raise XferError(
            f"the log does not mention {show(text)}. If it was sent before {before[:19]}Z, its "
            "history was pruned; see keep_log. Else try its name alone, or its digest."
        )
    for history in with_gaps:
        history.pruned_before = before
    for history in histories:
        history.episodes.sort(key=_began)
    return sorted(histories, key=lambda history: (history.path, history.origin, history.source))


def _steps(files: list[Path], needles: Iterable[str]) -> Iterator[Step]:
    """Each once, though the logs of both ends hold it."""
    seen = set()
    for line in lines_with(files, needles):
        with suppress(BusError):
            event, text = ev.from_line(line), str(line)
            is_forged = isinstance(event, ev.OfOrigin) and owner(event.shipment) != line.node
            if event is not None and not is_forged and text not in seen:
                seen.add(text)
                yield Step(line.time, line.node, event)


def _histories(mentions: list[Step], by_shipment: dict[str, list[Step]]) -> list[History]:
    histories: dict[tuple[str, bytes, bytes], History] = {}
    read = {s.event.shipment for s in mentions if isinstance(s.event, ev.File)}
    for step in mentions:
        event = step.event
        assert isinstance(event, Mention)
        key = (step.node, event.source, event.path)
        history = histories.setdefault(key, History(*key))
        if isinstance(event, ev.File):
            history.episodes.append(_episode([step, *by_shipment[event.shipment]], event.index))
        elif not isinstance(event, ev.Planned):
            history.episodes.append(Episode([step]))
        elif event.shipment not in read:
            history.episodes.append(_episode(by_shipment[event.shipment], 0))
    return list(histories.values())


def _episode(steps: list[Step], index: int) -> Episode:
    own = [step for step in steps if getattr(step.event, "index", index) == index]
    return Episode(in_causal_order(own), index)


def _add_stalled_sends(query: _Query, histories: list[History], files: list[Path]) -> None:
    """A send that gave up explains the files under its arguments, even those it never reached."""
    steps = list(_steps(files, [" offered job=", " stalled job="]))
    stalls: dict[tuple[str, str], list[Step]] = defaultdict(list)
    for step in steps:
        if isinstance(step.event, ev.Stalled):
            stalls[step.node, step.event.job].append(step)
    offers = [
        (step, step.event)
        for step in steps
        if isinstance(step.event, ev.Offered) and (step.node, step.event.job) in stalls
    ]
    for step, offer in offers if not histories else ():
        source = offer.source if offer.source.endswith(b"/" + query.tail) else query.absolute
        if paths.lies_in(source, offer.source) and os.path.lexists(source):
            path = (offer.path + source[len(offer.source) :]).lstrip(b"/")
            histories.append(History(step.node, source, path))
            break
    for history in histories:
        for step, offer in offers:
            if step.node == history.origin and paths.lies_in(history.source, offer.source):
                history.episodes.append(Episode([step]))
                history.episodes += [Episode([stall]) for stall in stalls[step.node, offer.job]]


def _pruned_before(files: list[Path]) -> str:
    said = (step.event for step in _steps(files, [" pruned before="]))
    return max((event.before for event in said if isinstance(event, ev.Pruned)), default="")


def _has_gaps(episode: Episode) -> bool:
    """Chains are pruned one by one, so a file's line may outlast its plan or its receipts."""
    events = [step.event for step in episode.steps]
    gave = {step.node for step in episode.steps if isinstance(step.event, ev.Receipt)}
    kinds = set(map(type, events))
    return (ev.File in kinds and ev.Planned not in kinds) or any(
        set(event.holders) - set(event.held_before) - gave
        for event in events
        if isinstance(event, ev.Released)
    )


def _began(episode: Episode) -> tuple[str, str]:
    """All by the origin's own clock: an id begins with the time at which it was made."""
    first = episode.steps[0]
    if isinstance(first.event, ev.OfShipment) and re.fullmatch(f".+/{ID}", first.event.shipment):
        counter = id_of(first.event.shipment)
        return lines.timestamp(int(counter[:14], 16)), counter
    return first.time, ""
