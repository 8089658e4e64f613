"""What each kind of file system can do, and which of its answers can be trusted.

This is the only module that tells file systems apart. One that is not listed gets none of the
guarantees. Support for attributes, reflinks and preallocation also depends on mount options, so
callers find that out by making the call.
"""

import time

from msgspec import Struct
from msgspec.structs import replace

from xfer.fs import linux


class FileSystem(Struct, frozen=True, kw_only=True):
    """The guarantees that one kind of file system gives."""

    name: str
    # Every writer goes through this kernel, so a granted lease proves that the file has no writer.
    sees_all_writers: bool = False
    # A lease is refused only if the file has a writer. NFS and SMB servers have other reasons too.
    refuses_only_for_writers: bool = False
    # Other machines may write here, and this one learns of their writes late.
    is_shared: bool = False
    # `flock` excludes every process that can reach the file, on whichever machine.
    locks_everywhere: bool = False
    # `syncfs` flushes this file system. Network and FUSE file systems may ignore that call.
    heeds_syncfs: bool = False
    # A file with fewer blocks than its size needs has holes, and SEEK_DATA finds them quickly and
    # correctly. ZFS fails both tests: it counts compressed blocks, and syncs before it answers.
    finds_holes: bool = False
    # Once the file has been seen to have no writer, a write through any later memory mapping
    # updates its times.
    stamps_mapped_writes: bool = False
    # Changes to one file's names reach the disk in order, so a crash cannot keep only the later.
    keeps_order: bool = False
    # RENAME_NOREPLACE is obeyed if it is accepted. Some FUSE file systems have overwritten anyway.
    heeds_rename_flags: bool = False


_LOCAL = FileSystem(
    name="",
    sees_all_writers=True,
    refuses_only_for_writers=True,
    locks_everywhere=True,
    heeds_rename_flags=True,
)
_NATIVE = replace(_LOCAL, heeds_syncfs=True, finds_holes=True, stamps_mapped_writes=True)
EXT4 = replace(_NATIVE, name="ext4", keeps_order=True)
FUSE = FileSystem(name="FUSE", refuses_only_for_writers=True, is_shared=True)
UNKNOWN = FileSystem(name="a file system that xfer does not know")

# The keys are the magic numbers that statfs returns.
_KNOWN = {
    0xEF53: EXT4,  # Also ext2 and ext3.
    0x58465342: replace(_NATIVE, name="XFS", keeps_order=True),
    0x9123683E: replace(_NATIVE, name="btrfs"),
    0x01021994: replace(_NATIVE, name="tmpfs", stamps_mapped_writes=False),
    0x2FC12FC1: replace(_LOCAL, name="ZFS", keeps_order=True),
    0xF2F52010: replace(_LOCAL, name="F2FS"),
    0x4D44: replace(_LOCAL, name="FAT"),
    0x2011BAB0: replace(_LOCAL, name="exFAT"),
    # On overlayfs, a lease misses a writer that has mapped a file and closed it, because the
    # mapping refers only to the layer below.
    0x794C7630: replace(_LOCAL, name="overlayfs", sees_all_writers=False, locks_everywhere=False),
    0x65735546: FUSE,
    0x6969: FileSystem(name="NFS", is_shared=True, keeps_order=True),
    0xFF534D42: FileSystem(name="SMB", is_shared=True),
    0xFE534D42: FileSystem(name="SMB", is_shared=True),
    0x00C36400: FileSystem(name="CephFS", is_shared=True),
    0x0BD00BD0: FileSystem(name="Lustre", refuses_only_for_writers=True, is_shared=True),
    0x47504653: FileSystem(name="GPFS", refuses_only_for_writers=True, is_shared=True),
}

# On a network mount statfs waits for the server, so its answers are cached by mount id.
_shared: dict[int, tuple[FileSystem, float]] = {}
_REMEMBERED_S = 10.0


def of(fd: int) -> FileSystem:
    """Return the kind of file system that the descriptor is on."""
    if _shared:
        system, until_s = _shared.get(linux.mount_id(fd), (UNKNOWN, 0.0))
        if time.monotonic() < until_s:
            return system
    system = _KNOWN.get(linux.file_system_type(fd), UNKNOWN)
    if system.is_shared and (mount := linux.mount_id(fd)):
        _shared[mount] = system, time.monotonic() + _REMEMBERED_S
    return system


def rename_no_replace(old_dir: int | None, old: bytes, new_dir: int, new: bytes) -> bool:
    """Rename with RENAME_NOREPLACE. Do nothing and return False if it is missing or untrusted."""
    return of(new_dir).heeds_rename_flags and linux.rename_no_replace(old_dir, old, new_dir, new)


def keeps_order(fd: int) -> bool:
    return of(fd).keeps_order


def can_syncfs(fd: int) -> bool:
    """Whether `syncfs` both flushes this file system and reports its errors."""
    return linux.syncfs_reports_errors() and of(fd).heeds_syncfs


def has_writer(fd: int) -> bool | None:
    """Whether the file is open for writing, or None if not even a local writer could be seen.

    False does not rule out a writer on another machine. This may leave a lease on the descriptor,
    which blocks new writers, so close the descriptor soon.
    """
    is_granted = linux.take_read_lease(fd)
    if is_granted is False and not of(fd).refuses_only_for_writers:
        return None
    return None if is_granted is None else not is_granted


def watch_for_writers(fd: int) -> bool | None:
    """Try to prove that the file has no writer, and keep a lease that detects a new one.

    True is the proof, and `linux.writer_came` then reports a new writer. False means that a writer
    has the file open, and None that this cannot be known. The lease blocks new writers, so close
    the descriptor soon.
    """
    is_written = has_writer(fd)
    if is_written is None:
        return None
    return False if is_written else of(fd).sees_all_writers or None


def is_open_elsewhere(fd: int) -> bool:
    """Whether the file is known to be open through another descriptor or a mapping."""
    return linux.is_write_lease_refused(fd) and of(fd).refuses_only_for_writers
