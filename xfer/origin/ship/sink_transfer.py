"""Track a shipment's way to one sink: which packets are still to make, and which may be lost.

When nothing moves, the origin asks. The sink and every relay that hears the question say what
they hold, and what nobody holds is made again. The bus loses no question, so one is repeated only
after the sink has answered it, or when something has happened on the way.
"""

import math

from bus.backoff import Backoff
from bus.clock import Clock
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Holds, Planned

_ASK_BACKOFF = Backoff(1.0, 3600.0)
_LEAST_RECEIPT_WAIT_S = 5.0
_LONGEST_PAUSE_S = 30.0
_OTHER_ANSWERS_S = 1.5  # After the first answer to a question, how long the others may take.
_DISK_JOURNEY_US = 14 * 86400 * 1_000_000
_MOST_TIME_DIGITS = 20


class SinkTransfer:
    """Owns the state of each packet of one shipment toward one sink, and when to ask about them."""

    def __init__(self, plan: Planned, sink: str) -> None:
        self.sink, self._packets = sink, plan.packets
        self.is_hollow = sink in plan.compare  # The sink gets digests to compare, and no payload.
        self.in_full = plan.needs.get(sink, Ranges())  # A set's packets with payload regardless.
        self.todo = Ranges.below(plan.packets)
        self.out: dict[int, int] = {}  # Being made or queued, with each one's share of read-ahead.
        self.gone = Ranges()  # At the sink, or on the way there.
        self.vias: set[str] = set()  # The neighbours that have taken packets.
        self.loaded_us = 0  # When a packet last went onto a carried disk.
        self.withdrawn = Ranges()  # All of the shipment's files, once it is withdrawn.
        self.unlogged = 0  # Packets gone since the last `sent` event.
        self.is_gated = False  # Held back by the order's client.
        self.is_paused = False  # Held back until a question is answered.
        self.is_scheduled = False  # In the pack scheduler's heap.
        self.needs = 0  # The bytes for which the sink must first say that it has room.
        self.had_room = False  # The sink has once said that it has room.
        self.ask_at_s = self.decide_at_s = math.inf
        self._ever_kept = Ranges()
        self._questions = 0  # Asked since the last progress.
        self._question: Asked | None = None
        self._answers: dict[str, Holds] = {}
        self._decided = 0  # Answers to questions up to this serial number are stale.
        self._has_relay_restarted = False  # If so, what relays have passed on may be lost.
        self._unloaded_us: dict[str, int] = {}  # By loader: its newest disk known to have arrived.

    def is_ready(self) -> bool:
        return bool(self.todo) and not (self.is_paused or self.is_gated or self.needs)

    def is_due(self, now_s: float) -> bool:
        """Whether the transfer is about to ask, or to act on answers."""
        return self.ask_at_s <= now_s or self.decide_at_s < math.inf

    def compares(self, number: int) -> bool:
        return self.is_hollow and number not in self.in_full

    def start(self, number: int, weight: int) -> None:
        self.todo.discard(number)
        self.out[number] = weight

    def passed(self, number: int, via: str | None, now_s: float) -> bool:
        """A packet has left its queue. Returns whether a hop has kept it for the first time."""
        del self.out[number]
        self.gone.add(number)
        if via is None:
            self.pause(now_s)
            return False
        self.vias.add(via)
        self.unlogged += 1
        is_new = number not in self._ever_kept
        if is_new:
            self._ever_kept.add(number)
            self._questions = 0
        self.await_receipt(now_s)
        return is_new

    def pause(self, now_s: float) -> None:
        """A node could not take a packet. Make none until the next question is answered."""
        due_s = now_s + min(self._backoff_s(), _LONGEST_PAUSE_S)
        self.is_paused, self.ask_at_s = True, min(self.ask_at_s, due_s)

    def wait_for_room(self, size: int, now_s: float) -> None:
        """Call after clearing the queue. The sink says when it has room, so questions are rare."""
        self.todo |= Ranges(self.out)
        self.needs, self.out = size, {}
        self.ask_at_s = now_s + self._backoff_s()

    def withdraw(self, files: int) -> None:
        """Make no more packets. Only the sink can say whether it has them all already."""
        self.withdrawn, self.todo, self.out = Ranges.below(files), Ranges(), {}
        self.needs = 0
        self.gone, self.is_paused, self.decide_at_s = Ranges.below(self._packets), False, math.inf

    def await_receipt(self, now_s: float) -> None:
        """If every packet has left, ask again unless a receipt comes first."""
        if not (self.todo or self.out or self.is_paused):
            due_s = now_s + max(self._backoff_s(), _LEAST_RECEIPT_WAIT_S)
            self.ask_at_s = min(self.ask_at_s, due_s)

    def disturbed(self, now_s: float, by_relay: bool = False) -> None:
        if self.gone or self.is_paused or self.needs:
            self.ask_at_s = now_s
            self._has_relay_restarted |= by_relay

    def retry(self, now_s: float) -> None:
        self._questions = 0
        self.disturbed(now_s)

    def send_in_full(self) -> None:
        """Start over with payloads, because the sink has compared and holds other bytes."""
        self.is_hollow = self.is_paused = False
        self.todo, self.out = Ranges.below(self._packets), {}
        self.gone, self._ever_kept = Ranges(), Ranges()
        self._decided = max(self._decided, self._question.serial if self._question else 0)
        self._answers, self.ask_at_s, self.decide_at_s = {}, math.inf, math.inf

    def ask(self, shipment: str, utc_us: int) -> Asked:
        # An earlier process, with its clock ahead of ours, may have asked what was last decided.
        serial = max(utc_us, self._decided + 1, self._question.serial + 1 if self._question else 0)
        # The question names only what has left, so that later packets are not taken for lost.
        gone = self.gone.copy()
        self._question = Asked(shipment, self.sink, serial, gone, self.withdrawn, needs=self.needs)
        self._questions += 1
        self.ask_at_s = math.inf
        return self._question

    def on_holds(self, node: str, holds: Holds, now_s: float) -> Ranges:
        """Record an answer. Returns the packets that the sink holds, and that need not be made."""
        # Answers that come by carried disk are often stale. Their unload times stay true, so record
        # those before discarding the answer.
        for loader, _, at in (mark.partition(":") for mark in holds.unloaded):
            if at.isdecimal():
                at_us = int(at[:_MOST_TIME_DIGITS])
                self._unloaded_us[loader] = max(at_us, self._unloaded_us.get(loader, 0))
        if holds.serial <= self._decided:
            return Ranges()
        self._answers[node] = holds
        is_final = node == self.sink and self.vias <= {self.sink}
        self.decide_at_s = now_s if is_final else min(self.decide_at_s, now_s + _OTHER_ANSWERS_S)
        spared = self.todo & holds.packets if node == self.sink else Ranges()
        self.todo -= spared
        self.gone |= spared
        return spared

    def decide(self, origin: str, has_another_route: bool, clock: Clock) -> None:
        """Work out from the answers which packets are lost, and have those made again."""
        self.decide_at_s = math.inf
        of_sink, question = self._answers.get(self.sink), self._question
        if of_sink:
            serial, lost = of_sink.serial, of_sink.lacks
        elif question and any(a.serial == question.serial for a in self._answers.values()):
            is_direct = self.vias == {self.sink}
            # Relays never saw what went straight to the sink, or went there as child packets.
            serial, lost = question.serial, Ranges() if is_direct else question.packets
        else:
            return
        answers = {node: a for node, a in self._answers.items() if a.serial >= serial}
        self._answers.pop(self.sink, None)
        answers[origin] = Holds("", "", serial, passed=self.gone, loaded_us=self.loaded_us)
        has_another_route |= any(answer.forks for answer in answers.values())
        for node, answer in answers.items():
            if not (of_sink and answer.stuck and has_another_route):
                lost -= answer.packets
            is_trusted = node != origin and not (of_sink or self._has_relay_restarted)
            if is_trusted or self._is_on_its_way(node, answer.loaded_us, clock.utc_us):
                lost -= answer.passed
        if of_sink or lost:  # Later answers to that question would no longer be true.
            self._decided = serial
        self.is_paused = self._has_relay_restarted = False
        self.lose(lost)
        if of_sink:
            self.await_receipt(clock.now_s)

    def lose(self, numbers: Ranges) -> None:
        self.todo |= numbers & self.gone
        self.gone -= numbers

    def _is_on_its_way(self, loader: str, loaded_us: int, utc_us: int) -> bool:
        """A disk counts as lost once it, or a later one, has been unloaded; or after two weeks."""
        return max(utc_us - _DISK_JOURNEY_US, self._unloaded_us.get(loader, 0)) < loaded_us

    def _backoff_s(self) -> float:
        return _ASK_BACKOFF.delay_s(self._questions + 1)
