"""The directory that holds one catalog's storage units, and the locks on them. No database here.

A unit is `D<sunum>`. It gets that name by one rename, whole: from `.creating/SESSION/` once its
session has committed, or from `.recalling/` once it is verified. It loses it by one rename, into
`.freeing/`. Whoever finds a committed unit halfway there moves it into place.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from xfer.base.errors import XferError, show
from xfer.formats.packet.digests import ALGORITHMS
from xfer.fs import durable, linux, trees
from xfer.fs.paths import Fingerprint, fingerprint

SHA256 = ALGORITHMS["sha256"]
# Each lock is one byte of `.locks`: a unit's is at its number, and the others lie around those.
_LAST_FREED, RECALLS, _SESSIONS = 0, 1 << 60, 1 << 61


class StoredFile(Struct, frozen=True, array_like=True):
    """One file of a unit, as it was committed."""

    path: str  # Such as `S00000/image.fits`.
    size: int
    mode: int
    mtime_ns: int
    sha256: str


class Storage:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.creating, self.freeing = root / ".creating", root / ".freeing"
        self.recalling, self.trash = root / ".recalling", root / ".trash"
        self.recalled = root / ".recalled"  # An empty file for each, whose mtime says when.

    def path_of(self, sunum: int) -> Path:
        return self.root / f"D{sunum}"

    def locks(self) -> durable.Descriptor:
        """Its locks last as long as it does, and conflict with those of any other."""
        file = self.root / ".locks"
        flags = os.O_RDONLY if file.exists() and not os.access(file, os.W_OK) else os.O_RDWR
        return durable.Descriptor(os.open(file, flags | os.O_CREAT, 0o666))

    @contextmanager
    def locked(self, byte: int, kind: int = fcntl.F_WRLCK, wait: bool = False) -> Iterator[bool]:
        locks = self.locks()
        try:
            yield linux.lock_byte(locks.fd, kind, byte, wait)
        finally:
            linux.lock_byte(locks.fd, fcntl.F_UNLCK, byte, False)

    def is_online(self, sunum: int, session: str) -> bool:
        """For a committed unit whose lock the caller holds, shared or not."""
        place = self.path_of(sunum)
        for halfway in () if place.is_dir() else (self.creating / session, self.freeing):
            with suppress(FileNotFoundError):
                durable.replace(halfway / place.name, place)
        return place.is_dir()

    def has_had(self, sunum: int) -> bool:
        """Whether the number may have been used. A restored database forgets that."""
        return os.path.lexists(self.path_of(sunum)) or sunum <= self._last_freed()

    def retire(self, sunum: int) -> None:
        """Before its unit goes. Another with that number would displace it at the sinks."""
        with self.locked(_LAST_FREED, wait=True):
            if sunum > self._last_freed():
                durable.write_file(self.root / ".last-freed", b"%d\n" % sunum)

    def _last_freed(self) -> int:
        try:
            return int((self.root / ".last-freed").read_bytes())
        except FileNotFoundError:
            return 0

    def publish(self, session: str) -> None:
        """Move a committed session's units into place."""
        drafts = self.creating / session
        with suppress(FileNotFoundError):
            for name in os.listdir(drafts):
                with suppress(FileNotFoundError):  # A reader was quicker.
                    os.rename(drafts / name, self.root / name)
            for parent in (self.root, drafts):  # Once for all of them.
                durable.sync_path(parent)
            drafts.rmdir()

    def discard(self, session: str) -> None:
        """Only for a session that can never commit."""
        trees.discard(self.creating / session)


def session_byte(session: str) -> int:
    return _SESSIONS + int(session[:15], 16)


def names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


def sunums_in(directory: Path) -> list[int]:
    return [int(n[1:]) for n in names_in(directory) if n[0] == "D" and n[1:].isdecimal()]


def survey(unit: Path) -> dict[str, Fingerprint]:
    """Every file under it. It differs from an earlier one if anything has changed."""
    return {
        os.path.relpath(entry.path, unit): fingerprint(entry.stat(follow_symlinks=False))
        for entry in trees.walk(unit)
        if not entry.is_dir(follow_symlinks=False)
    }


def verify(unit: Path, files: list[StoredFile], by_bytes: bool) -> dict[str, Fingerprint]:
    """Raise unless it holds just what was committed. Returns a survey from before the reading."""
    if unit.is_symlink():
        raise XferError(f"{show(unit)} is a symlink. Put the directory itself there")
    found = survey(unit)
    for path in sorted(found.keys() - {file.path for file in files}):
        raise XferError(f"{show(unit / path)} belongs to no record. Move it away")
    for file in files:
        verify_file(unit, file, found.get(file.path), by_bytes)
    return found


def verify_file(unit: Path, file: StoredFile, found: Fingerprint | None, by_bytes: bool) -> None:
    """Without `by_bytes`, it is read only if its mtime has changed."""
    if found and found[1] == file.size:
        if not by_bytes and found[2] == file.mtime_ns:
            return
        with durable.opened(unit / file.path, durable.READ) as fd:
            if SHA256.of_file(fd, 0, file.size) == bytes.fromhex(file.sha256):
                return
    raise XferError(
        f"{show(unit / file.path)} is not what was committed. "
        "Restore it, or move the whole unit away"
    )
