"""Plan what a watch does next with one original, from its logged version and the release policy."""

import os
from contextlib import suppress

from msgspec import Struct, structs

from xfer.formats.packet.digests import ALGORITHMS
from xfer.fs.paths import fingerprint, status_text
from xfer.ledger.indexes.watched_versions import Version, WatchedVersionsIndex
from xfer.ledger.operator_decisions import PathMarks
from xfer.origin.inputs.watch.directory import WatchedDirectory
from xfer.origin.originals import Original
from xfer.origin.release import policy

# Open shipments that an operator has marked: each one's new priority, or None to cancel it.
Marked = dict[str, int | None]


class PlannedAction(Struct, frozen=True, gc=False):
    """What is to be done for an original. Originals with equal actions can share a shipment."""

    send_to: tuple[str, ...]
    held_by: tuple[str, ...] = ()  # Sinks whose receipts from earlier shipments count.
    compare: bool = False  # The sinks probably hold the file, so they get its manifest first.
    growing: bool = False
    stays: bool = False  # It is not freed, whatever the watch's `after` says.
    is_due: bool = False  # Free it as soon as the rule and the grace allow.
    satisfied_us: int = 0  # When the rule came to hold, if some sink still lacks the file.
    # A retry to some sinks, while the first shipment stays open for others. Logged as `beside`.
    is_parallel_retry: bool = False
    algorithm: str = ""  # The digest algorithm of the earlier receipts, if there are any.
    priority: int | None = None  # If the operator has given it one.
    least_age_s: float | None = None  # In place of the watch's `assume_closed_after`.
    is_notice: bool = False  # It is not shipped, but handed to the intake to be judged.

    def by_shipment(self) -> list["PlannedAction"]:
        """A parallel retry needs a shipment of its own for each sink."""
        if not self.is_parallel_retry:
            return [self]
        return [structs.replace(self, send_to=(sink,)) for sink in self.send_to]


Wanted = list[tuple[Original, PlannedAction]]  # Originals, each with what is to be done for it.


class ActionPlanner:
    """Plans for one watch under one configuration. It reads files, so only workers call it."""

    def __init__(
        self, directory: WatchedDirectory, versions: WatchedVersionsIndex, marks: PathMarks
    ) -> None:
        watch, config = directory.watch, directory.config
        self.terms, self.marks = policy.Terms.of(watch), marks
        self._kept_terms = structs.replace(self.terms, delay_us=None)
        self.directory, self.versions, self._grows = directory, versions, directory.filter.grows
        is_move = watch.to == (config.name,) and self.terms.frees_at_once and not watch.move_to
        # Whether this node's own inbox takes its sets as local copies where it can: it then copies
        # or reflinks the originals, and the packets carry no payload.
        self.copies_locally = bool(watch.notice) and is_move and config.name in config.inboxes
        self._verified: set[tuple[bytes, int]] = set()  # Sources and ctimes that hashed the same.

    def action_for(
        self,
        original: Original,
        version: Version | None,
        utc_us: int,
        is_disk_low: bool,
        writers_left_s: float = 0.0,
    ) -> PlannedAction | None:
        """None if nothing is to be done now. Sets `known_digest` if earlier receipts are used."""
        is_directory = original.kind == "directory"
        if is_directory and version is None and not _is_empty(original.source):
            return None  # The sinks create it when its files arrive.
        growing = original.kind == "file" and self._grows(original.path)
        stays = growing or is_directory
        terms = self._kept_terms if stays else self.terms
        if version is None or not (is_directory or self.is_same(original, version, terms.frees)):
            was_touched = version is not None and original.is_only_touched_since(version.status)
            # Positional, since this runs for every new file.
            return PlannedAction(terms.sinks, (), was_touched, growing, stays, terms.frees_at_once)
        if version.state == "open" and not version.owed:
            return None
        verdict = policy.decide(
            terms,
            version.holders,
            held_us=version.held_us,
            now_us=utc_us,
            is_disk_low=is_disk_low,
            writers_left_s=writers_left_s,
        )
        if isinstance(verdict, policy.Wait):
            return None
        if isinstance(verdict, policy.Free):  # Freeing takes a shipment too, though to no sink.
            verdict = policy.Ship(verdict.held_by, verdict.lacking, to=(), is_due=True)
        action = _action_of(verdict, version, growing=growing, stays=stays)
        if action and action.algorithm and not is_directory:
            original.known_digest = bytes.fromhex(version.digest)
        return action

    def apply_marks(
        self,
        original: Original,
        version: Version | None,
        action: PlannedAction | None,
        marked: Marked,
    ) -> PlannedAction | None:
        """Apply an operator's `cancel` or `priority`, and add its open shipments to `marked`."""
        shipments = [version.shipment] if version and version.state == "open" else []
        if version and version.owed:
            shipments += filter(None, version.owed.values())
        if self.is_cancelled(original):
            marked |= dict.fromkeys(shipments)
            return None if action and action.send_to else action
        priority = self.marks.priority(original.source, original.status.st_ctime_ns)
        if priority is None:
            return action
        for shipment in shipments:
            if (before := marked.get(shipment, 0)) is not None:
                marked[shipment] = max(before, priority)
        return action and structs.replace(action, priority=priority)

    def is_cancelled(self, original: Original) -> bool:
        return self.marks.is_cancelled(original.source, original.status.st_ctime_ns)

    def may_copy_locally(self, original: Original) -> bool:
        """Whether the node's own inbox may take this original as a local copy.

        The original is then freed whatever its ctime. That is unsafe for a file that lies in an
        inbox, where a new ctime may mean that a sink has confirmed it to another origin.
        """
        return self.copies_locally and not original.place.inboxes

    def is_same(self, original: Original, version: Version, frees: bool) -> bool:
        """Whether the version's receipts are good for the file as it is now."""
        if version.status.startswith("%d:%d:%d:%d:" % fingerprint(original.status)):  # noqa: UP031
            return True
        # Before a deletion, a touch that we did not cause voids the receipts. The file may also
        # lie in an inbox, whose sink touches it when it confirms it to another origin, which then
        # deletes its own. While the shipment is open, its receipts may stand: `delete.py` knows
        # which ctimes came from its own unlinking of hard links, and keeps a file with any other.
        is_strict = frees and not self.may_copy_locally(original)
        is_void = is_strict and version.state == "closed"
        if is_void or not original.is_only_touched_since(version.status):
            return False
        touched = (original.source, original.status.st_ctime_ns)
        if touched not in self._verified:
            digest = original.read_digest(ALGORITHMS[version.algorithm], 0, original.size)
            if digest != bytes.fromhex(version.digest):
                return False
            self._verified.add(touched)
        if not (is_strict and version.state == "open"):
            self._verified.discard(touched)
            self.versions.restate(version, status_text(original.status))
        return True

    def prune(self) -> None:
        self._verified = set()


def _action_of(
    verdict: policy.Ship, version: Version, growing: bool, stays: bool
) -> PlannedAction | None:
    """Fit the verdict to the shipments of this version that are still open."""
    to = verdict.to
    # A sink that is skipped may have a receipt on its way, and must not get the file again.
    skips = bool(verdict.lacking) and not to
    owed, is_open = version.owed or {}, version.state == "open"
    if not skips and (is_open or any(owed.get(sink) for sink in to)):
        # In an open shipment, the sinks that `owed` does not list have yet to answer.
        to = tuple(sink for sink in to if not owed.get(sink, is_open))
        retry = PlannedAction(to, stays=True, is_parallel_retry=True, algorithm=version.algorithm)
        return retry if to else None
    is_satisfied = (skips or verdict.grace_ends_us is not None) and not verdict.recheck
    return PlannedAction(
        send_to=tuple(sorted(to + verdict.recheck)),
        held_by=tuple(sink for sink in verdict.held_by if sink not in verdict.recheck),
        compare=bool(verdict.recheck) or not version.holders.restored.isdisjoint(to),
        growing=growing,
        stays=stays,
        is_due=verdict.is_due,
        satisfied_us=version.held_us if is_satisfied else 0,
        algorithm=version.algorithm if verdict.held_by else "",
    )


def _is_empty(directory: bytes) -> bool:
    with suppress(OSError), os.scandir(directory) as entries:
        return next(entries, None) is None
    return False
