"""Format a packet for `xfer inspect`, as lines or as JSON."""

import os
from collections.abc import Iterator

from msgspec import structs

from bus.log_lines import harmless
from xfer.base.errors import show
from xfer.runtime.manual_unpack import Inspected

_PLAIN_FIELDS = ("kind", "size", "mode", "mtime_ns", "offset", "length")  # Of an entry, in JSON.


def as_lines(packet: Inspected, indent: str) -> Iterator[str]:
    header = packet.header
    known = "known here" if packet.is_origin_known else "not known here"
    hollow = " (hollow: no payload)" if packet.is_hollow and packet.entries else ""
    facts = {
        "shipment": f"{header.shipment}, packet {header.packet + 1} of {header.packets}{hollow}",
        "origin": f"{header.origin}, signed by {header.origin_key} ({known})",
        "sinks": ", ".join(header.sinks),
        "parent": header.parent,
        "set": _place_in_set(packet) if header.set_files else "",
        "digest": f"{header.algorithm} {header.file_digest}".strip(),
    }
    yield from (f"{indent}{key:9}{harmless(value)}" for key, value in facts.items() if value)
    for index, entry in enumerate(packet.entries):
        piece = f" (from byte {entry.offset} of {entry.size})" if header.piece_of()[1] > 1 else ""
        columns = f"{entry.kind:9} {entry.mode:04o} {entry.length:>9} {entry.digest.hex()}"
        yield f"{indent}{columns} {show(entry.path)}{piece}"
        if index in packet.nested:
            yield from as_lines(packet.nested[index], indent + "    ")


def _place_in_set(packet: Inspected) -> str:
    header, count = packet.header, len(packet.entries)
    here = f"entries {header.first + 1} to {header.first + count}" if count else "its seal"
    return f"atomic, of {header.set_files} entries; this packet holds {here}"


def as_json(packet: Inspected) -> dict[str, object]:
    entries = []
    for index, entry in enumerate(packet.entries):
        plain = {field: getattr(entry, field) for field in _PLAIN_FIELDS}
        entries.append({"path": os.fsdecode(entry.path), **plain, "digest": entry.digest.hex()})
        if index in packet.nested:
            entries[-1]["packet"] = as_json(packet.nested[index])
    facts = {"hollow": packet.is_hollow, "origin_known": packet.is_origin_known}
    return structs.asdict(packet.header) | facts | {"entries": entries}
