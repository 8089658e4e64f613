"""`xfer.trace` and `xfer.follow`. They read the log, and need no running node."""

import os
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec import Struct

from bus.log_lines import Line
from xfer.api import arguments
from xfer.api.arguments import AnyPath, AnyPaths, AnyTexts
from xfer.api.errors import as_xfer_errors
from xfer.base.times import micros
from xfer.ledger.log.damage_check import require_sound
from xfer.observe.trace.result import Story


class Event(Struct, frozen=True):
    """One line of the log. docs/formats.md lists the verbs."""

    time: datetime  # In UTC, by the clock of the node that wrote the event.
    node: str
    verb: str
    fields: dict[str, str]


def trace(
    file: AnyPath, *, home: AnyPath | None = None, logs: AnyPaths = (), limit: int = 100
) -> list[Story]:
    """Return the history of each matching file, as `xfer trace` does, for up to `limit` files.

    `file` is a path, a name, a directory, a glob, a digest or a shipment. With `logs`, those copied
    log files are read instead of the home's log.
    """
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
    verbs: AnyTexts = (),
    nodes: AnyTexts = (),
    files: AnyPaths = (),
    last: int | None = None,
    wait: bool = True,
    stop: Callable[[], bool] = lambda: False,
) -> Iterator[Event]:
    """Yield the events in the home's log and then, with `wait`, each new one as it comes.

    `verbs`, `nodes` and `files` filter the events. `last` limits the past events to that many, so
    `last=0` starts from now. While waiting, `stop` is called several times a second, and the
    iteration ends when it returns true.
    """
    from xfer.observe.log import event_reader

    only = event_reader.EventFilter(
        verbs=arguments.texts(verbs),
        nodes=arguments.texts(nodes),
        paths=tuple(arguments.several(files)),
    )
    with as_xfer_errors():
        path = arguments.home_path(home)
        if last != 0:  # With 0, no past event is wanted, so damage to the log does not matter.
            require_sound(path)
        return _typed(event_reader.events(path, only, last=last, follow=wait, stop=stop))


def _typed(lines: Iterator[Line]) -> Iterator[Event]:
    with as_xfer_errors():
        for line in lines:
            fields = {key: os.fsdecode(value) for key, value in line.fields.items()}
            time = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=micros(line.time))
            yield Event(time, line.node, line.verb, fields)
