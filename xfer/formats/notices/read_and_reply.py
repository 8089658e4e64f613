"""Read a notice and compose its reply, each by way of the module for the notice's format.

The format is told from the notice's name and text. Only a PDR or a CNM gets a reply.
"""

import codecs
import os
from collections.abc import Sequence

from xfer.base.errors import bare
from xfer.formats.notices import bagit, cnm, pdr, plain_lists
from xfer.formats.notices.model import BadNotice, FileCheck, Kind, Notice, NoticeReply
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


def reply(
    notice: Notice, checks: Sequence[FileCheck], received_s: float, now_s: float, failure: str = ""
) -> NoticeReply | None:
    """Return the reply to the notice, or None if it gets none.

    The reply reports success only if the notice is not refused, no check has a fault, and the
    caller gives no other `failure`, such as that the notice is a duplicate. For a success, `checks`
    may be empty.
    """
    name, text = notice.name, notice.text.removeprefix(codecs.BOM_UTF8)
    if notice.kind == "cnm":
        outcome = cnm.outcome(notice.refusal, checks, failure)
        return cnm.response(name, text, outcome, received_s=received_s, now_s=now_s)
    if notice.kind != "pdr":
        return None
    if notice.refusal:
        return pdr.discrepancy(name, notice.refusal)
    return pdr.acceptance(name, text, checks, failure, now_s)


def is_reply(name: bytes) -> bool:
    return name.lower().endswith((b".pan", b".pdrd", cnm.RESPONSE))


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
