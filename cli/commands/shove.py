"""`xfer shove`: force a duplicate notice through."""

import os

import click

from cli.common import home_option
from cli.steering import files_or_shipments, steer


@click.command()
@click.argument("file")
@home_option
def shove(file: str) -> None:
    """Accept the _duplicate notice FILE, even though its files were received before."""
    from xfer.base.errors import XferError, show

    if not os.path.isfile(file):
        raise XferError(f"{show(file)}: no such file. Give the path of a _duplicate notice.")
    steer("shove", files_or_shipments([os.path.abspath(file)]))
