"""Take a watch's notices from their arrival to their reply. Each one's files ship as an atomic set.

The intake takes one step at a time, so each notice is judged against a record that has every
earlier verdict. This order of writes makes a crash safe:

1. Rename the notice to `_proc`, check it, and sync it and its files.
2. Log its files and then its verdict. From here on the log says what is left to do.
3. Rename it to `_done`, `_bad` or `_duplicate`.
4. Ship its set until the sinks have it, log that, and reply.
"""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec import structs

from bus.backoff import Backoff
from bus.clock import Clock
from bus.names import Ids
from bus.signed_streams import Chain, Topic
from bus.timers import Timers
from xfer.base.actions import Emit, Post, Report
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import EXPECTED, XferError, cause, show
from xfer.base.units import counted, format_duration
from xfer.formats.events import Completed, Failed, Judged, OfNotice
from xfer.ledger.fold import Ledger
from xfer.ledger.restored_sinks import RestoredSink
from xfer.origin.inputs.notice import claim_and_check, judgement, rename_and_reply
from xfer.origin.inputs.notice.claim_and_check import Claim, ExaminedNotice
from xfer.origin.inputs.notice.lifecycle import NoticeLifecycle, ReadySet, Review
from xfer.origin.inputs.notice.selector import NoticeSelector
from xfer.origin.inputs.watch.backlog import MOST_IN_MEMORY
from xfer.origin.inputs.watch.next_action import PlannedAction
from xfer.origin.inputs.watch.scan_requests import ScanSchedule
from xfer.origin.inputs.watch.scanner import ScanResult, WatchScanner
from xfer.origin.inputs.watch.shipment_orders import WatchOrders
from xfer.origin.inputs.watch.watcher import Intake
from xfer.origin.originals import Original
from xfer.origin.ship import set_packing

T = TypeVar("T")
OnShoved = Callable[[Judged | Exception], None]

_BACKOFF = Backoff(first_s=0.05, longest_s=1.0)
_CHECKING_SHARE = 0.1  # Of the time, for one notice that waits for its files.
_LONGEST_PAUSE_S = 60.0


class NoticeIntake(Intake):
    """Owns the claims on one watch's notices, and has judged notices reviewed until finished."""

    def __init__(
        self, orders: WatchOrders, ledger: Ledger, clock: Clock, ids: Ids, emit: Emit
    ) -> None:
        self._orders, self._schedule, self._ledger = orders, orders.schedule, ledger
        self._clock, self._ids, self._emit = clock, ids, emit
        self._runner, self._notes = Runner(emit), Topic(ledger.node)
        self._claims: dict[bytes, Claim] = {}  # By the name that each notice has now.
        self._timers = Timers[Claim]()
        self._shoves: dict[Claim, OnShoved] = {}
        self._reviews = ScanSchedule()  # The paths whose notices are to be reviewed.
        self._settle_s = 0.0
        self._is_reviews_turn = self._is_stopped = False
        # Sync first, since an earlier watch of this directory may have just posted a verdict.
        self._step: Future[None] = self._runner.synced(self._notes)

    def configure(self, scanner: WatchScanner) -> None:
        assert isinstance(scanner.selector, NoticeSelector)
        self._watch, self._planner = scanner.directory.watch, scanner.planner
        self._selector, self._lifecycle = scanner.selector, NoticeLifecycle(scanner.selector)
        # The next scan finds the other notices again, if the new patterns and marks allow it.
        self._claims = {source: c for source, c in self._claims.items() if c in self._shoves}
        if self._orders.is_paused:
            self._refuse_shoves("its watch was paused meanwhile.")

    def stop(self) -> None:
        """The step under way runs on, so that a logged verdict is still marked and reported."""
        self._refuse_shoves("its watch was changed meanwhile. Run this again.")
        self._claims, self._is_stopped = {}, True

    def shove(self, source: bytes, then: OnShoved) -> None:
        """Judge a duplicate notice again, as if its files were new. Raises if that cannot begin."""
        parts = self._selector.names.parts(os.path.relpath(source, self._watch.dir))
        if parts is None or not parts[1].startswith(b"_duplicate"):
            advice = "Name one that ends in _duplicate."
            raise XferError(f"{show(source)} is not a duplicate notice. {advice}")
        if self._orders.is_paused:
            raise XferError(f"the watch of {show(self._watch.dir)} is paused. Resume it first.")
        if source in self._claims:
            raise XferError(f"{show(source)} is being shoved already.")
        self._shoves[self._add_claim(source)] = then

    def on_scan_begun(self, paths: Iterable[bytes] | None) -> None:
        self._reviews.request(paths)

    def on_scanned(self, result: ScanResult) -> None:
        self._settle_s = result.settle_s
        result.wanted = [
            (o, action)
            for o, action in result.wanted
            if not (action.is_notice and (o.source in self._claims or self._orders.is_busy(o)))
        ]

    def take_up(self, notices: list[Original]) -> None:
        for notice in sorted(notices, key=lambda each: (each.status.st_mtime_ns, each.source)):
            if notice.source not in self._claims:
                self._add_claim(notice.source)

    def step(self) -> None:
        """Reviews and verdicts take turns, so that a flood of one cannot starve the other."""
        self._is_reviews_turn = not self._is_reviews_turn
        if self._is_review_due() and (self._is_reviews_turn or not self._is_claim_due()):
            only = self._reviews.paths if self._reviews.whole_at_s else None
            self._reviews = ScanSchedule(whole_at_s=math.inf)
            # The watcher has just made sure that every restore is logged.
            restores = dict(self._ledger.restored_sinks.standing)
            self._step = self._runner.spawn(self._review(only, restores))
        elif self._is_claim_due():
            (claim,) = self._timers.take_due(self._clock.now_s, most=1)
            self._step = self._runner.spawn(self._process(claim))

    def is_working(self) -> bool:
        return not self._step.is_done()

    def is_idle(self) -> bool:
        return not (self.is_working() or self._is_review_due() or self._is_claim_due())

    def _is_review_due(self) -> bool:
        return bool(self._reviews.paths) or not self._reviews.whole_at_s

    def _is_claim_due(self) -> bool:
        return not self._orders.is_paused and self._timers.is_due(self._clock.now_s)

    # From a claim to its verdict

    def _add_claim(self, source: bytes) -> Claim:
        parts = self._selector.names.parts(os.path.relpath(source, self._watch.dir))
        assert parts is not None
        claim = self._claims[source] = Claim(*parts, self._settle_s, taken_up_s=self._clock.now_s)
        self._timers.set(claim, self._clock.now_s)
        return claim

    def _source_of(self, claim: Claim) -> bytes:
        return os.path.join(self._watch.dir, claim.path + claim.suffix)

    def _is_claimed(self, claim: Claim) -> bool:
        """A reload, a pause or a stop may drop a claim during any wait."""
        return self._claims.get(self._source_of(claim)) is claim

    def _drop(self, claim: Claim) -> None:
        self._claims.pop(self._source_of(claim), None)

    async def _process(self, claim: Claim) -> None:
        try:
            if self._is_claimed(claim):
                # As a coroutine of its own, so that a bug in it fails only this notice.
                await self._runner.spawn(self._advance(claim))
        except EXPECTED as error:
            if self._is_claimed(claim):
                self._refuse(claim, error)

    async def _advance(self, claim: Claim) -> None:
        """Take a notice as far towards its verdict as it can go now."""
        began_s, synced = self._clock.now_s, self._ledger.own_positions()
        role = await self._in_watch_lane(partial(self._selector.role_of, claim, synced, began_s))
        if not self._is_claimed(claim):
            return
        if role == "data":
            self._drop(claim)
            return
        if role == "undecided" or self._orders.is_paused:
            self._postpone(claim, began_s)
            return
        selector, name, was_missing = self._selector, self._ids.next(), claim.missing
        found = await self._examine(claim, name)
        if not self._is_claimed(claim):
            return
        if found and selector is self._selector:
            await self._judge(claim, found, name)
            return
        self._postpone(claim, began_s)
        if claim.missing and not was_missing:
            late = f"{counted(claim.missing, 'file')}, for {format_duration(self._watch.wait_s)}"
            self._emit(Report("note", f"{show(self._source_of(claim))} waits for {late}"))

    async def _examine(self, claim: Claim, name: str) -> ExaminedNotice | None:
        """Checking may read for long, so it has a lane apart from the directory's other watches."""
        watch, source, now_s = self._watch, self._source_of(claim), self._clock.now_s
        objection = self._selector.objection
        examine = partial(claim_and_check.examine, watch, claim, name, objection, now_s)
        try:
            return await self._runner.work(("check", watch.dir), examine)
        finally:  # The worker may have renamed the notice to `_proc`, even if it then failed.
            if self._claims.get(source) is claim:
                self._claims[self._source_of(claim)] = self._claims.pop(source)
            else:
                self._schedule.request([self._source_of(claim)])

    async def _judge(self, claim: Claim, found: ExaminedNotice, name: str) -> None:
        selector, source = self._selector, self._source_of(claim)
        synced, now_us = self._ledger.own_positions(), self._clock.utc_us
        waited_us = int((self._clock.now_s - (claim.claimed_s or self._clock.now_s)) * 1e6)

        def judge() -> list[OfNotice]:
            selector.catch_up(synced)
            if selector.is_judged(source):
                return []
            return judgement.judge(selector, claim, found, name, [now_us - waited_us, now_us])

        events = await self._in_watch_lane(judge)
        if not self._is_claimed(claim):
            return
        if not (events and isinstance(verdict := events[-1], Judged)):
            self._reviews.request([source])
            raise XferError("it has its verdict, and has yet to be renamed")
        on_shoved = self._shoves.pop(claim, None)
        await self._log(events)
        with suppress(*EXPECTED):  # The review tries again, and reports the cause.
            await self._in_watch_lane(partial(rename_and_reply.mark, verdict))
        self._drop(claim)
        self._schedule.request([verdict.source])
        self._reviews.request([verdict.source])
        if on_shoved:
            on_shoved(verdict)

    def _postpone(self, claim: Claim, began_s: float) -> None:
        claim.postponements += 1
        now_s, pause_s = self._clock.now_s, _BACKOFF.delay_s(claim.postponements)
        if pause_s == _BACKOFF.longest_s:
            pause_s = max(pause_s, min((now_s - began_s) / _CHECKING_SHARE, _LONGEST_PAUSE_S))
        self._timers.set(claim, now_s + pause_s)

    def _refuse(self, claim: Claim, error: Exception) -> None:
        """Drop a claim that got no verdict. Unless it was shoved, a later scan finds it again."""
        self._drop(claim)
        if on_shoved := self._shoves.pop(claim, None):
            on_shoved(error)
        elif not isinstance(error, FileNotFoundError):
            self._fail(Failed(claim.path, self._source_of(claim), cause(error)))

    def _refuse_shoves(self, reason: str) -> None:
        for claim in list(self._shoves):
            self._refuse(claim, XferError(reason))

    # From a verdict to its reply

    async def _review(self, only: set[bytes] | None, restores: dict[Chain, RestoredSink]) -> None:
        orders, lifecycle, synced = self._orders, self._lifecycle, self._ledger.own_positions()
        room = 0 if orders.is_paused else MOST_IN_MEMORY - orders.unlogged_for[self._watch.to]
        review = Review(is_busy=self._is_set_busy, utc_us=self._clock.utc_us, room=room)
        try:
            await self._in_watch_lane(partial(lifecycle.review, only, synced, review))
        except EXPECTED as error:
            if not self._is_stopped:
                orders.set_unavailable(cause(error))
            return
        # After a reload or a restore the review is void, and a whole scan brings another.
        has_new_restore = restores != self._ledger.restored_sinks.standing
        if self._is_stopped or has_new_restore or lifecycle is not self._lifecycle:
            return
        if self._planner.marks:
            orders.apply_marks(self._planner.marks, review.marked)
        for failure in review.failures:
            self._fail(failure)
        events = review.events
        if not orders.is_paused:
            if review.has_more:
                self._schedule.more_for.add(self._watch.to)
            for ready in review.ready:
                for action in ready.action.by_shipment():
                    self._ship_set(ready, action)
        elif self._planner.copies_locally:
            # The originals stay during a pause. If release 0.2.0 hard-linked them into the inbox,
            # a write to one could still change the delivered file.
            events = [event for event in events if not isinstance(event, Completed)]
        if events:
            await self._log(events)
            self._reviews.request([e.source for e in events if isinstance(e, Judged | Completed)])

    def _is_set_busy(self, original: Original) -> bool:
        """Whether a review must pass over this original.

        A new ctime normally ends a back-off. It does not for a local copy, since in a set that
        release 0.2.0 began the inbox's hard links change the ctime.
        """
        is_backing_off = self._orders.retries.is_backing_off(original.source)
        return (self._planner.copies_locally and is_backing_off) or self._orders.is_busy(original)

    def _ship_set(self, ready: ReadySet, action: PlannedAction) -> None:
        judged, sinks = ready.judged, action.send_to
        # The shipment's id must be above the notice's, even if the clock has been set back.
        self._ids.move_past(judged.notice, is_from_own_log=True)
        rank = -judged.claimed_us if self._watch.newest_first else judged.claimed_us
        settings = self._orders.settings(action, judged.algorithm, rank)
        compare = sinks if action.compare or ready.is_local_copy else ()
        groups = [set_packing.PacketGroup(ready.originals)]
        plan, packer = set_packing.make(settings, groups, sinks, compare, notice=True)
        local_notice = judged.source if ready.is_local_copy else b""
        plan = structs.replace(plan, shoved=judged.shoved, lent=local_notice)
        self._orders.place(plan, packer, ready.originals, action)

    # Shared by both

    def _in_watch_lane(self, call: Callable[[], T]) -> Future[T]:
        return self._runner.work(("watch", self._watch.dir), call)

    async def _log(self, events: list[OfNotice]) -> None:
        """Wait until the events are synced, so that the next step finds them in the record."""
        self._emit(Post(self._notes, events))
        await self._runner.synced(self._notes)
        for event in events:
            if isinstance(event, Judged) and event.verdict != "done":
                text = f"{show(event.source)}: {event.verdict} notice: {event.reason}"
                self._emit(Report("problem", text))

    def _fail(self, failure: Failed) -> None:
        if self._orders.retries.is_news(failure):
            self._emit(Post(self._notes, [failure]))
        if not self._orders.retries.is_backing_off(failure.source):
            self._orders.failed(failure)
