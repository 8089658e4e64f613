"""A watched directory: whether it is available, and which of its files belong to the watch."""

import os
from collections.abc import Collection

from msgspec import Struct

from xfer.base.errors import XferError, cause, show
from xfer.config.model import Config, Watch
from xfer.config.watch_filter import WatchFilter, leaves_unfinished
from xfer.fs import durable, filesystems, linux
from xfer.fs.paths import lies_in
from xfer.origin.inputs.scan import Scanner, Unfinished
from xfer.origin.originals import Original, Root, ancestors


class DirectoryIdentity(Struct, frozen=True):
    """Which directory was found at a watched path."""

    device: int
    inode: int
    mount: int  # The kernel's mount id, if it gives one. Each new mount has another.
    mount_point: bytes


class WatchedDirectory:
    """One watch's view of its directory, under one configuration. Only workers call it."""

    def __init__(
        self, watch: Watch, config: Config, home: bytes, identities: dict[bytes, DirectoryIdentity]
    ) -> None:
        """`identities` has the directory first seen at each watched path, and is added to."""
        self.watch, self.config, self.home, self._identities = watch, config, home, identities
        self.root = Root(watch.dir, b"", contents_only=True, stays=True)
        self.filter = WatchFilter(watch)
        # A file belongs to the deepest watch, and there to the first whose patterns take it.
        self.deeper = {o.dir for o in config.watches if lies_in(o.dir, watch.dir)} - {watch.dir}
        beside = [other for other in config.watches if other.dir == watch.dir]
        self._earlier = [WatchFilter(other) for other in beside[: beside.index(watch)]]
        self._is_last = watch == beside[-1]

    def check(self) -> tuple[bool, bool]:
        """Raise if the directory is unavailable. Return whether its disk is low, and if shared."""
        path = self.watch.dir
        try:
            with durable.opened(path, durable.DIRECTORY) as fd:
                disk, is_shared = os.fstatvfs(fd), filesystems.of(fd).is_shared
                identity = _identify(fd, path, self._identities.get(path))
        except OSError as error:
            raise XferError(f"the watched {show(path)} is unavailable: {cause(error)}") from None
        if identity is None or os.path.realpath(path) != path:
            raise XferError(
                f"the watched {show(path)} is unavailable: another directory has taken its place. "
                "If it is a mount point, mount it again. To watch the new one, run `xfer reload`."
            )
        self._identities[path] = identity
        min_free = self.config.min_free_of(disk.f_blocks * disk.f_frsize)
        return disk.f_bavail * disk.f_frsize < min_free, is_shared

    def walk(self, only: Collection[bytes] | None) -> Scanner:
        """Walk the whole directory, or only these paths."""
        unfinished: Unfinished = "list" if leaves_unfinished(self.watch) else "take"
        return Scanner([self.root], self.home, self._is_pruned, only, on_unfinished=unfinished)

    def owns(self, path: bytes) -> bool:
        return self.filter.takes(path) and not any(other.takes(path) for other in self._earlier)

    def owned(self, found: list[Original]) -> list[Original]:
        if self.filter.takes_all and not self._earlier:
            return found
        return [original for original in found if self.owns(original.path)]

    def excluded(self, found: list[Original]) -> list[Original]:
        """The files that no watch takes. Only a directory's last watch reports them."""
        if self.filter.takes_all or not self._is_last:
            return []
        filters = [self.filter, *self._earlier]
        return [o for o in found if not any(each.takes(o.path) for each in filters)]

    def _is_pruned(self, directory: Original) -> bool:
        return directory.source in self.deeper or bool(self.filter.excludes(directory.path))


def _identify(
    directory: int, path: bytes, known: DirectoryIdentity | None
) -> DirectoryIdentity | None:
    """The directory's identity, or None if it cannot be the one that is known."""
    status = os.fstat(directory)
    numbers = status.st_dev, status.st_ino, linux.mount_id(directory)
    if known and numbers == (known.device, known.inode, known.mount):
        return known
    mount_point = _mount_point(path, numbers[0], numbers[2])
    found = DirectoryIdentity(*numbers, mount_point)
    if known is None or mount_point == path or numbers[:2] == (known.device, known.inode):
        return found
    # A new mount in the same place is accepted. The directory that an unmount uncovers is not:
    # its mount point is further up.
    is_mounted_anew = (found.device, found.mount) != (known.device, known.mount)
    return found if is_mounted_anew and lies_in(mount_point, known.mount_point) else None


def _mount_point(path: bytes, device: int, mount: int) -> bytes:
    """Compares mount ids too, because a bind mount has the same device as its source."""
    for above in ancestors(path):
        try:
            with durable.opened(above, durable.DIRECTORY) as fd:
                is_inside = (os.fstat(fd).st_dev, linux.mount_id(fd)) == (device, mount)
        except PermissionError:
            is_inside = os.stat(above).st_dev == device
        if not is_inside:
            break
        path = above
    return path
