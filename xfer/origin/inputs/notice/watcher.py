"""A watch that ships only what notices list, each notice's files as one atomic set.

It takes one step at a time, so no two notices are judged against the same record. The order of
writes that makes a crash safe:

1. Rename the notice to `_proc`, check it, and sync it and its files.
2. Log its files and then its verdict. From here on the log says what is left to do.
3. Rename it to `_done`, `_bad` or `_duplicate`.
4. Ship its set until the sinks have it, log that, and reply.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from msgspec import structs

from bus.clock import Clock
from bus.names import Ids
from bus.streams import Topic
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.errors import XferError, cause, show
from xfer.base.lanes import Lane
from xfer.base.units import counted, format_duration
from xfer.config.model import Watch
from xfer.formats.events import Completed, Failed, Judged, OfNotice
from xfer.ledger.fold import Ledger
from xfer.origin.inputs.notice import claims, rename_and_reply, verdict_events
from xfer.origin.inputs.notice.claims import Claim, ExaminedNotice
from xfer.origin.inputs.notice.lifecycle import CLAIM, NoticeLifecycle, ReadySet, Review
from xfer.origin.inputs.watch.backlog import WatchBacklog
from xfer.origin.inputs.watch.scanner import MOST_IN_HAND, PlannedAction, ScanResult, WatchScanner
from xfer.origin.inputs.watch.watcher import Watcher
from xfer.origin.originals import Original
from xfer.origin.ship import set_packing
from xfer.origin.ship.packing import ShipmentSettings
from xfer.origin.ship.shipment import Order, Outcome
from xfer.origin.ship.shipper import Shipper

T = TypeVar("T")
OnShoved = Callable[[Judged | Exception], None]

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0
_CHECKING_SHARE = 0.1  # Of the time, for one notice that waits.
_MOST_TO_REVIEW = 2000


class NoticeWatcher(Watcher):
    _scanner: NoticeLifecycle

    def __init__(
        self, shipper: Shipper, ledger: Ledger, clock: Clock, ids: Ids, emit: Emit
    ) -> None:
        super().__init__(shipper, ledger, clock, emit)
        self._ids, self._notes = ids, Topic(ledger.node)
        self._claims: dict[bytes, Claim] = {}  # By the name that each notice has now.
        self._due: deque[Claim] = deque()
        self._shoves: dict[Claim, OnShoved] = {}
        self._to_review: set[bytes] | None = None  # None is all.
        self._notice_of: dict[Order, bytes] = {}
        self._settle_s = 0.0
        self._turn = 0
        # An earlier watch of the directory may have a verdict unsynced.
        self._log([], lambda: None)

    def configure(
        self, identity: bytes, topic: Topic, watch: Watch, scanner: WatchScanner, is_paused: bool
    ) -> None:
        super().configure(identity, topic, watch, scanner, is_paused)
        self._to_review = None
        # The next scan finds the others again, unless they are cancelled or no notices now.
        self._claims = {source: c for source, c in self._claims.items() if c in self._shoves}
        for claim in list(self._shoves) if is_paused else ():
            self._refuse(claim, XferError("its watch was paused meanwhile."))

    def stop(self) -> None:
        super().stop()
        for claim in list(self._shoves):
            self._refuse(claim, XferError("its watch was changed meanwhile. Run this again."))

    def shove(self, source: bytes, then: OnShoved) -> None:
        """Raises if that is no duplicate notice of this watch, or cannot be shoved now."""
        parts = self._scanner.names.parts(os.path.relpath(source, self.watch.dir))
        if parts is None or not parts[1].startswith(b"_duplicate"):
            raise XferError(
                f"{show(source)} is not a duplicate notice. Name one that ends in _duplicate."
            )
        if self._is_paused:
            raise XferError(f"the watch of {show(self.watch.dir)} is paused. Resume it first.")
        if source in self._claims:
            raise XferError(f"{show(source)} is being shoved already.")
        self._shoves[self._take_up(source)] = then

    def hint(self, paths: Iterable[bytes] | None) -> None:
        paths = None if paths is None else list(paths)
        super().hint(paths)
        self._review_soon(paths)

    def retry(self) -> None:
        super().retry()
        self._to_review = None

    def is_idle(self) -> bool:
        return super().is_idle() and self._to_review == set() and (self._is_paused or not self._due)

    def tick(self) -> None:
        super().tick()
        for claim in self._claims.values():
            if 0 < claim.due_s <= self._clock.now_s:
                claim.due_s = 0.0
                self._due.append(claim)

    def answered(self, order: Order, sink: str, confirmed: bool) -> None:
        super().answered(order, sink, confirmed)
        self._review_once_logged(order)

    def closed(self, order: Order, outcome: Outcome) -> None:
        super().closed(order, outcome)
        self._review_once_logged(order)
        self._notice_of.pop(order, None)

    def _step(self) -> None:
        """Reviews, verdicts and looks take turns, so that a flood of one starves no other."""
        for _ in range(3):
            self._turn = (self._turn + 1) % 3
            if self._turn == 1 and self._to_review != set():
                self._review()
            elif self._turn == 2 and self._due and not self._is_paused:
                self._consider(self._due.popleft())
            elif self._turn == 0:
                super()._step()
            if self._is_working:
                return

    def _look(self, only: set[bytes] | None, backlog: WatchBacklog | None = None) -> None:
        if only is None:
            self._to_review = None
        super()._look(only, backlog)

    def _on_seen(self, seen: ScanResult, stamps: dict[bytes, int], since_s: float) -> None:
        self._settle_s = seen.settle_s
        seen.wanted = [
            (original, need)
            for original, need in seen.wanted
            if need != CLAIM or not (original.source in self._claims or self._is_busy(original))
        ]
        super()._on_seen(seen, stamps, since_s)

    def _ship(self, need: PlannedAction, originals: list[Original], is_few: bool) -> None:
        if need != CLAIM:
            super()._ship(need, originals, is_few)
            return
        originals.sort(key=lambda original: (original.status.st_mtime_ns, original.source))
        for original in (o for o in originals if o.source not in self._claims):
            self._take_up(original.source)

    # Verdicts

    def _take_up(self, source: bytes) -> Claim:
        parts = self._scanner.names.parts(os.path.relpath(source, self.watch.dir))
        assert parts is not None
        claim = self._claims[source] = Claim(*parts, self._settle_s, taken_up_s=self._clock.now_s)
        self._due.append(claim)
        return claim

    def _source_of(self, claim: Claim) -> bytes:
        return os.path.join(self.watch.dir, claim.path + claim.suffix)

    def _drop(self, claim: Claim) -> None:
        self._claims.pop(self._source_of(claim), None)

    def _consider(self, claim: Claim) -> None:
        """Examine it, unless another notice lists it or may be about to."""
        source, now_s = self._source_of(claim), self._clock.now_s
        if self._claims.get(source) is not claim:
            return

        def considered(standing: str | Exception) -> None:
            if self._claims.get(source) is not claim:
                return
            if isinstance(standing, Exception):
                self._refuse(claim, standing)
            elif standing == "data":
                self._drop(claim)
            elif standing == "undecided" or self._is_paused:
                self._postpone(claim, self._clock.now_s - now_s)
            else:
                self._examine(claim)

        synced = self._ledger.own_positions()
        self._work("watch", partial(self._scanner.standing, claim, synced, now_s), considered)

    def _examine(self, claim: Claim) -> None:
        source, began_s, missing = self._source_of(claim), self._clock.now_s, claim.missing
        watch, scanner, name = self.watch, self._scanner, self._ids.next()

        def examined(found: ExaminedNotice | Exception | None) -> None:
            if self._claims.get(source) is claim:
                self._claims[self._source_of(claim)] = self._claims.pop(source)
            if self._claims.get(self._source_of(claim)) is not claim:
                self.hint([self._source_of(claim)])
            elif isinstance(found, Exception):
                self._refuse(claim, found)
            elif found and scanner is self._scanner:
                self._judge(claim, found, name)
            else:
                self._postpone(claim, self._clock.now_s - began_s)
                if claim.missing and not missing:
                    late = f"{counted(claim.missing, 'file')}, for {format_duration(watch.wait_s)}"
                    self._emit(Report("note", f"{show(self._source_of(claim))} waits for {late}"))

        examine = partial(claims.examine, watch, claim, name, scanner.objection, began_s)
        self._work("check", examine, examined)

    def _postpone(self, claim: Claim, took_s: float) -> None:
        claim.pause_s = min(max(2 * claim.pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        is_waiting = claim.pause_s == _LONGEST_PAUSE_S
        pause_s = max(claim.pause_s, min(took_s / _CHECKING_SHARE, 60) if is_waiting else 0)
        claim.due_s = self._clock.now_s + pause_s

    def _refuse(self, claim: Claim, error: Exception) -> None:
        """It has no verdict. Unless it was shoved, a later look finds it again."""
        source = self._source_of(claim)
        self._drop(claim)
        if then := self._shoves.pop(claim, None):
            then(error)
        elif not isinstance(error, FileNotFoundError):
            self._fail(Failed(claim.path, source, cause(error)))

    def _judge(self, claim: Claim, found: ExaminedNotice, name: str) -> None:
        watch, scanner, source = self.watch, self._scanner, self._source_of(claim)
        synced, now_us = self._ledger.own_positions(), self._clock.utc_us
        waited_us = int((self._clock.now_s - (claim.claimed_s or self._clock.now_s)) * 1e6)

        def judge() -> list[OfNotice]:
            scanner.catch_up(synced)
            if scanner.is_judged(source):
                return []
            times_us = [now_us - waited_us, now_us]
            return verdict_events.judge(watch, scanner.record, claim, found, name, times_us)

        def judged(said: list[OfNotice] | Exception) -> None:
            if self._claims.get(source) is not claim:
                return
            if isinstance(said, Exception):
                self._refuse(claim, said)
            elif said and isinstance(verdict := said[-1], Judged):
                then = self._shoves.pop(claim, lambda _: None)
                self._log(said, partial(self._mark, claim, verdict, then))
            else:
                self._refuse(claim, XferError("it has its verdict, and has yet to be renamed"))
                self._review_soon([source])

        self._work("watch", judge, judged)

    def _mark(self, claim: Claim, verdict: Judged, then: OnShoved) -> None:
        def marked(_: object) -> None:  # If it failed, the review tries again and says why.
            self._drop(claim)
            self.hint([verdict.source])
            then(verdict)

        self._emit(Work("watch", partial(rename_and_reply.mark, verdict), marked, marked))

    # Sets

    def _review_soon(self, paths: Iterable[bytes] | None) -> None:
        if self._to_review is not None:
            self._to_review.update(paths or ())
            if paths is None or len(self._to_review) > _MOST_TO_REVIEW:
                self._to_review = None

    def _review_once_logged(self, order: Order) -> None:
        if order.plan.notice:  # Its first file leads to it, unless a shove has taken that over.
            source = self._notice_of.get(order, order.plan.source)
            self._emit(Post(self._topic, then=partial(self._review_soon, [source])))

    def _is_set_busy(self, original: Original) -> bool:
        """A set that is refused rests, though the links that its sink took have moved ctimes."""
        is_resting = self._scanner.lends and self._retries.is_resting(original.source)
        return is_resting or self._is_busy(original)

    def _review(self) -> None:
        only, self._to_review, scanner = self._to_review, set(), self._scanner

        def reviewed(review: Review | Exception) -> None:
            if isinstance(review, Exception):
                self._on_unavailable(cause(review))
            elif self._is_current(scanner):
                self._on_reviewed(review)

        room = 0 if self._is_paused else MOST_IN_HAND - self._in_hand[self.watch.to]
        synced, utc_us = self._ledger.own_positions(), self._clock.utc_us
        self._work(
            "watch",
            partial(scanner.review, only, self._is_set_busy, synced, utc_us, room),
            reviewed,
        )

    def _on_reviewed(self, review: Review) -> None:
        if self._scanner.marks:
            self._heed_marks(review.seen)
        for failure in review.failures:
            self._fail(failure)
        if not self._is_paused:
            self._more_for |= review.seen.has_more_for
            for ready in review.ready:
                for sinks in zip(ready.need.send_to) if ready.need.beside else [ready.need.send_to]:
                    self._ship_set(ready, sinks)
        elif self._scanner.lends:  # Its files keep their first names, and may yet be written to.
            review.said = [event for event in review.said if not isinstance(event, Completed)]
        if review.said:
            again = [e.source for e in review.said if isinstance(e, Judged | Completed)]
            self._log(review.said, partial(self._review_soon, again))

    def _ship_set(self, ready: ReadySet, sinks: tuple[str, ...]) -> None:
        watch, judged, originals, need = self.watch, ready.judged, ready.originals, ready.need
        # The clock may have been set back.
        self._ids.move_past(judged.notice, is_from_own_log=True)
        priority = watch.priority if need.priority is None else need.priority
        rank = -judged.claimed_us if watch.newest_first else judged.claimed_us
        terms = ShipmentSettings(
            self._topic, judged.algorithm, 0, priority, rank, frozenset(self._inboxes)
        )
        lent = judged.source if ready.is_lent else b""
        compare = sinks if need.compare or lent else ()
        plan, packer = set_packing.make(
            terms, [set_packing.PacketGroup(originals)], sinks, compare, notice=True
        )
        plan = structs.replace(self._as_needed(plan, need), shoved=judged.shoved, lent=lent)
        order = self._order(plan, packer, len(originals), need)
        order.satisfied_us, self._notice_of[order] = need.satisfied_us, judged.source
        self._await_logging(order, [original.source for original in originals])
        self._shipper.ship(order)

    # Plumbing

    def _work(
        self, lane: Lane, call: Callable[[], T], then: Callable[[T | Exception], None]
    ) -> None:
        def done(result: T | Exception) -> None:
            self._is_working = False
            if not self._is_stopped:
                then(result)

        self._is_working = True
        self._emit(Work(lane, call, done, done))

    def _log(self, said: list[OfNotice], then: Callable[[], None]) -> None:
        """No step is taken until the record can know of it."""

        def logged() -> None:
            self._is_working = False
            for event in said:
                if report := _report_of(event):
                    self._emit(report)
            then()

        self._is_working = True
        self._emit(Post(self._notes, said, then=logged))

    def _fail(self, failure: Failed) -> None:
        if self._retries.is_news(failure):
            self._emit(Post(self._notes, [failure]))
        if not self._retries.is_resting(failure.source):
            self.failed(failure)


def _report_of(event: OfNotice) -> Report | None:
    if not isinstance(event, Judged) or event.verdict == "done":
        return None
    what = "duplicate notice" if event.verdict == "duplicate" else "bad notice"
    return Report("problem", f"{show(event.source)}: {what}: {event.reason}")
