"""Run one send, from its arguments to its last receipt.

The send scans a batch at a time, for as long as any sink is short of work, so a slow or dead sink
delays no other. A sink that is late to say what it lacks is sent digests to compare instead.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from bus.backoff import Backoff
from bus.clock import Clock
from bus.timers import Timers
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import EXPECTED, XferError, cause, sentence
from xfer.base.units import format_duration
from xfer.formats.events import Failed, Offered, Planned, Stalled, Surveyed
from xfer.fs import paths
from xfer.ledger.ledger_store import LedgerStore
from xfer.origin.inputs.send.atomic import AtomicSend
from xfer.origin.inputs.send.batch_lifecycle import SendBatch, SinkNeeds, Steps
from xfer.origin.inputs.send.choose_scanner import roots_of, scanner_for
from xfer.origin.inputs.send.dry_run import DryRun
from xfer.origin.inputs.send.earlier_move_receipts import EarlierReceipts, ReceiptsBySource
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.origin.inputs.send.progress import SendProgress
from xfer.origin.inputs.send.sink_survey import Surveyor
from xfer.origin.originals import Original, Root, ancestors, roots_containing, stat_again
from xfer.origin.ship.packing import ShipmentSettings
from xfer.origin.ship.recovery import RecoveredShipments
from xfer.origin.ship.shipment import Outcome
from xfer.origin.ship.shipper import Shipper

_MOST_LOAD = 12_000  # Scanning pauses while every sink has this many originals to answer for.
_MOST_SURVEYS = 16  # Scanning also pauses while this many batches in a row await answers.
_LATE_S = 2.0  # How long after the first sink's answer to a survey the others count as late.
_MOST_RETRIES = 4
_RETRY_BACKOFF = Backoff(0.1, 2.0, factor=3)

T = TypeVar("T")


class SendTask:
    """Owns one send: its scan, the order of its batches, and when it gives up on a sink.

    `_run` is the send's sequence of steps. The batches are state machines, which `pump` advances.
    """

    def __init__(
        self,
        job: SendJob,
        *,
        settings: ShipmentSettings,
        job_id: str,
        home: bytes,
        other_moves: list["SendTask"],
        surveyor: Surveyor,
        shipper: Shipper,
        recovered: RecoveredShipments,
        ledger_store: LedgerStore,
        report: Callable[[Report], None],
        clock: Clock,
        emit: Emit,
    ) -> None:
        """The send waits for those `other_moves` that share files with it, and moves the rest."""
        self._job, self._id, self._home = job, job_id, home
        self._other_moves, self._recovered = other_moves, recovered
        # Each send finds its roots in its own lane, so an older one may be the last to know them.
        # Only that last one can see an overlap, and it is the one that waits.
        for move in other_moves:
            if not move.roots:
                move._other_moves.append(self)
        self._clock, self._emit, self._runner = clock, emit, Runner(emit)
        self.settings, self.surveyor, self.shipper = settings, surveyor, shipper
        self.earlier_receipts = EarlierReceipts(job, settings, ledger_store=ledger_store, emit=emit)
        self.progress = SendProgress(job, settings.topic, report, emit)
        self.dry_run = DryRun(self.progress)
        self.roots: list[Root] = []
        self.load: Counter[str] = Counter()
        self.sent_to: set[str] = set()
        self.first_answers: dict[str, Surveyed] = {}
        self.markers: dict[str, str] = {}
        self._roots_with_inbox: set[Root] = set()
        self._late: set[str] = set()
        self._ticked_at_s = clock.now_s
        self._is_scanned = self._needs_review = False
        self._batches: list[SendBatch] = []  # In the order of the scan.
        self._atomic = AtomicSend(self, self._cancel_other_sets) if job.atomic else None
        self._awaited: tuple[Callable[[], bool], Future[None]] | None = None  # See `_until`.
        self._sleepers: Timers[Future[None]] = Timers()

    def start(self) -> None:
        self._runner.spawn(self._supervise(self._run()))

    def is_shipping(self) -> bool:
        return not (self.progress.tally.is_done or self._other_moves)

    def review(self) -> None:
        self._needs_review = True

    def pump(self) -> None:
        while self._needs_review:
            self._needs_review = False
            self._advance_batches()
        if self._awaited and not self.progress.tally.is_done and self._awaited[0]():
            (_, future), self._awaited = self._awaited, None
            future.give(None)

    def tick(self) -> None:
        now_s, progress = self._clock.now_s, self.progress
        elapsed_s, self._ticked_at_s = now_s - self._ticked_at_s, now_s
        for sleeper in self._sleepers.take_due(now_s):
            sleeper.give(None)
        for batch in self._batches:
            if batch.unanswered and batch.answers and not self._job.dry_run:
                batch.first_answer_s = batch.first_answer_s or now_s
                if now_s - batch.first_answer_s >= min(_LATE_S, self._job.timeout_s / 2):
                    self._late.update(batch.unanswered)
                    self.review()
        for sink in progress.live_sinks():
            if not any(batch.awaits(sink) for batch in self._batches):
                continue
            if not self.shipper.scheduler.is_reading_for(sink, self.settings.lane):
                progress.quiet_s[sink] += elapsed_s
            if progress.quiet_s[sink] >= self._job.timeout_s:
                damage = next(filter(None, (batch.log_damage for batch in self._batches)), "")
                reason = damage or progress.tally.sinks[sink].trouble or "it does not answer"
                waited = format_duration(self._job.timeout_s)
                self.give_up(sink, f"no progress for {waited}: {reason}", "Run again to resume.")

    def holds_back_for(self, sink: str) -> bool:
        """Whether the send has files for the sink that the shipper may not pack yet."""
        if self._job.dry_run or not self._is_sending_to(sink):
            return False
        is_waiting = any(not batch.is_ordered or sink in batch.gated for batch in self._batches)
        return is_waiting or not self._is_scanned

    def give_up(self, sink: str, reason: str, advice: str = "") -> None:
        if self._is_sending_to(sink):
            reason = reason.rstrip(".")
            self.progress.problem(f"{sink}: {sentence(reason)} {advice}".rstrip())
            self._drop(sink, reason)

    def abandon(self) -> None:
        """Stop sending, because the command that asked for this send has gone."""
        for sink in self.progress.live_sinks():
            self._drop(sink, "the send was interrupted")

    # `BatchOwner` describes the methods from here to `set_aside`.

    def read(self, call: Callable[[], T]) -> Future[T]:
        return self._runner.work(self.settings.lane, call)

    def run_for(self, batch: SendBatch, steps: Steps) -> None:
        async def run() -> None:
            await self._supervise(steps)
            batch.running -= 1
            self.review()

        batch.running += 1
        self._runner.spawn(run())

    def check_inbox(self, sink: str, answer: Surveyed, then: Callable[[], None]) -> None:
        self._late.discard(sink)
        if self.markers.get(sink) == answer.marker:
            then()
            return

        def checked(roots: list[Root]) -> None:
            self.markers[sink] = answer.marker
            self._roots_with_inbox.update(roots)
            then()

        # Not in the read lane, where the check would wait behind packets for other sinks.
        check = partial(roots_containing, self.roots, answer.inbox, answer.marker)
        self._emit(Work(("measure", self._id), check, then=checked, failed=self._fail))

    def clear_of_inboxes(self, originals: list[Original]) -> list[bool]:
        barred, markers = self._roots_with_inbox, set(self.markers.values())
        clear = [
            markers.isdisjoint(o.place.inboxes) and not (barred and o.place.root in barred)
            for o in originals
        ]
        if not all(clear):
            roots = {o.place.root: None for o, ok in zip(originals, clear, strict=True) if not ok}
            self.progress.on_problems([Failed(r.path, r.source, paths.IN_OWN_INBOX) for r in roots])
        return clear

    def follow_up(self, batch: SendBatch, outcome: Outcome) -> None:
        if outcome.changed and batch.attempt >= _MOST_RETRIES:
            reason = "it keeps changing; run again when it is complete"
            self.progress.on_problems([original.failed(reason) for original in outcome.changed])
        elif outcome.changed:
            delay_s = _RETRY_BACKOFF.delay_s(batch.attempt + 1)
            self.run_for(batch, self._retry(batch, outcome.changed, delay_s))
        if outcome.deferred:
            self.run_for(batch, self._retry_or_keep(batch, outcome.deferred))

    def add_after(self, batch: SendBatch, originals: list[Original]) -> None:
        again = SendBatch(self, originals, batch.attempt + 1)
        self._batches.insert(self._batches.index(batch) + 1, again)
        self.review()

    def set_aside(
        self, group: list[Original], needs: SinkNeeds, receipts: ReceiptsBySource
    ) -> None:
        if self._atomic:
            self._atomic.add(group, needs, receipts)

    async def _run(self) -> None:
        job, progress = self._job, self.progress
        self.roots, failures = await self.read(partial(roots_of, job))
        offers = [Offered(self._id, job.sinks, root.path, root.source) for root in self.roots]
        self._emit(Post(self.settings.topic, offers))
        progress.on_problems(failures)
        await self._scan(await self._roots_left_by_earlier_moves())
        if self._atomic:
            await self._until(lambda: not self._batches)
            self._batches = [self._atomic] if progress.live_sinks() else []
            self.review()
        self._is_scanned = True
        await self._until(lambda: not self._batches)
        progress.advise_on_deferred()
        progress.tally.is_done = True
        if not job.dry_run:
            self.earlier_receipts.forget_freed(self.roots)
            self._recovered.supersede(self._takes_over)

    async def _roots_left_by_earlier_moves(self) -> list[Root]:
        roots = self.roots
        self._other_moves = [move for move in self._other_moves if _overlap(roots, move.roots)]
        if not self._other_moves:
            return roots
        self.progress.report(Report("note", "waiting for an earlier move of these files"))
        await self._until(self._check_on_earlier_moves)
        self._other_moves = []
        return await self.read(lambda: [root for root in roots if not paths.is_gone(root.source)])

    def _check_on_earlier_moves(self) -> bool:
        """Give up on the sinks that keep those moves waiting. Returns whether the wait is over."""
        running = [move.progress for move in self._other_moves if not move.progress.tally.is_done]
        for other in running:
            for sink in other.live_sinks():
                if other.quiet_s[sink] >= self._job.timeout_s:
                    self.give_up(sink, "an earlier move of these files is still waiting for it")
        return not (running and self.progress.live_sinks())

    async def _scan(self, roots: list[Root]) -> None:
        scanner, progress = scanner_for(self._job, roots, self._home), self.progress
        while progress.live_sinks() and (found := await self.read(scanner.next)):
            progress.on_problems(found.problems)
            # A directory that changes while it is listed may give a name twice.
            originals = list({original.path: original for original in found.originals}.values())
            try:
                if self._atomic:
                    self._atomic.count(originals)
            except XferError as error:
                progress.problem(f"{error}.")
                self._atomic = None
                return
            if originals and progress.live_sinks():
                progress.tally.found.add(originals)
                self._batches.append(SendBatch(self, originals, 0))
                self.review()
            await self._until(self._is_short_of_work)

    def _is_short_of_work(self) -> bool:
        sinks = self.progress.live_sinks()
        surveys = sum(not batch.is_ordered for batch in self._batches[-_MOST_SURVEYS:])
        least_load = min((self.load[sink] for sink in sinks), default=0)
        return not sinks or (surveys < _MOST_SURVEYS and least_load < _MOST_LOAD)

    async def _retry(self, batch: SendBatch, originals: list[Original], delay_s: float) -> None:
        sleeper: Future[None] = Future()
        self._sleepers.set(sleeper, self._clock.now_s + delay_s)
        await sleeper
        found, failures = await self.read(partial(stat_again, originals))
        self.progress.on_problems(failures)
        if found and self.progress.live_sinks():
            self.add_after(batch, found)

    async def _retry_or_keep(self, batch: SendBatch, deferred: list[Original]) -> None:
        """Leave deferred originals to a later send, unless their wait is nearly over."""
        looked_up: Future[ReceiptsBySource] = Future()
        self.earlier_receipts.look_up(deferred, looked_up.give, lambda _: looked_up.give({}))
        receipts, soon, left_s = await looked_up, [], 0.0
        for original in deferred:
            receipt = receipts.get(original.source)
            if receipt and receipt.is_nearly_over and batch.attempt < _MOST_RETRIES:
                soon.append(original)
                left_s = max(left_s, receipt.left_s or 0.0)
            else:
                self.progress.deferred(original, receipt)
        if soon:
            await self._retry(batch, soon, left_s + _RETRY_BACKOFF.first_s)

    def _until(self, condition: Callable[[], bool]) -> Future[None]:
        """For `_run` alone: wait until `pump` finds that the condition holds."""
        self._awaited = condition, Future()
        return self._awaited[1]

    async def _supervise(self, steps: Steps) -> None:
        try:
            await self._runner.spawn(steps)  # Spawned, so that a bug in them is raised here too.
        except EXPECTED as error:
            self._fail(error)

    def _is_sending_to(self, sink: str) -> bool:
        return sink in self.progress.live_sinks() and not self.progress.tally.is_done

    def _fail(self, error: Exception) -> None:
        self.progress.problem(f"the send cannot go on: {cause(error)}")
        self.abandon()
        self.progress.tally.is_done = True

    def _takes_over(self, plan: Planned) -> bool:
        is_ours = any(paths.lies_in(plan.source, root.source) for root in self.roots)
        return is_ours and set(plan.to) <= set(self.progress.live_sinks())

    def _cancel_other_sets(self, new: Planned) -> None:
        """An earlier set that cannot be resumed holds space at the sinks that ours may need."""
        self._recovered.supersede(
            lambda old: old.listing not in ("", new.listing) and self._takes_over(old)
        )

    def _drop(self, sink: str, reason: str) -> None:
        self.progress.tally.sinks[sink].given_up = True
        self.progress.post([Stalled(self._id, sink, reason)])
        for batch in self._batches:
            batch.stop_waiting_for(sink)
        self.shipper.give_up(sink, self.progress)

    def _advance_batches(self) -> None:
        """Order the batches that are answered. At each sink, directories follow all before them."""
        are_ordered, are_over = True, True
        busy: set[str] = set()
        for batch in list(self._batches):
            for sink in [s for s in batch.unanswered if s in self._late and batch.answers]:
                batch.stop_waiting_for(sink)
            is_in_turn = are_ordered or not batch.is_directories
            if is_in_turn and not (batch.is_ordered or batch.is_asking()):
                batch.order()
            # The last sink's receipt has directories removed. So its gate opens only once their
            # files have been freed, or tried again if they changed.
            for sink in list(batch.gated):
                if are_over or (busy and sink not in busy):
                    batch.open_gate(sink)
            are_ordered &= batch.is_ordered
            are_over &= batch.is_over()
            busy.update(batch.unanswered, (sink for sink, count in batch.awaited.items() if count))
        self._batches = [batch for batch in self._batches if not batch.is_over()]


def _overlap(roots: list[Root], others: list[Root]) -> bool:
    def any_lies_in(inner: list[Root], outer: list[Root]) -> bool:
        tops = {root.source for root in outer}
        return any(not tops.isdisjoint([r.source, *ancestors(r.source)]) for r in inner)

    return any_lies_in(roots, others) or any_lies_in(others, roots)
