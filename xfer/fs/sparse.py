"""Find the holes of a sparse file, so that they are neither read nor sent."""

import errno
import os
from collections.abc import Iterator

from xfer.fs import durable, filesystems
from xfer.fs.paths import has_few_blocks

_PAGE = 4096
_SAMPLES = 16


def is_sparse(fd: int, status: os.stat_result) -> bool:
    """Whether the file has holes, as opposed to using few blocks because it is compressed.

    Where the file system cannot report holes, a sample of pages is searched for one of zeros.
    """
    if not has_few_blocks(status):
        return False
    if filesystems.of(fd).finds_holes:
        return True
    pages = status.st_size // _PAGE
    sampled = {(2 * n + 1) * pages // (2 * _SAMPLES) for n in range(_SAMPLES)}
    return any(os.pread(fd, _PAGE, page * _PAGE) == bytes(_PAGE) for page in sampled)


def spans(fd: int, offset: int, length: int) -> Iterator[tuple[int, int, bool]]:
    """Divide a range of the file into holes and data. Yield (start, end, is_hole) for each span.

    Whatever is not known to be a hole counts as data, including all that lies past the file's end.
    """
    end, status = offset + length, os.fstat(fd)
    if status.st_size >= end and has_few_blocks(status) and filesystems.of(fd).finds_holes:
        while offset < end:
            if (data := min(_seek(fd, offset, os.SEEK_DATA, end), end)) > offset:
                yield offset, data, True
            offset = max(data + 1, min(_seek(fd, data, os.SEEK_HOLE, end), end))
            if data < end:
                yield data, offset, False
    elif length:
        yield offset, end, False


def is_hole(fd: int, offset: int, length: int) -> bool:
    return next(spans(fd, offset, length), None) == (offset, offset + length, True)


def read_at(fd: int, buffer: memoryview, offset: int) -> bool:
    """Like `durable.read_at`, but fill holes with zeros instead of reading them."""
    for start, end, is_empty in spans(fd, offset, len(buffer)):
        part = buffer[start - offset : end - offset]
        if is_empty:
            part[:] = bytes(len(part))
        elif not durable.read_at(fd, part, start):
            return False
    return True


def _seek(fd: int, offset: int, what: int, otherwise: int) -> int:
    try:
        return os.lseek(fd, offset, what)
    except OSError as error:
        if error.errno != errno.ENXIO:  # ENXIO means that no further data or hole follows.
            raise
        return otherwise
