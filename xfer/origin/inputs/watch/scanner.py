"""Look into a watched directory for what needs shipping or freeing. This runs in a worker."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import filterfalse
from operator import itemgetter
from pathlib import Path

from msgspec import Struct, structs

from bus.streams import Chain, Position
from xfer.base.errors import XferError, cause, show
from xfer.config.model import Config, Watch
from xfer.config.watch_filter import WatchFilter, leaves_unfinished
from xfer.formats.events import Failed
from xfer.formats.packet.digests import ALGORITHMS
from xfer.fs import durable, filesystems
from xfer.fs.paths import (
    fingerprint,
    is_gone,
    lies_in,
    size_and_mtime,
    status_from,
    status_text,
)
from xfer.ledger.indexes.deferred_deletions import Deferral
from xfer.ledger.indexes.watched_versions import Version, WatchedVersionsIndex
from xfer.ledger.operator_decisions import PathMarks
from xfer.origin.inputs.scan import Problem, Scanner, Unfinished
from xfer.origin.inputs.watch.backlog import Turn, WatchBacklog
from xfer.origin.inputs.watch.directory_identity import DirectoryIdentity, identify
from xfer.origin.inputs.watch.pending_stats import PendingStats
from xfer.origin.inputs.watch.unseen_writers import UnseenWriters
from xfer.origin.originals import Original, Root
from xfer.origin.release import locks_and_permissions, policy

MOST_IN_HAND = 15_000  # For each set of sinks.
_LOTS_AT_A_TIME = 3

Sinks = tuple[str, ...]
_SETTLE_S, _REMOTE_SETTLE_S = 5.0, 60.0


class PlannedAction(Struct, frozen=True, gc=False):
    """What is to be done for an original. Those with the same need can share a shipment."""

    send_to: tuple[str, ...]
    held_by: tuple[str, ...] = ()
    compare: bool = False
    growing: bool = False
    stays: bool = False  # Whatever the watch does after a release.
    is_due: bool = False  # Free it as soon as the rule and the grace allow.
    satisfied_us: int = 0
    beside: bool = False  # Its shipment is still open, for other sinks.
    algorithm: str = ""  # That of the receipts in hand, if there are any.
    priority: int | None = None  # If the operator has given it one.
    least_age_s: float | None = None  # For its release, if not the watch's own setting.


_Candidate = tuple[Turn, Original, PlannedAction]


class ScanResult(Struct):
    wanted: list[tuple[Original, PlannedAction]]
    problems: list[Problem]
    has_more_for: set[Sinks]  # What only another whole scan will find again.
    is_short_of_space: bool
    settle_s: float
    inboxes: set[str]  # The markers of those that were walked through.
    marked: dict[str, int | None] = {}  # Open shipments, with a new priority or None to cancel.
    backlogs: list[WatchBacklog] = []  # Those that it has added to.


class WatchScanner:
    def __init__(
        self,
        watch: Watch,
        config: Config,
        home: bytes,
        versions: WatchedVersionsIndex,
        marks: PathMarks,
    ) -> None:
        self.marks = marks
        self.unseen: UnseenWriters | None = (
            None  # For a watch that frees files which no notice lists.
        )
        self.directories: dict[bytes, DirectoryIdentity] = {}  # By watched path.
        self._watch, self._config, self._home, self._versions = watch, config, home, versions
        earlier = config.watches[: config.watches.index(watch)]
        # A file belongs to the deepest watch, and there to the first that matches.
        self._rivals = [WatchFilter(other) for other in earlier if other.dir == watch.dir]
        self._deeper = {o.dir for o in config.watches if lies_in(o.dir, watch.dir)} - {watch.dir}
        self._filter, self._terms = WatchFilter(watch), policy.Terms.of(watch)
        self._kept_terms = structs.replace(self._terms, delay_us=None)
        self._is_last = watch == [w for w in config.watches if w.dir == watch.dir][-1]
        self._touched: set[tuple[bytes, int]] = set()  # Hashed already, and found the same.

    def catch_up(self, synced: dict[Chain, Position]) -> None:
        self._versions.catch_up(synced)
        if self.unseen:
            self.unseen.catch_up(synced)

    def look(
        self,
        only: Collection[bytes] | None,
        is_busy: Callable[[Original], bool],
        synced: dict[Chain, Position],
        utc_us: int,
        backlogs: dict[Sinks, WatchBacklog],
        pending: PendingStats | None = None,
    ) -> Iterator[ScanResult | None]:
        """At the whole directory, or only at some paths. What is too much goes to the backlogs.

        It pauses with None now and then, so that a large watch does not hold up the others.
        """
        watch, has_marks = self._watch, bool(self.marks)
        is_short, is_remote = self._check_directory()
        self.catch_up(synced)
        default_s = _REMOTE_SETTLE_S if is_remote else _SETTLE_S
        settle_s = default_s if watch.settle_s is None else watch.settle_s
        seen = ScanResult([], [], set(), is_short, settle_s, set())
        if pending:
            pending.settle_s, pending.is_disk_low = settle_s, is_short
        best: dict[Sinks, list[_Candidate]] = defaultdict(list)
        if self.unseen and only is None:
            self.unseen.begin_scan()
        for lots, found in enumerate(self._scan(only), 1):
            seen.problems += filter(self._is_real, found.problems)
            seen.inboxes.update(*{o.place.inboxes for o in found.originals})
            ours = self._ours(found.originals, seen, pending)
            versions = self._versions.of([original.source for original in ours])
            deferrals = self.unseen.deferrals_of(ours) if self.unseen else {}
            if pending:
                pending.count(ours, versions, deferrals)
                pending.count_as("unfinished", [o for o in found.unfinished if self._owns(o.path)])
                pending.count_as("excluded", self._unowned(found.originals + found.unfinished))
            for original in filterfalse(is_busy, ours):
                version = versions.get(original.source)
                deferral = deferrals.get(original.source)
                need = self._need(original, version, utc_us, is_short, deferral)
                if need and need.is_due and deferral and self.unseen:
                    least_age_s = self.unseen.least_age_s(original, deferral)
                    need = structs.replace(need, least_age_s=least_age_s)
                if has_marks:
                    need = self._as_marked(original, version, need, seen)
                if need:
                    best[need.send_to].append((self.turn_of(original, need), original, need))
            for many in [each for each in best.values() if len(each) > 2 * MOST_IN_HAND]:
                self._keep_best(many, backlogs, seen)
            if lots % _LOTS_AT_A_TIME == 0:
                yield None
        for sinks in best:
            self._keep_best(best[sinks], backlogs, seen)
            seen.wanted += [item[1:] for item in best[sinks]]
        if pending:
            pending.count_problems(seen.problems)
            pending.why_unseen = self.unseen.end_scan() if self.unseen else ""
        yield seen

    def turn_of(self, original: Original, need: PlannedAction) -> Turn:
        watch, mtime_ns = self._watch, original.status.st_mtime_ns
        priority = watch.priority if need.priority is None else need.priority
        return priority, mtime_ns if watch.newest_first else -mtime_ns

    def backlog_for(self, sinks: Sinks, backlogs: dict[Sinks, WatchBacklog]) -> WatchBacklog:
        if sinks not in backlogs:
            backlogs[sinks] = WatchBacklog(Path(os.fsdecode(self._home)))
        return backlogs[sinks]

    def shipped(self, synced: dict[Chain, Position]) -> Iterator[tuple[Original, Version | None]]:
        """Each file that could be freed, with its version if it was shipped as it is now."""
        self._check_directory()
        self.catch_up(synced)
        for found in self._scan(None):
            ours = [o for o in found.originals if o.kind != "directory" and self._owns(o.path)]
            versions = self._versions.of([original.source for original in ours])
            for original in (o for o in ours if not self._filter.grows(o.path)):
                version = versions.get(original.source)
                yield original, version if version and _is_only_touched(original, version) else None

    def confirm(
        self, wanted: list[tuple[Original, PlannedAction]]
    ) -> list[Original | Failed | bool]:
        """For each: the original if it is ready, a failure, or whether to look at it again."""
        return [self._confirm(original, need) for original, need in wanted]

    def prune(self) -> list[bytes]:
        """Forget the files that have gone, unless the whole directory seems to have.

        Returns the marked paths that have gone.
        """
        self._touched = set()
        self._check_directory()
        with os.scandir(self._watch.dir) as entries:
            if next(entries, None) is None:
                return []
        closed = self._versions.closed_under(self._watch.dir)
        self._versions.forget([source for source in closed if is_gone(source)])
        if self.unseen:
            self.unseen.forget_gone()
        return sorted(p for p in self.marks.paths() if lies_in(p, self._watch.dir) and is_gone(p))

    def _keep_best(
        self, found: list[_Candidate], backlogs: dict[Sinks, WatchBacklog], seen: ScanResult
    ) -> None:
        found.sort(key=itemgetter(0), reverse=True)
        if len(found) > MOST_IN_HAND:
            sinks = found[0][2].send_to
            seen.backlogs.append(backlog := self.backlog_for(sinks, backlogs))
            for turn, original, _ in found[MOST_IN_HAND:]:
                backlog.add(turn, original)
            del found[MOST_IN_HAND:]
            try:
                backlog.spill()
            except OSError:  # A watch must go on working on a full disk.
                seen.has_more_for.add(sinks)

    def _scan(self, only: Collection[bytes] | None) -> Scanner:
        root = Root(self._watch.dir, b"", contents_only=True, stays=True)
        unfinished: Unfinished = "list" if leaves_unfinished(self._watch) else "take"
        return Scanner([root], self._home, self._is_pruned, only, on_unfinished=unfinished)

    def _as_marked(
        self,
        original: Original,
        version: Version | None,
        need: PlannedAction | None,
        seen: ScanResult,
    ) -> PlannedAction | None:
        what = (original.source, original.status.st_ctime_ns)
        shipments = [version.shipment] if version and version.state == "open" else []
        shipments += filter(None, version.owed.values()) if version and version.owed else ()
        if self.marks.is_cancelled(*what):
            seen.marked |= dict.fromkeys(shipments)
            return None if need and need.send_to else need
        priority = self.marks.priority(*what)
        if priority is None:
            return need
        for shipment in shipments:
            if (before := seen.marked.get(shipment, 0)) is not None:
                seen.marked[shipment] = max(before, priority)
        return need and structs.replace(need, priority=priority)

    def _check_directory(self) -> tuple[bool, bool]:
        where = show(self._watch.dir)
        try:
            with durable.opened(self._watch.dir, durable.DIRECTORY) as fd:
                disk, is_remote = os.fstatvfs(fd), filesystems.of(fd).is_shared
                identity = identify(fd, self._watch.dir, self.directories.get(self._watch.dir))
        except OSError as error:
            raise XferError(f"the watched {where} is unavailable: {cause(error)}") from None
        if identity is None or os.path.realpath(self._watch.dir) != self._watch.dir:
            raise XferError(
                f"the watched {where} is unavailable: another directory has taken its place. "
                "If it is a mount point, mount it again. To watch the new one, run `xfer reload`."
            )
        self.directories[self._watch.dir] = identity
        min_free = self._config.min_free_of(disk.f_blocks * disk.f_frsize)
        return disk.f_bavail * disk.f_frsize < min_free, is_remote

    def _is_pruned(self, directory: Original) -> bool:
        return directory.source in self._deeper or bool(self._filter.excludes(directory.path))

    def _ours(
        self, found: list[Original], seen: ScanResult, pending: PendingStats | None
    ) -> list[Original]:
        if self._filter.takes_all and not self._rivals:
            return found
        return [original for original in found if self._owns(original.path)]

    def _owns(self, path: bytes) -> bool:
        return self._filter.takes(path) and not any(rival.takes(path) for rival in self._rivals)

    def _unowned(self, found: list[Original]) -> list[Original]:
        """Those of no watch at all. The last watch of a directory counts them."""
        if self._filter.takes_all or not self._is_last:
            return []
        filters = [self._filter, *self._rivals]
        return [o for o in found if not any(each.takes(o.path) for each in filters)]

    def _is_real(self, problem: Problem) -> bool:
        has_vanished = isinstance(problem, Failed) and is_gone(problem.source)
        return not has_vanished and self._owns(problem.path)

    def _need(
        self,
        original: Original,
        version: Version | None,
        utc_us: int,
        is_short: bool,
        deferral: Deferral | None = None,
    ) -> PlannedAction | None:
        watch, is_directory = self._watch, original.kind == "directory"
        if is_directory and version is None and not _is_empty(original.source):
            return None  # It comes about at the sinks when its files do.
        growing = original.kind == "file" and bool(
            watch.growing and self._filter.grows(original.path)
        )
        stays = growing or is_directory
        terms = self._kept_terms if stays else self._terms
        if version is None or not (is_directory or self._is_same(original, version, terms.frees)):
            was_touched = version is not None and _is_only_touched(original, version)
            return PlannedAction(watch.to, (), was_touched, growing, stays, terms.frees_at_once)
        if version.state == "open" and not version.owed:
            return None
        left_s = self.unseen.wait_left_s(original, deferral) if deferral and self.unseen else 0.0
        verdict = policy.decide(
            terms,
            version.holders,
            held_us=version.held_us,
            now_us=utc_us,
            is_disk_low=is_short,
            writers_left_s=left_s,
        )
        if isinstance(verdict, policy.Wait):
            return None
        need = _action_for(verdict, version, growing, stays)
        if need and need.algorithm and not is_directory:
            original.known_digest = bytes.fromhex(version.digest)
        return need

    def _is_same(self, original: Original, version: Version, frees: bool) -> bool:
        if version.status.startswith("%d:%d:%d:%d:" % fingerprint(original.status)):  # noqa: UP031
            return True
        # Before a deletion, a touch that we did not cause voids the receipts. It may be a sink's,
        # saying "already here" to a node that will now delete its own copy. While its shipment is
        # open, the deletion itself tells the two apart.
        if not _is_only_touched(original, version) or (frees and version.state == "closed"):
            return False
        touched = (original.source, original.status.st_ctime_ns)
        if touched not in self._touched:
            if _digest(original, version.algorithm) != bytes.fromhex(version.digest):
                return False
            self._touched.add(touched)
        if not (frees and version.state == "open"):
            self._touched.discard(touched)
            self._versions.restate(version, status_text(original.status))
        return True

    def _confirm(self, original: Original, need: PlannedAction) -> Original | Failed | bool:
        try:
            if original.kind == "file" and not need.growing:
                if not _is_finished(original):
                    return True
                # Only freeing is left, which begins with reading it all.
                if (
                    need.is_due
                    and not need.send_to
                    and (why := locks_and_permissions.why_not_freed(original, self._watch.move_to))
                ):
                    return original.undeleted(why)
                return original
            status = os.lstat(original.source)
            if need.growing and not need.held_by and status.st_ino == original.status.st_ino:
                return original.with_status(status)
            if fingerprint(status) != fingerprint(original.status):
                return True
        except FileNotFoundError:
            return False
        except OSError:
            pass  # Reading it will name the cause.
        return original


def _action_for(
    verdict: policy.Ship | policy.Free, version: Version, growing: bool, stays: bool
) -> PlannedAction | None:
    """Fit the verdict to the shipments of this version that are still open."""
    to = verdict.to if isinstance(verdict, policy.Ship) else ()
    # A sink that is skipped may have a receipt on its way, and must not get the file again.
    skips = bool(verdict.lacking) and not to
    owed, is_open = version.owed or {}, version.state == "open"
    if not skips and (is_open or any(owed.get(sink) for sink in to)):
        # In an open shipment, the sinks that `owed` does not list have yet to answer.
        to = tuple(sink for sink in to if not owed.get(sink, is_open))
        beside = PlannedAction(to, stays=True, beside=True, algorithm=version.algorithm)
        return beside if to else None
    if isinstance(verdict, policy.Free):
        return PlannedAction(
            send_to=(),
            held_by=verdict.held_by,
            is_due=True,
            satisfied_us=version.held_us if skips else 0,
            algorithm=version.algorithm,
        )
    is_in_grace = verdict.grace_ends_us is not None and not verdict.recheck
    return PlannedAction(
        send_to=tuple(sorted(to + verdict.recheck)),
        held_by=tuple(sink for sink in verdict.held_by if sink not in verdict.recheck),
        compare=bool(verdict.recheck) or not version.holders.restored.isdisjoint(to),
        growing=growing,
        stays=stays,
        is_due=verdict.is_due,
        satisfied_us=version.held_us if is_in_grace else 0,
        algorithm=version.algorithm if verdict.held_by else "",
    )


def _is_finished(file: Original) -> bool:
    """Whether it is as it was seen, and has no writer."""
    try:
        fd = os.open(file.source, durable.READ)
    except OSError:  # If it is still the same, reading it will name the cause.
        return fingerprint(os.lstat(file.source)) == fingerprint(file.status)
    try:
        is_same = fingerprint(os.fstat(fd)) == fingerprint(file.status)
        is_written = is_same and filesystems.has_writer(fd)
        file.may_be_mapped = is_written is None
        return is_same and not is_written
    finally:
        os.close(fd)


def _is_only_touched(original: Original, version: Version) -> bool:
    logged = status_from(version.status)
    is_same_mode = logged.st_mode == original.status.st_mode
    return is_same_mode and size_and_mtime(logged) == size_and_mtime(original.status)


def _digest(original: Original, algorithm: str) -> bytes | None:
    with suppress(OSError):
        if original.kind == "symlink":
            return ALGORITHMS[algorithm].of(os.readlink(original.source))
        with durable.opened(original.source, durable.READ) as fd:
            return ALGORITHMS[algorithm].of_file(fd, 0, original.size)
    return None


def _is_empty(directory: bytes) -> bool:
    with suppress(OSError), os.scandir(directory) as entries:
        return next(entries, None) is None
    return False
