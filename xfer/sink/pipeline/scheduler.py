"""The core of a node's stages: starts what is due, and logs how it ended.

It remembers only what is running. A job counts as running until its end is in the synced log, and
each look at the table first reads the log that far. So only a crash makes anything run twice.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from msgspec import structs

from bus.clock import Clock
from bus.streams import Chain, Position, Topic
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.errors import EXPECTED, XferError, cause, show
from xfer.formats.events import Processed
from xfer.ledger.fold import Ledger
from xfer.ledger.indexes.stage_statuses import StageCount, StageRow, StageStatusIndex, is_as_sink
from xfer.sink.pipeline.job_picker import JobPicker, PickedJobs, StageJob
from xfer.sink.pipeline.step_builder import Steps
from xfer.sink.pipeline.step_interface import PermanentFailure

_LOOK_EVERY_S, _AFTER_TROUBLE_S = 0.25, 5.0
_LONGEST_BACKOFF_S = 3600.0


class PipelineScheduler:
    def __init__(
        self,
        ledger: Ledger,
        open_statuses: Callable[[], StageStatusIndex],
        spawn: Callable[[Work[Any]], None],
        clock: Clock,
        emit: Emit,
    ) -> None:
        """`spawn` gives work a thread of its own."""
        self._ledger, self._open, self._spawn = ledger, open_statuses, spawn
        self._clock, self._emit = clock, emit
        self.steps: Steps = {}
        self.counts: list[StageCount] = []
        self.trouble = ""
        self.is_stopping: Callable[[], bool] = lambda: False
        self._statuses: StageStatusIndex | None = None
        self._running: list[StageJob] = []
        self._read: dict[Chain, Position] | None = None
        self._is_looking = False
        self._look_at_s, self._turn = 0.0, 0

    def tick(self) -> None:
        if self._is_looking or self._clock.now_s < self._look_at_s or self.is_stopping():
            return
        self._look_at_s = self._clock.now_s + _LOOK_EVERY_S
        node, positions = self._ledger.node, self._ledger.positions
        ends = {chain: end for chain, end in positions.items() if is_as_sink(chain, node)}
        is_waiting = any(count.status in ("waiting", "processing") for count in self.counts)
        if ends == self._read and not (is_waiting or self.trouble):
            return
        self._is_looking, self._read, self._turn = True, ends, self._turn + 1
        steps, running, utc_us, turn = self.steps, [*self._running], self._clock.utc_us, self._turn
        lent = {each.plan.shipment for each in self._ledger.own_shipments() if each.plan.lent}

        def look() -> PickedJobs:
            self._statuses = self._statuses or self._open()
            self._statuses.catch_up(ends)
            return JobPicker(self._statuses, steps, running, utc_us, lent).pick(turn)

        self._emit(Work("pipeline", look, self._on_picked, self._on_trouble))

    def _on_picked(self, picked: PickedJobs) -> None:
        self.counts, self.trouble = picked.counts, ""
        if self.is_stopping():
            return
        begun = [
            (row, structs.replace(row.said("processing"), tries=row.tries))
            for job in picked.jobs
            for row in job.rows
        ]
        self._running += picked.jobs

        def logged() -> None:
            self._is_looking = False
            for job in picked.jobs:
                ended = partial(self._on_ended, job)
                self._spawn(Work("pipeline", partial(_run, job), ended, ended))
            if picked.settled or not self._look_at_s:
                self._look_now()

        post(self._emit, [*picked.settled, *begun], logged)

    def _on_trouble(self, error: Exception) -> None:
        self._is_looking, self._look_at_s = False, self._clock.now_s + _AFTER_TROUBLE_S
        if cause(error) != self.trouble:
            self.trouble = cause(error)
            self._emit(Report("note", f"no stage can run: {self.trouble}"))

    def _on_ended(self, job: StageJob, result: Mapping[bytes, bytes] | Exception) -> None:
        if not isinstance(result, Exception):
            said = [
                (row, structs.replace(row.said("complete"), made=result.get(row.path, b"")))
                for row in job.rows
            ]
        elif self.is_stopping():  # What stops the node may have stopped the command.
            return
        else:
            said = self._failure(job, result)

        def logged() -> None:
            self._running.remove(job)
            self._look_now()

        post(self._emit, said, logged)

    def _failure(self, job: StageJob, error: Exception) -> list[tuple[StageRow, Processed]]:
        stage, tries = job.prepared.stage, max(row.tries for row in job.rows) + 1
        status, due_us, reason = "error", 0, cause(error).encode(errors="replace")[:4000]
        if tries <= stage.retries and not isinstance(error, PermanentFailure):
            longest_s = max(stage.backoff_s, _LONGEST_BACKOFF_S)
            pause_s = min(stage.backoff_s * 2 ** min(tries - 1, 30), longest_s)
            status, due_us = "waiting", self._clock.utc_us + int(pause_s * 1e6)
        else:
            what = show(job.rows[0].path) + " and the rest of its set" * (len(job.rows) > 1)
            self._emit(Report("note", f"the stage {stage.name} failed on {what}: {cause(error)}"))
        return [
            (row, structs.replace(row.said(status), tries=tries, due_us=due_us, reason=reason))
            for row in job.rows
        ]

    def _look_now(self) -> None:
        self._look_at_s = 0.0
        self.tick()


def post(emit: Emit, said: Iterable[tuple[StageRow, Processed]], then: Callable[[], None]) -> None:
    """Each to the topic of its file, so that the origin hears it."""
    topics: dict[Topic, list[Processed]] = defaultdict(list)
    for row, event in said:
        topics[row.topic].append(event)
    for left, (topic, events) in zip(range(len(topics), 0, -1), topics.items(), strict=True):
        emit(Post(topic, events, then=then if left == 1 else None))
    if not topics:
        then()


def _run(job: StageJob) -> Mapping[bytes, bytes]:
    try:
        return job.prepared.step.run(job.files) or {}
    except EXPECTED:
        raise
    except Exception as error:  # No file that trips a library may stop the deliveries.
        raise XferError(f"{type(error).__name__}: {error}") from None
