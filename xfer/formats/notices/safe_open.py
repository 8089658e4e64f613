"""Open files under a notice's directory without following any symbolic link."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from xfer.formats.notices.model import LIMIT, BadNotice
from xfer.fs import durable


@contextmanager
def entered(directory: bytes, path: bytes) -> Iterator[int]:
    """Open the subdirectory `path` of the directory, one part at a time."""
    fd = os.open(directory, durable.DIRECTORY)
    try:
        for part in filter(None, path.split(b"/")):
            above, fd = fd, os.open(part, durable.DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
            os.close(above)
        yield fd
    finally:
        os.close(fd)


def text_of(path: bytes, status: os.stat_result) -> bytes:
    """Read the regular file whose `lstat` is `status`, or raise BadNotice.

    Any other kind of file is refused unopened, because merely opening a device can act on it.
    """
    if not stat.S_ISREG(status.st_mode):
        raise BadNotice("it is not a regular file")
    if status.st_size > LIMIT:
        raise BadNotice(f"it is past the limit of {LIMIT >> 20} MiB")
    with durable.opened(path, durable.READ) as fd, open(fd, "rb", closefd=False) as file:
        return file.read(status.st_size) or b""
