"""A sink answers questions: what is damaged or missing, and for a fetch, the bytes themselves.

A question counts once, and only while the ledger has its plan open. So a replay does nothing.
The bytes go back as a shipment of one packet, whose entries are named by their numbers.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from bus.clock import Clock
from bus.keys import SecretKey
from bus.streams import Topic
from xfer.base.actions import Arrived, Emit, Post
from xfer.base.errors import EXPECTED, XferError, cause
from xfer.base.runner import Future, Runner
from xfer.base.timers import Timers
from xfer.formats.events import Checked, Checking, Planned, Released
from xfer.formats.packet.jar import Packet, PacketWriter
from xfer.formats.packet.manifest import Entry, Header
from xfer.formats.shipment_kinds import FETCH, ShipmentKind
from xfer.ledger.fold import Fact, Ledger, OpenShipment
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.origin.origin import Origin
from xfer.origin.originals import Original
from xfer.origin.ship.packing import BuiltPacket, Contents
from xfer.origin.ship.shipment import Order, Release
from xfer.repair.order_future import OrderFuture
from xfer.repair.read_back import Part, ReadBack, Verified
from xfer.repair.restore_detector import RestoreDetector
from xfer.sink.stores.directory.inbox import Inbox

_QUESTIONS_IN_LINE = 16
_ANSWERS_UNDER_WAY = 3
_ANSWER_LIFE_S = 3600.0  # Its asker may never come back to say that it has gone.
_SHORTEST_BEAT_S = 0.1


class _Answer:
    """The cargo of an answer."""

    def __init__(self, parts: dict[int, Part]) -> None:
        self._parts, self._size = parts, sum(len(payload) for payload, _ in parts.values())

    def originals(self) -> list[Original]:
        return []

    def payload_bytes(self, number: int) -> int:
        return self._size

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        writer = PacketWriter(header, self._size, len(self._parts), 8 * len(self._parts))
        for index, (data, attributes) in self._parts.items():
            name, size, digest = b"%d" % index, len(data), header.digests().of(data)
            payload = writer.place(name, size)
            payload[:] = data
            entry = Entry(name, name, "file", size, 0o600, 0, 0, size, digest, "", attributes)
            if not writer.add(entry, payload):
                raise XferError("the attributes do not fit a manifest")
        signed, jar = writer.finish(header, key)
        return BuiltPacket(header, signed, jar, Contents(signed.digest.hex(), 1, self._size))


class _Question(Struct, eq=False):
    known: OpenShipment
    checker: ReadBack | None = None  # While it is at work.
    beat: tuple[float, int] = (0.0, 0)  # When the asker last heard, and of how much effort.
    answer: Order | None = None


class QueryServer:
    def __init__(
        self,
        ledger: Ledger,
        place_for: Callable[[str, str], tuple[Inbox, PathOwnersIndex, bool] | None],
        restores: RestoreDetector,
        origin: Origin,
        clock: Clock,
        emit: Emit,
    ) -> None:
        """`place_for(origin, asker)` is None unless that asker may read that origin's files.

        Its last part says whether that origin was only invited.
        """
        self._ledger, self._place_for, self._restores = ledger, place_for, restores
        self._origin, self._shipper = origin, origin.child_shipper
        self._clock, self._emit, self._runner = clock, emit, Runner(emit)
        self._open: dict[str, _Question] = {}
        # One line for each asker and kind of question, so that none waits for another's.
        self._lines: dict[tuple[str, ShipmentKind], deque[tuple[_Question, Packet]]] = {}
        self._under_way: dict[Order, Future[None]] = {}  # Replies, each with when it is over.
        self._reply_ends: Timers[Order] = Timers()
        # By inbox, since each inbox is read back in a lane of its own.
        self._verified: defaultdict[Inbox, Verified] = defaultdict(dict)

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        known = self._ledger.shipments.get(packet.header.shipment)
        if not (known and self._ledger.node in known.plan.to and _agree(packet.header, known.plan)):
            arrived.done(False)
            return
        self._origin.when_recovered(lambda: None)  # Cancels the replies of an earlier process.
        name, key = known.plan.shipment, (known.topic.origin, known.kind)
        line = self._lines.get(key, deque())
        if name not in self._open and len(line) < _QUESTIONS_IN_LINE:
            self._open[name] = _Question(known)
            line.append((self._open[name], packet))
            if key not in self._lines:
                self._lines[key] = line
                self._runner.spawn(self._work_off(key))
        arrived.done(name in self._open)

    def on_fact(self, fact: Fact, query: OpenShipment) -> None:
        if isinstance(fact.event, Released):
            question = self._open.pop(query.plan.shipment, None)
            if question and question.answer:
                self._shipper.cancel(question.answer, "nobody waits for it")

    def tick(self) -> None:
        now_s = self._clock.now_s
        for question, _ in (line[0] for line in self._lines.values() if line):
            (said_at_s, effort), checker, known = question.beat, question.checker, question.known
            is_due = now_s >= said_at_s + max(known.plan.beat_ms / 1000, _SHORTEST_BEAT_S)
            if checker and checker.effort > effort and is_due:
                question.beat = (now_s, checker.effort)
                self._emit(Post(known.topic, [Checking(known.plan.shipment, checker.read_bytes)]))
        for order, over in list(self._under_way.items()):
            if over.is_done():
                del self._under_way[order]
                self._reply_ends.cancel(order)
                if answered := self._open.get(order.plan.answers):
                    answered.answer = None  # It holds the bytes.
        for order in self._reply_ends.take_due(now_s):
            self._shipper.cancel(order, "nobody has taken it")

    async def _work_off(self, key: tuple[str, ShipmentKind]) -> None:
        (asker, kind), line = key, self._lines[key]
        while line:
            question, packet = line[0]
            name = question.known.plan.shipment
            while kind == FETCH and len(sent := self._answers_to(asker)) >= _ANSWERS_UNDER_WAY:
                await sent[0]
            try:
                result = await self._answer(question, packet)
            except EXPECTED as error:
                result = Checked(name, cause(error))
            question.checker = None
            if name in self._open:
                self._emit(Post(question.known.topic, [result]))
            line.popleft()
        del self._lines[key]

    def _answers_to(self, asker: str) -> list[Future[None]]:
        to_it = (over for order, over in self._under_way.items() if asker in order.plan.to)
        return [over for over in to_it if not over.is_done()]

    async def _answer(self, question: _Question, packet: Packet) -> Checked:
        plan, asker = question.known.plan, question.known.topic.origin
        origin = plan.about or asker
        place = self._place_for(origin, asker)
        if place is None and origin == asker:
            raise XferError(f"it has no inbox for {asker}")
        if place is None:
            raise XferError(f"it does not list {asker} under `readers` of the inbox for {origin}")
        inbox, lane = place[0], place[0].lane("audit")
        # So that an audit does not end before the doubt that it should clear has come.
        looked: Future[None] = Future()
        self._restores.check(inbox, partial(looked.give, None))
        await looked
        entries, _ = await self._runner.work(lane, packet.verify)
        checker = question.checker = ReadBack(*place, origin, packet.header, self._verified[inbox])
        question.beat, steps = (self._clock.now_s, 0), checker.steps(entries)
        step = partial(next, steps, False)
        while plan.shipment in self._open and await self._runner.work(lane, step):
            pass
        if plan.shipment not in self._open:
            await self._runner.work(lane, steps.close)
        elif checker.parts:
            self._ship(question, checker.parts)
        return checker.result()

    def _ship(self, question: _Question, parts: dict[int, Part]) -> None:
        asked, asker, waiter = question.known.plan, question.known.topic.origin, OrderFuture()
        plan = Planned("", (asker,), asked.algorithm, answers=asked.shipment)
        topic = Topic(self._ledger.node, (asker,))
        order = question.answer = Order(waiter, waiter, topic, plan, _Answer(parts), Release(), 1)
        self._under_way[order] = waiter.over
        self._reply_ends.set(order, self._clock.now_s + _ANSWER_LIFE_S)
        self._shipper.ship(order)


def _agree(header: Header, plan: Planned) -> bool:
    """Only the header has been checked, and the answer is made from the plan."""
    return header.asks == plan.asks in ("audit", "fetch") and header.algorithm == plan.algorithm
