"""Choose which files a trace shows if a directory or a glob has more than its limit."""

import os
from collections.abc import Mapping

from xfer.formats import events as ev
from xfer.observe.log.file_query import FileQuery
from xfer.observe.log.search import SearchableLog, SearchTerm


def unfinished(
    query: FileQuery, log: SearchableLog, origin: str, originals: Mapping[bytes, os.stat_result]
) -> list[bytes]:
    """The origin's files whose present version some sink lacks. Unsent files come first."""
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


def _is_current(file: ev.File, status: os.stat_result) -> bool:
    """Whether the logged version has the file's present size and mtime."""
    return f":{status.st_size}:{status.st_mtime_ns}:" in file.status


def _is_plan_or_release(raw: bytes) -> bool:
    return raw.split(b" ", 3)[2:3] in ([b"planned"], [b"released"])
