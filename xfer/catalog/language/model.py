"""A series' definition, as plain data. It never changes once the series is made."""

import re
from collections.abc import Iterable
from typing import TypeVar

from msgspec import Struct

from xfer.base.errors import UsageError
from xfer.config.toml_tables import suggestion

Value = int | float | str | None  # None is a missing number or time. A missing string is "".

NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")
SERIES_NAME = re.compile(rf"{NAME.pattern}\.[A-Za-z0-9_]+")
INTEGER_BITS = {"char": 8, "short": 16, "int": 32, "longlong": 64}
TYPES = (*INTEGER_BITS, "float", "double", "time", "string")
SLOTTED = ("ts_eq", "ts_slot", "slot")


class Keyword(Struct, frozen=True):
    """A Keyword line of a series: one named value of each record."""

    name: str
    type: str  # One of TYPES, or "link".
    scope: str  # "variable", "constant", one of SLOTTED, "index" (generated) or "link".
    default: Value = None
    format: str = ""
    unit: str = ""
    note: str = ""
    # For an inherited keyword: its value is that of `target` in the record that this link leads to.
    link: str = ""
    target: str = ""

    @property
    def is_stored(self) -> bool:
        return self.scope not in ("constant", "link")


# The record's number and its storage unit's number. A query asks for them as for keywords.
RECNUM, SUNUM = (Keyword(name, "longlong", "variable") for name in ("*recnum*", "*sunum*"))


class RecordLink(Struct, frozen=True):
    """A Link line of a series: a reference from each record to a record of the `target` series."""

    name: str
    target: str
    kind: str  # "static", "dynamic" or "query".
    note: str = ""
    binds: str = ""  # When a query link is evaluated: as the record is "made", or "read".
    query: str = ""


class Segment(Struct, frozen=True):
    """A Data line of a series: one file of each record."""

    name: str
    scope: str  # "variable", "vardim", "constant" or "link".
    type: str = ""
    dims: tuple[int, ...] = ()  # 0 is an unknown size.
    unit: str = ""
    protocol: str = ""
    note: str = ""
    compression: str = ""
    bzero: float | None = None
    bscale: float | None = None
    link: str = ""
    target: str = ""


class Series(Struct, frozen=True):
    """The definition of a series: its keywords, links, segments and storage settings."""

    name: str
    description: str = ""
    author: str = ""
    owner: str = ""
    unit_size: int = 1
    archive: int = 0  # 1 archives, 0 does not, and -1 also drops records whose files expire.
    retention_days: int | None = None  # None means for ever.
    staging_retention_days: int | None = None
    tape_group: int = 0
    prime_keys: tuple[str, ...] = ()
    indexed: tuple[str, ...] = ()
    keywords: tuple[Keyword, ...] = ()
    links: tuple[RecordLink, ...] = ()
    segments: tuple[Segment, ...] = ()
    created: str = ""  # ISO 8601, in UTC.
    creator: str = ""  # user@host
    id: int = 0

    def keyword(self, name: str) -> Keyword:
        return self._need(self.keywords, name, "keyword")

    def link(self, name: str) -> RecordLink:
        return self._need(self.links, name, "link")

    def segment(self, name: str) -> Segment:
        return self._need(self.segments, name, "segment")

    def identity(self) -> list[Keyword]:
        """Return the keywords whose values all versions of one record share."""
        primes = map(self.keyword, self.prime_keys)
        return [self.keyword(f"{k.name}_index") if k.scope in SLOTTED else k for k in primes]

    def _need(self, parts: "tuple[Part, ...]", name: str, kind: str) -> "Part":
        if found := find(parts, name):
            return found
        close = suggestion(name[:64], (part.name for part in parts))
        fix = close if len(close) < 200 else f"See `xfer catalog describe {self.name}`"
        raise UsageError(f"{self.name} has no {kind} {name[:64]!r}. {fix}")


Part = TypeVar("Part", Keyword, RecordLink, Segment)


def find(parts: Iterable[Part], name: str) -> Part | None:
    """Find a keyword, link or segment by name, in any case."""
    name = name.lower()
    return next((part for part in parts if part.name.lower() == name), None)
