"""`xfer unpack`: verify packets in files, and unpack them without a running node."""

from pathlib import Path

import click

from cli.common import Printer, home_option, open_home, say


@click.command()
@click.argument("packets", nargs=-1, required=True, type=Path)
@click.option(
    "--into",
    "-o",
    "--output",
    type=Path,
    default=".",
    metavar="DIR",
    help="Where to put the files. By default, this directory.",
)
@home_option
def unpack(packets: tuple[Path, ...], into: Path) -> int:
    """Verify PACKETS, which are jars or directories of them, and unpack their files."""
    from xfer.base.errors import show
    from xfer.base.units import counted
    from xfer.runtime.manual_unpack import ManualUnpacker, packet_files

    printer = Printer()
    unpacking = ManualUnpacker(into, open_home().known_keys().get, printer)
    unpacking.run(packet_files(packets))
    if unpacking.files or not printer.status:
        say(f"unpacked {counted(unpacking.files, 'file')} into {show(into)}")
    return printer.status
