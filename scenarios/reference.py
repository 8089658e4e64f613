"""Write docs/reference.md from the commands themselves."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import click

from cli.main import xfer

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"

_HEAD = """\
# Command reference

`make reference` writes this page from the code. [Commands](commands.md) has the explanations.
Every command takes `-h` or `--help`.
"""


def page() -> str:
    root = click.Context(xfer, info_name="xfer")
    contexts = list(_walk(root))
    index = ["| Command | What it does |", "|---|---|"]
    for context in contexts[1:]:
        path, summary = context.command_path, context.command.get_short_help_str(200)
        index.append(f"| [`{path}`](#{path.replace(' ', '-')}) | {_cell(summary)} |")
    return "\n".join([_HEAD, *index, "", *map(_section, contexts)])


def _walk(context: click.Context) -> Iterator[click.Context]:
    yield context
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                yield from _walk(click.Context(command, context, name))


def _section(context: click.Context) -> str:
    command, path = context.command, context.command_path
    usage = " ".join([path, *command.collect_usage_pieces(context)])
    text = inspect.cleandoc(command.help or "").replace("\b\n", "")
    lines = [f"## {path}", "", "```", usage, "```", "", _prose(text), ""]
    options = [each for each in command.params if isinstance(each, click.Option)]
    records = filter(None, (option.get_help_record(context) for option in options))
    if rows := [f"| {_cell(f'`{names}`')} | {_cell(effect)} |" for names, effect in records]:
        lines += ["| Option | Effect |", "|---|---|", *rows, ""]
    return "\n".join(lines)


def _prose(text: str) -> str:
    """Escape help text for Markdown outside its backticks, so that a glob is not emphasis."""
    return re.sub(r"(`[^`]*`)|[*<]", lambda found: found[1] or f"\\{found[0]}", text)


def _cell(text: str) -> str:
    return _prose(" ".join(text.split())).replace("|", "\\|")


if __name__ == "__main__":
    PAGE.write_text(page())
