"""Delete released originals, and only if each is still exactly the file that was read.

The release is synced in the log before this runs. Then, for each file and under its flock: get
evidence that it has no writer, check it, rename it to a private name, check that, and unlink it.
On a mismatch, and after a crash, the file is put back without overwriting anything.
"""

import errno
import math
import os
import stat
import time
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import groupby

from msgspec import Struct, field

from bus.names import id_of
from xfer.base.errors import XferError, cause, show
from xfer.base.ranges import Ranges
from xfer.formats.events import Deferred, File, Kept, Released
from xfer.formats.packet.digests import Algorithm
from xfer.fs import durable, filesystems, linux, paths
from xfer.fs.paths import fingerprint, fingerprint_ignoring_ctime, status_text
from xfer.origin.originals import Reading
from xfer.origin.release import locks_and_permissions, move, writer_evidence
from xfer.origin.release.inode_lock import InodeLock

IS_BUSY = "another send or a watch is still shipping from there; run again"
_LEASED_READ_BYTES = 8 << 20
_freeing_now: set[bytes] = set()  # Shipments' ids. They tell a scan which private names are in use.
_HARD_LINKS_REMEMBERED = 50_000

# Unlinking one hard link changes the ctime of the others. For each such file, by device and inode:
# its ctimes before each of our own unlinks, and last the ctime that we left it with.
_Ctimes = OrderedDict[tuple[int, int], list[int]]


class _Differs(XferError):
    def __init__(self) -> None:
        super().__init__("it changed after it was read")


class _PutBack(XferError):
    """Unlinking or moving failed, so the file was put back. `status` has the ctime that left."""

    def __init__(self, reason: str, status: os.stat_result) -> None:
        super().__init__(reason)
        self.status = status


class _TooFresh(Exception):
    """The file's writers cannot be seen, and it may not have been unchanged for long enough."""

    def __init__(self, reason: str, age_s: float, has_changed: bool = False) -> None:
        self.reason, self.age_s, self.has_changed = reason, age_s, has_changed


class FreeRequest(Struct, frozen=True, kw_only=True):
    """How the originals of one shipment are to be freed."""

    shipment: str
    algorithm: Algorithm
    least_age_s: float  # How old an original's times must be, if its writers cannot be seen.
    move_to: bytes = b""
    busy_paths: Sequence[bytes] = ()  # The paths that others are still shipping from.
    unsound: Container[bytes] = ()  # The sources of which an audit has found a copy unsound.
    # The node's own inbox has copied them. One with a new ctime is then judged by its bytes, since
    # a set that release 0.2.0 began was hard-linked instead, and a new link changes the ctime.
    is_local_copy: bool = False


class _Names(Struct, gc=False):
    """The names that an original has on its way out of a directory."""

    directory: int
    public: bytes
    private: bytes
    target: bytes  # Where it is moved to, if it is not unlinked.


class _Content(Struct, gc=False):
    """What was released, with the status that its file had when it was last checked."""

    status: os.stat_result
    algorithm: Algorithm
    digest: bytes

    def is_in(self, fd: int) -> bool:
        return self.algorithm.of_file(fd, 0, self.status.st_size) == self.digest


class FreeResult(Struct):
    """What became of each original. One that somebody else had removed is in no list."""

    deleted: Ranges = field(default_factory=Ranges)
    changed: list[Kept] = []  # These have a new version to ship.
    kept: list[Kept] = []
    deferred: list[Deferred] = []


def private_name(shipment: str, index: int) -> bytes:
    return b".xfer-deleting-%b-%d" % (id_of(shipment).encode(), index)


def is_in_use(private: bytes) -> bool:
    match = paths.is_private(private)
    return match is not None and match[1] in _freeing_now


class Freer:
    """Frees originals for all of a node's lanes, and remembers what that did to hard links."""

    def __init__(self, clocks: writer_evidence.FileClocks) -> None:
        self.clocks, self.ctimes = clocks, _Ctimes()

    def free(self, freeing: FreeRequest, readings: dict[int, Reading]) -> FreeResult:
        _freeing_now.add(id_of(freeing.shipment).encode())
        try:
            return _Sweep(freeing, self).free(readings)
        finally:
            _freeing_now.discard(id_of(freeing.shipment).encode())


class _Directory:
    """The open directory of some originals."""

    def __init__(self, fd: int, path: bytes, clocks: writer_evidence.FileClocks) -> None:
        self.fd, self.device, self._clocks = fd, os.fstat(fd).st_dev, clocks
        self.why_unseen = writer_evidence.why_unseen_in(fd, path)
        self.locks_everywhere = filesystems.of(fd).locks_everywhere

    @cached_property
    def now_s(self) -> float:
        """If the clock cannot be read, every file counts as fresh."""
        try:
            return self._clocks.now_s(self.fd)
        except OSError:
            return 0.0


class _Sweep:
    """The freeing of one shipment's originals."""

    def __init__(self, freeing: FreeRequest, freer: Freer) -> None:
        self._freeing, self._ctimes, self._clocks = freeing, freer.ctimes, freer.clocks
        self._shipment, self._algorithm = freeing.shipment, freeing.algorithm
        self._freed = FreeResult()

    def free(self, readings: dict[int, Reading]) -> FreeResult:
        barriers: dict[int, durable.SyncBarrier] = {}
        by_parent = groupby(readings, lambda i: os.path.dirname(readings[i].original.source))
        for parent, group in by_parent:
            left = list(group)
            try:
                with durable.opened(parent, durable.DIRECTORY) as fd:
                    directory = _Directory(fd, parent, self._clocks)
                    if directory.device not in barriers:
                        barriers[directory.device] = durable.SyncBarrier(fd)
                    for index in left:
                        self._free_one(directory, index, readings[index])
                    barriers[directory.device].add(fd)
            except OSError as error:
                for index in left:
                    source = readings[index].original.source
                    self._freed.kept.append(Kept(self._shipment, index, source, cause(error)))
        # Sync, or a power cut could bring back a private name that the log calls deleted.
        for barrier in barriers.values():
            try:
                durable.SyncBarrier.wait(barrier)
            except OSError:  # syncfs also fails for other programs' data, so sync ours alone.
                for parent in {os.path.dirname(r.original.source) for r in readings.values()}:
                    with suppress(OSError):
                        durable.sync_path(parent)
        return self._freed

    def _free_one(self, directory: _Directory, index: int, reading: Reading) -> None:
        original, freed, move_to = reading.original, self._freed, self._freeing.move_to
        names = _Names(
            directory.fd,
            os.path.basename(original.source),
            private_name(self._shipment, index),
            os.path.join(move_to, original.path) if move_to else b"",
        )
        kept = partial(Kept, self._shipment, index, original.source)
        try:
            if any(paths.lies_in(original.source, path) for path in self._freeing.busy_paths):
                raise XferError(IS_BUSY)
            if original.source in self._freeing.unsound:
                raise XferError("an audit found a sink's copy of it unsound; run again")
            with InodeLock("original", directory.device, original.status.st_ino):
                if original.kind == "file":
                    self._delete_file(directory, names, reading)
                elif original.kind == "symlink":
                    self._delete_symlink(directory, names, reading)
                elif not self._remove_directory(directory, names.public, original.status):
                    return
            freed.deleted.add(index)
        except _TooFresh as fresh:
            freed.deferred.append(self._deferred(index, reading, fresh))
            if fresh.has_changed:
                freed.changed.append(kept(cause(_Differs())))
        except _Differs as error:
            freed.changed.append(kept(cause(error)))
        except _PutBack as error:
            is_same = _is_same_content(error.status, original.status)
            freed.kept.append(kept(cause(error), status_text(error.status) if is_same else ""))
        except FileNotFoundError:
            pass  # Somebody else removed it.
        except (OSError, XferError) as error:
            freed.kept.append(kept(cause(error)))

    def _delete_file(self, directory: _Directory, names: _Names, reading: Reading) -> None:
        read, is_local_copy = reading.original.status, self._freeing.is_local_copy
        if not _is_same_content(os.lstat(names.public, dir_fd=directory.fd), read):
            raise _Differs
        with durable.opened(names.public, durable.READ, dir_fd=directory.fd) as fd:
            is_locked = locks_and_permissions.lock_out_others(directory.fd, names.public, fd)
            is_leased = _take_lease(fd)
            before = os.fstat(fd)
            ctimes = self._ctimes.get((before.st_dev, before.st_ino), [])
            if ctimes[-1:] != [before.st_ctime_ns]:
                ctimes = [before.st_ctime_ns]
            # A ctime that we did not cause may come from a sink that has told another node
            # "already here". That node will delete its own copy, so this one must stay.
            is_untouched = is_local_copy or (
                read.st_ctime_ns in ctimes and before.st_mode == read.st_mode
            )
            if not (is_untouched and _is_same_content(before, read)):
                raise _Differs
            why_unseen = directory.why_unseen or (
                "" if is_leased else writer_evidence.NOT_THE_OWNER
            )
            if why_unseen:
                self._require_age(directory, read, why_unseen)
            is_settled = reading.is_settled and read.st_ctime_ns == before.st_ctime_ns
            is_same = (is_settled and not why_unseen) or self._has_digest(fd, reading, is_leased)
            after = os.fstat(fd)
            if fingerprint(after) != fingerprint(before):
                raise _Differs
            if not is_same:
                raise _TooFresh(why_unseen, 0.0, has_changed=True) if why_unseen else _Differs
            is_exclusive = is_locked and directory.locks_everywhere
            try:
                content = _Content(after, self._algorithm, reading.digest)
                _delete(names, content, is_exclusive, fd if is_leased else None)
            except OSError as error:
                raise _PutBack(cause(error), os.fstat(fd)) from None
            self._ctimes.pop((before.st_dev, before.st_ino), None)
            if before.st_nlink > 1:
                self._ctimes[before.st_dev, before.st_ino] = [*ctimes, os.fstat(fd).st_ctime_ns]
                if len(self._ctimes) > _HARD_LINKS_REMEMBERED:
                    self._ctimes.popitem(last=False)

    def _require_age(self, directory: _Directory, read: os.stat_result, why_unseen: str) -> None:
        if self._freeing.least_age_s:
            age_s = writer_evidence.age_s(read, directory.now_s)
            if writer_evidence.unchanged_for_s(age_s) < self._freeing.least_age_s:
                raise _TooFresh(why_unseen, age_s)

    def _has_digest(self, fd: int, reading: Reading, is_leased: bool) -> bool:
        """Hash the file. A lease makes writers wait, so it is dropped while a large file is read.

        Dropping it is safe only on a file system where each new writer moves the file's times.
        """
        size = reading.original.size
        is_large = size > _LEASED_READ_BYTES
        lets_go = is_leased and is_large and filesystems.of(fd).stamps_mapped_writes
        if lets_go:
            linux.stop_watching(fd)
        is_same = self._algorithm.of_file(fd, 0, size) == reading.digest
        if lets_go and not _take_lease(fd):
            raise XferError(locks_and_permissions.HAS_A_WRITER)
        return is_same

    def _delete_symlink(self, directory: _Directory, names: _Names, reading: Reading) -> None:
        # A symlink cannot be locked, so lock its directory, for which other lanes must wait.
        turn = InodeLock("original", directory.device, os.fstat(directory.fd).st_ino)
        with turn, durable.opened(b".", durable.DIRECTORY, dir_fd=directory.fd) as fd:
            is_locked = locks_and_permissions.lock_out_others(fd, b".", fd)
            read = reading.original.status
            if fingerprint(os.lstat(names.public, dir_fd=fd)) != fingerprint(read):
                raise _Differs
            digest = self._algorithm.of(os.readlink(names.public, dir_fd=fd))
            after = os.lstat(names.public, dir_fd=fd)
            if digest != reading.digest or fingerprint(after) != fingerprint(read):
                raise _Differs
            content = _Content(after, self._algorithm, digest)
            _delete(names, content, is_locked and directory.locks_everywhere, None)

    def _remove_directory(
        self, directory: _Directory, name: bytes, scanned: os.stat_result
    ) -> bool:
        """Where writers cannot be seen, a directory that we did not empty must be old enough."""
        status = os.lstat(name, dir_fd=directory.fd)
        is_unseen = directory.why_unseen or writer_evidence.is_foreign([status])
        least_age_s = self._freeing.least_age_s
        must_be_old = is_unseen and least_age_s and status.st_mtime_ns == scanned.st_mtime_ns
        if must_be_old and writer_evidence.age_s(status, directory.now_s) < least_age_s:
            return False
        try:
            os.rmdir(name, dir_fd=directory.fd)
        except OSError as error:
            # The directory holds files that were kept, skipped or are new, or is a mount point.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY):
                raise
            return False
        return True

    def _deferred(self, index: int, reading: Reading, fresh: _TooFresh) -> Deferred:
        original = reading.original
        return Deferred(
            self._shipment,
            index=index,
            path=original.path,
            source=original.source,
            status=status_text(original.status),
            algorithm=self._algorithm.name,
            digest="" if fresh.has_changed else reading.digest.hex(),
            reason=fresh.reason,
            boot=linux.boot_id(),
            uptime_ms=math.ceil(time.monotonic() * 1000),
            age_ms=int(fresh.age_s * 1000),
        )


def _take_lease(fd: int) -> bool:
    """Raise if the file has a writer. Return False if no lease can be had to find out."""
    is_written = filesystems.has_writer(fd)
    if is_written:
        raise XferError(locks_and_permissions.HAS_A_WRITER)
    return is_written is not None


def _is_same_content(status: os.stat_result, other: os.stat_result) -> bool:
    """Whether the inode, size and mtime agree. Our own renames move the ctime."""
    return fingerprint_ignoring_ctime(status) == fingerprint_ignoring_ctime(other)


def put_back(files: Iterable[File], released: Released, algorithm: Algorithm) -> list[Kept]:
    """After a crash: give their names back to the originals that were about to be unlinked."""
    stuck = []
    for file in files:
        parent, name = os.path.split(file.source)
        private = private_name(file.shipment, file.index)
        target = os.path.join(released.move_to(), file.path) if released.move_to() else b""
        try:
            if not os.path.lexists(os.path.join(parent, private)):
                continue
            if target:
                move.clear_up(private, target)
            with durable.opened(parent, durable.DIRECTORY) as directory:
                try:
                    _put_back(directory, private, name)
                except XferError:  # The name is taken, so finish freeing it if that is safe.
                    status = paths.status_from(file.status)
                    content = _Content(status, algorithm, bytes.fromhex(file.digest))
                    # Logs from before release 0.2.0 may have no `fate`. The file is then kept,
                    # since it is not known whether it was to be moved.
                    if not (released.fate and _is_as_logged(directory, private, content)):
                        raise
                    _dispose(_Names(directory, name, private, target), content, lambda: None)
                    durable.sync(directory)
        except (OSError, XferError) as error:
            stuck.append(Kept(file.shipment, file.index, file.source, cause(error)))
    return stuck


def _is_as_logged(directory: int, private: bytes, content: _Content) -> bool:
    if not stat.S_ISREG(content.status.st_mode):
        return False
    with durable.opened(private, durable.READ, dir_fd=directory) as fd:
        return (
            not filesystems.has_writer(fd)
            and _is_same_content(os.fstat(fd), content.status)
            and content.is_in(fd)
        )


def _delete(names: _Names, content: _Content, is_locked: bool, leased: int | None) -> None:
    """Free the file, if it is still as it was when it was checked.

    Unless `is_locked`, a sink may answer "already here" for it just before our rename, which hides
    the ctime that the sink moved. The sink moves the atime too, and that shows.
    """

    def check(with_atime: bool = False) -> None:
        status = os.lstat(names.private, dir_fd=names.directory)
        is_touched = with_atime and status.st_atime_ns != content.status.st_atime_ns
        has_writer = leased is not None and linux.writer_came(leased)
        if is_touched or has_writer or not _is_same_content(status, content.status):
            raise _Differs

    durable.take_away(names.directory, names.public, names.private)
    try:
        check(with_atime=not is_locked)
        _dispose(names, content, check)
    except Exception:
        _put_back(names.directory, names.private, names.public)
        raise


def _dispose(names: _Names, content: _Content, check: Callable[[], None]) -> None:
    def check_copy(fd: int) -> None:
        if not content.is_in(fd):
            raise _Differs

    if names.target:
        checks = move.MoveChecks(check, check_copy)
        move.move(names.directory, names.private, names.target, content.status, checks)
    else:
        os.unlink(names.private, dir_fd=names.directory)


def _put_back(directory: int, private: bytes, name: bytes) -> None:
    try:
        durable.rename_new(directory, private, directory, name)
    except FileExistsError:
        raise XferError(
            f"a new file took its name, so the old one is kept as {show(private)}"
        ) from None
    durable.sync(directory)
