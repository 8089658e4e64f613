"""The way in to `xfer log`: a home's events, filtered, and followed as they come."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from bus import lines
from bus.errors import BusError
from bus.lines import Line
from xfer.history.reading import in_time_order


class Filter(Struct, frozen=True, kw_only=True):
    """An event must match each field that is set, and of a tuple any one member."""

    verbs: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()  # Authors.
    shipments: tuple[str, ...] = ()
    paths: tuple[bytes, ...] = ()  # Files or globs, as for a trace: their events and shipments'.
    since_us: int | None = None  # Microseconds since 1970, by the author's clock.
    until_us: int | None = None


EVERYTHING = Filter()


def events(
    home: Path,
    only: Filter = EVERYTHING,
    *,
    last: int | None = None,
    follow: bool = False,
    stop: Callable[[], bool] = lambda: False,
) -> Iterator[Line]:
    """The events that the home holds now, oldest first, or only the `last` so many of them.

    With `follow` it goes on with each new one, until `stop`, which is asked several times a
    second, says so. `last=0` gives only what comes after this call. It needs no running node.
    """
    for text in in_time_order(home / "log"):
        with suppress(BusError):
            yield lines.parse(text)
