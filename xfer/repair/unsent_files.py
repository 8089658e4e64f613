"""Find the local files that an audit's or a fetch's paths name, and that were never sent.

A directory or a glob stands for all that is in it. A worker walks the watches that send to the
sink, and the directories from which matching files were once sent.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product

from msgspec import Struct

from xfer.base.errors import cause
from xfer.config.model import Watch
from xfer.config.watch_filter import watch_of
from xfer.fs.path_arguments import PathPattern
from xfer.fs.paths import fingerprint, lies_in
from xfer.ledger.indexes.shipped_files import Meanings, ShippedFile
from xfer.origin.inputs.list_present_files import files_at, is_xfers_own, outermost
from xfer.repair.job_and_tally import RepairJob

_CHUNK_FILES = 1000


class UnsentFile(Struct):
    """A local file that the log does not show as sent to the sink."""

    path: bytes
    size: int
    patterns: set[int]  # The numbers of the patterns that match the file.
    trouble: str = ""  # For a directory that cannot be listed.


# Given a file's source and its status: whether the operation deals with it anyway.
_IsCovered = Callable[[bytes, os.stat_result], bool]


class UnsentFinder:
    """Learns from the logged files where to search, and then walks those directories."""

    def __init__(
        self, job: RepairJob, patterns: Meanings, watches: Sequence[Watch], home: bytes
    ) -> None:
        self._job, self._watches, self._home = job, watches, home
        self._patterns = patterns or [[PathPattern("path", b"", b"")]]
        # For each pattern: the directories that sends took matching files from, each with its path
        # at the sink.
        self._sent_from: list[dict[bytes, bytes]] = [{} for _ in self._patterns]

    def note(self, file: ShippedFile) -> ShippedFile:
        """Pass each logged file that matches through this, before calling `chunks`."""
        if self._job.patterns and not file.shipped.plan.watch:
            for number in file.patterns:
                for pattern in self._patterns[number]:
                    if pattern.name_of(getattr(file, pattern.end)):
                        self._note_directory(number, pattern, file)
        return file

    def chunks(self, is_covered: _IsCovered) -> Iterator[list[UnsentFile]]:
        """Yields regularly, even if it has found nothing, so that the walk can be stopped."""
        may_meet_twice = sum(map(len, self._patterns)) > 1
        chunk: list[UnsentFile] = []
        found: dict[bytes, UnsentFile] = {}
        for count, (number, source, path, status) in enumerate(self._candidates(), 1):
            if source in found:
                found[source].patterns.add(number)
            elif isinstance(status, OSError):
                found[source] = UnsentFile(source, 0, {number}, cause(status))
                chunk.append(found[source])
            elif not is_covered(source, status):
                chunk.append(UnsentFile(path, status.st_size, {number}))
                if may_meet_twice:
                    found[source] = chunk[-1]
            if count % _CHUNK_FILES == 0:
                yield chunk
                chunk = []
        yield chunk

    def _note_directory(self, number: int, pattern: PathPattern, file: ShippedFile) -> None:
        """Climb from the file to the directory that was named, as far as both ends agree."""
        is_bare_glob = pattern.prefix != pattern.text and b"/" not in self._job.patterns[number]
        named, source, path = _fixed_part(pattern), file.source, file.path
        while (source if pattern.end == "source" else path) != named:
            above, path_above = os.path.dirname(source), os.path.dirname(path)
            if not path_above or os.path.basename(above) != os.path.basename(path_above):
                break
            source, path = above, path_above
            if is_bare_glob:  # Climbing further could take in a whole disk.
                break
        if pattern.end == "source" and not is_bare_glob and source != named:
            source, path = named, named  # What a send would call these files is not known.
        if source != file.source or file.kind == "directory":
            self._sent_from[number][source] = path

    def _candidates(self) -> Iterator[tuple[int, bytes, bytes, os.stat_result | OSError]]:
        """Each matching file: its pattern's number, source, path at the sink, and status."""
        watched = {watch.dir for watch in self._watches if self._job.sink in watch.to}
        for number, patterns in enumerate(self._patterns):
            tops = set(self._sent_from[number])
            for pattern, directory in product(patterns, watched):
                fixed = _fixed_part(pattern)
                if pattern.end == "path":
                    tops.add(os.path.join(directory, fixed) if fixed else directory)
                elif lies_in(fixed, directory) or lies_in(directory, fixed):
                    tops.add(max(fixed, directory, key=len))
            for top in outermost(tops):
                errors: dict[bytes, OSError] = {}
                for source, status in files_at(top, errors.__setitem__):
                    if path := self._path_if_named(number, top, source):
                        yield number, source, path, status
                for source, error in errors.items():
                    yield number, source, source, error

    def _path_if_named(self, number: int, top: bytes, source: bytes) -> bytes | None:
        watch = watch_of(self._watches, source)
        if is_xfers_own(source, watch):
            return None
        if watch and self._job.sink in watch.to:
            path = source[len(watch.dir) :].lstrip(b"/")
        elif top in self._sent_from[number] and not self._is_never_sent(source):
            path = self._sent_from[number][top] + source[len(top) :]
        else:
            return None
        named = (p.name_of(source if p.end == "source" else path) for p in self._patterns[number])
        return path if any(named) else None

    def _is_never_sent(self, source: bytes) -> bool:
        """Whether the file is the home's, or in a watch that does not send it to this sink."""
        return any(lies_in(source, top) for top in (self._home, *(w.dir for w in self._watches)))


def is_same(status: os.stat_result, version: ShippedFile) -> bool:
    """Whether the original is still that version. If its status differs, its bytes decide."""
    if fingerprint(status) == fingerprint(version.status):
        return True
    with suppress(OSError):
        return version.is_at(version.source, status.st_size)
    return False


def _fixed_part(pattern: PathPattern) -> bytes:
    """The file or directory that a pattern names, or the directory in which its glob begins."""
    return pattern.text if pattern.prefix == pattern.text else os.path.dirname(pattern.prefix)
