"""Choose the stage jobs that run next. This runs in a worker, and reads few rows of the index."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct

from bus.names import owner
from xfer.formats.events import Processed
from xfer.ledger.indexes.stage_statuses import PAGE, StageCount, StageRow, StageStatusIndex
from xfer.sink.pipeline.step_builder import PreparedStage, Steps
from xfer.sink.pipeline.step_interface import DeliveredFile

# A file that is `processing`, and is in no job of this process, was interrupted.
_DUE = ("processing", "waiting")
_AT = "INDEXED BY turns WHERE stage != '' AND inbox = ? AND stage = ? AND status = ?"
_IN_SET = "INDEXED BY sets WHERE stage != '' AND in_set != '' AND in_set = ?"
_GONE = b"xfer.toml no longer has this stage. Put it back and retry, or skip it"


class StageJob(Struct, eq=False):
    """One run of a stage, on one file or on one set."""

    prepared: PreparedStage
    rows: list[StageRow]
    files: list[DeliveredFile]


class PickedJobs(Struct):
    counts: list[StageCount]
    jobs: list[StageJob] = []
    settled: list[tuple[StageRow, Processed]] = []  # Files whose status changes without a job.


class JobPicker:
    """Makes one choice of jobs, within each stage's `parallel` limit."""

    def __init__(
        self,
        statuses: StageStatusIndex,
        steps: Steps,
        running: list[StageJob],
        utc_us: int,
        local_copies: Collection[str] = (),
    ) -> None:
        """`local_copies` are the unreleased sets that this node copies into its own inbox.

        No job starts for them. Release 0.2.0 delivered such a set as hard links, so a stage could
        change its originals.
        """
        self._local_copies = local_copies
        self._statuses, self._steps, self._utc_us = statuses, steps, utc_us
        self._running = Counter(job.prepared.stage.name for job in running)
        # Files are taken by path, so that two versions of a file are never worked on at once.
        self._taken = {(row.inbox, row.path) for job in running for row in job.rows}
        self._picked = PickedJobs(statuses.counts())

    def pick(self, turn: int) -> PickedJobs:
        """With each `turn`, another inbox has the first choice."""
        due = (count for count in self._picked.counts if count.status in _DUE)
        places = list(dict.fromkeys((count.inbox, count.stage) for count in due))
        first = turn % max(len(places), 1)
        for inbox, name in places[first:] + places[:first]:
            if prepared := self._steps.get((inbox, name)):
                self._fill(inbox, prepared)
                continue
            for row in islice(self._due(inbox, name, PAGE, False), PAGE):
                self._picked.settled.append((row, row.said("error", reason=_GONE)))
        return self._picked

    def _fill(self, inbox: bytes, prepared: PreparedStage) -> None:
        stage, takes_sets, passed = prepared.stage, prepared.step.takes_sets, 0
        if self._running[stage.name] >= stage.parallel:
            return
        for row in self._due(inbox, stage.name, 32, takes_sets):
            wanted = []
            for each in self._whole_set(row) if takes_sets and row.in_set else [row]:
                if prepared.wants(each.current):
                    wanted.append(each)
                else:
                    self._picked.settled.append((each, each.said("complete", is_unwanted=True)))
                    passed += 1
            if wanted:
                files = list(map(self._delivered, wanted))
                self._picked.jobs.append(StageJob(prepared, wanted, files))
                self._running[stage.name] += 1
            self._taken.update((each.inbox, each.path) for each in (row, *wanted))
            if self._running[stage.name] >= stage.parallel or passed >= PAGE:
                return

    def _due(self, inbox: bytes, stage: str, page: int, one_a_set: bool) -> Iterator[StageRow]:
        for status in _DUE:
            at, in_set = (inbox, stage, status), ""
            while True:
                rows = () if in_set in self._local_copies else self._due_in(at, in_set, page)
                yield from filter(self._may_go, islice(rows, 1) if one_a_set and in_set else rows)
                query = f"SELECT in_set FROM files {_AT} AND in_set > ? ORDER BY in_set LIMIT 1"
                if not (found := self._statuses.ask(query, *at, in_set)):
                    break
                in_set = found[0][0]

    def _due_in(self, at: tuple[bytes, str, str], in_set: str, page: int) -> Iterator[StageRow]:
        where = f"{_AT} AND in_set = ? AND due_us <= ? ORDER BY due_us LIMIT {page} OFFSET ?"
        offset = 0
        while rows := self._statuses.select(where, *at, in_set, self._utc_us, offset):
            yield from rows
            offset += page

    def _may_go(self, row: StageRow) -> bool:
        is_early = row.is_notice and not self._is_last(row)
        return not (is_early or (row.inbox, row.path) in self._taken)

    def _is_last(self, notice: StageRow) -> bool:
        """A notice passes each stage after the rest of its set, or with them."""
        prepared = self._steps.get((notice.inbox, notice.stage))
        if prepared is None or prepared.step.takes_sets:
            return True
        return not self._has_others_at(notice, [*notice.passed(), notice.stage])

    def _has_others_at(self, row: StageRow, stages: list[str]) -> bool:
        query = f"SELECT 1 FROM files {_IN_SET} AND stage = ? AND number != ? LIMIT 1"
        return any(self._statuses.ask(query, row.in_set, stage, row.number) for stage in stages)

    def _whole_set(self, row: StageRow) -> list[StageRow]:
        """The set's files at this stage, or none unless all of them may run at once.

        Files that failed at this stage with an older version of the set are included.
        """
        if self._has_others_at(row, row.passed()):
            return []
        rows = self._statuses.select(f"{_IN_SET} AND stage = ?", row.in_set, row.stage)
        is_free = all(r.status != "held" and (r.inbox, r.path) not in self._taken for r in rows)
        return rows if is_free else []

    def _delivered(self, row: StageRow) -> DeliveredFile:
        where = "WHERE inbox = ? AND path = ?"
        was_delivered = row.made and self._statuses.select(where, row.inbox, row.made)
        return DeliveredFile(
            owner(row.shipment),
            row.shipment,
            Path(os.fsdecode(row.inbox)),
            row.path,
            row.digest,
            row.current,
            bool(row.shoved),
            bool(row.is_notice),
            b"" if was_delivered else row.made,
        )
