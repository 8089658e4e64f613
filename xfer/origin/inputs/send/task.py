"""One send, from its arguments to its last receipt.

It scans a batch at a time, for as long as any sink is hungry, so a slow or dead sink delays no
other. A sink that is late to say what it lacks is sent digests to compare instead.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import structs

from bus.clock import Clock
from xfer.base.actions import Emit, Post, Report, Work, failing_to
from xfer.base.errors import XferError, cause, sentence
from xfer.base.ranges import Ranges
from xfer.base.units import format_duration
from xfer.formats.events import Failed, Offered, Planned, Stalled, Surveyed
from xfer.fs import paths
from xfer.origin import originals as finding
from xfer.origin.inputs.scan import ScanBatch, Scanner, roots_of, scanner_for
from xfer.origin.inputs.send.atomic import AtomicSend
from xfer.origin.inputs.send.batch import SendBatch, SinkNeeds
from xfer.origin.inputs.send.dry_run import DryRun
from xfer.origin.inputs.send.dry_run_compare import DryRunComparison
from xfer.origin.inputs.send.earlier_receipts import EarlierReceipt, EarlierReceipts
from xfer.origin.inputs.send.job import SendJob
from xfer.origin.inputs.send.progress import SendProgress
from xfer.origin.inputs.send.surveyor import Surveyor
from xfer.origin.originals import Original, Root
from xfer.origin.ship.packing import ShipmentSettings
from xfer.origin.ship.recovery import RecoveredShipments
from xfer.origin.ship.shipper import Shipper

LOAD_LIMIT = 12_000  # Originals that a sink has yet to answer for.
_LATE_S = 2.0
_RETRY_DELAYS_S = (0.1, 0.3, 1.0, 2.0)


class SendTask:
    def __init__(
        self,
        job: SendJob,
        terms: ShipmentSettings,
        job_id: str,
        home: bytes,
        surveyor: Surveyor,
        shipper: Shipper,
        recovered: RecoveredShipments,
        earlier_receipts: EarlierReceipts,
        report: Callable[[Report], None],
        clock: Clock,
        emit: Emit,
    ) -> None:
        depth = len(job.into.split(b"/")) if job.into else 0
        emit = failing_to(self._fail, emit)
        self.terms = structs.replace(terms, into_depth=depth, lane=("read", job_id))
        self.account = SendProgress(job, terms.topic, report, emit)
        self.surveyor, self.shipper = surveyor, shipper
        self.earlier_receipts, self.dry_run = (
            earlier_receipts,
            DryRun(self.account, self.terms.lane, emit),
        )
        self.load: Counter[str] = Counter()
        self.sent_to: set[str] = set()
        # Nothing is asked about what lies in a directory that a sink lacked at the start.
        self.first_answers: dict[str, Surveyed] = {}
        self._job, self._id, self._home = job, job_id, home
        self._recovered, self._clock, self._emit = recovered, clock, emit
        self.roots: list[Root] = []
        self.markers: dict[str, str] = {}  # Of each sink's inbox.
        self._earlier_moves: list[SendTask] = []  # The moves that this one waits for.
        self._barred: set[Root] = set()
        self._late: set[str] = set()
        self._ticked_at_s = clock.now_s
        self._scanner: Scanner | None = None
        self._is_scanning = True
        self._needs_review = False
        self._batches: list[SendBatch] = []  # In the order of the scan.
        self._retries: list[tuple[float, Work[tuple[list[Original], list[Failed]]]]] = []
        self._atomic = AtomicSend(self, self._make_way_for, emit) if job.atomic else None

    def start(self) -> None:
        job = self._job

        def found(result: tuple[list[Root], list[Failed]]) -> None:
            self.roots, failures = result
            offers = [Offered(self._id, job.sinks, root.path, root.source) for root in self.roots]
            self._emit(Post(self.terms.topic, offers))
            self.account.on_problems(failures)
            self._earlier_moves = [
                other for other in self._earlier_moves if _overlap(self.roots, other.roots)
            ]
            if self._earlier_moves:
                self.account.report(Report("note", "waiting for an earlier move of these files"))
            else:
                self._scan(self.roots)

        self._emit(Work(self.terms.lane, partial(roots_of, job), found))

    def follow(self, earlier: list["SendTask"]) -> None:
        """Wait for any of these that moves some of the same files, and move what it leaves."""
        self._earlier_moves = earlier

    def is_shipping(self) -> bool:
        return not (self.account.tally.is_done or self._earlier_moves)

    def review(self) -> None:
        self._needs_review = True

    def pump(self) -> None:
        while self._needs_review:
            self._needs_review = False
            self._advance_batches()
        sinks = self.account.live_sinks()
        if self._earlier_moves and self.roots:
            self._await_earlier()
        if self._is_scanning or self.account.tally.is_done:
            return
        if self._scanner and sinks:
            surveys = sum(not batch.is_ordered for batch in self._batches[-16:])
            if min(self.load[sink] for sink in sinks) < LOAD_LIMIT and surveys < 16:
                self._is_scanning = True
                self._emit(Work(self.terms.lane, self._scanner.next, self._on_found))
        elif not self._batches and self._atomic and sinks:
            self._batches, self._atomic = [self._atomic], None
            self.review()
            self.pump()
        elif not self._batches:
            self.account.advise_on_deferred()
            self.account.tally.is_done = True
            if not self._job.dry_run:
                self.earlier_receipts.forget_freed(self.roots)
                self._recovered.supersede(self._takes_over)

    def tick(self) -> None:
        now_s, account = self._clock.now_s, self.account
        elapsed_s, self._ticked_at_s = now_s - self._ticked_at_s, now_s
        for retry in [retry for retry in self._retries if retry[0] <= now_s]:
            self._retries.remove(retry)
            self._emit(retry[1])
        for batch in self._batches:
            if batch.unanswered and batch.has_answers() and not self._job.dry_run:
                batch.first_answer_s = batch.first_answer_s or now_s
                if now_s - batch.first_answer_s >= min(_LATE_S, self._job.timeout_s / 2):
                    self._late.update(batch.unanswered)
                    self.review()
        for sink in account.live_sinks():
            if not any(batch.awaits(sink) for batch in self._batches):
                continue
            if not self.shipper.is_reading_for(sink, self.terms.lane):
                account.quiet_s[sink] += elapsed_s
            if account.quiet_s[sink] >= self._job.timeout_s:
                damage = next(filter(None, (batch.log_damage() for batch in self._batches)), "")
                reason = damage or account.tally.sinks[sink].trouble or "it does not answer"
                waited = format_duration(self._job.timeout_s)
                self.give_up(sink, f"no progress for {waited}: {reason}", "Run again to resume.")

    def holds_back_for(self, sink: str) -> bool:
        """Whether some of it is not yet the shipper's to pack."""
        if self._job.dry_run or self.account.tally.is_done or sink not in self.account.live_sinks():
            return False
        is_scanned = not (self._is_scanning or self._scanner or self._atomic)
        return not is_scanned or any(
            not batch.is_ordered or sink in batch.gated for batch in self._batches
        )

    def give_up(self, sink: str, reason: str, advice: str = "") -> None:
        if sink in self.account.live_sinks() and not self.account.tally.is_done:
            reason = reason.rstrip(".")
            self.account.problem(f"{sink}: {sentence(reason)} {advice}".rstrip())
            self._drop(sink, reason)

    def abandon(self) -> None:
        """Whoever asked for this send has gone."""
        for sink in self.account.live_sinks():
            self._drop(sink, "the send was interrupted")

    def _fail(self, error: Exception) -> None:
        """Work without which this send cannot go on has failed."""
        self.account.problem(f"the send cannot go on: {cause(error)}")
        self.abandon()
        self.account.tally.is_done = True

    def check_inbox(self, sink: str, answer: Surveyed, then: Callable[[], None]) -> None:
        """Before anything goes to a sink, find the roots that contain its inbox."""
        self._late.discard(sink)
        if self.markers.get(sink) == answer.marker:
            then()
            return

        def vetted(roots: list[Root]) -> None:
            self.markers[sink] = answer.marker
            self._barred.update(roots)
            then()

        check = partial(finding.overlapping, self.roots, answer.inbox, answer.marker)
        self._emit(Work(("measure", self._id), check, vetted))

    def clear_of_inboxes(self, originals: list[Original]) -> list[bool]:
        barred, markers = self._barred, set(self.markers.values())
        clear = [
            markers.isdisjoint(o.place.inboxes) and not (barred and o.place.root in barred)
            for o in originals
        ]
        if not all(clear):
            roots = {o.place.root: None for o, ok in zip(originals, clear, strict=True) if not ok}
            self.account.on_problems([Failed(r.path, r.source, paths.IN_OWN_INBOX) for r in roots])
        return clear

    def try_again(self, batch: SendBatch, changed: list[Original]) -> None:
        if batch.attempt >= len(_RETRY_DELAYS_S):
            reason = "it keeps changing; run again when it is complete"
            self.account.on_problems([original.failed(reason) for original in changed])
        else:
            self._stat_again(batch, changed, _RETRY_DELAYS_S[batch.attempt])

    def on_deferred(self, batch: SendBatch, originals: list[Original]) -> None:
        """Keep them for a later send, unless their wait is all but over."""

        def looked_up(found: dict[bytes, EarlierReceipt]) -> None:
            if not originals:  # A failed look-up has settled them already.
                return
            soon, left_s = [], 0.0
            for original in originals:
                receipt = found.get(original.source)
                if receipt and receipt.is_nearly_over and batch.attempt < len(_RETRY_DELAYS_S):
                    soon.append(original)
                    left_s = max(left_s, receipt.left_s or 0.0)
                else:
                    self.account.deferred(original, receipt)
            originals.clear()
            if soon:
                self._stat_again(batch, soon, left_s + _RETRY_DELAYS_S[0])
            batch.retries -= 1
            self.review()

        batch.retries += 1
        self.earlier_receipts.look_up(list(originals), looked_up, lambda _: looked_up({}))

    def compare(self, originals: list[Original], wanted: dict[str, Ranges]) -> DryRunComparison:
        return DryRunComparison(
            originals,
            wanted,
            terms=self.terms,
            surveyor=self.surveyor,
            account=self.account,
            emit=self._emit,
            then=self.review,
        )

    def add_after(self, batch: SendBatch, originals: list[Original]) -> None:
        """Take up some of a batch's originals once more."""
        self._batches.insert(
            self._batches.index(batch) + 1, SendBatch(self, originals, batch.attempt + 1)
        )
        self.review()

    def set_aside(
        self, group: list[Original], needs: SinkNeeds, receipts: dict[bytes, EarlierReceipt]
    ) -> None:
        if self._atomic:
            self._atomic.add(group, needs, receipts)

    def _scan(self, roots: list[Root]) -> None:
        self._scanner, self._is_scanning = scanner_for(self._job, roots, self._home), False

    def _await_earlier(self) -> None:
        earlier = [other for other in self._earlier_moves if not other.account.tally.is_done]
        for other in earlier:
            for sink in other.account.live_sinks():
                if other.account.quiet_s[sink] >= self._job.timeout_s:
                    self.give_up(sink, "an earlier move of these files is still waiting for it")
        if earlier and self.account.live_sinks():
            return
        self._earlier_moves, roots = [], self.roots
        # A root that has gone meanwhile was moved by them.
        self._emit(
            Work(
                self.terms.lane,
                lambda: [r for r in roots if not paths.is_gone(r.source)],
                self._scan,
            )
        )

    def _stat_again(self, batch: SendBatch, originals: list[Original], delay_s: float) -> None:
        def looked(result: tuple[list[Original], list[Failed]]) -> None:
            self.account.on_problems(result[1])
            if result[0] and self.account.live_sinks():
                self.add_after(batch, result[0])
            batch.retries -= 1
            self.review()

        batch.retries += 1
        look = Work(self.terms.lane, partial(finding.stat_again, originals), looked)
        self._retries.append((self._clock.now_s + delay_s, look))

    def _takes_over(self, plan: Planned) -> bool:
        is_ours = any(paths.lies_in(plan.source, root.source) for root in self.roots)
        return is_ours and set(plan.to) <= set(self.account.live_sinks())

    def _make_way_for(self, new: Planned) -> None:
        """An earlier set that cannot be resumed holds space that this one may need."""
        self._recovered.supersede(
            lambda old: old.listing not in ("", new.listing) and self._takes_over(old)
        )

    def _drop(self, sink: str, reason: str) -> None:
        self.account.tally.sinks[sink].given_up = True
        self.account.post([Stalled(self._id, sink, reason)])
        for batch in self._batches:
            batch.do_without(sink)
        self.shipper.give_up(sink, self.account)

    def _advance_batches(self) -> None:
        """Directories follow all that the scan found before them, at each sink."""
        are_ordered, are_over = True, True
        busy: set[str] = set()
        for batch in list(self._batches):
            for sink in [s for s in batch.unanswered if s in self._late and batch.has_answers()]:
                batch.do_without(sink)
            if not (batch.is_ordered or batch.is_asking()) and (
                are_ordered or not batch.is_directories
            ):
                batch.order()
            # The last sink also waits for originals to be freed, and tried again if they changed.
            for sink in list(batch.gated):
                if are_over or (busy and sink not in busy):
                    batch.open_gate(sink)
            are_ordered &= batch.is_ordered
            are_over &= batch.is_over()
            busy.update(batch.unanswered, (sink for sink, count in batch.awaited.items() if count))
        self._batches = [batch for batch in self._batches if not batch.is_over()]

    def _on_found(self, found: ScanBatch | None) -> None:
        self._is_scanning = False
        if found is None:
            self._scanner = None
            return
        self.account.on_problems(found.problems)
        # A directory that changes while it is listed may give a name twice.
        originals = list({original.path: original for original in found.originals}.values())
        try:
            if self._atomic:
                self._atomic.count(originals)
        except XferError as error:
            self.account.problem(f"{error}.")
            self._scanner = self._atomic = None
            return
        if originals and self.account.live_sinks():
            self.account.tally.found.add(originals)
            self._batches.append(SendBatch(self, originals, 0))
            self.review()


def _overlap(roots: list[Root], others: list[Root]) -> bool:
    def any_lies_in(inner: list[Root], outer: list[Root]) -> bool:
        tops = {root.source for root in outer}
        return any(not tops.isdisjoint([r.source, *finding.ancestors(r.source)]) for r in inner)

    return any_lies_in(roots, others) or any_lies_in(others, roots)
