"""Mount real file systems of a chosen size, and fill them."""

import errno
import os
import subprocess
import tempfile
from pathlib import Path


def mount(directory: Path, size: int) -> str | None:
    """Mount a new file system. Return its kind, or None if this user cannot mount one.

    Its image file is unlinked, so unmounting leaves nothing behind.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix="xfer-disk-") as image:
        image.truncate(size)
        if succeeds("mkfs.ext4", "-q", "-b4096", "-m0", image.name) and succeeds(
            "mount", "-o", "loop,noinit_itable", image.name, directory
        ):
            (directory / "lost+found").rmdir()
            return "ext4"
    is_mounted = succeeds("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", directory)
    return "tmpfs" if is_mounted else None


def mount_new(directory: Path, size: int, kind: str, *options: str) -> bool:
    """Make a file system with `mkfs.KIND OPTIONS`, and mount it. False if that cannot be done."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix="xfer-disk-") as image:
        image.truncate(size)
        return succeeds(f"mkfs.{kind}", "-q", *options, image.name) and succeeds(
            "mount", "-o", "loop", image.name, directory
        )


def mount_as_network(backing: Path, directory: Path) -> bool:
    """Mount a stand-in for a network file system. A write in `backing` acts as another client's.

    As on NFS, a lease there sees only this client, and there are no rename flags or extended
    attributes.
    """
    for each in (backing, directory):
        each.mkdir(parents=True, exist_ok=True)
    command = ("bindfs", "--xattr-none", backing, directory)
    # FUSE 2 needs this option to mount over files, and FUSE 3 does not have it.
    return succeeds(*command) or succeeds(*command, "-o", "nonempty")


def unmount(directory: Path) -> None:
    subprocess.run(["umount", "--lazy", directory], check=True)


def succeeds(*command: str | Path) -> bool:
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


class Ballast:
    """An unnamed file that takes up the free space of a small disk."""

    def __init__(self, directory: Path) -> None:
        self._fd = os.open(directory, os.O_TMPFILE | os.O_WRONLY)

    def fill(self, but_bytes: int = 0) -> None:
        for step in (16 << 20, 1 << 20, 64 << 10, 4096):
            while self._grow(step):
                pass
        os.ftruncate(self._fd, max(0, os.fstat(self._fd).st_size - but_bytes))

    def close(self) -> None:
        os.close(self._fd)

    def __enter__(self) -> "Ballast":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _grow(self, step: int) -> bool:
        try:
            os.posix_fallocate(self._fd, os.fstat(self._fd).st_size, step)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            return False
        return True
