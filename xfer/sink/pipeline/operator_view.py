"""List the files in the stages for `xfer stages`, and say which of them an order applies to."""

import os
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache

from msgspec import Struct

from bus.log_lines import timestamp
from bus.names import owner
from xfer.base.globs import matcher
from xfer.config.home import Home
from xfer.fs.paths import lies_in
from xfer.ledger.indexes.stage_statuses import StageRow, StageStatusIndex
from xfer.ledger.log.log_files import LogFiles
from xfer.sink.pipeline.requests import EntrySelection, Order


def selected(
    selection: EntrySelection, statuses: StageStatusIndex, unfinished: bool
) -> Iterator[list[StageRow]]:
    """The rows that the selection names, a page at a time."""
    names = [os.fsdecode(typed) for typed, _ in selection.targets]
    matches, targets = matcher(names), selection.targets

    def names_path(inbox: bytes, path: bytes) -> bool:
        whole = inbox + b"/" + path
        within = (lies_in(path, typed) or lies_in(whole, absolute) for typed, absolute in targets)
        return bool(matches(path)) or any(within)

    def is_named(row: StageRow) -> bool:
        by_shipment = row.shipment in names or row.in_set in names
        return by_shipment or any(names_path(row.inbox, path) for path in {row.path, row.current})

    for page in statuses.pages(unfinished):
        yield [
            row
            for row in page
            if selection.stage in ("", row.stage) and selection.origin in ("", owner(row.shipment))
            if (not selection.statuses or row.status in selection.statuses)
            if not selection.targets or is_named(row)
        ]


class StageEntry(Struct):
    """The field names are also the keys of `xfer stages --json`."""

    inbox: str
    path: str
    file: str  # The file for a consumer to read: what the stages made, or else the delivered file.
    origin: str
    shipment: str
    digest: str
    letters: str
    # The status at each stage. It is empty at those that the file has not reached.
    stages: dict[str, str]
    stage: str | None
    status: str
    ready: bool
    set: str | None
    set_ready: bool | None
    since: str
    tries: int
    next_try: str | None
    reason: str


def entries(statuses: StageStatusIndex, selection: EntrySelection) -> Iterator[StageEntry]:
    is_set_ready = lru_cache(1024)(statuses.is_set_ready)
    is_unfinished = bool(selection.statuses) and "complete" not in selection.statuses
    for row in (row for page in selected(selection, statuses, is_unfinished) for row in page):
        stages = dict.fromkeys(row.stages.split(","), "") | dict.fromkeys(row.passed(), "complete")
        stages |= {row.stage: row.status} if row.stage else {}
        yield StageEntry(
            os.fsdecode(row.inbox),
            os.fsdecode(row.path),
            os.fsdecode(os.path.join(row.inbox, row.current)),
            owner(row.shipment),
            row.shipment,
            row.digest,
            "".join(status[:1] or "_" for status in stages.values()),
            stages,
            row.stage or None,
            row.status,
            not row.stage,
            row.in_set or None,
            is_set_ready(row.in_set) if row.in_set else None,
            row.since,
            row.tries,
            timestamp(row.due_us) if row.due_us and row.status == "waiting" else None,
            row.reason.decode(errors="replace"),
        )


def index_of(home: Home) -> StageStatusIndex:
    return StageStatusIndex(home.index, LogFiles(home.log), home.name)


def entries_in(home: Home, selection: EntrySelection) -> Iterator[StageEntry]:
    """The entries of a home, read from its index and log. No node need be running."""
    with closing(index_of(home)) as statuses:
        statuses.catch_up_with_files()
        yield from entries(statuses, selection)


def applies(order: Order, row: StageRow) -> bool:
    """Whether the order can be given for a file that has not passed all its stages."""
    return {
        "retried": row.status == "error" or (row.status == "waiting" and row.tries > 0),
        "held": row.status != "held",
        "released": row.status == "held",
        "skipped": row.status != "processing",
    }[order]
