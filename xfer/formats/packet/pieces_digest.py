"""The digest over all the pieces of a file, which the file's last packet states.

With it a sink can prove that the pieces that it has staged, perhaps from several shipments, are
exactly those that the origin read in one pass.
"""

import struct
from hashlib import sha256

from xfer.formats.packet.manifest import Entry, sections_of

RECORD = struct.Struct(">QQ32s")  # Offset, length, and digest padded with zeros.


def record(entry: Entry) -> bytes:
    return RECORD.pack(entry.offset, entry.length, entry.digest)


def record_in_set(number: int, manifest: bytes) -> bytes:
    """Return the record for one packet of an atomic set, whose packets count as its pieces.

    The manifest's main section is left out, because it names the shipment.
    """
    return RECORD.pack(number, 1, sha256(sections_of(manifest)).digest())


class PiecesDigest:
    """Digests the pieces' records in order. It holds only those that are added out of turn."""

    def __init__(self) -> None:
        self._hasher = sha256()
        self._early: dict[int, bytes] = {}
        self._is_seamless = True
        self._size = 0
        self.count = 0

    def add(self, number: int, piece: bytes) -> None:
        if number >= self.count:
            self._early[number] = piece
        while piece := self._early.pop(self.count, b""):
            offset, length, _ = RECORD.unpack(piece)
            self._is_seamless &= offset == self._size
            self._size += length
            self._hasher.update(piece)
            self.count += 1

    def hexdigest(self) -> str:
        return self._hasher.hexdigest()

    def matches(self, size: int, hexdigest: str) -> bool:
        """Whether the pieces cover exactly `size` bytes without a gap, and have this digest."""
        return self._is_seamless and self._size == size and self.hexdigest() == hexdigest
