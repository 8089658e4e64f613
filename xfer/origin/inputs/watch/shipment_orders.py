"""Place a watch's orders with the shipper, and follow them until they close."""

import math
from collections import Counter
from functools import partial

from msgspec import Struct, structs

from bus.clock import Clock
from bus.signed_streams import Topic
from xfer.base.actions import Emit, Post, Report
from xfer.base.errors import show
from xfer.config.model import Watch
from xfer.formats.events import Failed, Noted, Planned
from xfer.ledger.operator_decisions import PathMarks
from xfer.origin.inputs.scan import report_of
from xfer.origin.inputs.watch.next_action import Marked, PlannedAction
from xfer.origin.inputs.watch.retries import BACKOFF, Retries
from xfer.origin.inputs.watch.scan_requests import ScanSchedule
from xfer.origin.originals import Original
from xfer.origin.release import policy
from xfer.origin.ship.packing import Packer, ShipmentSettings
from xfer.origin.ship.shipment import Client, Observer, Order, Outcome, Release
from xfer.origin.ship.shipper import Shipper

_UNAVAILABLE_POLL_S = 1.0
# Each version of a growing file is sent whole, so a larger file waits longer before its next.
_PAUSE_S, _BYTES_PER_S = 10.0, 1e6


class _GrowingFile(Struct):
    due_s: float = 0.0
    orders: dict[str, Order] = {}  # By the sink that has yet to answer.


class GrowingFiles:
    """For each growing file: when its next version may go, and which sinks are getting one."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._files: dict[bytes, _GrowingFile] = {}
        self._file_of: dict[Order, _GrowingFile] = {}

    def wait_s(self, source: bytes) -> float:
        return max(0, self._files.get(source, _GrowingFile()).due_s - self._clock.now_s)

    def idle_sinks(self, source: bytes, sinks: tuple[str, ...]) -> tuple[str, ...]:
        """A sink that is still getting one version is not sent the next."""
        busy = self._files.get(source, _GrowingFile()).orders
        return tuple(sink for sink in sinks if sink not in busy)

    def ordered(self, original: Original, order: Order) -> None:
        file = self._file_of[order] = self._files.setdefault(original.source, _GrowingFile())
        file.due_s = self._clock.now_s + max(_PAUSE_S, original.size / _BYTES_PER_S)
        file.orders |= dict.fromkeys(order.plan.to, order)

    def answered(self, order: Order, sink: str) -> None:
        if (file := self._file_of.get(order)) and file.orders.get(sink) is order:
            del file.orders[sink]

    def closed(self, order: Order) -> None:
        self._file_of.pop(order, None)

    def prune(self) -> None:
        now_s = self._clock.now_s
        self._files = {s: f for s, f in self._files.items() if f.orders or f.due_s > now_s}


class WatchOrders(Client, Observer):
    """Owns one watch's open orders, their terms of release, and its failures and troubles."""

    watch: Watch

    def __init__(self, shipper: Shipper, clock: Clock, emit: Emit) -> None:
        self._shipper, self._clock, self._emit = shipper, clock, emit
        self.schedule = ScanSchedule()
        self.open: dict[Order, bytes] = {}  # For a notice's set, with a path that leads to it.
        self.growing, self.retries = GrowingFiles(clock), Retries(clock)
        self.inboxes: set[str] = set()  # The directory contains these, so nothing may go to them.
        self.why_unavailable = ""
        self.has_new_finding = False  # An audit has found a copy unsound since the last scan began.
        self._troubles: dict[str, str] = {}  # By sink.
        # A scan learns from the log what has been shipped, so it must be told of what is ordered
        # and not yet logged. Scans' workers read `unlogged`, which changes only between scans.
        self.unlogged: Counter[bytes] = Counter()
        self.unlogged_for: Counter[policy.Sinks] = Counter()
        self._sources_of: dict[Order, list[bytes]] = {}  # Until each order is logged.
        self._logged: list[bytes] = []  # Still in `unlogged`, for the scan that is under way.

    def configure(self, identity: bytes, topic: Topic, watch: Watch, is_paused: bool) -> None:
        """Give the open orders the watch's new terms. None may be freed earlier by the change."""
        before = self.watch if self.open else watch
        is_delay_longer = (watch.delete_after_s or 0) > (before.delete_after_s or 0)
        is_same_wait = watch.assume_closed_s == before.assume_closed_s
        # An order that waits for the other sinks would keep its files from a sink that is resumed.
        has_new_sink = not set(watch.to) <= set(before.to)
        self._identity, self.topic, self.watch, self.is_paused = identity, topic, watch, is_paused
        for order in list(self.open):
            for sink in order.plan.to:
                self._shipper.set_gate(order, sink, is_paused)
            is_due = order.release.delete and not is_delay_longer
            least_age_s = order.release.least_age_s if is_same_wait else math.inf
            order.release = self._release(order.plan, is_due, least_age_s)
            if order.plan.shipment or (order.plan.watch == identity and not has_new_sink):
                self._shipper.reconsider(order)
            else:
                self._shipper.cancel(order, "its watch was changed")

    def settings(self, action: PlannedAction, algorithm: str, rank: int) -> ShipmentSettings:
        priority = self.watch.priority if action.priority is None else action.priority
        inboxes = frozenset(self.inboxes)
        return ShipmentSettings(
            self.topic, algorithm, priority=priority, rank=rank, inboxes=inboxes
        )

    def place(
        self, plan: Planned, packer: Packer, originals: list[Original], action: PlannedAction
    ) -> None:
        """Order a shipment of these originals. In a notice's set, the notice is the last."""
        watch = self.watch
        plan = structs.replace(
            plan,
            held_by=action.held_by,
            watch=self._identity,
            growing=action.growing,
            stays=action.stays,
            delay_s=round(watch.delete_after_s or 0),
            beside=action.is_parallel_retry,
        )
        least_age_s = watch.assume_closed_s if action.least_age_s is None else action.least_age_s
        release = self._release(plan, action.is_due, least_age_s)
        order = self._order(plan, packer, release, len(originals))
        order.satisfied_us = action.satisfied_us
        self.open[order] = originals[-1].source if plan.notice else b""
        self._await_logging(order, [original.source for original in originals])
        if action.growing:
            self.growing.ordered(originals[0], order)
        self._shipper.ship(order)

    def adopt(self, plan: Planned, packer: Packer, files: int, has_unsound: bool) -> Order:
        """Make the order for a shipment that an earlier process left open.

        If any audit has found a copy unsound, it frees nothing, as after `on_unsound`.
        """
        is_due = policy.Terms.of(self.watch).frees_at_once and not has_unsound
        unread = [] if files else [original.source for original in packer.originals()]
        # Where writers cannot be seen, only a scan knows whether a wait has begun for the files.
        release = self._release(plan, is_due, math.inf)
        order = self._order(plan, packer, release, files or len(unread))
        # The set's first file leads to its notice, unless a shove has taken that file over.
        self.open[order] = plan.source if plan.notice else b""
        if unread:
            self._await_logging(order, unread)
        return order

    def on_unsound(self) -> None:
        """Leave the freeing of the open orders' files to a later scan, which knows the finding."""
        if not self.has_new_finding:
            self.has_new_finding = True
            for order in self.open:
                order.release = self._release(order.plan, False, order.release.least_age_s)

    def cancel_all(self) -> None:
        for order in list(self.open):
            self._shipper.cancel(order, "its watch was changed or removed")

    def end_grace(self) -> None:
        self._shipper.end_grace(self)

    def apply_marks(self, marks: PathMarks, marked: Marked) -> None:
        """Cancel or reorder the shipments in `marked`, and marked orders that no scan knows yet."""
        named = ((self._shipper.order_of(name), new) for name, new in marked.items())
        changes = {order: new for order, new in named if order and order in self.open}
        for order in self._sources_of:
            files = [(o.source, o.status.st_ctime_ns) for o in order.packer.originals()]
            given = [p for file in files if (p := marks.priority(*file)) is not None]
            if order.plan.to and any(marks.is_cancelled(*file) for file in files):
                changes[order] = None
            elif given:
                changes[order] = max(given)
        self._shipper.reorder({order: new for order, new in changes.items() if new is not None})
        for order in [order for order, new in changes.items() if new is None]:
            self._shipper.withdraw(order)

    def is_busy(self, original: Original) -> bool:
        """Whether a scan must pass over this original. Workers call this too."""
        return original.source in self.unlogged or self.retries.holds_back(original)

    def forget_logged(self) -> None:
        """Call only between scans. One that began earlier would not find these files in the log."""
        for source in self._logged:
            self.unlogged[source] -= 1
            if not self.unlogged[source]:
                del self.unlogged[source]
        self._logged = []

    def set_unavailable(self, reason: str) -> None:
        """Say why the directory cannot be scanned, or with "" that it can."""
        if reason:
            self.schedule.whole_at_s = self._clock.now_s + _UNAVAILABLE_POLL_S
        if reason != self.why_unavailable:
            self.why_unavailable = reason
            if reason:
                self._emit(Post(Topic(self.topic.origin), [Noted(reason)]))
            self._emit(Report("note", reason or f"the watched {show(self.watch.dir)} is back"))

    def answered(self, order: Order, sink: str, confirmed: bool) -> None:
        self.growing.answered(order, sink)
        if not (confirmed and order.plan.watch == self._identity):
            self.schedule.request_whole_by(self._clock.now_s + BACKOFF.first_s)
            self.schedule.is_owed = True
        if notice := self.open.get(order):
            self._scan_once_logged([notice])

    def logged(self, order: Order) -> None:
        if order in self._sources_of:
            sources = self._sources_of.pop(order)
            self.unlogged_for[order.plan.to] -= len(sources)
            self._emit(Post(self.topic, then=lambda: self._logged.extend(sources)))

    def closed(self, order: Order, outcome: Outcome) -> None:
        self.logged(order)
        notice = self.open.pop(order)
        self.growing.closed(order)
        again = [original.source for original in outcome.changed + outcome.spare]
        self._scan_once_logged([*again, notice] if notice else again)

    def progressed(self, sink: str, payload_bytes: int) -> None:
        self._troubles.pop(sink, None)

    def troubled(self, sink: str, reason: str) -> None:
        if self._troubles.get(sink) != reason:
            self._troubles[sink] = reason
            self._emit(Report("note", f"{sink}: {reason}"))

    def failed(self, failure: Failed) -> None:
        if self.retries.is_news(failure):
            self._emit(report_of(failure))
        self.retries.add(failure)

    def _scan_once_logged(self, paths: list[bytes]) -> None:
        self._emit(Post(self.topic, then=partial(self.schedule.request, paths)))

    def _order(self, plan: Planned, packer: Packer, release: Release, files: int) -> Order:
        order = Order(self, self, self.topic, plan, packer, release, files)
        order.lane, order.is_gated = ("read", self.watch.dir), self.is_paused
        return order

    def _await_logging(self, order: Order, sources: list[bytes]) -> None:
        self._sources_of[order] = sources
        self.unlogged.update(sources)
        self.unlogged_for[order.plan.to] += len(sources)

    def _release(self, plan: Planned, is_due: bool, least_age_s: float) -> Release:
        watch, terms = self.watch, policy.Terms.of(self.watch)
        if watch.notice or not watch.assume_closed_s:  # A notice says that its files are finished.
            least_age_s = 0.0
        if plan.lent and plan.watch == self._identity:
            # A local copy's originals go even during a pause. If release 0.2.0 began the set, the
            # inbox has hard links to them, and a write to one would change the delivered file.
            return Release(watch.to, delete=True, least_age_s=least_age_s)
        if not terms.frees or plan.stays or self.is_paused:
            return Release(watch.to)  # Without a rule, no sink is skipped.
        # If the patterns have changed, the files may be another watch's. The next scan decides.
        delete = is_due and plan.watch == self._identity and not self.has_new_finding
        return Release(watch.to, delete, watch.move_to, terms.rule, terms.grace_us, least_age_s)
