"""One lot of originals on its way through a send: surveyed, ordered, and answered."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import compress, takewhile
from typing import NamedTuple, Protocol

from msgspec import structs

from xfer.events import Planned, Surveyed, Waiting
from xfer.ranges import Ranges
from xfer.source import packing
from xfer.source.originals import Original
from xfer.source.packing import Cargo, Terms
from xfer.source.sends.account import Account
from xfer.source.sends.surveyor import Survey, Surveyor
from xfer.source.sets import too_old
from xfer.source.shipment import Order, Outcome, Release
from xfer.source.shipper import Shipper

_NOTHING, _COMPARE, _SEND = range(3)


class Needs(NamedTuple):
    """The sinks that need nothing of some originals, their digests, and their bytes."""

    nothing: tuple[str, ...]
    compare: tuple[str, ...]
    full: tuple[str, ...]


class Send(Protocol):
    """What a lot needs of the send that it belongs to."""

    terms: Terms
    account: Account
    shipper: Shipper
    surveyor: Surveyor
    load: Counter[str]
    sent_to: set[str]
    first_answers: dict[str, Surveyed]

    def vet(self, sink: str, answer: Surveyed, then: Callable[[], None]) -> None: ...

    def clear_of_inboxes(self, originals: list[Original]) -> list[bool]: ...

    def try_again(self, lot: "Lot", changed: list[Original]) -> None: ...

    def set_aside(self, group: list[Original], needs: "Needs") -> None: ...

    def give_up(self, sink: str, reason: str) -> None: ...

    def review(self) -> None: ...


class Lot:
    def __init__(self, send: Send, originals: list[Original], attempt: int) -> None:
        self._send, self._job = send, send.account.job
        self.attempt = attempt
        self.is_directories = bool(originals) and originals[0].kind == "directory"
        sinks = send.account.live_sinks() if originals else ()
        # What is tried again may be there by now, from this very send.
        self._answers = {} if attempt else _foregone(send.first_answers, sinks, originals)
        self.unanswered = [sink for sink in sinks if sink not in self._answers]
        self.first_answer_s: float | None = None
        self.is_ordered = False
        self.retries = 0
        self.open_orders: dict[Order, None] = {}
        self.awaited: Counter[str] = Counter()  # For each sink, the orders that it has to answer.
        self.gated: list[str] = []
        self._originals = originals
        if self.unanswered:
            self._survey: Survey = send.surveyor.ask(
                send.terms, tuple(self.unanswered), originals, self._on_answer
            )
        send.load.update(dict.fromkeys(self.unanswered, len(originals)))

    def is_over(self) -> bool:
        return self.is_ordered and not (self.open_orders or self.retries)

    def has_answers(self) -> bool:
        return bool(self._answers)

    def do_without(self, sink: str) -> None:
        """The sink is late or given up, so stop waiting for its answer."""
        if sink in self.unanswered:
            self._send.surveyor.withdraw(self._survey, sink)
            self._heard_from(sink)

    def order(self) -> None:
        """Group the originals by what each sink needs, and order their shipments."""
        self.is_ordered = True
        send, originals, self._originals = self._send, self._originals, []
        sinks = send.account.live_sinks()
        deletes = self._job.move and sinks == self._job.sinks
        verdicts = [self._verdicts(sink, len(originals), deletes) for sink in sinks]
        alike: dict[tuple[int, ...], list[Original]] = defaultdict(list)
        clear = send.clear_of_inboxes(originals)
        judged = zip(originals, zip(*verdicts, strict=True), strict=False)
        for original, verdict in compress(judged, clear):
            alike[verdict].append(original)
        for key, group in alike.items():
            nothing, compare, full = (
                tuple(sink for sink, got in zip(sinks, key, strict=True) if got == wanted)
                for wanted in (_NOTHING, _COMPARE, _SEND)
            )
            if self._job.atomic:
                send.sent_to.update(compare + full)
                send.set_aside(group, Needs(nothing, compare, full))
                continue
            for sink in nothing:
                send.account.found_there(sink, group)
            if compare or full:
                self._ship(group, full, compare)

    def answered(self, order: Order, sink: str, confirmed: bool) -> None:
        self._send.load[sink] -= order.files
        self.awaited[sink] -= 1
        self._send.review()

    def logged(self, order: Order) -> None:
        pass

    def closed(self, order: Order, outcome: Outcome) -> None:
        self._send.account.tally.deleted.add(outcome.deleted)
        del self.open_orders[order]
        if outcome.changed:
            self._send.try_again(self, outcome.changed)
        if outcome.spare:
            full = tuple(sink for sink in order.plan.to if sink not in order.plan.compare)
            self._ship(outcome.spare, full, order.plan.compare)
        self._send.review()

    def open_gate(self, sink: str) -> None:
        self.gated.remove(sink)
        for order in self.open_orders:
            self._send.shipper.open_gate(order, sink)

    def _on_answer(self, sink: str, answer: Surveyed | Waiting) -> None:
        if isinstance(answer, Waiting):
            self._send.account.troubled(sink, answer.reason)
        elif self._job.atomic and not answer.sets:
            self._send.give_up(sink, too_old("it"))
        else:
            if not answer.looks:
                answer = structs.replace(answer, unsure=Ranges.below(len(self._originals)))
            self._send.account.progressed(sink, 0)
            self._send.vet(sink, answer, partial(self._on_vetted, sink, answer))

    def _on_vetted(self, sink: str, answer: Surveyed) -> None:
        if sink in self.unanswered:
            self._answers[sink] = answer
            self._send.first_answers.setdefault(sink, answer)
            self._heard_from(sink)

    def _heard_from(self, sink: str) -> None:
        self.unanswered.remove(sink)
        self._send.load[sink] -= len(self._originals)
        self._send.review()

    def _verdicts(self, sink: str, count: int, deletes: bool) -> list[int]:
        answer = self._answers.get(sink)
        if self.is_directories:
            # They cost nothing to send, one shipment keeps them in order, and any file delivered
            # has changed some of their mtimes.
            is_settled = answer and not (answer.lacks or answer.unsure)
            needed = deletes or sink in self._send.sent_to or not is_settled
            return [_SEND if needed else _NOTHING] * count
        if answer is None:
            return [_COMPARE] * count
        verdicts = [_COMPARE if deletes or self._job.checksum else _NOTHING] * count
        for verdict, numbers in ((_COMPARE, answer.unsure), (_SEND, answer.lacks)):
            for number in takewhile(count.__gt__, numbers):
                verdicts[number] = verdict
        return verdicts

    def _ship(
        self, originals: list[Original], full: tuple[str, ...], compare: tuple[str, ...]
    ) -> None:
        send = self._send
        sinks = tuple(sink for sink in send.account.live_sinks() if sink in full + compare)
        send.sent_to.update(sinks)
        if self._job.dry_run:
            send.account.would(originals, full, compare, self._release(sinks).delete)
            return
        if self.is_directories:
            self.gated = list(sinks)
        for together in packing.in_shipments(originals) if sinks else ():
            self._place(send.terms.plan(together, sinks, compare), packing.cargo(together))

    def _place(self, plan: Planned, cargo: Cargo) -> None:
        send, count, release = self._send, len(cargo.originals()), self._release(plan.to)
        order = Order(self, send.account, send.terms.topic, plan, cargo, release, count)
        order.is_gated = self.is_directories
        self.open_orders[order] = None
        self.awaited.update(plan.to)
        send.load.update(dict.fromkeys(plan.to, count))
        send.shipper.ship(order)

    def _release(self, sinks: tuple[str, ...]) -> Release:
        return Release(self._job.sinks, self._job.move and sinks == self._job.sinks)


def _foregone(
    first: dict[str, Surveyed], sinks: tuple[str, ...], originals: list[Original]
) -> dict[str, Surveyed]:
    """The answers, if every sink lacked a directory that holds all the originals.

    All or none: beside an answer that is there at once, a sink that is late could never catch up.
    """
    if not all(sink in first and _all_lie_in(originals, first[sink].absent) for sink in sinks):
        return {}
    every = Ranges.below(len(originals))
    return {sink: structs.replace(first[sink], lacks=every) for sink in sinks}


def _all_lie_in(originals: list[Original], directory: bytes) -> bool:
    prefix = directory + b"/"
    return bool(directory) and all(original.path.startswith(prefix) for original in originals)
