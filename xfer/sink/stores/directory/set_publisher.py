"""Give a staged set its final names: all of them, or none.

`vet` finds every reason to refuse before the intent is written. From then on the set is finished
whatever happens: by one rename if its directory is new, and else in parts, with its notice last.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from msgspec import structs

from xfer.base.errors import XferError, cause, show
from xfer.base.ranges import Ranges
from xfer.formats.events import OfSink, Receipt
from xfer.fs import durable
from xfer.fs.durable import SyncBarrier
from xfer.fs.paths import CARRIED_MODE, lies_in
from xfer.sink.stores.directory import file_writer, set_staging, subtree_staging
from xfer.sink.stores.directory.commit_tree import CommitTree
from xfer.sink.stores.directory.inbox import InboxTree
from xfer.sink.stores.directory.publisher import TAKEN, Publisher, is_trouble
from xfer.sink.stores.directory.rename_journal import exists
from xfer.sink.stores.directory.staging import Staged
from xfer.sink.stores.directory.subtree_staging import Subtree


class SetPublisher(Publisher):
    """A `Publisher` that refuses no single file, but only the whole set."""

    def __init__(self, staged: Staged, tree: CommitTree) -> None:
        super().__init__(staged, tree)
        self._conflicts.had = staged.had
        self._staged_tree: InboxTree

    def vet(self) -> bool:
        """Whether the set may be delivered. If not, `events` says why. Raises if the disk fails."""
        staged = self._staged
        with self._opened():
            top = self._new_top()
            if not top or _objection(partial(self._tree.probe, top)):
                for index in range(len(self._entries)):
                    staged.steps += 1
                    is_settled = index in self._refusals or index in staged.seen
                    if not is_settled and (objection := _objection(partial(self._vet, index))):
                        self._refusals[index] = objection
        if self._refusals:
            return False
        for index, seen in sorted(staged.seen.items()):
            staged.steps += 1
            self._confirm(index, self._entries[index], seen)
        return not self._lacks

    def publish(self, is_recovery: bool) -> None:
        """Raises at any obstacle, since it is too late to refuse unless staged files are lost."""
        with self._opened():
            if is_recovery and (taken := self._taken()):
                self._refusals |= dict.fromkeys(taken, TAKEN)
            elif not self._show_at_once():
                self._show_one_by_one(is_recovery)

    def events(self) -> list[OfSink]:
        said = super().events()
        if self._refusals and said and isinstance(said[-1], Receipt):
            said[-1] = structs.replace(said[-1], refused=Ranges.below(len(self._entries)))
        return said

    @contextmanager
    def _opened(self) -> Iterator[None]:
        tree, on_staging = self._tree, self._staged.barrier
        assert on_staging is not None
        with set_staging.staged_tree(tree.inbox, on_staging, tree.barrier) as self._staged_tree:
            yield

    def _source(self, index: int) -> tuple[int, bytes]:
        return self._staged_tree.parent_of(self._entries[index].path, self._staged.header)

    def _source_of_whole(self, subtree: Subtree) -> tuple[int, bytes]:
        return self._staged_tree.parent_of(subtree.top, self._staged.header)

    def _taken(self) -> list[int]:
        """The files that have left the staging directory, though their rename never began."""
        taken = []
        for index, entry in enumerate(self._entries):
            is_staged = entry.kind != "directory" and index not in self._conflicts.had
            if is_staged and self._is_unshown(index):
                with suppress(FileNotFoundError):
                    if exists(self._staged_tree.parent_of(entry.path)):
                        continue
                taken.append(index)
        self._staged_tree.leave()  # The directories that it holds open were not made writable.
        return taken

    def _vet(self, index: int) -> None:
        entry = self._entries[index]
        directory = self._tree.probe(entry.path)
        if directory is None:
            return
        name = os.path.basename(entry.path)
        try:
            status = os.lstat(name, dir_fd=directory)
        except FileNotFoundError:
            return
        if entry.kind != "directory":
            ours = partial(self._source, index)
            self._conflicts.check_taken(index, ours, (directory, name), status)
            return
        self._tree.check_spelling(name)
        owned_by = os.fstat(self._tree.enter(entry.path, None)).st_uid
        if self._conflicts.is_first_at(entry) and os.geteuid() not in (0, owned_by):
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    def _common(self) -> bytes:
        """The innermost directory that holds all of the set."""
        entries = self._entries
        paths = {e.path if e.kind == "directory" else e.path.rpartition(b"/")[0] for e in entries}
        return os.path.commonpath(list(paths))

    def _new_top(self) -> bytes:
        """The outermost directory around all of the set that the inbox lacks, if any."""
        if self._staged.seen or self._conflicts.had or self._refusals:
            return b""
        return self._tree.first_missing(self._common())

    def _show_at_once(self) -> bool:
        if self._conflicts.had:
            return False
        # If so, the rename came before a crash.
        top = self._staged_tree.first_missing(self._common())
        if not top and not ((top := self._new_top()) and self._rename(top)):
            # The two trees have entered directories without making them writable, so they start
            # anew.
            self._staged_tree.leave()
            self._tree.leave()
            return False
        with suppress(FileNotFoundError, XferError):  # Entering these directories has them synced.
            self._tree.parent_of(top)
        paths = {entry.path for entry in self._entries}
        paths.update(subtree_staging.directories_of(top, paths))
        self._record_paths(sorted(paths), takes_over=True)
        return True

    def _rename(self, top: bytes) -> bool:
        """False if that directory has been made meanwhile, or must inherit other permissions."""
        header, mode = self._staged.header, None
        if self._permissions_at(top, self._tree.parent_of(top)[0]) != self._staging_permissions:
            return False
        for entry in self._entries:
            if entry.kind == "directory" and lies_in(entry.path, top):
                # A directory must be writable to be moved.
                is_top = entry.path == top and entry.mode & 0o700 != 0o700
                mode = entry.mode & CARRIED_MODE["directory"] if is_top else mode
                as_staged = structs.replace(entry, mode=entry.mode | 0o700) if is_top else entry
                fd = self._staged_tree.enter(entry.path, header)
                file_writer.set_metadata(fd, as_staged, self._tree.inbox)
                self._staged_tree.keep_mode()
        self._staged_tree.leave()
        self._tree.leave()
        ours, name = self._staged_tree.parent_of(top, header)
        with durable.opened(name, durable.DIRECTORY, dir_fd=ours) as fd:
            try:
                there = self._tree.parent_of(top, header)
                self._rename_noted(self._journal, range(len(self._entries)), (ours, name), there)
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.EXDEV):
                    raise
                return False
            if mode is not None:
                os.fchmod(fd, mode | os.fstat(fd).st_mode & stat.S_ISGID)
                self._tree.barrier.add(fd)
        return True

    def _show_new_directories(self, notice: int | None) -> set[int]:
        """Deliver each directory that the inbox lacks by one rename. Returns the entries moved."""
        new = subtree_staging.find(self._tree, enumerate(e.path for e in self._entries), set())
        self._tree.leave()  # The directories that it holds open were not made writable.
        done, common = set[int](), self._common()
        for subtree in new:
            self._staged.steps += 1
            # If the directory that holds the whole set moved, a recovery would take the set for
            # finished.
            if notice not in subtree.indexes and not lies_in(common, subtree.top):
                done |= self._deliver_whole([subtree])
        self._staged_tree.leave()
        return done

    def _show_one_by_one(self, is_recovery: bool) -> None:
        entries, delivered = self._entries, []
        notice = len(entries) - 1 if self._staged.header.notice else None
        done = set() if self._conflicts.had else self._show_new_directories(notice)
        try:
            for index, entry in enumerate(entries):
                self._staged.steps += 1
                if index == notice:
                    self._tree.leave()
                    # Without this sync, a power loss could leave the notice without its files.
                    SyncBarrier.wait(self._tree.barrier)
                if entry.kind == "directory":
                    self._make_directory(entry)
                elif index in self._conflicts.had or index in done:
                    continue
                elif self._deliver(index, entry, is_recovery):
                    delivered.append(entry.path)
            if notice is not None:  # The notice's rename has moved its directory's mtime.
                parent = os.path.dirname(entries[notice].path)
                for entry in (e for e in entries if e.path == parent):
                    self._make_directory(entry)
        except (OSError, XferError) as error:
            if is_trouble(error):
                raise
            raise XferError(f"{show(entry.path)} holds up its set: {cause(error)}") from None
        finally:
            self._record(delivered)


def _objection(check: Callable[[], object]) -> str:
    try:
        check()
    except (OSError, XferError) as error:
        if is_trouble(error):
            raise
        return cause(error)
    return ""
