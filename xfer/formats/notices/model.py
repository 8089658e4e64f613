"""The types that describe a notice and its files, whatever the notice's format."""

import os
from typing import Literal

from msgspec import Struct

LIMIT = 64 << 20  # The largest size of a notice, or of a bag's manifests together.
# xfer adds one of these to a notice's name to show its state.
SUFFIXES = (b"_proc", b"_done", b"_bad", b"_duplicate")

Kind = Literal["list", "checksums", "pdr", "cnm", "bag"]
Checksum = tuple[str, str]  # The algorithm, and the value in lower-case hex or plain decimal.


class ListedFile(Struct, frozen=True, gc=False):
    """One file that a notice lists, with the size and checksums that the notice states."""

    path: bytes
    size: int | None = None
    checksums: tuple[Checksum, ...] = ()


class BadNotice(Exception):
    """The notice itself is malformed. The message is one short line, with its text quoted."""

    def __init__(self, cause: str, is_unfinished: bool = False) -> None:
        super().__init__(cause)
        # The notice may only be incomplete, and become valid as more is written.
        self.is_unfinished = is_unfinished


class FileFault(Struct, frozen=True):
    """What is wrong with one listed file."""

    kind: Literal["missing", "size", "checksum", "unreadable", "unlisted"]
    cause: str  # Worded to follow the file's name and a colon.
    may_yet_come: bool = False  # The file is missing or may be incomplete, so waiting could help.


class FileCheck(Struct, frozen=True, gc=False):
    """The result of checking one listed file."""

    file: ListedFile
    # The status of the version that was checked. It can be None only if there is a fault.
    status: os.stat_result | None
    fault: FileFault | None = None


class Notice(Struct):
    """A notice as it was read: either the files that it lists, or why it is refused."""

    kind: Kind
    name: bytes  # The original name, without any of SUFFIXES.
    text: bytes  # Empty if the notice is larger than LIMIT, or is not a regular file.
    status: os.stat_result  # Taken before the text was read.
    # Without repeats, and without the notice itself. Empty if the notice is refused.
    files: list[ListedFile] = []
    refusal: BadNotice | None = None
    # The text ends as if more were to be written. If no more is, the other fields stand.
    is_unfinished: bool = False
    flaws: list[FileCheck] = []  # The faults of a bag as a whole, which `check` reports.


class NoticeReply(Struct, frozen=True):
    """The file to write as the answer to a notice."""

    name: bytes  # A name in the notice's directory.
    text: bytes
