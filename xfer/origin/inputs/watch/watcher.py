"""One watch: ships each version of each file once it has settled.

Scanning is the mechanism, and file events only hurry it. What has been shipped is known from the
log, never from a file's age.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec import structs

from bus.clock import Clock
from bus.streams import Chain, Topic
from xfer.base.actions import Emit, Post, Report, Work, ignore
from xfer.base.errors import cause, show
from xfer.base.lanes import Lane
from xfer.config.model import Watch
from xfer.formats.events import Failed, Lapsed, Noted, Planned
from xfer.fs.paths import tick_of
from xfer.ledger.fold import Ledger
from xfer.ledger.restored_sinks import RestoredSink
from xfer.origin.inputs.scan import LOT_FILES, LOT_NAME_BYTES, report_of
from xfer.origin.inputs.watch.backlog import WatchBacklog, stamp_of
from xfer.origin.inputs.watch.growing_files import GrowingFiles
from xfer.origin.inputs.watch.pending_stats import PendingStats
from xfer.origin.inputs.watch.retries import FIRST_RETRY_S, Retries
from xfer.origin.inputs.watch.scanner import (
    MOST_IN_HAND,
    PlannedAction,
    ScanResult,
    Sinks,
    WatchScanner,
)
from xfer.origin.inputs.watch.settling_files import SettlingFiles
from xfer.origin.originals import Original
from xfer.origin.release import policy
from xfer.origin.release.writer_evidence import advice_on_unseen
from xfer.origin.ship import packing
from xfer.origin.ship.packing import Packer, ShipmentSettings
from xfer.origin.ship.shipment import Client, Observer, Order, Outcome, Release
from xfer.origin.ship.shipper import Shipper

RESCAN_S = 10.0  # Or a hundred times as long as a scan takes, if that is longer.
_UNAVAILABLE_POLL_S = 1.0
_PRUNE_S = 3600.0
_MOST_HINTS = 2000
_RECOUNT_SHARE, _QUICK_SCAN_S = 0.05, 0.05


class Watcher(Client, Observer):
    def __init__(
        self,
        shipper: Shipper,
        ledger: Ledger,
        clock: Clock,
        emit: Emit,
    ) -> None:
        self.watch: Watch
        self._shipper = shipper
        self._ledger, self._clock, self._emit = ledger, clock, emit
        self._is_working = self._is_stopped = self._owes_scan = False
        self._backlogs: dict[Sinks, WatchBacklog] = {}
        self._more_for: set[Sinks] = set()  # Those for which a whole scan would find more.
        self._scan_at_s, self._prune_at_s = 0.0, clock.now_s + _PRUNE_S
        self._hints: set[bytes] = set()
        self._settling = SettlingFiles()
        self._doubts: dict[Chain, RestoredSink] = {}  # The restores that its looks have known of.
        self._inboxes: set[str] = set()  # Nothing may go to one that the directory contains.
        # Ordered, but not yet in the log, where a look would find them.
        self._pending: Counter[bytes] = Counter()
        self._unlogged: dict[Order, list[bytes]] = {}
        self._logged: list[bytes] = []
        self._in_hand: Counter[Sinks] = Counter()
        self.orders: dict[Order, None] = {}
        self._growing, self._retries = GrowingFiles(clock), Retries(clock)
        self._reported: dict[tuple[bytes, str], float] = {}  # With when each was last seen.
        self._troubles: dict[str, str] = {}
        self.pending: PendingStats | None = None  # By the last whole scan.
        self._scan_began_s = self._scan_took_s = 0.0
        self._is_recounting = self._has_said_unseen = False

    def configure(
        self, identity: bytes, topic: Topic, watch: Watch, scanner: WatchScanner, is_paused: bool
    ) -> None:
        """While paused it goes on looking, but makes no packet and begins no deletion."""
        self._is_paused = is_paused
        is_no_later = self.orders and (watch.delete_after_s or 0) <= (
            self.watch.delete_after_s or 0
        )
        is_same_wait = bool(self.orders) and watch.assume_closed_s == self.watch.assume_closed_s
        # An order that waits for the others would keep its files from a sink that is resumed.
        has_new_sink = bool(self.orders) and not set(watch.to) <= set(self.watch.to)
        self._identity, self._topic, self.watch, self._scanner = identity, topic, watch, scanner
        self._settling, self._backlogs, self._scan_at_s = SettlingFiles(), {}, 0.0
        for order in list(self.orders):
            for sink in order.plan.to:
                self._shipper.set_gate(order, sink, is_paused)
            is_due = bool(is_no_later) and order.release.delete
            least_age_s = order.release.least_age_s if is_same_wait else math.inf
            order.release = self._release(order.plan, is_due, least_age_s)
            if order.plan.shipment or (order.plan.watch == identity and not has_new_sink):
                self._shipper.reconsider(order)
            else:
                self._shipper.cancel(order, "its watch was changed")

    def adopt(self, plan: Planned, packer: Packer, files: int) -> Order:
        """The order for a shipment that an earlier process left open."""
        unread = [] if files else [original.source for original in packer.originals()]
        # Where writers cannot be seen, only a scan knows whether a wait has begun for its files.
        need = PlannedAction(plan.to, is_due=not self.watch.delete_after_s, least_age_s=math.inf)
        order = self._order(plan, packer, files or len(unread), need)
        if unread:
            self._await_logging(order, unread)
        return order

    def stop(self) -> None:
        self._is_stopped = True
        for order in list(self.orders):
            self._shipper.cancel(order, "its watch was changed or removed")

    def hint(self, paths: Iterable[bytes] | None) -> None:
        self._hints.update(paths or ())
        if paths is None or len(self._hints) > _MOST_HINTS:
            self._scan_at_s, self._hints = 0.0, set()

    def retry(self) -> None:
        self._retries, self._scan_at_s = Retries(self._clock), 0.0

    def recount(self) -> None:
        """For somebody who looks at the status. It may take only a small share of the time."""
        now_s = self._clock.now_s
        if self.pending and (now_s - self._scan_began_s) * _RECOUNT_SHARE >= self._scan_took_s:
            self._is_recounting = True
            if self._scan_at_s < float("inf"):  # Else one is under way.
                self.hint(None)

    def is_counting(self) -> bool:
        """Whether a recount is about to end."""
        return self._scan_took_s < _QUICK_SCAN_S and self._is_recounting

    def trouble(self) -> str:
        return self._troubles.get("", "")

    def is_idle(self) -> bool:
        """Whether all is ordered that can be without waiting for a writer."""
        is_looking = self._is_working or self._owes_scan or self._scan_at_s <= self._clock.now_s
        return not (is_looking or self._backlog_in_turn() or self._settling.is_expecting())

    def is_finished(self) -> bool:
        """Whether a whole scan since it was configured has found nothing left to do."""
        if self.pending is None or self.pending.watch != self.watch or self._is_paused:
            return False
        is_at_rest = self.is_idle() and not (self.orders or self._settling or self.trouble())
        return is_at_rest and self.pending.is_all_final()

    def is_unavailable_and_idle(self) -> bool:
        return bool(self.trouble()) and not (self.orders or self._is_paused)

    def tick(self) -> None:
        now_s = self._clock.now_s
        self.hint(self._retries.take_due() + self._settling.to_poll(now_s))
        if now_s >= self._prune_at_s:
            self._prune_at_s = now_s + _PRUNE_S
            self._retries.prune()
            self._growing.prune()
            self._reported = {
                key: at_s for key, at_s in self._reported.items() if at_s > now_s - _PRUNE_S
            }
            self._emit(Work("watch", self._scanner.prune, self._on_pruned, ignore))

    def pump(self) -> None:
        if self._is_working or self._is_stopped:
            return
        for source in self._logged:  # No look is under way that predates them.
            self._pending[source] -= 1
            if not self._pending[source]:
                del self._pending[source]
        self._logged = []
        doubts = self._ledger.doubts.standing
        if doubts != self._doubts:  # What looks have found may rest on receipts that are void now.
            self._settling, self._scan_at_s = SettlingFiles(), 0.0
            if not all(doubt.is_logged for doubt in doubts.values()):
                return  # So would a new look, which goes by the log.
            self._doubts = dict(doubts)
        self._step()

    def _step(self) -> None:
        now_s = self._clock.now_s
        if self._settling.is_due(now_s):
            due = self._settling.take_due(now_s, MOST_IN_HAND)
            self._confirm(due, is_few=len(due) <= LOT_FILES)
        elif now_s >= self._scan_at_s:
            self._look(None)
        elif self._hints:
            self._look(self._hints)
        elif backlog := self._backlog_in_turn():
            self._look(set(), backlog)
        elif self._is_hungry() and not self._settling.is_expecting():
            self._more_for, self._scan_at_s = set(), min(self._scan_at_s, now_s + 1)

    def answered(self, order: Order, sink: str, confirmed: bool) -> None:
        self._growing.answered(order, sink)
        if not (confirmed and order.plan.watch == self._identity):
            self._scan_at_s = min(self._scan_at_s, self._clock.now_s + FIRST_RETRY_S)
            self._owes_scan = True

    def logged(self, order: Order) -> None:
        if order in self._unlogged:
            sources = self._unlogged.pop(order)
            self._in_hand[order.plan.to] -= len(sources)
            self._emit(Post(self._topic, then=lambda: self._logged.extend(sources)))

    def closed(self, order: Order, outcome: Outcome) -> None:
        self.logged(order)
        del self.orders[order]
        self._growing.closed(order)
        again = [original.source for original in outcome.changed + outcome.spare]
        self._emit(Post(self._topic, then=partial(self.hint, again)))

    def progressed(self, sink: str, payload_bytes: int) -> None:
        self._troubles.pop(sink, None)

    def troubled(self, sink: str, reason: str) -> None:
        if self._troubles.get(sink) != reason:
            self._troubles[sink] = reason
            self._emit(Report("note", f"{sink}: {reason}" if sink else reason))

    def failed(self, failure: Failed) -> None:
        if self._retries.is_news(failure):
            self._emit(report_of(failure))
        self._retries.add(failure)

    def _is_current(self, scanner: WatchScanner) -> bool:
        """Whether what it has just found may still be ordered. If not, a whole scan follows."""
        return scanner is self._scanner and self._doubts == self._ledger.doubts.standing

    def _is_hungry(self) -> bool:
        return any(self._in_hand[sinks] < LOT_FILES for sinks in self._more_for)

    def _backlog_in_turn(self) -> WatchBacklog | None:
        """Early enough that the sinks never run dry."""
        if self._is_paused:
            return None
        most = MOST_IN_HAND // 2 - len(self._settling)
        waiting = self._backlogs.items()
        return next((each for to, each in waiting if each and self._in_hand[to] <= most), None)

    def _look(self, only: set[bytes] | None, backlog: WatchBacklog | None = None) -> None:
        """At the whole directory, at some paths, or at the next of a backlog."""
        began_s, scanner = self._clock.now_s, self._scanner
        backlogs = {} if only is None else self._backlogs
        taken: dict[bytes, int] = {}

        def look() -> Iterator[ScanResult | None]:
            taken.update(backlog.take(-(-MOST_IN_HAND // 3)) if backlog else ())
            yield from scanner.look(taken or only, self._is_busy, synced, utc_us, backlogs, pending)

        def looked(seen: ScanResult | Exception) -> None:
            self._is_working = False
            if only is None and self._scan_at_s:  # Else another was asked for meanwhile.
                pause_s = max(RESCAN_S, 100 * (self._clock.now_s - began_s))
                self._scan_at_s = min(self._scan_at_s, self._clock.now_s + min(pause_s, 600))
            if only is None:
                self._scan_began_s, self._scan_took_s = began_s, self._clock.now_s - began_s
                self._is_recounting = False
            if isinstance(seen, Exception):
                self._on_unavailable(cause(seen))
            elif scanner is self._scanner:
                self._inboxes = seen.inboxes if only is None else self._inboxes | seen.inboxes
                if pending and pending.why_unseen and not self._has_said_unseen:
                    self._has_said_unseen = True
                    self._emit(Report("note", advice_on_unseen(self.watch, pending.why_unseen)))
                self.pending, self._backlogs = pending or self.pending, backlogs
                self._on_seen(seen, taken, backlog.seen_s if backlog else 0)

        self._is_working, self._hints = True, set()
        synced, utc_us, pending = self._ledger.own_positions(), self._clock.utc_us, None
        if only is None:
            self._scan_at_s, self._owes_scan = float("inf"), False
            failures, blocked = self._retries.failures, self._settling.blocked()
            pending = PendingStats(self.watch, self._ledger, failures, blocked, utc_us)
        self._go_through(look(), looked)

    def _go_through(
        self, steps: Iterator[ScanResult | None], then: Callable[[ScanResult | Exception], None]
    ) -> None:
        """A closure that named itself would keep a replaced backlog until cycles are collected."""

        def stepped(seen: ScanResult | Exception | None) -> None:
            if seen is None:
                self._go_through(steps, then)
            else:
                then(seen)

        self._emit(Work("watch", steps.__next__, stepped, stepped))

    def _is_busy(self, original: Original) -> bool:
        """Called by the worker."""
        return original.source in self._pending or self._retries.holds_back(original)

    def _on_unavailable(self, reason: str) -> None:
        if self._troubles.get("") != reason:
            self._emit(Post(Topic(self._topic.origin), [Noted(reason)]))
        self.troubled("", reason)
        self._scan_at_s = self._clock.now_s + _UNAVAILABLE_POLL_S

    def _on_seen(self, seen: ScanResult, stamps: dict[bytes, int], since_s: float) -> None:
        """An original that still has its stamp of `stamps` has been settling since that time."""
        now_s = self._clock.now_s
        if self._troubles.pop("", None):
            self._emit(Report("note", f"the watched {show(self.watch.dir)} is back"))
        if seen.is_short_of_space:
            self._shipper.hurry(self)
        if self._scanner.marks:
            self._heed_marks(seen)
        if self._is_paused:
            return
        self._more_for |= seen.has_more_for
        for backlog in seen.backlogs:
            backlog.seen_s = now_s
        for problem in seen.problems:
            if (problem.source, problem.reason) not in self._reported:
                self._emit(Post(self._topic, [problem]))
                self._emit(report_of(problem))
            self._reported[problem.source, problem.reason] = now_s
        for original, need in seen.wanted:
            wait_s = 0 if need.held_by or need.beside else seen.settle_s
            if need.growing:
                wait_s = self._growing.wait_s(original.source)
            elif stamps.get(original.source) == stamp_of(original):
                wait_s = max(0, wait_s - (now_s - since_s))
            elif (tick_s := tick_of(original.status.st_ctime_ns) / 1e9) >= 1 and not need.held_by:
                # A file server's clock may differ from ours, so only we can count that tick out.
                wait_s = max(wait_s, tick_s)
            self._settling.add(original, need, now_s, wait_s)

    def _on_pruned(self, unmarked: list[bytes]) -> None:
        self._emit(Post(Topic(self._topic.origin), [Lapsed(path) for path in unmarked]))

    def _heed_marks(self, seen: ScanResult) -> None:
        """A look knows the files that are in the log. The others are known only here."""
        marks, shipper = self._scanner.marks, self._shipper
        named = ((shipper.order_of(name), new) for name, new in seen.marked.items())
        changes = {order: new for order, new in named if order in self.orders and order}
        for order in self._unlogged:
            files = [(o.source, o.status.st_ctime_ns) for o in order.packer.originals()]
            given = [p for file in files if (p := marks.priority(*file)) is not None]
            if order.plan.to and any(marks.is_cancelled(*file) for file in files):
                changes[order] = None
            elif given:
                changes[order] = max(given)
        shipper.reorder({order: new for order, new in changes.items() if new is not None})
        for order in [order for order, new in changes.items() if new is None]:
            shipper.withdraw(order)

    def _confirm(
        self, due: list[tuple[Original, PlannedAction]], is_few: bool, singly: int = 0
    ) -> None:
        """A lot at a time, so that the first is on its way while the next is looked at.

        The first `singly` files are taken one by one, to find the one that made their lot fail.
        """
        count = 1 if singly > 0 else LOT_FILES
        wanted, rest, scanner = due[:count], due[count:], self._scanner

        def confirmed(results: list[Original | Failed | bool]) -> None:
            self._is_working = False
            if self._is_stopped or not self._is_current(scanner):
                return
            ready: dict[tuple[PlannedAction, int, bool], list[Original]] = defaultdict(list)
            for (original, need), result in zip(wanted, results, strict=True):
                if isinstance(result, Original):
                    ready[need, result.place.mode, result.kind == "directory"].append(result)
                elif isinstance(result, Failed):
                    self.failed(result)
                (self._settling.block if result is True else self._settling.done)(original.source)
            for (need, *_), originals in ready.items():
                for sinks in zip(need.send_to) if need.beside else [need.send_to]:
                    self._ship(structs.replace(need, send_to=sinks), originals.copy(), is_few)
            if rest:
                self._confirm(rest, is_few, singly - 1)

        def failed(error: Exception) -> None:
            self._is_working = False
            if self._is_stopped or not self._is_current(scanner):
                return
            suspects = [each for each in wanted if each[0].source not in self._pending]
            if len(wanted) == 1:
                self.failed(wanted[0][0].failed(cause(error)))
                self._settling.done(wanted[0][0].source)
                suspects = []
            if suspects or rest:
                self._confirm(suspects + rest, is_few, len(suspects))

        self._is_working = True
        # Beside the reader, two threads of many small calls would fight over the interpreter lock.
        lane: Lane = "watch" if is_few else ("read", self.watch.dir)
        self._emit(Work(lane, partial(scanner.confirm, wanted), confirmed, failed))

    def _ship(self, need: PlannedAction, originals: list[Original], is_few: bool) -> None:
        watch = self.watch
        originals.sort(key=lambda o: o.status.st_mtime_ns, reverse=watch.newest_first)
        priority = watch.priority if need.priority is None else need.priority
        # What goes ahead of those in hand may exceed the bound.
        most = 2 * MOST_IN_HAND if priority > watch.priority else MOST_IN_HAND
        room = most if watch.newest_first and is_few else max(0, most - self._in_hand[need.send_to])
        for original in originals[room:]:
            backlog = self._scanner.backlog_for(need.send_to, self._backlogs)
            backlog.add(self._scanner.turn_of(original, need), original)
        del originals[room:]
        groups = ([o] for o in originals) if need.growing else _in_shipments(originals)
        for together in groups:
            first, sinks = together[0], need.send_to
            if need.growing and not (sinks := self._growing.free_sinks(first.source, sinks)):
                continue
            micros = max(-(1 << 62), min(first.status.st_mtime_ns // 1000, 1 << 62))
            rank = -micros if watch.newest_first else micros
            algorithm, inboxes = need.algorithm or watch.algorithm, frozenset(self._inboxes)
            terms = ShipmentSettings(self._topic, algorithm, 0, priority, rank, inboxes)
            plan = self._as_needed(terms.plan(together, sinks, sinks if need.compare else ()), need)
            order = self._order(plan, packing.packer(together, need.growing), len(together), need)
            order.satisfied_us = need.satisfied_us
            self._await_logging(order, [original.source for original in together])
            if need.growing:
                self._growing.ordered(first, order)
            self._shipper.ship(order)

    def _as_needed(self, plan: Planned, need: PlannedAction) -> Planned:
        return structs.replace(
            plan,
            held_by=need.held_by,
            watch=self._identity,
            growing=need.growing,
            stays=need.stays,
            delay_s=round(self.watch.delete_after_s or 0),
            beside=need.beside,
        )

    def _order(self, plan: Planned, packer: Packer, files: int, need: PlannedAction) -> Order:
        least_age_s = self.watch.assume_closed_s if need.least_age_s is None else need.least_age_s
        release = self._release(plan, need.is_due, least_age_s)
        order = Order(
            self, self, self._topic, plan, packer, release, files, ("read", self.watch.dir)
        )
        order.is_gated, self.orders[order] = self._is_paused, None
        return order

    def _await_logging(self, order: Order, sources: list[bytes]) -> None:
        self._unlogged[order] = sources
        self._pending.update(sources)
        self._in_hand[order.plan.to] += len(sources)

    def _release(self, plan: Planned, is_due: bool, least_age_s: float) -> Release:
        watch = self.watch
        if watch.notice or not watch.assume_closed_s:  # A notice says that its files are finished.
            least_age_s = 0.0
        if plan.lent and plan.watch == self._identity:
            # A rename is finished regardless, or a write to the first name would reach the inbox.
            return Release(watch.to, delete=True, least_age_s=least_age_s)
        terms = policy.Terms.of(watch)
        if not terms.frees or plan.stays or self._is_paused:
            return Release(watch.to)  # No sink is ever skipped.
        # Under other patterns its files may be another watch's. The next scan decides.
        delete = is_due and plan.watch == self._identity
        return Release(watch.to, delete, watch.move_to, terms.rule, terms.grace_us, least_age_s)


def _in_shipments(originals: list[Original]) -> Iterable[list[Original]]:
    return packing.in_lots(originals, LOT_FILES, LOT_NAME_BYTES)
