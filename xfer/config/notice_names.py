"""Which files of a watch are notices and replies, going by their names."""

import os
import re

from xfer.base.globs import matcher
from xfer.config.model import Watch
from xfer.formats import notices

REPLY_DRAFT = b".xfer-reply-"
_MARKED = re.compile(rb"(.+)(_proc|_(?:done|bad|duplicate)(?:\.~\d+~)?)", re.DOTALL).fullmatch
_ASIDE = re.compile(rb"\.~\d+~$").sub


class NoticeNames:
    def __init__(self, watch: Watch) -> None:
        self._matches = matcher(watch.notice)

    def parts(self, path: bytes) -> tuple[bytes, bytes] | None:
        """If it is a notice: its first path, and what has been appended to that."""
        marked = _MARKED(path)
        if marked and self._matches(marked[1]):
            return marked[1], marked[2]
        return (path, b"") if self._matches(path) and not is_reply(path) else None


def is_reply(path: bytes) -> bool:
    """Also the draft of one, and one that has made way for a later."""
    name = os.path.basename(path)
    return name.startswith(REPLY_DRAFT) or notices.is_reply(_ASIDE(b"", name))
