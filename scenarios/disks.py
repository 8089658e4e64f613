"""Real file systems of a chosen size, and a way to fill them."""

import errno
import os
import subprocess
import tempfile
from pathlib import Path


def mount(directory: Path, size: int) -> str | None:
    """Returns the kind of file system, or None if this user can mount none.

    Its image has no name, so unmounting leaves nothing behind.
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
    """Mount a stand-in for a network file system. Writing in `backing` stands for another client.

    As on NFS, a lease there knows only this client, and there are no rename flags or attributes.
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
    """Takes up the free space of a small disk, in a file with no name."""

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
