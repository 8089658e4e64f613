"""Ask the sinks which originals of a batch they lack, judging by size and mtime.

The question is a hollow packet and the answer is an event, so a survey travels by any route. An
answer only spares work: it never counts toward a release. Audits ask their questions the same way.
"""

from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct, structs

from bus.backoff import Backoff
from bus.clock import Clock
from bus.keys import SecretKey
from bus.names import Ids
from bus.signed_streams import Topic
from bus.timers import Timers
from xfer.base.actions import Emit, Passed, Post, Work
from xfer.base.worker_lanes import Lane
from xfer.formats.events import Dropped, OfShipment, Planned, Released, Surveyed, Waiting
from xfer.formats.packet.manifest import Header, header_of
from xfer.formats.packet.survey_packet import Look, write_survey
from xfer.formats.shipment_kinds import Query, kind_of
from xfer.ledger.fold import Fact
from xfer.origin.ship.packing import ShipmentSettings
from xfer.transport.spool.queues import Queues

_SURVEY_BACKOFF = Backoff(2.0, 60.0)
_QUERY_BACKOFF = Backoff(8.0, 60.0)  # A query takes longer, because it has the sink read files.

OnAnswer = Callable[[str, Surveyed | Waiting], None]  # With the sink's name.
_MakeJar = Callable[[Header], memoryview]


class Survey(Struct, eq=False):
    """One question to some sinks."""

    header: Header
    on_answer: OnAnswer
    unanswered: dict[str, int]  # For each sink yet to answer: how often the packet has left for it.
    backoff: Backoff = _SURVEY_BACKOFF
    packet: memoryview = memoryview(b"")
    needs_release: bool = False  # It has a plan in the log, or a relay may still hold its packet.


class Surveyor:
    """Owns this origin's open surveys, and repeats each until its sinks answer."""

    def __init__(
        self, key: SecretKey, queues: Queues, *, clock: Clock, ids: Ids, emit: Emit
    ) -> None:
        self._key, self._queues = key, queues
        self._clock, self._ids, self._emit = clock, ids, emit
        self._open: dict[str, Survey] = {}
        # By survey and sink: when to ask again. None runs while the packet is in the sink's queue.
        self._timers: Timers[tuple[str, str]] = Timers()

    def ask(
        self,
        settings: ShipmentSettings,
        sinks: tuple[str, ...],
        *,
        entries: Iterable[Look],
        on_answer: OnAnswer,
    ) -> Survey:
        """Survey the files that `entries` lists. A worker iterates over it, so it may be lazy."""

        def make(header: Header) -> memoryview:
            return write_survey(header, self._key, list(entries))

        plan = Planned("", sinks, settings.algorithm, priority=9)
        return self.pose(plan, settings.topic, make=make, on_answer=on_answer, lane=settings.lane)

    def pose(
        self, plan: Planned, topic: Topic, make: _MakeJar, on_answer: OnAnswer, lane: Lane = "read"
    ) -> Survey:
        """Send the packet that `make` returns. A query's plan stays open until it is withdrawn."""
        plan = structs.replace(plan, shipment=f"{topic.origin}/{self._ids.next()}")
        header = structs.replace(header_of(plan, topic, self._key.public), purpose="survey")
        survey = self._open[header.shipment] = Survey(header, on_answer, dict.fromkeys(plan.to, 0))
        if isinstance(kind_of(plan), Query):
            survey.needs_release, survey.backoff = True, _QUERY_BACKOFF
            self._emit(Post(topic, [plan]))

        def made(packet: memoryview) -> None:
            survey.packet = packet
            # Our events go first, since relays learn our key and the way back from them.
            self._emit(Post(topic, then=lambda: self._enqueue(survey, list(survey.unanswered))))

        self._emit(Work(lane, partial(make, header), made))
        return survey

    def withdraw(self, survey: Survey, sink: str) -> None:
        """Stop asking the sink. The survey closes with its last sink."""
        name = survey.header.shipment
        survey.unanswered.pop(sink, None)
        self._timers.cancel((name, sink))
        self._queues.release(f"{name}/{sink}")
        if survey.unanswered or name not in self._open:
            return
        if self._open.pop(name).needs_release:
            self._emit(Post(survey.header.bus_topic(), [Released(name)]))

    def disturbed(self, sink: str) -> None:
        """Something on the way to the sink has restarted or been cut off, so ask again soon."""
        soon_s = self._clock.now_s + _SURVEY_BACKOFF.first_s
        for key in [key for key in self._timers if key[1] == sink]:
            self._timers.set(key, min(self._timers.due_s(key), soon_s))

    def tick(self) -> None:
        for name, sink in self._timers.take_due(self._clock.now_s):
            self._enqueue(self._open[name], [sink])

    def on_passed(self, passed: Passed) -> None:
        survey, sink = self._open.get(passed.shipment), passed.sink
        if survey and sink in survey.unanswered:
            survey.unanswered[sink] += 1
            delay_s = survey.backoff.delay_s(survey.unanswered[sink])
            self._timers.set((passed.shipment, sink), self._clock.now_s + delay_s)
            survey.needs_release |= passed.via not in (None, sink)

    def on_fact(self, fact: Fact) -> None:
        event = fact.event
        if not (isinstance(event, OfShipment) and (survey := self._open.get(event.shipment))):
            return
        if isinstance(event, Dropped) and event.sink in survey.unanswered:
            survey.on_answer(event.sink, Waiting(event.shipment, f"{fact.author}: {event.reason}"))
        elif isinstance(event, Surveyed | Waiting) and fact.author in survey.unanswered:
            if isinstance(event, Surveyed):
                self.withdraw(survey, fact.author)
            survey.on_answer(fact.author, event)

    def _enqueue(self, survey: Survey, sinks: list[str]) -> None:
        if sinks:
            self._queues.add(survey.header, sinks, survey.packet, is_hollow=True)
