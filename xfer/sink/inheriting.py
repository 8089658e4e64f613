"""Give a staged file what it would have inherited, had it been made in its own directory.

A rename gives a file neither the group nor the ACL of its new directory, and cannot cross into
another mount or project. The group and the ACL are set on the staged file where that is allowed.
Otherwise the file is staged again, in a `.xfer/` inside the directory that it goes to:

1. Copy it there, and sync the copy.
2. Remove the first staged file, and sync that. From now on the copy is the staged file.
3. The caller renames the copy into place, and removes that `.xfer/`.
"""

import os
from contextlib import suppress

from xfer import durable, linux, walking
from xfer.durable import Barrier
from xfer.heritage import Heritage
from xfer.packet.manifest import Entry
from xfer.paths import STAGING
from xfer.sink import writing
from xfer.sink.inbox import Inbox

Place = tuple[int, bytes]  # A directory, and a name in it.


def bestow(wanted: Heritage, had: Heritage, staged: Place, entry: Entry, barrier: Barrier) -> bool:
    """Give a staged file what it would have inherited. False if only a copy can have that."""
    if (wanted.mount, wanted.project) != (had.mount, had.project) or entry.kind != "file":
        return False
    try:
        with writing.opened_to_read(*staged) as fd:
            if wanted.group != had.group:
                os.fchown(fd, -1, os.getegid() if wanted.group is None else wanted.group)
            if wanted.acl != had.acl:
                mode = os.fstat(fd).st_mode
                linux.set_access_acl(fd, wanted.acl)
                os.fchmod(fd, mode)
            barrier.add(fd)
    except OSError:  # For example, this user is not a member of that group.
        return False
    return True


class Annex:
    """The second stage of one file, inside the directory that it goes to."""

    def __init__(self, inbox: Inbox, directory: int, stage: str, index: int) -> None:
        self._inbox, self._directory = inbox, directory
        self._name = os.fsencode(f"{inbox.staging.name}.{stage}.{index}")
        self._fd: durable.Descriptor | None = None

    def find(self) -> Place | None:
        """The copy that an earlier attempt has left, if any."""
        with suppress(FileNotFoundError, NotADirectoryError):
            place = self._open()
            os.lstat(self._name, dir_fd=place[0])
            return place
        return None

    def take(self, staged: Place, entry: Entry) -> Place:
        os.lstat(staged[1], dir_fd=staged[0])  # If that has gone, an earlier copy must be kept.
        with suppress(FileExistsError):
            os.mkdir(STAGING, 0o700, dir_fd=self._directory)
        place = self._open()
        walking.remove(*place)
        try:
            self._copy(staged, place, entry)
            durable.sync(place[0])
            durable.sync(self._directory)
        except BaseException:
            self.clear()
            raise
        os.unlink(staged[1], dir_fd=staged[0])
        durable.sync(staged[0])
        return place

    def clear(self) -> None:
        """Its `.xfer/` stays if it holds anything else, as it does in a nested inbox."""
        with suppress(OSError):
            walking.remove(*self._open())
            self._fd = None
            os.rmdir(STAGING, dir_fd=self._directory)

    def _open(self) -> Place:
        if self._fd is None:
            fd = os.open(STAGING, walking.SUBDIRECTORY, dir_fd=self._directory)
            self._fd = durable.Descriptor(fd)
        return self._fd.fd, self._name

    def _copy(self, staged: Place, copy: Place, entry: Entry) -> None:
        directory, name = copy
        if entry.kind == "symlink":
            os.symlink(os.readlink(staged[1], dir_fd=staged[0]), name, dir_fd=directory)
            os.utime(name, ns=writing.times_of(entry), dir_fd=directory, follow_symlinks=False)
            return
        with (
            writing.opened_to_read(*staged) as source,
            durable.opened(name, writing.CREATE, 0o600, directory) as fd,
        ):
            if not linux.clone(source, fd):
                self._inbox.check_room(fd, 0 if entry.holes else entry.size)
                writing.copy(source, fd, entry)
            writing.set_metadata(fd, entry, self._inbox)
            durable.sync(fd)
