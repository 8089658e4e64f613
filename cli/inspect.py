"""`xfer inspect`: verify packets, and show what they hold."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cli.common import Printer, home_option, json_option, open_home, say, say_json

if TYPE_CHECKING:
    from xfer.runtime.unpack import Inspected


@click.command()
@click.argument("packets", nargs=-1, required=True, type=Path)
@home_option
@json_option
def inspect(packets: tuple[Path, ...], home: Path | None, as_json: bool) -> int:
    """Verify PACKETS and show what they hold, packets inside them too."""
    from xfer.errors import XferError, show
    from xfer.runtime import unpack

    printer, key_of = Printer(), open_home(home).known_keys().get
    described = []
    for file in unpack.packet_files(packets):
        try:
            inspected = unpack.inspect(unpack.read_packet(file, key_of), key_of)
        except (OSError, XferError) as error:
            printer(unpack.problem_with(file, error))
            continue
        if as_json:
            described.append({"file": str(file)} | _as_json(inspected))
        else:
            say("\n".join([f"{show(file)}: verified", *_as_lines(inspected, "  ")]))
    if as_json:
        say_json(described)
    return printer.status


def _as_lines(packet: "Inspected", indent: str) -> Iterator[str]:
    from bus.lines import harmless
    from xfer.errors import show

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
            yield from _as_lines(packet.nested[index], indent + "    ")


def _place_in_set(packet: "Inspected") -> str:
    header, count = packet.header, len(packet.entries)
    here = f"entries {header.first + 1} to {header.first + count}" if count else "its seal"
    return f"atomic, of {header.set_files} entries; this packet holds {here}"


def _as_json(packet: "Inspected") -> dict[str, object]:
    from msgspec import structs

    entries = [
        {
            "path": os.fsdecode(entry.path),
            "kind": entry.kind,
            "size": entry.size,
            "mode": entry.mode,
            "mtime_ns": entry.mtime_ns,
            "offset": entry.offset,
            "length": entry.length,
            "digest": entry.digest.hex(),
        }
        | ({"packet": _as_json(packet.nested[index])} if index in packet.nested else {})
        for index, entry in enumerate(packet.entries)
    ]
    facts = {"hollow": packet.is_hollow, "origin_known": packet.is_origin_known}
    return structs.asdict(packet.header) | facts | {"entries": entries}
