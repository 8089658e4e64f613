"""Start the stages that are due for delivered files, and log how each run ended.

Only the running jobs are kept in memory. A job counts as running until its end is in the synced
log, and the index is brought up to the log before jobs are picked. So only a crash repeats a job.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from bus.backoff import Backoff
from bus.clock import Clock
from bus.signed_streams import Chain, Position, Topic
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import EXPECTED, XferError, cause, show
from xfer.formats.events import Processed
from xfer.ledger.fold import Ledger
from xfer.ledger.indexes.stage_statuses import StageCount, StageRow, StageStatusIndex, is_as_sink
from xfer.sink.pipeline.job_picker import JobPicker, PickedJobs, StageJob
from xfer.sink.pipeline.step_builder import Steps
from xfer.sink.pipeline.step_interface import PermanentFailure

_PICK_EVERY_S, _AFTER_TROUBLE_S = 0.25, 5.0
_LONGEST_BACKOFF_S = 3600.0

_Changes = Iterable[tuple[StageRow, Processed]]


class PipelineScheduler:
    """Owns the running jobs of all inboxes. The index has every other file's status."""

    def __init__(
        self,
        *,
        ledger: Ledger,
        open_statuses: Callable[[], StageStatusIndex],
        spawn: Callable[[Work[Any]], None],
        is_stopping: Callable[[], bool],
        clock: Clock,
        emit: Emit,
    ) -> None:
        """`spawn` gives each job a thread of its own, so a hung inbox blocks only its own jobs."""
        self._ledger, self._open, self._is_stopping = ledger, open_statuses, is_stopping
        self._spawn, self._clock, self._emit, self._runner = spawn, clock, emit, Runner(emit)
        self.steps: Steps = {}
        self.counts: list[StageCount] = []
        self.trouble = ""
        self._statuses: StageStatusIndex | None = None
        self._running: list[StageJob] = []
        self._read: dict[Chain, Position] | None = None  # How far the last pick read the log.
        self._is_picking = False
        self._pick_at_s, self._turn = 0.0, 0

    def tick(self) -> None:
        if self._is_picking or self._clock.now_s < self._pick_at_s or self._is_stopping():
            return
        self._pick_at_s = self._clock.now_s + _PICK_EVERY_S
        node, positions = self._ledger.node, self._ledger.positions
        ends = {chain: end for chain, end in positions.items() if is_as_sink(chain, node)}
        is_waiting = any(count.status in ("waiting", "processing") for count in self.counts)
        if ends == self._read and not (is_waiting or self.trouble):
            return
        self._is_picking, self._read, self._turn = True, ends, self._turn + 1
        steps, running, utc_us, turn = self.steps, [*self._running], self._clock.utc_us, self._turn
        local_copies = {own.plan.shipment for own in self._ledger.own_shipments() if own.plan.lent}

        def pick() -> PickedJobs:
            self._statuses = self._statuses or self._open()
            self._statuses.catch_up(ends)
            picker = JobPicker(self._statuses, steps, running, utc_us, local_copies=local_copies)
            return picker.pick(turn)

        # The lane serialises the use of the index, which lies in the home. It touches no inbox.
        self._emit(Work("pipeline", pick, self._on_picked, self._on_trouble))

    def _on_picked(self, picked: PickedJobs) -> None:
        self.counts, self.trouble = picked.counts, ""
        if not self._is_stopping():
            self._running += picked.jobs
            self._runner.spawn(self._start(picked))

    def _on_trouble(self, error: Exception) -> None:
        self._is_picking, self._pick_at_s = False, self._clock.now_s + _AFTER_TROUBLE_S
        if cause(error) != self.trouble:
            self.trouble = cause(error)
            self._emit(Report("note", f"no stage can run: {self.trouble}"))

    async def _start(self, picked: PickedJobs) -> None:
        rows = (row for job in picked.jobs for row in job.rows)
        begun = [(row, row.said("processing", tries=row.tries)) for row in rows]
        await self._log([*picked.settled, *begun])
        self._is_picking = False
        for job in picked.jobs:
            self._runner.spawn(self._run_job(job))
        if picked.settled or not self._pick_at_s:
            self._pick_now()

    async def _run_job(self, job: StageJob) -> None:
        ended: Future[Mapping[bytes, bytes]] = Future()
        self._spawn(Work("pipeline", partial(_run, job), ended.give, ended.fail))
        try:
            made = await ended
            said = [(row, row.said("complete", made=made.get(row.path, b""))) for row in job.rows]
        except EXPECTED as error:
            if self._is_stopping():  # The signal that stops the node may have ended the command.
                return
            said = self._failure(job, error)
        await self._log(said)
        self._running.remove(job)
        self._pick_now()

    def _log(self, said: _Changes) -> Future[None]:
        synced: Future[None] = Future()
        post(self._emit, said, partial(synced.give, None))
        return synced

    def _failure(self, job: StageJob, error: Exception) -> list[tuple[StageRow, Processed]]:
        stage, tries = job.prepared.stage, max(row.tries for row in job.rows) + 1
        status, due_us, reason = "error", 0, cause(error).encode(errors="replace")[:4000]
        if tries <= stage.retries and not isinstance(error, PermanentFailure):
            backoff = Backoff(stage.backoff_s, max(stage.backoff_s, _LONGEST_BACKOFF_S))
            status, due_us = "waiting", self._clock.utc_us + int(backoff.delay_s(tries) * 1e6)
        else:
            what = show(job.rows[0].path) + " and the rest of its set" * (len(job.rows) > 1)
            self._emit(Report("note", f"the stage {stage.name} failed on {what}: {cause(error)}"))
        return [
            (row, row.said(status, tries=tries, due_us=due_us, reason=reason)) for row in job.rows
        ]

    def _pick_now(self) -> None:
        self._pick_at_s = 0.0
        self.tick()


def post(emit: Emit, said: _Changes, then: Callable[[], None]) -> None:
    """Post each event on its file's topic, for the origin to hear. `then` follows their sync."""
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
    except Exception as error:  # A file that trips a library fails its job, and is no bug of ours.
        raise XferError(f"{type(error).__name__}: {error}") from None
