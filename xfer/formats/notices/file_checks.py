"""Check that the files that a notice lists exist, with the sizes and checksums that it states."""

import os
import stat
from collections.abc import Iterable
from itertools import groupby

from xfer.base.errors import cause, excerpt
from xfer.formats.notices import checksum_kinds
from xfer.formats.notices.model import FileCheck, FileFault, ListedFile, Notice
from xfer.formats.notices.safe_open import entered
from xfer.fs import durable
from xfer.fs.paths import fingerprint

_CHANGED = FileFault("size", "it changed while it was checked", may_yet_come=True)


def check(directory: bytes, notice: Notice, earlier: Iterable[FileCheck] = ()) -> list[FileCheck]:
    """Return one check for each listed file, in order, followed by a bag's own faults.

    A file that has not changed since its check in `earlier` is not read again.
    """
    known = {each.file: each for each in earlier}
    checks: list[FileCheck] = []
    for parent, group in groupby(notice.files, lambda file: file.path.rpartition(b"/")[0]):
        files = list(group)
        try:
            with entered(directory, parent) as fd:
                checks += [_check(fd, file, known.get(file)) for file in files]
        except OSError as error:
            checks += [FileCheck(file, None, _fault_of(file, error)) for file in files]
    return checks + notice.flaws


def _check(parent: int, file: ListedFile, earlier: FileCheck | None) -> FileCheck:
    name = file.path.rpartition(b"/")[2]
    try:
        status = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if earlier and earlier.status and fingerprint(earlier.status) == fingerprint(status):
            return earlier
        if fault := _kind_or_size_fault(file, status):
            return FileCheck(file, status, fault)
        fd = os.open(name, durable.READ, dir_fd=parent)
        try:
            fault = _content_fault(file, fd, status.st_size)
            is_same = fingerprint(os.fstat(fd)) == fingerprint(status)
        finally:
            os.close(fd)
    except OSError as error:
        return FileCheck(file, None, _fault_of(file, error))
    return FileCheck(file, status, fault) if is_same else FileCheck(file, None, _CHANGED)


def _kind_or_size_fault(file: ListedFile, status: os.stat_result) -> FileFault | None:
    if not stat.S_ISREG(status.st_mode):
        what = {stat.S_IFLNK: "a symbolic link", stat.S_IFDIR: "a directory"}
        found = what.get(stat.S_IFMT(status.st_mode), "a FIFO, socket or device")
        return FileFault("unreadable", f"it is {found}, not a regular file")
    if file.size is not None and status.st_size != file.size:
        words = f"its size is {status.st_size:,}, not {file.size:,} as stated"
        return FileFault("size", words, may_yet_come=status.st_size < file.size)
    return None


def _content_fault(file: ListedFile, fd: int, size: int) -> FileFault | None:
    if not file.checksums:
        return None
    values = checksum_kinds.of_file(fd, size, [algorithm for algorithm, _ in file.checksums])
    for (algorithm, stated), found in zip(file.checksums, values, strict=True):
        if found == stated:
            continue
        may_be_blake2b = algorithm == checksum_kinds.UNNAMED_512
        if not (may_be_blake2b and checksum_kinds.of_file(fd, size, ["blake2b"]) == [stated]):
            name = algorithm.partition(" ")[0]
            words = f"its {name} checksum is {found}, not {excerpt(stated)} as stated"
            return FileFault("checksum", words, may_yet_come=file.size is None)
    return None


def _fault_of(file: ListedFile, error: OSError) -> FileFault:
    if isinstance(error, FileNotFoundError):
        is_text = file.path.decode(errors="replace").encode() == file.path
        hint = "" if is_text else ", and its name in the notice is not UTF-8"
        return FileFault("missing", "it is missing" + hint, may_yet_come=True)
    if isinstance(error, NotADirectoryError):
        return FileFault("unreadable", "its path leads through a symbolic link or a file")
    return FileFault("unreadable", f"it cannot be read: {cause(error)}")
