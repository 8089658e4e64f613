"""Count a watch's originals by the reason that each is still there, for `xfer status`.

Only a whole scan sees them all, since the watcher and the ledger each know a bounded number. The
counting therefore runs in the scan's worker.
"""

import math
from collections.abc import Container, Iterable, Mapping
from functools import lru_cache, reduce

from msgspec import Struct, structs

from xfer.base.errors import show
from xfer.config.model import Watch
from xfer.config.watch_filter import WatchFilter
from xfer.formats.events import REFUSED, UNDELETED, Failed, Skipped
from xfer.ledger.fold import Ledger
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.watched_versions import Version
from xfer.origin.inputs.watch.retries import Failure
from xfer.origin.originals import Original
from xfer.origin.release import policy
from xfer.origin.release.policy import Verdict

Why = tuple[str, tuple[str, ...]]  # One of the status's `REASONS`, and the sinks that block.

_Versions = Mapping[bytes, Version]  # By source.
_FINAL = {"kept", "answered", "excluded", "skipped"}


class PendingGroup(Struct):
    """The originals that are there for one reason."""

    oldest_ns: int  # By ctime, which is when a file came. Its mtime may be any age.
    files: int = 0
    size: int = 0
    example: str = ""


class PendingStats:
    """The counts of one whole scan."""

    def __init__(
        self,
        watch: Watch,
        ledger: Ledger,
        failures: Mapping[bytes, Failure],
        being_written: Container[bytes],
        utc_us: int,
    ) -> None:
        self.watch, self.utc_us = watch, utc_us
        self.groups: dict[Why, PendingGroup] = {}
        self.why_unseen = ""  # Why the watch cannot see writers, if it needs to and cannot.
        self.settle_s, self.is_disk_low = 0.0, False  # The scan sets these before it counts.
        self._failures, self._being_written = dict(failures), being_written
        self._marks = ledger.decisions.marks.copy() or None
        # Not a copy, since the index may learn of a shipment during the scan. The worker only
        # looks up single keys, which is safe while the cores' thread changes the dictionary.
        self._shipments = ledger.shipments
        self._grows = WatchFilter(watch).grows
        self._terms = policy.Terms.of(watch)
        self._growing_terms = structs.replace(self._terms, delay_us=None)
        self._unshipped = policy.decide(
            self._terms, Holders(), held_us=0, now_us=utc_us, is_disk_low=False
        )

    def count(
        self, originals: list[Original], versions: _Versions, deferred: Container[bytes] = ()
    ) -> None:
        """Count each original under the reason that the policy and its failures give."""
        now_ns = self.utc_us * 1000
        # The files that a notice lists have settled before the notice is accepted.
        settled_ns = now_ns - (0 if self.watch.notice else int(self.settle_s * 1e9))
        for original in (o for o in originals if o.kind != "directory"):
            status, version = original.status, versions.get(original.source)
            # Size and mtime are enough for a count. A touch or a rename makes no new version.
            if version and f":{status.st_size}:{status.st_mtime_ns}:" not in version.status:
                version = None
            failure = self._failures.get(original.source)
            failed = failure.event if failure and status.st_ctime_ns <= failure.failed_ns else None
            is_growing = self._grows(original.path)
            verdict = self._unshipped
            if version:
                terms = self._growing_terms if is_growing else self._terms
                verdict = self._verdict(terms, version, original.source in deferred)
            why = self._why(original, version, verdict, failed)
            if why[0] == "waiting" and version is None:
                if original.source in self._being_written:
                    why = "writing", ()
                elif settled_ns < min(status.st_ctime_ns, now_ns) and not is_growing:
                    why = "settling", ()
            self._add(why, original, failed.reason if failed else "")

    def count_as(self, reason: str, originals: Iterable[Original]) -> None:
        """Count originals that the watch does not ship."""
        why: Why = (reason, ())
        for original in (o for o in originals if o.kind != "directory"):
            is_first = why not in self.groups
            self._add(why, original, "")
            if is_first and reason in ("bad", "duplicate"):
                self.groups[why].example = show(original.source)

    def count_problems(self, problems: list[Failed | Skipped]) -> None:
        """Count the paths that the scan could not examine, whose sizes are unknown."""
        for problem in problems:
            why = ("skipped" if isinstance(problem, Skipped) else "unreadable", ())
            (self.groups.get(why) or self._begin(why, problem.source, problem.reason)).files += 1

    def is_all_final(self) -> bool:
        """Whether every original stays as it is unless somebody acts."""
        return all(reason in _FINAL for reason, _ in self.groups)

    def _verdict(self, terms: policy.Terms, version: Version, is_deferred: bool) -> Verdict:
        """Also counts an open shipment's receipts, which reach the index only when it closes."""
        holders, held_us = version.holders, version.held_us
        if version.state == "open":
            confirmed = self.watch.to  # If the shipment has closed since the scan began.
            if shipment := self._shipments.get(version.shipment):
                confirmed = shipment.plan.held_by
                for sink in shipment.plan.to:
                    receipt = shipment.receipts.get(sink)
                    if receipt and version.index not in receipt.refused:
                        confirmed += (sink,)
            holders = _with_receipts(holders, confirmed)
            if not holders.confirmed.issuperset(terms.sinks):
                held_us = 0  # The releaser times the grace of an open shipment.
        return policy.decide(
            terms,
            holders,
            held_us=held_us,
            now_us=self.utc_us,
            is_disk_low=self.is_disk_low,
            writers_left_s=math.inf if is_deferred else 0.0,
        )

    def _why(
        self, original: Original, version: Version | None, verdict: Verdict, failed: Failed | None
    ) -> Why:
        reason = verdict.reason if isinstance(verdict, policy.Wait) else ""
        if reason == "kept":
            return reason, ()
        is_owed = verdict.lacking or reason == "no_sinks"
        marks = self._marks
        if is_owed and marks and marks.is_cancelled(original.source, original.status.st_ctime_ns):
            return "cancelled", ()
        if version and failed and failed.code == UNDELETED:
            return "undeletable", ()
        if isinstance(verdict, policy.Free) or reason in ("delay", "deferred"):
            return reason or "freeing", ()
        awaited: tuple[str, ...] = ()
        if isinstance(verdict, policy.Ship):
            if verdict.grace_ends_us is not None:
                return "grace", verdict.to
            awaited = verdict.to + verdict.recheck
        if failed and failed.sink in awaited:
            return "refused", (failed.sink,)
        if failed and failed.code != REFUSED and not (version and version.state == "open"):
            return "unreadable", ()
        return "waiting", awaited

    def _add(self, why: Why, original: Original, cause: str) -> None:
        status = original.status
        group = self.groups.get(why) or self._begin(why, original.source, cause)
        group.files += 1
        group.size += status.st_size
        if status.st_ctime_ns < group.oldest_ns:
            group.oldest_ns = status.st_ctime_ns

    def _begin(self, why: Why, source: bytes, cause: str) -> PendingGroup:
        example = cause and f"{show(source)}: {cause}"
        return self.groups.setdefault(why, PendingGroup(self.utc_us * 1000, example=example))


@lru_cache(256)  # Asked for each file of each open shipment.
def _with_receipts(holders: Holders, sinks: tuple[str, ...]) -> Holders:
    return reduce(Holders.with_receipt, sinks, holders)
