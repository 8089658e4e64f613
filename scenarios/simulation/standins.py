"""Patch the standard library and xfer, so that the real code runs on the simulated kernel."""

import builtins
import fcntl
import fnmatch
import io
import os
import sqlite3
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from scenarios.simulation.kernel import AnyPath, Kernel
from xfer.fs import durable, filesystems, linux

Patch = tuple[object, str, object]

_OS = """access chmod close dup fsync ftruncate link listdir lseek mkdir open posix_fadvise pread
    preadv pwrite read rename stat statvfs unlink utime write"""
_OS_TWINS = {
    "fchmod": "chmod",
    "fstat": "stat",
    "fstatvfs": "statvfs",
    "lstat": "stat",
    "replace": "rename",
    "rmdir": "unlink",
}
_LINUX = """boot_id file_system_type kernel_time_s rename_no_replace reserve syncfs take_read_lease
    writer_came"""
_FLAGS = {"r": os.O_RDONLY, "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC}
_connect = sqlite3.connect


@contextmanager
def patched(patches: list[Patch]) -> Iterator[None]:
    """Apply the patches for the block. A name that has gone raises, so no patch lapses unseen."""
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in patches]
    for patch in patches:
        setattr(*patch)
    try:
        yield
    finally:
        for patch in reversed(before):
            setattr(*patch)


def patches_for(kernel: Kernel) -> list[Patch]:
    own = {os: _OS, linux: _LINUX, time: "monotonic sleep time time_ns", fcntl: "flock"}
    return [
        *((module, n, getattr(kernel, n)) for module, names in own.items() for n in names.split()),
        *((os, name, getattr(kernel, twin)) for name, twin in _OS_TWINS.items()),
        (os, "geteuid", lambda: 0),
        (os, "urandom", kernel.random.randbytes),
        (os, "scandir", _Listing),
        (linux, "syncfs_reports_errors", lambda: kernel.process.host.has_syncfs),
        (linux, "check_may_unlink", lambda *_: None),
        (linux, "expose_mapped_writes", lambda _: None),
        (linux, "may_lease_any_file", lambda: False),
        (linux, "nfs3_exports", list),
        (linux, "clone", lambda *_: False),
        (linux, "fresh_ctime_ns", lambda fd, name: kernel.stat(name, fd).st_ctime_ns),
        (linux, "inherited_project", lambda _: 0),
        (linux, "mount_id", lambda _: 0),
        (linux, "default_acl", lambda _: b""),
        (linux, "read_ahead", lambda *_: False),
        (linux, "read_attributes", lambda _: ()),
        (linux, "set_direct", lambda *_: False),
        (linux, "start_writeback", lambda *_: None),
        (linux, "stop_watching", lambda _: None),
        # The simulated disks may drop any unsynced change.
        (filesystems, "keeps_order", lambda _: False),
        (builtins, "open", _open),
        (io, "open", _open),
        (Path, "glob", _glob),  # Some versions of pathlib keep a reference to the real `scandir`.
        (sqlite3, "connect", _connect_to),
        (threading, "Lock", partial(_Lock, kernel)),
        (threading, "RLock", partial(_Lock, kernel)),
    ]


class _Entry:
    def __init__(self, directory: AnyPath | int, name: Any) -> None:
        self.name, self._fd = name, directory if isinstance(directory, int) else None
        self.path = name if isinstance(directory, int) else os.path.join(directory, name)

    def stat(self, **_: bool) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._fd)

    def is_dir(self, **_: bool) -> bool:
        return stat.S_ISDIR(self.stat().st_mode)


class _Listing:
    def __init__(self, directory: AnyPath | int) -> None:
        self._entries = (_Entry(directory, name) for name in os.listdir(directory))

    def __enter__(self) -> "_Listing":
        return self

    def __exit__(self, *_: object) -> None: ...

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)


def _glob(top: Path, pattern: str) -> Iterator[Path]:
    found = [top]
    for part in pattern.rstrip("/").split("/"):
        parents = [parent for parent in found if parent.is_dir()]
        found = [p / name for p in parents for name in fnmatch.filter(os.listdir(p), part)]
    return (path for path in found if not pattern.endswith("/") or path.is_dir())


class _Raw(io.RawIOBase):
    def __init__(self, fd: int) -> None:
        # The file may be garbage-collected after the patches are undone.
        self._fd, self._close = fd, os.close

    def fileno(self) -> int:
        return self._fd

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def readinto(self, buffer: Any) -> int:
        data = os.read(self._fd, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        return os.write(self._fd, data)

    def seek(self, position: int, whence: int = os.SEEK_SET) -> int:
        return os.lseek(self._fd, position, whence)

    def close(self) -> None:
        if not self.closed:
            self._close(self._fd)
        super().close()


def _open(
    file: AnyPath | int,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    *_: Any,
    closefd: bool = True,
) -> Any:
    file = os.dup(file) if isinstance(file, int) and not closefd else file
    raw = _Raw(file if isinstance(file, int) else os.open(file, _FLAGS[mode[0]], 0o666))
    return raw if "b" in mode else io.TextIOWrapper(raw, encoding)


class _Database(sqlite3.Connection):
    """An in-memory database whose commit replaces its file whole. SQLite's journal is trusted."""

    file: Path
    saved: bytes
    schema = ""

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        """SQLite commits a script by itself, so a later commit that fails must not undo it."""
        self.schema = script
        return super().executescript(script)

    def load(self, file: Path) -> None:
        self.file, self.saved = file, file.read_bytes() if file.exists() else b""
        self._restore()

    def commit(self) -> None:
        super().commit()
        if (image := self.serialize()) == self.saved:
            return
        draft, is_synced = f"{self.file}-wal", self.execute("PRAGMA synchronous").fetchone()[0] > 1
        try:
            with durable.opened(os.fsencode(draft), _FLAGS["w"]) as fd:
                durable.write_at(fd, image, 0)
                os.fsync(fd)
            os.rename(draft, self.file)
            if is_synced:
                with durable.opened(self.file.parent, durable.DIRECTORY) as fd:
                    os.fsync(fd)
        except OSError:
            self._restore()
            self.executescript(self.schema)
            raise sqlite3.OperationalError("disk I/O error") from None
        self.saved = image

    def __exit__(self, kind: object, *_: object) -> Any:
        (self.rollback if kind else self.commit)()

    def _restore(self) -> None:
        """Load the saved image through a copy, as `deserialize` would break prepared statements."""
        if self.saved:
            with closing(_connect(":memory:")) as saved:
                saved.deserialize(self.saved)
                saved.backup(self)


def _connect_to(file: Path, **options: Any) -> sqlite3.Connection:
    database = _connect(":memory:", factory=_Database, **options)
    database.load(file)
    return database


class _Lock:
    """A lock that only counts, since no other worker is scheduled while any lock is held."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def __enter__(self) -> None:
        self._kernel.locks_held += 1

    def __exit__(self, *_: object) -> None:
        self._kernel.locks_held -= 1
