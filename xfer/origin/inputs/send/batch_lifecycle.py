"""Take one batch of a send's originals through its survey, its orders and their outcomes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import compress, takewhile
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import structs

from xfer.base.coroutine_runner import Future
from xfer.base.errors import cause
from xfer.base.ranges import Ranges
from xfer.formats.events import Names, Planned, Surveyed, Waiting
from xfer.ledger.log.damaged_ranges import LogDamaged
from xfer.origin.inputs.send.dry_run import DryRun, DryRunAction
from xfer.origin.inputs.send.dry_run_compare import DryRunComparison
from xfer.origin.inputs.send.earlier_move_receipts import EarlierReceipts, ReceiptsBySource
from xfer.origin.inputs.send.progress import SendProgress
from xfer.origin.inputs.send.sink_survey import Survey, Surveyor
from xfer.origin.originals import Original
from xfer.origin.ship import packing
from xfer.origin.ship.packing import Packer, ShipmentSettings
from xfer.origin.ship.shipment import Client, Order, Outcome, Release
from xfer.origin.ship.shipper import Shipper

# What a sink needs of one original. _TAKEN, in a dry run, means that it would refuse the name.
_NOTHING, _COMPARE, _SEND, _TAKEN = range(4)

T = TypeVar("T")
_Answers = dict[str, Surveyed]  # By sink.
Steps = Coroutine[Any, None, None]


class SinkNeeds(NamedTuple):
    """For some originals: which sinks need nothing, which the digests, and which the bytes."""

    nothing: Names
    compare: Names
    full: Names
    held_by: Names  # The receipts that these gave to an earlier move are relied on.
    least_age_s: float  # How old they must be to be freed, if their writers cannot be seen.
    taken_at: Names = ()  # Only in a dry run: these hold something else by that name.
    is_confirmed: bool = False  # Every sink has confirmed them to an earlier move.

    def sending_none_to(self, sinks: Names) -> "SinkNeeds":
        compare = tuple(sink for sink in self.compare if sink not in sinks)
        return self._replace(compare=compare, full=tuple(s for s in self.full if s not in sinks))


class BatchOwner(Protocol):
    """What a batch needs of the send that it belongs to."""

    settings: ShipmentSettings
    progress: SendProgress
    shipper: Shipper
    surveyor: Surveyor
    earlier_receipts: EarlierReceipts
    dry_run: DryRun
    markers: dict[str, str]  # The marker of each sink's inbox.
    load: Counter[str]  # By sink: the originals that it has yet to answer for.
    sent_to: set[str]  # The sinks to which anything has been shipped.
    first_answers: _Answers  # Each may name a directory that the sink lacked.

    def read(self, call: Callable[[], T]) -> Future[T]:
        """Make the call in the send's read lane."""

    def run_for(self, batch: "SendBatch", steps: Steps) -> None:
        """Run the steps. The batch is not over until they end, and an error ends the send."""

    def check_inbox(self, sink: str, answer: Surveyed, then: Callable[[], None]) -> None:
        """Find the roots that contain the sink's inbox, before anything goes to that sink."""

    def clear_of_inboxes(self, originals: list[Original]) -> list[bool]:
        """For each original, whether it may be sent. Reports the roots that overlap an inbox."""

    def follow_up(self, batch: "SendBatch", outcome: Outcome) -> None:
        """Retry or report the originals that have changed, or that are too fresh to be freed."""

    def add_after(self, batch: "SendBatch", originals: list[Original]) -> None:
        """Take up some of the batch's originals once more, in a new batch."""

    def set_aside(
        self, group: list[Original], needs: SinkNeeds, receipts: ReceiptsBySource
    ) -> None:
        """Add the originals to the send's atomic set."""

    def give_up(self, sink: str, reason: str) -> None: ...

    def review(self) -> None:
        """Have the next `pump` advance the batches."""


class SendBatch(Client):
    """Owns some originals of a send until every order for them has closed."""

    def __init__(self, send: BatchOwner, originals: list[Original], attempt: int) -> None:
        self._send, self._job = send, send.progress.job
        self.attempt = attempt
        self.is_directories = bool(originals) and originals[0].kind == "directory"
        sinks = send.progress.live_sinks() if originals else ()
        # A retry is always surveyed, since this very send may have delivered its files by now.
        self.answers = {} if attempt else _implied_answers(send.first_answers, sinks, originals)
        self.unanswered = [sink for sink in sinks if sink not in self.answers]
        self.first_answer_s: float | None = None
        self.is_ordered = False
        self.running = 0  # The coroutines that the send runs for this batch.
        self.open_orders: dict[Order, None] = {}
        self.awaited: Counter[str] = Counter()  # For each sink, the orders that it has to answer.
        self.gated: list[str] = []  # The sinks for which its directories are still held back.
        self._originals = originals
        self._comparison: DryRunComparison | None = None
        self.log_damage = ""  # The damage that keeps the look-up of earlier receipts waiting.
        if self.unanswered:
            entries = map(Original.survey_entry, originals)
            self._survey: Survey = send.surveyor.ask(
                send.settings, tuple(self.unanswered), entries=entries, on_answer=self._on_answer
            )
        send.load.update(dict.fromkeys(self.unanswered, len(originals)))
        # The receipts that earlier moves got, by source. None while they are looked up.
        self._receipts: ReceiptsBySource | None = {}
        if sinks and not self.is_directories and send.earlier_receipts.may_exist():
            self._receipts = None
            send.earlier_receipts.look_up(originals, self._on_looked_up, self._on_lookup_failed)

    def is_asking(self) -> bool:
        """Whether the batch waits for answers, without which it cannot be ordered."""
        is_comparing = self._comparison is not None and not self._comparison.is_over
        is_looking_up = self._receipts is None and bool(self._send.progress.live_sinks())
        return bool(self.unanswered) or is_looking_up or is_comparing

    def awaits(self, sink: str) -> bool:
        """Whether the batch is waiting for that sink, so that the send's timeout runs."""
        is_comparing = self._comparison is not None and sink in self._comparison.unanswered
        is_ordered = self.awaited[sink] > 0 and sink not in self.gated
        return sink in self.unanswered or is_comparing or is_ordered or bool(self.log_damage)

    def is_over(self) -> bool:
        return self.is_ordered and not (self.open_orders or self.running)

    def stop_waiting_for(self, sink: str) -> None:
        """The sink is late or given up, so stop waiting for its answer."""
        if sink in self.unanswered:
            self._send.surveyor.withdraw(self._survey, sink)
            self._heard_from(sink)
        elif self._comparison:
            self._comparison.stop_waiting_for(sink)

    def order(self) -> None:
        """Group the originals by what each sink needs, and order their shipments."""
        self.is_ordered = True
        send, originals, self._originals = self._send, self._originals, []
        sinks = send.progress.live_sinks()
        verdicts = [self._verdicts(sink, len(originals)) for sink in sinks]
        alike: dict[tuple[int, ...], list[Original]] = defaultdict(list)
        clear = send.clear_of_inboxes(originals)
        judged = zip(originals, zip(*verdicts, strict=True), strict=False)
        for original, verdict in compress(judged, clear):
            alike[verdict].append(original)
        named = {sink: self._named_at(sink, originals) for sink in sinks if self._receipts}
        for key, group in alike.items():
            nothing, compare, full, taken = (
                tuple(sink for sink, got in zip(sinks, key, strict=True) if got == wanted)
                for wanted in (_NOTHING, _COMPARE, _SEND, _TAKEN)
            )
            needs = SinkNeeds(nothing, compare, full, (), self._job.assume_closed_s, taken)
            for each, together in self._by_receipt(needs, group, named).items():
                if self._job.atomic and not self.attempt:
                    send.set_aside(together, each, self._receipts or {})
                else:
                    self._serve(together, each)

    def answered(self, order: Order, sink: str, confirmed: bool) -> None:
        self._send.load[sink] -= order.files
        self.awaited[sink] -= 1
        self._send.review()

    def closed(self, order: Order, outcome: Outcome) -> None:
        self._send.progress.tally.deleted.add(outcome.deleted)
        del self.open_orders[order]
        self._send.follow_up(self, outcome)
        if outcome.spare:
            plan = order.plan
            full = tuple(sink for sink in plan.to if sink not in plan.compare)
            needs = SinkNeeds((), plan.compare, full, plan.held_by, order.release.least_age_s)
            self._ship(outcome.spare, needs)
        self._send.review()

    def open_gate(self, sink: str) -> None:
        self.gated.remove(sink)
        for order in self.open_orders:
            self._send.shipper.set_gate(order, sink, is_closed=False)

    def _on_looked_up(self, receipts: ReceiptsBySource) -> None:
        self._receipts, self.log_damage = receipts, ""
        self._send.review()

    def _on_lookup_failed(self, error: Exception) -> None:
        for sink in self._send.progress.live_sinks():
            if isinstance(error, LogDamaged):
                self.log_damage = cause(error)
            else:
                self._send.give_up(sink, cause(error))

    def _on_answer(self, sink: str, answer: Surveyed | Waiting) -> None:
        if isinstance(answer, Waiting):
            self._send.progress.troubled(sink, answer.reason)
        else:
            self._send.progress.progressed(sink, 0)
            self._send.check_inbox(sink, answer, partial(self._on_inbox_checked, sink, answer))

    def _on_inbox_checked(self, sink: str, answer: Surveyed) -> None:
        if sink in self.unanswered:
            self.answers[sink] = answer
            self._send.first_answers.setdefault(sink, answer)
            self._heard_from(sink)

    def _heard_from(self, sink: str) -> None:
        self.unanswered.remove(sink)
        self._send.load[sink] -= len(self._originals)
        if self._job.dry_run and not (self.unanswered or self.is_directories):
            send, wanted = self._send, self._to_compare()
            self._comparison = DryRunComparison(
                wanted, settings=send.settings, surveyor=send.surveyor, progress=send.progress
            )
            send.run_for(self, self._comparison.run(self._originals, send.read))
        self._send.review()

    def _verdicts(self, sink: str, count: int) -> list[int]:
        answer = self.answers.get(sink)
        deletes = self._job.move and self._send.progress.live_sinks() == self._job.sinks
        if self.is_directories:
            # Directories go all or none. They cost little to send, one shipment keeps them in
            # order, and any delivered file has changed some of their mtimes at the sink.
            is_settled = answer and not (answer.lacks or answer.unsure)
            needed = deletes or sink in self._send.sent_to or not is_settled
            return [_SEND if needed else _NOTHING] * count
        if answer is None:
            return [_COMPARE] * count
        verdicts = [_COMPARE if deletes or self._job.checksum else _NOTHING] * count
        judged = [(_COMPARE, answer.unsure), (_SEND, answer.lacks)]
        if self._job.dry_run:
            judged.append((_TAKEN, answer.refuses))
        if self._comparison and sink in self._comparison.differ:
            judged.append((_SEND, self._comparison.differ[sink]))
            judged.append((_TAKEN, self._comparison.refused[sink]))
        for verdict, numbers in judged:
            for number in takewhile(count.__gt__, numbers):
                verdicts[number] = verdict
        return verdicts

    def _to_compare(self) -> dict[str, Ranges]:
        count = len(self._originals)
        return {
            sink: Ranges(n for n, got in enumerate(self._verdicts(sink, count)) if got == _COMPARE)
            for sink in self._send.progress.live_sinks()
        }

    def _named_at(self, sink: str, originals: list[Original]) -> set[bytes]:
        """The sources of the originals whose names exist at the sink, with any content."""
        if (answer := self.answers.get(sink)) is None:
            return set()
        absent = answer.lacks - answer.taken
        return {original.source for n, original in enumerate(originals) if n not in absent}

    def _by_receipt(
        self, needs: SinkNeeds, originals: list[Original], named: dict[str, set[bytes]]
    ) -> dict[SinkNeeds, list[Original]]:
        """Divide originals with the same needs by the receipts that earlier moves got for them.

        An earlier receipt is relied on if a consumer has taken the file from the inbox. A file
        that the sink still has is compared once more before its original is freed.
        """
        if not self._receipts:
            return {needs: originals}
        send, groups = self._send, defaultdict(list)
        sinks = send.progress.live_sinks() if send.earlier_receipts.are_receipts_valid() else ()
        for original in originals:
            if (receipt := self._receipts.get(original.source)) is None:
                groups[needs].append(original)
                continue
            original.known_digest = receipt.digest
            confirmed = tuple(sink for sink in sinks if receipt.is_held_by(sink, send.markers))
            compares = not self.attempt and (self._job.checksum or receipt.may_be_freed)
            held_by = (s for s in confirmed if not (compares and original.source in named[s]))
            would_wait_it_out = self._job.dry_run and receipt.is_nearly_over
            own = needs._replace(
                held_by=tuple(held_by),
                least_age_s=0 if would_wait_it_out else receipt.least_age_s,
                is_confirmed=confirmed == self._job.sinks,
            )
            groups[own].append(original)
        return groups

    def _serve(self, originals: list[Original], needs: SinkNeeds) -> None:
        """Send the originals to the sinks that need them, and have a move free them."""
        progress, needs = self._send.progress, needs.sending_none_to(needs.held_by)
        for sink in {*needs.nothing, *(() if self.attempt else needs.held_by)}:
            progress.found_there(sink, originals)
        if self._job.dry_run:
            self._report_dry_run(originals, needs)
            return
        if needs.held_by == self._job.sinks:
            originals = self._without_waiting(originals)
        elif self._job.atomic and not (self.is_directories or needs.is_confirmed):
            # Sending these alone would deliver only a part of the set.
            progress.changed_in_a_set(originals)
            return
        elif not (needs.compare or needs.full):
            return
        self._ship(originals, needs)

    def _report_dry_run(self, originals: list[Original], needs: SinkNeeds) -> None:
        """Report what would be done. The sinks still in `needs.compare` hold the same bytes."""
        send, held_by = self._send, needs.compare + needs.held_by
        for sink in needs.compare:
            send.progress.found_there(sink, originals)
        refused_by = [sink for sink in needs.taken_at if sink not in held_by]
        intent = DryRunAction(
            send_to=needs.full,
            held_by=sorted(held_by),
            refused_by=refused_by,
            deletes=self._release(needs.full + held_by, 0).delete,
            least_age_s=needs.least_age_s,
        )
        send.sent_to.update(needs.full)
        if needs.full or refused_by or intent.deletes:
            send.run_for(self, self._judge_and_report(originals, intent))

    async def _judge_and_report(self, originals: list[Original], intent: DryRunAction) -> None:
        dry_run = self._send.dry_run
        verdicts = await self._send.read(lambda: [dry_run.judge(o, intent) for o in originals])
        for original, verdict in zip(originals, verdicts, strict=True):
            dry_run.report(original, intent, verdict)

    def _without_waiting(self, originals: list[Original]) -> list[Original]:
        """Of originals that every sink holds, report those still too fresh, and return the rest."""
        receipts, to_read = self._receipts or {}, []
        for original in originals:
            receipt = receipts[original.source]
            if receipt.may_be_freed or receipt.may_have_changed:
                to_read.append(original)
            else:
                self._send.progress.deferred(original, receipt)
        return to_read

    def _ship(self, originals: list[Original], needs: SinkNeeds) -> None:
        send, compare, held_by = self._send, needs.compare, needs.held_by
        sinks = tuple(sink for sink in send.progress.live_sinks() if sink in needs.full + compare)
        release = self._release(sinks + held_by, needs.least_age_s)
        send.sent_to.update(sinks)
        if self.is_directories:
            self.gated = list(sinks)
        if not (sinks or release.delete):
            return
        for together in packing.in_shipments(originals):
            plan = structs.replace(send.settings.plan(together, sinks, compare), held_by=held_by)
            self._place(plan, packing.packer(together), release)

    def _place(self, plan: Planned, packer: Packer, release: Release) -> None:
        send, count = self._send, len(packer.originals())
        order = Order(self, send.progress, send.settings.topic, plan, packer, release, count)
        order.lane, order.is_gated = send.settings.lane, self.is_directories
        self.open_orders[order] = None
        self.awaited.update(plan.to)
        send.load.update(dict.fromkeys(plan.to, count))
        send.shipper.ship(order)

    def _release(self, holders: Names, least_age_s: float) -> Release:
        """`holders` are the sinks that will have confirmed the originals if all goes well."""
        deletes = self._job.move and set(holders) == set(self._job.sinks)
        return Release(self._job.sinks, deletes, least_age_s=least_age_s)


def _implied_answers(first: _Answers, sinks: Names, originals: list[Original]) -> _Answers:
    """Answers that need no survey, if every sink lacked a directory that holds all the originals.

    It is all sinks or none. Beside an immediate answer, a late sink could never catch up.
    """
    if not all(sink in first and _all_lie_in(originals, first[sink].absent) for sink in sinks):
        return {}
    every = Ranges.below(len(originals))
    return {sink: structs.replace(first[sink], lacks=every) for sink in sinks}


def _all_lie_in(originals: list[Original], directory: bytes) -> bool:
    prefix = directory + b"/"
    return bool(directory) and all(original.path.startswith(prefix) for original in originals)
