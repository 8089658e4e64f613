"""The table as an operator sees it, and what an operator may do to an entry."""

import os
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache

from msgspec import Struct

from bus.lines import timestamp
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
    matches = matcher([os.fsdecode(typed) for typed, _ in selection.targets])

    def is_named(row: StageRow) -> bool:
        return any(
            matches(path)
            or any(
                lies_in(path, typed)
                or lies_in(row.inbox + b"/" + path, absolute)
                or os.fsdecode(typed) in (row.shipment, row.in_set)
                for typed, absolute in selection.targets
            )
            for path in {row.path, row.current}
        )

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
    file: str  # For a consumer to read: what the stages made of it, or else itself.
    origin: str
    shipment: str
    digest: str
    letters: str
    stages: dict[str, str]  # The status at each. Empty at those that it has not come to.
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


def entries_in(home: Home, selection: EntrySelection) -> Iterator[StageEntry]:
    """It needs no running node."""
    with closing(StageStatusIndex(home.index, LogFiles(home.log), home.name)) as statuses:
        statuses.catch_up_with_files()
        yield from entries(statuses, selection)


def applies(order: Order, row: StageRow) -> bool:
    """To an entry that is not ready."""
    return {
        "retried": row.status == "error" or (row.status == "waiting" and row.tries > 0),
        "held": row.status != "held",
        "released": row.status == "held",
        "skipped": row.status != "processing",
    }[order]
