"""`xfer reload`: have the running node read xfer.toml again."""

import click

from cli.common import home_option, say
from cli.steering import steer


@click.command()
@home_option
def reload() -> None:
    """Have the running node read xfer.toml again, as SIGHUP does, and report the result."""
    steer("reload")
    say("reloaded")
