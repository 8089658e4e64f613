"""Look up the receipts that earlier moves got for the same files, and the waits that began then.

A move defers the deletion of a fresh file whose writers cannot be seen. A later move sends that
file to no sink that has confirmed it, and frees it once its wait is over.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from bus.signed_streams import Chain, Position
from xfer.base.actions import Emit, Post, Work, ignore
from xfer.fs.paths import is_gone, status_text
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log.damaged_ranges import LogDamaged
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.origin.originals import Original, Root
from xfer.origin.release import locks_and_permissions, writer_evidence
from xfer.origin.ship.packing import ShipmentSettings

if TYPE_CHECKING:
    from xfer.ledger.indexes.deferred_deletions import Deferral


class EarlierReceipt(Struct):
    """What an earlier move established for an original, which seems unchanged since then."""

    reason: str  # Why its writers cannot be seen.
    least_age_s: float  # How old its times must be for it to be freed.
    left_s: float | None  # How much of its wait is left, if that can be told.
    is_nearly_over: bool  # It is old enough, but for the margin allowed for late timestamps.
    may_be_freed: bool  # This send may be able to free it.
    may_have_changed: bool  # Its times were too fresh to be sure of, when it was last read.
    obstacle: str  # What else would keep it from being freed.
    digest: bytes = b""
    inboxes: dict[str, str] = {}  # The marker of each inbox that has confirmed it.

    def is_held_by(self, sink: str, markers: dict[str, str]) -> bool:
        """Whether the sink has confirmed it, and is not known to use another inbox now."""
        return sink in self.inboxes and markers.get(sink) in (None, self.inboxes[sink])


ReceiptsBySource = dict[bytes, EarlierReceipt]
_OnFound = Callable[[ReceiptsBySource], None]


class EarlierReceipts:
    """Finds the earlier receipts for the originals of one move."""

    def __init__(
        self, job: SendJob, settings: ShipmentSettings, *, ledger_store: LedgerStore, emit: Emit
    ) -> None:
        self._job, self._settings, self._emit = job, settings, emit
        self._ledger_store, self._ledger = ledger_store, ledger_store.ledger
        self._restores = dict(self._ledger.restored_sinks.standing)

    def may_exist(self) -> bool:
        return self._job.move and self._ledger.has_deferred

    def are_receipts_valid(self) -> bool:
        """False if a sink has been found restored from a backup since this send began."""
        restores = self._ledger.restored_sinks.standing
        return restores == self._restores and all(each.is_logged for each in restores.values())

    def look_up(
        self, originals: list[Original], then: _OnFound, failed: Callable[[Exception], None]
    ) -> None:
        """After `failed` gets a LogDamaged, the look-up is made again whenever damage is mended."""

        def logged() -> None:
            find = partial(self._find, originals, self._ledger.own_positions())
            self._emit(Work(self._settings.lane, find, then=then, failed=on_error))

        def on_error(error: Exception) -> None:
            if isinstance(error, LogDamaged):  # A sink may have a copy of that part.
                self._ledger_store.after_mending(logged)
            failed(error)

        self._emit(Post(self._settings.topic, then=logged))

    def forget_freed(self, roots: Sequence[Root]) -> None:
        """Drop from the index the deferred files under these roots that have gone."""
        if self.may_exist():
            for root in roots:
                forget = partial(self._ledger_store.deferrals.forget, root.source, is_gone)
                self._emit(Work(self._settings.lane, forget, failed=ignore))

    def _find(self, originals: list[Original], synced: dict[Chain, Position]) -> ReceiptsBySource:
        """Runs in the send's read lane, because it touches the originals."""
        deferrals = self._ledger_store.deferrals
        deferrals.catch_up(synced)
        found = deferrals.of({o.source: status_text(o.status) for o in originals})
        deferred = (original for original in originals if original.source in found)
        return {o.source: self._receipt_of(o, found[o.source]) for o in deferred}

    def _receipt_of(self, original: Original, deferral: "Deferral") -> EarlierReceipt:
        assume_closed_s = self._job.assume_closed_s
        left_s = writer_evidence.wait_left_s(deferral, assume_closed_s)
        age_s = deferral.age_s + time.monotonic() - deferral.uptime_s
        is_nearly_over = left_s is not None and age_s >= assume_closed_s
        is_due = not left_s or is_nearly_over
        receipt = EarlierReceipt(
            reason=deferral.reason,
            least_age_s=writer_evidence.least_age_s(deferral, assume_closed_s),
            left_s=left_s,
            is_nearly_over=is_nearly_over,
            may_be_freed=is_due or writer_evidence.can_be_seen(original.source),
            may_have_changed=deferral.last_age_s < writer_evidence.TIMES_LAG_S,
            obstacle=locks_and_permissions.why_not_freed(original, b""),
        )
        if deferral.algorithm != self._job.algorithm:  # Nothing then proves it unchanged.
            receipt.least_age_s = float("inf") if assume_closed_s else 0.0
        elif deferral.digest:
            receipt.digest = bytes.fromhex(deferral.digest)
            receipt.inboxes = deferral.inboxes if deferral.path == original.path else {}
        return receipt
