"""Compose the reply that a PDR or a CNM asks for. Other formats have none."""

import codecs
from collections.abc import Sequence

from xfer.formats.notices import cnm, pdr
from xfer.formats.notices.model import FileCheck, Notice, NoticeReply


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
