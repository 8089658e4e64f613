"""Build a packet's zip headers, which are determined entirely by its entries.

The writer copies these headers into the jar, and the reader requires exactly the same bytes. So
xfer accepts no jar that other tools could read differently, such as one with a duplicate, a gap, an
overlap or compression.
"""

import struct
import time
from functools import lru_cache

PAGE = 4096
ALIGNED_FROM = 256 << 10  # Entries this large start on a page, so O_DIRECT can write them.
LOCAL = struct.Struct("<4sHHHIIIIHH")
CRC = struct.Struct("<14xI")  # Finds the CRC in a local header.
_CENTRAL = struct.Struct("<4sHHHHIIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
# The extra field that Android's zipalign pads with, which other tools know.
_PADDING = struct.Struct("<HHH")
_UTF8 = 1 << 11
_MADE_ON_UNIX = 3 << 8 | 10
_DOS_FIRST_S, _DOS_LAST_S = 315532800, 4354819198

# A zip member: its name, size, CRC, st_mode, DOS time, and the position of its local header.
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
    """Return the central directory and its end record, to be written at `position`.

    The positions of the `body` members are relative to `body_start`.
    """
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
    """Return the time in DOS form: UTC, clamped to 1980 to 2107. The manifest has the true time."""
    t = time.gmtime(min(max(seconds, _DOS_FIRST_S), _DOS_LAST_S))
    date = (t.tm_year - 1980) << 9 | t.tm_mon << 5 | t.tm_mday
    return date << 16 | t.tm_hour << 11 | t.tm_min << 5 | t.tm_sec // 2
