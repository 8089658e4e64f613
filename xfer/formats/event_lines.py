"""Write an event as a line of the log, and parse a line back into an event."""

import re
from collections.abc import Callable
from functools import cache
from operator import call
from typing import Any

from msgspec import Struct, structs

from bus import log_lines
from bus.errors import BusError
from bus.names import NODE
from xfer.base.ranges import Ranges
from xfer.formats.events import VERBS, Event, File, Names, RangesBySink

_Reader = Callable[[bytes], Any]

_REQUIRED = object()
# The log has one of these lines for every file, so each verb has a faster parser of its own.
_USUAL = {verb.encode(): VERBS[verb] for verb in ("file", "listed", "announced", "queued")}


def _read_int(raw: bytes) -> int:
    if len(raw) > 20 or not -(1 << 63) <= int(raw) < 1 << 63:
        raise ValueError("a number is out of range")
    return int(raw)


def _read_names(raw: bytes) -> Names:
    return tuple(log_lines.harmless(raw.decode()).split(",")) if raw else ()


def _read_ranges_by_sink(raw: bytes) -> RangesBySink:
    pairs = (pair.split(":") for pair in raw.decode().split("+"))
    return {log_lines.harmless(sink): Ranges.parse(files) for sink, files in pairs}


def _write_text(text: str) -> str:
    return log_lines.quote(text.encode(errors="surrogateescape"))


def _write_ranges_by_sink(by_sink: RangesBySink) -> str:
    return _write_text("+".join(f"{sink}:{files}" for sink, files in by_sink.items()))


# The reader and the writer for each type of field.
_CODECS: dict[Any, tuple[_Reader, Callable[[Any], str]]] = {
    bytes: (bytes, log_lines.quote),
    str: (lambda raw: log_lines.harmless(raw.decode(errors="surrogateescape")), _write_text),
    int: (_read_int, str),
    bool: (lambda raw: raw == b"yes", lambda value: "yes" if value else "no"),
    Names: (_read_names, lambda names: _write_text(",".join(names))),
    Ranges: (lambda raw: Ranges.parse(raw.decode()), lambda ranges: _write_text(str(ranges))),
    RangesBySink: (_read_ranges_by_sink, _write_ranges_by_sink),
}
# For the fast parser: the regular expression and the reader for an unquoted value of each type.
_BARE = r"([!#-\[\]-~]+)"
_BARE_READERS: dict[Any, tuple[str, _Reader]] = {
    bytes: (_BARE, bytes),
    str: (_BARE, bytes.decode),
    int: (r"(\d{1,15})", int),
}


class _Field(Struct, frozen=True):
    name: str
    type: Any
    default: object
    read: _Reader
    write: Callable[[Any], str]


def to_line(time: str, node: str, event: Event) -> str:
    """Return the event's line. Fields that have their default value are left out."""
    kind = type(event)
    values = zip(_fields(kind), structs.astuple(event), strict=True)
    pairs = [f" {each.name}={each.write(value)}" for each, value in values if value != each.default]
    return f"{time} {node} {kind.__name__.lower()}{''.join(pairs)}\n"


def file_line(time: str, node: str, file: File) -> str:
    """Return what `to_line` would, but several times faster. Only the paths may need quotes."""
    return (
        f"{time} {node} file shipment={file.shipment} index={file.index}"
        f" path={log_lines.quote(file.path)} source={log_lines.quote(file.source)}"
        f" kind={file.kind} size={file.size} digest={file.digest} status={file.status}\n"
    )


def parse(text: bytes) -> tuple[str, Event | None]:
    """Return the line's time and its event, as `from_line` does. Raises BusError if malformed."""
    words = text.split(b" ", 3)
    if len(words) > 3 and (usual := _USUAL.get(words[2])):
        pattern, readers = _bare_form(usual)
        if match := pattern.fullmatch(text):
            time, *values = match.groups()
            return time.decode(), usual(*map(call, readers, values))
    line = log_lines.parse(text.decode())
    return line.time, from_line(line)


def from_line(line: log_lines.Line) -> Event | None:
    """Return the line's event, or None if this version does not know its verb."""
    kind = VERBS.get(line.verb)
    if kind is None:
        return None
    try:
        known = [field for field in _fields(kind) if field.name in line.fields]
        return kind(**{each.name: each.read(line.fields[each.name]) for each in known})
    except (TypeError, ValueError) as error:
        raise BusError(f"a malformed `{line.verb}` event ({error})") from None


@cache
def _fields(kind: type[Event]) -> tuple[_Field, ...]:
    def default_of(info: structs.FieldInfo) -> object:
        if info.required:
            return _REQUIRED
        return info.default_factory() if callable(info.default_factory) else info.default

    infos = structs.fields(kind)
    return tuple(_Field(i.name, i.type, default_of(i), *_CODECS[i.type]) for i in infos)


@cache
def _bare_form(kind: type[Event]) -> tuple[re.Pattern[bytes], list[_Reader]]:
    """Return the pattern of a line with every key and no quotes, and a reader for each value."""
    fields = _fields(kind)
    pairs = "".join(f" {field.name}={_BARE_READERS[field.type][0]}" for field in fields)
    pattern = re.compile(f"({log_lines.TIME}) {NODE} {kind.__name__.lower()}{pairs}".encode())
    return pattern, [_BARE_READERS[field.type][1] for field in fields]
