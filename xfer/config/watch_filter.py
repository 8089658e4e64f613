"""Decide from its path whether a file belongs to a watch, and to which one."""

import os
from collections.abc import Sequence
from itertools import accumulate

from xfer.base.globs import Matcher, matcher
from xfer.config.model import Watch
from xfer.fs import unfinished_names
from xfer.fs.paths import lies_in


class WatchFilter:
    """Applies one watch's `include`, `exclude` and `growing` patterns to relative paths."""

    def __init__(self, watch: Watch) -> None:
        self.excludes = matcher(watch.exclude)
        self._grows = matcher(watch.growing) if watch.growing else None
        self._includes = matcher(watch.include) if watch.include else None
        self.takes_all = not (watch.exclude or watch.include)

    def takes(self, path: bytes) -> bool:
        if self.takes_all:
            return True
        is_included = self._includes is None or self._includes(path)
        return bool(is_included) and not _covers(self.excludes, path)

    def grows(self, path: bytes) -> bool:
        return self._grows is not None and _covers(self._grows, path)


def _covers(matches: Matcher, path: bytes) -> bool:
    """Whether the path or any directory on it matches."""
    return any(map(matches, accumulate(path.split(b"/"), lambda above, name: above + b"/" + name)))


def watch_of(watches: Sequence[Watch], source: bytes) -> Watch | None:
    """Return the watch that the file belongs to, if any.

    Only the watches of the deepest directory that holds the file count. Of those, the first whose
    patterns take the file gets it.
    """
    top = max((w.dir for w in watches if lies_in(source, w.dir)), key=len, default=None)
    path = source[len(top or b"") :].lstrip(b"/")
    watch = next((w for w in watches if w.dir == top and WatchFilter(w).takes(path)), None)
    return None if watch and leaves_unfinished(watch) and unfinished_names.by_path(path) else watch


def leaves_unfinished(watch: Watch) -> bool:
    """Whether the watch skips other programs' unfinished files.

    A watch with notices never does, because it must ship whatever a notice lists.
    """
    return watch.skip_unfinished and not watch.notice


def through_symlink(watches: Sequence[Watch], typed: bytes, cwd: bytes = b"") -> bytes:
    """Resolve a watch's symlink in a typed path, as the log does. Leave other paths as typed."""
    absolute = os.path.abspath(os.path.join(cwd, typed))
    for watch in watches:
        written = os.path.normpath(watch.written_dir or watch.dir)
        if written != watch.dir and not watch.is_former and lies_in(absolute, written):
            return watch.dir + absolute[len(written) :]
    return typed
