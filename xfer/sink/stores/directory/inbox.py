"""An inbox on disk, and the only way into it: by descriptor, one directory at a time.

No path can leave the inbox, pass through a symlink, or reach its staging directory.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from msgspec import Struct

from xfer.base.errors import XferError, show
from xfer.base.worker_lanes import Lane, LaneKind
from xfer.formats.packet.manifest import Header
from xfer.fs import durable, paths, walk_by_descriptor
from xfer.fs.durable import SyncBarrier
from xfer.fs.paths import MARKER, STAGING
from xfer.fs.walk_by_descriptor import SUBDIRECTORY

# The name of a file in `.xfer/`. It stands for that setting in an inbox with no [[inbox]] table.
ATTRIBUTES_OPTIONAL = "attributes-optional"
_LOG_MARGIN_BYTES = 4 << 20
_LEVELS_HELD = 16  # An `InboxTree` keeps this many directories open, besides its root.


class NoRoom(OSError):
    """This many bytes do not fit. Whether they fit later can be tested without any payload."""

    def __init__(self, size: int, code: int = errno.ENOSPC, is_past_quota: bool = False) -> None:
        super().__init__(code, os.strerror(code))
        self.size = size
        self.is_past_quota = is_past_quota  # The disk shows the room, and will not reserve it.


class InboxMissing(XferError):
    def __init__(self, inbox: Path) -> None:
        super().__init__(
            f"{show(inbox)} has lost its .xfer directory, so nothing is delivered there. "
            "If it is a mount point, mount it again. To use it as it is, make that directory."
        )


class OpenInbox(Struct):
    """The descriptors of an inbox, and the marker that identifies it."""

    root: int
    staging: int  # This node's staging area under `.xfer/`, which holds the staging directories.
    marker: str


class Inbox:
    """An inbox's place and settings. Workers use it, and it holds no descriptor itself."""

    def __init__(
        self, path: Path, node: str, home: Path | None = None, conflict: str = "keep"
    ) -> None:
        self.conflict = conflict
        self.attributes = "required"
        self.stages: tuple[str, ...] = ()  # The names of the stages that its delivered files pass.
        self.renames_by_link: bool | None = None  # Unknown until its first commit.
        # Directories that staged shipments may be about to make.
        self.lately_staged: set[bytes] = set()
        self.path = Path(os.path.realpath(path))
        self.staging = self.path / STAGING.decode() / f"{node}.staging"
        self._root, self._marks = bytes(self.path), bytes(self.staging.parent)
        self._inside = bytes(self.staging.relative_to(self.path))
        self._is_new = self._is_synced = False
        self.lane_key = self._root
        # The device and inode of its directory, and of those above it on that device.
        self._lineage: list[tuple[int, int]] = []
        self._home_device = home.stat().st_dev if home else None
        inside = home is not None and home.is_relative_to(self.path)
        # If the node's home lies in the inbox, no sender may write there.
        self.barred = bytes(home.relative_to(self.path)).lower() if home and inside else None

    def create(self) -> None:
        """Make the inbox. If this fails, each later use of the inbox tries again."""
        self._is_new = True
        with self.opened():
            found = [os.stat(directory) for directory in (self.path, *self.path.parents)]
        self._lineage = [(s.st_dev, s.st_ino) for s in found if s.st_dev == found[0].st_dev]

    def lies_in(self, other: "Inbox") -> bool:
        """Whether the other inbox can deliver into this one. It is known once both are created."""
        return bool(other._lineage) and other._lineage[0] in self._lineage

    @contextmanager
    def opened(self) -> Iterator[OpenInbox]:
        """Open the inbox by its path each time, so that a lost mount is noticed."""
        if self._is_new:
            durable.make_directories(self.staging.parent)
            self._is_new = False
        if not os.path.isdir(self._marks):
            raise InboxMissing(self.path)
        marker = paths.marker_of(self._root) or self._make_marker()
        with durable.opened(self._root, durable.DIRECTORY) as root:
            if not (self._is_synced and os.access(self._inside, os.F_OK, dir_fd=root)):
                self._is_synced = False
                durable.make_directories(self.staging, 0o700)
                self._is_synced = True
            with durable.opened(self._inside, SUBDIRECTORY, dir_fd=root) as staging:
                yield OpenInbox(root, staging, marker)

    def lane(self, kind: LaneKind) -> Lane:
        """This inbox's lane of that kind. Only inboxes that overlap it share that lane."""
        return kind, self.lane_key

    def room(self, fd: int) -> int | None:
        """The bytes that may still be written to that descriptor's disk, if the disk says.

        A margin is kept on a disk that also holds the log, so that the log can say why we wait.
        """
        disk = os.fstatvfs(fd)
        margin = _LOG_MARGIN_BYTES if self._home_device == os.fstat(fd).st_dev else 0
        free = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
        return free * disk.f_frsize - margin if disk.f_blocks else None

    def check_room(self, fd: int, size: int) -> None:
        room = self.room(fd)
        if room is not None and room < size:
            raise NoRoom(size)

    def may_drop_attributes(self) -> bool:
        flag_file = self.staging.with_name(ATTRIBUTES_OPTIONAL)
        return self.attributes == "optional" or os.path.exists(flag_file)

    def discard(self, dir_name: str) -> None:
        with self.opened() as opened:
            remove_from_staging(opened, dir_name)

    def _make_marker(self) -> str:
        file = self.staging.parent / MARKER.decode()
        with suppress(FileExistsError):
            durable.write_file(file, f"{os.urandom(12).hex()}\n".encode(), replace=False)
        marker = paths.marker_of(self._root)
        if not marker:
            raise XferError(f"{show(file)} is empty or unreadable. Delete it.")
        return marker


def remove_from_staging(opened: OpenInbox, dir_name: str) -> None:
    walk_by_descriptor.remove(opened.staging, os.fsencode(dir_name))


def remove_staging(staging: Path) -> None:
    """Remove the staging area of a node that is gone for good. Nothing in it has a receipt."""
    with durable.opened(staging.parent, SUBDIRECTORY) as marks:
        walk_by_descriptor.remove(marks, os.fsencode(staging.name))


def _names_in(directory: bytes) -> list[bytes]:
    return directory.split(b"/") if directory else []


class _Level(Struct):
    name: bytes
    fd: int  # -1 once it has been closed, because the tree has gone far below it.
    mode_to_restore: int | None = None
    listed: frozenset[str] = frozenset()

    def holds(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.fd, follow_symlinks=False)


class InboxTree:
    """Walks an inbox by descriptor, and keeps the directories of the last path open.

    Each directory that it enters is added to the barrier, if it has one.
    """

    def __init__(self, inbox: Inbox, opened: OpenInbox, barrier: SyncBarrier | None = None) -> None:
        self.inbox, self._barred, self._barrier = inbox, inbox.barred, barrier
        self._levels = [_Level(b"", os.dup(opened.root))]
        self._device = os.fstat(opened.root).st_dev
        self._entered: bytes | None = None
        self._probed: tuple[bytes, bytes | None] | None = None
        self._made: list[bytes] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._leave_to(0)

    def parent_of(self, path: bytes, making: Header | None = None) -> tuple[int, bytes]:
        """The path's directory and name. With `making`, the directory is made, and writable."""
        self.check(path)
        directory, _, name = path.rpartition(b"/")
        if directory != self._entered:
            self.enter(directory, making)
        return self._levels[-1].fd, name

    def probe(self, path: bytes) -> int | None:
        """The path's directory, if it exists. Raises if the path could not be delivered to."""
        self.check(path)
        directory = path.rpartition(b"/")[0]
        if self._probed == (directory, self._entered):
            return self._levels[-1].fd if self._entered == directory else None
        self.enter(b"", None)
        self._entered, found = None, True
        for name in _names_in(directory):
            self.check_spelling(name)
            try:
                self._descend(name, None)
            except FileNotFoundError:
                found = False
                break
        fd, self._entered = self._levels[-1].fd, self._path()
        if os.fstatvfs(fd).f_flag & os.ST_RDONLY:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        if not (self._is_ours(os.fstat(fd)) or os.access(".", os.W_OK | os.X_OK, dir_fd=fd)):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        self._probed = (directory, self._entered)
        return fd if found else None

    def first_missing(self, directory: bytes) -> bytes:
        """The outermost missing directory on the way to this one, or b"" if none is missing."""
        try:
            self.check(directory)
            self.enter(directory, None)
        except FileNotFoundError:
            return b"/".join(directory.split(b"/")[: len(self._levels)])
        except (OSError, XferError):
            return b""
        return b""

    def leave(self) -> None:
        """Go back to the root, so that the barrier has every directory entered so far."""
        self._entered = None
        self._leave_to(1)
        if self._barrier:
            self._barrier.add(self._levels[0].fd)

    def check(self, path: bytes) -> None:
        paths.check_path(path)
        if self._barred and (self._barred == b"." or paths.lies_in(path.lower(), self._barred)):
            raise XferError("the path leads into the sink's own home")

    def enter(self, directory: bytes, making: Header | None) -> int:
        names = _names_in(directory)
        self._entered, depth = None, 0
        for level, name in zip(self._levels[1:], names, strict=False):
            if level.name != name:
                break
            depth += 1
        if self._levels[depth].fd < 0:
            depth = 0
        self._leave_to(depth + 1)
        for name in names[depth:]:
            self._descend(name, making)
        if making:
            self._grant(stat.S_IRWXU)
        self._entered = directory
        return self._levels[-1].fd

    def check_spelling(self, name: bytes) -> None:
        """Raise if, in the directory last entered, the name leads to an entry spelt otherwise.

        The directory is listed only if the name also exists in another case. Inode numbers cannot
        tell, because FUSE and SMB may give one file a different number for each spelling.
        """
        level, text = self._levels[-1], os.fsdecode(name)
        other = text.swapcase()
        if other == text or text in level.listed:
            return
        if level.holds(other):
            level.listed = frozenset(os.listdir(level.fd))
            if text not in level.listed and level.holds(text):
                reason = f"that disk ignores case, and holds {show(name)} in another spelling"
                raise XferError(f"{reason}; rename it")

    def take_made(self) -> list[bytes]:
        """The directories made since the last call."""
        made, self._made = self._made, []
        return made

    def keep_mode(self) -> None:
        """Do not restore the mode of the directory last entered, which has just been set."""
        self._levels[-1].mode_to_restore, self._entered = None, None

    def _path(self) -> bytes:
        return b"/".join([level.name for level in self._levels[1:]])

    def _descend(self, name: bytes, making: Header | None) -> None:
        parent = self._levels[-1].fd
        if making:
            self._grant(stat.S_IXUSR)
            self.check_spelling(name)
        try:
            fd = os.open(name, SUBDIRECTORY, dir_fd=parent)
        except FileNotFoundError:
            if making is None:
                raise
            self._grant(stat.S_IRWXU)
            with suppress(FileExistsError):
                os.mkdir(name, making.mode_at(len(self._levels)), dir_fd=parent)
                self._made.append(os.path.join(self._path(), name))
            fd = os.open(name, SUBDIRECTORY, dir_fd=parent)
        except NotADirectoryError:
            reason = f"{show(name)} is a file or symlink there, not a directory; move it away"
            raise XferError(reason) from None
        if os.fstat(fd).st_dev != self._device:
            os.close(fd)
            raise XferError(f"{show(name)} is another file system there; give it its own inbox")
        self._levels.append(_Level(name, fd))
        if len(self._levels) > _LEVELS_HELD + 1:
            self._close(self._levels[-_LEVELS_HELD - 1])

    def _grant(self, bits: int) -> None:
        """Add mode bits for a while, so that a read-only directory still receives files.

        The mode of the inbox itself is left as the operator set it.
        """
        level = self._levels[-1]
        status = os.fstat(level.fd)
        if self._is_ours(status) and status.st_mode & bits != bits:
            os.fchmod(level.fd, status.st_mode | bits)
            level.mode_to_restore = level.mode_to_restore or status.st_mode

    def _is_ours(self, status: os.stat_result) -> bool:
        return status.st_uid == os.geteuid() and len(self._levels) > 1

    def _leave_to(self, depth: int) -> None:
        while len(self._levels) > depth:
            self._close(self._levels.pop())

    def _close(self, level: _Level) -> None:
        fd, level.fd = level.fd, -1
        if fd < 0:
            return
        try:
            if level.mode_to_restore is not None:
                os.fchmod(fd, level.mode_to_restore)
            if self._barrier:
                self._barrier.add(fd)
        finally:
            os.close(fd)
