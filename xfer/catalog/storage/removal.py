"""Delete an expired unit's local files, but only if they are exactly what was committed.

1. Verify the unit against the database.
2. Take the unit's lock. Check that no file has changed since, and that none is open.
3. Rename the unit into `.freeing/`, and check both again.
4. Rename it into `.trash/`, and delete it there.

After a failed check or a crash, a unit in `.freeing/` is put back.

`xfer/origin/release/delete.py` does the same for originals, but file by file, in users'
directories, and against the log. A unit is xfer's own directory, and is deleted whole.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xfer.base.errors import XferError
from xfer.catalog.storage import directory
from xfer.catalog.storage.directory import StoredFile, UnitDirectory, verify
from xfer.fs import durable, filesystems, walk_by_path
from xfer.fs.paths import Fingerprint

_RESUMABLE_S = 86400.0  # How long a partly fetched unit is kept for the next fetch to resume.


class UnitInUse(XferError):
    """The unit cannot be freed yet, because a process holds its lock or has a file open."""

    def __init__(self) -> None:
        super().__init__("a process has it open")


@contextmanager
def removing(
    storage: UnitDirectory, sunum: int, files: list[StoredFile], by_bytes: bool
) -> Iterator[None]:
    """Delete the unit at the end of the block, unless the block raises. It may be gone already."""
    place = storage.path_of(sunum)
    private = storage.freeing / place.name
    with storage.locked(sunum) as is_unused:  # Do not spend time on hashing a unit that is in use.
        if not is_unused:
            raise UnitInUse
    checked = verify(place, files, by_bytes) if os.path.lexists(place) else None
    with storage.locked(sunum) as is_unused:
        if not is_unused or (checked is None and (place.exists() or private.exists())):
            raise UnitInUse
        if checked is None:
            yield
        else:
            _check(place, checked)
            for parent in (storage.freeing, storage.trash):
                durable.make_directories(parent)
            storage.reserve_number(sunum)
            durable.replace(place, private)
            try:
                _check(private, checked)
                yield
            except BaseException:
                durable.replace(private, place)
                raise
            durable.replace(private, trash := storage.trash / os.urandom(8).hex())
        (storage.recalled / place.name).unlink(missing_ok=True)
    if checked is not None:
        walk_by_path.discard(trash)


def _check(unit: Path, checked: dict[str, Fingerprint]) -> None:
    for name in checked:
        with durable.opened(unit / name, durable.READ) as fd:
            if filesystems.is_open_elsewhere(fd):
                raise UnitInUse
    if directory.fingerprint_files(unit) != checked:
        raise XferError("it changed while it was checked")


def clear_up(storage: UnitDirectory) -> None:
    """Put back or delete what a crash left half freed, and delete abandoned fetches."""
    for sunum in directory.sunums_in(storage.freeing):
        with storage.locked(sunum, fcntl.F_RDLCK) as is_left, suppress(FileNotFoundError):
            if is_left:
                durable.replace(storage.freeing / f"D{sunum}", storage.path_of(sunum))
    for name in directory.names_in(storage.trash):
        # Make the rename into the trash durable first. Otherwise a power loss could return a
        # half-deleted unit to `.freeing/`, from where it would be put back.
        for parent in (storage.trash, storage.freeing):
            durable.sync_path(parent)
        walk_by_path.discard(storage.trash / name)
    for sunum in directory.sunums_in(storage.recalling):
        with storage.locked(directory.RECALLS + sunum) as is_left, suppress(FileNotFoundError):
            draft = storage.recalling / f"D{sunum}"
            if is_left and draft.stat().st_mtime < time.time() - _RESUMABLE_S:
                walk_by_path.remove(draft)
