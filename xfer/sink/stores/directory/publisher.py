"""Give one staged shipment its final names, and never destroy other content to do so.

Publishing again after a crash finishes the job. The rename journal tells which files were
delivered.
"""

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from xfer.base.errors import XferError, bare, cause
from xfer.base.ranges import Ranges
from xfer.formats.events import Lacks, OfSink, Refused, Waiting
from xfer.formats.packet.manifest import Entry
from xfer.fs import durable, linux, walk_by_descriptor
from xfer.fs.durable import SyncBarrier
from xfer.fs.inherited_permissions import InheritedPermissions
from xfer.fs.paths import IN_OWN_INBOX, Fingerprint
from xfer.ledger.log.damaged_ranges import LogDamaged
from xfer.sink import receipts
from xfer.sink.stores.directory import copy_for_permissions, file_writer, inherit_permissions
from xfer.sink.stores.directory.commit_tree import CommitTree
from xfer.sink.stores.directory.copy_for_permissions import CopyDelivery
from xfer.sink.stores.directory.inherit_permissions import Place
from xfer.sink.stores.directory.name_conflicts import NameConflicts
from xfer.sink.stores.directory.rename_journal import RenameJournal, exists
from xfer.sink.stores.directory.staging import Staged, staged_name
from xfer.sink.stores.directory.subtree_staging import Subtree, directories_of

_DISK_TROUBLE = {errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ENFILE, errno.ESTALE}
TAKEN = "it was taken from under .xfer before it was delivered"
_USED_UP = "its copy into its directory was interrupted, so it must come again"
_MOST_CLASHES = 8
_MOST_LOGGED_PATH_BYTES = 4096


class Publisher:
    """Renames one shipment's files into place, and keeps the outcome of each for its receipt."""

    def __init__(self, staged: Staged, tree: CommitTree) -> None:
        self._staged, self._entries, self._tree = staged, staged.entries, tree
        header = staged.header
        # A repair ranks as the version that it restores, so that it cannot outrank a newer one.
        restored = header.restores and f"{header.origin}/{header.restores}"
        self._shipment = restored or header.shipment
        self._refusals = dict(staged.refusals)
        if tree.marker in header.inboxes:
            self._refusals = dict.fromkeys(range(len(staged.entries)), IN_OWN_INBOX)
        tree.owners.note_origin(tree.marker, header.origin)
        self._conflicts = NameConflicts(staged, self._shipment, tree)
        self._lacks = False
        self._is_used_up = False  # An unfinished copy has cut its one staged file short.
        self._rooted: set[tuple[int, int]] = set()
        self._last_permissions: tuple[bytes, InheritedPermissions] | None = None
        # A fault of the sink, such as a full disk. The shipment is then tried again later.
        self.trouble: Exception | None = None

    def publish(self, is_recovery: bool) -> None:
        staged, delivered = self._staged, []
        settled = set(self._refusals) or self._deliver_whole(staged.subtrees)
        for index, entry in enumerate(staged.entries):
            if index in settled:
                continue
            try:
                if staged.matches is not None:
                    self._confirm(index, entry, staged.matches.get(index))
                elif entry.kind == "directory":
                    self._make_directory(entry)
                elif self._deliver(index, entry, is_recovery):
                    delivered.append(entry.path)
            except (OSError, XferError) as error:
                if self._was_used_up(index) and (is_recovery or is_trouble(error)):
                    self._is_used_up = True
                    break
                if is_trouble(error):
                    self.trouble = bare(error)
                    break
                self._refusals[index] = cause(error)
        self._record(delivered)

    def events(self) -> list[OfSink]:
        """The events to post, receipt included. Post them only once the commit is durable."""
        name, entries = self._staged.header.shipment, self._entries
        if self._is_used_up and not self.trouble:
            return [*self._conflicts.displaced, Waiting(name, _USED_UP)]
        if self._lacks or self.trouble:
            return [*self._conflicts.displaced] if self.trouble else [Lacks(name)]
        refusals = [
            Refused(name, i, entries[i].path[:_MOST_LOGGED_PATH_BYTES], why)
            for i, why in self._refusals.items()
        ]
        inbox, marker = bytes(self._tree.inbox.path), self._tree.marker
        had, refused = Ranges(self._conflicts.had), Ranges(self._refusals)
        receipt = receipts.for_delivery(
            name, self._staged.manifest, inbox=inbox, marker=marker, had=had, refused=refused
        )
        return [*refusals, *self._conflicts.displaced, receipt]

    def _record(self, delivered: list[bytes]) -> None:
        self._record_paths(delivered + self._tree.take_made(), takes_over=True)
        self._record_paths([self._entries[n].path for n in self._conflicts.had], takes_over=False)

    def _record_paths(self, paths: list[bytes], takes_over: bool) -> None:
        self._tree.owners.record(self._tree.marker, self._shipment, paths, takes_over)

    def _source(self, index: int) -> Place:
        """The directory and the name under which the entry is staged."""
        return self._staging_fd, self._names[index]

    def _source_of_whole(self, subtree: Subtree) -> Place:
        return self._staging_fd, staged_name(subtree.indexes[0])

    @cached_property
    def _names(self) -> list[bytes]:
        return self._staged.names()

    @property
    def _staging_fd(self) -> int:
        assert self._staged.barrier is not None
        return self._staged.barrier.fd

    @cached_property
    def _journal(self) -> RenameJournal | None:
        has_journal = self._staged.has_journal
        return RenameJournal(self._staging_fd, len(self._entries)) if has_journal else None

    @cached_property
    def _staging_permissions(self) -> InheritedPermissions:
        return InheritedPermissions.of(self._staging_fd)

    def _permissions_at(self, path: bytes, directory: int) -> InheritedPermissions:
        """What the path's directory passes on. The last answer is kept for the next file."""
        parent = path.rpartition(b"/")[0]
        if self._last_permissions is None or self._last_permissions[0] != parent:
            self._last_permissions = parent, InheritedPermissions.of(directory)
        return self._last_permissions[1]

    def _make_directory(self, entry: Entry) -> None:
        self._tree.check(entry.path)
        fd = self._tree.enter(entry.path, self._staged.header)
        self._record_paths(self._tree.take_made(), takes_over=True)
        self._record_paths([entry.path], takes_over=False)
        # Origins may share a directory, but only the first one sets its mode.
        if self._conflicts.is_first_at(entry):
            file_writer.set_metadata(fd, entry, self._tree.inbox)
            self._tree.keep_mode()

    def _confirm(self, index: int, entry: Entry, seen: Fingerprint | None) -> None:
        with suppress(OSError, XferError):
            if seen and self._conflicts.adopt(*self._tree.parent_of(entry.path), entry, seen):
                self._conflicts.had.add(index)
                return
        self._lacks = True

    def _deliver_whole(self, candidates: list[Subtree]) -> set[int]:
        """Deliver each subtree by one rename, and return the files that are thus done.

        The caller delivers the others one by one, which names each fault and completes a recovery.
        """
        done, delivered = set[int](), list[bytes]()
        for subtree in candidates:
            with suppress(OSError, XferError):
                there = self._tree.parent_of(subtree.top, self._staged.header)
                ours = self._source_of_whole(subtree)
                is_alike = self._permissions_at(subtree.top, there[0]) == self._staging_permissions
                if is_alike and self._is_intact(subtree, ours):
                    self._rename_noted(self._journal, subtree.indexes, ours, there)
                    done.update(subtree.indexes)
                    paths = [self._entries[index].path for index in subtree.indexes]
                    delivered += paths + directories_of(subtree.top, paths)
        self._record(delivered)
        return done

    def _is_intact(self, subtree: Subtree, staged: Place) -> bool:
        """Whether the subtree still holds as many files as were staged. One may have been taken."""
        if self._journal and any(map(self._journal.has_begun, subtree.indexes)):
            return False
        files = sum(self._entries[index].kind != "directory" for index in subtree.indexes)
        return files == sum(len(listing.files) for listing in walk_by_descriptor.walk(*staged))

    def _deliver(self, index: int, entry: Entry, is_recovery: bool) -> bool:
        """Deliver one file. Returns whether its name then holds what this shipment staged."""
        ours = self._source(index)
        there = self._tree.parent_of(entry.path, self._staged.header)
        if is_recovery:
            durable.finish_rename(*there)
            if self._was_delivered(index, ours, there):
                return True
        wanted, had = self._permissions_at(entry.path, there[0]), self._staging_permissions
        if wanted == had or inherit_permissions.apply(wanted, had, ours, entry, self._tree.barrier):
            try:
                return self._move(index, ours, there, journal=self._journal, slot=index)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
        return self._deliver_copy(index, entry, ours, there)

    def _was_delivered(self, index: int, ours: Place, there: Place) -> bool:
        """Whether an earlier attempt delivered the file. Raises if none did, and none can."""
        journal = self._journal
        if copy_for_permissions.is_marked(self._staging_fd, index):
            leftover = CopyDelivery(self._tree.inbox, there[0], self._staged, index)
            if journal and leftover.has_shown():
                journal.note_copied(index)
            leftover.clear()
        is_staged = journal.is_still_staged(index, ours) if journal else exists(ours)
        if not is_staged and self._is_unshown(index):
            raise XferError(TAKEN)
        if is_staged and self._was_used_up(index):
            raise XferError(_USED_UP)
        return not is_staged

    def _is_unshown(self, index: int) -> bool:
        """Whether the file cannot count as delivered, even if it has left its staging directory."""
        if self._journal:
            return not self._journal.has_begun(index)
        return copy_for_permissions.is_marked(self._staging_fd, index)

    def _was_used_up(self, index: int) -> bool:
        """Whether a copy that lacked room has cut the staged file short, and was not delivered."""
        entry = self._entries[index]
        if entry.kind != "file" or self._staged.header.set_files or len(self._entries) > 1:
            return False
        if self._journal and self._journal.was_copied(index):
            return False
        with suppress(FileNotFoundError):
            return os.lstat(self._names[index], dir_fd=self._staging_fd).st_size != entry.size
        return False

    def _deliver_copy(self, index: int, entry: Entry, ours: Place, there: Place) -> bool:
        """Deliver a copy, in the order of writes that `copy_for_permissions.py` gives."""
        with suppress(FileNotFoundError):  # Any refusal should come before the copy is made.
            status = os.lstat(there[1], dir_fd=there[0])
            self._conflicts.check_taken(index, lambda: ours, there, status)
        delivery = CopyDelivery(self._tree.inbox, there[0], self._staged, index)
        try:
            copy, record = delivery.take(ours, entry)
            is_delivered = self._move(index, copy, there, journal=record, slot=0)
            if index in self._conflicts.had:
                return False
            if self._journal:
                self._journal.note_copied(index)
        finally:
            delivery.clear()
        self._tree.leave()
        SyncBarrier.wait(self._tree.barrier)
        copy_for_permissions.release(self._staging_fd, index, ours)
        return is_delivered

    def _move(
        self, index: int, ours: Place, there: Place, journal: RenameJournal | None, slot: int
    ) -> bool:
        """Rename a file into place, and note that in the journal's slot. Resolves a taken name."""
        for _ in range(_MOST_CLASHES):
            try:
                self._rename_noted(journal, [slot], ours, there)
                return True
            except FileExistsError:
                # These mean that another program has removed or replaced the existing file.
                with suppress(FileNotFoundError, FileExistsError):
                    return self._conflicts.resolve(index, self._entries[index], ours, there)
        raise XferError("another program keeps changing what has that name")

    def _rename_noted(
        self, journal: RenameJournal | None, indexes: Sequence[int], ours: Place, there: Place
    ) -> None:
        """Journal a rename and do it. `ours` is the one file, or the directory of all of them."""
        if journal is None:
            durable.rename_new(*ours, *there, self._rooted)
            return
        is_by_link = self._tree.inbox.renames_by_link
        if is_by_link and not stat.S_ISDIR(os.lstat(ours[1], dir_fd=ours[0]).st_mode):
            journal.begin(indexes, linux.fresh_ctime_ns(*ours))
        else:
            journal.begin(indexes)
        try:
            durable.rename_new(*ours, *there, self._rooted)
        except FileExistsError:
            journal.begin(indexes)  # `NameConflicts.resolve` may yet rename it, or move its ctime.
            raise
        except OSError as error:
            if isinstance(error, FileNotFoundError) or journal.is_still_staged(indexes[0], ours):
                journal.undo(indexes)
            raise


def is_trouble(error: Exception) -> bool:
    """Whether the fault is the sink's and not the file's, so that the shipment must wait."""
    is_disks = isinstance(error, OSError) and error.errno in _DISK_TROUBLE
    return is_disks or isinstance(error, LogDamaged)
