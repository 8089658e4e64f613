"""`xfer key`: the node's public key."""

from pathlib import Path

import click

from cli.common import home_option, json_option, open_home, say, say_json


@click.command()
@home_option
@json_option
def key(home: Path | None, as_json: bool) -> None:
    """Print this node's public key."""
    from bus import keys

    node = open_home(home)
    text = keys.to_text(node.key.public)
    if as_json:
        say_json({"name": node.name, "key": text})
    else:
        say(text)
