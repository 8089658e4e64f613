"""Run one watch: scan its directory, let each new version of a file settle, and order it once.

Scans find everything, and file events only make one happen sooner. What has been shipped is known
from the log, never from a file's age.

A watch takes one step at a time. Its steps run in the lane `("watch", directory)`, which also
keeps apart the watches of one directory, and a watch and the one that replaces it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from bus.clock import Clock
from bus.signed_streams import Chain, Topic
from xfer.base.actions import Emit, Post, Report, Work, ignore
from xfer.base.errors import cause
from xfer.base.worker_lanes import Lane
from xfer.config.model import Watch
from xfer.formats.events import Failed, Lapsed
from xfer.fs.paths import tick_of
from xfer.ledger.fold import Ledger
from xfer.ledger.restored_sinks import RestoredSink
from xfer.origin.inputs.scan import BATCH_FILES, BATCH_NAME_BYTES, report_of
from xfer.origin.inputs.watch.backlog import MOST_IN_MEMORY, WatchBacklog, new_backlogs, stamp_of
from xfer.origin.inputs.watch.next_action import PlannedAction, Wanted
from xfer.origin.inputs.watch.retries import Retries
from xfer.origin.inputs.watch.scanner import ScanResult, WatchScanner
from xfer.origin.inputs.watch.settling_files import SettlingFiles
from xfer.origin.inputs.watch.shipment_orders import WatchOrders
from xfer.origin.inputs.watch.waiting_counts import PendingStats
from xfer.origin.originals import Original
from xfer.origin.release.writer_evidence import advice_on_unseen
from xfer.origin.ship import packing

RESCAN_S = 10.0  # Or a hundred times as long as a scan takes, if that is longer.
_LONGEST_RESCAN_S = 600.0
_PRUNE_S = 3600.0
_RECOUNT_SHARE = 0.05  # Of the time, for the scans that status asks for.
_QUICK_SCAN_S = 0.05


class Intake:
    """Judges the notices that a watch's scans find. This one, for a plain watch, does nothing."""

    def configure(self, scanner: WatchScanner) -> None:
        """The watch has a new configuration, and a whole scan follows."""

    def stop(self) -> None:
        """The watch has been removed."""

    def on_scan_begun(self, paths: Iterable[bytes] | None) -> None:
        """These paths may have changed. None means that any may have."""

    def on_scanned(self, result: ScanResult) -> None:
        """May remove from `result.wanted` the notices that it has taken up already."""

    def take_up(self, notices: list[Original]) -> None:
        """These notices have settled."""

    def step(self) -> None:
        """Begin a step, if one is due. The watcher takes none while `is_working`."""

    def is_working(self) -> bool:
        return False

    def is_idle(self) -> bool:
        return True


class Watcher:
    """Owns one watch's scans, backlogs and settling files. It outlasts reloads."""

    def __init__(
        self, orders: WatchOrders, intake: Intake, ledger: Ledger, clock: Clock, emit: Emit
    ) -> None:
        self.orders, self.intake, self._schedule = orders, intake, orders.schedule
        self._ledger, self._clock, self._emit = ledger, clock, emit
        self._is_working = self._is_stopped = self._is_intakes_turn = False
        self._prune_at_s = clock.now_s + _PRUNE_S
        self._restores: dict[Chain, RestoredSink] = {}  # Those that the scans have allowed for.
        self._reported: dict[tuple[bytes, str], float] = {}  # Problems, and when last seen.
        self.pending: PendingStats | None = None  # From the last whole scan.
        self._scan_began_s = self._scan_took_s = 0.0
        self._is_recounting = self._has_said_unseen = False

    @property
    def watch(self) -> Watch:
        return self.orders.watch

    def configure(
        self, identity: bytes, topic: Topic, scanner: WatchScanner, is_paused: bool
    ) -> None:
        """Call before any other method. A paused watch scans, but packs and frees nothing."""
        self._scanner, self._settling = scanner, SettlingFiles()
        self._backlogs = new_backlogs(scanner.directory.home)
        self._schedule.request(None)
        self.orders.configure(identity, topic, scanner.directory.watch, is_paused)
        self.intake.configure(scanner)

    def stop(self) -> None:
        self._is_stopped = True
        self.orders.cancel_all()
        self.intake.stop()

    def hint(self, paths: Iterable[bytes] | None) -> None:
        """These paths may have changed. None means that any may have."""
        self._schedule.request(paths)

    def retry(self) -> None:
        self.orders.retries = Retries(self._clock)
        self._schedule.request(None)

    def recount(self) -> None:
        """Scan for somebody who is looking at the status, unless that would take too much time."""
        now_s = self._clock.now_s
        if self.pending and (now_s - self._scan_began_s) * _RECOUNT_SHARE >= self._scan_took_s:
            self._is_recounting = True
            if self._schedule.whole_at_s < math.inf:
                self._schedule.request(None)

    def is_counting(self) -> bool:
        """Whether a recount is likely to end soon enough to wait for."""
        return self._scan_took_s < _QUICK_SCAN_S and self._is_recounting

    def trouble(self) -> str:
        return self.orders.why_unavailable

    def is_idle(self) -> bool:
        """Whether everything has been ordered that can be without waiting for a writer."""
        schedule = self._schedule
        is_due = schedule.is_owed or schedule.paths or schedule.whole_at_s <= self._clock.now_s
        has_more = is_due or self._next_backlog() or self._settling.is_expecting()
        return not (self._is_working or has_more) and self.intake.is_idle()

    def is_finished(self) -> bool:
        """Whether a whole scan under the present configuration has found nothing left to do."""
        if self.pending is None or self.pending.watch != self.watch or self.orders.is_paused:
            return False
        has_work = self.orders.open or self._settling or self.trouble()
        return self.is_idle() and not has_work and self.pending.is_all_final()

    def is_unavailable_and_idle(self) -> bool:
        return bool(self.trouble()) and not (self.orders.open or self.orders.is_paused)

    def tick(self) -> None:
        now_s = self._clock.now_s
        self._schedule.request(self.orders.retries.take_due() + self._settling.to_poll(now_s))
        if now_s >= self._prune_at_s:
            self._prune_at_s = now_s + _PRUNE_S
            self.orders.retries.prune()
            self.orders.growing.prune()
            since_s = now_s - _PRUNE_S
            self._reported = {key: at_s for key, at_s in self._reported.items() if at_s > since_s}
            lane: Lane = ("watch", self.watch.dir)
            self._emit(Work(lane, self._scanner.prune, self._on_pruned, ignore))

    def pump(self) -> None:
        if self._is_working or self._is_stopped or self.intake.is_working():
            return
        self.orders.forget_logged()
        restores = self._ledger.restored_sinks.standing
        if restores != self._restores:
            # What the scans have found may rest on receipts that a restore has voided.
            self._settling = SettlingFiles()
            self._schedule.request(None)
            if not all(restore.is_logged for restore in restores.values()):
                return  # A new scan would count those receipts too, since it goes by the log.
            self._restores = dict(restores)
        # The two take turns to go first, so that a flood of work for one cannot starve the other.
        self._is_intakes_turn = not self._is_intakes_turn
        if self._is_intakes_turn:
            self.intake.step()
        if not self.intake.is_working():
            self._step()
            if not self._is_working:
                self.intake.step()

    def _step(self) -> None:
        now_s, schedule = self._clock.now_s, self._schedule
        if self._settling.is_due(now_s):
            due = self._settling.take_due(now_s, MOST_IN_MEMORY)
            self._confirm(due, is_few=len(due) <= BATCH_FILES)
        elif now_s >= schedule.whole_at_s:
            self._scan(None)
        elif schedule.paths:
            self._scan(schedule.paths)
        elif backlog := self._next_backlog():
            self._scan(set(), backlog)
        elif self._is_running_dry() and not self._settling.is_expecting():
            schedule.more_for = set()
            schedule.request_whole_by(now_s + 1)

    def _is_current(self, scanner: WatchScanner) -> bool:
        """Whether what this scanner has found may still be ordered."""
        has_new_restore = self._restores != self._ledger.restored_sinks.standing
        return scanner is self._scanner and not (has_new_restore or self._is_stopped)

    def _is_running_dry(self) -> bool:
        return any(self.orders.unlogged_for[to] < BATCH_FILES for to in self._schedule.more_for)

    def _next_backlog(self) -> WatchBacklog | None:
        """A backlog to take from now, early enough that its sinks never run out of work."""
        if self.orders.is_paused:
            return None
        most, unlogged_for = MOST_IN_MEMORY // 2 - len(self._settling), self.orders.unlogged_for
        waiting = list(self._backlogs.items())  # A scan's worker may be adding one.
        return next((each for to, each in waiting if each and unlogged_for[to] <= most), None)

    def _scan(self, only: set[bytes] | None, backlog: WatchBacklog | None = None) -> None:
        """Scan the whole directory, or some paths, or the next part of a backlog."""
        began_s, scanner, schedule = self._clock.now_s, self._scanner, self._schedule
        backlogs = new_backlogs(scanner.directory.home) if only is None else self._backlogs
        synced, utc_us, pending = self._ledger.own_positions(), self._clock.utc_us, None
        taken: dict[bytes, int] = {}

        def scan() -> Iterator[ScanResult | None]:
            if backlog:
                taken.update(backlog.take(math.ceil(MOST_IN_MEMORY / 3)))
            yield from scanner.scan(
                taken or only,
                is_busy=self.orders.is_busy,
                synced=synced,
                utc_us=utc_us,
                backlogs=backlogs,
                pending=pending,
            )

        def scanned(result: ScanResult | Exception) -> None:
            self._is_working = False
            if only is None:
                took_s = self._clock.now_s - began_s
                self._scan_began_s, self._scan_took_s, self._is_recounting = began_s, took_s, False
                pause_s = min(max(RESCAN_S, 100 * took_s), _LONGEST_RESCAN_S)
                schedule.request_whole_by(self._clock.now_s + pause_s)
            if isinstance(result, Exception):
                self.orders.set_unavailable(cause(result))
            elif scanner is self._scanner:
                known = set() if only is None else self.orders.inboxes
                self.orders.inboxes = known | result.inboxes
                if pending and pending.why_unseen and not self._has_said_unseen:
                    self._has_said_unseen = True
                    self._emit(Report("note", advice_on_unseen(self.watch, pending.why_unseen)))
                self.pending, self._backlogs = pending or self.pending, backlogs
                self._on_scanned(result, taken, backlog.seen_s if backlog else 0)

        self._is_working, schedule.paths = True, set()
        self.orders.has_new_finding = False
        if only is None:
            schedule.whole_at_s, schedule.is_owed = math.inf, False
            failures, blocked = self.orders.retries.failures, self._settling.blocked()
            pending = PendingStats(self.watch, self._ledger, failures, blocked, utc_us)
        self.intake.on_scan_begun(only)
        self._continue_scan(scan(), scanned)

    def _continue_scan(
        self, steps: Iterator[ScanResult | None], then: Callable[[ScanResult | Exception], None]
    ) -> None:
        # A closure that called itself would be a reference cycle, and would keep the files of a
        # replaced backlog open until the cycle collector ran.
        def stepped(result: ScanResult | Exception | None) -> None:
            if result is None:
                self._continue_scan(steps, then)
            else:
                then(result)

        self._emit(Work(("watch", self.watch.dir), steps.__next__, stepped, stepped))

    def _on_scanned(self, result: ScanResult, stamps: dict[bytes, int], since_s: float) -> None:
        """An original that still has its stamp in `stamps` has been settling since `since_s`."""
        now_s, orders = self._clock.now_s, self.orders
        self.intake.on_scanned(result)
        orders.set_unavailable("")
        if result.is_disk_low:
            orders.end_grace()
        if marks := self._scanner.planner.marks:
            orders.apply_marks(marks, result.marked)
        if orders.is_paused:
            return
        self._schedule.more_for |= result.has_more_for
        for backlog in result.backlogs:
            backlog.seen_s = now_s
        for problem in result.problems:
            if (problem.source, problem.reason) not in self._reported:
                self._emit(Post(orders.topic, [problem]))
                self._emit(report_of(problem))
            self._reported[problem.source, problem.reason] = now_s
        for original, action in result.wanted:
            wait_s = 0 if action.held_by or action.is_parallel_retry else result.settle_s
            if action.growing:
                wait_s = orders.growing.wait_s(original.source)
            elif stamps.get(original.source) == stamp_of(original):
                wait_s = max(0, wait_s - (now_s - since_s))
            elif (tick_s := tick_of(original.status.st_ctime_ns) / 1e9) >= 1 and not action.held_by:
                # With coarse times, a write within the same tick would not show. A file server's
                # clock may differ from ours, so wait for one whole tick by our own.
                wait_s = max(wait_s, tick_s)
            self._settling.add(original, action, now_s, wait_s)

    def _on_pruned(self, gone: list[bytes]) -> None:
        self._emit(Post(Topic(self._ledger.node), [Lapsed(path) for path in gone]))

    def _confirm(self, due: Wanted, is_few: bool, singly: int = 0) -> None:
        """Check and order settled originals in batches, so that the first batch leaves early.

        The first `singly` originals are taken one by one, to find which made their batch fail.
        """
        count = 1 if singly > 0 else BATCH_FILES
        wanted, rest, scanner = due[:count], due[count:], self._scanner

        def confirmed(results: list[Original | Failed | bool]) -> None:
            self._is_working = False
            if not self._is_current(scanner):
                return
            ready: dict[tuple[PlannedAction, int, bool], list[Original]] = defaultdict(list)
            for (original, action), result in zip(wanted, results, strict=True):
                if isinstance(result, Original):
                    ready[action, result.place.mode, result.kind == "directory"].append(result)
                elif isinstance(result, Failed):
                    self.orders.failed(result)
                (self._settling.block if result is True else self._settling.done)(original.source)
            for (action, *_), originals in ready.items():
                if action.is_notice:
                    self.intake.take_up(originals)
                    continue
                for each in action.by_shipment():
                    self._ship(each, originals.copy(), is_few)
            if rest:
                self._confirm(rest, is_few, singly - 1)

        def failed(error: Exception) -> None:
            self._is_working = False
            if not self._is_current(scanner):
                return
            suspects = [(o, action) for o, action in wanted if o.source not in self.orders.unlogged]
            if len(wanted) == 1:
                (culprit, _), suspects = wanted[0], []
                self.orders.failed(culprit.failed(cause(error)))
                self._settling.done(culprit.source)
            if suspects or rest:
                self._confirm(suspects + rest, is_few, len(suspects))

        self._is_working = True
        # Many files are checked in the reader's lane. A second thread that made as many small
        # calls would only contend with the reader for the interpreter lock.
        lane: Lane = ("watch" if is_few else "read", self.watch.dir)
        self._emit(Work(lane, partial(scanner.confirm, wanted), confirmed, failed))

    def _ship(self, action: PlannedAction, originals: list[Original], is_few: bool) -> None:
        watch, orders = self.watch, self.orders
        originals.sort(key=lambda o: o.status.st_mtime_ns, reverse=watch.newest_first)
        # Files that go ahead of those already ordered may exceed the bound on memory.
        room = MOST_IN_MEMORY * (2 if (action.priority or 0) > watch.priority else 1)
        if not (watch.newest_first and is_few):
            room = max(0, room - orders.unlogged_for[action.send_to])
        for original in originals[room:]:
            self._backlogs[action.send_to].add(self._scanner.rank_of(original, action), original)
        most_files = 1 if action.growing else BATCH_FILES
        for batch in packing.in_bounded_shipments(originals[:room], most_files, BATCH_NAME_BYTES):
            first, sinks = batch[0], action.send_to
            if action.growing and not (sinks := orders.growing.idle_sinks(first.source, sinks)):
                continue
            mtime_us = max(-(1 << 62), min(first.status.st_mtime_ns // 1000, 1 << 62))
            rank = -mtime_us if watch.newest_first else mtime_us
            settings = orders.settings(action, action.algorithm or watch.algorithm, rank)
            plan = settings.plan(batch, sinks, sinks if action.compare else ())
            orders.place(plan, packing.packer(batch, action.growing), batch, action)
