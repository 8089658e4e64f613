"""Record which staged files the sink has begun to rename, so that a recovery need not guess.

A staged file that has gone was delivered only if its rename had begun. Where a rename is a link and
an unlink, a staged file that is still there was delivered if the link has moved its ctime.

The journal is never synced, so it holds through a crash of the process but not of the machine.
After a reboot, a file that has gone counts as delivered, and one that is still there does not. A
file that was being copied is the exception: see `copy_for_permissions.py`.
"""

import os
import struct
from collections.abc import Sequence
from contextlib import suppress

from xfer.fs import durable, filesystems, linux
from xfer.fs.durable import READ
from xfer.sink.stores.directory.inbox import Inbox

_FILE, _DRAFT = b"progress", b"progress.draft"
# Each file has one slot. Any value but these three is the file's ctime before it was linked.
_SLOT = struct.Struct("q")
_UNTOUCHED, _BEGUN, _COPIED = 0, 1, 2


class RenameJournal:
    """The journal in one staging directory."""

    def __init__(self, staging_fd: int, files: int) -> None:
        """Read the journal. If it has been removed, no rename counts as begun."""
        self._staging_fd, self._slots = staging_fd, bytearray(files * _SLOT.size)
        self._file: durable.Descriptor | None = None
        with suppress(FileNotFoundError), durable.opened(_FILE, READ, dir_fd=staging_fd) as fd:
            durable.read_at(fd, memoryview(self._slots), 0)

    def has_begun(self, index: int) -> bool:
        return self._slot(index) != _UNTOUCHED

    def is_still_staged(self, index: int, staged: tuple[int, bytes]) -> bool:
        """False once the file is linked or copied into place, even if its staged name remains."""
        slot = self._slot(index)
        if slot == _COPIED or not exists(staged):
            return False
        return slot in (_UNTOUCHED, _BEGUN) or slot == linux.fresh_ctime_ns(*staged)

    def was_copied(self, index: int) -> bool:
        return self._slot(index) == _COPIED

    def note_copied(self, index: int) -> None:
        """Note that a copy of that file has been renamed into place."""
        self.begin([index], _COPIED)

    def begin(self, indexes: Sequence[int], ctime_ns: int = _BEGUN) -> None:
        """Note that these files are about to be renamed. The indexes must be in rising order."""
        for index in indexes:
            _SLOT.pack_into(self._slots, index * _SLOT.size, ctime_ns)
        if self._file is None:
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
            self._file = durable.Descriptor(os.open(_FILE, flags, 0o600, dir_fd=self._staging_fd))
        start, end = indexes[0] * _SLOT.size, (indexes[-1] + 1) * _SLOT.size
        durable.write_at(self._file.fd, memoryview(self._slots)[start:end], start)

    def undo(self, indexes: Sequence[int]) -> None:
        """Note that the rename of these files has failed, and that none of them is visible."""
        self.begin(indexes, _UNTOUCHED)

    def _slot(self, index: int) -> int:
        return int(_SLOT.unpack_from(self._slots, index * _SLOT.size)[0])


def exists(place: tuple[int, bytes]) -> bool:
    with suppress(FileNotFoundError):
        os.lstat(place[1], dir_fd=place[0])
        return True
    return False


def prepare(inbox: Inbox, staging_fd: int, files: int) -> None:
    """Make the journal. Call this before the intent is written, so a full disk stops no rename.

    The inbox's first journal is made under another name, to find out how its disk renames.
    """
    is_first = inbox.renames_by_link is None
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
    with durable.opened(_DRAFT if is_first else _FILE, flags, 0o600, staging_fd) as fd:
        durable.write_at(fd, bytes(files * _SLOT.size), 0)
    if is_first:
        is_renamed = filesystems.rename_no_replace(staging_fd, _DRAFT, staging_fd, _FILE)
        inbox.renames_by_link = not is_renamed
        if inbox.renames_by_link:
            durable.take_away(staging_fd, _DRAFT, _FILE)
