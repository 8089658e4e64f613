"""The built-in stage `gunzip`. The delivered file stays, since audits and fetches read it.

The order of writes that makes a crash safe:

1. Write and sync a draft under `.xfer/`. Its name follows from the file's, so drafts do not pile
   up. If the file's directory passes on another group, ACL or project, the draft is a dot file
   there.
2. Rename the draft into place, never over another file, and sync that directory.

If the stage runs again after step 2, it finds the same bytes there, and is done.
"""

import errno
import gzip
import os
import re
import stat
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import file_digest, sha256
from pathlib import Path

from xfer.base.errors import XferError, show
from xfer.base.units import format_size, parse_size
from xfer.config.toml_tables import Table, quantity
from xfer.fs import durable, paths
from xfer.fs.inherited_permissions import InheritedPermissions
from xfer.fs.walk_by_descriptor import SUBDIRECTORY
from xfer.sink.pipeline.step_interface import DeliveredFile, PermanentFailure, Step
from xfer.sink.stores.directory.file_writer import unlink_if_there

_PACKED = re.compile(rb"(.*[^/])([.-]gz|\.tgz)", re.IGNORECASE | re.DOTALL).fullmatch
_STRIDE = 1 << 20
_SPARE_BYTES = 32 << 20  # This much of the disk is left free for deliveries and the log.
# For each inbox, the lock under which a directory's mode is changed. One lock for all would let a
# hung mount stop the jobs of other inboxes.
_mode_locks: dict[Path, threading.Lock] = {}


class Gunzip(Step):
    """Unpacks a gzip file beside itself, up to the stage's `limit`."""

    def __init__(self, settings: Table, _home: Path) -> None:
        self._limit = settings.take("limit", lambda value: parse_size(quantity(value)), 10**10)

    def wants(self, current: bytes) -> bool:
        return _PACKED(current) is not None

    def run(self, files: Sequence[DeliveredFile]) -> dict[bytes, bytes]:
        (file,) = files
        made = _unpacked_name(file.current)
        marks = os.path.join(bytes(file.inbox), paths.STAGING)
        draft = b"gunzip." + sha256(file.current).hexdigest()[:32].encode()
        with file.opened() as (directory, source), durable.opened(marks, SUBDIRECTORY) as staging:
            writable = partial(_writable, file.inbox, directory, is_inbox=b"/" not in made)
            drafts = staging
            if InheritedPermissions.of(directory) != InheritedPermissions.of(staging):
                drafts, draft = directory, b".xfer-" + draft
            try:
                with writable():
                    unlink_if_there(drafts, draft)
                    fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=drafts)
                try:
                    self._write(source, fd)
                    with writable():
                        _publish((drafts, draft), fd, directory, made, made == file.made_before)
                finally:
                    os.close(fd)
            finally:
                with writable():
                    unlink_if_there(drafts, draft)
            durable.sync(directory)
        return {file.path: made}

    def _write(self, source: int, fd: int) -> None:
        size, status = 0, os.fstat(source)
        for part in _unpacked(source):
            if size + len(part) > self._limit:
                reason = f"it unpacks to more than the limit of {format_size(self._limit)}"
                raise PermanentFailure(f"{reason}. Raise `limit`")
            disk = os.fstatvfs(fd)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < _SPARE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            durable.write_at(fd, part, size)
            size += len(part)
        os.fchmod(fd, status.st_mode & 0o777)
        os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
        durable.sync(fd)


def _unpacked_name(path: bytes) -> bytes:
    found = _PACKED(path)
    assert found
    made = found[1] + (b".tar" if found[2].lower() == b".tgz" else b"")
    try:
        paths.check_path(made)
    except XferError:
        reason = f"it would unpack to {show(made)}, which no file may be called"
        raise PermanentFailure(reason) from None
    return made


def _unpacked(source: int) -> Iterator[bytes]:
    try:
        if not os.fstat(source).st_size:  # The library would take an empty file for valid gzip.
            raise EOFError
        with open(source, "rb", closefd=False) as raw, gzip.open(raw) as packed:
            while part := packed.read(_STRIDE):
                yield part
    except EOFError:
        raise PermanentFailure("it is cut short. Have it sent again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise PermanentFailure(f"it is damaged, or not gzip: {error}") from None


@contextmanager
def _writable(inbox: Path, directory: int, is_inbox: bool) -> Iterator[None]:
    """Make a read-only directory of ours writable for a while, unless it is the inbox itself."""
    with _mode_locks.setdefault(inbox, threading.Lock()):
        status = os.fstat(directory)
        if not (is_inbox or status.st_mode & stat.S_IWUSR) and status.st_uid == os.geteuid():
            os.fchmod(directory, status.st_mode | stat.S_IWUSR)
            try:
                yield
            finally:
                os.fchmod(directory, status.st_mode)
            return
    yield


def _publish(draft: tuple[int, bytes], fd: int, directory: int, made: bytes, is_ours: bool) -> None:
    name = os.path.basename(made)
    with suppress(FileExistsError):
        durable.rename_new(*draft, directory, name)
        return
    status = os.lstat(name, dir_fd=directory)
    is_file = stat.S_ISREG(status.st_mode)
    if is_file and status.st_size == os.fstat(fd).st_size:
        with durable.opened(name, durable.READ, dir_fd=directory) as there:
            if _digest(there) == _digest(fd):
                durable.sync(there)
                return
    if not (is_file and is_ours):
        raise PermanentFailure(f"{show(made)} is there already, with other content. Move it away")
    durable.rename_to_free_name((directory, name), directory, name, 1)
    durable.rename_new(*draft, directory, name)


def _digest(fd: int) -> bytes:
    with open(fd, "rb", closefd=False) as opened:
        return file_digest(opened, "sha256").digest()
