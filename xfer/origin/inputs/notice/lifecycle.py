"""Look into a watch that ships only what notices list. This runs in a worker.

A review takes each judged notice one step on: it is renamed, its set is shipped until the sinks
have it, and it is answered. What a sink holds is known from the notice's own version, since a set
is confirmed whole and its notice stays. After that its files are freed as any watch's are.
"""

import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct, structs

from bus.names import id_of
from bus.streams import Chain, Position
from xfer.base.errors import EXPECTED, XferError, cause
from xfer.config.model import Config, Watch
from xfer.config.notice_names import NoticeNames, is_reply
from xfer.formats import notices
from xfer.formats.events import (
    Announced,
    Completed,
    Failed,
    Faulted,
    Finished,
    Judged,
    OfNotice,
    Renamed,
    Withheld,
)
from xfer.formats.notices import bagit
from xfer.formats.packet.digests import ALGORITHMS
from xfer.fs import durable, unfinished_files
from xfer.fs.paths import KINDS, lies_in, marker_of, status_from, status_text
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.deferred_deletions import Deferral
from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex, NoticeDelivery
from xfer.ledger.indexes.watched_versions import Version, WatchedVersionsIndex
from xfer.ledger.operator_decisions import PathMarks
from xfer.origin.inputs.notice import claims, rename_and_reply, verdict_events
from xfer.origin.inputs.notice.nested_notices import NestedNotices
from xfer.origin.inputs.scan import inboxes_above
from xfer.origin.inputs.watch.pending_stats import PendingStats
from xfer.origin.inputs.watch.scanner import MOST_IN_HAND, PlannedAction, ScanResult, WatchScanner
from xfer.origin.originals import Original, Place, Root, ancestors
from xfer.origin.release import policy
from xfer.origin.ship.originals_from_log import NOWHERE

CLAIM = PlannedAction((), stays=True)  # Of a notice that has yet to be judged.
_PILES = {b"": "unjudged", b"_proc": "unjudged", b"_bad": "bad", b"_duplicate": "duplicate"}


class ReadySet(Struct):
    judged: Judged
    originals: list[Original]  # The notice is the last.
    need: PlannedAction
    is_lent: bool


class Review(Struct):
    seen: ScanResult
    ready: list[ReadySet] = []
    said: list[OfNotice] = []
    failures: list[Failed] = []
    room: int = MOST_IN_HAND


class NoticeLifecycle(WatchScanner):
    def __init__(
        self,
        watch: Watch,
        config: Config,
        home: bytes,
        versions: WatchedVersionsIndex,
        marks: PathMarks,
        record: NoticeDeliveriesIndex,
    ) -> None:
        super().__init__(watch, config, home, versions, marks)
        self.record, self.names = record, NoticeNames(watch)
        self._listers = NestedNotices(watch, self.names)
        self._frees = watch.delete_after_s is not None
        # A set is complete when its files could be freed but for the delay. A watch that keeps its
        # files skips no sink, but its reply must not rest on a restored sink's receipt either.
        freeing_terms = structs.replace(self._terms, delay_us=0)
        self._set_terms = freeing_terms if self._frees else policy.Terms(watch.to)
        is_move = (watch.to, watch.delete_after_s, watch.move_to) == ((config.name,), 0, b"")
        # Whether its files go to the node's own inbox by rename, where they can.
        self.lends = is_move and config.name in config.inboxes
        self._barred = [*self._deeper, *([home] if lies_in(home, watch.dir) else [])]
        self._cancelled: set[str] = set()
        self._verified: dict[str, set[tuple[bytes, int]]] = {}  # Touched files, by notice.
        self._holders: dict[bytes, Holders] = {}  # Of the lot in hand.

    def objection(self, path: bytes) -> str:
        """Why no notice may list it."""
        parts = self.names.parts(path)
        if (parts and parts[1]) or path.startswith(b".xfer", path.rfind(b"/") + 1):
            return "its name is that of a notice with a verdict, or of a file of xfer's own"
        if any(lies_in(os.path.join(self._watch.dir, path), top) for top in self._barred):
            return "it lies in another watch, or in this node's home"
        return "" if self._owns(path) else "the watch excludes it"

    def standing(
        self, claim: claims.Claim, synced: dict[Chain, Position], now_s: float
    ) -> Literal["notice", "data", "undecided"]:
        """Whether a file that is named like a notice is one. Data gets its first name back."""
        self.catch_up(synced)
        plain = os.path.join(self._watch.dir, claim.path)
        if claim.suffix not in (b"", b"_proc") or self.is_judged(plain + claim.suffix):
            return "notice"
        patience_s = self._listers.patience_s(claim.path, claim.suffix)
        if not (self.record.received([plain]) or self._listers.lists(claim.path)):
            return "undecided" if now_s < claim.taken_up_s + patience_s else "notice"
        if claim.suffix:
            try:
                durable.rename_new(None, plain + claim.suffix, None, plain)
            except FileExistsError:  # The listed file is a later one of the same name.
                return "notice"
        return "data"

    def prune(self) -> list[bytes]:
        self._listers.prune()
        return super().prune()

    def catch_up(self, synced: dict[Chain, Position]) -> None:
        super().catch_up(synced)
        self.record.catch_up(synced)

    def shipped(self, synced: dict[Chain, Position]) -> Iterator[tuple[Original, Version | None]]:
        every = super().shipped(synced)
        return (pair for pair in every if self.record.received([pair[0].source]))

    def is_judged(self, source: bytes) -> bool:
        """Whether a crash or a failure has kept the name of its verdict from it."""
        return any(
            each.judged.was == source
            and rename_and_reply.is_unmarked(each.judged)
            and not (each.completed or self._version_of(each.judged))
            for each in self.record.open_in(self._watch.dir, [source])
        )

    def review(
        self,
        only: Collection[bytes] | None,
        is_busy: Callable[[Original], bool],
        synced: dict[Chain, Position],
        utc_us: int,
        room: int,
    ) -> Review:
        is_short, _ = self._check_directory()
        self.catch_up(synced)
        review = Review(ScanResult([], [], set(), is_short, 0, set()), room=room)
        found = self.record.open_in(self._watch.dir, only)
        for delivery in reversed(found) if self._watch.newest_first else found:
            try:
                self._review(delivery, review, is_busy, utc_us)
            except EXPECTED as error:
                judged = delivery.judged
                review.failures.append(Failed(judged.path, judged.source, cause(error)))
        return review

    def _ours(
        self, found: list[Original], seen: ScanResult, pending: PendingStats | None
    ) -> list[Original]:
        """The notices to judge, and the files whose sets are complete. The rest is only counted."""
        files = [o for o in super()._ours(found, seen, pending) if o.kind != "directory"]
        sources = [original.source for original in files]
        received, versions = self.record.received(sources), self._versions.of(sources)
        ours, under_way, self._holders = [], [], {}
        for original in files:
            entry, version = received.get(original.source), versions.get(original.source)
            parts, pile = self.names.parts(original.path), ""
            if entry and parts and not parts[1]:
                self._listers.note_data(original.path, original.status)
                parts = None
            if entry is None and self._is_unfinished(original, bool(parts)):
                pile = "unfinished"
            elif parts and original.kind == "file":
                self._listers.note(*parts, original.status)
                pile = _PILES.get(parts[1].partition(b".")[0], "answered")
                if not parts[1] and self._listers.lists(original.path):
                    pile = "unlisted"
                elif pile == "unjudged" and self._is_cancelled(original):
                    pile = "cancelled"
                elif pile == "unjudged":
                    seen.wanted.append((original, CLAIM))
            elif entry is None:
                pile = "answered" if is_reply(original.path) else "unlisted"
                if self._lacks_declaration(original, seen.settle_s):
                    pile = ""
                    seen.problems.append(original.failed("its bag has no bagit.txt"))
            elif entry.holders is None:
                pile = "cancelled" if entry.notice in self._cancelled else ""
                under_way += [] if pile else [original]
            elif not (version and self._is_same(original, version, self._frees)):
                pile = "unlisted"
            elif reason := self._why_not_freed(entry.holders):
                seen.problems.append(original.failed(reason))
            else:
                ours.append(original)
                self._holders[original.source] = entry.holders
            if pending and pile:
                pending.count_as(pile, [original])
        if pending:
            pending.count(under_way, versions)
        return ours

    def _is_unfinished(self, original: Original, is_notice: bool) -> bool:
        if not self._watch.skip_unfinished:
            return False
        program = unfinished_files.by_path(original.path)
        return bool(program or (is_notice and unfinished_files.by_control_file(original.source)))

    def _why_not_freed(self, holders: Holders) -> str:
        """A sink that was added or resumed after a set was completed gets no part of it."""
        if not self._frees or policy.rule_holds(self._terms, holders):
            return ""
        lacking = [sink for sink in self._watch.to if sink not in holders.confirmed]
        if not lacking:  # Every sink has been retired.
            return ""
        return (
            f"it stays, since its set was completed without {', '.join(lacking)}. "
            "To send the set again, put in a copy of its notice and shove that"
        )

    def _lacks_declaration(self, original: Original, settle_s: float) -> bool:
        """Whether it is the manifest of a bag that has had its time, and has no notice to judge."""
        directory, name = os.path.split(original.path)
        notice = os.path.join(directory, bagit.DECLARATION)
        if not (bagit.is_manifest(name) and self.names.parts(notice)):
            return False
        if self._listers.lists(notice):  # It is only part of an outer delivery.
            return False
        with suppress(OSError):
            directory = os.path.dirname(original.source)
            quiet_s = time.time() - os.stat(directory).st_ctime_ns / 1e9
            if quiet_s >= settle_s + self._watch.wait_s:
                return not any(n.startswith(bagit.DECLARATION) for n in os.listdir(directory))
        return False

    def _is_same(self, original: Original, version: Version, frees: bool) -> bool:
        return super()._is_same(original, version, frees and not self._may_lend(original))

    def _may_lend(self, original: Original) -> bool:
        """Not from an inbox. There a touch may be a sink's, and a link would hide it."""
        return self.lends and not original.place.inboxes

    def _can_lend(self, originals: list[Original]) -> bool:
        with suppress(OSError):
            if all(map(self._may_lend, originals)):
                inbox = self._config.inboxes[self._config.name].dir
                return os.stat(inbox).st_dev == originals[0].status.st_dev
        return False

    def _overwritten(self, judged: Judged) -> list[Faulted]:
        """Lent files that were written to before they lost their first names."""
        faults, reason = [], "it was written to while it was being moved to the inbox"
        inbox = self._config.inboxes.get(self._config.name)
        if inbox is None or self._config.name not in self._watch.to:
            return []
        for member in self.record.members(judged.notice):
            with suppress(FileNotFoundError, NotADirectoryError):
                now, then = os.lstat(member.source), status_from(member.status)
                is_shared = now.st_ino == then.st_ino and now.st_nlink > 1
                if is_shared and not self.lends:  # It may have lent them before a reload.
                    delivered = os.path.join(os.fsencode(inbox.dir), member.path)
                    is_shared = os.path.samestat(now, os.lstat(delivered))
                if is_shared and not self._held(member, now, judged):
                    faults.append(
                        Faulted(judged.notice, member.path, member.source, reason, judged.path)
                    )
        return faults

    def _need(
        self,
        original: Original,
        version: Version | None,
        utc_us: int,
        is_short: bool,
        deferral: Deferral | None = None,
    ) -> PlannedAction | None:
        """A file goes by itself only to a sink that has had its set, and was restored since."""
        need = super()._need(original, version, utc_us, is_short)
        if need is None:
            return None
        had = self._holders[original.source].confirmed
        to = tuple(sink for sink in need.send_to if sink in had)
        is_freeable = need.is_due and (need.satisfied_us or not need.send_to)
        return structs.replace(need, send_to=to) if to or is_freeable else None

    def _is_cancelled(self, original: Original) -> bool:
        return self.marks.is_cancelled(original.source, original.status.st_ctime_ns)

    def _version_of(self, judged: Judged) -> Version | None:
        """Not that of an earlier notice with the same name."""
        version = self._versions.of([judged.source]).get(judged.source)
        return version if version and id_of(version.shipment) > judged.notice else None

    def _review(
        self,
        delivery: NoticeDelivery,
        review: Review,
        is_busy: Callable[[Original], bool],
        utc_us: int,
    ) -> None:
        judged, version = delivery.judged, self._version_of(delivery.judged)
        self._cancelled.discard(judged.notice)
        if delivery.completed:
            rename_and_reply.publish(judged.source, delivery.completed.reply)
        elif version is None:
            rename_and_reply.mark(judged)
        if delivery.completed or judged.verdict != "done":
            self._verified.pop(judged.notice, None)
            review.said.append(Finished(judged.notice, judged.path, judged.source))
            return
        is_open = bool(version and version.is_under_way())
        if is_open and not (self.marks or (version and version.owed)):
            return
        watch, is_short = self._watch, review.seen.is_short_of_space
        receipts, held_us = (version.holders, version.held_us) if version else (Holders(), 0)
        verdict = policy.decide(
            self._set_terms, receipts, held_us=held_us, now_us=utc_us, is_disk_low=is_short
        )
        holders = verdict.held_by
        is_enough = policy.rule_holds(self._set_terms, receipts)
        if holders and not is_open:
            if faults := self._overwritten(judged):
                review.said += self._give_up(judged, faults, True, utc_us)
                return
            if not (isinstance(verdict, policy.Ship) and verdict.to):
                review.said.append(self._complete(judged, holders, utc_us))
                return
        own = Announced(judged.notice, judged.path, judged.source, "", judged.digest)
        as_logged = Original(
            judged.source, judged.path, "file", status_from(judged.status), NOWHERE
        )
        if is_busy(as_logged):
            return
        if is_surplus := review.room <= 0 and version is None:
            review.seen.has_more_for.add(watch.to)
            if not self.marks:  # Else an operator may have made it urgent.
                return
        originals, faults = self._find([*self.record.members(judged.notice), own], judged)
        if faults and not is_open and is_enough:  # The sinks that lag can no longer have it whole.
            unfreed = self._versions.of([fault.source for fault in faults])
            lost = [fault for fault in faults if fault.source in unfreed]
            review.failures += [Failed(fault.path, fault.source, fault.reason) for fault in lost]
            review.said.append(self._complete(judged, holders, utc_us))
        elif faults and not is_open:
            review.said += self._give_up(judged, faults, bool(version and version.holders), utc_us)
        elif not faults:
            need = self._need_of_set(originals, version, holders, utc_us, is_short)
            need = self._set_as_marked(judged, originals, version, need, review.seen)
            is_urgent = need and (need.priority or 0) > watch.priority
            if need and (is_urgent or not is_surplus) and not any(map(is_busy, originals)):
                is_lent = need.is_due and not need.held_by and self._can_lend(originals)
                review.ready.append(ReadySet(judged, originals, need, is_lent))
                review.room -= 0 if version else len(originals)

    def _need_of_set(
        self,
        originals: list[Original],
        version: Version | None,
        holders: tuple[str, ...],
        utc_us: int,
        is_short: bool,
    ) -> PlannedAction | None:
        to, need = self._watch.to, super()._need(originals[-1], version, utc_us, is_short)
        if version is None or version.is_under_way():
            return need
        if need is None:  # No reply rests on the receipt of a sink that was restored since.
            return PlannedAction(
                tuple(sink for sink in to if sink not in holders), holders, compare=True
            )
        if need.held_by and self._frees:
            versions = self._versions.of([original.source for original in originals])
            is_same = (
                o.source in versions and self._is_same(o, versions[o.source], True)
                for o in originals
            )
            if not all(is_same):  # A touch voids the receipts.
                return PlannedAction(to, compare=True, is_due=self._terms.frees_at_once)
        return need

    def _set_as_marked(
        self,
        judged: Judged,
        originals: list[Original],
        version: Version | None,
        need: PlannedAction | None,
        seen: ScanResult,
    ) -> PlannedAction | None:
        """What an operator says of one file holds for its whole set."""
        marked = [self._as_marked(o, version, need, seen) for o in originals if self.marks]
        if self.marks and any(map(self._is_cancelled, originals)):
            self._cancelled.add(judged.notice)
            return None
        given = [each for each in marked if each and each.priority is not None]
        return max(given, key=lambda each: each.priority or 0, default=need)

    def _find(
        self, members: list[Announced], judged: Judged
    ) -> tuple[list[Original], list[Faulted]]:
        """The files as they are now, if they hold the very bytes that were checked."""
        originals, faults, places = [], [], dict[bytes, Place | None]()
        for member in members:
            source, digest, reason = member.source, bytes.fromhex(member.digest), "changed"
            try:
                status, parent = os.lstat(source), source.rpartition(b"/")[0] or b"/"
                place, kind = self._place(parent, places), KINDS.get(status.st_mode & 0o170000)
                if place and kind == "file" and (held := self._held(member, status, judged)):
                    originals.append(Original(source, member.path, kind, held, place, digest))
                    continue
            except (FileNotFoundError, NotADirectoryError):
                reason = "vanished"
            reason = f"it has {reason} since its notice was accepted"
            faults.append(Faulted(judged.notice, member.path, source, reason, judged.path))
        if not originals and not os.listdir(self._watch.dir):
            raise XferError("the watched directory is empty. If it is a mount point, mount it")
        return originals, faults

    def _held(
        self, member: Announced, status: os.stat_result, judged: Judged
    ) -> os.stat_result | None:
        """The file's status, if it has the bytes that were checked."""
        if (holds := self._holds(member, status, judged)) is None:
            # A network mount may have cached the notice's ctime from before we renamed it.
            # Reading the file has refreshed that cache, so a second look tells a real change.
            status = os.lstat(member.source)
            holds = stat.S_ISREG(status.st_mode) and self._holds(member, status, judged)
        if holds is None:
            raise XferError("a file of its set is changing")
        return status if holds else None

    def _holds(self, member: Announced, status: os.stat_result, judged: Judged) -> bool | None:
        """None if the file's status changed while it was read."""
        touched = (member.source, status.st_ctime_ns)
        if status_text(status) == member.status or touched in self._verified.get(judged.notice, ()):
            return True
        digest = claims.digest_of(member.source, status, ALGORITHMS[judged.algorithm])
        if digest is None:
            return None
        if is_same := digest.hex() == member.digest:
            self._verified.setdefault(judged.notice, set()).add(touched)
        return is_same

    def _place(self, directory: bytes, known: dict[bytes, Place | None]) -> Place | None:
        """As a scan would have it. None if the way there is no longer one of plain directories."""
        if directory in known:
            return known[directory]
        top = self._watch.dir
        levels = [d for d in (directory, *ancestors(directory)) if lies_in(d, top)]
        root = Root(top, b"", contents_only=True, stays=True)
        place: Place | None = None
        for level in reversed(levels):
            if level not in known:
                above = Place(root, 0o777, inboxes_above(top)) if level == top else place
                known[level] = above and _inside(level, above)
            place = known[level]
        return place

    def _complete(self, judged: Judged, holders: tuple[str, ...], utc_us: int) -> Completed:
        reply = rename_and_reply.draft(judged.source, self._reply(judged, utc_us))
        return Completed(judged.notice, judged.path, judged.source, holders, reply)

    def _give_up(
        self, judged: Judged, faults: list[Faulted], is_held: bool, utc_us: int
    ) -> list[OfNotice]:
        """It is bad after all. If no sink has had its files, they may come again."""
        reason, status = verdict_events.summary(faults), judged.status
        with suppress(FileNotFoundError, NotADirectoryError):
            status = status_text(os.lstat(judged.source))
        bad = structs.replace(
            judged,
            source=verdict_events.name_for("bad", self._watch, judged.path, self.record),
            verdict="bad",
            was=judged.source,
            status=status,
            reason=reason,
            reply=rename_and_reply.draft(judged.source, self._reply(judged, utc_us, reason)),
            forgets=not (is_held or judged.shoved),
        )
        at_fault = {fault.source for fault in faults}
        rest = [m for m in self.record.members(judged.notice) if m.source not in at_fault]
        withheld = [Withheld(m.notice, m.path, m.source, judged.path) for m in rest]
        return [
            *faults,
            *withheld,
            Renamed(judged.notice, judged.path, judged.source, bad.source),
            bad,
        ]

    def _reply(self, judged: Judged, utc_us: int, failure: str = "") -> notices.NoticeReply | None:
        """None also if the notice is no longer there to be answered."""
        directory, name = os.path.split(plain := os.path.join(self._watch.dir, judged.path))
        try:
            notice = notices.read(directory, name, judged.source.removeprefix(plain))
        except (FileNotFoundError, NotADirectoryError):
            return None
        if ALGORITHMS[judged.algorithm].of(notice.text).hex() != judged.digest:
            return None
        checks = notices.check(directory, notice) if failure else []
        return notices.reply(notice, checks, judged.claimed_us / 1e6, utc_us / 1e6, failure)


def _inside(directory: bytes, above: Place) -> Place | None:
    mode = above.mode
    if directory != above.root.source:
        status = os.lstat(directory)
        if KINDS.get(status.st_mode & 0o170000) != "directory":
            return None
        mode &= status.st_mode
    return Place(above.root, mode, above.inboxes | set(filter(None, [marker_of(directory)])))
