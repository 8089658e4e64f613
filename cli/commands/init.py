"""`xfer init`: create a node with a given name."""

import click

from cli.common import home_option, open_home, say


@click.command()
@click.argument("name")
@home_option
def init(name: str) -> None:
    """Create a node called NAME, and print its public key."""
    from bus import keys
    from xfer.config.model import check_name

    node = open_home(check_name(name))
    if node.name != name:
        node.rename(name)
    say(keys.to_text(node.key.public))
