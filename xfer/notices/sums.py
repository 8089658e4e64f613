"""The checksums that notices state."""

import hashlib
import os
from collections.abc import Sequence

from zlib_ng import zlib_ng

# By the length in hex. BLAKE2b has that of SHA-512, so a list that does not say may mean either.
BY_LENGTH = {32: "md5", 40: "sha1", 56: "sha224", 64: "sha256", 96: "sha384", 128: "sha512"}
_STRIDE = 1 << 18
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class _Cksum:
    """POSIX `cksum`: zlib's polynomial, but with the high bit first, and the length added."""

    def __init__(self) -> None:
        self._crc, self._length = 0xFFFFFFFF, 0  # zlib complements it, so it starts at 0.

    def update(self, data: bytes) -> None:
        self._crc = zlib_ng.crc32(data.translate(_MIRRORED), self._crc)
        self._length += len(data)

    def value(self) -> str:
        length = self._length.to_bytes((self._length.bit_length() + 7) // 8, "little")
        crc = zlib_ng.crc32(length.translate(_MIRRORED), self._crc)
        return str(int(f"{crc:032b}"[::-1], 2))


def of_file(fd: int, size: int, algorithms: Sequence[str]) -> list[str]:
    """In one pass, and no further than `size`, however the file grows."""
    sums = [_Cksum() if a == "cksum" else hashlib.new(a, usedforsecurity=False) for a in algorithms]
    for offset in range(0, size, _STRIDE):
        data = os.pread(fd, min(_STRIDE, size - offset), offset)
        for each in sums:
            each.update(data)
    return [each.value() if isinstance(each, _Cksum) else each.hexdigest() for each in sums]
