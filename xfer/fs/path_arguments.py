"""Match the file, directory or glob that a user gave to `audit` or `fetch`.

The user may name files by their path at the origin, or by their path in a sink's inbox.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

from xfer.base.globs import matches
from xfer.fs.paths import lies_in

_WILDCARD = re.compile(rb"[*?\[]")


class PathPattern(Struct):
    """One meaning of what the user typed."""

    end: Literal["path", "source"]  # "path" is the path in the inbox, and "source" at the origin.
    text: bytes
    above: bytes  # The prefix to cut from a match, to name it as `cp -r` would.

    @property
    def prefix(self) -> bytes:
        """The text before the first wildcard, with which every match begins."""
        return _WILDCARD.split(self.text, maxsplit=1)[0]

    def name_of(self, path: bytes) -> bytes | None:
        """Return the name that `cp -r` would give the path, or None if it does not match.

        The text is tried literally first, so a file whose name looks like a glob matches itself.
        """
        text = self.text
        if not text or lies_in(path, text):
            return path[len(self.above) :]
        if self.prefix != text and any(matches(path, glob) for glob in (text, text + b"/*")):
            return path[self.prefix.rfind(b"/") + 1 :]
        return None


def meanings(typed: bytes, cwd: bytes, inboxes: Iterable[bytes]) -> Iterator[PathPattern]:
    """Yield each pattern that the typed text may mean. This reads the disk to resolve symlinks."""
    parent, name = os.path.split(os.path.join(cwd, typed).rstrip(b"/"))
    if name in (b"", b".", b".."):
        whole = os.path.realpath(os.path.join(cwd, typed))
        yield PathPattern("source", whole, whole.rstrip(b"/") + b"/")
        return
    yield _named("source", os.path.join(os.path.realpath(parent), name))
    if typed.endswith(b"/") and os.path.islink(link := os.path.join(parent, name)):
        yield _named("source", os.path.realpath(link))
    path = os.path.normpath(typed)
    if not path.startswith(b"/"):
        yield _named("path", path)
    for inbox in inboxes:
        if lies_in(path, inbox):
            yield _named("path", path[len(inbox) :].lstrip(b"/"))


def _named(end: Literal["path", "source"], text: bytes) -> PathPattern:
    return PathPattern(end, text, text[: text.rfind(b"/") + 1])
