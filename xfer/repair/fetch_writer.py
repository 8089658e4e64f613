"""Write fetched files under a directory, overwriting nothing. This runs in a worker.

Each file is written as a draft, verified and synced, and only then renamed. A draft's name is
derived from the file, so a fetch that is run again resumes what a killed one left.
"""

import fcntl
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path

from msgspec import structs

from bus import buffers
from bus.signed_streams import Topic
from xfer.base.errors import EXPECTED, XferError, cause
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.formats.packet.manifest import Entry, header_of
from xfer.fs import durable, linux
from xfer.fs.durable import SyncBarrier
from xfer.fs.linux import Attributes
from xfer.fs.paths import CARRIED_MODE, KINDS, has_few_blocks
from xfer.ledger.indexes.shipped_files import ShippedFile
from xfer.repair.read_back import Part
from xfer.sink.stores.directory import file_writer, staging
from xfer.sink.stores.directory.inbox import Inbox, InboxTree, OpenInbox

ALREADY_HERE = "already here"
_TAKEN = "something else has that name here, and stays. Move it away, or choose another --into"
_UNFINISHED = b".xfer-fetching"  # Marks a new directory until it has its mode and mtime.


class FetchWriter:
    """Owns the destination of one fetch, and the directories that it has made there."""

    def __init__(self, into: bytes, home: bytes) -> None:
        self._place = Inbox(Path(os.fsdecode(into)), "", Path(os.fsdecode(home)))
        self._directories: list[ShippedFile] = []
        nearest = next(filter(os.path.exists, (self._place.path, *self._place.path.parents)))
        self.device = nearest.stat().st_dev  # The fetch writes to no other file system.

    def check(self, files: Sequence[ShippedFile]) -> list[str]:
        """For each file, why it is not to be fetched, or "". Directories are made at once."""
        with self.tree() as (tree, _):
            return [self._check(tree, file) for file in files]

    def put(self, files: Sequence[tuple[ShippedFile, Part]]) -> list[str]:
        """Write small files that are already verified. Returns each one's error, or ""."""
        with self.tree(len(files)) as (tree, barrier):
            faults = [_error_of(partial(_write_draft, tree, *each, barrier)) for each in files]
        with self.tree(len(files)) as (tree, _):
            return [
                fault or _error_of(partial(_rename, tree, file, _draft(file)))
                for (file, _), fault in zip(files, faults, strict=True)
            ]

    def finish(self) -> None:
        """Directories get their modes and times last, the deepest first."""
        if not self._directories:
            return
        with self.tree(len(self._directories)) as (tree, _):
            for file in reversed(self._directories):
                with suppress(FileNotFoundError):
                    os.unlink(_UNFINISHED, dir_fd=(fd := tree.enter(file.name, None)))
                    file_writer.set_metadata(fd, _entry(file, ()))

    @contextmanager
    def tree(self, expected: int = 0) -> Iterator[tuple[InboxTree, SyncBarrier]]:
        """Open the destination. All that is written inside the block is durable at its end."""
        durable.make_directories(self._place.path)
        with durable.opened(self._place.path, durable.DIRECTORY) as root:
            barrier = SyncBarrier(root, expected)
            with InboxTree(self._place, OpenInbox(root, root, ""), barrier) as tree:
                yield tree, barrier
            SyncBarrier.wait(barrier)

    def _check(self, tree: InboxTree, file: ShippedFile) -> str:
        try:
            directory, name = tree.parent_of(file.name)
            verdict = _judge(directory, name, file)
            is_directory = file.kind == "directory" and verdict == ALREADY_HERE
            if is_directory and os.access(name + b"/" + _UNFINISHED, os.F_OK, dir_fd=directory):
                self._directories.append(file)
            return verdict
        except FileNotFoundError:
            pass
        except EXPECTED as error:
            return cause(error)
        return _error_of(partial(self._make, tree, file)) if file.kind == "directory" else ""

    def _make(self, tree: InboxTree, directory: ShippedFile) -> None:
        parent, name = parent_of(tree, directory)
        os.mkdir(name, 0o700 | directory.status.st_mode & 0o777, dir_fd=parent)
        inside = tree.enter(directory.name, None)
        os.close(os.open(_UNFINISHED, file_writer.CREATE, 0o600, dir_fd=inside))
        self._directories.append(directory)


class PartialFile:
    """Owns the draft of a large file, which is written from its start to its end."""

    def __init__(self, destination: FetchWriter, file: ShippedFile) -> None:
        self._destination, self._file, self._name = destination, file, _draft(file)
        self._hasher = ALGORITHMS[file.shipped.plan.algorithm].new()
        self._attributes: Attributes = ()
        with destination.tree() as (tree, _):
            directory, _name = parent_of(tree, file)
            flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
            with suppress(FileNotFoundError):
                status = os.lstat(self._name, dir_fd=directory)
                if status.st_nlink > 1:  # An interrupted rename has linked it as the user's file.
                    os.unlink(self._name, dir_fd=directory)
                elif stat.S_ISREG(status.st_mode):  # A kill may have left it read-only.
                    os.chmod(self._name, 0o600, dir_fd=directory)
            self._data = durable.Descriptor(os.open(self._name, flags, 0o600, dir_fd=directory))
            try:
                if not durable.lock(self._data.fd, fcntl.LOCK_EX):
                    raise XferError("another fetch is writing it")
            except durable.NoLock:  # Without locks, use a private draft and resume nothing.
                os.unlink(self._name, dir_fd=directory)
                self._name += os.urandom(8).hex().encode()
                self._data = durable.Descriptor(os.open(self._name, flags, 0o600, dir_fd=directory))
        # The last piece is always fetched again, because it brings the attributes.
        self.pieces = min(os.fstat(self._data.fd).st_size, file.size - 1) // PAYLOAD_BYTES
        os.ftruncate(self._data.fd, self.pieces * PAYLOAD_BYTES)
        self.is_resumed, buffer = self.pieces > 0, buffers.take(PAYLOAD_BYTES)
        if self.is_resumed:  # The page cache may hold bytes that failed to reach the disk.
            linux.drop_clean_pages(self._data.fd)
        for number in range(self.pieces):
            durable.read_at(self._data.fd, buffer, number * PAYLOAD_BYTES)
            self._hasher.update(buffer)

    def add(self, part: Part) -> None:
        entry = _entry(self._file, ())
        entry.offset, entry.length = self.pieces * PAYLOAD_BYTES, len(part[0])
        file_writer.write_payload(self._data.fd, entry, part[0])
        os.ftruncate(self._data.fd, entry.offset + entry.length)
        self._hasher.update(part[0])
        self.pieces, self._attributes = self.pieces + 1, part[1]

    def finish(self) -> bool:
        """Rename the draft if it has the logged digest, or else delete it and return False."""
        if self._hasher.digest() != self._file.digest:
            self.discard()
            return False
        file_writer.set_metadata(self._data.fd, _entry(self._file, self._attributes))
        durable.sync(self._data.fd)
        with self._destination.tree() as (tree, _):
            _rename(tree, self._file, self._name)
        return True

    def discard(self) -> None:
        with self._destination.tree() as (tree, _), suppress(FileNotFoundError):
            os.unlink(self._name, dir_fd=tree.parent_of(self._file.name)[0])


def parent_of(tree: InboxTree, file: ShippedFile) -> tuple[int, bytes]:
    """Missing parents are made with no more permissions than the original's directories had."""
    header = header_of(file.shipped.plan, Topic("", ()), bytes(32))
    return tree.parent_of(file.name, structs.replace(header, into_depth=0))


def _error_of(call: Callable[[], None]) -> str:
    """Make the call, and return why it failed, or an empty string."""
    try:
        call()
    except EXPECTED as error:
        return cause(error)
    return ""


def _judge(directory: int, name: bytes, file: ShippedFile) -> str:
    status = os.lstat(name, dir_fd=directory)
    if KINDS.get(stat.S_IFMT(status.st_mode)) != file.kind:
        return _TAKEN
    is_same = file.kind == "directory" or file.is_at(name, status.st_size, directory)
    return ALREADY_HERE if is_same else _TAKEN


def _draft(file: ShippedFile) -> bytes:
    name = os.path.basename(file.name)
    return b".xfer-fetching-" + sha256(file.digest + name).hexdigest()[:24].encode()


def _entry(file: ShippedFile, attributes: Attributes) -> Entry:
    status, mode = file.status, file.status.st_mode & CARRIED_MODE[file.kind]
    entry = Entry(b"", file.name, file.kind, file.size, mode, status.st_mtime_ns, 0, file.size)
    entry.holes, entry.attributes = "some" if has_few_blocks(status) else "", attributes
    return entry


def _write_draft(tree: InboxTree, file: ShippedFile, part: Part, barrier: SyncBarrier) -> None:
    directory, _ = parent_of(tree, file)
    draft, entry = _draft(file), _entry(file, part[1])
    file_writer.unlink_if_there(directory, draft)
    try:
        staging.write_entry(None, barrier, (directory, draft), entry, part[0])
    except EXPECTED:
        with suppress(OSError):
            os.unlink(draft, dir_fd=directory)
        raise


def _rename(tree: InboxTree, file: ShippedFile, draft: bytes) -> None:
    directory, name = parent_of(tree, file)
    try:
        durable.rename_new(directory, draft, directory, name)
    except FileExistsError:
        os.unlink(draft, dir_fd=directory)
        raise XferError(_TAKEN) from None
