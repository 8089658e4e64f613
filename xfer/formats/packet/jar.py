"""Write a packet into one buffer, and read one from a buffer without copying its payload.

A hollow packet has the same signed manifest as the full one, but no payload. It asks a sink to
compare the entries with the files that it already holds.
"""

from hashlib import sha256

from zlib_ng.zlib_ng import crc32

from bus import buffers, keys
from bus.errors import BusError
from bus.link.messages import PACKET_LIMIT
from xfer.base.errors import DamagedPacket, XferError, show
from xfer.formats.packet import manifest, zip_layout
from xfer.formats.packet.manifest import MANIFEST_LIMIT, Entry, Header
from xfer.formats.packet.zip_layout import ALIGNED_FROM, LOCAL, PAGE, Member
from xfer.fs.paths import KINDS, PATH_LIMIT

PAYLOAD_BYTES = 8 << 20
ENTRY_LIMIT = 65_000  # Below the count at which zip needs its 64-bit form.
NESTING_LIMIT = 8

_MANIFEST = b"META-INF/MANIFEST.MF"
_SIGNATURE = b"META-INF/XFER-SIGNATURE"
_PURPOSE = b"xfer manifest"
_HEADER_BYTES = 64 << 10  # Reserved in the manifest for its main section.
_HEAD_ROOM = MANIFEST_LIMIT + 2 * PAGE
_COPIED_BYTES = 2 << 20
_TYPES = {kind: bits for bits, kind in KINDS.items()}


class Manifest:
    """A manifest's text and its signature. Given a secret key, it signs the text."""

    def __init__(self, text: bytes, signature: bytes | keys.SecretKey) -> None:
        self.text = text
        self.digest = sha256(text).digest()
        if isinstance(signature, keys.SecretKey):
            signature = f"{signature.sign(_PURPOSE, self.digest).hex()}\n".encode()
        self.signature = signature

    def is_signed_by(self, key: str) -> bool:
        try:
            signature = bytes.fromhex(self.signature.decode())
            is_exact = f"{signature.hex()}\n".encode() == self.signature
            return is_exact and keys.verify(keys.from_text(key), _PURPOSE, self.digest, signature)
        except (BusError, ValueError):
            return False

    def head(self, aligned: bool) -> tuple[bytes, list[Member]]:
        """Return the jar's first two members. If `aligned`, they are padded to whole pages."""
        head = b""
        members = []
        for name, data in ((_MANIFEST, self.text), (_SIGNATURE, self.signature)):
            member = (name, len(data), crc32(data), 0o100644, zip_layout.dos_time(0), len(head))
            pad = aligned and name == _SIGNATURE
            start = zip_layout.data_start(len(head) + len(data), name, pad) - len(data)
            head += zip_layout.local_header(member, start) + data
            members.append(member)
        return head, members

    def hollow(self) -> memoryview:
        head, members = self.head(aligned=False)
        return memoryview(head + zip_layout.directory(members, [], 0, len(head)))


class PacketWriter:
    """Builds one packet in one buffer.

    Files are read directly into their final place. The manifest is put in front of them last.
    """

    def __init__(self, header: Header, payload_bytes: int, count: int, name_bytes: int) -> None:
        """`count` bounds the number of entries, and `name_bytes` the length of their paths."""
        self._digest_name = header.digests().jar_name.encode()
        padding = (payload_bytes // ALIGNED_FROM + 2) * 2 * PAGE
        # Only a large packet reserves room for the longest manifest. A small one whose manifest
        # does not fit is joined by copying, which saves a large buffer.
        self._head_room = _HEAD_ROOM if payload_bytes > _COPIED_BYTES else 0
        if count == 1 and payload_bytes >= ALIGNED_FROM:
            self._head_room = self._head_room or 2 * PAGE
        body_bytes = payload_bytes + padding + 128 * count + 6 * name_bytes
        self._buffer = buffers.take(self._head_room + body_bytes)
        self._body = self._buffer[self._head_room :]
        self._members: list[Member] = []
        self._sections: list[bytes] = []
        self._manifest_bytes = _HEADER_BYTES
        self._start = self._end = 0

    def place(self, name: bytes, length: int) -> memoryview:
        """Return the buffer for the next entry's payload. The entry counts only after `add`."""
        self._start = zip_layout.data_start(self._end, name, length >= ALIGNED_FROM)
        return self._body[self._start : self._start + length]

    def add(self, entry: Entry, payload: memoryview) -> bool:
        """Keep the entry that was placed last. Return False if the manifest has no room."""
        section = manifest.write_entry(entry, self._digest_name)
        if self._manifest_bytes + len(section) > MANIFEST_LIMIT:
            return False
        self._manifest_bytes += len(section)
        self._sections.append(section)
        member = _member(entry, crc32(payload), self._end)
        self._members.append(member)
        self._body[self._end : self._start] = zip_layout.local_header(member, self._start)
        self._end = self._start + len(payload)
        return True

    def finish(self, header: Header, key: keys.SecretKey) -> tuple[Manifest, memoryview]:
        signed = Manifest(manifest.write_header(header) + b"".join(self._sections), key)
        head, meta = signed.head(any(member[1] >= ALIGNED_FROM for member in self._members))
        if len(self._members) > ENTRY_LIMIT:
            raise XferError(f"a packet holds at most {ENTRY_LIMIT:,} entries")
        tail = zip_layout.directory(meta, self._members, len(head), len(head) + self._end)
        if len(head) + self._end + len(tail) > PACKET_LIMIT:
            raise XferError(f"a packet holds at most {PACKET_LIMIT >> 20} MiB")
        if len(head) > self._head_room:
            return signed, memoryview(b"".join((head, self._body[: self._end], tail)))
        jar = self._buffer[self._head_room - len(head) : self._head_room + self._end + len(tail)]
        jar[: len(head)] = head
        jar[-len(tail) :] = tail
        return signed, jar


class Packet:
    """A packet being read from a buffer.

    The constructor checks the manifest's signature, and `verify` checks all the rest. Both raise
    DamagedPacket. The signature is checked against the key that the manifest itself names, so the
    caller must check that this key is the origin's.
    """

    def __init__(self, data: memoryview) -> None:
        if len(data) > PACKET_LIMIT:
            raise DamagedPacket(f"it is past the limit of {PACKET_LIMIT >> 20} MiB for a packet")
        self._data = data
        text, position = self._meta(0, _MANIFEST)
        self.header = manifest.read_header(text)
        signature, position = self._meta(position, _SIGNATURE)
        self.manifest = Manifest(text, signature)
        if not self.manifest.is_signed_by(self.header.origin_key):
            raise DamagedPacket("its manifest does not match its signature")
        self.is_hollow = data[position : position + 4].tobytes() == b"PK\1\2"
        if self.header.purpose == "survey" and not self.is_hollow:
            raise DamagedPacket("it is a survey, and yet has a payload")

    def may_be_hole(self) -> bool:
        """Whether this hollow packet may be complete without a payload.

        That is so for a piece that is all hole, and for the seal of an atomic set.
        """
        is_hole = b"\r\nHoles: only\r\n"
        return self.is_hollow and (is_hole in self.manifest.text or self.header.is_seal())

    def verify(self, crcs: bool = False) -> tuple[list[Entry], list[memoryview]]:
        """Check the whole packet. Return its entries and, unless it is hollow, their payloads.

        The digests already cover the payloads, so ask for `crcs` only if other tools may read the
        jar.
        """
        entries = manifest.read_entries(self.manifest.text, self.header)
        carried = [] if self.is_hollow else entries
        if len(carried) > ENTRY_LIMIT:
            raise DamagedPacket(f"it is past the limit of {ENTRY_LIMIT:,} entries")
        head, meta = self.manifest.head(any(entry.length >= ALIGNED_FROM for entry in carried))
        body, digest_of = self._data[len(head) :], self.header.digests().of
        members, payloads, position = [], [], 0
        sound = self._data[: len(head)].tobytes() == head
        for entry in carried:
            start = zip_layout.data_start(position, entry.name, entry.length >= ALIGNED_FROM)
            payload = body[start : start + entry.length]
            if len(entry.name) > 0xFFFF:
                raise DamagedPacket(f"a path in it is past the limit of {PATH_LIMIT:,} bytes")
            if start + entry.length > len(body):
                raise DamagedPacket(f"it is cut short in {show(entry.path)}")
            if digest_of(payload) != entry.digest:
                raise DamagedPacket(f"{show(entry.path)} does not match its digest")
            crc = crc32(payload) if crcs else zip_layout.CRC.unpack_from(body, position)[0]
            member = _member(entry, crc, position)
            sound &= body[position:start].tobytes() == zip_layout.local_header(member, start)
            members.append(member)
            payloads.append(payload)
            position = start + entry.length
        tail = zip_layout.directory(meta, members, len(head), len(head) + position)
        if len(body) - position < len(tail):
            raise DamagedPacket("it is cut short")
        if not sound or body[position:].tobytes() != tail:
            raise DamagedPacket("its zip headers do not match its manifest")
        return entries, payloads

    def _meta(self, position: int, name: bytes) -> tuple[bytes, int]:
        found = _member_at(self._data, position, name)
        if found is None:
            raise DamagedPacket(f"it is not an xfer packet: {name.decode()} is not in its place")
        start, size = found
        if size > MANIFEST_LIMIT:
            raise DamagedPacket(f"its manifest is past the limit of {MANIFEST_LIMIT >> 20} MiB")
        if start + size > len(self._data):
            raise DamagedPacket("it is cut short")
        return self._data[start : start + size].tobytes(), start + size


def looks_like_packet(data: memoryview) -> bool:
    found = _member_at(data, 0, _MANIFEST)
    return found is not None and b"\r\nXfer-Format: " in data[found[0] : found[0] + 64].tobytes()


def _member_at(data: memoryview, position: int, name: bytes) -> tuple[int, int] | None:
    """Return the start and size of a member's data, or None if another is at that position."""
    name_at = position + LOCAL.size
    if data[name_at : name_at + len(name)] != name:
        return None
    *_, size, name_length, extra_length = LOCAL.unpack_from(data, position)
    return name_at + name_length + extra_length, size


def _member(entry: Entry, crc: int, position: int) -> Member:
    when = zip_layout.dos_time(entry.mtime_ns // 1_000_000_000)
    return entry.name, entry.length, crc, _TYPES[entry.kind] | entry.mode, when, position
