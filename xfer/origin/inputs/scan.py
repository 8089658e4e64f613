"""Walk the roots of a send or a watch, a bounded batch at a time. Symlinks are never followed.

A directory comes after all that it holds, because delivering into it would change its mtime.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import Literal

from msgspec import Struct

from xfer.base.actions import Report
from xfer.base.errors import XferError, show
from xfer.formats.events import Failed, Skipped
from xfer.fs import paths, unfinished_names
from xfer.origin.originals import Original, Place, Root, advice, ancestors
from xfer.origin.release import delete

BATCH_FILES = 1000
BATCH_NAME_BYTES = 192 << 10  # Even fully escaped, this fits a manifest and a log batch.
_FIRST_SORTED_BYTES, _SORTED_BYTES = 2 << 20, 32 << 20
_NAME_OVERHEAD_BYTES = 56
_SPECIAL = {stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}

Problem = Failed | Skipped
Examine = Callable[[bytes], Original | Problem | None]  # Takes one name in a directory.
# What to do with other programs' unfinished files: treat them like any other, list them in
# `ScanBatch.unfinished`, or give a problem for each.
Unfinished = Literal["take", "list", "report"]


class ScanBatch(Struct):
    """Part of a scan. Its originals are either all files and symlinks, or all directories."""

    originals: list[Original]
    problems: list[Problem]
    unfinished: list[Original] = []  # Other programs' files, if the scanner is to leave those out.


class Scanner:
    """Owns one walk. Each step touches the file system, so only a worker may advance it."""

    def __init__(
        self,
        roots: Sequence[Root],
        home: bytes,
        is_pruned: Callable[[Original], bool] = lambda _: False,
        only: Collection[bytes] | None = None,
        on_unfinished: Unfinished = "take",
    ) -> None:
        """Directories that `is_pruned` are skipped. With `only`, just those paths are walked."""
        self._unfinished, self._has_met_transfer = on_unfinished, False
        # The directories being walked in which a file may have a control file beside it.
        self._with_control_files: set[bytes] = set()
        self._home, self._is_pruned = home, is_pruned
        self._only: dict[bytes, set[bytes]] = {}
        self._narrow_to(set(only or ()))
        self._batches = self._in_batches(chain.from_iterable(map(self._walk, roots)))

    def next(self) -> ScanBatch | None:
        return next(self._batches, None)

    def __iter__(self) -> Iterator[ScanBatch]:
        return self._batches

    def _narrow_to(self, only: set[bytes]) -> None:
        """Record, for each directory above those paths, the only names to examine in it."""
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

    def _in_batches(self, items: Iterator[Original | Problem]) -> Iterator[ScanBatch]:
        files, directories = ScanBatch([], []), ScanBatch([], [])
        count = file_names = directory_names = 0
        most = BATCH_FILES // 8  # Small at first, so that the sink starts early.
        for item in items:
            is_full = False
            if not isinstance(item, Original):
                files.problems.append(item)
                count += 1
            elif self._unfinished != "take" and (program := self._program_of(item)):
                self._leave_unfinished(item, program, files)
                count += 1
            elif item.kind != "directory":
                files.originals.append(item)
                count += 1
                file_names += len(item.source) + len(item.path)
            else:
                directories.originals.append(item)
                directory_names += len(item.source) + len(item.path)
                is_full = len(directories.originals) >= BATCH_FILES
                is_full |= directory_names > BATCH_NAME_BYTES
            if is_full or count >= most or file_names > BATCH_NAME_BYTES:
                yield files
                files, count, file_names, most = ScanBatch([], []), 0, 0, min(2 * most, BATCH_FILES)
            if is_full:
                yield self._kept_if_in_use(directories)
                directories, directory_names = ScanBatch([], []), 0
        yield files
        yield self._kept_if_in_use(directories)

    def _program_of(self, original: Original) -> str:
        """The program whose unfinished file this is, if any."""
        source, root = original.source, original.place.root
        is_root = source == root.source
        path = os.path.basename(source) if is_root else original.path[len(root.path) :]
        if original.kind == "directory":  # The slash keeps the endings of files from matching.
            return "" if is_root else unfinished_names.by_path(path + b"/")
        program = unfinished_names.by_path(path)
        suspects = self._with_control_files
        if not program and (is_root or (suspects and os.path.dirname(source) in suspects)):
            return unfinished_names.by_control_file(source)
        return program

    def _leave_unfinished(self, original: Original, program: str, found: ScanBatch) -> None:
        self._has_met_transfer |= unfinished_names.is_transfer(program)
        if original.kind == "directory":
            return
        if self._unfinished == "list":
            found.unfinished.append(original)
        elif unfinished_names.is_transfer(program):
            reason = (
                f"it is an unfinished file of {program}, so it was neither sent nor deleted; "
                "run again when that has finished, or send it without --move"
            )
            found.problems.append(original.failed(reason))
        else:
            reason = f"it is a temporary file of {program}"
            found.problems.append(Skipped(original.path, original.source, reason))

    def _kept_if_in_use(self, directories: ScanBatch) -> ScanBatch:
        """Keep directories while another program copies. rsync makes them long before use."""
        if self._has_met_transfer and self._unfinished == "report":
            for directory in directories.originals:
                directory.stays = True
        return directories

    def _walk(self, root: Root) -> Iterator[Original | Problem]:
        top = self._examine(root.source, root.path, Place(root, 0o777, inboxes_above(root.source)))
        if isinstance(top, Skipped):  # A root was asked for by name, so skipping it is a failure.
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
        mode = above.mode & directory.status.st_mode if is_carried else above.mode
        place = Place(above.root, mode, above.inboxes | {marker} if marker else above.inboxes)
        directory.place = Place(above.root, above.mode, place.inboxes)

        def examine(name: bytes) -> Original | Problem | None:
            if not name.startswith((b".x", b".X")):
                return self._examine(source + name, path + name, place)
            is_staging = marker and name == paths.STAGING
            return None if is_staging else self._examine_reserved(source, path, name, place)

        try:
            yield from self._entries(directory, examine)
        except OSError as error:
            yield directory.failed(advice(error))
        self._with_control_files.discard(directory.source)

    def _entries(self, directory: Original, examine: Examine) -> Iterator[Original | Problem]:
        if names := self._only.get(directory.source):
            self._with_control_files.add(directory.source)  # Without a listing, assume it has some.
            return filter(None, map(examine, names))
        return filter(None, map(examine, self._names_in(directory.source)))

    def _names_in(self, directory: bytes) -> Iterator[bytes]:
        runs = _sorted_runs(directory)
        first = next(runs)
        if self._unfinished != "take":
            is_all = len(first) < BATCH_FILES
            if unfinished_names.has_control_file(first if is_all else _unsorted(directory)):
                self._with_control_files.add(directory)
        return chain(first, chain.from_iterable(runs))

    def _examine_reserved(
        self, source: bytes, path: bytes, name: bytes, place: Place
    ) -> Original | Problem | None:
        """Examine a name that may be xfer's own: an inbox's `.xfer`, or a file being freed."""
        if name.lower() == paths.STAGING:
            return Skipped(path + name, source + name, "that name is reserved for inboxes")
        if not paths.is_private(name):
            return self._examine(source + name, path + name, place)
        if delete.is_in_use(name) or not os.path.lexists(source + name):
            return None
        reason = "an interrupted --move left it; `xfer trace` on it tells what to rename it to"
        return Failed(path + name, source + name, reason)

    def _examine(self, source: bytes, path: bytes, place: Place) -> Original | Problem:
        try:
            status = os.lstat(source)
            if len(path) > paths.PATH_LIMIT:
                paths.check_path(path)
        except (OSError, XferError) as error:
            return Failed(path, source, advice(error))
        bits = stat.S_IFMT(status.st_mode)
        kind = paths.KINDS.get(bits)
        if kind is None:
            return Skipped(path, source, f"it is {_SPECIAL.get(bits, 'a device')}")
        if source == self._home:
            return Skipped(path, source, "it is this node's home, and holds its secret key")
        return Original(source, path, kind, status, place)


def inboxes_above(source: bytes) -> frozenset[str]:
    """The markers of the inboxes that the path lies in."""
    return frozenset(filter(None, map(paths.marker_of, ancestors(source))))


def _unsorted(directory: bytes) -> Iterator[bytes]:
    with os.scandir(directory) as entries:
        yield from (entry.name for entry in entries)


def _sorted_runs(directory: bytes) -> Iterator[list[bytes]]:
    """The directory's names in sorted runs, which start short so that shipping starts early.

    Each run makes a sink rewrite its whole index of path owners, so later runs are long.
    """
    most, names, size = _FIRST_SORTED_BYTES, list[bytes](), 0
    with os.scandir(directory) as entries:
        while more := [entry.name for entry in islice(entries, BATCH_FILES)]:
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
