"""The replies that some kinds of notice ask for."""

from collections.abc import Sequence

from xfer.notices.model import Check, Notice, Reply


def reply(
    notice: Notice, checks: Sequence[Check], received_s: float, now_s: float, failure: str = ""
) -> Reply | None:
    """None if the kind has no reply. It tells of success only if the notice is not refused, no
    check has a fault, and no other `failure` is given, such as that it is a duplicate.

    For a success, `checks` may be empty.
    """
    return None


def is_reply(name: bytes) -> bool:
    return name.lower().endswith((b".pan", b".pdrd", b".response.json"))
