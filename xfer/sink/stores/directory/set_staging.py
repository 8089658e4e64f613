"""Put an atomic set together from its packets, on disk.

Its staging directory holds `tree/`, laid out as the inbox will be; `manifests/`, one for each
packet taken; and `ballast`, which claims the space of what has yet to come. Nothing is synced until
the end, so after an interruption a manifest is only a hint, and what it lists is read back.
"""

import errno
import os
import re
import stat
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from hashlib import sha256

from msgspec import structs

from xfer.base.errors import DamagedPacket, XferError, cause
from xfer.base.ranges import Ranges
from xfer.formats.packet import manifest, pieces_digest
from xfer.formats.packet.digests import Algorithm
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import MANIFEST_LIMIT, SET_NAME_BYTES, Entry, Header
from xfer.fs import durable, linux, walk_by_descriptor
from xfer.fs.durable import SyncBarrier
from xfer.fs.paths import Fingerprint
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.stores.directory import compare, file_writer, staging, subtree_staging
from xfer.sink.stores.directory.inbox import Inbox, InboxMissing, InboxTree, OpenInbox
from xfer.sink.stores.directory.large_file_staging import check_piece
from xfer.sink.stores.directory.staging import Staged, StagingSpoilt

TREE, SHOWN = b"tree", b"shown"
_MANIFESTS, _BALLAST = b"manifests", b"ballast"
_STAGED, COMPARED = b"s", b"c"  # The first byte of a kept manifest. Its SHA-256 follows.
_TEXT_AT = 1 + 32
_MANIFESTS_LIMIT = 6 * SET_NAME_BYTES
_is_number = re.compile("0|[1-9][0-9]*").fullmatch


class Unmatched(XferError):
    """These packets came hollow, and the inbox does not hold what they describe."""

    def __init__(self, packets: Ranges) -> None:
        self.packets = packets


class SetStaging:
    """Owns a set's staging directory.

    Workers may write the pieces of large files at once, but other packets only one at a time.
    """

    def __init__(
        self,
        inbox: Inbox,
        dir_name: str,
        needed_bytes: int,
        compares: PathOwnersIndex | None = None,
        path: bytes = b"",
    ) -> None:
        """If the set is to be compared with the inbox, `compares` says whose files lie there."""
        self._inbox, self._dir_name = inbox, dir_name
        self._needed_bytes, self._compares = needed_bytes, compares
        self._lock = threading.Lock()
        self._barrier = staging.open_directory(inbox, dir_name, path, expected=1 << 30)
        # This also removes the `SHOWN` mark of the set that this one resumes.
        staging.clear_strays(self._barrier.fd, _is_expected)
        for name in (TREE, _MANIFESTS):
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=self._barrier.fd)
        with _directory(self._barrier.fd, _MANIFESTS) as fd:
            staging.clear_strays(fd, _is_manifest)
        self._refusals: dict[int, str] = {}
        self._seen: dict[int, Fingerprint] = {}  # The files that the inbox holds already.
        self._written: set[int] = set()  # Large files that are staged, or must be.
        self._made: set[bytes] = set()  # The paths of the large files that have a piece on disk.
        # For each large file that was found empty, the packets written to it since.
        self._begun: dict[bytes, Ranges] = {}
        # For each large file, the packets that were only compared.
        self._compared: dict[int, Ranges] = {}

    def journalled(self, packets: int) -> Ranges:
        with _directory(self._barrier.fd, _MANIFESTS) as fd:
            numbers = [int(name) for name in os.listdir(fd) if _is_number(name)]
        if max(numbers, default=0) >= packets - 1:
            raise StagingSpoilt("its staging directory holds packets of another set")
        return Ranges(n for n in numbers if _recall(self._barrier.fd, n)[0] == _STAGED)

    def recheck(self, numbers: Ranges, algorithm: Algorithm) -> dict[int, bytes]:
        good = {}
        for number in numbers:
            with suppress(OSError, XferError), self._tree() as tree:
                text = _recall(self._barrier.fd, number)[1]
                header = manifest.read_header(text)
                for entry in manifest.read_entries(text, header):
                    self._read_back(tree, header, entry, algorithm)
                self._keep(number, _STAGED, text)  # An earlier process may have failed to write it.
                if header.pieces > 1:
                    self._written.add(header.first)
                    self._made.add(entry.path)
                good[number] = pieces_digest.record_in_set(number, text)
        return good

    def take(self, packet: Packet) -> bytes:
        header, text = packet.header, packet.manifest.text
        entries, payloads = packet.verify()
        record = pieces_digest.record_in_set(header.packet, text)
        if not entries:
            return record
        earlier = _recall(self._barrier.fd, header.packet)[1]
        if earlier and pieces_digest.record_in_set(header.packet, earlier) != record:
            raise StagingSpoilt("the staged files are not those that the origin read")
        if packet.is_hollow and self._is_in_inbox(header, entries):
            self._keep(header.packet, COMPARED, text)
            return record
        if packet.is_hollow and not (header.pieces > 1 and packet.may_be_hole()):
            raise Unmatched(Ranges([header.packet]))
        # The manifest comes first, so that no file is staged without being listed.
        self._keep(header.packet, _STAGED, text)
        if header.pieces == 1:  # A large file draws all of its space when it is made.
            with self._lock:
                self._draw(sum([e.size for e in entries if not e.holes]))
        with self._tree() as tree:
            for index, entry in enumerate(entries, header.first):
                try:
                    if header.pieces > 1:
                        self._write_piece(tree, header, entry, payloads)
                    else:
                        self._seen.pop(index, None)
                        self._write(tree, header, entry, payloads[index - header.first])
                except (OSError, XferError) as error:
                    self._refuse(index, error)
        return record

    def finish(self, header: Header, text: bytes, digest: pieces_digest.PiecesDigest) -> Staged:
        """Call with the seal, once every packet is in."""
        for index in self._written:
            self._seen.pop(index, None)
        if mixed := [self._compared.pop(i) for i in self._written.intersection(self._compared)]:
            raise Unmatched(Ranges(number for numbers in mixed for number in numbers))
        entries = entries_in(self._barrier.fd, header)
        if not self._refusals:
            self._check_tree(entries)
        with self._tree() as tree:
            for index in sorted(self._written - self._refusals.keys()):
                directory, name = tree.parent_of(entries[index].path, header)
                with durable.opened(name, durable.READ, dir_fd=directory) as fd:
                    try:
                        file_writer.set_metadata(fd, entries[index], self._inbox)
                    except (OSError, XferError) as error:
                        self._refuse(index, error)
                    self._barrier.add(fd)
        with _directory(self._barrier.fd, _MANIFESTS) as fd:
            self._barrier.add(fd)
        self._barrier.add(self._barrier.fd)
        return Staged(
            self._dir_name, header, text, entries, self._barrier, self._refusals, seen=self._seen
        )

    def _tree(self) -> AbstractContextManager[InboxTree]:
        return staged_tree(self._inbox, self._barrier)

    def _refuse(self, index: int, error: Exception) -> None:
        """Note a file's refusal. The rest is still staged, so that every file at fault is named."""
        is_disks = isinstance(error, OSError) and not file_writer.is_refusal(error)
        if is_disks or isinstance(error, DamagedPacket | InboxMissing):
            raise error
        self._refusals[index] = cause(error)

    def _check_tree(self, entries: list[Entry]) -> None:
        """One rename may deliver the whole tree, so it must hold the set and nothing else."""
        files = {e.path: n for n, e in enumerate(entries) if e.kind != "directory"}
        staged = {path: index for path, index in files.items() if index not in self._seen}
        listed, directories = set[bytes](), set[bytes]()
        for listing in walk_by_descriptor.walk(self._barrier.fd, TREE):
            listed.update(listing.path + name for name in listing.files)
            directories.update(listing.path + name for name in listing.directories)
        wanted = {entry.path for entry in entries}
        wanted.update(subtree_staging.directories_of(b"", wanted))
        unlisted = staged.keys() - listed
        with self._tree() as tree:
            if not all(_is_staged(tree, path) for path in unlisted):
                raise StagingSpoilt("a file has been taken from its staging directory under .xfer")
            if unlisted and len(listed) < len(staged):
                # A disk may take two names for one, and not by case alone.
                reason = "that disk takes it for another name of its set; rename it"
                self._refusals |= {staged[path]: reason for path in unlisted}
            elif not unlisted:  # Otherwise the disk spells names its own way.
                for stray in sorted((listed | directories) - wanted, reverse=True):
                    parent, _, name = stray.rpartition(b"/")
                    walk_by_descriptor.remove(tree.enter(parent, None), name)

    def _keep(self, number: int, how: bytes, text: bytes) -> None:
        name = b"%b/%d" % (_MANIFESTS, number)
        with durable.opened(name, os.O_WRONLY | os.O_CREAT, 0o600, self._barrier.fd) as fd:
            kept = how + sha256(text).digest() + text
            durable.write_at(fd, kept, 0)
            os.ftruncate(fd, len(kept))
            self._barrier.add(fd)

    def _is_in_inbox(self, header: Header, entries: list[Entry]) -> bool:
        if not self._compares or header.first in self._written:
            return False
        seen = compare.matches(self._inbox, self._compares, header, entries)
        with self._lock:
            is_same = len(seen) == len(entries)
            if header.pieces == 1:
                self._seen |= {header.first + n: seen[n] for n in seen} if is_same else {}
            elif is_same := is_same and self._seen.setdefault(header.first, seen[0]) == seen[0]:
                self._compared.setdefault(header.first, Ranges()).add(header.packet)
            else:
                self._written.add(header.first)
        return is_same

    def _draw(self, size: int) -> None:
        """Free that much of the ballast. The first packet to need space claims the whole set's."""
        staging_fd = self._barrier.fd
        if not os.access(_BALLAST, os.F_OK, dir_fd=staging_fd):
            self._claim(self._needed_bytes)
        with durable.opened(_BALLAST, os.O_WRONLY, dir_fd=staging_fd) as fd:
            left = os.fstat(fd).st_size
            os.ftruncate(fd, max(0, left - size))
        if size > left:
            with self._inbox.opened() as opened:
                self._inbox.check_room(opened.staging, size)

    def _claim(self, size: int) -> None:
        with self._inbox.opened() as opened:
            self._inbox.check_room(opened.staging, size)
        with durable.opened(_BALLAST, os.O_WRONLY | os.O_CREAT, 0o600, self._barrier.fd) as fd:
            try:
                if size > 0 and file_writer.reserve(fd, size):
                    os.ftruncate(fd, size)
            except OSError as error:
                # EFBIG only says that no one file can be that large.
                if error.errno != errno.EFBIG:
                    os.unlink(_BALLAST, dir_fd=self._barrier.fd)
                    raise

    def _write(self, tree: InboxTree, header: Header, entry: Entry, payload: memoryview) -> None:
        # This only tests that the metadata can be set. The directory's files may be yet to come.
        if entry.kind == "directory":
            tree.check(entry.path)
            fd = tree.enter(entry.path, header)
            # Its mode stays as it is, since a chmod may clear its setgid bit.
            as_it_is = structs.replace(entry, mode=os.fstat(fd).st_mode)
            file_writer.set_metadata(fd, as_it_is, self._inbox)
            return
        directory, name = tree.parent_of(entry.path, header)
        try:
            staging.write_entry(self._inbox, self._barrier, (directory, name), entry, payload)
        except FileExistsError:  # An interrupted attempt has left the file.
            with self._lock:
                _status_of_own(tree, directory, name, entry)
                os.unlink(name, dir_fd=directory)
            staging.write_entry(self._inbox, self._barrier, (directory, name), entry, payload)

    def _write_piece(
        self, tree: InboxTree, header: Header, entry: Entry, payloads: list[memoryview]
    ) -> None:
        check_piece(header, entry, payloads)
        with ExitStack() as stack:
            with self._lock:
                self._written.add(header.first)
                directory, name = tree.parent_of(entry.path, header)
                with suppress(FileNotFoundError):
                    if _status_of_own(tree, directory, name, entry).st_mode & 0o600 != 0o600:
                        # An earlier attempt had given the file its final mode.
                        os.chmod(name, 0o600, dir_fd=directory)
                # If somebody has taken the file, a new one would silently lack the earlier pieces.
                making = 0 if entry.path in self._made else os.O_CREAT
                fd = os.open(name, os.O_RDWR | os.O_NOFOLLOW | making, 0o600, dir_fd=directory)
                stack.callback(os.close, fd)
                self._made.add(entry.path)
                is_unwritten = self._begin(fd, entry.path, header.packet)
                if os.fstat(fd).st_size != entry.size:  # Make room for the whole file.
                    self._draw(0 if entry.holes else entry.size)
                    if not entry.holes:
                        file_writer.reserve(fd, entry.size)
                    os.ftruncate(fd, entry.size)
            file_writer.write_piece(fd, entry, payloads, is_unwritten)
            self._barrier.add(fd)

    def _begin(self, fd: int, path: bytes, packet: int) -> bool:
        """Note a piece as begun. Returns whether its range of the file was never written before."""
        if not os.fstat(fd).st_size:
            self._begun[path] = Ranges()
        begun = self._begun.get(path)
        if begun is None or packet in begun:
            return False
        begun.add(packet)
        return True

    def _read_back(
        self, tree: InboxTree, header: Header, entry: Entry, algorithm: Algorithm
    ) -> None:
        """Raise unless the file is as it was written. A power loss may have undone any step."""
        if entry.kind == "directory":
            self._write(tree, header, entry, memoryview(b""))
            return
        directory, name = tree.parent_of(entry.path, header)
        is_whole = _status_of_own(tree, directory, name, entry).st_size == entry.size
        if entry.kind == "symlink":
            digest: bytes | None = algorithm.of(os.readlink(name, dir_fd=directory))
            os.utime(name, ns=file_writer.times_of(entry), dir_fd=directory, follow_symlinks=False)
        else:
            with durable.opened(name, durable.READ, dir_fd=directory) as fd:
                linux.drop_clean_pages(fd)
                digest = algorithm.of_file(fd, entry.offset, entry.length)
                if header.pieces == 1:
                    file_writer.set_metadata(fd, entry, self._inbox)
                self._barrier.add(fd)
        if not is_whole or digest != entry.digest:
            raise DamagedPacket("what was staged is damaged")


@contextmanager
def staged_tree(
    inbox: Inbox, on_staging: SyncBarrier, barrier: SyncBarrier | None = None
) -> Iterator[InboxTree]:
    with _directory(on_staging.fd, TREE) as root:
        opened = OpenInbox(root, on_staging.fd, "")
        with InboxTree(inbox, opened, barrier or on_staging) as tree:
            yield tree


def has_claimed(staging: int, dir_name: str) -> bool:
    """Whether the set in this staging directory has claimed its space already."""
    return os.access(os.path.join(dir_name.encode(), _BALLAST), os.F_OK, dir_fd=staging)


def entries_in(staging_fd: int, seal: Header) -> list[Entry]:
    """All entries of the set. Raises StagingSpoilt unless the kept manifests match the seal."""
    entries: list[Entry] = []
    digest, size = pieces_digest.PiecesDigest(), 0
    large: tuple[Header, Entry] | None = None  # The last piece, if its file has more.
    for number in range(seal.packets - 1):
        text = _recall(staging_fd, number)[1]
        if not text:
            raise StagingSpoilt("a manifest has gone from its staging directory")
        header = manifest.read_header(text)
        found = manifest.read_entries(text, header)
        digest.add(number, pieces_digest.record_in_set(number, text))
        size += 0 if header.piece else len(text)
        if size > _MANIFESTS_LIMIT:
            raise StagingSpoilt(f"its manifests are past the limit of {_MANIFESTS_LIMIT >> 20} MiB")
        if large:
            is_sound = _follows(*large, header, found[0])
        else:
            is_sound = (header.first, header.piece, found[0].offset) == (len(entries), 0, 0)
            entries += found
        large = (header, found[0]) if header.piece + 1 < header.pieces else None
        if not is_sound or (not large and found[0].offset + found[0].length != found[0].size):
            raise StagingSpoilt("its packets do not fit together")
        if header.pieces > 1:
            entries[-1] = found[0]
            # Only the last piece has the file's digest.
            entries[-1].digest = bytes.fromhex(header.file_digest)
    if large or not len({entry.path for entry in entries}) == len(entries) == seal.set_files:
        raise StagingSpoilt("its packets do not hold each of its files once")
    if digest.hexdigest() != seal.pieces_digest:
        raise StagingSpoilt("the staged files are not those that the origin read")
    return entries


def _follows(header: Header, entry: Entry, next_header: Header, following: Entry) -> bool:
    expected = (header.first, header.piece + 1, header.pieces, entry.path, entry.size)
    found = (next_header.first, next_header.piece, next_header.pieces)
    is_next = following.offset == entry.offset + entry.length
    return is_next and (*found, following.path, following.size) == expected


def _recall(staging_fd: int, number: int) -> tuple[bytes, bytes]:
    """Whether a packet was staged or compared, and its manifest. Both are empty if it is torn."""
    name = b"%b/%d" % (_MANIFESTS, number)
    with suppress(FileNotFoundError), durable.opened(name, durable.READ, dir_fd=staging_fd) as fd:
        kept = os.pread(fd, min(os.fstat(fd).st_size, MANIFEST_LIMIT + _TEXT_AT), 0)
        how, digest, text = kept[:1], kept[1:_TEXT_AT], kept[_TEXT_AT:]
        if sha256(text).digest() == digest:
            return how, text
    return b"", b""


def _status_of_own(tree: InboxTree, directory: int, name: bytes, entry: Entry) -> os.stat_result:
    """Raises if the name is taken by another entry of the set."""
    status = os.lstat(name, dir_fd=directory)
    tree.check_spelling(name)
    if (stat.S_ISREG if entry.kind == "file" else stat.S_ISLNK)(status.st_mode):
        return status
    raise XferError("its set holds another kind of thing under that name")


def _is_expected(name: str, mode: int) -> bool:
    if os.fsencode(name) == _BALLAST:
        return stat.S_ISREG(mode)
    return os.fsencode(name) in (TREE, _MANIFESTS) and stat.S_ISDIR(mode)


def _is_manifest(name: str, mode: int) -> bool:
    return _is_number(name) is not None and stat.S_ISREG(mode)


def _is_staged(tree: InboxTree, path: bytes) -> bool:
    with suppress(FileNotFoundError):
        directory, name = tree.parent_of(path)
        return not stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode)
    return False


def _directory(staging_fd: int, name: bytes) -> AbstractContextManager[int]:
    return durable.opened(name, durable.DIRECTORY, dir_fd=staging_fd)
