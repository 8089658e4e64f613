"""`xfer inspect`: verify packets, and show what they hold."""

from pathlib import Path

import click

from cli.common import Printer, home_option, json_option, open_home, say, say_json


@click.command()
@click.argument("packets", nargs=-1, required=True, type=Path)
@home_option
@json_option
def inspect(packets: tuple[Path, ...], as_json: bool) -> int:
    """Verify PACKETS and show what they hold, including any nested packets."""
    from cli.display import packets as display
    from xfer.base.errors import XferError, show
    from xfer.runtime import manual_unpack

    printer, key_of = Printer(), open_home().known_keys().get
    described = []
    for file in manual_unpack.packet_files(packets):
        try:
            inspected = manual_unpack.inspect(manual_unpack.read_packet(file, key_of), key_of)
        except (OSError, XferError) as error:
            printer(manual_unpack.problem_with(file, error))
            continue
        if as_json:
            described.append({"file": str(file)} | display.as_json(inspected))
        else:
            say("\n".join([f"{show(file)}: verified", *display.as_lines(inspected, "  ")]))
    if as_json:
        say_json(described)
    return printer.status
