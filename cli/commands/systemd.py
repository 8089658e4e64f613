"""`xfer systemd`: print a systemd unit that runs this node."""

import os
import sys
from pathlib import Path

import click

from cli.common import existing_home, home_option, say


@click.command()
@click.option("--user", is_flag=True, help="For `systemctl --user`, not for the system.")
@home_option
def systemd(user: bool) -> None:
    """Print a systemd unit that runs this node.

    The unit runs this same xfer program, as the user who owns the home.
    """
    from xfer.runtime.systemd import unit

    node = existing_home()
    try:
        owner = node.path.owner()
    except KeyError:
        owner = str(node.path.stat().st_uid)
    program = Path(os.path.abspath(sys.argv[0]))
    say(unit(node.name, program, node.path, None if user else owner).rstrip())
