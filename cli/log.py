"""`xfer log`: the events that this node holds."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

import click

from cli.common import home_option, home_path, json_option, say, say_json


@click.command()
@home_option
@json_option
def log(home: Path | None, as_json: bool) -> None:
    """Print the events that this node holds, oldest first."""
    from bus import lines
    from bus.errors import BusError
    from xfer.history.reading import in_time_order

    events = in_time_order(home_path(home) / "log")
    if not as_json:
        while part := list(islice(events, 1000)):
            say("\n".join(part))
    for text in events:
        with suppress(BusError):
            line = lines.parse(text)
            fields = {key: raw.decode(errors="surrogateescape") for key, raw in line.fields.items()}
            say_json(fields | {"time": line.time, "node": line.node, "event": line.verb})
