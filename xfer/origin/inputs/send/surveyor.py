"""Ask the sinks which originals of a batch they lack, judging by size and mtime.

The question is a hollow packet and the answer is an event, so it travels as everything else
does. An answer only spares work. It never counts toward a release.
"""

from collections.abc import Callable
from functools import partial

from msgspec import Struct, structs

from bus.clock import Clock
from bus.keys import SecretKey
from bus.names import Ids
from bus.streams import Topic
from xfer.base.actions import Emit, Passed, Post, Work
from xfer.formats.events import Dropped, OfShipment, Planned, Released, Surveyed, Waiting
from xfer.formats.packet.manifest import Header, header_of
from xfer.formats.packet.survey import Look, write_survey
from xfer.ledger.fold import Fact
from xfer.origin.ship.packing import ShipmentSettings
from xfer.transport.spool.queues import Queues

_FIRST_PATIENCE_S = 2.0
_QUESTION_PATIENCE_S = 8.0  # For one that has the sink read files.
_LONGEST_PATIENCE_S = 60.0


class Survey(Struct, eq=False):
    header: Header
    on_answer: Callable[[str, Surveyed | Waiting], None]
    # For each sink yet to answer: when to ask again, or None while the question is in its queue.
    due_s: dict[str, float | None]
    packet: memoryview | None = None
    needs_release: bool = False  # It has a plan, or a relay may still hold it.
    patience_s: float = _FIRST_PATIENCE_S


class Surveyor:
    def __init__(self, key: SecretKey, queues: Queues, clock: Clock, ids: Ids, emit: Emit) -> None:
        self._key, self._queues = key, queues
        self._clock, self._ids, self._emit = clock, ids, emit
        self._open: dict[str, Survey] = {}

    def ask(
        self,
        terms: ShipmentSettings,
        sinks: tuple[str, ...],
        looks: Callable[[], list[Look]],
        on_answer: Callable[[str, Surveyed | Waiting], None],
    ) -> Survey:
        plan = Planned("", sinks, terms.algorithm, priority=9)
        return self.pose(
            plan,
            terms.topic,
            lambda header: write_survey(header, self._key, looks()),
            on_answer,
        )

    def pose(
        self,
        plan: Planned,
        topic: Topic,
        make: Callable[[Header], memoryview],
        on_answer: Callable[[str, Surveyed | Waiting], None],
    ) -> Survey:
        """If the plan `asks` something, it is logged, and stays open until it is withdrawn."""
        plan = structs.replace(plan, shipment=f"{topic.origin}/{self._ids.next()}")
        header = structs.replace(header_of(plan, topic, self._key.public), purpose="survey")
        survey = self._open[header.shipment] = Survey(header, on_answer, dict.fromkeys(plan.to))
        if plan.asks:
            survey.needs_release, survey.patience_s = True, _QUESTION_PATIENCE_S
            self._emit(Post(topic, [plan]))

        def made(packet: memoryview) -> None:
            survey.packet = packet
            if survey.due_s:
                self._queues.add(header, list(survey.due_s), packet, is_hollow=True)

        def after_the_log(packet: memoryview) -> None:
            """Relays learn the origin's key and the way back from its events."""
            self._emit(Post(topic, then=partial(made, packet)))

        self._emit(Work("read", partial(make, header), after_the_log))
        return survey

    def withdraw(self, survey: Survey, sink: str) -> None:
        survey.due_s.pop(sink, None)
        self._queues.release(f"{survey.header.shipment}/{sink}")
        if survey.due_s or survey.header.shipment not in self._open:
            return
        if self._open.pop(survey.header.shipment).needs_release:
            released = Released(survey.header.shipment)
            self._emit(Post(survey.header.bus_topic(), [released]))

    def disturbed(self, sink: str) -> None:
        for survey in self._open.values():
            if (due_s := survey.due_s.get(sink)) is not None:
                survey.due_s[sink] = min(due_s, self._clock.now_s + _FIRST_PATIENCE_S)

    def tick(self) -> None:
        for survey in self._open.values():
            due = [
                s for s, at in survey.due_s.items() if at is not None and at <= self._clock.now_s
            ]
            if due and survey.packet is not None:
                survey.due_s |= dict.fromkeys(due)
                survey.patience_s = min(2 * survey.patience_s, _LONGEST_PATIENCE_S)
                self._queues.add(survey.header, due, survey.packet, is_hollow=True)

    def on_passed(self, passed: Passed) -> None:
        survey = self._open.get(passed.shipment)
        if survey and passed.sink in survey.due_s:
            survey.due_s[passed.sink] = self._clock.now_s + survey.patience_s
            survey.needs_release |= passed.via not in (None, passed.sink)

    def on_fact(self, fact: Fact) -> None:
        event = fact.event
        survey = self._open.get(event.shipment) if isinstance(event, OfShipment) else None
        if survey and isinstance(event, Dropped) and event.sink in survey.due_s:
            survey.on_answer(event.sink, Waiting(event.shipment, f"{fact.author}: {event.reason}"))
        elif survey and fact.author in survey.due_s and isinstance(fact.event, Surveyed | Waiting):
            if isinstance(fact.event, Surveyed):
                self.withdraw(survey, fact.author)
            survey.on_answer(fact.author, fact.event)
