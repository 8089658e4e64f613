"""`xfer invite`: print an invitation for one more sender."""

from typing import TYPE_CHECKING

import click

from cli.common import ADDRESS, expires_option, home_option, open_home, say

if TYPE_CHECKING:
    from bus.link.address import Address


@click.command()
@click.option("--address", type=ADDRESS, help="The address to dial, if not `recv`'s last one.")
@expires_option
@home_option
def invite(address: "Address | None", expires: float) -> None:
    """Print an invitation, which admits one more sender."""
    from xfer.runtime import admission
    from xfer.runtime.inboxes_json import last_address

    node = open_home()
    say(str(admission.invite(node, address or last_address(node), expires)))
