"""Read originals into the packets of one shipment. These run in a worker.

A file is read once, straight into its packet, and is looked at again afterwards. A packet that
is made a second time, for a sink that lags, must come out the same.
"""

import os
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from bus import keys
from bus.keys import SecretKey
from bus.lines import timestamp
from bus.streams import Topic
from xfer import durable, events, linux
from xfer.errors import XferError
from xfer.events import Failed
from xfer.packet import digests, manifest, pieces
from xfer.packet.jar import PAYLOAD_BYTES, Manifest, Writer
from xfer.packet.manifest import Entry, Header, Holes
from xfer.paths import CARRIED_MODE, fingerprint
from xfer.source.originals import Original, Reading, advice

# Longer than any file system's tick, so that a later write is sure to change ctime.
_SETTLED_NS = 2_000_000_000


class HasChanged(XferError):
    def __init__(self) -> None:
        super().__init__("it changed while it was being sent")


class Terms(Struct, frozen=True):
    """What the shipments of one send have in common."""

    topic: Topic
    algorithm: str
    into_depth: int = 0
    priority: int = 5

    def header(
        self, key: SecretKey, shipment: str, sinks: tuple[str, ...], originals: Sequence[Original]
    ) -> Header:
        mode = 0o777
        for original in originals:
            mode &= original.place.mode
        return Header(
            shipment=shipment,
            origin=self.topic.origin,
            origin_key=keys.to_text(key.public),
            sinks=sinks,
            topic=self.topic.sinks,
            names=(shipment,),
            priority=self.priority,
            packet=0,
            packets=1,
            algorithm=self.algorithm,
            directory_mode=f"{mode | 0o700:03o}",
            into_depth=self.into_depth,
        )


class Contents(Struct):
    """What a shipment turned out to hold, once all of it has been read."""

    digest: str  # Of its last manifest, which covers all before it. A receipt must quote it.
    readings: list[Reading]
    lines: str
    changed: list[Original] = []
    failed: list[Failed] = []
    spare: list[Original] = []  # The manifest had no room for their attributes.


class Made(Struct):
    header: Header
    manifest: Manifest
    jar: memoryview
    contents: Contents | None = None  # The first time that the last packet is made.
    is_hole: bool = False  # Then its manifest says everything.


def in_shipments(originals: Sequence[Original]) -> Iterator[list[Original]]:
    """Small files share a packet, and each large one travels alone."""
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


def packet_count(originals: Sequence[Original]) -> int:
    return max(1, -(-originals[0].size // PAYLOAD_BYTES))


def packer(header: Header, key: SecretKey, originals: list[Original]) -> "Bundle | Cutter":
    if packet_count(originals) > 1:
        return Cutter(header, key, originals[0])
    return Bundle(header, key, originals)


def survey(header: Header, key: SecretKey, originals: Sequence[Original]) -> memoryview:
    """A hollow packet with no digests, which asks what a sink lacks."""
    sections = [manifest.write_entry(_entry(header, original), b"") for original in originals]
    return Manifest(manifest.write_header(header) + b"".join(sections), key).hollow()


class Bundle:
    """A shipment of one packet. A file that changes or cannot be read is left out of it."""

    def __init__(self, header: Header, key: SecretKey, originals: list[Original]) -> None:
        self.header, self._key, self._originals = header, key, originals
        self._size = sum(original.size for original in originals)
        self._digest: str | None = None

    def payload_bytes(self, number: int) -> int:
        return self._size

    def make(self, number: int, utc_us: int) -> Made:
        header, digest_of = self.header, self.header.digests().of
        name_bytes = sum(len(original.path) for original in self._originals)
        writer = Writer(header, self._size, len(self._originals), name_bytes)
        contents = Contents("", [], "")
        for original in self._originals:
            try:
                entry = _entry(header, original)
                payload = writer.place(entry.name, entry.length)
                status, entry.attributes = _read(original, payload, 0)
                if fingerprint(status) != fingerprint(original.status):
                    original, entry = self._read_anew(original, status, payload)
            except HasChanged:
                contents.changed.append(original)
                continue
            except OSError as error:
                contents.failed.append(original.failed(advice(error)))
                continue
            entry.digest = digest_of(payload)
            if writer.add(entry, payload):
                contents.readings.append(Reading(original, entry.digest, entry.attributes))
            elif contents.readings:
                contents.spare.append(original)
            else:
                contents.failed.append(original.failed("its attributes do not fit a manifest"))
        signed, jar = writer.finish(header, self._key)
        contents.digest = signed.digest.hex()
        if self._digest is not None:
            if contents.digest != self._digest:
                raise HasChanged
            return Made(header, signed, jar)
        self._digest = contents.digest
        self._originals = [reading.original for reading in contents.readings]
        contents.lines = _file_lines(header, utc_us, contents.readings)
        return Made(header, signed, jar, contents)

    def _read_anew(
        self, original: Original, status: os.stat_result, payload: memoryview
    ) -> tuple[Original, Entry]:
        """It was touched since the scan, perhaps by our deleting another of its hard links."""
        if fingerprint(status)[:3] != fingerprint(original.status)[:3]:
            raise HasChanged
        original = original.with_status(status)
        entry = _entry(self.header, original)
        entry.attributes = _read_unchanged(original, payload, 0)
        return original, entry


class Cutter:
    """A shipment of one large file. It gets its last packet only if the file never changed."""

    def __init__(self, header: Header, key: SecretKey, original: Original) -> None:
        self.header = structs.replace(header, packets=packet_count([original]))
        self._key, self._original = key, original
        self._whole = header.digests().new()
        self._pieces = pieces.PiecesDigest()
        self._is_settled = False
        self._last: bytes | None = None

    def payload_bytes(self, number: int) -> int:
        return min(PAYLOAD_BYTES, self._original.size - number * PAYLOAD_BYTES)

    def make(self, number: int, utc_us: int) -> Made:
        if self._pieces.count == 0:
            self._is_settled = _is_settled(self._original, utc_us)
        while self._pieces.count < number:  # No sink needs these, but the file's digest does.
            self._read_piece(self._pieces.count)
        header, writer, entry, payload = self._read_piece(number)
        if entry.holes and entry.digest == digests.of_zeros(header.digests(), entry.length):
            entry.holes = "only"
        is_last = number == header.packets - 1
        if is_last:
            file_digest, pieces_digest = self._whole.digest().hex(), self._pieces.hexdigest()
            header = structs.replace(header, file_digest=file_digest, pieces_digest=pieces_digest)
        if not writer.add(entry, payload):
            raise XferError("its attributes do not fit a manifest")
        signed, jar = writer.finish(header, self._key)
        made = Made(header, signed, jar, is_hole=entry.holes == "only")
        if is_last and self._last is None:
            self._last = signed.digest
            read = [
                Reading(self._original, self._whole.digest(), entry.attributes, self._is_settled)
            ]
            made.contents = Contents(signed.digest.hex(), read, _file_lines(header, utc_us, read))
        elif is_last and signed.digest != self._last:
            raise HasChanged
        return made

    def _read_piece(self, number: int) -> tuple[Header, Writer, Entry, memoryview]:
        header = structs.replace(self.header, packet=number)
        entry = _entry(header, self._original)
        entry.offset, entry.length = number * PAYLOAD_BYTES, self.payload_bytes(number)
        writer = Writer(header, entry.length, 1, len(entry.path))
        payload = writer.place(entry.name, entry.length)
        entry.attributes = _read_unchanged(self._original, payload, entry.offset)
        entry.digest = header.digests().of(payload)
        if number == self._pieces.count:
            self._whole.update(payload)
            self._pieces.add(number, pieces.record(entry))
        return header, writer, entry, payload


def _entry(header: Header, original: Original) -> Entry:
    path, kind, status, size = original.path, original.kind, original.status, original.size
    holes: Holes = "some" if status.st_blocks * 512 + 4096 <= size else ""
    name = manifest.entry_name(header, path, kind)
    mode = status.st_mode & CARRIED_MODE[kind]
    return Entry(name, path, kind, size, mode, status.st_mtime_ns, 0, size, b"", holes)


def _read(
    original: Original, payload: memoryview, offset: int
) -> tuple[os.stat_result, linux.Attributes]:
    """Fill the payload, and return how the original looks after that."""
    if original.kind == "symlink":
        target = os.readlink(original.source)
        if len(target) != len(payload):
            raise HasChanged
        payload[:] = target
        return os.lstat(original.source), ()
    fd = os.open(original.source, durable.READ)
    try:
        if not durable.read_at(fd, payload, offset):
            raise HasChanged
        attributes = linux.read_attributes(fd)
        # A directory goes as it was before we deleted from it.
        return original.status if original.kind == "directory" else os.fstat(fd), attributes
    finally:
        os.close(fd)


def _read_unchanged(original: Original, payload: memoryview, offset: int) -> linux.Attributes:
    status, attributes = _read(original, payload, offset)
    if fingerprint(status) != fingerprint(original.status):
        raise HasChanged
    return attributes


def _is_settled(original: Original, utc_us: int) -> bool:
    """A writer that has the file open may write through a mapping, which changes no time."""
    if utc_us * 1000 - original.status.st_ctime_ns < _SETTLED_NS:
        return False
    with durable.opened(original.source, durable.READ) as fd:
        return linux.watch_for_writers(fd) is True


def _file_lines(header: Header, utc_us: int, readings: list[Reading]) -> str:
    time, node, shipment, line = timestamp(utc_us), header.origin, header.shipment, events.file_line
    return "".join(
        [
            line(time, node, shipment, index, o.path, o.source, o.kind, o.size, reading.digest)
            for index, reading in enumerate(readings)
            for o in [reading.original]
        ]
    )
