"""`xfer cancel`: stop sending some files."""

import click

from cli.common import Texts, home_option, say
from cli.steering import files_or_shipments, steer


@click.command()
@click.argument("targets", nargs=-1, required=True, metavar="PATH-OR-SHIPMENT...")
@home_option
def cancel(targets: Texts) -> None:
    """Stop sending these files, and keep the originals.

    A watch ships a cancelled file again only if it changes, or after `xfer retry PATH`.
    """
    steer("cancel", files_or_shipments(targets))
    say("cancelled, for the sinks that do not have it yet")
