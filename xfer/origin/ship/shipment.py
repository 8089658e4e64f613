"""Define an order, and track one open shipment at its origin with what its receipts prove.

Only a sink's receipt for the right digest counts. A hop's acknowledgement never does.
"""

import math
from collections.abc import Callable, Container

from msgspec import Struct

from bus.release_rules import Rule
from bus.signed_streams import Topic
from xfer.base.ranges import Ranges
from xfer.base.worker_lanes import Lane
from xfer.formats.events import Displaced, Failed, Packed, Planned, Receipt
from xfer.formats.shipment_kinds import kind_of, notice_of
from xfer.ledger.holders import Holders
from xfer.origin.originals import Original, Reading
from xfer.origin.release import policy
from xfer.origin.ship.packing import Packer
from xfer.origin.ship.sink_transfer import SinkTransfer


class Outcome(Struct):
    """What became of a closed order's originals, for its client to act on."""

    deleted: list[Original] = []
    changed: list[Original] = []
    spare: list[Original] = []
    deferred: list[Original] = []  # Their writers cannot be seen, and they are too fresh to free.


class Observer:
    """Hears how a send's or a watch's orders are getting on. By default it ignores the news."""

    # Sources that must stay, because an audit has found a copy unsound. Workers read this live.
    unsound: Container[bytes] = ()

    def progressed(self, sink: str, payload_bytes: int) -> None:
        """That many more bytes have left for the sink. A negative count must be sent again."""

    def troubled(self, sink: str, reason: str) -> None:
        """The sink, or a relay on the way to it, cannot take packets for now."""

    def failed(self, failure: Failed) -> object:
        """An original could not be read, delivered or freed."""

    def displaced(self, sink: str, event: Displaced) -> None:
        """The sink held other content under that name, and has kept both."""

    def delivered(self, sink: str, originals: list[Original], had: list[Original]) -> None:
        """The sink has confirmed `originals`, which were sent, and `had`, which it held already."""


class Client:
    """Has placed an order, and hears of its milestones. By default it ignores them."""

    def answered(self, order: "Order", sink: str, confirmed: bool) -> None:
        """Called once for each sink of the order, also if that is cancelled or given up."""

    def logged(self, order: "Order") -> None:
        """The order's `file` lines are in the log."""

    def closed(self, order: "Order", outcome: Outcome) -> None:
        """The shipper has finished with the order."""


class Release(Struct, frozen=True):
    """When a shipment may close, and what then becomes of its originals."""

    sinks: tuple[str, ...] = ()  # Every sink that should hold them, even if not in this shipment.
    delete: bool = False
    move_to: bytes = b""  # If set, they are moved there and not unlinked.
    rule: Rule | None = None  # None requires every sink.
    grace_us: int = 0
    # Where writers cannot be seen: how old an original's times must be for it to be freed.
    least_age_s: float = math.inf

    def terms(self) -> policy.Terms:
        """The policy's terms. They have no delay: while one remains, `delete` is false instead."""
        return policy.Terms(self.sinks, self.rule, self.grace_us)


class Order(Struct, eq=False):
    """A request to ship some originals together."""

    client: Client
    observer: Observer
    topic: Topic
    plan: Planned  # Its name is given when it is first needed.
    packer: Packer
    release: Release
    files: int
    lane: Lane = "read"  # Where its packets are made. Keyed, if that reads a user's file system.
    satisfied_us: int = 0  # When the rule came to hold, if it has.
    is_gated: bool = False  # Nothing goes to a sink until the client opens its gate.
    # Whether a packet's bytes are available. Asked before each is made, and False closes the gate.
    is_at_hand: Callable[[int], bool] | None = None


class Shipment:
    """Owns the state of one order from when it is placed until its originals are freed."""

    def __init__(self, order: Order, priority: int, serial: int) -> None:
        self.order, self.kind = order, kind_of(order.plan)
        self.rank = (-priority, order.plan.rank, serial)
        self.transfers = {sink: SinkTransfer(order.plan, sink) for sink in order.plan.to}
        self.packed: Packed | None = None
        # The files as they were read, or once memory is short a call that reads them from the log.
        self.readings: list[Reading] | Callable[[], list[Reading]] = []
        self.outcome = Outcome()
        self.is_closed = self.is_being_read = self.has_said_satisfied = False
        # True if the disk is low, or a scan has already skipped the other sinks.
        self.is_grace_cut_short = bool(order.satisfied_us) and not order.plan.to
        self.said_done: tuple[str, ...] = ()  # The sinks in its last `answered` line.
        self.given_up: list[str] = []
        self.retired: tuple[str, ...] = ()
        self.refusals: dict[tuple[str, int], str] = {}
        self.confirmed: dict[str, Ranges] = {}
        self.inboxes: dict[str, str] = {}  # The marker in each receipt that still counts.
        self.restored_sinks: set[str] = set()  # Sinks that were restored after their receipt.
        # The notice and the directories that are never freed. The log does not mark the latter.
        self.staying = notice_of(self.kind)

    def __lt__(self, other: "Shipment") -> bool:
        return self.rank < other.rank

    @property
    def priority(self) -> int:
        """The present priority. An operator may have changed it from the one in the plan."""
        return -self.rank[0]

    @property
    def name(self) -> str:
        return self.order.plan.shipment

    def must_not_be_cancelled(self) -> bool:
        """Whether a sink may be delivering a watch's files. Cancelling would ship them twice."""
        return bool(self.order.plan.watch) and self.packed is not None

    def on_receipt(self, sink: str, receipt: Receipt) -> None:
        packed, plan = self.packed, self.order.plan
        self.confirmed[sink] = packed.confirmed_by(receipt, plan) if packed else Ranges()
        self.inboxes[sink] = receipt.marker

    def holders(self) -> dict[str, Ranges]:
        held = self.packed.holders(self.confirmed, self.order.plan) if self.packed else {}
        return {sink: files for sink, files in held.items() if sink not in self.restored_sinks}

    def on_sink_restored(self, sink: str) -> None:
        """The sink was restored, so what it has confirmed until now must free nothing."""
        order = self.order
        self.inboxes.pop(sink, None)
        is_relied_on = sink in self.confirmed or sink in order.plan.held_by
        # Any watch may delete on these receipts later, once it is resumed or changed.
        if is_relied_on and (order.release.delete or order.plan.watch):
            self.restored_sinks.add(sink)
            self.said_done = ()
            if not self.is_closed:
                self.report_restore(sink)

    def report_restore(self, sink: str) -> None:
        """A watch needs no report, because it sends the files again by itself."""
        if not self.order.plan.watch:
            reason = f"its originals are not deleted, since {sink} was restored; run again"
            self.order.observer.failed(Failed(b"", self.name.encode(), reason))

    def left_out(self) -> tuple[str, ...]:
        """The sinks that should hold its files, and have no part in it."""
        plan = self.order.plan
        return tuple(sorted(set(self.order.release.sinks) - {*plan.to, *plan.held_by}))

    def leaves_out(self, sinks: tuple[str, ...]) -> bool:
        """Whether any of these sinks has not confirmed every file, or was restored since."""
        if not self.restored_sinks.isdisjoint(sinks):
            return True
        return any(self._every() - self.confirmed.get(sink, Ranges()) for sink in sinks)

    def is_rule_met(self) -> bool:
        """Whether a rule weaker than `all` holds for any file, so that the grace is running."""
        terms = self.order.release.terms
        return any(policy.rule_holds(terms(), holders) for holders in self._holders_in_grace())

    def is_grace_over(self, now_us: int) -> bool:
        """Judged by the present terms, so that a reload can lengthen the grace or end the rule."""
        return any(self._is_free(holders, now_us) for holders in self._holders_in_grace())

    def freeable(self, now_us: int) -> Ranges:
        """The files whose originals the policy would free now."""
        free = Ranges()
        for files, holders in self._by_holders():
            if self._is_free(holders, now_us):
                free |= files
        return free - self.staying

    def _is_free(self, holders: Holders, now_us: int) -> bool:
        terms, held_us = self.order.release.terms(), self.order.satisfied_us
        # A grace is cut short by a low disk, or by a scan that has already judged it to be over.
        verdict = policy.decide(
            terms, holders, held_us=held_us, now_us=now_us, is_disk_low=self.is_grace_cut_short
        )
        return isinstance(verdict, policy.Free)

    def _holders_in_grace(self) -> list[Holders]:
        """The sets of holders that can start and end a grace, which closes the shipment.

        Earlier shipments' receipts count here even if a sink has been restored since. They then
        free nothing, but closing lets the watch send the files to that sink again.
        """
        if self.order.release.rule is None:
            return []
        return [Holders.of(self.order.plan.held_by), *(each for _, each in self._by_holders())]

    def _by_holders(self) -> list[tuple[Ranges, Holders]]:
        """The files, in groups that the same sinks have confirmed."""
        if self.packed is None:
            return []
        groups: list[tuple[Ranges, tuple[str, ...]]] = [(self._every(), ())]
        for sink, confirmed in self.packed.holders(self.confirmed, self.order.plan).items():
            held = [(files & confirmed, (*sinks, sink)) for files, sinks in groups]
            lacked = [(files - confirmed, sinks) for files, sinks in groups]
            groups = [(files, sinks) for files, sinks in held + lacked if files]
        return [(files, Holders.of(sinks, restored=self.restored_sinks)) for files, sinks in groups]

    def _every(self) -> Ranges:
        return Ranges.below(self.packed.files if self.packed else 0)
