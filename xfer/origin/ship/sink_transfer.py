"""A shipment's way to one sink: which packets are still to make, and which may be lost.

When nothing moves, the origin asks. The sink and every relay that hears the question say what
they hold, and what nobody holds is made again. The bus loses no question, so one is repeated only
after the sink has answered it, or when something has happened on the way.
"""

from bus.clock import Clock
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Holds, Planned

_FIRST_PATIENCE_S = 1.0
_RECEIPT_PATIENCE_S = 5.0
_LONGEST_PAUSE_S = 30.0
_LONGEST_PATIENCE_S = 3600.0
_OTHER_ANSWERS_S = 1.5
_DISK_JOURNEY_US = 14 * 86400 * 1_000_000


class SinkTransfer:
    def __init__(self, plan: Planned, sink: str) -> None:
        self.sink, self._packets = sink, plan.packets
        self.is_hollow = sink in plan.compare
        self.in_full = plan.needs.get(sink, Ranges())  # Of a set, though the rest go hollow.
        self.todo = Ranges.below(plan.packets)
        self.out: dict[int, int] = {}  # Being made or queued, with the weight of each.
        self.gone = Ranges()  # At the sink, or on the way there.
        self.vias: set[str] = set()
        self.loaded_us = 0
        self.withdrawn = Ranges()  # Its files, once its packets cannot be made again.
        self.unlogged = 0  # Packets gone since the last `sent` event.
        self.is_gated = self.is_paused = self.is_listed = False
        self.needs = 0  # The bytes for which the sink must first say that it has room.
        self.had_room = False  # The sink has said so once.
        self.ask_at_s: float | None = None
        self.decide_at_s: float | None = None
        self._ever_kept = Ranges()
        self._patience_s = _FIRST_PATIENCE_S
        self._question: Asked | None = None
        self._answers: dict[str, Holds] = {}
        self._decided = 0  # Answers to questions up to this one are stale.
        self._withdrawals: set[int] = set()  # The questions that asked for the sink's last word.
        self._doubts_relays = False
        self._unloaded_us: dict[str, int] = {}  # By loader: its newest disk known to have arrived.

    def is_ready(self) -> bool:
        return bool(self.todo) and not (self.is_paused or self.is_gated or self.needs)

    def is_due(self, now_s: float) -> bool:
        """Whether it is about to ask, or to act on answers."""
        is_asking = self.ask_at_s is not None and self.ask_at_s <= now_s
        return is_asking or self.decide_at_s is not None

    def compares(self, number: int) -> bool:
        return self.is_hollow and number not in self.in_full

    def start(self, number: int, weight: int) -> None:
        self.todo.discard(number)
        self.out[number] = weight

    def passed(self, number: int, via: str | None, now_s: float) -> bool:
        """Returns whether this is progress, which sending a packet again is not."""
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
            self._patience_s = _FIRST_PATIENCE_S
        self._await_receipt(now_s)
        return is_new

    def pause(self, now_s: float) -> None:
        """Somebody could not take a packet. Make none until the next question is answered."""
        due_s = now_s + min(self._patience_s, _LONGEST_PAUSE_S)
        self.is_paused, self.ask_at_s = True, min(self.ask_at_s or due_s, due_s)

    def wait_for_room(self, size: int, now_s: float) -> None:
        """Call once its queue is cleared. The sink says when it fits, so questions can be rare."""
        self.todo |= Ranges(self.out)
        self.needs, self.out = size, {}
        self.ask_at_s = now_s + self._patience_s

    def withdraw(self, files: int) -> None:
        """The sink may have all that it needs already. Only it can say."""
        self.withdrawn, self.todo, self.out = Ranges.below(files), Ranges(), {}
        self.needs = 0
        self.gone, self.is_paused, self.decide_at_s = Ranges.below(self._packets), False, None

    def is_turned_down(self, node: str, holds: Holds, now_s: float) -> bool:
        """For a withdrawn leg. A sink of an older release says what it lacks, and no more."""
        if node != self.sink or holds.serial not in self._withdrawals:
            return False
        self.is_paused = False
        self._await_receipt(now_s)
        return bool(holds.lacks)

    def disturbed(self, now_s: float, by_relay: bool = False) -> None:
        if self.gone or self.is_paused or self.needs:
            self.ask_at_s = now_s
            self._doubts_relays |= by_relay

    def retry(self, now_s: float) -> None:
        self._patience_s = _FIRST_PATIENCE_S
        self.disturbed(now_s)

    def send_in_full(self) -> None:
        """The sink compared it, and holds other bytes."""
        self.is_hollow = self.is_paused = False
        self.todo, self.out = Ranges.below(self._packets), {}
        self.gone, self._ever_kept = Ranges(), Ranges()
        self._decided = max(self._decided, self._question.serial if self._question else 0)
        self._answers, self.ask_at_s, self.decide_at_s = {}, None, None

    def ask(self, shipment: str, utc_us: int) -> Asked:
        # An earlier process, with its clock ahead of ours, may have asked what was last decided.
        serial = max(utc_us, self._decided + 1, self._question.serial + 1 if self._question else 0)
        # What leaves after the question cannot be missed in its answers.
        self._question = Asked(
            shipment, self.sink, serial, self.gone.copy(), self.withdrawn, needs=self.needs
        )
        if self.withdrawn:
            self._withdrawals.add(serial)
        self._patience_s = min(2 * self._patience_s, _LONGEST_PATIENCE_S)
        self.ask_at_s = None
        return self._question

    def on_holds(self, node: str, holds: Holds, now_s: float) -> Ranges:
        """Returns the packets that need no longer be made."""
        # Whoever is behind a disk may always answer too late, but a disk stays unloaded.
        for loader, _, at in (mark.partition(":") for mark in holds.unloaded):
            if at.isdecimal():
                self._unloaded_us[loader] = max(int(at[:20]), self._unloaded_us.get(loader, 0))
        if holds.serial <= self._decided:
            return Ranges()
        self._answers[node] = holds
        is_last_word = node == self.sink and self.vias <= {self.sink}
        self.decide_at_s = now_s if is_last_word else self.decide_at_s or now_s + _OTHER_ANSWERS_S
        spared = self.todo & holds.packets if node == self.sink else Ranges()
        self.todo -= spared
        self.gone |= spared
        return spared

    def decide(self, origin: str, has_other_route: bool, clock: Clock) -> None:
        self.decide_at_s = None
        of_sink, question = self._answers.get(self.sink), self._question
        if of_sink:
            serial, lost = of_sink.serial, of_sink.lacks
        elif question and any(a.serial == question.serial for a in self._answers.values()):
            # Relays never saw what went straight to the sink, or went there as child packets.
            serial, lost = question.serial, question.packets if self._is_relayed() else Ranges()
        else:
            return
        answers = {node: a for node, a in self._answers.items() if a.serial >= serial}
        self._answers.pop(self.sink, None)
        answers[origin] = Holds("", "", serial, passed=self.gone, loaded_us=self.loaded_us)
        has_other_route |= any(answer.forks for answer in answers.values())
        for node, answer in answers.items():
            if not (of_sink and answer.stuck and has_other_route):
                lost -= answer.packets
            is_trusted = node != origin and not (of_sink or self._doubts_relays)
            if is_trusted or self._is_on_its_way(node, answer.loaded_us, clock.utc_us):
                lost -= answer.passed
        if of_sink or lost:  # Later answers to that question would no longer be true.
            self._decided = serial
        self.is_paused = self._doubts_relays = False
        self.lose(lost)
        if of_sink:
            self._await_receipt(clock.now_s)

    def lose(self, numbers: Ranges) -> None:
        self.todo |= numbers & self.gone
        self.gone -= numbers

    def _is_relayed(self) -> bool:
        return self.vias != {self.sink}

    def _is_on_its_way(self, loader: str, loaded_us: int, utc_us: int) -> bool:
        """A disk counts as lost once it, or a later one, has been unloaded; or after two weeks."""
        return max(utc_us - _DISK_JOURNEY_US, self._unloaded_us.get(loader, 0)) < loaded_us

    def _await_receipt(self, now_s: float) -> None:
        if not (self.todo or self.out or self.is_paused):
            due_s = now_s + max(self._patience_s, _RECEIPT_PATIENCE_S)
            self.ask_at_s = min(self.ask_at_s or due_s, due_s)
