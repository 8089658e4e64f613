"""Scan a watched directory for the originals that need shipping or freeing. Runs in a worker."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import filterfalse
from operator import itemgetter

from msgspec import Struct, structs

from xfer.formats.events import Failed
from xfer.fs import durable, filesystems
from xfer.fs.paths import fingerprint, is_gone, lies_in
from xfer.ledger.indexes.index_base import Positions
from xfer.ledger.indexes.watched_versions import Version
from xfer.origin.inputs.scan import Problem
from xfer.origin.inputs.watch.backlog import MOST_IN_MEMORY, Backlogs, Rank, WatchBacklog
from xfer.origin.inputs.watch.next_action import ActionPlanner, Marked, PlannedAction, Wanted
from xfer.origin.inputs.watch.unseen_writers import UnseenWriters
from xfer.origin.inputs.watch.waiting_counts import PendingStats
from xfer.origin.originals import Original
from xfer.origin.release.locks_and_permissions import why_not_freed
from xfer.origin.release.policy import Sinks

_BATCHES_AT_A_TIME = 3
_SETTLE_S, _SHARED_SETTLE_S = 5.0, 60.0

_Candidate = tuple[Rank, Original, PlannedAction]


class ScanResult(Struct):
    """What one scan has found."""

    is_disk_low: bool
    settle_s: float
    wanted: Wanted = []
    problems: list[Problem] = []
    has_more_for: set[Sinks] = set()  # Only another whole scan will find the rest for these.
    inboxes: set[str] = set()  # The markers of the inboxes that the scan walked through.
    marked: Marked = {}
    backlogs: list[WatchBacklog] = []  # The backlogs that the scan added to.


class Selector:
    """Chooses which of a watch's files are shipped and freed. A plain watch chooses them all."""

    def __init__(self, planner: ActionPlanner) -> None:
        self.planner, self.versions = planner, planner.versions

    def catch_up(self, synced: Positions) -> None:
        """Bring the indexes up to these positions in the log."""
        self.versions.catch_up(synced)

    def select(
        self, originals: list[Original], result: ScanResult, pending: PendingStats | None
    ) -> list[Original]:
        """Return the originals to plan for. Any others are to be counted in `pending`."""
        return originals

    def restrict(self, original: Original, action: PlannedAction) -> PlannedAction | None:
        """Narrow the action for an original that the last `select` returned."""
        return action

    def may_free(self, source: bytes) -> bool:
        return True

    def prune(self) -> None:
        """Forget the files that have gone."""


class WatchScanner:
    """Scans for one watch under one configuration."""

    def __init__(self, selector: Selector, unseen: UnseenWriters | None) -> None:
        """`unseen` is None if the watch needs no evidence about writers."""
        self.selector, self.planner, self._unseen = selector, selector.planner, unseen
        self.directory, self._versions = self.planner.directory, self.planner.versions
        self._watch = self.directory.watch

    def scan(
        self,
        only: Collection[bytes] | None,
        *,
        is_busy: Callable[[Original], bool],
        synced: Positions,
        utc_us: int,
        backlogs: Backlogs,
        pending: PendingStats | None = None,
    ) -> Iterator[ScanResult | None]:
        """Scan the whole directory, or only some paths. What memory cannot hold goes to backlogs.

        Yields None now and then, to let other work in its lane run, and the result last.
        """
        directory, planner, unseen = self.directory, self.planner, self._unseen
        is_disk_low, is_shared = directory.check()
        self.selector.catch_up(synced)
        settle_s, has_marks = self._watch.settle_s, bool(planner.marks)
        if settle_s is None:
            settle_s = _SHARED_SETTLE_S if is_shared else _SETTLE_S
        result = ScanResult(is_disk_low, settle_s)
        best: dict[Sinks, list[_Candidate]] = defaultdict(list)
        if pending:
            pending.settle_s, pending.is_disk_low = settle_s, is_disk_low
        if unseen:
            unseen.begin_scan(synced, is_whole=only is None)
        for batches, found in enumerate(directory.walk(only), 1):
            result.problems += filter(self._is_to_be_reported, found.problems)
            result.inboxes.update(*{o.place.inboxes for o in found.originals})
            owned = directory.owned(found.originals)
            ours = self.selector.select(owned, result, pending)
            versions = self._versions.of([original.source for original in ours])
            deferrals = unseen.deferrals_of(ours) if unseen else {}
            if pending:
                pending.count(ours, versions, deferrals)
                pending.count_as("unfinished", directory.owned(found.unfinished))
                mixed = found.originals if len(owned) < len(found.originals) else []
                pending.count_as("excluded", directory.excluded(mixed + found.unfinished))
            for original in filterfalse(is_busy, ours):
                version, deferral = versions.get(original.source), deferrals.get(original.source)
                left_s = unseen.wait_left_s(original, deferral) if deferral and unseen else 0.0
                action = planner.action_for(original, version, utc_us, is_disk_low, left_s)
                action = action and self.selector.restrict(original, action)
                if deferral and unseen and action and action.is_due:
                    least_age_s = unseen.least_age_s(original, deferral)
                    action = structs.replace(action, least_age_s=least_age_s)
                if has_marks:
                    action = planner.apply_marks(original, version, action, result.marked)
                if action:
                    best[action.send_to].append((self.rank_of(original, action), original, action))
            for sinks in best:
                if len(best[sinks]) > 2 * MOST_IN_MEMORY:
                    _keep_best(best[sinks], sinks, backlogs, result)
            if batches % _BATCHES_AT_A_TIME == 0:
                yield None
        for sinks in best:
            _keep_best(best[sinks], sinks, backlogs, result)
            result.wanted += [(original, action) for _, original, action in best[sinks]]
        if pending:
            pending.count_problems(result.problems)
            pending.why_unseen = unseen.end_scan() if unseen else ""
        yield result

    def rank_of(self, original: Original, action: PlannedAction) -> Rank:
        watch, mtime_ns = self._watch, original.status.st_mtime_ns
        priority = watch.priority if action.priority is None else action.priority
        return priority, mtime_ns if watch.newest_first else -mtime_ns

    def freeable(self, synced: Positions) -> Iterator[tuple[Original, Version | None]]:
        """Each file that the watch could free, with its version if it was shipped as it is now."""
        self.directory.check()
        self.selector.catch_up(synced)
        for found in self.directory.walk(None):
            ours = [o for o in self.directory.owned(found.originals) if o.kind != "directory"]
            versions = self._versions.of([original.source for original in ours])
            for original in ours:
                version = versions.get(original.source)
                is_shipped = version and original.is_only_touched_since(version.status)
                grows = self.directory.filter.grows(original.path)
                if not grows and self.selector.may_free(original.source):
                    yield original, version if is_shipped else None

    def confirm(self, wanted: Wanted) -> list[Original | Failed | bool]:
        """Check settled originals just before they are ordered.

        Gives for each the original if it is ready, or a failure, or True if it has changed or has a
        writer, or False if it has gone.
        """
        return [self._confirm(original, action) for original, action in wanted]

    def prune(self) -> list[bytes]:
        """Forget the files that have gone, and return those of them that an operator has marked."""
        top = self._watch.dir
        self.planner.prune()
        self.selector.prune()
        self.directory.check()
        with os.scandir(top) as entries:
            if next(entries, None) is None:  # It may be a mount point with nothing mounted.
                return []
        self._versions.forget(list(filter(is_gone, self._versions.closed_under(top))))
        if self._unseen:
            self._unseen.forget_gone()
        return sorted(p for p in self.planner.marks.paths() if lies_in(p, top) and is_gone(p))

    def _is_to_be_reported(self, problem: Problem) -> bool:
        has_vanished = isinstance(problem, Failed) and is_gone(problem.source)
        return not has_vanished and self.directory.owns(problem.path)

    def _confirm(self, original: Original, action: PlannedAction) -> Original | Failed | bool:
        try:
            if original.kind == "file" and not action.growing:
                if not _is_finished(original):
                    return True
                # Freeing begins with reading the whole file, so look for cheaper obstacles first.
                if action.is_due and not action.send_to:
                    why = why_not_freed(original, self._watch.move_to)
                    return original.undeleted(why) if why else original
                return original
            status = os.lstat(original.source)
            if action.growing and not action.held_by and status.st_ino == original.status.st_ino:
                return original.with_status(status)
            if fingerprint(status) != fingerprint(original.status):
                return True
        except FileNotFoundError:
            return False
        except OSError:
            pass  # The packer will meet the same error, and report it.
        return original


def _keep_best(
    found: list[_Candidate], sinks: Sinks, backlogs: Backlogs, result: ScanResult
) -> None:
    """Sort the candidates, and move those that memory cannot hold to the sinks' backlog."""
    found.sort(key=itemgetter(0), reverse=True)
    if len(found) > MOST_IN_MEMORY:
        result.backlogs.append(backlog := backlogs[sinks])
        for rank, original, _ in found[MOST_IN_MEMORY:]:
            backlog.add(rank, original)
        del found[MOST_IN_MEMORY:]
        try:
            backlog.spill()
        except OSError:  # A watch must go on working on a full disk.
            result.has_more_for.add(sinks)


def _is_finished(file: Original) -> bool:
    """Whether the file is as the scan saw it, and has no writer."""
    try:
        fd = os.open(file.source, durable.READ)
    except OSError:  # If the file is unchanged, the packer will report this error.
        return fingerprint(os.lstat(file.source)) == fingerprint(file.status)
    try:
        is_same = fingerprint(os.fstat(fd)) == fingerprint(file.status)
        is_written = is_same and filesystems.has_writer(fd)
        file.may_be_mapped = is_written is None
        return is_same and not is_written
    finally:
        os.close(fd)
