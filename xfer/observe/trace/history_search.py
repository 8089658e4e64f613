"""Gather all that the logs say about some files, shipment by shipment."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from bus.names import id_of, owner
from xfer.formats import events as ev
from xfer.fs import paths
from xfer.observe.log.file_query import FileQuery, Mention
from xfer.observe.log.search import LoggedEvent, SearchableLog, SearchTerm
from xfer.observe.trace.file_history import Episode, FileHistory, began, in_causal_order, of_kind

_Key = tuple[str, bytes, bytes]  # A file's origin, source and path.
_Steps = list[LoggedEvent]

MOST_EPISODES = 100  # For each file. A growing file may have millions.


def histories_of(
    query: FileQuery,
    log: SearchableLog,
    limit: int,
    sources: Collection[bytes] = (),
    directories: bool = False,
) -> list[FileHistory]:
    """The histories of the first `limit` files that match. Given `sources`, of those files only.

    A directory's own entry says nothing of its contents, so it is left out unless it is asked for.
    """
    terms = [SearchTerm.of_value("source", source) for source in sources]

    def matching() -> Iterator[LoggedEvent]:
        key = "source" if sources else ""
        for step in log.find(terms or query.terms(), query.may_be_in, key):
            event = step.event
            if not (isinstance(event, Mention) and query.may_match(event)):
                continue
            is_directory = isinstance(event, ev.File) and event.kind == "directory"
            is_wanted = directories or not is_directory or query.identifies(event)
            if is_wanted and (not sources or event.source in sources):
                yield step

    histories, is_whole = _gather(query, matching(), log, most := limit)
    while not is_whole and len(histories) < limit:  # Some matches were in other inboxes.
        histories, is_whole = _gather(query, matching(), log, most := 4 * most)
    del histories[limit:]
    verbs = [SearchTerm.of_verb(ev.Stalled), SearchTerm.of_verb(ev.Doubted)]
    troubles = _once(log.find(verbs))
    if histories or not (sources or directories):
        _add_stalled_sends(query, histories, troubles, log)
    _add_doubts(histories, troubles, log)
    return histories


def unfinished(
    query: FileQuery, log: SearchableLog, origin: str, originals: Mapping[bytes, os.stat_result]
) -> list[bytes]:
    """The origin's files whose present version some sink lacks. Unsent files come first.

    A trace shows these first if a directory or a glob has more files than its limit.
    """
    newest: dict[bytes, ev.File] = {}
    for step in log.find(query.terms(), query.may_be_in):
        file = step.event
        if isinstance(file, ev.File) and step.node == origin and file.source in originals:
            is_current = _is_current(file, originals[file.source])
            if is_current and file.shipment >= newest.get(file.source, file).shipment:
                newest[file.source] = file
    names = {file.shipment for file in newest.values()}
    sinks: dict[str, tuple[str, ...]] = {}
    holders: dict[str, ev.RangesBySink] = {}
    for step in log.find(list(map(SearchTerm.of_id, names)), _is_plan_or_release, key="shipment"):
        if isinstance(step.event, ev.Planned):
            sinks[step.event.shipment] = step.event.to
        elif isinstance(step.event, ev.Released):
            holders[step.event.shipment] = step.event.holders

    def is_delivered(file: ev.File) -> bool:
        held = holders.get(file.shipment, {})
        planned = sinks.get(file.shipment, ())
        return bool(held) and all(file.index in held.get(sink, ()) for sink in planned)

    unsent = sorted(originals.keys() - newest.keys())
    return unsent + sorted(source for source, file in newest.items() if not is_delivered(file))


def _gather(
    query: FileQuery, matching: Iterator[LoggedEvent], log: SearchableLog, limit: int
) -> tuple[list[FileHistory], bool]:
    """The histories of up to `limit` files, and whether no more files match."""
    mentions, is_whole = _by_file(matching, limit)
    if not (is_whole or query.shipment or query.digest):  # The log may have later versions too.
        terms = {SearchTerm.of_value("source", source) for _, source, _ in mentions}
        found = log.find(terms, key="source")
        mentions, _ = _by_file((step for step in found if _key(step) in mentions), limit)
    kept = {key: _newest(steps) for key, steps in mentions.items()}
    by_shipment = _steps_of([step.event for steps in kept.values() for step in steps], log)
    histories = [
        FileHistory(*key, _episodes(steps, by_shipment), is_cut=len(steps) < len(mentions[key]))
        for key, steps in kept.items()
    ]
    return [history for history in histories if _matches(query, history)], is_whole


def _key(step: LoggedEvent) -> _Key | None:
    event = step.event
    return (step.node, event.source, event.path) if isinstance(event, Mention) else None


def _by_file(steps: Iterable[LoggedEvent], limit: int) -> tuple[dict[_Key, _Steps], bool]:
    """The events of up to `limit` files, by file, and whether there are no more files."""
    found: dict[_Key, _Steps] = {}
    for step in steps:
        key = _key(step)
        assert key
        if key not in found and len(found) >= limit:
            return found, False
        if len(own := found.setdefault(key, [])) > 4 * MOST_EPISODES:
            own[:] = _newest(own, MOST_EPISODES + 1)
        own.append(step)
    return {key: _once(own) for key, own in found.items()}, True


def _newest(steps: _Steps, most: int = MOST_EPISODES) -> _Steps:
    return sorted(_once(steps), key=began)[-most:]


def _once(steps: Iterable[LoggedEvent]) -> _Steps:
    """Drop repeats. An event is in the log of every node that has heard it."""
    return list({(step.time, step.node, repr(step.event)): step for step in steps}.values())


def _steps_of(mentions: list[ev.Event], log: SearchableLog) -> dict[str, _Steps]:
    """The events of the mentioned shipments, without the lines about their other files."""
    names = {event.shipment for event in mentions if isinstance(event, ev.OfShipment)}
    files = (event for event in mentions if isinstance(event, ev.File))
    own = {f"shipment={file.shipment} index={file.index}".encode() for file in files}
    found: dict[str, _Steps] = {name: [] for name in names}
    terms = list(map(SearchTerm.of_id, names))
    for step in _once(log.find(terms, lambda raw: _is_wanted(raw, own), key="shipment")):
        if isinstance(step.event, ev.OfShipment) and step.event.shipment in found:
            found[step.event.shipment].append(step)
    for name, steps in found.items():
        episode = Episode(steps)
        if episode.first(ev.Planned) and "/" in name and not episode.is_closed():
            last = max((s for s in steps if s.node == owner(name)), key=lambda step: step.time)
            steps += filter(None, [log.closing(last, id_of(name))])
    return found


def _is_wanted(raw: bytes, files: set[bytes]) -> bool:
    words = raw.split(b" ", 5)
    if words[2:3] in ([b"processed"], [b"deferred"]):
        return b" ".join(words[3:5]) in files
    return words[2:3] not in ([b"file"], [b"listed"], [b"queued"])


def _episodes(mentions: _Steps, by_shipment: dict[str, _Steps]) -> list[Episode]:
    episodes = []
    told = {s.event.shipment for s in mentions if isinstance(s.event, ev.File)}
    for step in mentions:
        event = step.event
        if isinstance(event, ev.File):
            episodes.append(_episode([step, *by_shipment[event.shipment]], event.index))
        elif not isinstance(event, ev.Planned | ev.Listed):
            episodes.append(Episode([step]))
        elif event.shipment not in told:  # The file has yet to be read.
            told.add(event.shipment)
            steps = _once([step, *by_shipment[event.shipment]])
            episodes.append(_episode(steps, 0 if isinstance(event, ev.Planned) else -1))
    return episodes


def _episode(steps: _Steps, index: int) -> Episode:
    own = [step for step in steps if getattr(step.event, "index", index) == index]
    return Episode(in_causal_order(own), index)


def _matches(query: FileQuery, history: FileHistory) -> bool:
    """Whether the query names this file. A path in an inbox must be in one that it went to."""
    events = [step.event for step in history.steps()]
    places = [os.path.join(e.inbox, history.path) for e in events if isinstance(e, ev.Receipt)]
    if not places and query.names_in_inbox(history.path):
        return True  # The file has yet to arrive in any inbox.
    places += [os.path.join(e.watch, e.path) for e in events if isinstance(e, ev.Judged)]
    places += [history.source, history.path]
    return any(map(query.identifies, events)) or query.names_any(places)


def _add_stalled_sends(
    query: FileQuery, histories: list[FileHistory], troubles: _Steps, log: SearchableLog
) -> None:
    """Add each send that gave up to the files under its arguments, even those it never reached."""
    stalls: dict[tuple[str, str], _Steps] = defaultdict(list)
    for step, stalled in of_kind(ev.Stalled, troubles):
        stalls[step.node, stalled.job].append(step)
    if not stalls:
        return
    offered = of_kind(ev.Offered, _once(log.find([SearchTerm.of_verb(ev.Offered)])))
    offers = [(step, offer) for step, offer in offered if (step.node, offer.job) in stalls]
    for step, offer in offers if not histories else ():
        source = offer.source if offer.source.endswith(b"/" + query.tail) else query.absolute
        if paths.lies_in(source, offer.source) and os.path.lexists(source):
            path = (offer.path + source[len(offer.source) :]).lstrip(b"/")
            histories.append(FileHistory(step.node, source, path))
            break
    for history in histories:
        for step, offer in offers:
            if step.node == history.origin and paths.lies_in(history.source, offer.source):
                history.episodes.append(Episode([step]))
                history.episodes += [Episode([stall]) for stall in stalls[step.node, offer.job]]


def _add_doubts(histories: list[FileHistory], troubles: _Steps, log: SearchableLog) -> None:
    """Add each restore of a sink to the files that the sink had confirmed before it."""
    firsts: dict[tuple[str, str, str], LoggedEvent] = {}  # Each stream restates a doubt.
    for step, doubted in of_kind(ev.Doubted, troubles):
        firsts.setdefault((step.node, doubted.sink, doubted.at), step)
    for (origin, sink, at), doubt in firsts.items():
        shipped = (each for each in histories if each.origin == origin and each.of_newest())
        confirmed = (each for each in shipped if sink in {*each.holders(), *each.faults()})
        struck = [each for each in confirmed if each.of_newest()[0].steps[0].time < doubt.time]
        cleared = of_kind(ev.Cleared, log.find([SearchTerm.of_verb(ev.Cleared)])) if struck else []
        ends = [s for s, end in cleared if (s.node, end.sink) == (origin, sink) and end.at >= at]
        for history in struck:
            history.episodes.append(Episode([doubt, *ends[:1]]))


def _is_current(file: ev.File, status: os.stat_result) -> bool:
    """Whether the logged version has the file's present size and mtime."""
    return f":{status.st_size}:{status.st_mtime_ns}:" in file.status


def _is_plan_or_release(raw: bytes) -> bool:
    return raw.split(b" ", 3)[2:3] in ([b"planned"], [b"released"])
