"""Format files' progress through their stages as a table, one file at a time."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from bus.log_lines import harmless
from xfer.base.errors import show
from xfer.sink.pipeline.operator_view import StageEntry


def table(entries: Iterable[StageEntry]) -> Iterator[str]:
    for (inbox, names), group in groupby(entries, lambda e: (e.inbox, list(e.stages))):
        yield f"{'  '.join(names)}  {'STATUS':10}  FILE in {show(inbox)}"
        for entry in group:
            pairs = zip(entry.letters, names, strict=True)
            letters = "  ".join(letter.ljust(len(name)) for letter, name in pairs)
            notes = [
                "its set is not ready" if entry.ready and entry.set_ready is False else "",
                f"next try at {entry.next_try[:19]}Z" if entry.next_try else "",
                harmless(entry.reason),
            ]
            note = f"  ({'; '.join(filter(None, notes))})" if any(notes) else ""
            status = "ready" if entry.ready else entry.status
            yield f"{letters}  {status:10}  {show(entry.path)}{note}"
