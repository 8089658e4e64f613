"""`xfer retry`: try again now."""

from pathlib import Path

import click

from cli.common import home_option, say
from cli.steering import files_or_shipments, steer


@click.command()
@click.argument("paths", nargs=-1)
@home_option
def retry(paths: tuple[str, ...], home: Path | None) -> None:
    """Try again now whatever waits for its next attempt, and undo a cancel of PATHS."""
    steer(home, "retry", files_or_shipments(paths))
    say("trying again")
