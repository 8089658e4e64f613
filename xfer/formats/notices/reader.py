"""Read a notice, and tell its format from its name and its text."""

import codecs
import os

from xfer.base.errors import bare
from xfer.formats.notices import bagit, cnm, pdr, plain_lists
from xfer.formats.notices.model import BadNotice, Kind, Notice
from xfer.formats.notices.safe_open import text_of


def read(directory: bytes, name: bytes, suffix: bytes = b"") -> Notice:
    """Read the notice in the file `name + suffix`. Raises OSError if the file cannot be read.

    A malformed notice does not raise, but is returned with its `refusal` set.
    """
    path = os.path.join(directory, name + suffix)
    notice = Notice(_kind(name, b""), name, b"", os.lstat(path))
    try:
        notice.text = text_of(path, notice.status)
        _parse(directory, notice)
    except BadNotice as refusal:
        notice.refusal, notice.is_unfinished = bare(refusal), refusal.is_unfinished
    return notice


def is_foreign(directory: bytes, name: bytes) -> bool:
    """Whether the file is far more likely to be data than a malformed notice."""
    notice = read(directory, name)
    return bool(notice.refusal) and cnm.is_foreign(notice.text.removeprefix(codecs.BOM_UTF8))


def _parse(directory: bytes, notice: Notice) -> None:
    name, text = notice.name, notice.text.removeprefix(codecs.BOM_UTF8)
    if b"\0" in text or text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        # Some writers set the file's length first, so NULs at the end may yet be overwritten.
        is_reserved = text.endswith(bytes(4))
        raise BadNotice("it holds NUL bytes or is UTF-16; save it as UTF-8 text", is_reserved)
    notice.kind = _kind(name, text)
    if notice.kind == "bag":
        notice.files, notice.flaws = bagit.parse(directory, notice.text)
    elif notice.kind == "pdr":
        notice.files = pdr.parse(name, text)
    elif notice.kind == "cnm":
        notice.files = cnm.parse(name, text)
    else:
        notice.files = plain_lists.parse(name, text, notice.kind == "checksums")
        notice.is_unfinished = plain_lists.is_cut(text)


def _kind(name: bytes, text: bytes) -> Kind:
    if name == bagit.DECLARATION:
        return "bag"
    if cnm.is_cnm(name, text):
        return "cnm"
    if pdr.is_pdr(name, text):
        return "pdr"
    return "checksums" if plain_lists.has_checksums(text) else "list"
