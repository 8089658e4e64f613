"""Decide what happens to a staged file whose final name is taken, and to the file that has it."""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from bus.names import id_of, owner
from xfer.base.errors import XferError
from xfer.formats.events import Displaced
from xfer.formats.packet.manifest import Entry
from xfer.fs import durable
from xfer.fs.paths import Fingerprint, fingerprint, fingerprint_ignoring_ctime
from xfer.sink.stores.directory import file_writer
from xfer.sink.stores.directory.commit_tree import CommitTree
from xfer.sink.stores.directory.inherit_permissions import Place
from xfer.sink.stores.directory.staging import Staged

_STRIDE = 1 << 20
# An atime is moved back by this much, since reading moves it forwards. FAT has steps of 2 s.
_ATIME_STEP_NS = 2_000_000_000


class NameConflicts:
    """Resolves the taken names of one shipment, and keeps the outcomes for its receipt."""

    def __init__(self, staged: Staged, ranks_as: str, tree: CommitTree) -> None:
        self._staged, self._shipment, self._tree = staged, ranks_as, tree
        self._conflict = tree.inbox.conflict
        self.had: set[int] = set()  # The files that were there already.
        self.displaced: list[Displaced] = []

    def is_first_at(self, entry: Entry) -> bool:
        """Whether no other origin has delivered that path."""
        return owner(self._earlier(entry)) == owner(self._shipment)

    def _earlier(self, entry: Entry) -> str:
        """The shipment that delivered that path, or this one if none did."""
        return self._tree.owners.shipment_of(self._tree.marker, entry.path) or self._shipment

    def _check_kind(self, name: bytes, status: os.stat_result) -> None:
        if stat.S_ISDIR(status.st_mode):
            raise XferError(f"{os.strerror(errno.EISDIR)} there; move that directory away")
        self._tree.check_spelling(name)

    def _why_not_displace(self, entry: Entry, is_equal: bool = False) -> str:
        if self._conflict == "refuse" and not is_equal:
            return "a file of that name is there, and this inbox replaces none"
        if self._conflict != "replace" and not self.is_first_at(entry):
            return "another origin delivered a file of that name; send it with --into"
        return ""

    def check_taken(
        self, index: int, ours: Callable[[], Place], there: Place, status: os.stat_result
    ) -> None:
        """Raise if `resolve` would. The files are read only if that depends on their bytes."""
        entry = self._staged.entries[index]
        self._check_kind(there[1], status)
        reason = self._why_not_displace(entry)
        if reason and not (status.st_size == entry.size and _is_prefix(there, ours())):
            raise XferError(reason)

    def resolve(self, index: int, entry: Entry, ours: Place, there: Place) -> bool:
        """Deal with a taken name. Returns whether it then holds what this shipment staged."""
        directory, name = there
        status = os.lstat(name, dir_fd=directory)
        self._check_kind(name, status)
        extends = _is_prefix(there, ours)
        is_equal = extends and status.st_size == entry.size
        earlier = self._earlier(entry)
        is_late = owner(earlier) == owner(self._shipment) and id_of(earlier) > id_of(self._shipment)
        if is_equal and self._touch(directory, name, entry, status):
            self.had.add(index)
            return False
        if reason := self._why_not_displace(entry, is_equal):
            raise XferError(reason)
        if is_late:
            if _is_prefix(ours, there) and self._touch(directory, name, entry, status):
                self.had.add(index)
            else:
                aside = durable.rename_to_free_name(ours, directory, name, 1)
                self._note(index, entry, aside, late=True)
            return False
        aside = durable.rename_to_free_name(there, directory, name, 1)
        try:
            durable.rename_new(*ours, directory, name)
        except FileExistsError:
            self._note(index, entry, aside, late=False)
            raise
        except OSError:
            with suppress(OSError):
                durable.rename_new(directory, aside, directory, name)
            raise
        with suppress(FileNotFoundError):  # A consumer has taken the older one.
            moved = os.lstat(aside, dir_fd=directory)
            may_go = (extends or self._conflict == "replace") and not self._staged.header.restores
            if may_go and fingerprint_ignoring_ctime(moved) == fingerprint_ignoring_ctime(status):
                durable.sync(directory)  # The new name must be durable before the old file goes.
                os.unlink(aside, dir_fd=directory)
            else:
                self._note(index, entry, aside, late=False)
        return True

    def _note(self, index: int, entry: Entry, aside: bytes, late: bool) -> None:
        kept_as = os.path.join(os.path.dirname(entry.path), aside)
        shipment = self._staged.header.shipment
        self.displaced.append(Displaced(shipment, index, entry.path, kept_as, late))

    def _touch(self, directory: int, name: bytes, entry: Entry, status: os.stat_result) -> bool:
        with suppress(OSError, file_writer.FileRefused):
            return self.adopt(directory, name, entry, fingerprint(status))
        return False

    def adopt(self, directory: int, name: bytes, entry: Entry, seen: Fingerprint) -> bool:
        """Confirm an existing file, which had the right bytes when its fingerprint was `seen`.

        The file's ctime is moved under its lock. A node that has read the file for a shipment of
        its own, and means to delete it, then sees a change and keeps it. The atime is moved too,
        because where there is no lock, that node's own rename may hide the change of ctime.
        """
        is_link = entry.kind == "symlink"
        with durable.opened(b"." if is_link else name, durable.READ, dir_fd=directory) as fd:
            with suppress(durable.NoLock):
                if not durable.lock(fd, fcntl.LOCK_SH):
                    return False
            status = os.lstat(name, dir_fd=directory)
            if fingerprint(status) != seen or not (is_link or fingerprint(os.fstat(fd)) == seen):
                return False
            earlier = self._earlier(entry)
            is_newest = owner(earlier) == owner(self._shipment) and earlier <= self._shipment
            mtime_ns = file_writer.times_of(entry)[1] if is_newest else status.st_mtime_ns
            times = status.st_atime_ns - _ATIME_STEP_NS, mtime_ns
            if is_newest and not is_link:
                file_writer.set_metadata(fd, entry, self._tree.inbox)
            for delay_s in (0, 0.005, 0.02, 0.1, 2.0):  # Until the file system's clock has ticked.
                time.sleep(delay_s)
                os.utime(name, ns=times, dir_fd=directory, follow_symlinks=False)
                touched = os.lstat(name, dir_fd=directory)
                if touched.st_ctime_ns != status.st_ctime_ns:
                    self._tree.barrier.add(fd)
                    return os.path.samestat(touched, status)
        return False


def _is_prefix(short: Place, long: Place) -> bool:
    """Whether the second file starts with all the bytes of the first. Symlinks must be equal."""
    try:
        first, second = (os.lstat(name, dir_fd=directory) for directory, name in (short, long))
        if stat.S_ISLNK(first.st_mode) and stat.S_ISLNK(second.st_mode):
            return os.readlink(short[1], dir_fd=short[0]) == os.readlink(long[1], dir_fd=long[0])
        if not (stat.S_ISREG(first.st_mode) and stat.S_ISREG(second.st_mode)):
            return False
        with file_writer.opened_to_read(*short) as a, file_writer.opened_to_read(*long) as b:
            offset = 0
            while first.st_size <= second.st_size and (part := os.pread(a, _STRIDE, offset)):
                if os.pread(b, len(part), offset) != part:
                    return False
                offset += len(part)
            return offset == first.st_size
    except OSError:
        return False
