"""Gather all that the logs say about some files, shipment by shipment."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from msgspec import Struct

from bus import lines
from bus.names import ID, id_of, owner
from xfer import events as ev
from xfer import paths
from xfer.history.query import Mention, Query
from xfer.history.search import Log, Needle
from xfer.history.tracing.causality import Step, in_causal_order

E = TypeVar("E", bound=ev.Event)
_Key = tuple[str, bytes, bytes]

MOST_EPISODES = 100  # Of one file. A growing one may have millions.


class Episode(Struct):
    """A file's part in one shipment, or one thing that befell it outside any."""

    steps: list[Step]
    index: int = 0

    def said(self, kind: type[E]) -> list[tuple[Step, E]]:
        return [(step, step.event) for step in self.steps if isinstance(step.event, kind)]

    def first(self, kind: type[E]) -> E | None:
        return next((step.event for step in self.steps if isinstance(step.event, kind)), None)

    def digest(self) -> str:
        return file.digest if (file := self.first(ev.File)) else ""

    def is_an_aside(self) -> bool:
        """It only makes up for what one sink lacks."""
        return any(plan.beside or plan.restores for _, plan in self.said(ev.Planned))

    def is_closed(self) -> bool:
        return any(isinstance(s.event, ev.Released | ev.Deleted | ev.Restated) for s in self.steps)

    def is_deleted(self) -> bool:
        return any(self.index in deleted.files for _, deleted in self.said(ev.Deleted))

    def status(self) -> os.stat_result | None:
        """Of the original, when it was read."""
        event = self.first(ev.File) or self.first(ev.Listed) or self.first(ev.Planned)
        is_sound = event and re.fullmatch(r"(-?\d{1,20}:){4}[0-7]{1,7}:[01]", event.status)
        return paths.status_from(event.status) if event and is_sound else None


class History(Struct):
    origin: str
    source: bytes
    path: bytes
    episodes: list[Episode] = []
    pruned_before: str = ""  # If steps of it may be missing.
    is_cut: bool = False  # Older episodes were left out.

    def of_newest(self) -> list[Episode]:
        """The shipments of the newest version. The last is the one that decides on the original."""
        shipped = [e for e in self.episodes if e.first(ev.File) or e.first(ev.Planned)]
        if not shipped:
            return []
        last = ([e for e in shipped if not e.is_an_aside()] or shipped)[-1]
        version = last.digest()
        return [*(e for e in shipped if e is not last and version and e.digest() == version), last]

    def holders(self) -> list[str]:
        """The sinks that have confirmed that version."""
        found: set[str] = set()
        for episode in self.of_newest():
            index = episode.index
            found |= {
                s.node for s, receipt in episode.said(ev.Receipt) if index not in receipt.refused
            }
            for _, released in episode.said(ev.Released):  # Its receipts may have been pruned.
                found |= {sink for sink, files in released.holders.items() if index in files}
        return sorted(found - self.faults().keys())

    def faults(self) -> dict[str, str]:
        """What an audit found wrong with that version at each sink, unless it was repaired."""
        found: dict[str, str] = {}
        newest = self.of_newest()
        for episode in self.episodes:
            for _, unsound in episode.said(ev.Unsound):
                if not newest or unsound.digest == newest[-1].digest():
                    found[unsound.sink] = unsound.found
            for step, receipt in episode.said(ev.Receipt):
                if episode.index not in receipt.refused:
                    found.pop(step.node, None)
        return found

    def doubts(self) -> list[tuple[Step, ev.Doubted]]:
        """Those that stand, on receipts that their sink has not given anew."""
        found: dict[str, tuple[Step, ev.Doubted]] = {}
        for episode in self.episodes:
            if not episode.first(ev.Cleared):
                found |= {doubt.sink: (step, doubt) for step, doubt in episode.said(ev.Doubted)}
            for step, _ in episode.said(ev.Receipt):
                found.pop(step.node, None)
        return list(found.values())

    def has_gaps(self) -> bool:
        return any(map(_has_gaps, self.episodes))

    def sort(self) -> None:
        self.episodes.sort(key=lambda episode: _began(episode.steps[0]))


def histories_of(query: Query, log: Log, limit: int) -> list[History]:
    """Of the first files found, up to the limit."""
    histories, is_whole = _gather(query, log, most := limit)
    while not is_whole and len(histories) < limit:  # Some were in other inboxes.
        histories, is_whole = _gather(query, log, most := 4 * most)
    del histories[limit:]
    troubles = list(_once(log.steps([Needle.of_verb(ev.Stalled), Needle.of_verb(ev.Doubted)])))
    _add_stalled_sends(query, histories, troubles, log)
    _add_doubts(histories, troubles, log)
    return histories


def pruned_before(log: Log) -> str:
    said = (step.event for step in log.notes([ev.Pruned]))
    return max((event.before for event in said if isinstance(event, ev.Pruned)), default="")


def _gather(query: Query, log: Log, limit: int) -> tuple[list[History], bool]:
    """With whether that is all of them."""
    found = log.steps(query.needles(), query.may_be_in)
    matching = (s for s in found if isinstance(s.event, Mention) and query.may_match(s.event))
    mentions, is_whole = _by_file(matching, limit)
    if not (is_whole or query.shipment or query.digest):  # Later versions lie further on.
        needles = {Needle.of_value("source", source) for _, source, _ in mentions}
        found = log.steps(needles, key="source")
        mentions, _ = _by_file((step for step in found if _key(step) in mentions), limit)
    kept = {key: _newest(steps) for key, steps in mentions.items()}
    by_shipment = _steps_of([step.event for steps in kept.values() for step in steps], log)
    histories = [
        History(*key, _episodes(steps, by_shipment), is_cut=len(steps) < len(mentions[key]))
        for key, steps in kept.items()
    ]
    return [history for history in histories if _matches(query, history)], is_whole


def _key(step: Step) -> _Key | None:
    event = step.event
    return (step.node, event.source, event.path) if isinstance(event, Mention) else None


def _by_file(steps: Iterable[Step], limit: int) -> tuple[dict[_Key, list[Step]], bool]:
    """With whether that is all of them."""
    found: dict[_Key, list[Step]] = {}
    for step in steps:
        key = _key(step)
        assert key
        if key not in found and len(found) >= limit:
            return found, False
        if len(own := found.setdefault(key, [])) > 4 * MOST_EPISODES:
            own[:] = _newest(own, MOST_EPISODES + 1)
        own.append(step)
    return {key: list(_once(own)) for key, own in found.items()}, True


def _newest(steps: list[Step], most: int = MOST_EPISODES) -> list[Step]:
    return sorted(_once(steps), key=_began)[-most:]


def _once(steps: Iterable[Step]) -> Iterator[Step]:
    """The logs of both ends hold each."""
    return iter({(step.time, step.node, repr(step.event)): step for step in steps}.values())


def _steps_of(mentions: list[ev.Event], log: Log) -> dict[str, list[Step]]:
    """Of their shipments, but for the lines that there are for every other file."""
    names = {event.shipment for event in mentions if isinstance(event, ev.OfShipment)}
    files = (event for event in mentions if isinstance(event, ev.File))
    own = {f"shipment={file.shipment} index={file.index}".encode() for file in files}
    found: dict[str, list[Step]] = {name: [] for name in names}
    needles = list(map(Needle.of_id, names))
    for step in _once(log.steps(needles, lambda raw: _is_wanted(raw, own), key="shipment")):
        if isinstance(step.event, ev.OfShipment) and step.event.shipment in found:
            found[step.event.shipment].append(step)
    for name, steps in found.items():
        plans = [step for step in steps if isinstance(step.event, ev.Planned)]
        if plans and "/" in name and not Episode(steps).is_closed():
            last = max((s for s in steps if s.node == owner(name)), key=lambda step: step.time)
            steps += filter(None, [log.closing(last, id_of(name))])
    return found


def _is_wanted(raw: bytes, files: set[bytes]) -> bool:
    words = raw.split(b" ", 5)
    if words[2:3] == [b"processed"]:
        return b" ".join(words[3:5]) in files
    return words[2:3] not in ([b"file"], [b"listed"], [b"queued"])


def _episodes(mentions: list[Step], by_shipment: dict[str, list[Step]]) -> list[Episode]:
    episodes = []
    told = {s.event.shipment for s in mentions if isinstance(s.event, ev.File)}
    for step in mentions:
        event = step.event
        if isinstance(event, ev.File):
            episodes.append(_episode([step, *by_shipment[event.shipment]], event.index))
        elif not isinstance(event, ev.Planned | ev.Listed):
            episodes.append(Episode([step]))
        elif event.shipment not in told:  # It has yet to be read.
            told.add(event.shipment)
            steps = list(_once([step, *by_shipment[event.shipment]]))
            episodes.append(_episode(steps, 0 if isinstance(event, ev.Planned) else -1))
    return episodes


def _episode(steps: list[Step], index: int) -> Episode:
    own = [step for step in steps if getattr(step.event, "index", index) == index]
    return Episode(in_causal_order(own), index)


def _matches(query: Query, history: History) -> bool:
    """Whether a path that may be in an inbox is in one that the file went to."""
    events = [step.event for episode in history.episodes for step in episode.steps]
    places = [os.path.join(e.inbox, history.path) for e in events if isinstance(e, ev.Receipt)]
    places += [os.path.join(e.watch, e.path) for e in events if isinstance(e, ev.Judged)]
    return any(map(query.identifies, events)) or query.names_any(
        [history.source, history.path, *places]
    )


def _add_stalled_sends(
    query: Query, histories: list[History], troubles: list[Step], log: Log
) -> None:
    """A send that gave up explains the files under its arguments, even those it never reached."""
    stalls: dict[tuple[str, str], list[Step]] = defaultdict(list)
    for step in troubles:
        if isinstance(step.event, ev.Stalled):
            stalls[step.node, step.event.job].append(step)
    offers = [
        (step, step.event)
        for step in _once(log.steps([Needle.of_verb(ev.Offered)] if stalls else []))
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


def _add_doubts(histories: list[History], troubles: list[Step], log: Log) -> None:
    """To the files that a sink had confirmed before it was found to have been restored."""
    firsts: dict[tuple[str, str, str], Step] = {}  # Each stream restates a doubt.
    for step in troubles:
        if isinstance(step.event, ev.Doubted):
            firsts.setdefault((step.node, step.event.sink, step.event.at), step)
    for (origin, sink, at), doubt in firsts.items():
        struck = [
            history
            for history in histories
            if history.origin == origin
            and history.of_newest()
            and sink in {*history.holders(), *history.faults()}
            and history.of_newest()[0].steps[0].time < doubt.time
        ]
        ends = (
            step
            for step in log.steps([Needle.of_verb(ev.Cleared)] if struck else [])
            if isinstance(step.event, ev.Cleared)
            and (step.node, step.event.sink) == (origin, sink)
            and step.event.at >= at
        )
        steps = [doubt, *islice(ends, 1)]
        for history in struck:
            history.episodes.append(Episode(steps))


def _has_gaps(episode: Episode) -> bool:
    """Chains are pruned one by one, so a file's line may outlast its plan or its receipts."""
    gave = {step.node for step, _ in episode.said(ev.Receipt)}
    return bool(episode.first(ev.File) and not episode.first(ev.Planned)) or any(
        set(event.holders) - set(event.held_before) - gave for _, event in episode.said(ev.Released)
    )


def _began(first: Step) -> tuple[str, str]:
    """All by the origin's own clock: an id begins with the time at which it was made."""
    if isinstance(first.event, ev.OfShipment) and re.fullmatch(f".+/{ID}", first.event.shipment):
        counter = id_of(first.event.shipment)
        return lines.timestamp(int(counter[:14], 16)), counter
    return first.time, ""
