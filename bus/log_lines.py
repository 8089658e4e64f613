"""The event line: UTC time, node, verb, then `key=value` pairs.

A value is any bytes. It is quoted so that it cannot break the line or drive a terminal, and so
that `parse` gives the same bytes back.
"""

import re
import time

from msgspec import Struct

from bus.errors import BusError
from bus.names import NODE

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z"
# The characters to escape: controls, line separators, direction marks and undecodable bytes. They
# are listed, and not taken from str.isprintable, so that nodes on different Unicode versions agree.
UNSAFE = r"\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\udc80-\udcff"

_WORD = r"[a-z][a-z0-9_]*"
_VALUE = r'"(?>[^"\\]|\\[\\"nrt]|\\x[0-9a-f]{2})*+"|[^ "\\]+'
_LINE = re.compile(rf"({TIME}) ({NODE}) ({_WORD})((?> {_WORD}=(?:{_VALUE}))*+)")
_FIELD = re.compile(rf" ({_WORD})=({_VALUE})")
_SHORT = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_is_bare = re.compile(rb"[A-Za-z0-9_./:,+@%~-]+").fullmatch


class Line(Struct, frozen=True):
    """One event line, parsed. `str` gives its text."""

    time: str
    node: str
    verb: str
    fields: dict[str, bytes]

    def __str__(self) -> str:
        pairs = "".join(f" {key}={quote(value)}" for key, value in self.fields.items())
        return f"{self.time} {self.node} {self.verb}{pairs}"


def timestamp(utc_us: int) -> str:
    seconds, micros = divmod(utc_us, 1_000_000)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{micros:06d}Z"


def quote(value: bytes) -> str:
    if _is_bare(value):
        return value.decode()
    text = value.decode(errors="surrogateescape")
    return '"' + re.sub(rf'[{UNSAFE}"\\]', _escape, text) + '"'


def harmless(text: str) -> str:
    """Escape untrusted text, so that it stays on one line and cannot drive a terminal."""
    return text if text.isascii() and text.isprintable() else re.sub(f"[{UNSAFE}]", _escape, text)


def harmless_within(value: object) -> object:
    """Apply `harmless` to each string in nested lists, tuples and the values of dictionaries."""
    match value:
        case str():
            return harmless(value)
        case list() | tuple():
            return list(map(harmless_within, value))
        case dict():
            return {key: harmless_within(each) for key, each in value.items()}
    return value


def parse(text: str) -> Line:
    match = _LINE.fullmatch(text)
    if not match:
        raise BusError(f"not an event line: {harmless(text[:80])}")
    fields = {key: _unquote(value) for key, value in _FIELD.findall(match[4])}
    return Line(match[1], match[2], match[3], fields=fields)


def _escape(match: re.Match[str]) -> str:
    char = match[0]
    return _SHORT.get(char) or "".join(f"\\x{b:02x}" for b in char.encode(errors="surrogateescape"))


def _unquote(value: str) -> bytes:
    raw = value.encode(errors="surrogateescape")
    if value[0] != '"':
        return raw
    # Python's codec can decode our escapes, because they are a subset of its own.
    return raw[1:-1].decode("unicode_escape").encode("latin-1")
