"""The checksum algorithms that notices may use: their names, and how to compute them."""

import hashlib
import os
import re
from collections.abc import Sequence

from zlib_ng import zlib_ng

BY_LENGTH = {32: "md5", 40: "sha1", 56: "sha224", 64: "sha256", 96: "sha384", 128: "sha512"}
# Both have 128 hex digits, and a GNU list does not name its algorithm.
UNNAMED_512 = "sha512 or blake2b"
HEX_LENGTH = {name: length for length, name in BY_LENGTH.items()} | {"blake2b": 128, "blake2s": 64}
HEX_LENGTH |= {f"sha3_{bits}": bits // 4 for bits in (224, 256, 384, 512)}
_SPELLINGS = {name.replace("_", ""): name for name in [*HEX_LENGTH, "cksum"]}
_SPELLINGS |= {f"sha2{bits}": f"sha{bits}" for bits in (224, 256, 384, 512)}
_SPELLINGS |= {"blake2b512": "blake2b", "blake2s256": "blake2s"}
_is_hex = re.compile("[0-9a-f]+").fullmatch
_STRIDE = 1 << 18
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def named(text: str) -> str | None:
    """Return the algorithm's standard name, however a tool spells it, or None if unknown."""
    return _SPELLINGS.get(text.strip().lower().replace("-", "").replace("_", ""))


def canonical(algorithm: str, text: str) -> str | None:
    """Return the checksum as `of_file` would write it, or None if the text cannot be one."""
    if algorithm == "cksum":
        is_number = text.isascii() and text.isdigit() and len(text) <= 20
        return str(int(text)) if is_number and int(text) < 1 << 32 else None
    text = text.lower()
    return text if len(text) == HEX_LENGTH[algorithm] and _is_hex(text) else None


def of_text(text: bytes, algorithm: str) -> str:
    return hashlib.new(algorithm, text, usedforsecurity=False).hexdigest()


class _Cksum:
    """The CRC of POSIX `cksum`: zlib's polynomial, high bit first, with the length appended."""

    def __init__(self) -> None:
        self._crc, self._length = 0xFFFFFFFF, 0  # zlib complements the CRC, so this starts it at 0.

    def update(self, data: bytes) -> None:
        self._crc = zlib_ng.crc32(data.translate(_MIRRORED), self._crc)
        self._length += len(data)

    def value(self) -> str:
        length = self._length.to_bytes((self._length.bit_length() + 7) // 8, "little")
        crc = zlib_ng.crc32(length.translate(_MIRRORED), self._crc)
        return str(int(f"{crc:032b}"[::-1], 2))


def of_file(fd: int, size: int, algorithms: Sequence[str]) -> list[str]:
    """Compute the checksums in one pass over the first `size` bytes, even if the file grows."""
    names = ["sha512" if name == UNNAMED_512 else name for name in algorithms]
    sums = [_Cksum() if n == "cksum" else hashlib.new(n, usedforsecurity=False) for n in names]
    for offset in range(0, size, _STRIDE):
        data = os.pread(fd, min(_STRIDE, size - offset), offset)
        for each in sums:
            each.update(data)
    return [each.value() if isinstance(each, _Cksum) else each.hexdigest() for each in sums]
