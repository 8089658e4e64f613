"""`xfer pause`: pause a peer or a watch."""

import click

from cli.common import Texts, home_option, say
from cli.steering import peer_or_watch, steer


@click.command()
@click.argument("targets", nargs=-1, required=True, metavar="PEER-OR-DIR...")
@home_option
def pause(targets: Texts) -> None:
    """Pause a peer or a watch until `xfer resume`, even across restarts.

    No packets pass to or from a paused peer, though events still do. A paused watch ships and
    deletes nothing. Name a watch by its directory, with a slash in it.
    """
    steer("pause", map(peer_or_watch, targets))
    say("paused")
