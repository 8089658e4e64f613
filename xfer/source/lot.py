"""One lot of originals on its way through a send: surveyed, ordered, and tried again."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from xfer.events import Surveyed, Waiting
from xfer.source import packing
from xfer.source.job import Job, Tally
from xfer.source.originals import Original
from xfer.source.packing import Terms
from xfer.source.shipment import Observer, Order, Outcome
from xfer.source.shipper import Shipper
from xfer.source.surveyor import Survey, Surveyor

_NOTHING, _COMPARE, _SEND = range(3)

Need = tuple[tuple[str, ...], tuple[str, ...]]  # The sinks to send to, and those to compare at.


class Send(Observer, Protocol):
    """What a lot needs of the send that it belongs to."""

    job: Job
    terms: Terms
    tally: Tally
    load: dict[str, int]

    def vet(self, sink: str, answer: Surveyed, then: Callable[[], None]) -> None: ...

    def clear_of_inboxes(self, originals: list[Original]) -> list[bool]: ...

    def would(self, originals: list[Original], need: Need, delete: bool) -> None: ...

    def try_again(self, lot: "Lot", changed: list[Original]) -> None: ...

    def ended(self, lot: "Lot") -> None: ...


class Lot:
    def __init__(
        self,
        send: Send,
        surveyor: Surveyor,
        shipper: Shipper,
        serial: int,
        originals: list[Original],
        attempt: int = 0,
    ) -> None:
        self._send, self._surveyor, self._shipper = send, surveyor, shipper
        self.serial, self.originals, self.attempt = serial, originals, attempt
        self.sinks: tuple[str, ...] = ()
        self.unanswered: list[str] = []
        self.answers: dict[str, Surveyed] = {}
        self._survey: Survey | None = None
        self._open_orders = 0

    def start(self, sinks: tuple[str, ...]) -> None:
        self.sinks, self.unanswered = sinks, list(sinks)
        for sink in sinks:
            self._send.load[sink] += len(self.originals)
        self._survey = self._surveyor.ask(self._send.terms, sinks, self.originals, self._on_answer)

    def leave_out(self, sink: str) -> None:
        assert self._survey is not None
        self.sinks = tuple(other for other in self.sinks if other != sink)
        self.answers.pop(sink, None)
        if sink in self.unanswered:
            self._surveyor.withdraw(self._survey, sink)
            self._heard_from(sink)

    def answered(self, order: Order, sink: str, delivered: list[Original], had: int) -> None:
        self._send.load[sink] -= len(order.originals)
        tally = self._send.tally.sinks[sink]
        tally.delivered.add(delivered)
        if order.originals[0].kind != "directory":
            tally.already_there += had

    def closed(self, order: Order, outcome: Outcome) -> None:
        self._send.tally.deleted.add(outcome.deleted)
        if outcome.changed:
            self._send.try_again(self, outcome.changed)
        needs: dict[Need, list[Original]] = defaultdict(list)
        needs[order.send_to, order.compare_at] += outcome.spare
        for original, lacking in outcome.lacking:
            for sink in lacking:
                self._send.tally.sinks[sink].settled_bytes -= original.size
            if order.delete:  # One shipment must bring the receipts of all.
                send_to = tuple(sorted(order.send_to + lacking))
                compare_at = tuple(sink for sink in order.compare_at if sink not in lacking)
                needs[send_to, compare_at].append(original)
            else:
                needs[lacking, ()].append(original)
        self._open_orders -= 1
        self._order(needs)

    def _on_answer(self, sink: str, answer: Surveyed | Waiting) -> None:
        if isinstance(answer, Waiting):
            self._send.troubled(sink, answer.reason)
        else:
            self._send.progressed(sink, 0)
            self._send.vet(sink, answer, partial(self._on_vetted, sink, answer))

    def _on_vetted(self, sink: str, answer: Surveyed) -> None:
        if sink in self.unanswered:
            self.answers[sink] = answer
            self._heard_from(sink)

    def _heard_from(self, sink: str) -> None:
        self.unanswered.remove(sink)
        self._send.load[sink] -= len(self.originals)
        if not self.unanswered:
            self._order(self._needs())

    def _deletes(self, sinks: tuple[str, ...]) -> bool:
        return self._send.job.move and len(sinks) == len(self._send.job.sinks)

    def _needs(self) -> dict[Need, list[Original]]:
        is_directories = self.originals[0].kind == "directory"
        verify = self._deletes(self.sinks) or (self._send.job.checksum and not is_directories)
        verdicts = [list(self._verdicts(self.answers[sink], verify)) for sink in self.sinks]
        if is_directories:  # They cost nothing to send, and one shipment keeps them in order.
            verdicts = [[_SEND if any(each) else _NOTHING] * len(each) for each in verdicts]
        alike: dict[tuple[int, ...], list[Original]] = defaultdict(list)
        clear = self._send.clear_of_inboxes(self.originals)
        for original, is_clear, *verdict in zip(self.originals, clear, *verdicts, strict=True):
            if is_clear:
                alike[tuple(verdict)].append(original)
        needs = {}
        for key, originals in alike.items():
            nothing, compare, send = (
                tuple(sink for sink, got in zip(self.sinks, key, strict=True) if got == wanted)
                for wanted in (_NOTHING, _COMPARE, _SEND)
            )
            for tally in (self._send.tally.sinks[sink] for sink in nothing if not is_directories):
                tally.already_there += len(originals)
                tally.settled_bytes += sum(original.size for original in originals)
            needs[send, compare] = originals
        return needs

    def _verdicts(self, answer: Surveyed, verify: bool) -> Iterator[int]:
        lacks, unsure = answer.lacks, answer.unsure
        for index in range(len(self.originals)):
            yield _SEND if index in lacks else _COMPARE if verify or index in unsure else _NOTHING

    def _order(self, needs: dict[Need, list[Original]]) -> None:
        send = self._send
        for need, originals in needs.items():
            send_to, compare_at = (
                tuple(sink for sink in sinks if not send.tally.sinks[sink].given_up)
                for sinks in need
            )
            if not (originals and (send_to or compare_at)):
                continue
            delete = self._deletes(send_to + compare_at)
            if send.job.dry_run:
                send.would(originals, (send_to, compare_at), delete)
                continue
            for together in packing.in_shipments(originals):
                order = Order(self, send, send.terms, together, send_to, compare_at, delete)
                for sink in order.sinks:
                    send.load[sink] += len(together)
                self._open_orders += 1
                self._shipper.ship(order)
        if not self._open_orders:
            send.ended(self)
