"""The rules for the names in a notice of any kind."""

from xfer.base.errors import XferError
from xfer.formats.notices.model import SUFFIXES, BadNotice, Checksum, ListedFile, excerpt
from xfer.fs.paths import PATH_LIMIT, check_path


def path_of(name: bytes) -> bytes:
    """In its one spelling, so that a name that is listed twice shows."""
    path = name
    if len(name) <= PATH_LIMIT and not name.startswith(b"/") and not name.endswith(b"/"):
        path = b"/".join(part for part in name.split(b"/") if part not in (b"", b"."))
    try:
        check_path(path)
    except XferError as error:
        reason = "that names a directory" if name.endswith(b"/") else error
        raise BadNotice(f"it lists {excerpt(name)}, but {reason}") from None
    return path


class FileListBuilder:
    def __init__(self, notice: bytes, *replies: bytes) -> None:
        self._notice = notice
        self._ours = {*replies, *(notice + suffix for suffix in SUFFIXES)}
        self._files: dict[bytes, ListedFile] = {}

    def add(self, name: bytes, size: int | None = None, *checksums: Checksum) -> None:
        path = path_of(name)
        if path in self._files:
            raise BadNotice(f"it lists {excerpt(path)} twice")
        if path in self._ours:
            raise BadNotice(f"it lists {excerpt(path)}, a name kept for the notice or its reply")
        if path != self._notice:  # As `ls > notice` has it. Its copy travels in any case.
            self._files[path] = ListedFile(path, size, checksums)

    def files(self) -> list[ListedFile]:
        if not self._files:
            raise BadNotice("it lists no file", is_unfinished=True)
        return list(self._files.values())
