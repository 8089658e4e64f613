"""One send, from its arguments to its last receipt.

It scans a lot at a time, for as long as any sink is hungry, so a slow or dead sink delays no
other. A sink that is late to say what it lacks is sent digests to compare instead.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import structs

from bus.clock import Clock
from xfer import paths
from xfer.actions import Emit, Post, Report, Work, failing_to
from xfer.errors import XferError, cause, sentence
from xfer.events import Failed, Offered, Planned, Stalled, Surveyed
from xfer.source import originals as finding
from xfer.source.leftovers import Leftovers
from xfer.source.originals import Original, Root
from xfer.source.packing import Terms
from xfer.source.scan import Found, Scanner, roots_of, scanner_for
from xfer.source.sends.account import Account
from xfer.source.sends.job import Job
from xfer.source.sends.lot import Lot, Needs
from xfer.source.sends.surveyor import Surveyor
from xfer.source.sends.whole import Whole
from xfer.source.shipper import Shipper
from xfer.units import format_duration

LOAD_LIMIT = 12_000  # Originals that a sink has yet to answer for.
_LATE_S = 2.0
_RETRY_DELAYS_S = (0.1, 0.3, 1.0, 2.0)


class Sending:
    def __init__(
        self,
        job: Job,
        terms: Terms,
        job_id: str,
        home: bytes,
        surveyor: Surveyor,
        shipper: Shipper,
        leftovers: Leftovers,
        report: Callable[[Report], None],
        clock: Clock,
        emit: Emit,
    ) -> None:
        depth = len(job.into.split(b"/")) if job.into else 0
        emit = failing_to(self._fail, emit)
        self.terms = structs.replace(terms, into_depth=depth)
        self.account = Account(job, terms.topic, report, emit)
        self.surveyor, self.shipper = surveyor, shipper
        self.load: Counter[str] = Counter()
        self.sent_to: set[str] = set()
        # Nothing is asked about what lies in a directory that a sink lacked at the start.
        self.first_answers: dict[str, Surveyed] = {}
        self._job, self._id, self._home = job, job_id, home
        self._leftovers, self._clock, self._emit = leftovers, clock, emit
        self.roots: list[Root] = []
        self._markers: dict[str, str] = {}
        self._barred: set[Root] = set()
        self._late: set[str] = set()
        self._ticked_at_s = clock.now_s
        self._scanner: Scanner | None = None
        self._is_scanning = True
        self._needs_review = False
        self._lots: list[Lot] = []  # In the order of the scan.
        self._retries: list[tuple[float, Work[tuple[list[Original], list[Failed]]]]] = []
        self._whole = Whole(self, self._make_way_for, emit) if job.atomic else None

    def start(self) -> None:
        job = self._job

        def found(result: tuple[list[Root], list[Failed]]) -> None:
            self.roots, failures = result
            offers = [Offered(self._id, job.sinks, root.path, root.source) for root in self.roots]
            self._emit(Post(self.terms.topic, offers))
            self.account.on_problems(failures)
            self._scanner, self._is_scanning = scanner_for(job, self.roots, self._home), False

        self._emit(Work("read", partial(roots_of, job), found))

    def review(self) -> None:
        self._needs_review = True

    def pump(self) -> None:
        while self._needs_review:
            self._needs_review = False
            self._advance_lots()
        sinks = self.account.live_sinks()
        if self._is_scanning or self.account.tally.is_done:
            return
        if self._scanner and sinks:
            surveys = sum(not lot.is_ordered for lot in self._lots[-16:])
            if min(self.load[sink] for sink in sinks) < LOAD_LIMIT and surveys < 16:
                self._is_scanning = True
                self._emit(Work("read", self._scanner.next, self._on_found))
        elif not self._lots and self._whole and sinks:
            self._lots, self._whole = [self._whole], None
            self.review()
            self.pump()
        elif not self._lots:
            self.account.tally.is_done = True
            if not self._job.dry_run:
                self._leftovers.supersede(self._takes_over)

    def tick(self) -> None:
        now_s, account = self._clock.now_s, self.account
        elapsed_s, self._ticked_at_s = now_s - self._ticked_at_s, now_s
        for retry in [retry for retry in self._retries if retry[0] <= now_s]:
            self._retries.remove(retry)
            self._emit(retry[1])
        for lot in self._lots:
            if lot.unanswered and lot.has_answers() and not self._job.dry_run:
                lot.first_answer_s = lot.first_answer_s or now_s
                if now_s - lot.first_answer_s >= min(_LATE_S, self._job.timeout_s / 2):
                    self._late.update(lot.unanswered)
                    self.review()
        for sink in account.live_sinks():
            if not any(self._awaits(lot, sink) for lot in self._lots):
                continue
            if not self.shipper.is_reading_for(sink):
                account.quiet_s[sink] += elapsed_s
            if account.quiet_s[sink] >= self._job.timeout_s:
                reason = account.tally.sinks[sink].trouble or "it does not answer"
                waited = format_duration(self._job.timeout_s)
                self.give_up(sink, f"no progress for {waited}: {reason}", "Run again to resume.")

    def holds_back_for(self, sink: str) -> bool:
        """Whether some of it is not yet the shipper's to pack."""
        if self._job.dry_run or self.account.tally.is_done or sink not in self.account.live_sinks():
            return False
        is_scanned = not (self._is_scanning or self._scanner or self._whole)
        return not is_scanned or any(not lot.is_ordered or sink in lot.gated for lot in self._lots)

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

    def vet(self, sink: str, answer: Surveyed, then: Callable[[], None]) -> None:
        """Before anything goes to a sink, find the roots that contain its inbox."""
        self._late.discard(sink)
        if self._markers.get(sink) == answer.marker:
            then()
            return

        def vetted(roots: list[Root]) -> None:
            self._markers[sink] = answer.marker
            self._barred.update(roots)
            then()

        check = partial(finding.overlapping, self.roots, answer.inbox, answer.marker)
        self._emit(Work("measure", check, vetted))

    def clear_of_inboxes(self, originals: list[Original]) -> list[bool]:
        barred, markers = self._barred, set(self._markers.values())
        clear = [
            markers.isdisjoint(o.place.inboxes) and not (barred and o.place.root in barred)
            for o in originals
        ]
        if not all(clear):
            roots = {o.place.root: None for o, ok in zip(originals, clear, strict=True) if not ok}
            self.account.on_problems([Failed(r.path, r.source, paths.IN_OWN_INBOX) for r in roots])
        return clear

    def try_again(self, lot: Lot, changed: list[Original]) -> None:
        if lot.attempt == len(_RETRY_DELAYS_S):
            reason = "it keeps changing; run again when it is complete"
            self.account.on_problems([original.failed(reason) for original in changed])
            return

        def looked(result: tuple[list[Original], list[Failed]]) -> None:
            self.account.on_problems(result[1])
            if result[0] and self.account.live_sinks():
                again = Lot(self, result[0], lot.attempt + 1)
                self._lots.insert(self._lots.index(lot) + 1, again)
            lot.retries -= 1
            self.review()

        lot.retries += 1
        look = Work("read", partial(finding.look_again, changed), looked)
        self._retries.append((self._clock.now_s + _RETRY_DELAYS_S[lot.attempt], look))

    def set_aside(self, group: list[Original], needs: Needs) -> None:
        if self._whole:
            self._whole.add(group, needs)

    def _takes_over(self, plan: Planned) -> bool:
        is_ours = any(paths.lies_in(plan.source, root.source) for root in self.roots)
        return is_ours and set(plan.to) <= set(self.account.live_sinks())

    def _make_way_for(self, new: Planned) -> None:
        """An earlier set that cannot be resumed holds space that this one may need."""
        self._leftovers.supersede(
            lambda old: old.listing not in ("", new.listing) and self._takes_over(old)
        )

    def _drop(self, sink: str, reason: str) -> None:
        self.account.tally.sinks[sink].given_up = True
        self.account.post([Stalled(self._id, sink, reason)])
        for lot in self._lots:
            lot.do_without(sink)
        self.shipper.give_up(sink, self.account)

    def _awaits(self, lot: Lot, sink: str) -> bool:
        return sink in lot.unanswered or (lot.awaited[sink] > 0 and sink not in lot.gated)

    def _advance_lots(self) -> None:
        """Directories follow all that the scan found before them, at each sink."""
        are_ordered, are_over = True, True
        busy: set[str] = set()
        for lot in list(self._lots):
            for sink in [s for s in lot.unanswered if s in self._late and lot.has_answers()]:
                lot.do_without(sink)
            if not (lot.is_ordered or lot.unanswered) and (are_ordered or not lot.is_directories):
                lot.order()
            # The last sink also waits for originals to be freed, and tried again if they changed.
            for sink in list(lot.gated):
                if are_over or (busy and sink not in busy):
                    lot.open_gate(sink)
            are_ordered &= lot.is_ordered
            are_over &= lot.is_over()
            busy.update(lot.unanswered, (sink for sink, count in lot.awaited.items() if count))
        self._lots = [lot for lot in self._lots if not lot.is_over()]

    def _on_found(self, found: Found | None) -> None:
        self._is_scanning = False
        if found is None:
            self._scanner = None
            return
        self.account.on_problems(found.problems)
        # A directory that changes while it is listed may give a name twice.
        originals = list({original.path: original for original in found.originals}.values())
        try:
            if self._whole:
                self._whole.count(originals)
        except XferError as error:
            self.account.problem(f"{error}.")
            self._scanner = self._whole = None
            return
        if originals and self.account.live_sinks():
            self.account.tally.found.add(originals)
            self._lots.append(Lot(self, originals, 0))
            self.review()
