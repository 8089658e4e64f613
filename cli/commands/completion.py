"""`xfer completion`: print a shell's completion script, and complete parameters' values.

Completing a value changes nothing and reports no errors. A parameter completes to peers or to paths
if its name or metavar contains one of the words below.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import click

from cli.common import home_path, say

_PEER_WORDS = {"peer", "sink", "node", "origin"}
_PATH_WORDS = {"path", "file", "dir", "directory", "packet", "watch"}


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell script that completes commands, options, paths and peers."""
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind is not None
    say(kind(context.find_root().command, {}, "xfer", "_XFER_COMPLETE").source())


def add_completions(command: click.Command) -> None:
    """Give each parameter of the command and its subcommands the completion its name implies."""
    for parameter in command.params:
        _add_completion(parameter)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            if found := command.get_command(context, name):
                add_completions(found)


def _add_completion(parameter: click.Parameter) -> None:
    from click.shell_completion import CompletionItem

    label, own = f"{parameter.name} {parameter.metavar or ''}".lower(), parameter.shell_complete
    words = {word.removesuffix("s") for word in re.findall("[a-z]+", label)}

    def offer(ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        items = own(ctx, incomplete)
        if not items and (listed := re.search(r" \[(\w+(?:\|\w+)+)\]$", label)):
            items = [CompletionItem(w) for w in listed[1].split("|") if w.startswith(incomplete)]
        if not items and words & _PEER_WORDS:
            items = [CompletionItem(name) for name in _peers(ctx, incomplete)]
        if not items and words & _PATH_WORDS:
            items = [CompletionItem(incomplete, type="file")]
        return items

    parameter.shell_complete = offer  # type: ignore[method-assign]


def _peers(context: click.Context, typed: str) -> list[str]:
    """Return the configured and remembered peers whose names begin with the typed text."""
    import tomllib

    from bus.names import is_node

    with context.scope(cleanup=False):
        home = Path(os.path.expanduser(home_path()))
    names = set()
    with suppress(OSError):
        names |= {file.stem for file in (home / "peers").glob("*.json")}
    with suppress(OSError, ValueError, LookupError, TypeError):
        names |= dict(tomllib.loads((home / "xfer.toml").read_text("utf-8-sig"))["peers"]).keys()
    return sorted(name for name in names if is_node(name) and name.startswith(typed))
