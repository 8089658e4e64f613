"""Put payload and metadata into a staged file."""

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import structs

from xfer.base.errors import XferError, cause
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.formats.packet.manifest import Entry
from xfer.formats.packet.zip_layout import ALIGNED_FROM, PAGE
from xfer.fs import durable, linux, sparse
from xfer.fs.paths import CARRIED_MODE
from xfer.sink.stores.directory.inbox import ATTRIBUTES_OPTIONAL, Inbox, NoRoom

CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL
_ZEROS = bytes(PAGE)
# These errors are the file's fault, so waiting would not help. Any other is the disk's.
_REFUSALS = {errno.EFBIG, errno.ENOTSUP, errno.ENAMETOOLONG, errno.EINVAL}
_WITHOUT_ATTRIBUTES = (
    'To take files without them, set attributes = "optional" in that [[inbox]], '
    f"or make the file .xfer/{ATTRIBUTES_OPTIONAL} in the inbox"
)


class FileRefused(XferError):
    """This file cannot be delivered here, though others can."""


def is_refusal(error: Exception) -> bool:
    is_files_fault = isinstance(error, OSError) and error.errno in _REFUSALS
    return is_files_fault or isinstance(error, FileRefused)


def write_payload(fd: int, entry: Entry, payload: memoryview, is_unwritten: bool = False) -> None:
    """`is_unwritten` says that the entry's range is untouched. If not, `fd` must be readable."""
    if entry.holes and (is_unwritten or _is_zero(fd, entry.offset, entry.length)):
        _write_around_zeros(fd, payload, entry.offset)
    elif entry.length >= ALIGNED_FROM:
        durable.write_large(fd, payload, entry.offset)
    else:
        durable.write_at(fd, payload, entry.offset)


def write_piece(fd: int, entry: Entry, payloads: list[memoryview], is_unwritten: bool) -> None:
    """A piece that comes with no payload is a hole."""
    if payloads:
        write_payload(fd, entry, payloads[0], is_unwritten)
    elif not (is_unwritten or _is_zero(fd, entry.offset, entry.length)):
        durable.write_at(fd, bytes(entry.length), entry.offset)


def copy(source: int, fd: int, entry: Entry) -> None:
    """Fill a new file with the entry's bytes from another file."""
    for offset in range(0, entry.size, PAYLOAD_BYTES):
        copy_part(source, fd, entry, offset=offset, most=PAYLOAD_BYTES)
    os.ftruncate(fd, entry.size)


def copy_part(source: int, fd: int, entry: Entry, offset: int, most: int) -> None:
    """Copy at most `most` of the entry's bytes, into a range that has never been written."""
    entry = structs.replace(entry, offset=offset, length=min(most, entry.size - offset))
    if entry.holes and sparse.is_hole(source, entry.offset, entry.length):
        return
    part = memoryview(bytearray(entry.length))
    if not sparse.read_at(source, part, entry.offset):
        raise OSError(errno.EIO, "the file shrank while it was copied")
    write_payload(fd, entry, part, is_unwritten=True)


def reserve(fd: int, size: int) -> bool:
    """False if the file system cannot reserve. A full quota shows only here, not as free space."""
    before = os.fstat(fd).st_size
    try:
        return linux.reserve(fd, size)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.ftruncate(fd, before)  # A reservation that fails may keep the part that it got.
        raise NoRoom(size - os.fstat(fd).st_blocks * 512, error.errno, is_past_quota=True) from None


@contextmanager
def opened_to_read(directory: int, name: bytes) -> Iterator[int]:
    """Open a file to read, even if it is ours and the mode that it came with forbids that."""
    try:
        fd = os.open(name, durable.READ, dir_fd=directory)
    except PermissionError:
        mode = os.lstat(name, dir_fd=directory).st_mode
        os.chmod(name, mode | stat.S_IRUSR, dir_fd=directory)
        fd = os.open(name, durable.READ, dir_fd=directory)
        os.fchmod(fd, mode)
    try:
        yield fd
    finally:
        os.close(fd)


def unlink_if_there(directory: int, name: bytes) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=directory)


def write_mark(directory: int, name: str | bytes) -> None:
    """Make an empty file, and sync its directory."""
    os.close(os.open(name, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=directory))
    durable.sync(directory)


def set_metadata(fd: int, entry: Entry, inbox: Inbox | None = None) -> None:
    """Set attributes, mode and mtime. The inbox's settings may allow attributes to be dropped."""
    if entry.attributes:
        try:
            if linux.read_attributes(fd) != entry.attributes:
                if not (before := os.fstat(fd).st_mode) & stat.S_IWUSR:
                    os.fchmod(fd, before | stat.S_IWUSR)
                linux.write_attributes(fd, entry.attributes)
        except OSError as error:
            reason = f"its attributes cannot be stored: {cause(error)}"
            if inbox is None:
                raise FileRefused(reason) from None
            if not inbox.may_drop_attributes():
                raise FileRefused(f"{reason}. {_WITHOUT_ATTRIBUTES}") from None
    mode = entry.mode & CARRIED_MODE[entry.kind]
    if entry.kind == "directory":
        _set_directory_mode(fd, mode)
    else:
        os.fchmod(fd, mode)
    os.utime(fd, ns=times_of(entry))


def _set_directory_mode(fd: int, mode: int) -> None:
    """A directory keeps the setgid bit that it has, so that later files get its group too."""
    before = stat.S_IMODE(os.fstat(fd).st_mode)
    mode |= before & stat.S_ISGID
    if mode != before:  # Any chmod by a user outside the group clears that bit.
        os.fchmod(fd, mode)


def times_of(entry: Entry) -> tuple[int, int]:
    if abs(entry.mtime_ns) >= 1 << 92:
        raise FileRefused("its mtime is out of range")
    return time.time_ns(), entry.mtime_ns


def _is_zero(fd: int, offset: int, length: int) -> bool:
    """Whether the range holds only zeros. Only then may the writing of zeros be skipped."""
    if os.fstat(fd).st_size <= offset or sparse.is_hole(fd, offset, length):
        return True
    return not os.pread(fd, length, offset).strip(b"\0")


def _write_around_zeros(fd: int, payload: memoryview, offset: int) -> None:
    data, start = payload.tobytes(), 0
    for page in range(0, len(data) + PAGE, PAGE):
        if page >= len(data) or data.startswith(_ZEROS, page):
            if start < min(page, len(data)):
                durable.write_at(fd, payload[start:page], offset + start)
            start = page + PAGE
