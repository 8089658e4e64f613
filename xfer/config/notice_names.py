"""Tell from their names which files in a watch are notices, and which are replies to notices."""

import os
import re

from xfer.base.globs import matcher
from xfer.config.model import Watch
from xfer.formats import notices

REPLY_DRAFT = b".xfer-reply-"
_MARKED = re.compile(rb"(.+)(_proc|_(?:done|bad|duplicate)(?:\.~\d+~)?)", re.DOTALL).fullmatch
_ASIDE = re.compile(rb"\.~\d+~$").sub


class NoticeNames:
    """Recognises one watch's notices, also after a suffix such as `_done` has been added."""

    def __init__(self, watch: Watch) -> None:
        self._matches = matcher(watch.notice)

    def parts(self, path: bytes) -> tuple[bytes, bytes] | None:
        """Split a notice's path into its original path and its suffix. None for other files."""
        marked = _MARKED(path)
        if marked and self._matches(marked[1]):
            return marked[1], marked[2]
        return (path, b"") if self._matches(path) and not is_reply(path) else None


def is_reply(path: bytes) -> bool:
    """Whether the file is a reply, a draft of one, or an earlier one that was renamed aside."""
    name = os.path.basename(path)
    return name.startswith(REPLY_DRAFT) or notices.is_reply(_ASIDE(b"", name))
