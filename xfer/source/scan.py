"""Walk the roots of a send, a bounded lot at a time. Symlinks are never followed.

A directory comes after all that it holds, because delivering into it would change its mtime.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice, pairwise

from msgspec import Struct

from xfer import paths
from xfer.actions import Report
from xfer.errors import XferError, show
from xfer.events import Failed, Skipped
from xfer.source import freeing
from xfer.source.originals import Original, Place, Root, advice, ancestors, find_roots
from xfer.source.sends.job import Job

LOT_FILES = 1000
LOT_NAME_BYTES = 192 << 10  # Escaped in full, this still fits one manifest and one batch.
_FIRST_SORTED_BYTES, _SORTED_BYTES = 2 << 20, 32 << 20
_NAME_OVERHEAD_BYTES = 56
_SPECIAL = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}

Problem = Failed | Skipped
Look = Callable[[bytes], Original | Problem | None]  # At one name of a directory.


class Found(Struct):
    """Either files and symlinks, or directories."""

    originals: list[Original]
    problems: list[Problem]


class Scanner:
    def __init__(
        self,
        roots: Sequence[Root],
        home: bytes,
        is_pruned: Callable[[Original], bool] = lambda _: False,
        only: Collection[bytes] | None = None,
    ) -> None:
        """With `only`, it goes straight to those paths, and walks what lies under them."""
        self._home, self._is_pruned = home, is_pruned
        self._only: dict[bytes, set[bytes]] = {}
        self._narrow_to(set(only or ()))
        self._lots = self._in_lots(chain.from_iterable(map(self._walk, roots)))

    def next(self) -> Found | None:
        return next(self._lots, None)

    def __iter__(self) -> Iterator[Found]:
        return self._lots

    def _narrow_to(self, only: set[bytes]) -> None:
        beside: dict[bytes, list[bytes]] = {}
        for path in only:
            parent, _, name = path.rpartition(b"/")
            beside.setdefault(parent or b"/", []).append(name)
        for parent, names in beside.items():
            levels = [parent, *ancestors(parent)]
            if only.isdisjoint(levels):
                self._only.setdefault(parent, set()).update(names)
                for child, above in pairwise(levels):
                    self._only.setdefault(above, set()).add(os.path.basename(child))

    def _in_lots(self, items: Iterator[Original | Problem]) -> Iterator[Found]:
        files, directories = Found([], []), Found([], [])
        count = file_names = directory_names = 0
        most = LOT_FILES // 8  # Small at first, so that the sink starts early.
        for item in items:
            is_full = False
            if not isinstance(item, Original):
                files.problems.append(item)
                count += 1
            elif item.kind != "directory":
                files.originals.append(item)
                count += 1
                file_names += len(item.source) + len(item.path)
            else:
                directories.originals.append(item)
                directory_names += len(item.source) + len(item.path)
                is_full = (
                    len(directories.originals) >= LOT_FILES or directory_names > LOT_NAME_BYTES
                )
            if is_full or count >= most or file_names > LOT_NAME_BYTES:
                yield files
                files, count, file_names, most = Found([], []), 0, 0, min(2 * most, LOT_FILES)
            if is_full:
                yield directories
                directories, directory_names = Found([], []), 0
        yield files
        yield directories

    def _walk(self, root: Root) -> Iterator[Original | Problem]:
        top = self._look(root.source, root.path, Place(root, 0o777, inboxes_above(root.source)))
        if isinstance(top, Skipped):  # It was asked for by name.
            top = Failed(top.path, top.source, top.reason)
        stack: list[Iterator[Original | Problem]] = [iter([top])]
        open_directories: list[Original] = []
        while stack:
            for item in stack[-1]:
                if isinstance(item, Original) and item.kind == "directory":
                    if open_directories and self._is_pruned(item):
                        continue
                    stack.append(self._children(item))
                    open_directories.append(item)
                    break
                yield item
            else:
                stack.pop()
                if open_directories:
                    directory = open_directories.pop()
                    is_wanted = open_directories or not root.contents_only
                    if is_wanted and os.access(directory.source, os.R_OK):
                        yield directory

    def _children(self, directory: Original) -> Iterator[Original | Problem]:
        source, above = directory.source.rstrip(b"/") + b"/", directory.place
        path = directory.path + b"/" if directory.path else b""
        marker = paths.marker_of(directory.source)
        is_carried = directory.source != above.root.source or not above.root.contents_only
        place = Place(
            above.root,
            above.mode & directory.status.st_mode if is_carried else above.mode,
            above.inboxes | {marker} if marker else above.inboxes,
        )
        directory.place = Place(above.root, above.mode, place.inboxes)

        def look(name: bytes) -> Original | Problem | None:
            if not name.startswith((b".x", b".X")):
                return self._look(source + name, path + name, place)
            is_staging = marker and name == paths.STAGING
            return None if is_staging else self._look_reserved(source, path, name, place)

        try:
            yield from self._entries(directory, look)
        except OSError as error:
            yield directory.failed(advice(error))

    def _entries(self, directory: Original, look: Look) -> Iterator[Original | Problem]:
        names = self._only.get(directory.source) or names_in(directory.source)
        return filter(None, map(look, names))

    def _look_reserved(
        self, source: bytes, path: bytes, name: bytes, place: Place
    ) -> Original | Problem | None:
        if name.lower() == paths.STAGING:
            return Skipped(path + name, source + name, "that name is reserved for inboxes")
        if not paths.is_private(name):
            return self._look(source + name, path + name, place)
        if freeing.is_in_use(name) or not os.path.lexists(source + name):
            return None
        reason = "an interrupted --move left it; `xfer trace` on it tells what to rename it to"
        return Failed(path + name, source + name, reason)

    def _look(self, source: bytes, path: bytes, place: Place) -> Original | Problem:
        try:
            status = os.lstat(source)
            if len(path) > paths.PATH_LIMIT:
                paths.check_path(path)
        except (OSError, XferError) as error:
            return Failed(path, source, advice(error))
        bits = status.st_mode & 0o170000
        kind = paths.KINDS.get(bits)
        if kind is None:
            return Skipped(path, source, f"it is {_SPECIAL.get(bits, 'a device')}")
        if source == self._home:
            return Skipped(path, source, "it is this node's home, and holds its secret key")
        return Original(source, path, kind, status, place)


def inboxes_above(source: bytes) -> frozenset[str]:
    return frozenset(filter(None, map(paths.marker_of, ancestors(source))))


def names_in(directory: bytes) -> Iterator[bytes]:
    return chain.from_iterable(_sorted_runs(directory))


def _sorted_runs(directory: bytes) -> Iterator[list[bytes]]:
    """Short at first, so that shipping starts early.

    Each run makes a sink write its index of the whole directory anew, so later ones are long.
    """
    most, names, size = _FIRST_SORTED_BYTES, list[bytes](), 0
    with os.scandir(directory) as entries:
        while more := [entry.name for entry in islice(entries, LOT_FILES)]:
            names += more
            size += sum(map(len, more)) + len(more) * _NAME_OVERHEAD_BYTES
            if size > most:
                yield sorted(names)
                names, size, most = [], 0, min(4 * most, _SORTED_BYTES)
    yield sorted(names)


def report_of(problem: Problem) -> Report:
    if isinstance(problem, Skipped):
        return Report("note", f"{show(problem.source)}: skipped: {problem.reason}")
    return Report("problem", f"{show(problem.source)}: {problem.reason}")


def roots_of(job: Job) -> tuple[list[Root], list[Failed]]:
    arguments = [path + b"/." for path in job.paths] if job.listed else job.paths
    roots, failures = find_roots(arguments, job.into, job.move)
    return [*roots, *job.roots], failures


def scanner_for(job: Job, roots: Sequence[Root], home: bytes) -> Scanner:
    if not (job.rules or job.listed):
        return Scanner(roots, home)
    from xfer.source.sends.choosing import Filtered, Listed

    return (Listed if job.listed else Filtered)(job, roots, home)


def measure(job: Job, home: bytes) -> int:
    scanner = scanner_for(job, roots_of(job)[0], home)
    return sum(original.size for found in scanner for original in found.originals)
