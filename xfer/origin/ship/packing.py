"""Group originals into shipments, and read them into packets in a worker.

A file is read once, straight into its packet, and its status is checked afterwards. A packet that
is made a second time, for a sink that lags, must come out the same.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from msgspec import Struct, structs

from bus.keys import SecretKey
from bus.log_lines import timestamp
from bus.signed_streams import Topic
from xfer.base.errors import XferError
from xfer.base.worker_lanes import Lane
from xfer.formats import event_lines
from xfer.formats.events import Failed, File, Names, Planned
from xfer.formats.packet import digests, manifest, pieces_digest
from xfer.formats.packet.digests import Hasher
from xfer.formats.packet.jar import PAYLOAD_BYTES, Manifest, PacketWriter
from xfer.formats.packet.manifest import Entry, Header, Holes
from xfer.fs import durable, filesystems, linux, sparse
from xfer.fs.paths import CARRIED_MODE, fingerprint, status_text, tick_of
from xfer.origin.originals import HAS_CHANGED, Original, Reading, advice

# Longer than any file system's tick, so that a later write is sure to change ctime.
_SETTLED_NS = 2_000_000_000
_FILES_PER_PROBE = 32  # If the first of so many files is cached, the others are taken to be.
_KEPT_DIGEST_BYTES = 8  # Of each piece, to tell whether it comes out the same a second time.


class HasChanged(XferError):
    def __init__(self) -> None:
        super().__init__(HAS_CHANGED)


class ShipmentSettings(Struct, frozen=True):
    """What the shipments of one send, or of one group of a watch's files, have in common."""

    topic: Topic
    algorithm: str
    into_depth: int = 0
    priority: int = 5
    rank: int = 0
    inboxes: frozenset[str] = frozenset()  # The markers of more inboxes that must not get these.
    lane: Lane = "read"  # Where the originals are scanned and read.

    def plan(self, originals: Sequence[Original], sinks: Names, compare: Names = ()) -> Planned:
        """The plan of a shipment of these originals. The shipper gives it its name."""
        mode, inboxes = 0o777, set(self.inboxes)
        for place in {id(original.place): original.place for original in originals}.values():
            mode &= place.mode
            inboxes |= place.inboxes
        plan = Planned(
            "",
            sinks,
            self.algorithm,
            compare=compare,
            priority=self.priority,
            rank=self.rank,
            directory_mode=f"{mode | 0o700:03o}",
            into_depth=self.into_depth,
            inboxes=tuple(sorted(marker for marker in inboxes if marker.isalnum())),
        )
        if (packets := packets_of(originals)) == 1:
            return plan
        (file,) = originals
        plan = structs.replace(plan, packets=packets, known_digest=file.known_digest.hex())
        return with_first_file(plan, file)


class Contents(Struct):
    """What a shipment turned out to hold, once all of it has been read."""

    digest: str  # Of its last manifest, which covers all before it. A receipt must quote it.
    files: int = 0
    size: int = 0
    readings: list[Reading] = []
    lines: str = ""
    changed: list[Original] = []
    failed: list[Failed] = []
    spare: list[Original] = []  # Left for another shipment: the manifest had no room for them.


class BuiltPacket(Struct):
    """A signed packet that is ready to be queued."""

    header: Header
    manifest: Manifest
    jar: memoryview
    contents: Contents | None = None  # Given only the first time that the last packet is made.
    is_hole: bool = False  # It has no payload, so its manifest alone is sent.


class Packer(Protocol):
    """Makes the packets of one shipment. Only `make` may block."""

    def originals(self) -> list[Original]:
        """The originals that the packer keeps in memory. By default there are none."""
        return []

    def payload_bytes(self, number: int) -> int: ...

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket: ...


def with_first_file(plan: Planned, file: Original) -> Planned:
    """A plan of several packets names its first file, whose `file` line is logged much later."""
    status = status_text(file.status)
    return structs.replace(plan, path=file.path, source=file.source, status=status)


def in_shipments(originals: Sequence[Original]) -> Iterator[list[Original]]:
    """Group the originals: small files share a packet, and each large file goes alone."""
    bundle: list[Original] = []
    room = PAYLOAD_BYTES
    for original in originals:
        size = original.size
        if size > PAYLOAD_BYTES:
            yield [original]
            continue
        if size > room:
            yield bundle
            bundle, room = [], PAYLOAD_BYTES
        bundle.append(original)
        room -= size
    if bundle:
        yield bundle


def in_bounded_shipments(
    originals: Sequence[Original], files: int, name_bytes: int
) -> Iterator[list[Original]]:
    """Like `in_shipments`, but also bound the files and the bytes of names in each group."""
    batch: list[Original] = []
    size = 0
    for original in originals:
        batch.append(original)
        size += len(original.source) + len(original.path)
        if len(batch) >= files or size > name_bytes:
            yield from in_shipments(batch)
            batch, size = [], 0
    yield from in_shipments(batch)


def packets_of(originals: Sequence[Original]) -> int:
    return max(1, -(-originals[0].size // PAYLOAD_BYTES)) if len(originals) == 1 else 1


def packer(originals: list[Original], growing: bool = False, fills_holes: bool = False) -> Packer:
    if originals[0].size > PAYLOAD_BYTES:
        return LargeFilePacker(originals[0], growing, digest=None, fills_holes=fills_holes)
    return SmallFilePacker(originals, growing)


class SmallFilePacker:
    """Packs small files into one packet, leaving out any that changes or cannot be read."""

    def __init__(
        self, originals: list[Original], growing: bool = False, digest: str | None = None
    ) -> None:
        self._originals, self._growing, self._digest = originals, growing, digest
        self._size = sum(original.size for original in originals)

    def originals(self) -> list[Original]:
        return self._originals

    def payload_bytes(self, number: int) -> int:
        return self._size

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        digest_of = header.digests().of
        name_bytes = sum(len(original.path) for original in self._originals)
        writer = PacketWriter(header, self._size, len(self._originals), name_bytes)
        contents = Contents("")
        _wait_past_tick(max((o.status.st_ctime_ns for o in self._originals), default=0))
        _read_ahead(self._originals)
        for original in self._originals:
            try:
                entry = _entry(header, original)
                payload = writer.place(entry.name, entry.length)
                status, entry.attributes = _read(original, payload, 0)
                if not _is_as_planned(original, status, self._growing):
                    original, entry = _read_anew(header, original, status, payload)
                entry.digest = digest_of(payload)
                if original.known_digest not in (b"", entry.digest):
                    raise HasChanged
            except HasChanged:
                contents.changed.append(original)
                continue
            except OSError as error:
                contents.failed.append(original.failed(advice(error)))
                continue
            if writer.add(entry, payload):
                contents.readings.append(Reading(original, entry.digest))
            elif contents.readings:
                contents.spare.append(original)
            else:
                contents.failed.append(original.failed("its attributes do not fit a manifest"))
        signed, jar = writer.finish(header, key)
        if self._digest is not None:
            if signed.digest.hex() != self._digest:
                raise HasChanged
            return BuiltPacket(header, signed, jar)
        self._digest = contents.digest = signed.digest.hex()
        self._originals = [reading.original for reading in contents.readings]
        return BuiltPacket(header, signed, jar, _completed(contents, header, utc_us))


class LargeFilePacker:
    """Packs one large file in pieces, and makes the last only if the file never changed."""

    def __init__(
        self, original: Original, growing: bool, digest: str | None, fills_holes: bool = False
    ) -> None:
        """Unless `fills_holes` is set, a piece that is all hole gets a jar with no payload."""
        self._original, self._growing, self._digest = original, growing, digest
        self._fills_holes = fills_holes
        self._whole: Hasher | None = None
        self._pieces = pieces_digest.PiecesDigest()
        self._seen = bytearray()  # The first bytes of each piece's digest.
        self._is_settled = False

    def originals(self) -> list[Original]:
        return [self._original]

    def payload_bytes(self, number: int) -> int:
        return min(PAYLOAD_BYTES, self._original.size - number * PAYLOAD_BYTES)

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        if self._whole is None:
            _wait_past_tick(self._original.status.st_ctime_ns)
            self._is_settled = _is_settled(self._original, utc_us)
            self._whole = header.digests().new()
        while self._pieces.count < number:  # No sink needs these, but the file's digest does.
            self._read_piece(header, self._pieces.count, self._whole)
        header, writer, entry, payload = self._read_piece(header, number, self._whole)
        if entry.holes and entry.digest == digests.of_zeros(header.digests(), entry.length):
            entry.holes = "only"
        is_last, whole = number == header.piece_of()[1] - 1, self._whole.digest()
        if is_last:
            if self._original.known_digest not in (b"", whole):
                raise HasChanged
            digest = self._pieces.hexdigest()
            header = structs.replace(header, file_digest=whole.hex(), pieces_digest=digest)
        if not writer.add(entry, payload):
            raise XferError("its attributes do not fit a manifest")
        signed, jar = writer.finish(header, key)
        if len(payload) < entry.length:
            jar = signed.hollow()
        made = BuiltPacket(header, signed, jar, is_hole=entry.holes == "only")
        if is_last and self._digest is None:
            self._digest = signed.digest.hex()
            readings = [Reading(self._original, whole, self._is_settled)]
            made.contents = _completed(Contents(self._digest, readings=readings), header, utc_us)
        elif is_last and signed.digest.hex() != self._digest:
            raise HasChanged
        return made

    def _read_piece(
        self, header: Header, number: int, whole: Hasher
    ) -> tuple[Header, PacketWriter, Entry, memoryview]:
        header = header.at_piece(number)
        entry = _entry(header, self._original)
        entry.offset, entry.length = number * PAYLOAD_BYTES, self.payload_bytes(number)
        is_hole = not self._fills_holes and _is_hole(self._original, entry)
        length = 0 if is_hole else entry.length
        writer = PacketWriter(header, length, 1, len(entry.path))
        payload = writer.place(entry.name, length)
        status, entry.attributes = _read(self._original, payload, entry.offset)
        if not _is_as_planned(self._original, status, self._growing):
            raise HasChanged
        if is_hole:
            entry.digest = digests.of_zeros(header.digests(), entry.length)
        else:
            entry.digest = header.digests().of(payload)
        short_digest = entry.digest[:_KEPT_DIGEST_BYTES]
        if number == self._pieces.count:
            whole.update(payload)
            digests.add_zeros(whole, entry.length - length)
            self._pieces.add(number, pieces_digest.record(entry))
            self._seen += short_digest
        elif not self._seen.startswith(short_digest, _KEPT_DIGEST_BYTES * number):
            raise HasChanged
        return header, writer, entry, payload


def _entry(header: Header, original: Original) -> Entry:
    path, kind, status, size = original.path, original.kind, original.status, original.size
    has_holes: Holes = "some" if original.has_holes() else ""
    name = manifest.entry_name(header, path, kind)
    mode = status.st_mode & CARRIED_MODE[kind]
    return Entry(name, path, kind, size, mode, status.st_mtime_ns, 0, size, b"", has_holes)


def _is_hole(original: Original, entry: Entry) -> bool:
    if not entry.holes or original.reader:
        return False
    with durable.opened(original.source, durable.READ) as fd:
        return sparse.is_hole(fd, entry.offset, entry.length)


def _read_ahead(originals: list[Original]) -> None:
    """Ask the kernel to start reading these files, skipping runs that seem to be cached."""
    files = [o for o in originals if o.kind == "file" and o.status.st_size and not o.reader]
    for start in range(0, len(files) - 1, _FILES_PER_PROBE):
        for file in files[start : start + _FILES_PER_PROBE]:
            with suppress(OSError), durable.opened(file.source, durable.READ) as fd:
                if linux.read_ahead(fd, file.size):
                    continue
            break


def _read(
    original: Original, payload: memoryview, offset: int
) -> tuple[os.stat_result, linux.Attributes]:
    """Fill the payload. Returns the original's status after the read, and its attributes."""
    if original.reader:
        return original.status, original.reader(payload, offset)
    if original.kind == "symlink":
        target = os.readlink(original.source)
        if len(target) != len(payload):
            raise HasChanged
        payload[:] = target
        return os.lstat(original.source), ()
    fd = os.open(original.source, durable.READ)
    try:
        if original.may_be_mapped and not offset:
            linux.expose_mapped_writes(fd)
        if not (sparse.read_at if original.is_sparse else durable.read_at)(fd, payload, offset):
            raise HasChanged
        attributes = linux.read_attributes(fd)
        # A directory keeps its status from the scan, since a move changes it by deleting files.
        return original.status if original.kind == "directory" else os.fstat(fd), attributes
    finally:
        os.close(fd)


def _is_as_planned(original: Original, status: os.stat_result, growing: bool) -> bool:
    if growing:  # Only the bytes planned must stay the same, which their digest checks.
        return status.st_ino == original.status.st_ino
    return fingerprint(status) == fingerprint(original.status)


def _read_anew(
    header: Header, original: Original, status: os.stat_result, payload: memoryview
) -> tuple[Original, Entry]:
    """Read again a file whose times have moved, as when we delete another of its hard links."""
    # Such a change voids earlier receipts. A sink may have touched the file when it confirmed to
    # another node that it holds the file already.
    is_same_file = status.st_ino == original.status.st_ino
    if original.known_digest or not is_same_file or status.st_size != original.status.st_size:
        raise HasChanged
    original = original.with_status(status)
    entry = _entry(header, original)
    _wait_past_tick(status.st_ctime_ns)
    after, entry.attributes = _read(original, payload, 0)
    if fingerprint(after) != fingerprint(status):
        raise HasChanged
    return original, entry


def _wait_past_tick(ctime_ns: int) -> None:
    """Sleep until the file system's clock has passed this ctime.

    A write within the same tick would change no time, so it must come before our read.
    """
    tick_ns = tick_of(ctime_ns)
    if 0 < (left_ns := ctime_ns + tick_ns - time.time_ns()) <= tick_ns:
        time.sleep(left_ns / 1e9)


def _is_settled(original: Original, utc_us: int) -> bool:
    """Whether any later write is sure to change the file's ctime.

    That needs an old ctime and no open writer, since a write through a mapping may change no time.
    """
    if original.reader or utc_us * 1000 - original.status.st_ctime_ns < _SETTLED_NS:
        return False
    with durable.opened(original.source, durable.READ) as fd:
        return filesystems.of(fd).stamps_mapped_writes and filesystems.watch_for_writers(fd) is True


def _completed(contents: Contents, header: Header, utc_us: int) -> Contents:
    """Add the totals, and the `file` lines for the log."""
    logged_at = timestamp(utc_us)
    lines = []
    for index, reading in enumerate(contents.readings, header.first):
        o, size, digest = reading.original, reading.original.size, reading.digest.hex()
        contents.size += size
        status = status_text(o.status)
        file = File(header.shipment, index, o.path, o.source, o.kind, size, digest, status)
        lines.append(event_lines.file_line(logged_at, header.origin, file))
    contents.files, contents.lines = len(lines), "".join(lines)
    return contents
