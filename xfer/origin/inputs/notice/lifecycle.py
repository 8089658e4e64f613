"""Review a watch's judged notices, and take each one step further. Runs in a worker.

A judged notice is renamed, its set is shipped until the sinks have it, and it is answered. The
notice's own version says which sinks hold the set, because a set is confirmed only whole and its
notice is never freed. Once a set is complete, scans free its files as in any other watch.
"""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct, structs

from xfer.base.errors import EXPECTED, XferError, cause
from xfer.formats import events, notices
from xfer.formats.events import Announced, Completed, Failed, Faulted, Finished, Judged, OfNotice
from xfer.formats.notices.model import NoticeReply
from xfer.formats.packet.digests import ALGORITHMS
from xfer.fs.paths import lies_in, marker_of, status_from, status_text
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.index_base import Positions
from xfer.ledger.indexes.notice_deliveries import NoticeDelivery
from xfer.ledger.indexes.watched_versions import Version
from xfer.origin.inputs.notice import claim_and_check, judgement, rename_and_reply
from xfer.origin.inputs.notice.selector import NoticeSelector
from xfer.origin.inputs.scan import inboxes_above
from xfer.origin.inputs.watch.next_action import Marked, PlannedAction
from xfer.origin.originals import Original, Place, ancestors
from xfer.origin.release import policy
from xfer.origin.release.policy import Verdict
from xfer.origin.ship.originals_from_log import NOWHERE


class ReadySet(Struct):
    """A notice's set that is to be shipped now."""

    judged: Judged
    originals: list[Original]  # The notice is the last.
    action: PlannedAction
    is_local_copy: bool  # The node's own inbox is to copy or reflink the originals.


class Review(Struct):
    """The conditions of one review, and what it has found."""

    is_busy: Callable[[Original], bool]
    utc_us: int
    room: int  # How many more files may be ordered.
    is_disk_low: bool = False
    has_more: bool = False  # Some set was left out for lack of room.
    marked: Marked = {}
    ready: list[ReadySet] = []
    events: list[OfNotice] = []  # To be logged.
    failures: list[Failed] = []


class NoticeLifecycle:
    """Reviews the notices of one watch under one configuration."""

    def __init__(self, selector: NoticeSelector) -> None:
        planner, directory = selector.planner, selector.planner.directory
        self._directory, self._planner, self._selector = directory, planner, selector
        self._watch, self._record = directory.watch, selector.record
        self._own_inbox = directory.config.inboxes.get(directory.config.name)
        # A set is complete when its files could be freed but for the delay. A watch that keeps its
        # files skips no sink, but its reply must not rest on a restored sink's receipt either.
        terms = planner.terms
        self._terms = structs.replace(terms, delay_us=0, rule=terms.rule if terms.frees else None)
        # By notice: the sources and ctimes of touched files that hashed the same.
        self._verified: dict[str, set[tuple[bytes, int]]] = {}

    def review(self, only: set[bytes] | None, synced: Positions, review: Review) -> None:
        """Review every unfinished notice, or only those that have or list these paths."""
        review.is_disk_low, _ = self._directory.check()
        self._selector.catch_up(synced)
        found = self._record.open_in(self._watch.dir, only)
        for delivery in reversed(found) if self._watch.newest_first else found:
            try:
                self._review(delivery, review)
            except EXPECTED as error:
                judged = delivery.judged
                review.failures.append(Failed(judged.path, judged.source, cause(error)))

    def _review(self, delivery: NoticeDelivery, review: Review) -> None:
        judged, version = delivery.judged, self._selector.version_of(delivery.judged)
        self._selector.cancelled.discard(judged.notice)
        if delivery.completed:
            rename_and_reply.publish(judged.source, delivery.completed.reply)
        elif version is None:
            rename_and_reply.mark(judged)
        if delivery.completed or judged.verdict != "done":
            self._verified.pop(judged.notice, None)
            review.events.append(Finished(judged.notice, judged.path, judged.source))
            return
        is_open, utc_us = bool(version and version.is_under_way()), review.utc_us
        if is_open and not (self._planner.marks or (version and version.owed)):
            return
        holders, held_us = (version.holders, version.held_us) if version else (Holders(), 0)
        verdict = policy.decide(
            self._terms, holders, held_us=held_us, now_us=utc_us, is_disk_low=review.is_disk_low
        )
        if verdict.held_by and not is_open:
            if faults := self._overwritten(judged):
                review.events += self._give_up(judged, faults, utc_us, is_held=True)
                return
            if not (isinstance(verdict, policy.Ship) and verdict.to):
                review.events.append(self._complete(judged, verdict.held_by, utc_us))
                return
        status = status_from(judged.status)
        if review.is_busy(Original(judged.source, judged.path, "file", status, NOWHERE)):
            return
        if is_surplus := review.room <= 0 and version is None:
            review.has_more = True
            if not self._planner.marks:  # Otherwise an operator may have made this set urgent.
                return
        originals, faults = self._find(judged)
        if not faults:
            action = self._action_for(originals, version, verdict, review)
            action = self._apply_marks(judged, originals, version, action, review.marked)
            is_urgent = action and (action.priority or 0) > self._watch.priority
            if action and (is_urgent or not is_surplus) and not any(map(review.is_busy, originals)):
                is_move = action.is_due and not action.held_by
                is_local_copy = is_move and self._can_copy_locally(originals)
                for original in originals:
                    original.has_holes()  # Cached here, since the set is planned outside a worker.
                review.ready.append(ReadySet(judged, originals, action, is_local_copy))
                review.room -= 0 if version else len(originals)
        elif not is_open and policy.rule_holds(self._terms, holders):
            # Enough sinks hold the set, and the others can no longer be sent the whole of it.
            unfreed = self._selector.versions.of([fault.source for fault in faults])
            lost = [fault for fault in faults if fault.source in unfreed]
            review.failures += [Failed(fault.path, fault.source, fault.reason) for fault in lost]
            review.events.append(self._complete(judged, verdict.held_by, utc_us))
        elif not is_open:
            review.events += self._give_up(judged, faults, utc_us, is_held=bool(holders))

    def _action_for(
        self, originals: list[Original], version: Version | None, verdict: Verdict, review: Review
    ) -> PlannedAction | None:
        """The action for a set that is not complete, which is that for its notice."""
        planner, terms = self._planner, self._planner.terms
        action = planner.action_for(originals[-1], version, review.utc_us, review.is_disk_low)
        if version is None or version.is_under_way():
            return action
        if action is None:  # A sink has been restored, and must confirm the set before the reply.
            return PlannedAction(verdict.lacking, verdict.held_by, compare=True)
        if action.held_by and terms.frees:
            versions = self._selector.versions.of([original.source for original in originals])
            is_same = (
                o.source in versions and planner.is_same(o, versions[o.source], frees=True)
                for o in originals
            )
            if not all(is_same):  # A touch voids the receipts.
                return PlannedAction(terms.sinks, compare=True, is_due=terms.frees_at_once)
            if any(each.holders.unsound for each in versions.values()):
                return structs.replace(action, is_due=False)  # Scans send those files again first.
        return action

    def _apply_marks(
        self,
        judged: Judged,
        originals: list[Original],
        version: Version | None,
        action: PlannedAction | None,
        marked: Marked,
    ) -> PlannedAction | None:
        """An operator's mark on one file applies to its whole set."""
        if not self._planner.marks:
            return action
        actions = [self._planner.apply_marks(o, version, action, marked) for o in originals]
        if any(map(self._planner.is_cancelled, originals)):
            self._selector.cancelled.add(judged.notice)
            return None
        given = [each for each in actions if each and each.priority is not None]
        return max(given, key=lambda each: each.priority or 0, default=action)

    def _can_copy_locally(self, originals: list[Original]) -> bool:
        with suppress(OSError):
            if self._own_inbox and all(map(self._planner.may_copy_locally, originals)):
                return os.stat(self._own_inbox.dir).st_dev == originals[0].status.st_dev
        return False

    def _overwritten(self, judged: Judged) -> list[Faulted]:
        """Faults for originals that were written to while the inbox had hard links to them.

        Only a set that release 0.2.0 began has such links. Any other local copy is a separate file.
        """
        faults, reason = [], "it was written to while it was being moved to the inbox"
        inbox = self._own_inbox
        if inbox is None or self._directory.config.name not in self._watch.to:
            return []
        for member in self._record.members(judged.notice):
            with suppress(FileNotFoundError, NotADirectoryError):
                now, then = os.lstat(member.source), status_from(member.status)
                is_shared = now.st_ino == then.st_ino and now.st_nlink > 1
                # A reload may have changed the watch since the links were made.
                if is_shared and not self._planner.copies_locally:
                    delivered = os.path.join(os.fsencode(inbox.dir), member.path)
                    is_shared = os.path.samestat(now, os.lstat(delivered))
                if is_shared and not self._status_if_same(member, now, judged):
                    faults.append(_fault(judged, member, reason))
        return faults

    def _find(self, judged: Judged) -> tuple[list[Original], list[Faulted]]:
        """The set's files as they are now, and a fault for each that has changed or vanished."""
        notice = Announced(judged.notice, judged.path, judged.source, "", judged.digest)
        originals, faults, places = [], [], dict[bytes, Place | None]()
        for member in [*self._record.members(judged.notice), notice]:
            source, digest, reason = member.source, bytes.fromhex(member.digest), "changed"
            try:
                status, parent = os.lstat(source), source.rpartition(b"/")[0] or b"/"
                place, is_file = self._place(parent, places), stat.S_ISREG(status.st_mode)
                if place and is_file and (held := self._status_if_same(member, status, judged)):
                    originals.append(Original(source, member.path, "file", held, place, digest))
                    continue
            except (FileNotFoundError, NotADirectoryError):
                reason = "vanished"
            faults.append(_fault(judged, member, f"it has {reason} since its notice was accepted"))
        if not originals and not os.listdir(self._watch.dir):
            raise XferError("the watched directory is empty. If it is a mount point, mount it")
        return originals, faults

    def _status_if_same(
        self, member: Announced, status: os.stat_result, judged: Judged
    ) -> os.stat_result | None:
        """The file's status, if it has the bytes that were checked."""
        if (is_same := self._is_same(member, status, judged)) is None:
            # A network mount may have cached the notice's ctime from before we renamed it.
            # Reading the file has refreshed that cache, so only a real change shows again.
            status = os.lstat(member.source)
            is_same = stat.S_ISREG(status.st_mode) and self._is_same(member, status, judged)
        if is_same is None:
            raise XferError("a file of its set is changing")
        return status if is_same else None

    def _is_same(self, member: Announced, status: os.stat_result, judged: Judged) -> bool | None:
        """Whether the file has the checked bytes, or None if it changed while it was read."""
        touched = (member.source, status.st_ctime_ns)
        if status_text(status) == member.status or touched in self._verified.get(judged.notice, ()):
            return True
        digest = claim_and_check.digest_of(member.source, status, ALGORITHMS[judged.algorithm])
        if digest is None:
            return None
        if is_same := digest.hex() == member.digest:
            self._verified.setdefault(judged.notice, set()).add(touched)
        return is_same

    def _place(self, directory: bytes, known: dict[bytes, Place | None]) -> Place | None:
        """The `Place` that a scan would give. None if a part of the path is not a directory."""
        if directory in known:
            return known[directory]
        top, root = self._watch.dir, self._directory.root
        place: Place | None = None
        for level in reversed([d for d in (directory, *ancestors(directory)) if lies_in(d, top)]):
            if level not in known:
                above = Place(root, 0o777, inboxes_above(top)) if level == top else place
                known[level] = above and _inside(level, above)
            place = known[level]
        return place

    def _complete(self, judged: Judged, holders: tuple[str, ...], utc_us: int) -> Completed:
        reply = rename_and_reply.draft(judged.source, self._reply(judged, utc_us))
        return Completed(judged.notice, judged.path, judged.source, holders, reply)

    def _give_up(
        self, judged: Judged, faults: list[Faulted], utc_us: int, is_held: bool
    ) -> list[OfNotice]:
        """Judge an accepted notice bad. Unless a sink has had its files, they may come again."""
        reason, status = judgement.summary(faults), judged.status
        with suppress(FileNotFoundError, NotADirectoryError):
            status = status_text(os.lstat(judged.source))
        bad = structs.replace(
            judged,
            source=self._selector.name_for("bad", judged.path),
            verdict="bad",
            was=judged.source,
            status=status,
            reason=reason,
            reply=rename_and_reply.draft(judged.source, self._reply(judged, utc_us, reason)),
            forgets=not (is_held or judged.shoved),
        )
        at_fault = {fault.source for fault in faults}
        rest = [m for m in self._record.members(judged.notice) if m.source not in at_fault]
        withheld = [events.Withheld(m.notice, m.path, m.source, judged.path) for m in rest]
        renamed = events.Renamed(judged.notice, judged.path, judged.source, bad.source)
        return [*faults, *withheld, renamed, bad]

    def _reply(self, judged: Judged, utc_us: int, failure: str = "") -> NoticeReply | None:
        """None if the notice's format has no reply, or if the notice has gone or changed."""
        directory, name = os.path.split(plain := os.path.join(self._watch.dir, judged.path))
        try:
            notice = notices.read(directory, name, judged.source.removeprefix(plain))
        except (FileNotFoundError, NotADirectoryError):
            return None
        if ALGORITHMS[judged.algorithm].of(notice.text).hex() != judged.digest:
            return None
        checks = notices.check(directory, notice) if failure else []
        return notices.reply(notice, checks, judged.claimed_us / 1e6, utc_us / 1e6, failure)


def _fault(judged: Judged, member: Announced, reason: str) -> Faulted:
    return Faulted(judged.notice, member.path, member.source, reason, judged.path)


def _inside(directory: bytes, above: Place) -> Place | None:
    mode = above.mode
    if directory != above.root.source:
        status = os.lstat(directory)
        if not stat.S_ISDIR(status.st_mode):
            return None
        mode &= status.st_mode
    return Place(above.root, mode, above.inboxes | set(filter(None, [marker_of(directory)])))
