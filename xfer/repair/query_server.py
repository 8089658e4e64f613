"""Answer queries at a sink: say which files are damaged or missing, and for a fetch send the bytes.

A query counts once, and only while the ledger has its plan open, so a replayed packet does nothing.
The bytes go back in a reply: a shipment of one packet, whose entries are named by their numbers.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from bus.clock import Clock
from bus.keys import SecretKey
from bus.signed_streams import Topic
from bus.timers import Timers
from xfer.base.actions import Arrived, Emit, Post
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import EXPECTED, XferError, cause
from xfer.formats.events import Checked, Checking, Planned, Released
from xfer.formats.packet.jar import Packet, PacketWriter
from xfer.formats.packet.manifest import Entry, Header
from xfer.formats.shipment_kinds import FETCH, ShipmentKind
from xfer.ledger.fold import Fact, Ledger, OpenShipment
from xfer.origin.origin import Origin
from xfer.origin.ship.packing import BuiltPacket, Contents, Packer
from xfer.origin.ship.shipment import Order, Release
from xfer.repair.order_future import OrderFuture
from xfer.repair.read_back import InboxAccess, Part, ReadBack, Verified
from xfer.repair.restore_detector import RestoreDetector
from xfer.sink.stores.directory.inbox import Inbox

_MOST_QUEUED = 16
_MOST_REPLIES_UNDER_WAY = 3
_REPLY_LIFE_S = 3600.0  # A reply is given up after this long, since its asker may never come back.
_SHORTEST_BEAT_S = 0.1


class _ReplyPacker(Packer):
    """Makes the one packet of a reply."""

    def __init__(self, parts: dict[int, Part]) -> None:
        self._parts, self._size = parts, sum(len(payload) for payload, _ in parts.values())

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


class _Query(Struct, eq=False):
    known: OpenShipment
    read_back: ReadBack | None = None  # Set while the files are being read.
    # When progress was last reported, and the read-back's effort at that time.
    beat: tuple[float, int] = (0.0, 0)
    reply: Order | None = None


class QueryServer:
    """The `Receiver` of queries. It owns those that wait, and the replies under way."""

    def __init__(
        self,
        ledger: Ledger,
        access_for: Callable[[str, str], InboxAccess | None],
        restores: RestoreDetector,
        origin: Origin,
        clock: Clock,
        emit: Emit,
    ) -> None:
        """`access_for(origin, asker)` is None unless that asker may read that origin's files."""
        self._ledger, self._access_for, self._restores = ledger, access_for, restores
        self._origin, self._shipper = origin, origin.child_shipper
        self._clock, self._emit, self._runner = clock, emit, Runner(emit)
        self._open: dict[str, _Query] = {}
        # Each asker has a queue for each kind of query, so that none waits for another's.
        self._queues: dict[tuple[str, ShipmentKind], deque[tuple[_Query, Packet]]] = {}
        # The replies under way, each with the future of its end.
        self._under_way: dict[Order, Future[None]] = {}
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
        queue = self._queues.get(key, deque())
        if name not in self._open and len(queue) < _MOST_QUEUED:
            self._open[name] = _Query(known)
            queue.append((self._open[name], packet))
            if key not in self._queues:
                self._queues[key] = queue
                self._runner.spawn(self._answer_in_turn(key))
        arrived.done(name in self._open)

    def on_fact(self, fact: Fact, known: OpenShipment) -> None:
        if isinstance(fact.event, Released):
            query = self._open.pop(known.plan.shipment, None)
            if query and query.reply:
                self._shipper.cancel(query.reply, "nobody waits for it")

    def tick(self) -> None:
        now_s = self._clock.now_s
        for query, _ in (queue[0] for queue in self._queues.values() if queue):
            (said_at_s, effort), read_back, known = query.beat, query.read_back, query.known
            is_due = now_s >= said_at_s + max(known.plan.beat_ms / 1000, _SHORTEST_BEAT_S)
            if read_back and read_back.effort > effort and is_due:
                query.beat = (now_s, read_back.effort)
                self._emit(Post(known.topic, [Checking(known.plan.shipment, read_back.read_bytes)]))
        for order, over in list(self._under_way.items()):
            if over.is_done():
                del self._under_way[order]
                self._reply_ends.cancel(order)
                if answered := self._open.get(order.plan.answers):
                    answered.reply = None  # This frees the reply's bytes.
        for order in self._reply_ends.take_due(now_s):
            self._shipper.cancel(order, "nobody has taken it")

    async def _answer_in_turn(self, key: tuple[str, ShipmentKind]) -> None:
        (asker, kind), queue = key, self._queues[key]
        while queue:
            query, packet = queue[0]
            name = query.known.plan.shipment
            while kind == FETCH and len(sent := self._replies_to(asker)) >= _MOST_REPLIES_UNDER_WAY:
                await sent[0]
            try:
                result = await self._answer(query, packet)
            except EXPECTED as error:
                result = Checked(name, cause(error))
            query.read_back = None
            if name in self._open:
                self._emit(Post(query.known.topic, [result]))
            queue.popleft()
        del self._queues[key]

    def _replies_to(self, asker: str) -> list[Future[None]]:
        to_it = (over for order, over in self._under_way.items() if asker in order.plan.to)
        return [over for over in to_it if not over.is_done()]

    async def _answer(self, query: _Query, packet: Packet) -> Checked:
        plan, asker = query.known.plan, query.known.topic.origin
        origin = plan.about or asker
        access = self._access_for(origin, asker)
        if access is None and origin == asker:
            raise XferError(f"it has no inbox for {asker}")
        if access is None:
            raise XferError(f"it does not list {asker} under `readers` of the inbox for {origin}")
        inbox, lane = access.inbox, access.inbox.lane("audit")
        # Check for a restore first, so that the asker hears of one before its audit ends. Otherwise
        # the audit could not clear it.
        checked: Future[None] = Future()
        self._restores.check(inbox, partial(checked.give, None))
        await checked
        entries, _ = await self._runner.work(lane, packet.verify)
        read_back = query.read_back = ReadBack(access, origin, packet.header, self._verified[inbox])
        query.beat, steps = (self._clock.now_s, 0), read_back.steps(entries)
        step = partial(next, steps, False)
        while plan.shipment in self._open and await self._runner.work(lane, step):
            pass
        if plan.shipment not in self._open:
            await self._runner.work(lane, steps.close)
        elif read_back.parts:
            self._ship(query, read_back.parts)
        return read_back.result()

    def _ship(self, query: _Query, parts: dict[int, Part]) -> None:
        asked, asker, waiter = query.known.plan, query.known.topic.origin, OrderFuture()
        plan = Planned("", (asker,), asked.algorithm, answers=asked.shipment)
        topic = Topic(self._ledger.node, (asker,))
        order = query.reply = Order(waiter, waiter, topic, plan, _ReplyPacker(parts), Release(), 1)
        self._under_way[order] = waiter.over
        self._reply_ends.set(order, self._clock.now_s + _REPLY_LIFE_S)
        self._shipper.ship(order)


def _agree(header: Header, plan: Planned) -> bool:
    """Only the header was validated, and the reply is made from the plan, so they must agree."""
    return header.asks == plan.asks in ("audit", "fetch") and header.algorithm == plan.algorithm
