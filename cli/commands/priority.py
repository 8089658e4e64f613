"""`xfer priority`: change what goes first."""

from pathlib import Path

import click

from cli.common import home_option, say
from cli.steering import files_or_shipments, steer


@click.command()
@click.argument("level", type=click.IntRange(0, 9))
@click.argument("targets", nargs=-1, required=True, metavar="PATH-OR-SHIPMENT...")
@home_option
def priority(level: int, targets: tuple[str, ...], home: Path | None) -> None:
    """Give files that wait a priority from 0 to 9, here and at the relays. Higher goes first."""
    steer(home, "priority", files_or_shipments(targets), level)
    say(f"priority {level}")
