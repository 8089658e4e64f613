"""The digest algorithms that a shipment may use for its files."""

import hashlib
import os
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Protocol

import xxhash
from msgspec import Struct

from bus import buffers
from xfer.base.errors import UsageError
from xfer.fs import durable, sparse

_STRIDE, _SMALL_BYTES = 1 << 20, 64 << 10
_ZEROS = memoryview(bytes(_STRIDE))


class Hasher(Protocol):
    def update(self, data: bytes | memoryview, /) -> None: ...

    def digest(self) -> bytes: ...


class Algorithm(Struct, frozen=True):
    """A digest algorithm. `new` starts an incremental hash, and `of` hashes one buffer."""

    name: str
    jar_name: str
    new: Callable[[], Hasher]
    of: Callable[[bytes | memoryview], bytes]

    def of_file(self, fd: int, offset: int, length: int) -> bytes | None:
        """Return the digest of a range of the file, or None if the file ends first."""
        if length <= _SMALL_BYTES and len(data := os.pread(fd, length, offset)) == length:
            return self.of(data)
        hasher = self.new()
        buffer = buffers.take(min(length, 4 * _STRIDE))[:_STRIDE]
        for start, end, is_hole in sparse.spans(fd, offset, length):
            if is_hole:
                add_zeros(hasher, end - start)
                continue
            for at in range(start, end, _STRIDE):
                part = buffer[: end - at]
                if not durable.read_at(fd, part, at):
                    return None
                hasher.update(part)
        return hasher.digest()


def add_zeros(hasher: Hasher, length: int) -> None:
    for start in range(0, length, len(_ZEROS)):
        hasher.update(_ZEROS[: length - start])


@lru_cache(maxsize=8)
def of_zeros(algorithm: Algorithm, length: int) -> bytes:
    return algorithm.of(bytes(length))


_md5 = partial(hashlib.md5, usedforsecurity=False)

XXH3 = Algorithm("xxh3", "XXH3-128", xxhash.xxh3_128, xxhash.xxh3_128_digest)
ALGORITHMS = {
    "xxh3": XXH3,
    "sha256": Algorithm("sha256", "SHA-256", hashlib.sha256, lambda b: hashlib.sha256(b).digest()),
    "md5": Algorithm("md5", "MD5", _md5, lambda b: _md5(b).digest()),
}


def named(text: str) -> Algorithm:
    name = text.lower().replace("-", "").replace("_", "")
    found = XXH3 if name in ("xxh128", "xxh3128") else ALGORITHMS.get(name)
    if found is None:
        raise UsageError(f"{text!r} is not a digest. Choose xxh3, sha256 or md5.")
    return found
