"""Put questions to sinks, and take from them only what was asked for.

A question is a shipment of one hollow packet, and is released as soon as it has its answer.
"""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct

from bus.clock import Clock
from bus.keys import SecretKey
from bus.streams import Topic
from xfer.base.actions import Arrived, Emit, Post, Work
from xfer.base.errors import XferError
from xfer.base.ranges import Ranges
from xfer.base.runner import Future
from xfer.base.units import format_duration
from xfer.formats import events
from xfer.formats.events import FAULTS, Asked, Checked, Planned
from xfer.formats.packet import manifest
from xfer.formats.packet.jar import Manifest, Packet
from xfer.formats.packet.manifest import Entry, Header
from xfer.formats.shipment_kinds import FETCH, Reply, kind_of
from xfer.ledger.fold import Fact, Ledger, OpenShipment
from xfer.ledger.indexes.shipped_files import ShippedFile
from xfer.origin.inputs.send.surveyor import Survey
from xfer.origin.origin import Origin
from xfer.repair.read_back import VERSION, Part
from xfer.sink import receipts

Wanted = tuple[ShippedFile, int, int]  # With an offset and a length.
# For each thing wanted: what is wrong with it; or else its bytes, or for an audit None.
Answer = list[str | Part | None]

_BEATS = 4  # In each span of the timeout.
_LONGEST_BEAT_S = 15.0
_NO_WAY_BACK = (
    "it has sent the data, which does not arrive. If the link is slow, raise --timeout. "
    "Else give each relay a [peers.{0}] with the `via` that leads here"
)


class Unanswered(XferError):
    """That sink cannot be asked now, about any file."""


class PendingQuery(Struct, eq=False):
    client: object
    topic: Topic
    plan: Planned
    wanted: Sequence[Wanted]
    timeout_s: float
    answer: Future[Answer]
    heard_at_s: float
    survey: Survey | None = None
    checked: Checked | None = None
    parts: dict[bytes, tuple[bytes, Part]] | None = None  # By name, each with its digest.
    is_unpacking: bool = False
    read_bytes: int = 0
    received_bytes: int = 0
    trouble: str = ""

    @property
    def sink(self) -> str:
        return self.plan.to[0]

    @property
    def is_fetch(self) -> bool:
        return kind_of(self.plan) == FETCH


class QueryClient:
    def __init__(
        self,
        key: SecretKey,
        ledger: Ledger,
        origin: Origin,
        received_toward: Callable[[str], int],
        clock: Clock,
        emit: Emit,
    ) -> None:
        self._key, self._ledger, self._surveyor = key, ledger, origin.surveyor
        self._troubles, self._received_toward = origin.troubles, received_toward
        self._clock, self._emit = clock, emit
        self._open: dict[str, PendingQuery] = {}

    def ask(
        self,
        client: object,
        topic: Topic,
        sink: str,
        asks: str,
        about: str,
        wanted: Sequence[Wanted],
        timeout_s: float,
    ) -> PendingQuery:
        """All that is wanted must have digests of one algorithm."""
        beat_ms = int(1000 * min(timeout_s / _BEATS, _LONGEST_BEAT_S))
        algorithm = wanted[0][0].shipped.plan.algorithm
        plan = Planned("", (sink,), algorithm, priority=9, asks=asks, about=about, beat_ms=beat_ms)
        question = PendingQuery(client, topic, plan, wanted, timeout_s, Future(), self._clock.now_s)
        self._pose(question)
        return question

    def of(self, client: object) -> list[PendingQuery]:
        return [question for question in self._open.values() if question.client is client]

    def forget(self, client: object) -> None:
        for question in self.of(client):
            self._close(question)

    def trouble(self, question: PendingQuery) -> str:
        return question.trouble or self._troubles.get(question.sink, ("",))[0]

    def tick(self) -> None:
        for question in list(self._open.values()):
            received = self._received_toward(question.sink) if question.checked else 0
            if received != question.received_bytes:  # One packet may take longer than the timeout.
                question.received_bytes, question.heard_at_s = received, self._clock.now_s
            reason, is_final = self._troubles.get(question.sink, ("", False))
            if is_final:
                self._fail(question, reason)
            elif self._clock.now_s >= question.heard_at_s + question.timeout_s:
                silence = _NO_WAY_BACK if question.checked else "it does not answer"
                reason = self.trouble(question) or silence.format(self._ledger.node)
                waited = format_duration(question.timeout_s)
                self._fail(question, f"no progress for {waited}: {reason}")

    def _heard_from(self, sink: str) -> None:
        """It takes our questions in turn, so progress on one is progress on all."""
        for question in self._open.values():
            if question.sink == sink:
                question.heard_at_s, question.trouble = self._clock.now_s, ""

    def on_word(self, fact: Fact) -> None:
        """About one of our questions."""
        event = fact.event
        question = self._open.get(event.shipment) if isinstance(event, events.OfShipment) else None
        if question is None or fact.author != question.sink:
            return
        if isinstance(event, events.Unknown):  # Our counter has moved past the sink's by now.
            self._close(question)
            self._pose(question)
        elif isinstance(event, events.Checking):
            question.read_bytes = event.read_bytes
            self._heard_from(question.sink)
        elif isinstance(event, Checked) and event.refusal:
            self._fail(question, event.refusal)
        elif isinstance(event, Checked):
            question.checked = event
            self._heard_from(question.sink)
            self._conclude(question)

    def on_fact(self, fact: Fact, reply: OpenShipment) -> None:
        """Refuse a reply that no open fetch waits for, and answer the questions about any other."""
        event, question = fact.event, self._answered_by(reply)
        asked = event if isinstance(event, Asked) and event.sink == self._ledger.node else None
        if question is None and self._ledger.node not in reply.receipts:
            if asked or isinstance(event, Planned):
                refusal = receipts.for_refusal(reply.plan.shipment, Ranges([0]))
                self._emit(Post(reply.topic, [refusal]))
        elif asked:
            held = asked.packets if question and question.is_unpacking else Ranges()
            self._emit(receipts.answer(self._ledger, reply, asked, held))

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        header = packet.header
        known = self._ledger.shipments[header.shipment]  # Only an open plan marks it as a reply.
        if self._ledger.node not in known.plan.to:
            arrived.done(False)
            return
        question = self._answered_by(known)
        is_right = question and header.algorithm == question.plan.algorithm and header.packets == 1
        if question is None or not is_right or question.is_unpacking or packet.is_hollow:
            arrived.done(question is None or question.is_unpacking)
            return

        def verified(result: tuple[list[Entry], list[memoryview]] | Exception) -> None:
            question.is_unpacking = not isinstance(result, Exception)
            arrived.done(question.is_unpacking)
            if isinstance(result, Exception):
                question.trouble = f"a packet from {arrived.via} is damaged: {result}"
                return
            pairs = zip(*result, strict=True)
            question.parts = {e.path: (e.digest, (data, e.attributes)) for e, data in pairs}
            receipt = receipts.for_transfer(header.shipment, packet.manifest.digest.hex())
            self._emit(Post(known.topic, [receipt]))
            self._heard_from(question.sink)
            self._conclude(question)

        question.is_unpacking = True
        self._emit(Work("write", packet.verify, verified, verified))

    def _answered_by(self, known: OpenShipment) -> PendingQuery | None:
        question = self._open.get(known.kind.query) if isinstance(known.kind, Reply) else None
        is_asked = question and question.is_fetch and question.sink == known.topic.origin
        return question if is_asked else None

    def _pose(self, question: PendingQuery) -> None:
        def on_answer(_: str, said: events.Surveyed | events.Waiting) -> None:
            if isinstance(said, events.Waiting):
                question.trouble = said.reason

        make = partial(_packet, self._key, question.wanted)
        question.survey = self._surveyor.pose(question.plan, question.topic, make, on_answer)
        self._open[question.survey.header.shipment] = question

    def _conclude(self, question: PendingQuery) -> None:
        checked, is_fetch = question.checked, question.is_fetch
        if checked is None:
            return
        found = dict(zip(FAULTS, checked.faults(), strict=True))
        faults = [
            next((fault for fault, files in found.items() if index in files), None)
            for index in range(len(question.wanted))
        ]
        if is_fetch and question.parts is None and not all(faults):
            return
        self._close(question)
        question.answer.give(
            [f or (_part(question, n) if is_fetch else None) for n, f in enumerate(faults)]
        )

    def _fail(self, question: PendingQuery, reason: str) -> None:
        self._close(question)
        question.answer.fail(Unanswered(f"{question.sink}: {reason}"))

    def _close(self, question: PendingQuery) -> None:
        # The survey refers to the question, whose bytes must not wait for the collector.
        survey, question.survey = question.survey, None
        if survey:
            del self._open[survey.header.shipment]
            self._surveyor.withdraw(survey, question.sink)


def _part(question: PendingQuery, index: int) -> Part | str:
    """A piece is checked with its whole file, by whoever puts that together."""
    file, _, length = question.wanted[index]
    digest, part = (question.parts or {}).get(b"%d" % index, (b"", None))
    is_right = part and len(part[0]) == length and (length < file.size or digest == file.digest)
    return part if part and is_right else "damaged"


def _packet(key: SecretKey, wanted: Sequence[Wanted], header: Header) -> memoryview:
    sections, digest_name = [manifest.write_header(header)], header.digests().jar_name.encode()
    for file, offset, length in wanted:
        name = manifest.entry_name(header, file.path, file.kind)
        entry = Entry(name, file.path, file.kind, file.size, 0, 0, offset, length, file.digest)
        entry.attributes = ((VERSION, file.version.encode()),)
        sections.append(manifest.write_entry(entry, digest_name))
    return Manifest(b"".join(sections), key).hollow()
