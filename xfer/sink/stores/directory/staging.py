"""Make staging directories under `.xfer/`, and write a shipment of small files into one.

A shipment is staged when it is verified and lies in its own staging directory. Nothing of it is
visible in the inbox until it is committed.
"""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from bus.names import id_of, is_shipment, owner
from xfer.base.errors import XferError, cause
from xfer.formats.events import Planned
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Entry, Header
from xfer.fs import durable, walk_by_descriptor
from xfer.fs.durable import SyncBarrier
from xfer.fs.paths import Fingerprint, check_path
from xfer.fs.walk_by_descriptor import SUBDIRECTORY
from xfer.sink.stores.directory import file_writer, inherit_permissions, subtree_staging
from xfer.sink.stores.directory.file_writer import FileRefused
from xfer.sink.stores.directory.inbox import Inbox, InboxTree, OpenInbox, remove_from_staging
from xfer.sink.stores.directory.inherit_permissions import Place
from xfer.sink.stores.directory.subtree_staging import Subtree

# These errors mean that something in a staging directory has gone, or is of the wrong kind.
MISPLACED = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class StagingSpoilt(XferError):
    """What was staged cannot be trusted, and must come again from its start."""


class Staged(Struct, eq=False):
    """A whole shipment, verified and ready to be published."""

    dir_name: str
    header: Header  # The header and the manifest are those of its last packet.
    manifest: bytes
    entries: list[Entry]
    # Opened on its staging directory. None if it was only compared.
    barrier: SyncBarrier | None = None
    refusals: dict[int, str] = {}
    # If it was only compared: the fingerprints of the inbox's files that were found equal.
    matches: dict[int, Fingerprint] | None = None
    # For a set: the fingerprints of the files that were only compared, and those then confirmed.
    seen: dict[int, Fingerprint] = {}
    had: set[int] = set()
    steps: int = 0  # Rises while a worker commits the set.
    subtrees: list[Subtree] = []  # Each is staged under the name of its first file.
    has_journal: bool = False  # Whether its rename journal can be trusted.

    def names(self) -> list[bytes]:
        """The path of each entry within the staging directory."""
        names = list(map(staged_name, range(len(self.entries))))
        for subtree in self.subtrees:
            root, start = names[subtree.indexes[0]], len(subtree.top)
            for index in subtree.indexes:
                names[index] = root + self.entries[index].path[start:]
        return names


def directory_name(shipment: str) -> str:
    return f"{owner(shipment)}.{id_of(shipment)}"


def directory_for(plan: Planned) -> str:
    """A shipment that resumes another of its own origin takes over that one's staging directory."""
    earlier = plan.resumes
    is_own = earlier and is_shipment(earlier) and owner(earlier) == owner(plan.shipment)
    return directory_name(earlier if is_own and plan.packets > 1 else plan.shipment)


def staged_name(index: int) -> bytes:
    # Padded, because ext4 searches a directory block name by name, and short names crowd it.
    return b"%032d" % index


def open_directory(inbox: Inbox, dir_name: str, path: bytes, expected: int = 0) -> SyncBarrier:
    """Open or make a staging directory. `path` is where its first file goes, if that is known."""
    with inbox.opened() as opened:
        if not os.access(dir_name, os.F_OK, dir_fd=opened.staging):
            inherit_permissions.make_staging_directory(inbox, opened, dir_name, path)
        try:
            os.mkdir(dir_name, dir_fd=opened.staging)
        except FileExistsError:
            if not stat.S_ISDIR(os.lstat(dir_name, dir_fd=opened.staging).st_mode):
                remove_from_staging(opened, dir_name)
                os.mkdir(dir_name, dir_fd=opened.staging)
        with durable.opened(dir_name.encode(), SUBDIRECTORY, dir_fd=opened.staging) as fd:
            return SyncBarrier(fd, expected)


def clear_strays(directory: int, is_expected: Callable[[str, int], bool]) -> None:
    """Remove what others have put in a staging directory. The test gets each name and its mode."""
    for name in os.listdir(directory):
        with suppress(FileNotFoundError):
            if not is_expected(name, os.lstat(name, dir_fd=directory).st_mode):
                walk_by_descriptor.remove(directory, os.fsencode(name))


def write_small_files(inbox: Inbox, packet: Packet) -> Staged:
    entries, payloads = packet.verify()
    dir_name = directory_name(packet.header.shipment)
    staged = Staged(dir_name, packet.header, packet.manifest.text, entries)
    with inbox.opened() as opened:
        remove_from_staging(opened, dir_name)
        size = sum([entry.length for entry in entries if not entry.holes])
        inbox.check_room(opened.staging, size)
        if len(entries) > 1:
            with InboxTree(inbox, opened) as tree:
                paths = subtree_staging.nestable(entries)
                staged.subtrees = subtree_staging.find(tree, paths, inbox.lately_staged)
        if staged.subtrees:
            with suppress(OSError, XferError):
                return _write(inbox, opened, staged, payloads)
            staged.subtrees = []  # Without subtrees, a fault refuses only the one file.
        return _write(inbox, opened, staged, payloads)


def _write(inbox: Inbox, opened: OpenInbox, staged: Staged, payloads: list[memoryview]) -> Staged:
    dir_name = staged.dir_name
    os.mkdir(dir_name, dir_fd=opened.staging)
    try:
        with durable.opened(dir_name.encode(), durable.DIRECTORY, dir_fd=opened.staging) as fd:
            staged.barrier = barrier = SyncBarrier(fd, len(staged.entries))
        made = [name for each in staged.subtrees for name in _make(staged, each, barrier.fd)]
        for index, name in enumerate(staged.names()):
            try:
                entry, payload = staged.entries[index], payloads[index]
                write_entry(inbox, barrier, (barrier.fd, name), entry, payload)
            except (OSError, FileRefused) as error:
                if staged.subtrees or not file_writer.is_refusal(error):
                    raise
                staged.refusals[index] = cause(error)
        for name in made:
            with durable.opened(name, durable.DIRECTORY, dir_fd=barrier.fd) as fd:
                barrier.add(fd)
        barrier.add(barrier.fd)
    except (OSError, XferError):
        remove_from_staging(opened, dir_name)
        raise
    return staged


def _make(staged: Staged, subtree: Subtree, staging_fd: int) -> list[bytes]:
    """Make a subtree's directories before any symlink, so that no path leads through a symlink."""
    paths = [staged.entries[index].path for index in subtree.indexes]
    for path in paths:
        check_path(path)
    root, made = staged_name(subtree.indexes[0]), []
    for directory in subtree_staging.directories_of(subtree.top, paths):
        made.append(root + directory[len(subtree.top) :])
        os.mkdir(made[-1], staged.header.mode_at(directory.count(b"/") + 1), dir_fd=staging_fd)
    return made


def write_entry(
    inbox: Inbox | None, barrier: SyncBarrier, place: Place, entry: Entry, payload: memoryview
) -> None:
    """Make a file or symlink. The inbox's settings may allow attributes to be dropped."""
    directory, name = place
    if entry.kind == "file":
        fd = os.open(name, file_writer.CREATE, 0o600, dir_fd=directory)
        try:
            file_writer.write_payload(fd, entry, payload)
            if entry.holes:
                os.ftruncate(fd, entry.size)
            file_writer.set_metadata(fd, entry, inbox)
            barrier.add(fd)
        finally:
            os.close(fd)
    elif entry.kind == "symlink":
        try:
            os.symlink(payload.tobytes(), name, dir_fd=directory)
        except (ValueError, FileNotFoundError, PermissionError) as error:
            raise FileRefused(f"the symlink cannot be made: {cause(error)}") from None
        os.utime(name, ns=file_writer.times_of(entry), dir_fd=directory, follow_symlinks=False)
