"""Write and read a survey: a hollow packet that asks which of some originals a sink lacks.

A survey gives each original's path, kind, size, mode and mtime. Most surveys find that nothing has
changed, so these go in one JSON attribute, which is far faster to write and read than a manifest
section for each file.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, structs

from bus.keys import SecretKey
from xfer.base.errors import DamagedPacket
from xfer.formats.packet import manifest
from xfer.formats.packet.jar import ENTRY_LIMIT, Manifest, Packet
from xfer.formats.packet.manifest import Header
from xfer.fs.paths import Kind


class Look(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """What a survey says about one original: one item of the manifest's `Xfer-Looks`."""

    path: bytes
    kind: Kind
    size: int
    mode: int
    mtime_ns: int


class PieceLook(Look):
    """In a dry run, a survey adds the digest of one piece for the sink to compare."""

    digest: bytes = b""
    piece: Annotated[int, Meta(ge=0, lt=1 << 40)] = 0


_decode = msgspec.json.Decoder(Annotated[list[PieceLook], Meta(max_length=ENTRY_LIMIT)]).decode


def write_survey(header: Header, key: SecretKey, looks: Sequence[Look]) -> memoryview:
    header = structs.replace(header, looks=msgspec.json.encode(looks).decode())
    return Manifest(manifest.write_header(header), key).hollow()


def read_survey(packet: Packet) -> list[PieceLook]:
    entries, _ = packet.verify()
    if not packet.header.looks:  # Release 0.1.0 listed entries, and one may still be queued.
        return [PieceLook(e.path, e.kind, e.size, e.mode, e.mtime_ns) for e in entries]
    try:
        looks: list[PieceLook] = _decode(packet.header.looks)
    except msgspec.DecodeError as error:
        raise DamagedPacket(f"its manifest is malformed ({error})") from None
    return looks
