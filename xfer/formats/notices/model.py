"""What is known of a notice and of its files, whatever its kind."""

import os
from typing import Literal

from msgspec import Struct

from xfer.base.errors import show

LIMIT = 64 << 20
SUFFIXES = (b"_proc", b"_done", b"_bad", b"_duplicate")

Kind = Literal["list", "checksums", "pdr", "cnm", "bag"]
Checksum = tuple[str, str]  # The algorithm, and the value in lower-case hex or plain decimal.


class ListedFile(Struct, frozen=True, gc=False):
    path: bytes
    size: int | None = None
    checksums: tuple[Checksum, ...] = ()


class BadNotice(Exception):
    """Why a notice is bad in itself. `str` gives one short line, with users' text quoted."""

    def __init__(self, cause: str, is_unfinished: bool = False) -> None:
        super().__init__(cause)
        self.is_unfinished = is_unfinished  # More text might mend it.


class FileFault(Struct, frozen=True):
    kind: Literal["missing", "size", "checksum", "unreadable", "unlisted"]
    cause: str  # To follow the file's name and a colon.
    may_yet_come: bool = False  # It is missing, or is or may be short.


class FileCheck(Struct, frozen=True, gc=False):
    file: ListedFile
    status: os.stat_result | None  # Of the content that was checked. Never None without a fault.
    fault: FileFault | None = None


class Notice(Struct):
    kind: Kind
    name: bytes  # Without a suffix.
    text: bytes  # As it was read. Empty if it is past the limit, or no regular file.
    status: os.stat_result  # From before it was read.
    files: list[ListedFile] = []  # Each once, and never the notice itself. Empty if it is refused.
    refusal: BadNotice | None = None
    # It ends as if more were to come. If nothing does, the rest of what is said here holds.
    is_unfinished: bool = False
    flaws: list[FileCheck] = []  # Of a bag, as its reading found them. `check` reports them.


class NoticeReply(Struct, frozen=True):
    name: bytes  # Beside the notice.
    text: bytes


def excerpt(text: bytes | str) -> str:
    """A notice's own words, fit for a message."""
    raw = text[:200].encode() if isinstance(text, str) else text[:200]
    return show(raw) + "..." * (len(text) > 200)
