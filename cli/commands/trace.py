"""`xfer trace`: show the history of a file."""

from pathlib import Path

import click

from cli.common import complain, home_option, home_path, json_option, say, say_json


@click.command()
@click.argument("file")
@click.option(
    "--logs",
    multiple=True,
    type=Path,
    metavar="DIR",
    help="Read these copied log files instead of this node's log. May be repeated.",
)
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    default=100,
    show_default=True,
    metavar="N",
    help="Stop at this many files.",
)
@home_option
@json_option
def trace(file: str, logs: tuple[Path, ...], limit: int, as_json: bool) -> None:
    """Show everything that happened to FILE, at every site, and what it waits for.

    FILE is a path at the origin or in an inbox, a name, a directory, a quoted glob, a digest, or a
    shipment.
    """

    from cli.display.trace import as_lines
    from xfer.base.errors import XferError, show
    from xfer.ledger.log.damage_check import require_sound
    from xfer.observe.log.file_query import shipment_in
    from xfer.observe.trace.trace import stories

    own = None if logs else home_path()
    found = stories(file, own, logs=logs, limit=limit + 1)
    if not found:
        if own:
            require_sound(own)
        advice = f"Try {'its name alone' if '/' in file else 'a glob'}, or its digest."
        if any(place.is_dir() for place in logs):
            advice += " In a directory, only *.log files are read; give --logs any other by name."
        raise XferError(f"the log does not mention {show(file)}. {advice}")
    if as_json:
        say_json(found[:limit])
    else:
        label = "In this shipment" if shipment_in(file) else "Now"
        say("\n\n".join("\n".join(as_lines(story, label)) for story in found[:limit]))
    if len(found) > limit:
        complain(f"more than {limit:,} files match. Narrow the search, or raise --limit.")
    if own and any(story.waits for story in found):
        from xfer.runtime.control.client import is_running

        if not is_running(own):
            complain("this node is not running, so nothing moves here and its log may be behind.")
    if own:
        require_sound(own)  # Report damage last, because the rest of the history is still useful.
