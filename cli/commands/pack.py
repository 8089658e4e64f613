"""`xfer pack`: write packets to files, without sending them."""

import os
from pathlib import Path

import click

from cli.common import Printer, Texts, digest_option, home_option, open_home


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    type=Path,
    required=True,
    metavar="FILE.jar|DIR",
    help="A file for one packet, or a directory for as many as are needed.",
)
@digest_option
@home_option
def pack(paths: Texts, output: Path, digest: str) -> int:
    """Pack files and directories into signed jars, and print the jars' names."""
    from xfer.runtime.manual_pack import ManualPacker

    printer = Printer()
    packing = ManualPacker(open_home(), digest, printer)
    write = packing.into_jar if output.suffix.lower() == ".jar" else packing.into_directory
    write([os.fsencode(path) for path in paths], output)
    return printer.status
