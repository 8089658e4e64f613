"""Describe originals as they were found, and turn the arguments of a send into its roots."""

import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import Struct, structs

from xfer.base.errors import XferError, cause, show
from xfer.formats.events import CHANGED, REFUSED, UNDELETED, Failed
from xfer.formats.packet.digests import Algorithm
from xfer.formats.packet.survey_packet import Look
from xfer.fs import durable, paths, sparse
from xfer.fs.linux import Attributes
from xfer.fs.paths import CARRIED_MODE, Kind, size_and_mtime

HAS_CHANGED = "it changed while it was being sent"

Reader = Callable[[memoryview, int], Attributes]  # Fills a payload from an offset.


class Root(Struct, frozen=True):
    """A file or directory that a scan starts from."""

    source: bytes  # Absolute, with no symlink before its last part.
    path: bytes  # In the inbox.
    contents_only: bool = False  # Given as `DIR/.`
    stays: bool = False  # Never removed: the user named it through `.` or a symlink.
    has_slash: bool = False  # Given as `DIR/`, which moves the anchor of patterns into it.


class Place(Struct, frozen=True):
    """What the originals of one directory share."""

    root: Root
    mode: int  # The permissions that all directories from the root down to here grant.
    inboxes: frozenset[str]  # The markers of the inboxes that this lies in.


class Original(Struct, gc=False):
    """A file, symlink or directory at the origin, with its status when it was found."""

    source: bytes
    path: bytes
    kind: Kind
    status: os.stat_result
    place: Place
    known_digest: bytes = b""  # The digest that earlier receipts for this version confirmed.
    stays: bool = False  # A directory that a move must leave, even if it is empty.
    reader: Reader | None = None  # If given, it is read in place of the file at `source`.
    is_sparse: bool | None = None  # None until `has_holes` has found out.
    may_be_mapped: bool = False  # An unseen writer may have it mapped into memory.

    @property
    def size(self) -> int:
        return 0 if self.kind == "directory" else self.status.st_size

    def survey_entry(self) -> Look:
        status, kind = self.status, self.kind
        mode = status.st_mode & CARRIED_MODE[kind]
        return Look(self.path, kind, self.size, mode, status.st_mtime_ns)

    def has_holes(self) -> bool:
        """Whether the file is sparse. This may open the file, so only a worker may call it."""
        if self.is_sparse is None:
            self.is_sparse = self.kind == "file" and paths.has_few_blocks(self.status)
            if self.is_sparse and not self.reader:
                with suppress(OSError), durable.opened(self.source, durable.READ) as fd:
                    self.is_sparse = sparse.is_sparse(fd, self.status)
        return self.is_sparse

    def may_have_holes(self) -> bool:
        """Estimate `has_holes` without touching the file system."""
        return paths.has_few_blocks(self.status) if self.is_sparse is None else self.is_sparse

    def read_digest(self, algorithm: Algorithm, offset: int, length: int) -> bytes | None:
        """Hash that part of a file, or a symlink's whole target. None if it cannot be read."""
        with suppress(OSError):
            if self.kind == "symlink":
                return algorithm.of(os.readlink(self.source))
            with durable.opened(self.source, durable.READ) as fd:
                return algorithm.of_file(fd, offset, length)
        return None

    def is_only_touched_since(self, logged_status: str) -> bool:
        """Whether it has the logged size, mtime and mode. Its ctime and inode may differ."""
        then, now = paths.status_from(logged_status), self.status
        return then.st_mode == now.st_mode and size_and_mtime(then) == size_and_mtime(now)

    def must_stay(self) -> bool:
        """Whether it is a directory that a move leaves, even if it is empty."""
        root = self.place.root
        is_named = root.stays and self.source == root.source
        return self.kind == "directory" and (self.stays or is_named)

    def failed(self, reason: str) -> Failed:
        return Failed(self.path, self.source, reason)

    def refused(self, sink: str, reason: str) -> Failed:
        return Failed(self.path, self.source, f"{sink} refused it: {reason}", REFUSED, sink)

    def undeleted(self, reason: str) -> Failed:
        return Failed(self.path, self.source, f"delivered, but not deleted: {reason}", UNDELETED)

    def changed(self) -> Failed:
        return Failed(self.path, self.source, HAS_CHANGED, CHANGED)

    def with_status(self, status: os.stat_result) -> "Original":
        return structs.replace(self, status=status, is_sparse=None)


class Reading(Struct, gc=False):
    """An original as it was shipped. Only this very content may be deleted."""

    original: Original
    digest: bytes
    is_settled: bool = False  # Any write since would show in the fingerprint.


def find_roots(
    arguments: Sequence[bytes], into: bytes, move: bool
) -> tuple[list[Root], list[Failed]]:
    """Give each argument its path in the inbox, as `cp -r` would, or else a failure."""
    roots: dict[bytes, Root] = {}
    failures = []
    for argument in arguments:
        try:
            root = _root(argument, into)
            rival = roots.setdefault(root.path, root)
            if rival.source != root.source:
                raise XferError(_same_name(rival))
        except (OSError, XferError) as error:
            failures.append(Failed(b"", os.path.abspath(argument), advice(error)))
    sources = {root.source for root in roots.values()}
    contents = roots.get(into)
    for root in list(roots.values()):
        name = os.path.basename(root.path)
        if move and not sources.isdisjoint(ancestors(root.source)):
            reason = "it lies in another path being moved, and goes only as a part of that"
        elif contents and root is not contents and os.path.lexists(contents.source + b"/" + name):
            reason = _same_name(contents)
        else:
            continue
        failures.append(Failed(root.path, roots.pop(root.path).source, reason))
    return list(roots.values()), failures


def roots_containing(roots: Sequence[Root], inbox: bytes, marker: str) -> list[Root]:
    """The roots that contain a sink's inbox, if that is on this machine."""
    if paths.marker_of(inbox) != marker:
        return []
    return [root for root in roots if paths.lies_in(os.path.realpath(inbox), root.source)]


def stat_again(originals: Sequence[Original]) -> tuple[list[Original], list[Failed]]:
    """The originals with their present status, and a failure for each that has gone."""
    found, failures = [], []
    for original in originals:
        try:
            status = os.lstat(original.source)
            parent = os.path.dirname(original.source)
            kind = paths.KINDS.get(stat.S_IFMT(status.st_mode))
            if kind != original.kind or os.path.realpath(parent) != parent:
                raise XferError("something else took its place; run again")
            found.append(structs.replace(original.with_status(status), known_digest=b""))
        except (OSError, XferError) as error:
            failures.append(original.failed(advice(error)))
    return found, failures


def ancestors(path: bytes) -> list[bytes]:
    """The directories above an absolute path, the nearest first."""
    found = []
    while (parent := os.path.dirname(path)) != path:
        found.append(path := parent)
    return found


def advice(error: Exception) -> str:
    """The cause of an error in reading an original, with the next step if one is known."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return f"{cause(error)}; check the path"
    if isinstance(error, PermissionError):
        return f"{cause(error)}; make it readable and run again"
    return cause(error)


def _root(argument: bytes, into: bytes) -> Root:
    os.lstat(argument)
    parent, name = os.path.split(argument.rstrip(b"/"))
    if name in (b"", b".", b".."):
        return Root(os.path.realpath(argument), into, contents_only=True, stays=True)
    path = os.path.join(into, name)
    paths.check_path(path)
    source = os.path.join(os.path.realpath(parent), name)
    has_slash = argument.endswith(b"/")
    if has_slash and os.path.islink(source):
        return Root(os.path.realpath(source), path, stays=True, has_slash=True)
    return Root(source, path, has_slash=has_slash)


def _same_name(rival: Root) -> str:
    return f"it would get the same name as {show(rival.source)} gives; send it with --into"
