"""`xfer priority`: change the priority of waiting files."""

import click

from cli.common import Texts, home_option, say
from cli.steering import files_or_shipments, steer


@click.command()
@click.argument("level", type=click.IntRange(0, 9))
@click.argument("targets", nargs=-1, required=True, metavar="PATH-OR-SHIPMENT...")
@home_option
def priority(level: int, targets: Texts) -> None:
    """Set the priority of waiting files, on this node and at the relays.

    Priorities run from 0 to 9, and higher goes first.
    """
    steer("priority", files_or_shipments(targets), level)
    say(f"priority {level}")
