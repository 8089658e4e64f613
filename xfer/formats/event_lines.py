"""Write an event as a line of the log, and parse a line back into an event."""

import re
from collections.abc import Callable
from functools import cache
from operator import call
from typing import Any, NamedTuple

from msgspec import structs

from bus import lines
from bus.errors import BusError
from bus.names import NODE
from xfer.base.ranges import Ranges
from xfer.formats.events import VERBS, Event, Names, RangesBySink

_REQUIRED = object()
# The log has one of these lines for every file, so each verb has a faster parser of its own.
_USUAL = {verb.encode(): VERBS[verb] for verb in ("file", "listed", "announced", "queued")}


def _read_int(raw: bytes) -> int:
    if len(raw) > 20 or not -(1 << 63) <= int(raw) < 1 << 63:
        raise ValueError("a number is out of range")
    return int(raw)


def _read_holders(raw: bytes) -> RangesBySink:
    pairs = (pair.split(":") for pair in raw.decode().split("+"))
    return {lines.harmless(sink): Ranges.parse(files) for sink, files in pairs}


def _write_text(text: str) -> str:
    return lines.quote(text.encode(errors="surrogateescape"))


def _write_holders(holders: RangesBySink) -> str:
    return _write_text("+".join(f"{sink}:{files}" for sink, files in holders.items()))


_READERS: dict[Any, Callable[[bytes], Any]] = {
    bytes: bytes,
    str: lambda raw: lines.harmless(raw.decode(errors="surrogateescape")),
    int: _read_int,
    bool: lambda raw: raw == b"yes",
    Names: lambda raw: tuple(lines.harmless(raw.decode()).split(",")) if raw else (),
    Ranges: lambda raw: Ranges.parse(raw.decode()),
    RangesBySink: _read_holders,
}
_WRITERS: dict[Any, Callable[[Any], str]] = {
    bytes: lines.quote,
    str: _write_text,
    int: str,
    bool: lambda value: "yes" if value else "no",
    Names: lambda names: _write_text(",".join(names)),
    Ranges: lambda ranges: _write_text(str(ranges)),
    RangesBySink: _write_holders,
}
# For the fast parser: the regular expression and the reader for an unquoted value of each type.
_BARE = r"([!#-\[\]-~]+)"
_BARE_READERS: dict[Any, tuple[str, Callable[[bytes], Any]]] = {
    bytes: (_BARE, bytes),
    str: (_BARE, bytes.decode),
    int: (r"(\d{1,15})", int),
}


class _Field(NamedTuple):
    name: str
    type: Any
    default: object
    write: Callable[[Any], str]


def to_line(time: str, node: str, event: Event) -> str:
    """Return the event's line. Fields that have their default value are left out."""
    kind = type(event)
    pairs = [
        f" {name}={write(value)}"
        for (name, _, default, write), value in zip(
            _fields(kind), structs.astuple(event), strict=True
        )
        if value != default
    ]
    return f"{time} {node} {kind.__name__.lower()}{''.join(pairs)}\n"


def file_line(
    time: str,
    node: str,
    shipment: str,
    index: int,
    path: bytes,
    source: bytes,
    kind: str,
    size: int,
    digest: bytes,
    status: str,
) -> str:
    """Return what `to_line` would for a `File` event, but several times faster."""
    return (
        f"{time} {node} file shipment={shipment} index={index} path={lines.quote(path)}"
        f" source={lines.quote(source)} kind={kind} size={size} digest={digest.hex()}"
        f" status={status}\n"
    )


def parse(text: bytes) -> tuple[str, Event | None]:
    """Return the line's time and its event, as `from_line` does. Raises BusError if malformed."""
    words = text.split(b" ", 3)
    usual = _USUAL.get(words[2]) if len(words) > 3 else None
    if usual:
        matches, readers = _bare_form(usual)
        if match := matches(text):
            time, *values = match.groups()
            return time.decode(), usual(*map(call, readers, values))
    line = lines.parse(text.decode())
    return line.time, from_line(line)


def from_line(line: lines.Line) -> Event | None:
    """Return the line's event, or None if this version does not know its verb."""
    kind = VERBS.get(line.verb)
    if kind is None:
        return None
    try:
        known = [field for field in _fields(kind) if field.name in line.fields]
        return kind(**{each.name: _READERS[each.type](line.fields[each.name]) for each in known})
    except (TypeError, ValueError) as error:
        raise BusError(f"a malformed `{line.verb}` event ({error})") from None


@cache
def _fields(kind: type[Event]) -> tuple[_Field, ...]:
    def default_of(info: structs.FieldInfo) -> object:
        if info.required:
            return _REQUIRED
        return info.default_factory() if callable(info.default_factory) else info.default

    infos = structs.fields(kind)
    return tuple(_Field(i.name, i.type, default_of(i), _WRITERS[i.type]) for i in infos)


@cache
def _bare_form(
    kind: type[Event],
) -> tuple[Callable[[bytes], re.Match[bytes] | None], list[Callable[[bytes], Any]]]:
    """Return a matcher for a line with every key and no quotes, and a reader for each value."""
    fields = _fields(kind)
    pairs = "".join(f" {field.name}={_BARE_READERS[field.type][0]}" for field in fields)
    pattern = re.compile(f"({lines.TIME}) {NODE} {kind.__name__.lower()}{pairs}".encode())
    return pattern.fullmatch, [_BARE_READERS[field.type][1] for field in fields]
