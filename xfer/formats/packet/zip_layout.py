"""The zip structure of a packet, which follows wholly from its entries.

The writer copies these headers into the jar, and the reader demands exactly them. So there is no
jar that xfer accepts and other tools read differently: no duplicate, gap, overlap or compression.
"""

import struct
import time
from functools import lru_cache

PAGE = 4096
ALIGNED_FROM = 256 << 10  # Larger entries start on a page, so that O_DIRECT can write them.
LOCAL = struct.Struct("<4sHHHIIIIHH")
CRC = struct.Struct("<14xI")  # Within a local header.
_CENTRAL = struct.Struct("<4sHHHHIIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_PADDING = struct.Struct("<HHH")  # The alignment field of Android's zipalign, which tools know.
_UTF8 = 1 << 11
_MADE_ON_UNIX = 3 << 8 | 10
_DOS_FIRST_S, _DOS_LAST_S = 315532800, 4354819198

# Name, size, CRC, st_mode, DOS time, and where its local header starts.
Member = tuple[bytes, int, int, int, int, int]


def data_start(position: int, name: bytes, aligned: bool) -> int:
    start = position + LOCAL.size + len(name)
    return -(-(start + _PADDING.size) // PAGE) * PAGE if aligned else start


def local_header(member: Member, start: int) -> bytes:
    name, size, crc, _, when, position = member
    extra = start - position - LOCAL.size - len(name)
    header = LOCAL.pack(b"PK\3\4", 10, _UTF8, 0, when, crc, size, size, len(name), extra) + name
    if extra:
        return header + _PADDING.pack(0xD935, extra - 4, PAGE).ljust(extra, b"\0")
    return header


def directory(meta: list[Member], body: list[Member], body_start: int, position: int) -> bytes:
    """The central directory and its end. Positions in the body count from the body's start."""
    pack = _CENTRAL.pack
    listing = b"".join(
        [
            pack(
                b"PK\1\2", _MADE_ON_UNIX, 10, _UTF8, 0, when, crc, size, size,
                len(name), 0, 0, 0, 0, mode << 16, base + at,
            ) + name
            for members, base in ((meta, 0), (body, body_start))
            for name, size, crc, mode, when, at in members
        ]
    )  # fmt: skip
    count = len(meta) + len(body)
    return listing + _END.pack(b"PK\5\6", 0, 0, count, count, len(listing), position, 0)


@lru_cache(maxsize=1024)
def dos_time(seconds: int) -> int:
    """In UTC, clamped to 1980 to 2107. The true time is in the manifest."""
    t = time.gmtime(min(max(seconds, _DOS_FIRST_S), _DOS_LAST_S))
    date = (t.tm_year - 1980) << 9 | t.tm_mon << 5 | t.tm_mday
    return date << 16 | t.tm_hour << 11 | t.tm_min << 5 | t.tm_sec // 2
