"""`xfer run`: run a standing node."""

import click

from cli.builtin_stages import STAGES
from cli.common import complain, home_option, open_home, tell_operator


@click.command()
@home_option
def run() -> None:
    """Run this node as its xfer.toml says, until stopped.

    SIGHUP reloads that file, and SIGTERM stops cleanly.
    """
    from xfer.runtime.daemon import Daemon

    node = open_home()
    daemon = Daemon(node, tell_operator, STAGES)
    bound = daemon.runtime.bound
    complain(f"{node.name} is running{f', and listens on {bound}' if bound else ''}")
    daemon.run()
