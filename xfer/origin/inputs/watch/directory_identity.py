"""Tell a watched directory that was mounted again from one that only stands in its place."""

import os

from msgspec import Struct

from xfer.fs import durable, linux
from xfer.fs.paths import lies_in
from xfer.origin.originals import ancestors


class DirectoryIdentity(Struct, frozen=True):
    """Which directory was found at a watched path."""

    device: int
    inode: int
    mount: int  # The kernel's mount id, if it gives one. Each new mount has another.
    mount_point: bytes


def identify(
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
