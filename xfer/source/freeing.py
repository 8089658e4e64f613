"""Delete released originals, and only if each is still exactly the file that was read.

The release is synced in the log before this runs. Then, for each file and under its flock:
check it, rename it to a private name, check that, unlink it. On a mismatch, and after a crash,
the file is put back without overwriting anything.
"""

import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import groupby

from msgspec import Struct

from bus.names import id_of
from xfer import durable, filesystems, linux
from xfer.errors import XferError, cause, show
from xfer.events import Deleted, File, Kept, Released
from xfer.packet.digests import Algorithm
from xfer.paths import fingerprint, is_private, lies_in, status_from, status_text
from xfer.source import moving
from xfer.source.originals import Reading

_QUIET_S = 5.0
_freeing_now: set[bytes] = set()  # The ids of shipments. A scan may run at the same time.
_HARD_LINKS_REMEMBERED = 50_000

# Unlinking one hard link changes the ctime of the others. For each such file: the ctimes that only
# our own unlinks have led away from, the last being the one we left it with.
_Ctimes = dict[tuple[int, int], list[int]]


class _Differs(XferError):
    def __init__(self) -> None:
        super().__init__("it changed after it was read")


class _PutBack(XferError):
    """Unlinking or moving failed. Our own renames have moved its ctime, under its lock."""

    def __init__(self, reason: str, status: os.stat_result) -> None:
        super().__init__(reason)
        self.status = status


class Freed(Struct):
    deleted: Deleted
    changed: list[Kept]  # These have a new version to ship.
    kept: list[Kept]


def private_name(shipment: str, index: int) -> bytes:
    return b".xfer-deleting-%b-%d" % (id_of(shipment).encode(), index)


def is_in_use(private: bytes) -> bool:
    match = is_private(private)
    return match is not None and match[1] in _freeing_now


class Freer:
    """Remembers from one shipment to the next what it has done to hard links."""

    def __init__(self) -> None:
        self._ctimes: _Ctimes = {}

    def free(
        self,
        shipment: str,
        algorithm: Algorithm,
        readings: dict[int, Reading],
        move_to: bytes = b"",
        covered: Sequence[bytes] = (),
        is_lent: bool = False,
    ) -> Freed:
        _freeing_now.add(id_of(shipment).encode())
        try:
            sweep = _Sweep(self._ctimes, algorithm, move_to, covered, is_lent, time.monotonic())
            return sweep.free(shipment, readings)
        finally:
            _freeing_now.discard(id_of(shipment).encode())


class _Sweep(Struct):
    """The freeing of one shipment's originals."""

    ctimes: _Ctimes
    algorithm: Algorithm
    move_to: bytes
    covered: Sequence[bytes]
    is_lent: bool  # They have been linked to, so only their bytes can tell of a change.
    began_s: float

    def free(self, shipment: str, readings: dict[int, Reading]) -> Freed:
        freed = Freed(Deleted(shipment), [], [])
        barriers: dict[int, durable.Barrier] = {}
        by_parent = groupby(readings, lambda i: os.path.dirname(readings[i].original.source))
        for parent, group in by_parent:
            left = list(group)
            try:
                with durable.opened(parent, durable.DIRECTORY) as directory:
                    device = os.fstat(directory).st_dev
                    if device not in barriers:
                        barriers[device] = durable.Barrier(directory)
                    for index in left:
                        self._free_one(directory, index, readings[index], freed)
                    barriers[device].add(directory)
            except OSError as error:
                sources = ((i, readings[i].original.source) for i in left)
                freed.kept.extend(Kept(shipment, i, source, cause(error)) for i, source in sources)
        # Or a power cut could bring back a private name that the log calls deleted.
        for barrier in barriers.values():
            try:
                durable.Barrier.wait(barrier)
            except OSError:  # The fault may lie in anybody's data on that disk.
                for parent in {os.path.dirname(r.original.source) for r in readings.values()}:
                    with suppress(OSError):
                        durable.sync_path(parent)
        return freed

    def _free_one(self, directory: int, index: int, reading: Reading, freed: Freed) -> None:
        shipment, original = freed.deleted.shipment, reading.original
        name, private = os.path.basename(original.source), private_name(shipment, index)
        target = os.path.join(self.move_to, original.path) if self.move_to else b""
        try:
            if any(lies_in(original.source, path) for path in self.covered):
                raise XferError("another send or a watch is still shipping from there; run again")
            if original.kind == "file":
                self._delete_file(directory, name, private, reading, target)
            elif original.kind == "symlink":
                _delete_symlink(directory, name, private, reading, self.algorithm, target)
            elif not _remove_if_empty(directory, name):
                return
            freed.deleted.files.add(index)
        except _Differs as error:
            freed.changed.append(Kept(shipment, index, original.source, cause(error)))
        except _PutBack as error:
            is_same = fingerprint(error.status)[:3] == fingerprint(original.status)[:3]
            status = status_text(error.status) if is_same else ""
            freed.kept.append(Kept(shipment, index, original.source, cause(error), status))
        except FileNotFoundError:
            pass  # Somebody else removed it.
        except (OSError, XferError) as error:
            freed.kept.append(Kept(shipment, index, original.source, cause(error)))

    def _delete_file(
        self, directory: int, name: bytes, private: bytes, reading: Reading, target: bytes
    ) -> None:
        read = reading.original.status
        if fingerprint(os.lstat(name, dir_fd=directory))[:3] != fingerprint(read)[:3]:
            raise _Differs
        with durable.opened(name, durable.READ, dir_fd=directory) as fd:
            if not durable.lock(fd, fcntl.LOCK_EX):
                raise XferError("another process has it locked; run again when that is done")
            before = os.fstat(fd)
            ctimes = self.ctimes.pop((before.st_dev, before.st_ino), [])
            if ctimes[-1:] != [before.st_ctime_ns]:
                ctimes = [before.st_ctime_ns]
            # A ctime that we did not cause may be a sink's, telling another node "already here".
            is_untouched = self.is_lent or read.st_ctime_ns in ctimes
            is_same = fingerprint(before)[:3] == fingerprint(read)[:3] and is_untouched
            if is_same and not (reading.is_settled and read.st_ctime_ns == before.st_ctime_ns):
                is_same = self.is_lent or before.st_mode == read.st_mode
                is_same = is_same and self.algorithm.of_file(fd, 0, read.st_size) == reading.digest
            is_watched = filesystems.watch_for_writers(fd)
            if is_watched is False:
                raise XferError("a writer has it open; run again when that is done")
            if is_watched is None:
                self._wait_for_quiet(read)
            if not is_same or fingerprint(os.fstat(fd)) != fingerprint(before):
                raise _Differs
            try:
                _delete(directory, name, private, read, fd if is_watched else None, target)
            except OSError as error:
                raise _PutBack(cause(error), os.fstat(fd)) from None
            if before.st_nlink > 1:
                self.ctimes[before.st_dev, before.st_ino] = [*ctimes, os.fstat(fd).st_ctime_ns]
                if len(self.ctimes) > _HARD_LINKS_REMEMBERED:
                    del self.ctimes[next(iter(self.ctimes))]

    def _wait_for_quiet(self, read: os.stat_result) -> None:
        """Only a file's owner can ask for its writers. Give one that is at work time to show."""
        quiet_s = max(time.time() - read.st_ctime_ns / 1e9, time.monotonic() - self.began_s)
        time.sleep(max(0.0, _QUIET_S - quiet_s))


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
                moving.clear_up(private, target)
            with durable.opened(parent, durable.DIRECTORY) as directory:
                try:
                    _put_back(directory, private, name)
                except XferError:  # The name is taken, but if this is what was released it may go.
                    if not (released.fate and _is_as_logged(directory, private, file, algorithm)):
                        raise
                    _dispose(directory, private, target, status_from(file.status), lambda: None)
                    durable.sync(directory)
        except (OSError, XferError) as error:
            stuck.append(Kept(file.shipment, file.index, file.source, cause(error)))
    return stuck


def _is_as_logged(directory: int, private: bytes, file: File, algorithm: Algorithm) -> bool:
    if file.kind != "file":
        return False
    with durable.opened(private, durable.READ, dir_fd=directory) as fd:
        return (
            not filesystems.has_writer(fd)
            and fingerprint(os.fstat(fd))[:3] == fingerprint(status_from(file.status))[:3]
            and algorithm.of_file(fd, 0, file.size) == bytes.fromhex(file.digest)
        )


def _delete_symlink(
    directory: int,
    name: bytes,
    private: bytes,
    reading: Reading,
    algorithm: Algorithm,
    target: bytes,
) -> None:
    with durable.opened(b".", durable.DIRECTORY, dir_fd=directory) as fd:
        if not durable.lock(fd, fcntl.LOCK_EX):  # A symlink has no lock of its own.
            raise XferError("another process has its directory locked; run again")
        read = reading.original.status
        if fingerprint(os.lstat(name, dir_fd=directory)) != fingerprint(read):
            raise _Differs
        if algorithm.of(os.readlink(name, dir_fd=directory)) != reading.digest:
            raise _Differs
        _delete(directory, name, private, read, None, target)


def _delete(
    directory: int,
    name: bytes,
    private: bytes,
    read: os.stat_result,
    watched: int | None,
    target: bytes,
) -> None:
    def check() -> None:
        is_same = fingerprint(os.lstat(private, dir_fd=directory))[:3] == fingerprint(read)[:3]
        if not is_same or (watched is not None and linux.writer_came(watched)):
            raise _Differs

    durable.take_away(directory, name, private)
    try:
        check()
        _dispose(directory, private, target, read, check)
    except (OSError, _Differs):
        _put_back(directory, private, name)
        raise


def _dispose(
    directory: int, private: bytes, target: bytes, read: os.stat_result, check: Callable[[], None]
) -> None:
    if target:
        moving.move(directory, private, target, read, check)
    else:
        os.unlink(private, dir_fd=directory)


def _put_back(directory: int, private: bytes, name: bytes) -> None:
    try:
        durable.rename_new(directory, private, directory, name)
    except FileExistsError:
        raise XferError(
            f"a new file took its name, so the old one is kept as {show(private)}"
        ) from None
    durable.sync(directory)


def _remove_if_empty(directory: int, name: bytes) -> bool:
    try:
        os.rmdir(name, dir_fd=directory)
    except OSError as error:
        # It holds what was kept, skipped or is new, or it is a mount point.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY):
            raise
        return False
    return True
