"""Turn orders into shipments, keep each sink's queue a bounded way ahead, and release.

The order of things: the plan is synced before a packet is queued, and the release is synced
before an original is touched. Deleting starts only when the bus hands our own release back.
"""

from functools import partial

from msgspec import structs

from bus.clock import Clock
from bus.keys import SecretKey
from bus.names import Ids
from xfer import events
from xfer.actions import Emit, Passed, Post, Work
from xfer.events import Asked, Changed, Failed, Planned, Released
from xfer.ledger.fold import Fact
from xfer.packet.digests import ALGORITHMS
from xfer.ranges import Ranges
from xfer.source import packing
from xfer.source.freeing import Freed, Freer
from xfer.source.leftovers import Leftovers, fingerprint_text
from xfer.source.originals import Original, advice
from xfer.source.packing import HasChanged, Made
from xfer.source.shipment import Leg, Order, Outcome, Shipment
from xfer.spool.queues import Queues

_AHEAD_BYTES = 96 << 20  # Shared among the sinks, down to a third each.
_LEAST_WEIGHT = 1 << 20  # So that the bound on bytes bounds the number of packets too.


class _Sink:
    def __init__(self) -> None:
        self.legs: dict[Shipment, Leg] = {}
        self.wanting: dict[Shipment, None] = {}
        self.ahead_bytes = 0
        self.making = 0


class Shipper:
    def __init__(
        self,
        name: str,
        key: SecretKey,
        queues: Queues,
        leftovers: Leftovers,
        clock: Clock,
        ids: Ids,
        emit: Emit,
    ) -> None:
        self._name, self._key, self._queues, self._leftovers = name, key, queues, leftovers
        self._clock, self._ids, self._emit = clock, ids, emit
        self._sinks: dict[str, _Sink] = {}
        self._planned: dict[str, Shipment] = {}
        self._freer = Freer()

    def ship(self, order: Order) -> None:
        shipment = Shipment(order)
        for sink in order.sinks:
            shipment.legs[sink] = leg = Leg(packing.packet_count(order.originals))
            state = self._sinks.setdefault(sink, _Sink())
            state.legs[shipment], state.wanting[shipment] = leg, None

    def is_reading_for(self, sink: str) -> bool:
        return sink in self._sinks and self._sinks[sink].making > 0

    def give_up(self, sink: str) -> None:
        for shipment in list(self._sinks.get(sink, _Sink()).legs):
            shipment.given_up.append(sink)
            self._end_leg(shipment, sink, [], 0)
            self._close_if_answered(shipment)

    def link_up(self, sink: str) -> None:
        """The sink may have restarted, and lost what it had taken."""
        for leg in self._sinks.get(sink, _Sink()).legs.values():
            if leg.may_have_lost():
                leg.ask_at_s = self._clock.now_s

    def tick(self) -> None:
        for shipment in self._planned.values():
            for sink, leg in shipment.legs.items():
                if leg.ask_at_s is not None and leg.ask_at_s <= self._clock.now_s:
                    self._ask(shipment, sink)

    def pump(self) -> None:
        for state in self._sinks.values():
            while state.wanting and self._has_room(state):
                shipment = next(iter(state.wanting))
                if not shipment.name:
                    self._plan(shipment)
                leg = state.legs[shipment]
                if leg.todo and not leg.is_paused:
                    self._make(shipment, leg.todo.first())
                else:
                    del state.wanting[shipment]

    def on_passed(self, passed: Passed) -> None:
        shipment = self._planned.get(passed.shipment)
        leg = shipment.legs.get(passed.sink) if shipment else None
        if shipment and shipment.packer and leg and passed.number in leg.out:
            self._sinks[passed.sink].ahead_bytes -= leg.out[passed.number]
            if leg.passed(passed.number, passed.kept, self._clock.now_s):
                size = shipment.packer.payload_bytes(passed.number)
                shipment.order.observer.progressed(passed.sink, size)

    def on_fact(self, fact: Fact) -> None:
        shipment = self._planned.get(fact.event.shipment)
        if shipment is None:
            return
        if isinstance(fact.event, Released):
            self._free(shipment, fact.event.delete)
        elif fact.author in shipment.legs:
            self._on_answer(shipment, fact.author, fact.event)

    def _on_answer(self, shipment: Shipment, sink: str, event: events.Event) -> None:
        leg, observer = shipment.legs[sink], shipment.order.observer
        assert shipment.packer is not None
        match event:
            case events.Holds(_, packets):
                if spared := leg.on_holds(packets):
                    observer.progressed(sink, sum(map(shipment.packer.payload_bytes, spared)))
                self._sinks[sink].wanting[shipment] = None
            case events.Rechecked(_, _, bad):
                leg.lost(bad)
                observer.progressed(sink, 0)
                self._sinks[sink].wanting[shipment] = None
            case events.Waiting(_, reason):
                leg.pause(self._clock.now_s)
                observer.troubled(sink, reason)
            case events.Refused(_, index, _, reason) if index < len(shipment.order.originals):
                shipment.refusals[sink, index] = reason
            case events.Displaced():
                observer.displaced(sink, event)
            case events.Receipt():
                delivered, had, failures = shipment.on_receipt(sink, event)
                for failure in failures:
                    observer.failed(failure)
                observer.progressed(sink, 0)
                self._end_leg(shipment, sink, delivered, had)
                self._close_if_answered(shipment)

    def _has_room(self, sink: _Sink) -> bool:
        return sink.ahead_bytes < _AHEAD_BYTES // min(len(self._sinks), 3)

    def _plan(self, shipment: Shipment) -> None:
        order, first = shipment.order, shipment.order.originals[0]
        shipment.name = name = f"{self._name}/{self._ids.next()}"
        header = order.terms.header(self._key, name, order.sinks, order.originals)
        shipment.packer = packing.packer(header, self._key, order.originals)
        self._planned[name] = shipment
        packets = shipment.packer.header.packets
        plan = Planned(name, order.sinks, header.algorithm, packets, order.compare_at)
        if packets > 1:
            version = fingerprint_text(first.status)
            plan = structs.replace(plan, path=first.path, source=first.source, fingerprint=version)
            plan = structs.replace(plan, resumes=self._leftovers.resumed_by(plan))
        self._emit(Post(order.terms.topic, [plan]))
        for sink in order.send_to if plan.resumes else ():
            if sink in shipment.legs:
                shipment.legs[sink].is_paused = True
                self._ask(shipment, sink)

    def _ask(self, shipment: Shipment, sink: str) -> None:
        shipment.legs[sink].ask(self._clock.now_s)
        self._emit(Post(shipment.order.terms.topic, [Asked(shipment.name, sink)]))

    def _make(self, shipment: Shipment, number: int) -> None:
        """Read a packet once, for every sink that has room for it."""
        assert shipment.packer is not None
        weight = max(shipment.packer.payload_bytes(number), _LEAST_WEIGHT)
        sinks = [
            sink
            for sink, leg in shipment.legs.items()
            if leg.wants(number) and self._has_room(self._sinks[sink])
        ]
        for sink in sinks:
            shipment.legs[sink].start(number, weight)
            self._sinks[sink].ahead_bytes += weight
            self._sinks[sink].making += 1
        make = partial(shipment.packer.make, number, self._clock.utc_us)
        made = partial(self._on_made, shipment, sinks)
        self._emit(Work("read", make, made, made))

    def _on_made(self, shipment: Shipment, sinks: list[str], made: Made | Exception) -> None:
        for sink in sinks:
            self._sinks[sink].making -= 1
        if shipment.is_closed:
            return
        if isinstance(made, Exception):
            self._cancel(shipment, made)
            return
        topic, contents = shipment.order.terms.topic, made.contents
        if contents:
            shipment.contents = contents
            for failure in contents.failed:
                shipment.order.observer.failed(failure)
            self._emit(Post(topic, [*contents.failed, *_changes(contents.changed)], contents.lines))
            if not contents.readings:
                self._close(shipment, "none of its files could be read")
                return
        self._emit(Post(topic, then=partial(self._enqueue, shipment, sinks, made)))

    def _enqueue(self, shipment: Shipment, sinks: list[str], made: Made) -> None:
        live = [sink for sink in sinks if sink in shipment.legs]
        full = [sink for sink in live if sink in shipment.order.send_to and not made.is_hole]
        if full:
            self._queues.add(made.header, full, made.jar)
        if hollow := [sink for sink in live if sink not in full]:
            self._queues.add(made.header, hollow, made.manifest.hollow())

    def _cancel(self, shipment: Shipment, error: Exception) -> None:
        originals, topic = shipment.originals(), shipment.order.terms.topic
        if isinstance(error, HasChanged):
            shipment.voided = originals
            self._emit(Post(topic, _changes(originals) if len(originals) == 1 else []))
        else:
            failures = [original.failed(advice(error)) for original in originals]
            for failure in failures:
                shipment.order.observer.failed(failure)
            self._emit(Post(topic, failures))
        self._close(shipment, advice(error))

    def _end_leg(self, shipment: Shipment, sink: str, delivered: list[Original], had: int) -> None:
        state = self._sinks[sink]
        state.ahead_bytes -= sum(shipment.legs.pop(sink).out.values())
        state.wanting.pop(shipment, None)
        del state.legs[shipment]
        if shipment.name:
            self._queues.release(f"{shipment.name}/{sink}")
        shipment.order.client.answered(shipment.order, sink, delivered, had)

    def _close_if_answered(self, shipment: Shipment) -> None:
        if shipment.legs:
            return
        if not shipment.given_up:
            self._close(shipment)
        elif shipment.packer and shipment.packer.header.packets == 1:
            self._close(shipment, f"gave up on {', '.join(shipment.given_up)}")
        else:  # Never planned, or left open so that the sink keeps its pieces for the next send.
            shipment.is_closed = True
            self._finish(shipment, shipment.outcome())

    def _close(self, shipment: Shipment, cancelled: str = "") -> None:
        shipment.is_closed = True
        for sink in list(shipment.legs):
            self._end_leg(shipment, sink, [], 0)
        delete = Ranges() if cancelled else shipment.deletable()
        self._emit(Post(shipment.order.terms.topic, [Released(shipment.name, delete, cancelled)]))

    def _free(self, shipment: Shipment, delete: Ranges) -> None:
        outcome, order = shipment.outcome(), shipment.order
        if not delete or shipment.contents is None:
            self._finish(shipment, outcome)
            return
        readings = {index: shipment.contents.readings[index] for index in delete}

        def freed(result: Freed) -> None:
            outcome.deleted = [readings[index].original for index in result.deleted.files]
            outcome.changed += [readings[kept.index].original for kept in result.changed]
            for kept in result.kept:
                path = readings[kept.index].original.path
                reason = f"delivered, but not deleted: {kept.reason}"
                order.observer.failed(Failed(path, kept.source, reason))
            self._emit(Post(order.terms.topic, [*result.changed, *result.kept, result.deleted]))
            self._finish(shipment, outcome)

        algorithm = ALGORITHMS[order.terms.algorithm]
        self._emit(
            Work("free", partial(self._freer.free, shipment.name, algorithm, readings), freed)
        )

    def _finish(self, shipment: Shipment, outcome: Outcome) -> None:
        self._planned.pop(shipment.name, None)
        shipment.order.client.closed(shipment.order, outcome)


def _changes(originals: list[Original]) -> list[Changed]:
    return [Changed(original.path, original.source) for original in originals]
