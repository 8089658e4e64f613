"""What a shell is offered for a value. It only reads, and keeps quiet about what is wrong.

A parameter whose name or metavar has one of the words below needs nothing more. Any other can say
`shell_complete=peers`.
"""

import os
import re
import tomllib
from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import CompletionItem

from cli.common import home_path

_PEER_WORDS = {"peer", "sink", "node", "origin"}
_PATH_WORDS = {"path", "file", "dir", "directory", "packet", "watch"}


def peers(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Those in `xfer.toml`, and those remembered from invitations."""
    from bus.names import is_node

    given = context.params.get("home") or context.find_root().params.get("home")
    with context.scope(cleanup=False):
        home = Path(os.path.expanduser(home_path(given)))
    names = set()
    with suppress(OSError):
        names |= {file.stem for file in (home / "peers").glob("*.json")}
    with suppress(OSError, ValueError, LookupError, TypeError):
        names |= dict(tomllib.loads((home / "xfer.toml").read_text("utf-8-sig"))["peers"]).keys()
    return sorted(name for name in names if is_node(name) and name.startswith(typed))


def equip(command: click.Command) -> None:
    """Give each parameter, of subcommands too, the completion that its name implies."""
    for parameter in command.params:
        _equip(parameter)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            if found := command.get_command(context, name):
                equip(found)


def _equip(parameter: click.Parameter) -> None:
    label, own = f"{parameter.name} {parameter.metavar or ''}".lower(), parameter.shell_complete
    words = {word.removesuffix("s") for word in re.findall("[a-z]+", label)}

    def offer(ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        items = own(ctx, incomplete)
        if not items and (listed := re.search(r" \[(\w+(?:\|\w+)+)\]$", label)):
            items = [CompletionItem(w) for w in listed[1].split("|") if w.startswith(incomplete)]
        if not items and words & _PEER_WORDS:
            items = [CompletionItem(name) for name in peers(ctx, parameter, incomplete)]
        if not items and words & _PATH_WORDS:
            items = [CompletionItem(incomplete, type="file")]
        return items

    parameter.shell_complete = offer  # type: ignore[method-assign]
