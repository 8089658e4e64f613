"""Send the queries of an audit or a fetch to sinks, and take from them only what was asked for.

A query is a shipment of one hollow packet, and is released as soon as it has its answer. The sink
answers with a `checked` event, and for a fetch also with a reply that carries the bytes.
"""

from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct

from bus.clock import Clock
from bus.keys import SecretKey
from bus.signed_streams import Topic
from xfer.base.actions import Arrived, Emit, Post, Work
from xfer.base.coroutine_runner import Future
from xfer.base.errors import XferError
from xfer.base.ranges import Ranges
from xfer.base.units import format_duration
from xfer.formats import events
from xfer.formats.events import FAULTS, Asked, Checked, Planned
from xfer.formats.packet import manifest
from xfer.formats.packet.jar import PAYLOAD_BYTES, Manifest, Packet
from xfer.formats.packet.manifest import Entry, Header
from xfer.formats.shipment_kinds import FETCH, Reply, kind_of
from xfer.ledger.fold import Fact, Ledger, OpenShipment
from xfer.ledger.indexes.shipped_files import ShippedFile
from xfer.origin.inputs.send.sink_survey import Survey
from xfer.origin.origin import Origin
from xfer.repair.read_back import VERSION, Part
from xfer.sink import receipts

# For each part that a query asks for: its file, offset and length.
Wanted = list[tuple[ShippedFile, int, int]]
# For each wanted part: its fault if it has one, and else its bytes, or None in an audit.
Answer = list[str | Part | None]

FAULT_TEXTS = {
    "missing": "does not have it",
    "damaged": "has only a damaged copy",
    "unreadable": "cannot read it",
    "newer": "has a newer version in its place",
}
_BEATS = 4  # How often a sink is to report progress within one timeout.
_LONGEST_BEAT_S = 15.0
_NO_WAY_BACK = (
    "it has sent the data, which does not arrive. If the link is slow, raise --timeout. "
    "Else give each relay a [peers.{0}] with the `via` that leads here"
)


class Unanswered(XferError):
    """The sink cannot be asked at present, about any file."""


class PendingQuery(Struct, eq=False):
    """A query that waits for its answer."""

    client: object
    topic: Topic
    plan: Planned
    wanted: Wanted
    timeout_s: float
    answer: Future[Answer]
    heard_at_s: float
    survey: Survey | None = None
    checked: Checked | None = None
    # The reply's parts by name, each with its digest.
    parts: dict[bytes, tuple[bytes, Part]] | None = None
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
    """Owns this node's open queries, and is the `Receiver` of the replies to them."""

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
        self._topic_of, self._clock, self._emit = origin.topic_of, clock, emit
        self._open: dict[str, PendingQuery] = {}

    def ask(
        self, client: object, sink: str, asks: str, about: str, wanted: Wanted, timeout_s: float
    ) -> Future[Answer]:
        """Send a query. All the wanted files must have digests of one algorithm."""
        beat_ms = int(1000 * min(timeout_s / _BEATS, _LONGEST_BEAT_S))
        algorithm, topic = wanted[0][0].shipped.plan.algorithm, self._topic_of((sink,))
        plan = Planned("", (sink,), algorithm, priority=9, asks=asks, about=about, beat_ms=beat_ms)
        query = PendingQuery(client, topic, plan, wanted, timeout_s, Future(), self._clock.now_s)
        self._pose(query)
        return query.answer

    def of(self, client: object) -> list[PendingQuery]:
        return [query for query in self._open.values() if query.client is client]

    def forget(self, client: object) -> None:
        for query in self.of(client):
            self._close(query)

    def trouble(self, query: PendingQuery) -> str:
        return query.trouble or self._troubles.get(query.sink, ("",))[0]

    def tick(self) -> None:
        for query in list(self._open.values()):
            received = self._received_toward(query.sink) if query.checked else 0
            if received != query.received_bytes:  # One packet may take longer than the timeout.
                query.received_bytes, query.heard_at_s = received, self._clock.now_s
            reason, is_final = self._troubles.get(query.sink, ("", False))
            if is_final:
                self._fail(query, reason)
            elif self._clock.now_s >= query.heard_at_s + query.timeout_s:
                silence = _NO_WAY_BACK if query.checked else "it does not answer"
                reason = self.trouble(query) or silence.format(self._ledger.node)
                waited = format_duration(query.timeout_s)
                self._fail(query, f"no progress for {waited}: {reason}")

    def _heard_from(self, sink: str) -> None:
        """A sink takes our queries in turn, so progress on one is progress on all."""
        for query in self._open.values():
            if query.sink == sink:
                query.heard_at_s, query.trouble = self._clock.now_s, ""

    def on_word(self, fact: Fact) -> None:
        """Hear an event on one of our own topics, which may be a sink's word on a query."""
        event = fact.event
        query = self._open.get(event.shipment) if isinstance(event, events.OfShipment) else None
        if query is None or fact.author != query.sink:
            return
        # The sink refused the id as too low. Our counter has since moved past the sink's.
        if isinstance(event, events.Unknown):
            self._close(query)
            self._pose(query)
        elif isinstance(event, events.Checking):
            query.read_bytes = event.read_bytes
            self._heard_from(query.sink)
        elif isinstance(event, Checked) and event.refusal:
            self._fail(query, event.refusal)
        elif isinstance(event, Checked):
            query.checked = event
            self._heard_from(query.sink)
            self._conclude(query)

    def on_fact(self, fact: Fact, reply: OpenShipment) -> None:
        """Refuse a reply that no open fetch waits for, and answer `asked` about any other."""
        event, query = fact.event, self._query_for(reply)
        asked = event if isinstance(event, Asked) and event.sink == self._ledger.node else None
        if query is None and self._ledger.node not in reply.receipts:
            if asked or isinstance(event, Planned):
                refusal = receipts.for_refusal(reply.plan.shipment, Ranges([0]))
                self._emit(Post(reply.topic, [refusal]))
        elif asked:
            held = asked.packets if query and query.is_unpacking else Ranges()
            self._emit(receipts.answer(self._ledger, reply, asked, held))

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        header = packet.header
        reply = self._ledger.shipments[header.shipment]  # Only an open plan marks it as a reply.
        if self._ledger.node not in reply.plan.to:
            arrived.done(False)
            return
        query = self._query_for(reply)
        is_right = query and header.algorithm == query.plan.algorithm and header.packets == 1
        if query is None or not is_right or query.is_unpacking or packet.is_hollow:
            arrived.done(query is None or query.is_unpacking)
            return

        def verified(result: tuple[list[Entry], list[memoryview]] | Exception) -> None:
            query.is_unpacking = not isinstance(result, Exception)
            arrived.done(query.is_unpacking)
            if isinstance(result, Exception):
                query.trouble = f"a packet from {arrived.via} is damaged: {result}"
                return
            pairs = zip(*result, strict=True)
            query.parts = {e.path: (e.digest, (data, e.attributes)) for e, data in pairs}
            receipt = receipts.for_child_or_reply(header.shipment, packet.manifest.digest.hex())
            self._emit(Post(reply.topic, [receipt]))
            self._heard_from(query.sink)
            self._conclude(query)

        query.is_unpacking = True
        self._emit(Work("write", packet.verify, verified, verified))

    def _query_for(self, reply: OpenShipment) -> PendingQuery | None:
        query = self._open.get(reply.kind.query) if isinstance(reply.kind, Reply) else None
        is_asked = query and query.is_fetch and query.sink == reply.topic.origin
        return query if is_asked else None

    def _pose(self, query: PendingQuery) -> None:
        def on_answer(_: str, said: events.Surveyed | events.Waiting) -> None:
            if isinstance(said, events.Waiting):
                query.trouble = said.reason

        make = partial(_packet, self._key, query.wanted)
        query.survey = self._surveyor.pose(query.plan, query.topic, make, on_answer)
        self._open[query.survey.header.shipment] = query

    def _conclude(self, query: PendingQuery) -> None:
        checked, is_fetch = query.checked, query.is_fetch
        if checked is None:
            return
        found = dict(zip(FAULTS, checked.faults(), strict=True))
        faults = [
            next((fault for fault, files in found.items() if index in files), None)
            for index in range(len(query.wanted))
        ]
        if is_fetch and query.parts is None and not all(faults):
            return
        self._close(query)
        parts = [_part(query, index) if is_fetch else None for index in range(len(faults))]
        query.answer.give([fault or part for fault, part in zip(faults, parts, strict=True)])

    def _fail(self, query: PendingQuery, reason: str) -> None:
        self._close(query)
        query.answer.fail(Unanswered(f"{query.sink}: {reason}"))

    def _close(self, query: PendingQuery) -> None:
        # The survey refers back to the query. Breaking that cycle frees the query's bytes at once.
        survey, query.survey = query.survey, None
        if survey:
            del self._open[survey.header.shipment]
            self._surveyor.withdraw(survey, query.sink)


def whole(files: Iterable[ShippedFile]) -> Wanted:
    return [(file, 0, file.size) for file in files]


def piece(file: ShippedFile, number: int) -> Wanted:
    offset = number * PAYLOAD_BYTES
    return [(file, offset, min(PAYLOAD_BYTES, file.size - offset))]


def pieces_in(file: ShippedFile) -> int:
    return -(-file.size // PAYLOAD_BYTES)


def _part(query: PendingQuery, index: int) -> Part | str:
    """The fetched bytes, or "damaged". A piece is checked later, with its whole file."""
    file, _, length = query.wanted[index]
    digest, part = (query.parts or {}).get(b"%d" % index, (b"", None))
    is_right = part and len(part[0]) == length and (length < file.size or digest == file.digest)
    return part if part and is_right else "damaged"


def _packet(key: SecretKey, wanted: Wanted, header: Header) -> memoryview:
    """The query's hollow packet, whose manifest lists the wanted parts."""
    sections, digest_name = [manifest.write_header(header)], header.digests().jar_name.encode()
    for file, offset, length in wanted:
        name = manifest.entry_name(header, file.path, file.kind)
        entry = Entry(name, file.path, file.kind, file.size, 0, 0, offset, length, file.digest)
        entry.attributes = ((VERSION, file.version.encode()),)
        sections.append(manifest.write_entry(entry, digest_name))
    return Manifest(b"".join(sections), key).hollow()
