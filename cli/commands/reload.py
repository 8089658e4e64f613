"""`xfer reload`: put xfer.toml in force."""

from pathlib import Path

import click

from cli.common import home_option, say
from cli.steering import steer


@click.command()
@home_option
def reload(home: Path | None) -> None:
    """Have the running node read xfer.toml again, as SIGHUP does, and say how that went."""
    steer(home, "reload")
    say("reloaded")
