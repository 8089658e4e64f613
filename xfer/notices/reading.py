"""Read a notice of any kind."""

import codecs
import os

from xfer import durable
from xfer.errors import XferError, show
from xfer.notices.model import LIMIT, Listed, Notice, Refusal
from xfer.paths import check_path


def read(directory: bytes, name: bytes, suffix: bytes = b"") -> Notice:
    """Read the file `name + suffix`. Raises only OSError, if that cannot be read."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with durable.opened(os.path.join(directory, name + suffix), flags) as fd:
        status = os.fstat(fd)
        if status.st_size > LIMIT:
            return Notice("list", name, b"", status, refusal=Refusal("it is past 64 MiB"))
        text = os.read(fd, status.st_size)
    notice = Notice("list", name, text, status, is_unfinished=not text.endswith((b"\n", b"\r")))
    lines = map(bytes.strip, text.removeprefix(codecs.BOM_UTF8).splitlines())
    paths = [line.removeprefix(b"./") for line in lines if line[:1] not in b"#"]
    for path in paths:
        try:
            check_path(path)
        except XferError as error:
            notice.refusal = Refusal(f"{show(path)}: {error}")
            return notice
    if not paths or len(set(paths)) < len(paths):
        notice.refusal = Refusal("it lists a file twice" if paths else "it lists no file")
    else:
        notice.files = [Listed(path) for path in paths if path != name]
    return notice
