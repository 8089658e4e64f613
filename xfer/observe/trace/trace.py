"""Trace files: the entry point for the command, the Python API and the web page."""

import heapq
import os
import time
from collections.abc import Sequence
from pathlib import Path

from xfer.base.errors import UsageError, XferError, cause, show
from xfer.base.times import moment
from xfer.config.watch_filter import through_symlink
from xfer.formats.events import Failed
from xfer.fs.paths import lies_in
from xfer.observe.log.file_query import FileQuery
from xfer.observe.log.search import LoggedEvent, SearchableLog
from xfer.observe.trace.file_history import Episode, FileHistory, began
from xfer.observe.trace.history_search import histories_of, unfinished
from xfer.observe.trace.node_context import NodeContext, has_contents
from xfer.observe.trace.result import Story
from xfer.observe.trace.sentences import tell
from xfer.observe.trace.wait_reasons import waits_of

LIMIT = 100
_MOST_ORIGINALS = 50_000  # Only so many local files, the newest, are looked up in the log.


def stories(
    query: str | bytes | os.PathLike[str],
    home: Path | None = None,
    *,
    logs: Sequence[Path] = (),
    limit: int = LIMIT,
) -> list[Story]:
    """The story of each file that a path, name, glob, digest or shipment name stands for.

    It reads the home's log or, if there are any, the copied `logs` alone. It blocks, writes
    nothing and needs no running node. The search stops at `limit` files, so ask for one more to
    learn whether there are more. Raises `XferError` if it finds none and can tell why.
    """
    if limit < 1:
        raise UsageError("the limit must be at least 1.")
    text, log = os.fsencode(query), SearchableLog(home, logs)
    context = NodeContext(log, None if logs else home)
    asked = FileQuery(through_symlink(context.config.watches, text), log)
    histories = histories_of(asked, log, limit)
    if not (asked.shipment or asked.digest):
        is_known_here = any(lies_in(history.source, asked.absolute) for history in histories)
        may_be_in_inbox = not histories or (has_contents(asked, histories) and not is_known_here)
        if b"/" in asked.tail and may_be_in_inbox and asked.look_in_inboxes(log):
            histories = histories_of(asked, log, limit)
        histories = _with_unsent(asked, context, histories, limit)
        histories = histories or histories_of(asked, log, limit, directories=True)
    if not histories and context.is_left_out(asked):
        advice = "See `include`, `exclude` and `skip_unfinished` in xfer.toml."
        raise XferError(f"no watch takes {show(text)}. {advice}")
    if not histories and (before := context.pruned_before):
        why = f"If it was sent before {before[:19]}Z, its history was pruned; see keep_log."
        advice = "Else try its name alone, or its digest."
        raise XferError(f"the log does not mention {show(text)}. {why} {advice}")
    told = []
    for history in histories:
        history.pruned_before = context.pruned_before if history.has_gaps() else ""
        context.add_marks(history)
        history.episodes.sort(key=lambda episode: began(episode.steps[0]))
        history.has_changed = not asked.shipment and context.has_changed(history)
        # A closed shipment waits for nothing. Later shipments of the file were not asked for.
        is_over = asked.shipment and all(episode.is_closed() for episode in history.of_newest())
        told.append(tell(history, [] if is_over else waits_of(history, context)))
    # A caller that asked for one more than it shows drops the last, which must be the least urgent.
    shown = len(told) - 1 if len(told) >= limit else len(told)
    told[:shown] = sorted(told[:shown], key=lambda each: (each.path, each.origin, each.source))
    return told


def _with_unsent(
    asked: FileQuery, context: NodeContext, logged: list[FileHistory], limit: int
) -> list[FileHistory]:
    """Add the files that the log does not know. Past the limit, drop delivered files first."""

    def is_recent(status: os.stat_result) -> bool:
        """An older file may have been shipped in a part of the log that is gone."""
        return moment(status.st_ctime_ns // 1000) > context.pruned_before

    found = (pair for pair in context.originals(asked, logged) if is_recent(pair[1]))
    newest = heapq.nlargest(_MOST_ORIGINALS, found, key=lambda pair: pair[1].st_ctime_ns)
    here, origin = {history.source: history for history, _ in newest}, context.config.name
    first: list[FileHistory] = []
    if len(logged) >= limit and here:  # The search stopped early, so the log may know more.
        statuses = {history.source: status for history, status in newest}
        urgent = unfinished(asked, context.log, origin, statuses)[:limit]
        here = {source: here[source] for source in urgent}
        first = histories_of(asked, context.log, limit, here.keys()) if here else []
    for history in first + logged:
        if history.origin == origin:
            here.pop(history.source, None)
    unlisted = []
    for directory, error in context.unreadable.items():
        if asked.is_glob or asked.names_any([directory]):
            failed = Failed(b"", directory, f"cannot list it: {cause(error)}")
            step = LoggedEvent(moment(time.time_ns() // 1000), origin, failed)
            unlisted.append(FileHistory(origin, directory, b"", [Episode([step])]))
    ranked = [*unlisted, *(here[source] for source in sorted(here)), *first, *logged]
    return list({(each.origin, each.source, each.path): each for each in ranked}.values())[:limit]
