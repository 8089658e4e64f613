"""The directory that holds one catalog's storage units, and the locks on them.

A unit is the directory `D<sunum>`. It gets that name whole, by one rename: from
`.creating/SESSION/` once its session has committed, or from `.recalling/` once it is verified. It
loses the name by one rename, into `.freeing/`. After a crash, the first process to find a committed
unit in `.creating/` or `.freeing/` moves it into place.

Nothing here uses the database.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from xfer.base.errors import XferError, show
from xfer.formats.packet.digests import ALGORITHMS
from xfer.fs import durable, linux, walk_by_path
from xfer.fs.paths import Fingerprint, fingerprint

SHA256 = ALGORITHMS["sha256"]
# Each lock is one byte of the file `.locks`. A unit's lock is at the offset of its number. Byte 0
# guards `.last-freed`, and the locks of recalls and of sessions start at these offsets.
_LAST_FREED, RECALLS, _SESSIONS = 0, 1 << 60, 1 << 61


class StoredFile(Struct, frozen=True, array_like=True):
    """One file of a unit, as it was committed."""

    path: str  # Such as `S00000/image.fits`.
    size: int
    mode: int
    mtime_ns: int
    sha256: str


class UnitDirectory:
    """The paths and locks under one catalog's storage root."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.creating, self.freeing = root / ".creating", root / ".freeing"
        self.recalling, self.trash = root / ".recalling", root / ".trash"
        # Holds an empty file for each unit that was fetched back. Its mtime is the time of the
        # fetch.
        self.recalled = root / ".recalled"

    def path_of(self, sunum: int) -> Path:
        return self.root / f"D{sunum}"

    def locks(self) -> durable.Descriptor:
        """Open the lock file. Each descriptor's locks last until it closes, and bind all others."""
        file = self.root / ".locks"
        flags = os.O_RDONLY if file.exists() and not os.access(file, os.W_OK) else os.O_RDWR
        return durable.Descriptor(os.open(file, flags | os.O_CREAT, 0o666))

    @contextmanager
    def locked(self, byte: int, kind: int = fcntl.F_WRLCK, wait: bool = False) -> Iterator[bool]:
        """Lock one byte for the block. Yield False if it is taken, unless `wait` is set."""
        locks = self.locks()
        try:
            yield linux.lock_byte(locks.fd, kind, byte, wait)
        finally:
            linux.lock_byte(locks.fd, fcntl.F_UNLCK, byte, False)

    def is_online(self, sunum: int, session: str) -> bool:
        """Say whether a committed unit is here, after moving it into place if it was left aside.

        The caller must hold the unit's lock, either shared or exclusive.
        """
        place = self.path_of(sunum)
        if place.is_dir():
            return True
        for halfway in (self.creating / session, self.freeing):
            with suppress(FileNotFoundError):
                durable.replace(halfway / place.name, place)
        return place.is_dir()

    def may_have_used(self, sunum: int) -> bool:
        """Say whether a unit here may have had this number. A restored database forgets that."""
        return os.path.lexists(self.path_of(sunum)) or sunum <= self._last_freed()

    def reserve_number(self, sunum: int) -> None:
        """Keep the number of a unit that is about to be freed from being given out again.

        A new unit with the same number would overwrite the old one at the sinks.
        """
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
                with suppress(FileNotFoundError):  # A reader has moved it already.
                    os.rename(drafts / name, self.root / name)
            for parent in (self.root, drafts):  # One sync covers all the renames.
                durable.sync_path(parent)
            drafts.rmdir()

    def discard(self, session: str) -> None:
        """Delete the new units of a session. Call this only if the session can never commit."""
        walk_by_path.discard(self.creating / session)


def session_byte(session: str) -> int:
    """Return the offset of the lock that a session holds for as long as it is alive."""
    return _SESSIONS + int(session[:15], 16)


def names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


def sunums_in(directory: Path) -> list[int]:
    return [int(n[1:]) for n in names_in(directory) if n[0] == "D" and n[1:].isdecimal()]


def fingerprint_files(unit: Path) -> dict[str, Fingerprint]:
    """Fingerprint every file of a unit. Two results differ if anything changed in between."""
    return {
        os.path.relpath(entry.path, unit): fingerprint(entry.stat(follow_symlinks=False))
        for entry in walk_by_path.walk(unit)
        if not entry.is_dir(follow_symlinks=False)
    }


def verify(unit: Path, files: list[StoredFile], by_bytes: bool) -> dict[str, Fingerprint]:
    """Raise unless the unit holds exactly the committed files.

    Return the files' fingerprints from before they were read, so that the caller can detect a later
    change.
    """
    if unit.is_symlink():
        raise XferError(f"{show(unit)} is a symlink. Put the directory itself there")
    found = fingerprint_files(unit)
    for path in sorted(found.keys() - {file.path for file in files}):
        raise XferError(f"{show(unit / path)} belongs to no record. Move it away")
    for file in files:
        verify_file(unit, file, found.get(file.path), by_bytes)
    return found


def verify_file(unit: Path, file: StoredFile, found: Fingerprint | None, by_bytes: bool) -> None:
    """Raise unless the file is as committed.

    Without `by_bytes`, a file whose size and mtime are unchanged is not hashed.
    """
    _, size, mtime_ns, _ = found or (None,) * 4
    if size == file.size:
        if not by_bytes and mtime_ns == file.mtime_ns:
            return
        with durable.opened(unit / file.path, durable.READ) as fd:
            if SHA256.of_file(fd, 0, file.size) == bytes.fromhex(file.sha256):
                return
    advice = "Restore it, or move the whole unit away"
    raise XferError(f"{show(unit / file.path)} is not what was committed. {advice}")
