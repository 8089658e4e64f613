"""`xfer resume`: undo a pause or a retirement."""

import click

from cli.common import Texts, home_option, say
from cli.steering import peer_or_watch, steer


@click.command()
@click.argument("targets", nargs=-1, required=True, metavar="PEER-OR-DIR...")
@home_option
def resume(targets: Texts) -> None:
    """Resume a paused peer or watch, or reinstate a retired sink."""
    steer("resume", map(peer_or_watch, targets))
    say("resumed")
