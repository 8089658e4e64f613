"""Sort a notice watch's files into notices, listed files and the rest. Runs in a worker."""

import os
import time
from contextlib import suppress
from typing import Literal

from msgspec import structs

from bus.names import id_of
from xfer.config.notice_names import NoticeNames, is_reply
from xfer.formats.events import Judged
from xfer.formats.notices import bagit
from xfer.fs import durable, unfinished_names
from xfer.fs.paths import lies_in
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.index_base import Positions
from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex
from xfer.ledger.indexes.watched_versions import Version
from xfer.origin.inputs.notice import rename_and_reply
from xfer.origin.inputs.notice.claim_and_check import Claim
from xfer.origin.inputs.notice.nested_notices import NestedNotices
from xfer.origin.inputs.watch.next_action import ActionPlanner, PlannedAction
from xfer.origin.inputs.watch.scanner import ScanResult, Selector
from xfer.origin.inputs.watch.waiting_counts import PendingStats
from xfer.origin.originals import Original
from xfer.origin.release import policy

_JUDGE = PlannedAction((), stays=True, is_notice=True)
# The reason that status gives for a notice, by the suffix of its name.
_REASONS = {b"": "unjudged", b"_proc": "unjudged", b"_bad": "bad", b"_duplicate": "duplicate"}


class NoticeSelector(Selector):
    """Selects the files whose sets are complete, and hands new notices to the intake."""

    def __init__(self, planner: ActionPlanner, record: NoticeDeliveriesIndex) -> None:
        super().__init__(planner)
        directory = planner.directory
        self.watch = directory.watch
        self.record, self.names = record, NoticeNames(self.watch)
        self.cancelled: set[str] = set()  # The notices whose sets a review has found cancelled.
        self._nested = NestedNotices(self.watch, self.names)
        home = [directory.home] if lies_in(directory.home, self.watch.dir) else []
        self._barred = [*directory.deeper, *home]
        self._set_holders: dict[bytes, Holders] = {}  # For each file that was last selected.

    def catch_up(self, synced: Positions) -> None:
        super().catch_up(synced)
        self.record.catch_up(synced)

    def select(
        self, originals: list[Original], result: ScanResult, pending: PendingStats | None
    ) -> list[Original]:
        files = [original for original in originals if original.kind != "directory"]
        sources = [original.source for original in files]
        received, versions = self.record.received(sources), self.versions.of(sources)
        selected, under_way, self._set_holders = [], [], {}
        frees = self.planner.terms.frees
        for original in files:
            entry, version = received.get(original.source), versions.get(original.source)
            parts, reason = self.names.parts(original.path), ""
            if entry and parts and not parts[1]:  # A listed file that is named like a notice.
                self._nested.note_data(original.path, original.status)
                parts = None
            if entry is None and self._is_unfinished(original, is_notice=bool(parts)):
                reason = "unfinished"
            elif parts and original.kind == "file":
                reason = self._note_notice(original, *parts)
                if reason == "unjudged":
                    result.wanted.append((original, _JUDGE))
            elif entry is None and self._lacks_declaration(original, result.settle_s):
                result.problems.append(original.failed("its bag has no bagit.txt"))
            elif entry is None:
                reason = "answered" if is_reply(original.path) else "unlisted"
            elif entry.holders is None and entry.notice in self.cancelled:
                reason = "cancelled"
            elif entry.holders is None:
                under_way.append(original)
            elif not (version and self.planner.is_same(original, version, frees)):
                reason = "unlisted"
            elif why := self._why_not_freed(entry.holders):
                result.problems.append(original.failed(why))
            else:
                selected.append(original)
                self._set_holders[original.source] = entry.holders
            if pending and reason:
                pending.count_as(reason, [original])
        if pending:
            pending.count(under_way, versions)
        return selected

    def restrict(self, original: Original, action: PlannedAction) -> PlannedAction | None:
        """A file is sent outside its set only to a sink that has had the set, and lost the file."""
        had = self._set_holders[original.source].confirmed
        to = tuple(sink for sink in action.send_to if sink in had)
        is_freeable = action.is_due and (action.satisfied_us or not action.send_to)
        return structs.replace(action, send_to=to) if to or is_freeable else None

    def may_free(self, source: bytes) -> bool:
        return bool(self.record.received([source]))

    def prune(self) -> None:
        self._nested.prune()

    def objection(self, path: bytes) -> str:
        """Why no notice may list this path, or "" if one may."""
        parts = self.names.parts(path)
        if (parts and parts[1]) or os.path.basename(path).startswith(b".xfer"):
            return "its name is that of a notice with a verdict, or of a file of xfer's own"
        if any(lies_in(os.path.join(self.watch.dir, path), top) for top in self._barred):
            return "it lies in another watch, or in this node's home"
        return "" if self.planner.directory.owns(path) else "the watch excludes it"

    def role_of(
        self, claim: Claim, synced: Positions, now_s: float
    ) -> Literal["notice", "data", "undecided"]:
        """Whether a file named like a notice is one, or is data that another notice lists.

        Data that has been renamed to `_proc` is given back its first name.
        """
        self.catch_up(synced)
        plain = os.path.join(self.watch.dir, claim.path)
        if claim.suffix not in (b"", b"_proc") or self.is_judged(plain + claim.suffix):
            return "notice"
        patience_s = self._nested.patience_s(claim.path, claim.suffix)
        if not (self.record.received([plain]) or self._nested.lists(claim.path)):
            return "undecided" if now_s < claim.taken_up_s + patience_s else "notice"
        if claim.suffix:
            try:
                durable.rename_new(None, plain + claim.suffix, None, plain)
            except FileExistsError:  # The listed file is a later one of the same name.
                return "notice"
        return "data"

    def is_judged(self, source: bytes) -> bool:
        """Whether the notice has a logged verdict, and a crash or a failure stopped its rename."""
        return any(
            each.judged.was == source
            and rename_and_reply.is_unmarked(each.judged)
            and not (each.completed or self.version_of(each.judged))
            for each in self.record.open_in(self.watch.dir, [source])
        )

    def version_of(self, judged: Judged) -> Version | None:
        """The notice's shipped version, and not that of an earlier notice with the same name."""
        version = self.versions.of([judged.source]).get(judged.source)
        return version if version and id_of(version.shipment) > judged.notice else None

    def name_for(self, verdict: str, path: bytes) -> bytes:
        """A notice's new name, with `.~N~` if that is taken, since a provider may use a name again.

        It is never the name of an unfinished notice, even one that was removed.
        """
        wanted = os.path.join(self.watch.dir, path) + b"_" + verdict.encode()
        name, number = wanted, 0
        while os.path.lexists(name) or self.record.open_in(self.watch.dir, [name]):
            name = b"%b.~%d~" % (wanted, number := number + 1)
        return name

    def _note_notice(self, notice: Original, plain: bytes, suffix: bytes) -> str:
        """Returns the reason that status gives for it."""
        self._nested.note(plain, suffix, notice.status)
        if not suffix and self._nested.lists(notice.path):
            return "unlisted"
        reason = _REASONS.get(suffix.partition(b".")[0], "answered")
        is_cancelled = reason == "unjudged" and self.planner.is_cancelled(notice)
        return "cancelled" if is_cancelled else reason

    def _is_unfinished(self, original: Original, is_notice: bool) -> bool:
        if not self.watch.skip_unfinished:
            return False
        program = unfinished_names.by_path(original.path)
        return bool(program or (is_notice and unfinished_names.by_control_file(original.source)))

    def _why_not_freed(self, holders: Holders) -> str:
        """A sink that was added or resumed after a set was completed gets no part of that set."""
        terms = self.planner.terms
        if not (terms.frees and terms.sinks) or policy.rule_holds(terms, holders):
            return ""
        lacking = ", ".join(sink for sink in terms.sinks if sink not in holders.confirmed)
        return (
            f"it stays, since its set was completed without {lacking}. "
            "To send the set again, put in a copy of its notice and shove that"
        )

    def _lacks_declaration(self, original: Original, settle_s: float) -> bool:
        """Whether this is the manifest of a bag whose `bagit.txt` is overdue."""
        directory, name = os.path.split(original.path)
        notice = os.path.join(directory, bagit.DECLARATION)
        if not (bagit.is_manifest(name) and self.names.parts(notice)):
            return False
        if self._nested.lists(notice):  # The bag is only part of an outer delivery.
            return False
        with suppress(OSError):
            directory = os.path.dirname(original.source)
            quiet_s = time.time() - os.stat(directory).st_ctime_ns / 1e9
            if quiet_s >= settle_s + self.watch.wait_s:
                return not any(n.startswith(bagit.DECLARATION) for n in os.listdir(directory))
        return False
