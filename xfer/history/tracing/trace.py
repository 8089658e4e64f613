"""The way in to `xfer trace`, for the command, the Python API and the web page."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from xfer.errors import UsageError, XferError, show
from xfer.history.query import Query
from xfer.history.search import Log
from xfer.history.times import moment
from xfer.history.tracing.context import Context
from xfer.history.tracing.gather import histories_of, pruned_before
from xfer.history.tracing.sentences import tell
from xfer.history.tracing.story import Story
from xfer.history.tracing.waits import waits_of

LIMIT = 100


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
    text, log = os.fsencode(query), Log(home, logs)
    asked, context = Query(text, log), Context(log, None if logs else home)
    histories = histories_of(asked, log, limit)
    before = cache(lambda: pruned_before(log))
    if not (asked.shipment or asked.digest) and len(histories) < limit:
        known = {(history.origin, history.source) for history in histories}
        for history in context.in_watches(asked, is_thorough=asked.is_glob or not histories):
            watched = (history.origin, history.source) not in known and context.watched(history)
            # An older one may have been shipped in a part of the log that is gone.
            if watched and moment(watched[1].st_ctime_ns // 1000) > before():
                known.add((history.origin, history.source))
                histories.append(history)
                if len(histories) >= limit:
                    break
    if not histories and context.is_left_out(asked):
        raise XferError(
            f"no watch takes {show(text)}. See `include`, `exclude` and `skip_unfinished` in "
            "xfer.toml."
        )
    if not histories and before():
        raise XferError(
            f"the log does not mention {show(text)}. If it was sent before {before()[:19]}Z, its "
            "history was pruned; see keep_log. Else try its name alone, or its digest."
        )
    told = []
    for history in sorted(histories, key=lambda each: (each.path, each.origin, each.source)):
        history.pruned_before = before() if history.has_gaps() else ""
        context.add_marks(history)
        history.sort()
        # What came after a shipment is in others, which were not asked for.
        is_over = asked.shipment and all(episode.is_closed() for episode in history.of_newest())
        told.append(tell(history, [] if is_over else waits_of(history, context)))
    return told
