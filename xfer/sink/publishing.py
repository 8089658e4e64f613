"""Give one staged shipment its final names, and never destroy other content to do so.

Running it again after a crash finishes the job: a staged file that has gone was delivered.
"""

import errno
import fcntl
import itertools
import os
import stat
import time
from contextlib import suppress
from hashlib import sha256

from bus.names import id_of, owner
from xfer import durable
from xfer.durable import Barrier
from xfer.errors import XferError, cause
from xfer.events import Displaced, OfSink, Receipt, Refused
from xfer.ledger.owners import Owners
from xfer.packet.manifest import Entry
from xfer.paths import Fingerprint, fingerprint
from xfer.ranges import Ranges
from xfer.sink import writing
from xfer.sink.inbox import Tree
from xfer.sink.staging import Staged, staged_name

_NAME_BYTES = 255
_STRIDE = 1 << 20


class Publisher:
    def __init__(
        self, staged: Staged, tree: Tree, barrier: Barrier, owners: Owners, marker: str
    ) -> None:
        self._staged, self._tree, self._barrier = staged, tree, barrier
        self._owners, self._marker = owners, marker
        self._shipment = staged.header.shipment
        self._refusals = dict(staged.refusals)
        self._displaced: list[Displaced] = []
        self._had: set[int] = set()
        self._lacks: set[int] = set()

    def publish(self, is_recovery: bool) -> None:
        staged, delivered = self._staged, []
        for index, entry in enumerate(staged.entries):
            if index in self._refusals:
                continue
            try:
                if staged.matches is not None:
                    self._confirm(index, entry, staged.matches.get(index))
                elif entry.kind == "directory":
                    self._make_directory(entry)
                elif self._deliver(index, entry, is_recovery):
                    delivered.append(entry.path)
            except (OSError, XferError) as error:
                self._refusals[index] = cause(error)
        had = [staged.entries[index].path for index in self._had]
        self._owners.record(self._marker, self._shipment, delivered, takes_over=True)
        self._owners.record(self._marker, self._shipment, had, takes_over=False)

    def refuse_all(self, reason: str) -> None:
        self._refusals = dict.fromkeys(range(len(self._staged.entries)), reason)
        self._had, self._lacks = set(), set()

    def events(self, inbox: bytes) -> list[OfSink]:
        """What to say, once all of it is durable."""
        name, entries = self._shipment, self._staged.entries
        refused = [
            Refused(name, i, entries[i].path[:4096], why) for i, why in self._refusals.items()
        ]
        digest = sha256(self._staged.manifest).hexdigest()
        outcome = map(Ranges, (self._had, self._lacks, self._refusals))
        return [*refused, *self._displaced, Receipt(name, digest, inbox, self._marker, *outcome)]

    def _make_directory(self, entry: Entry) -> None:
        self._tree.check(entry.path)
        writing.set_metadata(self._tree.enter(entry.path, self._staged.header), entry)
        self._tree.keep_mode()

    def _confirm(self, index: int, entry: Entry, seen: Fingerprint | None) -> None:
        with suppress(OSError, XferError):
            if seen and self._adopt(*self._tree.parent_of(entry.path), entry, seen):
                self._had.add(index)
                return
        self._lacks.add(index)

    def _deliver(self, index: int, entry: Entry, is_recovery: bool) -> bool:
        """Returns whether the name now holds what this shipment staged."""
        assert self._staged.barrier is not None
        stage, ours = self._staged.barrier.fd, staged_name(index)
        directory, name = self._tree.parent_of(entry.path, self._staged.header)
        try:
            durable.rename_new(stage, ours, directory, name)
        except FileExistsError:
            return self._resolve(index, entry, stage, directory, name)
        except FileNotFoundError:
            if not is_recovery or os.access(ours, 0, dir_fd=stage, follow_symlinks=False):
                raise
        return True

    def _resolve(self, index: int, entry: Entry, stage: int, directory: int, name: bytes) -> bool:
        """The name is taken."""
        ours, there = (stage, staged_name(index)), (directory, name)
        status = os.lstat(name, dir_fd=directory)
        if stat.S_ISDIR(status.st_mode):
            raise XferError(f"{os.strerror(errno.EISDIR)} there; move that directory away")
        extends = _is_prefix(there, ours)
        is_equal = extends and status.st_size == entry.size
        earlier = self._owners.shipment_of(self._marker, entry.path)
        is_strangers = earlier is not None and owner(earlier) != owner(self._shipment)
        is_late = earlier is not None and id_of(earlier) > id_of(self._shipment)
        with suppress(OSError):
            if is_equal and self._adopt(directory, name, entry, fingerprint(status)):
                self._had.add(index)
                return False
        if is_strangers:
            raise XferError("another origin delivered a file of that name; send it with --into")
        if is_late:
            # Even a mere prefix is kept: nothing says that the newer version will stay as it is.
            self._note(index, entry, _set_aside(ours, directory, name), late=True)
            return False
        aside = _set_aside(there, directory, name)
        try:
            durable.rename_new(*ours, directory, name)
        except OSError:
            with suppress(OSError):
                durable.rename_new(directory, aside, directory, name)
            raise
        moved = os.lstat(aside, dir_fd=directory)
        if extends and fingerprint(moved)[:4] == fingerprint(status)[:4]:
            durable.sync(directory)  # Its bytes must be durable under the new name first.
            os.unlink(aside, dir_fd=directory)
        else:
            self._note(index, entry, aside, late=False)
        return True

    def _note(self, index: int, entry: Entry, aside: bytes, late: bool) -> None:
        kept_as = os.path.join(os.path.dirname(entry.path), aside)
        self._displaced.append(Displaced(self._shipment, index, entry.path, kept_as, late))

    def _adopt(self, directory: int, name: bytes, entry: Entry, seen: Fingerprint) -> bool:
        """Answer "already here" for a file that had the right bytes when it looked like `seen`.

        Under its lock, its ctime is moved. A node that means to delete it, because it has read
        it for a shipment of its own, then sees a change and does not.
        """
        is_link = entry.kind == "symlink"
        with durable.opened(b"." if is_link else name, durable.READ, dir_fd=directory) as fd:
            if not durable.lock(fd, fcntl.LOCK_SH):
                return False
            status = os.lstat(name, dir_fd=directory)
            if fingerprint(status) != seen or not (is_link or fingerprint(os.fstat(fd)) == seen):
                return False
            earlier = self._owners.shipment_of(self._marker, entry.path) or self._shipment
            is_newest = owner(earlier) == owner(self._shipment) and earlier <= self._shipment
            times = writing.times_of(entry) if is_newest else (status.st_atime_ns, seen[3])
            if is_newest and not is_link:
                writing.set_metadata(fd, entry)
            for delay_s in (0, 0.005, 0.02, 0.1, 2.0):  # Until the file system's clock has ticked.
                time.sleep(delay_s)
                os.utime(name, ns=times, dir_fd=directory, follow_symlinks=False)
                touched = os.lstat(name, dir_fd=directory)
                if touched.st_ctime_ns != status.st_ctime_ns:
                    self._barrier.add(fd)
                    return os.path.samestat(touched, status)
        return False


def _set_aside(what: tuple[int, bytes], directory: int, name: bytes) -> bytes:
    for number in itertools.count(1):
        suffix = b".~%d~" % number
        stem = name[: _NAME_BYTES - len(suffix)]
        while stem != name and len(stem) > 1 and name[len(stem)] & 0xC0 == 0x80:
            stem = stem[:-1]  # Not in the middle of a character.
        with suppress(FileExistsError):
            durable.rename_new(*what, directory, stem + suffix)
            break
    return stem + suffix


def _is_prefix(short: tuple[int, bytes], long: tuple[int, bytes]) -> bool:
    """Whether all that the first holds is at the start of the second. For links, if equal."""
    try:
        first, second = (os.lstat(name, dir_fd=directory) for directory, name in (short, long))
        if stat.S_ISLNK(first.st_mode) and stat.S_ISLNK(second.st_mode):
            return os.readlink(short[1], dir_fd=short[0]) == os.readlink(long[1], dir_fd=long[0])
        if not (stat.S_ISREG(first.st_mode) and stat.S_ISREG(second.st_mode)):
            return False
        with (
            durable.opened(short[1], durable.READ, dir_fd=short[0]) as a,
            durable.opened(long[1], durable.READ, dir_fd=long[0]) as b,
        ):
            offset = 0
            while first.st_size <= second.st_size and (part := os.pread(a, _STRIDE, offset)):
                if os.pread(b, len(part), offset) != part:
                    return False
                offset += len(part)
            return offset == first.st_size
    except OSError:
        return False
