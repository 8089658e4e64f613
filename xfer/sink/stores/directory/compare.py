"""Compare a hollow packet's entries with what the inbox holds: by size and mtime, or by bytes.

A file that is hidden from the sender is never read, so a right guess at its size or digest gets the
same answer as a wrong one.
"""

import os
import stat
from contextlib import suppress

from xfer.base.errors import XferError
from xfer.base.ranges import Ranges
from xfer.formats.events import Surveyed
from xfer.formats.packet import pieces_digest
from xfer.formats.packet.digests import Algorithm
from xfer.formats.packet.jar import PAYLOAD_BYTES, Packet
from xfer.formats.packet.manifest import Entry, Header
from xfer.formats.packet.survey_packet import Look, PieceLook, read_survey
from xfer.fs import durable
from xfer.fs.paths import CARRIED_MODE, KINDS, STAGING, Fingerprint, fingerprint
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.stores.directory.inbox import Inbox, InboxTree
from xfer.sink.stores.directory.large_file_staging import last_entry
from xfer.sink.stores.directory.staging import Staged, directory_name


class Differs(XferError):
    """The inbox does not hold this file."""


def survey(inbox: Inbox, owners: PathOwnersIndex, packet: Packet) -> Surveyed:
    """Say which of a survey's files the inbox lacks, judging by size, mtime and mode."""
    looks, header = read_survey(packet), packet.header
    lacks, unsure, same, taken, refuses = [], [], [], [], []
    missing: bytes | None = None
    with inbox.opened() as opened, InboxTree(inbox, opened) as tree:
        hidden = owners.hidden_from(opened.marker, [look.path for look in looks], header.origin)
        for index, look in enumerate(looks):
            is_hidden = index in hidden and look.kind != "directory"
            if missing is not None and look.path.startswith(missing):
                lacks.append(index)
                continue
            try:
                directory, name = tree.parent_of(look.path)
            except (OSError, XferError):
                missing = look.path[: look.path.rfind(b"/") + 1] or None
                lacks.append(index)
                continue
            found = _lstat(directory, name)
            status = found if found and not is_hidden and _is_like(found, look) else None
            if status and look.digest and not _match(tree, _piece_of(look), header.digests()):
                status = None
            if status is None:
                lacks.append(index)
                if found:
                    taken.append(index)
                if found and _is_refused(inbox, found, look, is_hidden):
                    refuses.append(index)
            elif (
                status.st_mtime_ns != look.mtime_ns
                or status.st_mode & CARRIED_MODE[look.kind] != look.mode
            ):
                unsure.append(index)
            else:
                same.append(index)
        absent = tree.first_missing(os.path.dirname(looks[0].path)) if looks else b""
        if os.access(STAGING.upper(), os.F_OK, dir_fd=opened.root):
            # The disk ignores case, so a match may be a file whose name is spelt otherwise.
            unsure, same = unsure + same, []
        # Another origin's file may look the same by chance.
        paths = [looks[index].path for index in same]
        unsure += [same[n] for n in owners.of_others(opened.marker, paths, header.origin)]
    return Surveyed(
        shipment=header.shipment,
        inbox=bytes(inbox.path),
        marker=opened.marker,
        lacks=Ranges(lacks),
        unsure=Ranges(unsure),
        taken=Ranges(taken),
        refuses=Ranges(refuses),
        absent=absent,
    )


def _piece_of(look: PieceLook) -> Entry:
    """Only a whole piece is compared. With smaller ranges, a sender could guess byte by byte."""
    offset = min(look.piece * PAYLOAD_BYTES, look.size - look.size % PAYLOAD_BYTES)
    length = min(PAYLOAD_BYTES, look.size - offset)
    return Entry(b"", look.path, look.kind, look.size, 0, 0, offset, length, look.digest)


def _is_refused(inbox: Inbox, found: os.stat_result, look: Look, is_hidden: bool) -> bool:
    """Whether the existing file or directory would not give way to other content."""
    if stat.S_ISDIR(found.st_mode) or look.kind == "directory":
        return True
    return inbox.conflict == "refuse" or (is_hidden and inbox.conflict != "replace")


def compare_small_files(inbox: Inbox, owners: PathOwnersIndex, packet: Packet) -> Staged:
    entries, _ = packet.verify()
    header, manifest = packet.header, packet.manifest.text
    found = matches(inbox, owners, header, entries)
    return Staged(directory_name(header.shipment), header, manifest, entries, matches=found)


def matches(
    inbox: Inbox, owners: PathOwnersIndex, header: Header, entries: list[Entry]
) -> dict[int, Fingerprint]:
    """The entries whose bytes the inbox holds, each with the fingerprint of the inbox's file."""
    algorithm, (number, count) = header.digests(), header.piece_of()
    if count > 1 and not all(_is_usual_piece(entry, number) for entry in entries):
        return {}
    with inbox.opened() as opened, InboxTree(inbox, opened) as tree:
        hidden = owners.hidden_from(opened.marker, [entry.path for entry in entries], header.origin)
        found = {n: _match(tree, e, algorithm) for n, e in enumerate(entries) if n not in hidden}
    return {index: seen for index, seen in found.items() if seen}


class LargeFileComparison:
    """Takes the place of a `LargeFileStaging` when the inbox seems to hold the file already."""

    def __init__(self, inbox: Inbox, owners: PathOwnersIndex) -> None:
        self._inbox, self._owners = inbox, owners
        self._seen: set[Fingerprint] = set()

    def take(self, packet: Packet) -> bytes:
        (entry,), _ = packet.verify()
        seen = matches(self._inbox, self._owners, packet.header, [entry]).get(0)
        if seen is None:
            raise Differs
        self._seen.add(seen)
        return pieces_digest.record(entry)

    def finish(self, header: Header, manifest: bytes, digest: pieces_digest.PiecesDigest) -> Staged:
        entry = last_entry(header, manifest, digest)
        if len(self._seen) != 1:
            raise Differs
        found = {0: next(iter(self._seen))}
        return Staged(directory_name(header.shipment), header, manifest, [entry], matches=found)


def _is_usual_piece(entry: Entry, number: int) -> bool:
    """Only a whole piece is compared. With smaller ranges, a sender could guess byte by byte."""
    offset = number * PAYLOAD_BYTES
    return (entry.offset, entry.length) == (offset, min(PAYLOAD_BYTES, entry.size - offset))


def _lstat(directory: int, name: bytes) -> os.stat_result | None:
    with suppress(OSError):
        return os.lstat(name, dir_fd=directory)
    return None


def _is_like(status: os.stat_result, entry: Entry | Look) -> bool:
    """Whether the file is of the entry's kind and size."""
    is_same_size = entry.kind == "directory" or status.st_size == entry.size
    return is_same_size and KINDS.get(stat.S_IFMT(status.st_mode)) == entry.kind


def _match(tree: InboxTree, entry: Entry, algorithm: Algorithm) -> Fingerprint | None:
    with suppress(OSError, XferError):
        directory, name = tree.parent_of(entry.path)
        status = _lstat(directory, name)
        if status is None or not _is_like(status, entry) or entry.kind == "directory":
            return None
        if entry.kind == "symlink":
            is_same = algorithm.of(os.readlink(name, dir_fd=directory)) == entry.digest
        else:
            with durable.opened(name, durable.READ, dir_fd=directory) as fd:
                is_same = algorithm.of_file(fd, entry.offset, entry.length) == entry.digest
                is_same &= fingerprint(os.fstat(fd)) == fingerprint(status)
        return fingerprint(status) if is_same else None
    return None
