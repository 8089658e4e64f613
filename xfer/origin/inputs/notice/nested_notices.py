"""Tell a notice from a file that is only named like one, because another notice lists it.

A notice lists only what lies in or below its own directory. Once it is accepted, the record of
deliveries knows its files. Until then, and for as long as it lies there rejected, `NestedNotices`
does. All of this runs in workers.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from xfer.base.globs import matcher
from xfer.config.model import Watch
from xfer.config.notice_names import NoticeNames
from xfer.formats import notices
from xfer.formats.notices import bagit
from xfer.formats.notices.model import Notice
from xfer.fs import durable
from xfer.fs.paths import size_and_mtime
from xfer.origin.inputs.notice.rename_and_reply import has_writer

_UNACCEPTED = (b"", b"_proc", b"_bad", b"_duplicate")
# How long a notice waits for an outer one that may be about to list it.
_FOR_A_WRITER_S = 10.0
_FOR_A_BAG_S = 3600.0

_Key = tuple[bytes, int]  # A notice's path without a suffix, and its inode.


class _Lister(Struct):
    """A notice that is not accepted, and what it lists."""

    suffix: bytes
    version: tuple[int, ...]  # The size and the mtime of the text that was read.
    mtime_ns: int
    listed: list[bytes]  # Only the paths that are named like notices.
    cut_text: bytes | None  # The notice's text, if that seems cut short.


class NestedNotices:
    """The notices of one watch that have been seen, and are not accepted."""

    def __init__(self, watch: Watch, names: NoticeNames) -> None:
        self._watch, self._names = watch, names
        self._is_expected_in_data = matcher(p for p in watch.notice if "data" in p.split("/"))
        self._known: dict[_Key, _Lister] = {}
        self._by_listed: dict[bytes, set[_Key]] = {}
        self._being_written: set[_Key] = set()

    def note(self, path: bytes, suffix: bytes, status: os.stat_result) -> None:
        """A scan has found this notice. It is read only if its text has changed."""
        key, version = (path, status.st_ino), size_and_mtime(status)
        directory, name = os.path.split(path)
        if suffix.startswith(b"_done") or name == bagit.DECLARATION:
            self._forget(key)
            return
        known = self._known.get(key)
        if known and known.version == version:
            known.suffix = suffix
            return
        self._forget(key)
        try:
            notice = notices.read(self._source(directory), name, suffix)
        except OSError:
            return  # The notice's own check reports the cause.
        paths = (os.path.join(directory, file.path) for file in notice.files)
        listed = [each for each in paths if self._names.parts(each)]
        is_new = suffix in (b"", b"_proc")
        cut_text = notice.text if is_new and notice.is_unfinished and notice.refusal else None
        self._known[key] = _Lister(suffix, version, status.st_mtime_ns, listed, cut_text)
        for each in listed:
            self._by_listed.setdefault(each, set()).add(key)
        if is_new and (cut_text is not None or has_writer(self._source(path + suffix))):
            self._being_written.add(key)

    def note_data(self, path: bytes, status: os.stat_result) -> None:
        """An accepted notice lists this file, so whatever it lists itself does not count."""
        self._forget((path, status.st_ino))

    def prune(self) -> None:
        for key in list(self._known):
            self._refresh(key)

    def lists(self, path: bytes) -> bool:
        """Whether the file is part of another delivery that is not accepted."""
        for key in list(self._by_listed.get(path, ())):
            lister = self._refresh(key)
            if lister and path in lister.listed and not self._gives_way(key[0], lister, path):
                return True
        return any(self._is_bag(top, path) for top in self._possible_bags(path))

    def patience_s(self, path: bytes, suffix: bytes) -> float:
        """How long this notice should wait, in all, for an outer one that may yet list it."""
        patience_s, directory = 0.0, os.path.dirname(path)
        for key in list(self._being_written):
            if key[0] == path or key[0] in self._by_listed:
                continue
            above = os.path.dirname(key[0])
            lister = self._refresh(key) if _inside(path, above) else None
            if lister is None:
                continue
            if has_writer(self._source(key[0] + lister.suffix)):
                if _mentions(lister.cut_text or b"", _inside(path, above)):
                    return float("inf")
                patience_s = _FOR_A_WRITER_S
            elif lister.cut_text is None or lister.suffix not in (b"", b"_proc"):
                self._being_written.discard(key)
            else:
                patience_s = _FOR_A_WRITER_S
        is_payload = (_inside(path, top).startswith(b"data/") for top in self._possible_bags(path))
        if any(is_payload) and not self._is_expected_in_data(path):
            return max(_FOR_A_BAG_S, self._watch.wait_s)
        if self._watch.wait_s and not suffix:
            with suppress(OSError):
                if notices.is_foreign(self._source(directory), os.path.basename(path)):
                    return max(patience_s, self._watch.wait_s)
        return patience_s

    def _gives_way(self, outer: bytes, lister: _Lister, path: bytes) -> bool:
        """Of two notices that list each other, as `ls > NOTICE` can make them, the later counts."""
        rivals = (self._known[key] for key in self._by_listed.get(outer, ()) if key[0] == path)
        return any((rival.mtime_ns, path) > (lister.mtime_ns, outer) for rival in rivals)

    def _possible_bags(self, path: bytes) -> Iterator[bytes]:
        """The directories above a file in which a `bagit.txt` would be another notice."""
        directory = path
        while directory:
            directory = os.path.dirname(directory)
            declaration = os.path.join(directory, bagit.DECLARATION)
            if declaration != path and self._names.parts(declaration):
                yield directory

    def _is_bag(self, top: bytes, path: bytes) -> bool:
        declaration = self._source(os.path.join(top, bagit.DECLARATION))
        if any(os.path.lexists(declaration + suffix) for suffix in _UNACCEPTED):
            return True
        with suppress(OSError):  # A provider may write `bagit.txt` last.
            if _inside(path, top).startswith(b"data/"):
                return any(map(bagit.is_manifest, os.listdir(self._source(top))))
        return False

    def _refresh(self, key: _Key) -> _Lister | None:
        """The notice as it is now, under any suffix. None if it is accepted or has gone."""
        if known := self._known.get(key):
            for suffix in (known.suffix, *_UNACCEPTED):
                with suppress(OSError):
                    if (status := os.lstat(self._source(key[0] + suffix))).st_ino == key[1]:
                        self.note(key[0], suffix, status)
                        return self._known.get(key)
            self._forget(key)
        return None

    def _forget(self, key: _Key) -> None:
        self._being_written.discard(key)
        if lister := self._known.pop(key, None):
            for path in lister.listed:
                self._by_listed[path].discard(key)
                if not self._by_listed[path]:
                    del self._by_listed[path]

    def _source(self, path: bytes) -> bytes:
        return os.path.join(self._watch.dir, path)


def _inside(path: bytes, directory: bytes) -> bytes:
    """The path from that directory on, or nothing if it lies elsewhere."""
    prefix = os.path.join(directory, b"")
    return path[len(prefix) :] if path.startswith(prefix) else b""


def _mentions(text: bytes, path: bytes) -> bool:
    return re.search(rb"(?<![\w.-])%b(?![\w.-])" % re.escape(path), text) is not None


def reclaim(directory: bytes, notice: Notice, missing: list[bytes]) -> bool:
    """Give back their names to the listed files that were rejected as notices before it came.

    Returns whether to check the notice again. A file that is still `_proc` is given back by its
    own claim, since it may have a verdict already.
    """
    is_changing, reclaimed = False, []
    for plain in (os.path.join(directory, path) for path in missing):
        if os.path.realpath(parent := os.path.dirname(plain)) != os.path.normpath(parent):
            continue  # A notice has no say over what lies behind a symbolic link.
        if os.path.lexists(plain + b"_proc"):
            is_changing = True
        elif rejected := max(_rejected(plain), default=None):
            durable.rename_new(None, rejected[1], None, plain)
            reclaimed.append(plain)
    if reclaimed:
        listed = {os.path.join(directory, file.path) for file in notice.files}
        for plain in reclaimed:
            _withdraw_reply(plain, listed)
    return is_changing or bool(reclaimed)


def _rejected(plain: bytes) -> Iterator[tuple[int, bytes]]:
    """Each file that had this name and was rejected, with the time of its rejection."""
    for first in (plain + b"_bad", plain + b"_duplicate"):
        source, number = first, 0
        while os.path.lexists(source):
            yield os.lstat(source).st_ctime_ns, source
            source = b"%b.~%d~" % (first, number := number + 1)


def _withdraw_reply(plain: bytes, listed: set[bytes]) -> None:
    """Remove the reply that rejected a reclaimed file, if its text is ours apart from the times."""
    directory, name = os.path.split(plain)
    mistaken = notices.read(directory, name)
    reply = notices.reply(mistaken, [], 0, 0) if mistaken.refusal else None
    if reply and (source := os.path.join(directory, reply.name)) not in listed:
        with suppress(OSError):
            found = notices.read(directory, reply.name).text
            if re.sub(rb"\d", b"", found) == re.sub(rb"\d", b"", reply.text):
                os.unlink(source)
