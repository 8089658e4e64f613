"""One send, from its arguments to its last receipt, in bounded memory.

A pass scans the roots and feeds lots to the sinks. A sink that falls far behind another, or does
not answer, is left out of the rest of that pass and gets a pass of its own: so it delays no
other sink, and nothing piles up for it. An original is deleted only by a lot that went to all.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from bus.clock import Clock
from bus.names import Ids
from bus.streams import Topic
from xfer import paths
from xfer.actions import Emit, Post, Report, Work
from xfer.errors import show
from xfer.events import Displaced, Event, Failed, Offered, Skipped, Stalled, Surveyed
from xfer.source import originals as finding
from xfer.source.job import Job, Tally
from xfer.source.leftovers import Leftovers
from xfer.source.lot import Lot, Need
from xfer.source.originals import Original, Root
from xfer.source.packing import Terms
from xfer.source.scan import Found, Problem, Scanner, report_of
from xfer.source.shipper import Shipper
from xfer.source.surveyor import Surveyor
from xfer.units import format_duration

LOAD_LIMIT = 12_000  # Originals in hand for one sink.
_LATE_S = 2.0
_VERBS = ("send to", "compare at")
_RETRY_DELAYS_S = (0.1, 0.3, 1.0, 2.0)


class Sending:
    def __init__(
        self,
        job: Job,
        name: str,
        home: bytes,
        surveyor: Surveyor,
        shipper: Shipper,
        leftovers: Leftovers,
        clock: Clock,
        ids: Ids,
        emit: Emit,
    ) -> None:
        self.job, self.tally = job, Tally.of(job)
        depth = len(job.into.split(b"/")) if job.into else 0
        self.terms = Terms(Topic(name, job.sinks), job.algorithm, depth)
        self.load = dict.fromkeys(job.sinks, 0)
        self._home, self._surveyor, self._shipper = home, surveyor, shipper
        self._leftovers, self._clock, self._emit = leftovers, clock, emit
        self._id = ids.next()
        self._roots: list[Root] = []
        self._reported: set[tuple[bytes, str]] = set()
        self._markers: dict[str, str] = {}
        self._barred: set[Root] = set()
        self._quiet_s = dict.fromkeys(job.sinks, 0.0)
        self._ticked_at_s = clock.now_s

        self._passes = 0
        self._sinks: tuple[str, ...] = ()  # Of this pass, less those left out of it.
        self._left_out: list[str] = []
        self._is_last_pass = False
        self._scanner: Scanner | None = None
        self._is_scanning = False
        self._serial = 0
        self._unsettled: Counter[int] = Counter()  # For each serial, its lots and retries.
        self._lots: dict[Lot, float | None] = {}  # With the time of each one's first answer.
        self._directories: list[Lot] = []
        self._retries: list[tuple[float, Callable[[], None]]] = []

    def start(self) -> None:
        def found(result: tuple[list[Root], list[Failed]]) -> None:
            self._roots, failures = result
            self._post([Offered(self._id, self.job.sinks, r.path, r.source) for r in self._roots])
            self._on_problems(failures)
            self._begin_pass(self.job.sinks)

        job = self.job
        self._emit(Work("read", partial(finding.find_roots, job.paths, job.into, job.move), found))

    def pump(self) -> None:
        if not self._passes or self.tally.is_done:
            return
        while self._directories and self._directories[0].serial == min(self._unsettled):
            self._start(self._directories.pop(0))
        if self._is_scanning:
            return
        if self._scanner and self._sinks:
            loads = [self.load[sink] for sink in self._sinks]
            if (max if self._is_last_pass else min)(loads) < LOAD_LIMIT and self._has_room():
                self._is_scanning = True
                self._emit(Work("read", self._scanner.next, self._on_found))
        elif not self._unsettled:
            self._end_pass()

    def tick(self) -> None:
        now_s = self._clock.now_s
        elapsed_s, self._ticked_at_s = now_s - self._ticked_at_s, now_s
        for retry in [retry for retry in self._retries if retry[0] <= now_s]:
            self._retries.remove(retry)
            retry[1]()
        for lot in list(self._lots):
            self._hurry(lot)
        for sink, load in self.load.items():
            if load and not self._shipper.is_reading_for(sink):
                self._quiet_s[sink] += elapsed_s
            if load and self._quiet_s[sink] >= self.job.timeout_s:
                reason = self.tally.sinks[sink].trouble or "it does not answer"
                waited = format_duration(self.job.timeout_s)
                self.give_up(sink, f"no progress for {waited}: {reason}", "Run again to resume.")

    def give_up(self, sink: str, reason: str, advice: str = "") -> None:
        tally = self.tally.sinks.get(sink)
        if tally is None or tally.given_up or self.tally.is_done:
            return
        tally.given_up = True
        self.tally.problems += 1
        reason = reason.rstrip(".")
        stop = "" if reason.endswith("?") else "."
        self._emit(Report("problem", f"{sink}: {reason}{stop} {advice}".rstrip()))
        self._post([Stalled(self._id, sink, reason)])
        self._leave_out(sink)
        for lot in [lot for lot in self._lots if lot.unanswered]:
            lot.leave_out(sink)
        self._shipper.give_up(sink)

    def moved(self, sink: str, packet_bytes: int) -> None:
        """On a thin link one packet may take longer than the timeout."""
        if tally := self.tally.sinks.get(sink):
            tally.wire_bytes += packet_bytes
            if not tally.trouble:
                self._quiet_s[sink] = 0.0

    def progressed(self, sink: str, payload_bytes: int) -> None:
        self._quiet_s[sink] = 0.0
        self.tally.sinks[sink].trouble = ""
        self.tally.sinks[sink].settled_bytes += payload_bytes

    def troubled(self, sink: str, reason: str) -> None:
        if sink in self.tally.sinks:
            self.tally.sinks[sink].trouble = reason

    def failed(self, failure: Problem) -> bool:
        """Returns whether it is news. A later pass meets the same problems again."""
        if (failure.source, failure.reason) in self._reported:
            return False
        self._reported.add((failure.source, failure.reason))
        if isinstance(failure, Skipped):
            self.tally.skipped += 1
        else:
            self.tally.problems += 1
        self._emit(report_of(failure))
        return True

    def displaced(self, sink: str, event: Displaced) -> None:
        which = "a newer version, so this one" if event.late else "other content, which"
        text = f"{show(event.path)}: {sink} held {which} is kept as {show(event.kept_as)}"
        self._emit(Report("note", text))

    def vet(self, sink: str, answer: Surveyed, then: Callable[[], None]) -> None:
        """Before anything goes to a sink, find the roots that contain its inbox."""
        if self._markers.get(sink) == answer.marker:
            then()
            return

        def vetted(roots: list[Root]) -> None:
            self._markers[sink] = answer.marker
            self._barred.update(roots)
            then()

        check = partial(finding.overlapping, self._roots, answer.inbox, answer.marker)
        self._emit(Work("free", check, vetted))

    def clear_of_inboxes(self, originals: list[Original]) -> list[bool]:
        barred, markers = self._barred, set(self._markers.values())
        clear = [
            markers.isdisjoint(o.place.inboxes) and not (barred and o.place.root in barred)
            for o in originals
        ]
        roots = {o.place.root: None for o, ok in zip(originals, clear, strict=True) if not ok}
        reason = "it lies in, or contains, the very inbox that it would go to; choose another"
        self._on_problems([Failed(root.path, root.source, reason) for root in roots])
        return clear

    def would(self, originals: list[Original], need: Need, delete: bool) -> None:
        for sink in need[0]:
            self.tally.sinks[sink].delivered.add(originals)
        if delete:
            self.tally.deleted.add(originals)
        steps = [
            f"{verb} {', '.join(sinks)}" for verb, sinks in zip(_VERBS, need, strict=True) if sinks
        ]
        what = "; ".join([*steps, "delete"] if delete else steps)
        for original in originals:
            slash = b"/" if original.kind == "directory" else b""
            self._emit(Report("result", f"{show(original.path + slash)}: {what}"))

    def try_again(self, lot: Lot, changed: list[Original]) -> None:
        if lot.attempt == len(_RETRY_DELAYS_S):
            reason = "it keeps changing; run again when it is complete"
            self._on_problems([original.failed(reason) for original in changed])
            return

        def looked(result: tuple[list[Original], list[Failed]]) -> None:
            self._on_problems(result[1])
            if result[0]:
                self._start(self._new_lot(lot.serial, result[0], lot.attempt + 1))
            self._settle(lot.serial)

        self._unsettled[lot.serial] += 1
        look = Work("read", partial(finding.look_again, changed), looked)
        due_s = self._clock.now_s + _RETRY_DELAYS_S[lot.attempt]
        self._retries.append((due_s, partial(self._emit, look)))

    def ended(self, lot: Lot) -> None:
        self._lots.pop(lot, None)
        self._settle(lot.serial)

    def _begin_pass(self, sinks: tuple[str, ...]) -> None:
        self._passes += 1
        self._sinks = tuple(sink for sink in sinks if not self.tally.sinks[sink].given_up)
        self._left_out = []
        for tally in (self.tally.sinks[sink] for sink in self._sinks):
            # What the passes before delivered will now be found there.
            tally.already_there, tally.settled_bytes = -tally.delivered.files, 0
        self._scanner = Scanner(self._roots, self._home, self._id)

    def _end_pass(self) -> None:
        alive = tuple(sink for sink, tally in self.tally.sinks.items() if not tally.given_up)
        moves = self.job.move and not self.job.dry_run and alive == self.job.sinks
        if behind := tuple(sink for sink in alive if sink in self._left_out):
            self._begin_pass(behind)
        elif moves and self._passes > 1 and not self._is_last_pass:
            self._is_last_pass = True
            self._begin_pass(alive)
        else:
            self.tally.is_done = True
            if not self.job.dry_run:
                self._leftovers.supersede(
                    lambda plan: (
                        set(plan.to) <= set(alive)
                        and any(paths.lies_in(plan.source, root.source) for root in self._roots)
                    )
                )

    def _has_room(self) -> bool:
        """Directories wait for all before them. Only a sink that is stuck lets them pile up."""
        return len(self._directories) < 8 or len(self.job.sinks) > 1

    def _on_found(self, found: Found | None) -> None:
        self._is_scanning = False
        if found is None:
            self._scanner = None
            return
        self._on_problems(found.problems)
        if not found.originals:
            return
        # A directory that changes while it is listed may give a name twice.
        originals = list({original.path: original for original in found.originals}.values())
        if self._passes == 1:
            self.tally.found.add(originals)
        self._serial += 1
        lot = self._new_lot(self._serial, originals)
        if originals[0].kind == "directory":
            self._directories.append(lot)
        else:
            self._start(lot)

    def _new_lot(self, serial: int, originals: list[Original], attempt: int = 0) -> Lot:
        self._unsettled[serial] += 1
        return Lot(self, self._surveyor, self._shipper, serial, originals, attempt)

    def _start(self, lot: Lot) -> None:
        least = min((self.load[sink] for sink in self._sinks), default=0)
        for sink in self._sinks:
            if self.load[sink] > least + LOAD_LIMIT and not self._is_last_pass:
                self._leave_out(sink)
        if self._sinks:
            self._lots[lot] = None
            lot.start(self._sinks)
        else:
            self._settle(lot.serial)

    def _hurry(self, lot: Lot) -> None:
        """Stop waiting for the answers that keep a sink of this pass idle."""
        if self._is_last_pass or not lot.unanswered or not set(lot.answers) & set(self._sinks):
            return
        since_s = self._lots[lot] = self._lots[lot] or self._clock.now_s
        if self._clock.now_s - since_s >= min(_LATE_S, self.job.timeout_s / 2):
            for sink in list(lot.unanswered):
                self._leave_out(sink)

    def _leave_out(self, sink: str) -> None:
        self._sinks = tuple(other for other in self._sinks if other != sink)
        self._left_out.append(sink)
        for lot in [lot for lot in self._lots if sink in lot.unanswered]:
            lot.leave_out(sink)

    def _settle(self, serial: int) -> None:
        self._unsettled -= Counter([serial])

    def _on_problems(self, problems: Sequence[Problem]) -> None:
        self._post([problem for problem in problems if self.failed(problem)])

    def _post(self, events: list[Event]) -> None:
        if events and not self.job.dry_run:
            self._emit(Post(self.terms.topic, events))
