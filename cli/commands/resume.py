"""`xfer resume`: undo a pause or a retirement."""

from pathlib import Path

import click

from cli.common import home_option, say
from cli.steering import peer_or_watch, steer


@click.command()
@click.argument("targets", nargs=-1, required=True, metavar="PEER-OR-DIR...")
@home_option
def resume(targets: tuple[str, ...], home: Path | None) -> None:
    """Resume a paused peer or watch, or reinstate a retired sink."""
    steer(home, "resume", map(peer_or_watch, targets))
    say("resumed")
