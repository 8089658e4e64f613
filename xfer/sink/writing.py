"""Put payload and metadata into a staged file."""

import errno
import os
import time

from xfer import durable, linux
from xfer.errors import XferError, cause
from xfer.packet.layout import ALIGNED_FROM, PAGE
from xfer.packet.manifest import Entry
from xfer.paths import CARRIED_MODE

_ZEROS = bytes(PAGE)
# The file is at fault, and waiting would not help. Any other error is the disk's, and we wait.
_REFUSALS = {errno.EFBIG, errno.ENOTSUP, errno.ENAMETOOLONG, errno.EINVAL}


class Refusal(XferError):
    """This file cannot be delivered here, though others can."""


def is_refusal(error: Exception) -> bool:
    return isinstance(error, Refusal) or (isinstance(error, OSError) and error.errno in _REFUSALS)


def write_payload(fd: int, entry: Entry, payload: memoryview) -> None:
    if entry.holes and _is_hole(fd, entry.offset, entry.length):
        _write_around_zeros(fd, payload, entry.offset)
    elif entry.length >= ALIGNED_FROM:
        durable.write_large(fd, payload, entry.offset)
    else:
        durable.write_at(fd, payload, entry.offset)


def write_hole(fd: int, entry: Entry) -> None:
    if not _is_hole(fd, entry.offset, entry.length):
        durable.write_at(fd, bytes(entry.length), entry.offset)


def set_metadata(fd: int, entry: Entry) -> None:
    if entry.attributes:
        try:
            if linux.read_attributes(fd) != entry.attributes:
                os.fchmod(fd, os.fstat(fd).st_mode | 0o200)
                linux.write_attributes(fd, entry.attributes)
        except OSError as error:
            raise Refusal(f"its attributes cannot be stored: {cause(error)}") from None
    os.fchmod(fd, entry.mode & CARRIED_MODE[entry.kind])
    os.utime(fd, ns=times_of(entry))


def times_of(entry: Entry) -> tuple[int, int]:
    if abs(entry.mtime_ns) >= 1 << 92:
        raise Refusal("its mtime is out of range")
    return time.time_ns(), entry.mtime_ns


def _is_hole(fd: int, offset: int, length: int) -> bool:
    """Zeros may be skipped only where nothing was written before."""
    try:
        return os.lseek(fd, offset, os.SEEK_DATA) >= offset + length
    except OSError as error:
        return error.errno == errno.ENXIO


def _write_around_zeros(fd: int, payload: memoryview, offset: int) -> None:
    data, start = payload.tobytes(), 0
    for page in range(0, len(data) + PAGE, PAGE):
        if page >= len(data) or data.startswith(_ZEROS, page):
            if start < min(page, len(data)):
                durable.write_at(fd, payload[start:page], offset + start)
            start = page + PAGE
