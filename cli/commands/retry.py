"""`xfer retry`: retry failed work without waiting for its back-off."""

import click

from cli.common import Texts, home_option, say
from cli.steering import files_or_shipments, steer


@click.command()
@click.argument("paths", nargs=-1)
@home_option
def retry(paths: Texts) -> None:
    """Retry at once whatever is waiting for its next attempt.

    With PATHS, this also undoes `xfer cancel` for those files.
    """
    steer("retry", files_or_shipments(paths))
    say("trying again")
