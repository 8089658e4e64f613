"""The digest over all the pieces of a file, which its last packet states.

It lets a sink prove that the pieces it has staged, perhaps over several shipments, are exactly
those that the origin read in one go.
"""

import struct
from hashlib import sha256

from xfer.formats.packet.manifest import Entry, sections_of

RECORD = struct.Struct(">QQ32s")  # Offset, length, and digest padded with zeros.


def record(entry: Entry) -> bytes:
    return RECORD.pack(entry.offset, entry.length, entry.digest)


def record_in_set(number: int, manifest: bytes) -> bytes:
    """A set's packets are its pieces. The main section is left out: it names the shipment."""
    return RECORD.pack(number, 1, sha256(sections_of(manifest)).digest())


class PiecesDigest:
    """Takes pieces in any order, and remembers only those that came ahead of their turn."""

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

    def make_up(self, size: int, hexdigest: str) -> bool:
        return self._is_seamless and self._size == size and self.hexdigest() == hexdigest
