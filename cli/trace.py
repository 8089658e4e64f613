"""`xfer trace`: the history of a file."""

import os
from pathlib import Path

import click

from cli.common import home_option, home_path, json_option, say, say_json


@click.command()
@click.argument("file")
@click.option(
    "--logs",
    multiple=True,
    type=Path,
    metavar="DIR",
    help="Read these copied log files, and no node's. May be repeated.",
)
@home_option
@json_option
def trace(file: str, logs: tuple[Path, ...], home: Path | None, as_json: bool) -> None:
    """Show everything that happened to FILE, at every site.

    FILE is a path at either end, a name, or a digest.
    """
    import msgspec

    from xfer.errors import XferError, show
    from xfer.history import reading, telling
    from xfer.history import trace as tracing

    own = [] if logs else [log for log in [home_path(home) / "log"] if log.exists()]
    histories = tracing.trace(os.fsencode(file), reading.log_files(logs or own))
    if not histories:
        raise XferError(
            f"the log does not mention {show(file)}. Try its name alone, or its digest."
        )
    stories = list(map(telling.tell, histories))
    if as_json:
        say_json(msgspec.to_builtins(stories))
        return
    blocks = []
    for story in stories:
        width = max((len(step.node) for step in story.steps), default=0)
        steps = [f"  {s.time[:23]}Z  {s.node:{width}}  {s.text}" for s in story.steps]
        title = f"{show(story.path or story.source)}, from {story.origin}:{show(story.source)}"
        blocks.append("\n".join([title, *steps, f"  Now: {story.state}."]))
    say("\n\n".join(blocks))
