"""Scan only what a send's rules and its list of names choose, as rsync would."""

import os
from collections.abc import Iterator, Sequence

from xfer.formats.events import Failed
from xfer.fs import paths
from xfer.origin.inputs.scan import Examine, Problem, Scanner, inboxes_above
from xfer.origin.inputs.send import files_from_list
from xfer.origin.inputs.send.include_exclude import IncludeExcludeFilter
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.origin.originals import Original, Place, Root, advice


class FilteredScanner(Scanner):
    """Scans only what the job's `--include` and `--exclude` rules take."""

    def __init__(self, job: SendJob, roots: Sequence[Root], home: bytes) -> None:
        super().__init__(roots, home, on_unfinished=job.on_unfinished())
        self._filter = IncludeExcludeFilter(job.rules)

    def _walk(self, root: Root) -> Iterator[Original | Problem]:
        # Patterns start at the root's name, or inside it if it was given with a slash.
        top = root.path if root.contents_only or root.has_slash else os.path.dirname(root.path)
        self._top_bytes = len(top) + bool(top)
        is_directory = os.path.isdir(root.source) and not os.path.islink(root.source)
        if top == root.path or self._takes_path(root.path, is_directory):
            yield from super()._walk(root)

    def _entries(self, directory: Original, examine: Examine) -> Iterator[Original | Problem]:
        return filter(self._takes, super()._entries(directory, examine))

    def _takes(self, item: Original | Problem) -> bool:
        if isinstance(item, Failed) and self._takes_path(item.path, True):  # May be a directory.
            return True
        return self._takes_path(item.path, isinstance(item, Original) and item.kind == "directory")

    def _takes_path(self, path: bytes, is_directory: bool) -> bool:
        return self._filter.takes(b"/" + path[self._top_bytes :], is_directory)


class FilesFromScanner(FilteredScanner):
    """Scans the names of `--files-from`, by walking its one root and the sorted list in step."""

    def __init__(self, job: SendJob, roots: Sequence[Root], home: bytes) -> None:
        super().__init__(job, roots, home)
        self._keys, self._is_recursive = files_from_list.read(home, job.listed), job.recursive
        self._key: bytes | None = None  # The next listed name, with a NUL for each slash.
        self._is_whole = False  # Whether all entries of the next directory are wanted.

    def _walk(self, root: Root) -> Iterator[Original | Problem]:
        try:
            self._key = next(self._keys, None)
        except OSError as error:
            yield Failed(root.path, root.source, f"its list of names is lost: {advice(error)}")
            return
        self._is_whole, last = self._take(b""), b""
        for item in super()._walk(root):
            if isinstance(item, Original):
                # Skip a directory that only leads to listed names, if none of them was taken.
                if item.stays and not paths.lies_in(last, item.path):
                    continue
                last = item.path
            yield item

    def _entries(self, directory: Original, examine: Examine) -> Iterator[Original | Problem]:
        inside = directory.path[self._top_bytes :].replace(b"/", b"\0")
        prefix, is_whole, named = inside + b"\0" * bool(inside), self._is_whole, set()
        is_deep = is_whole and self._is_recursive
        self._with_control_files.add(directory.source)  # The list may omit control files.
        while self._key is not None and self._key.startswith(prefix):
            name = self._key[len(prefix) :].partition(b"\0")[0]
            if is_whole:
                named.add(name)
            yield from self._named(prefix + name, examine(name), directory, is_whole)
        if not is_whole:
            return
        others = (name for name in self._names_in(directory.source) if name not in named)
        for item in filter(self._takes, filter(None, map(examine, others))):
            self._is_whole = is_deep
            yield item

    def _named(
        self, key: bytes, item: Original | Problem | None, parent: Original, is_wanted: bool
    ) -> Iterator[Original | Problem]:
        """Yield the item for one name of the list, or failures for what is listed under it."""
        is_wanted |= self._take(key)
        has_slash = self._take(key + b"\0")
        leads_on = self._has_under(key)
        if isinstance(item, Original) and item.kind == "symlink" and (has_slash or leads_on):
            item = self._followed(item)
        is_directory = isinstance(item, Original) and item.kind == "directory"
        is_taken = item is not None and (is_wanted or has_slash) and self._takes(item)
        if isinstance(item, Original) and is_directory and (is_taken or leads_on):
            self._is_whole = is_taken and (has_slash or self._is_recursive)
            if not (is_taken and item.source == _below(parent, key)):
                # The directory only leads to what is listed, so a move leaves it.
                item.stays = True
            yield item
        elif isinstance(item, Original) and not is_directory and has_slash:
            yield item.failed("it is listed with a slash, but is not a directory")
        elif item and is_taken:
            yield item
        while self._key is not None and self._has_under(key):
            rest = self._key[len(key) :].replace(b"\0", b"/")
            reason = "a name above it is not a directory that can be sent; check the path"
            why = item.reason if item and not isinstance(item, Original) else reason
            path = os.path.join(parent.path, key.rpartition(b"\0")[2]) + rest
            yield Failed(path, _below(parent, key) + rest, why)
            self._take(self._key)

    def _followed(self, link: Original) -> Original | Problem:
        """Examine a symlink's target, because the list names a path through the link."""
        source, place = os.path.realpath(link.source), link.place
        if paths.lies_in(source, self._home):
            return link.failed("it leads into this node's home, which holds its secret key")
        inboxes = place.inboxes | inboxes_above(source)
        return self._examine(source, link.path, Place(place.root, place.mode, inboxes))

    def _take(self, key: bytes) -> bool:
        """Move past the next listed name if it is this one. Returns whether it was."""
        if self._key != key:
            return False
        self._key = next(self._keys, None)
        return True

    def _has_under(self, key: bytes) -> bool:
        return self._key is not None and self._key.startswith(key + b"\0")


def _below(parent: Original, key: bytes) -> bytes:
    return os.path.join(parent.source, key.rpartition(b"\0")[2])
