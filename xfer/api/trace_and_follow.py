"""`xfer.trace` and `xfer.follow`. They read the log, and need no running node."""

import os
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec import Struct

from bus.lines import Line
from xfer.api import arguments
from xfer.api.arguments import AnyPath
from xfer.api.errors import as_xfer_errors
from xfer.base.times import micros
from xfer.observe.trace.result import Story


class Event(Struct, frozen=True):
    time: datetime  # In UTC, by its author's clock.
    node: str
    verb: str
    fields: dict[str, str]


def trace(
    file: AnyPath,
    *,
    home: AnyPath | None = None,
    logs: AnyPath | Iterable[AnyPath] = (),
    limit: int = 100,
) -> list[Story]:
    """The story of each file that a path, name, directory, glob, digest or shipment stands for."""
    from xfer.ledger.log.damage_check import require_sound
    from xfer.observe.trace.trace import stories

    copies = [Path(os.fsdecode(path)) for path in arguments.several(logs)]
    with as_xfer_errors():
        path = arguments.home_path(home)
        if not copies:
            require_sound(path)
        return stories(os.fsencode(file), path, logs=copies, limit=limit)


def follow(
    *,
    home: AnyPath | None = None,
    verbs: str | Iterable[str] = (),
    nodes: str | Iterable[str] = (),
    files: AnyPath | Iterable[AnyPath] = (),
    last: int | None = None,
    wait: bool = True,
    stop: Callable[[], bool] = lambda: False,
) -> Iterator[Event]:
    """The events that the home holds, or the `last` so many, and with `wait` each new one.

    While it waits, it asks `stop` several times a second.
    """
    from xfer.ledger.log.damage_check import require_sound
    from xfer.observe.log import event_reader

    only = event_reader.EventFilter(
        verbs=arguments.texts(verbs),
        nodes=arguments.texts(nodes),
        paths=tuple(arguments.several(files)),
    )
    with as_xfer_errors():
        path = arguments.home_path(home)
        if last != 0:  # With 0, nothing is asked of the past.
            require_sound(path)
        return _typed(event_reader.events(path, only, last=last, follow=wait, stop=stop))


def _typed(lines: Iterator[Line]) -> Iterator[Event]:
    with as_xfer_errors():
        for line in lines:
            fields = {key: os.fsdecode(value) for key, value in line.fields.items()}
            time = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=micros(line.time))
            yield Event(time, line.node, line.verb, fields)
