"""Check and normalise the file names that a notice of any format lists."""

from xfer.base.errors import XferError, excerpt
from xfer.formats.notices.model import SUFFIXES, BadNotice, Checksum, ListedFile
from xfer.fs.paths import PATH_LIMIT, check_path


def path_of(name: bytes) -> bytes:
    """Return the name in normal form, so that repeats can be found. Raises BadNotice."""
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
    """Collects a notice's files. It refuses repeats, and the names of its replies and states."""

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
        # A notice may list itself, as after `ls > notice`. Its copy is shipped in any case.
        if path != self._notice:
            self._files[path] = ListedFile(path, size, checksums)

    def files(self) -> list[ListedFile]:
        if not self._files:
            raise BadNotice("it lists no file", is_unfinished=True)
        return list(self._files.values())
