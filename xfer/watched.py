"""Which files a watch takes."""

import fnmatch
import os
import re
from collections.abc import Callable, Sequence
from itertools import accumulate

from xfer.config import Watch
from xfer.paths import lies_in


def matcher(patterns: Sequence[str]) -> Callable[[bytes], object]:
    """A pattern is tried on the name, or with a slash in it, on the path within the watch."""
    named = [fnmatch.translate(p.rstrip("/")) for p in patterns if "/" not in p.rstrip("/")]
    rooted = [fnmatch.translate(p.strip("/")) for p in patterns if "/" in p.rstrip("/")]
    name, path = (re.compile("|".join(each) or "(?!)").match for each in (named, rooted))
    return lambda raw: path(text := os.fsdecode(raw)) or name(text.rpartition("/")[2])


class Filter:
    def __init__(self, watch: Watch) -> None:
        self.excludes, self.grows = matcher(watch.exclude), matcher(watch.growing)
        self._includes = matcher(watch.include) if watch.include else None
        self.takes_all = not (watch.exclude or watch.include)

    def takes(self, path: bytes) -> bool:
        if self.takes_all:
            return True
        is_included = self._includes is None or self._includes(path)
        along = accumulate(path.split(b"/"), lambda above, name: above + b"/" + name)
        return bool(is_included) and not any(map(self.excludes, along))


def watch_of(watches: Sequence[Watch], source: bytes) -> Watch | None:
    """A file belongs to the deepest watch, and there to the first that matches."""
    top = max((w.dir for w in watches if lies_in(source, w.dir)), key=len, default=None)
    path = source[len(top or b"") :].lstrip(b"/")
    return next((w for w in watches if w.dir == top and Filter(w).takes(path)), None)
