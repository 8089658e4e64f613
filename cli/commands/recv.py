"""`xfer recv`: receive into a directory until stopped."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cli import common
from cli.builtin_stages import STAGES
from cli.common import ADDRESS, chosen_home, complain, home_path, open_home, say, tell_operator
from cli.standard_streams import OutputLost

if TYPE_CHECKING:
    from bus.link.address import Address


@click.command()
@click.argument("directory", type=Path)
@click.option(
    "--listen",
    type=ADDRESS,
    default="0.0.0.0:7337",
    show_default=True,
    help="Where to listen. Port 0 picks a free one.",
)
@click.option("--address", type=ADDRESS, help="The address to dial, if not this host's name.")
@click.option("--over-ssh", is_flag=True, hidden=True)  # `send --to ssh://` uses this.
@common.expires_option
@common.home_option
def recv(
    directory: Path, listen: "Address", address: "Address | None", over_ssh: bool, expires: float
) -> None:
    """Receive files into DIRECTORY until stopped.

    The first line printed is an invitation, which admits one sender.
    """
    if over_ssh:
        from xfer.runtime.ssh.receiver import answer

        answer(home_path(), tell_operator)
        return
    from xfer.config.directory_checks import check_directory
    from xfer.config.home import host_name
    from xfer.runtime.admission import invite
    from xfer.runtime.daemon import Daemon

    check_directory(str(directory), ".")
    # A new node in the default home is named after the host, which is the name that senders will
    # type.
    node = open_home(None if chosen_home() else host_name())
    daemon = Daemon(node, tell_operator, STAGES, directory, listen)
    try:
        say(str(invite(node, daemon.address(address), expires)))
    except OutputLost as error:
        complain(f"cannot print the invitation: {error}. `xfer invite` prints another.")
    daemon.run()
