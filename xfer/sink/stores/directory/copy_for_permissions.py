"""Deliver a staged file by a copy, where a rename cannot give it its directory's group or ACL.

The copy is made in a short-lived copy directory, inside the directory that the file goes to. That
also holds a rename journal of its own. The order of writes:

1. Mark the file in its staging directory as being copied, and sync the mark.
2. Make the copy directory, copy the file into it, and sync the copy.
3. The caller renames the copy into place, notes that in the staging directory's journal, and
   removes the copy directory.
4. The caller syncs the new name. Only then are the mark and the staged file removed.

A copy directory may vanish with its parent or its mount, so its absence proves nothing. A marked
file is copied again unless a journal says that its copy was renamed into place.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress

from xfer.base.errors import XferError, cause, show
from xfer.formats.packet.manifest import Entry
from xfer.fs import durable, linux, walk_by_descriptor
from xfer.fs.paths import STAGING
from xfer.sink.stores.directory import file_writer, rename_journal
from xfer.sink.stores.directory.inbox import Inbox, InboxTree
from xfer.sink.stores.directory.inherit_permissions import Place, private_name
from xfer.sink.stores.directory.rename_journal import RenameJournal
from xfer.sink.stores.directory.staging import Staged

_COPY = b"copy"
_MARK = "copying."  # The file's index follows.
_STEP_BYTES = 1 << 20


class CopyDelivery:
    """Owns the copy directory of one staged file."""

    def __init__(self, inbox: Inbox, directory: int, staged: Staged, index: int) -> None:
        assert staged.barrier is not None
        self._inbox, self._directory, self._staging_fd = inbox, directory, staged.barrier.fd
        # Only a shipment of one file can be sent again without repeating delivered files.
        self._may_use_up = len(staged.entries) == 1 and not staged.header.set_files
        self._mark, name = _mark(index), private_name(inbox, f"{staged.dir_name}.{index}")
        # An existing `.xfer/` may be another user's, or pass on an old group. In that case
        # the second layout is used. In both, the copy lies under a `.xfer/`, which watches skip.
        self._layouts = (STAGING, name), (name, STAGING)
        self._opened: durable.Descriptor | None = None

    def has_shown(self) -> bool:
        """Whether an earlier attempt, since the last reboot, renamed its copy into place."""
        for outer, inner in self._layouts:
            with suppress(OSError):
                holder = self._open_own(self._directory, outer)
                copy_dir = self._open_own(holder.fd, inner)
                journal = RenameJournal(copy_dir.fd, 1)
                return journal.has_begun(0) and not journal.is_still_staged(0, (copy_dir.fd, _COPY))
        return False

    def take(self, staged: Place, entry: Entry) -> tuple[Place, RenameJournal]:
        """Make the copy. Returns it, and the journal in which its rename is noted at index 0."""
        file_writer.write_mark(self._staging_fd, self._mark)
        try:
            self._opened = self._make()
            copy_dir = self._opened.fd
            rename_journal.prepare(self._inbox, copy_dir, 1)
            self._copy(staged, (copy_dir, _COPY), entry)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            reason = f"{cause(error)} for the copy of {show(entry.path)} that its directory needs"
            raise OSError(error.errno, reason) from None
        return (copy_dir, _COPY), RenameJournal(copy_dir, 1)

    def clear(self) -> None:
        """Remove the copy directory. A `.xfer/` stays if it holds anything else."""
        self._opened = None
        for outer, inner in self._layouts:
            with suppress(OSError, XferError):
                holder = self._open_own(self._directory, outer)
                walk_by_descriptor.remove(holder.fd, inner)
                os.rmdir(outer, dir_fd=self._directory)

    def _make(self) -> durable.Descriptor:
        outer, inner = self._layouts[0]
        try:
            os.mkdir(outer, 0o700, dir_fd=self._directory)
        except FileExistsError:
            outer, inner = self._layouts[1]
            os.mkdir(outer, 0o700, dir_fd=self._directory)
        holder = _open(self._directory, outer)
        os.mkdir(inner, 0o700, dir_fd=holder.fd)
        return _open(holder.fd, inner)

    def _open_own(self, parent: int, name: bytes) -> durable.Descriptor:
        """A file server may map users, so the staging directory's owner is taken as ours."""
        directory = _open(parent, name)
        if os.fstat(directory.fd).st_uid != os.fstat(self._staging_fd).st_uid:
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        return directory

    def _copy(self, staged: Place, copy: Place, entry: Entry) -> None:
        directory, name = copy
        if entry.kind == "symlink":
            os.symlink(os.readlink(staged[1], dir_fd=staged[0]), name, dir_fd=directory)
            os.utime(name, ns=file_writer.times_of(entry), dir_fd=directory, follow_symlinks=False)
            durable.sync(directory)
            return
        with (
            file_writer.opened_to_read(*staged) as source,
            durable.opened(name, file_writer.CREATE, 0o600, directory) as fd,
        ):
            if not linux.clone(source, fd):
                self._fill(staged, source, fd, entry)
            file_writer.set_metadata(fd, entry, self._inbox)
            durable.sync(fd)

    def _fill(self, staged: Place, source: int, fd: int, entry: Entry) -> None:
        size = min(entry.size, os.fstat(source).st_blocks * 512) if entry.holes else entry.size
        room = self._inbox.room(source)
        if self._may_use_up and room is not None and room < size:
            self._inbox.check_room(fd, min(size, _STEP_BYTES))
            _move_bytes(staged, source, fd, entry)
        else:
            self._inbox.check_room(fd, size)
            file_writer.copy(source, fd, entry)


def is_marked(staging_fd: int, index: int) -> bool:
    """Whether a copy of that file was begun, and is not known to be durable under its name."""
    return os.access(_mark(index), os.F_OK, dir_fd=staging_fd)


def release(staging_fd: int, index: int, staged: Place) -> None:
    """Free the space of a staged file whose copy is durable under its final name."""
    os.unlink(_mark(index), dir_fd=staging_fd)
    file_writer.unlink_if_there(*staged)


def sweep(tree: InboxTree, batch: Iterable[Staged]) -> None:
    """Remove the copy directories that a crash has left of these shipments."""
    for staged in batch:
        assert staged.barrier is not None
        marks = {name for name in os.listdir(staged.barrier.fd) if name.startswith(_MARK)}
        for index, entry in enumerate(staged.entries):
            if _mark(index) in marks:
                with suppress(OSError, XferError):
                    tree.parent_of(entry.path)  # A directory that has gone is not made again.
                    tree.leave()
                    directory, _ = tree.parent_of(entry.path, staged.header)
                    CopyDelivery(tree.inbox, directory, staged, index).clear()


def _move_bytes(staged: Place, source: int, fd: int, entry: Entry) -> None:
    """Copy from the end, and cut each part off the staged file, so that no space is needed twice.

    If this is interrupted, the staged file is too short, and its origin must send it again.
    """
    mode = os.fstat(source).st_mode
    os.fchmod(source, 0o600)
    with durable.opened(staged[1], os.O_WRONLY | os.O_NOFOLLOW, dir_fd=staged[0]) as shrinking:
        os.fchmod(source, mode)
        os.ftruncate(fd, entry.size)
        for offset in reversed(range(0, entry.size, _STEP_BYTES)):
            file_writer.copy_part(source, fd, entry, offset=offset, most=_STEP_BYTES)
            os.ftruncate(shrinking, offset)


def _mark(index: int) -> str:
    return f"{_MARK}{index}"


def _open(parent: int, name: bytes) -> durable.Descriptor:
    return durable.Descriptor(os.open(name, walk_by_descriptor.SUBDIRECTORY, dir_fd=parent))
