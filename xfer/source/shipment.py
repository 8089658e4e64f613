"""One open shipment at its origin: what each sink still needs, and what the receipts prove.

Only a sink's receipt for the right digest counts. A hop's acknowledgement never does: it only
says that a packet need not be made again until the sink is asked.
"""

from typing import Protocol

from msgspec import Struct

from xfer.events import Displaced, Failed, Receipt
from xfer.ranges import Ranges
from xfer.source.originals import Original
from xfer.source.packing import Bundle, Contents, Cutter, Terms

_FIRST_PATIENCE_S = 1.0
_LONGEST_PATIENCE_S = 30.0
_RECEIPT_PATIENCE_S = 5.0


class Outcome(Struct):
    """What a closed order leaves to its client."""

    deleted: list[Original] = []
    changed: list[Original] = []
    lacking: list[tuple[Original, tuple[str, ...]]] = []  # With the sinks that hold other bytes.
    spare: list[Original] = []


class Observer(Protocol):
    def progressed(self, sink: str, payload_bytes: int) -> None: ...

    def troubled(self, sink: str, reason: str) -> None: ...

    def failed(self, failure: Failed) -> object: ...

    def displaced(self, sink: str, event: Displaced) -> None: ...


class Client(Protocol):
    def answered(self, order: "Order", sink: str, delivered: list[Original], had: int) -> None:
        """Once for each sink of the order, also if it is cancelled or given up."""

    def closed(self, order: "Order", outcome: Outcome) -> None: ...


class Order(Struct, eq=False):
    """A request to ship these originals together."""

    client: Client
    observer: Observer
    terms: Terms
    originals: list[Original]
    send_to: tuple[str, ...]
    compare_at: tuple[str, ...]
    delete: bool

    @property
    def sinks(self) -> tuple[str, ...]:
        return tuple(sorted(self.send_to + self.compare_at))


class Leg:
    """A shipment's way to one sink that has not given its receipt."""

    def __init__(self, packets: int) -> None:
        self.todo = Ranges.below(packets)
        self.out: dict[int, int] = {}  # Being made or queued, with the weight of each.
        self.is_paused = False  # Until the sink says what it holds.
        self.ask_at_s: float | None = None
        self._gone = Ranges()  # Presumably at the sink.
        self._in_doubt = Ranges()
        self._ever_kept = Ranges()
        self._patience_s = _FIRST_PATIENCE_S

    def wants(self, number: int) -> bool:
        return not self.is_paused and number in self.todo

    def may_have_lost(self) -> bool:
        return bool(self._gone) or self.is_paused

    def start(self, number: int, weight: int) -> None:
        self.todo.discard(number)
        self.out[number] = weight

    def passed(self, number: int, kept: bool, now_s: float) -> bool:
        """Returns whether this is progress, which sending a packet again is not."""
        del self.out[number]
        self._gone.add(number)
        is_new = kept and number not in self._ever_kept
        if is_new:
            self._ever_kept.add(number)
            self._patience_s = _FIRST_PATIENCE_S
        if not kept:
            self.pause(now_s)
        elif not (self.todo or self.out or self.is_paused):
            self.ask_at_s = now_s + max(self._patience_s, _RECEIPT_PATIENCE_S)
        return is_new

    def pause(self, now_s: float) -> None:
        if not self.is_paused:
            self.is_paused, self.ask_at_s = True, now_s + self._patience_s

    def ask(self, now_s: float) -> None:
        # What leaves after the question cannot be missed in its answer.
        self._in_doubt = self._gone | Ranges()
        self._patience_s = min(2 * self._patience_s, _LONGEST_PATIENCE_S)
        self.ask_at_s = now_s + max(self._patience_s, _RECEIPT_PATIENCE_S)

    def on_holds(self, held: Ranges) -> Ranges:
        """Returns the packets that are spared."""
        spared = self.todo & held
        self.lost(self._in_doubt - held)
        self.todo -= spared
        self._gone |= spared
        self._in_doubt, self.is_paused = Ranges(), False
        if self.todo:
            self.ask_at_s = None
        return spared

    def lost(self, numbers: Ranges) -> None:
        self.todo |= numbers & self._gone
        self._gone -= numbers


class Shipment:
    def __init__(self, order: Order) -> None:
        self.order = order
        self.name = ""  # Until it is planned.
        self.packer: Bundle | Cutter | None = None
        self.legs: dict[str, Leg] = {}
        self.contents: Contents | None = None
        self.is_closed = False
        self.given_up: list[str] = []
        self.voided: list[Original] = []  # All of them, if it was cancelled because one changed.
        self.refusals: dict[tuple[str, int], str] = {}
        self._confirmed: dict[str, Ranges] = {}
        self._lacks: dict[str, Ranges] = {}

    def originals(self) -> list[Original]:
        if self.contents is None:
            return self.order.originals
        return [reading.original for reading in self.contents.readings]

    def on_receipt(self, sink: str, receipt: Receipt) -> tuple[list[Original], int, list[Failed]]:
        """Returns what was delivered, how many the sink had already, and what failed."""
        originals = self.originals()
        every = Ranges.below(len(originals))
        lacks = every & receipt.lacks if sink in self.order.compare_at else Ranges()
        confirmed = every - receipt.refused - receipt.lacks
        if self.contents is None or receipt.digest != self.contents.digest:
            confirmed = Ranges()
        self._confirmed[sink], self._lacks[sink] = confirmed, lacks
        unproven = "its receipt is for other content; run again"
        failures = [
            originals[i].failed(f"{sink} refused it: {self.refusals.get((sink, i), unproven)}")
            for i in every - confirmed - lacks
        ]
        delivered = [originals[i] for i in confirmed - receipt.had]
        return delivered, len(confirmed) - len(delivered), failures

    def deletable(self) -> Ranges:
        """The files that every sink of the topic has confirmed."""
        if not self.order.delete:
            return Ranges()
        originals = self.originals()
        files = Ranges.below(len(originals))
        for sink in self.order.terms.topic.sinks:
            files &= self._confirmed.get(sink, Ranges())
        if originals[-1].kind == "directory":
            roots = (i for i, o in enumerate(originals) if o.source == o.place.root.source)
            files -= Ranges(i for i in roots if originals[i].place.root.stays)
        return files

    def outcome(self) -> Outcome:
        originals, anywhere = self.originals(), Ranges()
        for lacks in self._lacks.values():
            anywhere |= lacks
        lacking = [
            (originals[i], tuple(sink for sink, lacks in self._lacks.items() if i in lacks))
            for i in anywhere
        ]
        outcome = Outcome(changed=list(self.voided), lacking=[] if self.voided else lacking)
        if self.contents is not None:
            outcome.changed += self.contents.changed
            outcome.spare = self.contents.spare
        return outcome
