"""`xfer key`: print or change the node's key."""

import click

from cli.common import home_option, json_option, open_home, say, say_json


@click.command()
@click.option("--next", "is_next", is_flag=True, help="Create the next key, and print it instead.")
@click.option(
    "--rotate",
    is_flag=True,
    help="Switch to the next key, or with --next to a brand-new one. Stop the node first.",
)
@home_option
@json_option
def key(is_next: bool, rotate: bool, as_json: bool) -> None:
    """Print this node's public key, or change it."""
    from bus import keys

    node = open_home()
    if rotate:
        node.rotate_key(to_a_new_one=is_next)
    text = keys.to_text((node.next_key() if is_next and not rotate else node.key).public)
    if as_json:
        say_json({"name": node.name, "key": text})
    else:
        say(text)
