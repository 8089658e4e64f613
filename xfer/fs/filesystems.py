"""What each kind of file system can do, and which of its answers can be trusted.

This is the only place that tells file systems apart. One that is not listed is trusted with
nothing. Whether attributes, reflinks or reservations can be had depends on mount options too, so
that is found out by making the call.
"""

import time

from msgspec import Struct
from msgspec.structs import replace

from xfer.fs import linux


class FileSystem(Struct, frozen=True, kw_only=True):
    name: str
    # Every writer goes through this kernel, so a lease that is granted proves that there is none.
    sees_all_writers: bool = False
    # A lease is refused only because of a writer. NFS and SMB also refuse at the server's whim.
    refuses_only_for_writers: bool = False
    # Other machines may write here, and this one learns of their writes late.
    is_shared: bool = False
    # `flock` excludes every process that can reach the file, on whichever machine.
    locks_everywhere: bool = False
    # `syncfs` flushes it. Network and FUSE file systems may ignore that call.
    heeds_syncfs: bool = False
    # A file with fewer blocks than bytes has holes, and SEEK_DATA finds them at once and rightly.
    # ZFS counts compressed blocks, and syncs before it answers.
    finds_holes: bool = False
    # A write through a mapping that was made after the file was closed moves its times.
    stamps_mapped_writes: bool = False
    # Of two changes to one file's names, a crash never keeps the later and drops the earlier.
    keeps_order: bool = False
    # If it accepts RENAME_NOREPLACE, it heeds it. Some FUSE file systems have overwritten anyway.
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

# By the number that statfs gives.
_KNOWN = {
    0xEF53: EXT4,  # Also ext2 and ext3.
    0x58465342: replace(_NATIVE, name="XFS", keeps_order=True),
    0x9123683E: replace(_NATIVE, name="btrfs"),
    0x01021994: replace(_NATIVE, name="tmpfs", stamps_mapped_writes=False),
    0x2FC12FC1: replace(_LOCAL, name="ZFS", keeps_order=True),
    0xF2F52010: replace(_LOCAL, name="F2FS"),
    0x4D44: replace(_LOCAL, name="FAT"),
    0x2011BAB0: replace(_LOCAL, name="exFAT"),
    # A writer that has mapped a file and closed it holds only the layer below.
    0x794C7630: FileSystem(
        name="overlayfs", refuses_only_for_writers=True, heeds_rename_flags=True
    ),
    0x65735546: FUSE,
    0x6969: FileSystem(name="NFS", is_shared=True, keeps_order=True),
    0xFF534D42: FileSystem(name="SMB", is_shared=True),
    0xFE534D42: FileSystem(name="SMB", is_shared=True),
    0x00C36400: FileSystem(name="CephFS", is_shared=True),
    0x0BD00BD0: FileSystem(name="Lustre", refuses_only_for_writers=True, is_shared=True),
    0x47504653: FileSystem(name="GPFS", refuses_only_for_writers=True, is_shared=True),
}

# On a network mount statfs waits for the server, so its answer is remembered, by mount id.
_shared: dict[int, tuple[FileSystem, float]] = {}
_REMEMBERED_S = 10.0


def of(fd: int) -> FileSystem:
    if _shared:
        system, until_s = _shared.get(linux.mount_id(fd), (UNKNOWN, 0.0))
        if time.monotonic() < until_s:
            return system
    system = _KNOWN.get(linux.file_system_type(fd), UNKNOWN)
    if system.is_shared and (mount := linux.mount_id(fd)):
        _shared[mount] = system, time.monotonic() + _REMEMBERED_S
    return system


def rename_no_replace(old_dir: int | None, old: bytes, new_dir: int, new: bytes) -> bool:
    """False, with nothing done, if that cannot be had or trusted there."""
    return of(new_dir).heeds_rename_flags and linux.rename_no_replace(old_dir, old, new_dir, new)


def keeps_order(fd: int) -> bool:
    return of(fd).keeps_order


def can_syncfs(fd: int) -> bool:
    """Whether `syncfs` both flushes this file system and reports its errors."""
    return linux.syncfs_reports_errors() and of(fd).heeds_syncfs


def has_writer(fd: int) -> bool | None:
    """True if a writer is known to have the file open. None if not even this machine's would be.

    This may leave a lease on the descriptor, for which a new writer would wait: so close it soon.
    """
    is_granted = linux.take_read_lease(fd)
    if is_granted is False and not of(fd).refuses_only_for_writers:
        return None
    return None if is_granted is None else not is_granted


def watch_for_writers(fd: int) -> bool | None:
    """True proves that the file has no writer, and `linux.writer_came` then tells of a new one.

    False means that a writer has it open, and None that there is no telling. Close it soon.
    """
    is_written = has_writer(fd)
    if is_written is None:
        return None
    return False if is_written else of(fd).sees_all_writers or None


def is_open_elsewhere(fd: int) -> bool:
    """Whether another descriptor or a mapping is known to have the file."""
    return linux.is_write_lease_refused(fd) and of(fd).refuses_only_for_writers
