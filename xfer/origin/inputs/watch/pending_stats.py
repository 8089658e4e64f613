"""Count a watch's originals by why each is still there, as a whole scan passes them.

Only a scan sees them all: the watch has a bounded number in hand, and the ledger knows fewer
still. This runs in the scan's worker, and only reads what the cores hold.
"""

from collections.abc import Callable, Container, Mapping

from msgspec import Struct

from xfer.base.errors import show
from xfer.config.model import Watch
from xfer.formats.events import REFUSED, UNDELETED, Failed, Skipped
from xfer.ledger.fold import Ledger
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.watched_versions import Version
from xfer.origin.inputs.watch.retries import Failure
from xfer.origin.originals import Original

Why = tuple[str, tuple[str, ...]]  # One of the status's `REASONS`, and the sinks that block.

_FINAL = {"kept", "answered", "excluded", "skipped"}


class PendingGroup(Struct):
    oldest_ns: int  # By ctime, which is when a file came. Its mtime may be any age.
    files: int = 0
    size: int = 0
    example: str = ""


class PendingStats:
    def __init__(
        self,
        watch: Watch,
        ledger: Ledger,
        failures: Mapping[bytes, Failure],
        is_being_written: Callable[[bytes], bool],
        utc_us: int,
    ) -> None:
        self.piles: dict[Why, PendingGroup] = {}
        self.utc_us = utc_us
        self.why_unseen = ""  # Why the watch cannot see writers, if it needs to and cannot.
        self.watch, self._shipments, self._failures = watch, ledger.shipments, failures
        self._marks, self._is_being_written = ledger.decisions.marks.copy(), is_being_written
        self._has_marks = bool(self._marks)
        self._held_by: dict[tuple[Holders, bool], tuple[str, ...]] = {}
        self._lacking: dict[tuple[str, ...], tuple[tuple[str, ...], bool]] = {}

    def count(
        self,
        originals: list[Original],
        versions: Mapping[bytes, Version],
        deferred: Container[bytes],
        settle_s: float,
        grows: Callable[[bytes], object],
    ) -> None:
        now_ns, has_growing = self.utc_us * 1000, bool(self.watch.growing)
        settled_ns = now_ns - int(settle_s * 1e9)
        for original in (o for o in originals if o.kind != "directory"):
            status, version = original.status, versions.get(original.source)
            # Near enough for a count. A touch or a rename leaves it the version that was shipped.
            if version and f":{status.st_size}:{status.st_mtime_ns}:" not in version.status:
                version = None
            failure = self._failures.get(original.source)
            failed = failure.event if failure and status.st_ctime_ns <= failure.failed_ns else None
            is_growing = has_growing and bool(grows(original.path))
            is_settling = settled_ns < min(status.st_ctime_ns, now_ns) and not is_growing
            why = self._why(original, version, failed, is_growing, is_settling)
            is_deferred = why[0] == "freeing" and original.source in deferred
            self._add(
                ("deferred", ()) if is_deferred else why, original, failed.reason if failed else ""
            )

    def is_all_final(self) -> bool:
        """Whether every original stays as it is unless somebody acts."""
        return all(reason in _FINAL for reason, _ in self.piles)

    def count_excluded(self, originals: list[Original]) -> None:
        for original in (o for o in originals if o.kind != "directory"):
            self._add(("excluded", ()), original, "")

    def count_as(self, reason: str, original: Original) -> None:
        why: Why = (reason, ())
        is_first = why not in self.piles
        self._add(why, original, "")
        if is_first and reason in ("bad", "duplicate"):
            self.piles[why].example = show(original.source)

    def count_problems(self, problems: list[Failed | Skipped]) -> None:
        """The scan could not look at them, or into them, so they have no size."""
        for problem in problems:
            why = ("skipped" if isinstance(problem, Skipped) else "unreadable", ())
            (self.piles.get(why) or self._begin(why, problem.source, problem.reason)).files += 1

    def _why(
        self,
        original: Original,
        version: Version | None,
        failed: Failed | None,
        is_growing: bool,
        is_settling: bool,
    ) -> Why:
        frees = self.watch.delete_after_s is not None and not is_growing
        lacking, is_safe = self._lacks(self._holders(version, frees) if version else ())
        is_delivered = bool(self.watch.to) and not lacking  # Every sink may have been retired.
        if is_delivered and not frees:
            return "kept", ()
        is_marked = self._has_marks and not is_delivered
        if is_marked and self._marks.is_cancelled(original.source, original.status.st_ctime_ns):
            return "cancelled", ()
        if version and failed and failed.code == UNDELETED:
            return "undeletable", ()
        if version and frees and (is_safe or is_delivered):
            return self._why_delivered(version, lacking)
        if failed:
            if failed.sink in lacking:
                return "refused", (failed.sink,)
            if not (failed.code == REFUSED or (version and version.state == "open")):
                return "unreadable", ()
        if version is None and self._is_being_written(original.source):
            return "writing", ()
        return ("settling", ()) if version is None and is_settling else ("waiting", lacking)

    def _add(self, why: Why, original: Original, cause: str) -> None:
        status = original.status
        pile = self.piles.get(why) or self._begin(why, original.source, cause)
        pile.files += 1
        pile.size += status.st_size
        if status.st_ctime_ns < pile.oldest_ns:
            pile.oldest_ns = status.st_ctime_ns

    def _begin(self, why: Why, source: bytes, cause: str) -> PendingGroup:
        example = cause and f"{show(source)}: {cause}"
        return self.piles.setdefault(why, PendingGroup(self.utc_us * 1000, example=example))

    def _holders(self, version: Version, frees: bool) -> tuple[str, ...]:
        """The index learns of receipts only when their shipment closes."""
        key = version.holders, frees
        if key not in self._held_by:
            self._held_by[key] = version.holders.among(self.watch.to, frees)
        holders = self._held_by[key]
        if version.state != "open":
            return holders
        shipment = self._shipments.get(version.shipment)
        if shipment is None:  # It has closed since the scan began.
            return self.watch.to
        for sink in shipment.plan.to:
            receipt = shipment.receipts.get(sink)
            if receipt and version.index not in receipt.refused:
                holders += (sink,)
        return holders + shipment.plan.held_by

    def _lacks(self, holders: tuple[str, ...]) -> tuple[tuple[str, ...], bool]:
        """The other sinks, and whether a weaker rule holds without them."""
        if holders not in self._lacking:
            watch = self.watch
            lacking = tuple(sink for sink in watch.to if sink not in holders)
            self._lacking[holders] = lacking, bool(watch.rule and watch.rule.holds(set(holders)))
        return self._lacking[holders]

    def _why_delivered(self, version: Version, lacking: tuple[str, ...]) -> Why:
        held_s = (self.utc_us - version.held_us) / 1e6 if version.held_us else 0.0
        if lacking and (version.state == "open" or held_s < self.watch.grace_s):
            return "grace", lacking
        return "delay" if held_s < (self.watch.delete_after_s or 0) else "freeing", ()
