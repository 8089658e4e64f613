"""Delete an expired unit's local files, and only if it is still exactly what was committed.

Check it. Then, under its lock: check that nothing has changed and nothing has a file open, rename
it out of sight, and check both again. Only after that does it go to the trash. On a mismatch, and
after a crash, it is put back.

`source/freeing.py` does the like for originals, but file by file, in users' directories, by the
log. A unit is our own directory, goes whole, and is checked against the database.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xfer.base.errors import XferError
from xfer.catalog.storage.directory import (
    RECALLS,
    Storage,
    StoredFile,
    names_in,
    sunums_in,
    survey,
    verify,
)
from xfer.fs import durable, filesystems, trees
from xfer.fs.paths import Fingerprint

_RESUMABLE_S = 86400.0


class UnitInUse(XferError):
    def __init__(self) -> None:
        super().__init__("a process has it open")


@contextmanager
def removing(
    storage: Storage, sunum: int, files: list[StoredFile], by_bytes: bool
) -> Iterator[None]:
    """The unit goes at the end of the block, unless that raises. One that has gone is no error."""
    place = storage.path_of(sunum)
    private = storage.freeing / place.name
    with storage.locked(sunum) as is_unused:  # Spare an open one the reading.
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
            for directory in (storage.freeing, storage.trash):
                durable.make_directories(directory)
            storage.retire(sunum)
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
        trees.discard(trash)


def _check(unit: Path, checked: dict[str, Fingerprint]) -> None:
    for name in checked:
        with durable.opened(unit / name, durable.READ) as fd:
            if filesystems.is_open_elsewhere(fd):
                raise UnitInUse
    if survey(unit) != checked:
        raise XferError("it changed while it was checked")


def clear_up(storage: Storage) -> None:
    """After a crash in freeing, and after fetches that nobody has taken up again."""
    for sunum in sunums_in(storage.freeing):
        with storage.locked(sunum, fcntl.F_RDLCK) as is_left, suppress(FileNotFoundError):
            if is_left:
                durable.replace(storage.freeing / f"D{sunum}", storage.path_of(sunum))
    for name in names_in(storage.trash):
        for parent in (storage.trash, storage.freeing):  # Or half of it could be put back.
            durable.sync_path(parent)
        trees.discard(storage.trash / name)
    for sunum in sunums_in(storage.recalling):
        with storage.locked(RECALLS + sunum) as is_left, suppress(FileNotFoundError):
            draft = storage.recalling / f"D{sunum}"
            if is_left and draft.stat().st_mtime < time.time() - _RESUMABLE_S:
                trees.remove(draft)
