"""Split a record set, `series[filter]...{segment,...}`, into its parts, and write record sets."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from xfer.base.errors import UsageError
from xfer.catalog.language import times, values
from xfer.catalog.language.model import NAME, SERIES_NAME, Keyword, RecordLink, Series, Value

MAX_LENGTH, _MAX_FILTERS = 30_000, 32
QUOTED = r"'(?>[^']|'')*+'"
_FILTER = re.compile(
    rf"\s*\[\s*(?:([?!])((?>{QUOTED}|(?!\1\s*\])[^'])*+)\1\s*"
    rf"|(?![?!])(?:(:)|({NAME.pattern})\s*=)?((?>{QUOTED}|[^'\[\]])*+))\]"
)
_PLACEHOLDER = re.compile(rf"{QUOTED}|\$\{{(\w+)\}}")


class RecordFilter(Struct, frozen=True):
    """One bracketed filter. `key` is set if the filter names its keyword, as in `[KEY=...]`."""

    kind: str  # "" for values, ":" for record numbers, "?" or "!" for a condition.
    text: str
    key: str = ""


class RecordSet(Struct, frozen=True):
    """A parsed record set. `segments` is None if there are no braces."""

    series: str
    filters: tuple[RecordFilter, ...]
    segments: tuple[str, ...] | None


def parse(text: str) -> RecordSet:
    if len(text) > MAX_LENGTH:
        raise UsageError(f"a record set may be {MAX_LENGTH:,} characters long")
    if values.NOT_TEXT.search(text):
        raise UsageError("the record set holds a NUL, or bytes that are not UTF-8")
    if not (name := SERIES_NAME.match(text := text.strip())):
        raise UsageError(f"{text[:64]!r} is not a record set. Write it like obs.img[][2]")
    filters, at = [], name.end()
    while match := _FILTER.match(text, at):
        mark, condition, colon, key, items = match.groups("")
        filters.append(RecordFilter(mark or colon, (condition or items).strip(), key))
        at = match.end()
    if len(filters) > _MAX_FILTERS:
        raise UsageError(f"a record set may have {_MAX_FILTERS} filters")
    rest = text[at:].strip()
    if rest and not re.fullmatch(r"\{[\w\s,]*\}", rest):
        raise UsageError(
            f"the record set cannot be read from {rest[:40]!r}. Close each bracket and quote"
        )
    return RecordSet(name[0], tuple(filters), tuple(re.findall(r"\w+", rest)) if rest else None)


def names_in(*lists: str) -> list[str]:
    """Split lists of names at commas and blanks."""
    return " ".join(lists).replace(",", " ").split()


def unquoted(text: str) -> str:
    return text[1:-1].replace("''", "'")


def by_number(series: str, recnum: int) -> str:
    return f"{series}[:#{recnum}]"


def by_prime_keys(series: Series, primes: Sequence[Value]) -> str:
    """Write the record set that selects a record by its prime keys.

    A time is written in its keyword's format, unless the rounding would select another record.
    """
    filters = []
    for key, value in zip(map(series.keyword, series.prime_keys), primes, strict=True):
        text = str(values.exact(key, value))
        is_plain = key.type != "string" or re.fullmatch(r"[\w.-]+", text)
        is_same = is_plain and values.convert(key, text) == value
        filters.append(f"[{text if is_same else _literal(key, value)}]")
    return series.name + "".join(filters)


def placeholders(series: Series, link: RecordLink) -> list[Keyword]:
    """Return the keywords that a query link names as `${KEY}`."""
    keys = [series.keyword(name) for name in _PLACEHOLDER.findall(link.query) if name]
    for key in keys:
        if key.link:
            raise UsageError(f"the link {link.name} cannot use {key.name}, which is inherited")
    return keys


def filled(series: Series, link: RecordLink, record: Mapping[str, Value]) -> str | None:
    """Return the link's query for one record, or None if a value that it needs is missing."""

    def literal(match: re.Match[str]) -> str:
        key = series.keyword(match[1]) if match[1] else None
        return _literal(key, record[key.name]) if key else match[0]

    return None if None in record.values() else link.target + _PLACEHOLDER.sub(literal, link.query)


def _literal(key: Keyword, value: Value) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return f"$({times.text(value or 0, 9)})" if values.is_moment(key) else repr(value)
