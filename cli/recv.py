"""`xfer recv`: receive into a directory until stopped."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cli.common import ADDRESS, chosen_home, complain, expires_option, home_option, open_home, say

if TYPE_CHECKING:
    from bus.link.connections import Address
    from xfer.actions import Report


@click.command()
@click.argument("directory", type=Path)
@click.option(
    "--listen",
    type=ADDRESS,
    default="0.0.0.0:7337",
    show_default=True,
    help="Where to listen. Port 0 picks a free one.",
)
@click.option("--address", type=ADDRESS, help="What senders should dial, if not this host's name.")
@expires_option
@home_option
def recv(
    directory: Path, listen: "Address", address: "Address | None", expires: float, home: Path | None
) -> None:
    """Receive files into DIRECTORY until stopped.

    The first line printed is an invitation, which admits one sender.
    """
    from xfer.home import host_name
    from xfer.runtime.door import invite
    from xfer.runtime.recv import Recv

    # A host's own sink goes by the host's name, which senders will type.
    node = open_home(home, None if chosen_home(home) else host_name())
    receiver = Recv(node, directory, listen, address, _note)
    say(str(invite(node, receiver.address, expires)))
    receiver.run()


def _note(report: "Report") -> None:
    with suppress(OSError):  # A closed terminal is no reason to stop receiving.
        complain(report.text)
