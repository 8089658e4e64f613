"""Print series and records as text, CSV or JSON. Records are printed a page at a time."""

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from csv import writer
from typing import Any

import msgspec

from bus.log_lines import harmless
from cli.common import complain, say, say_json_list
from xfer.catalog.interfaces import Row
from xfer.catalog.language import values
from xfer.catalog.language.model import Keyword, Segment, Series, Value
from xfer.catalog.output_columns import Column

_ARCHIVE = {0: "not archived", -1: "not archived, and records are dropped when their files expire"}


def table(columns: Sequence[Column], pages: Iterable[list[Row]]) -> None:
    def cell(column: Column, value: Value) -> str:
        return values.text(column.format, value) if column.kind == "keyword" else str(value or "-")

    rows, widths = [_titles(columns)], list[int]()
    for page in pages:
        say(_aligned(rows + [list(map(cell, columns, row)) for row in page], widths))
        rows = []
    if rows:
        complain("no record matches.")


def csv(columns: Sequence[Column], pages: Iterable[list[Row]]) -> None:
    def cell(column: Column, value: Value) -> Value:
        # A spreadsheet would run such a text as a formula, unless a quote precedes it.
        is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@＝＋－＠"))  # noqa: RUF001
        return f"'{value}" if is_formula else values.exact(column.format, value)

    def write(rows: Iterable[Iterable[Value]]) -> None:
        writer(text := io.StringIO()).writerows(rows)
        say(text.getvalue().removesuffix("\n"))

    write([_titles(columns)])
    for page in pages:
        write(map(cell, columns, row) for row in page)


def json(columns: Sequence[Column], pages: Iterable[list[Row]]) -> None:
    titles, formats = _titles(columns), [column.format for column in columns]

    def record(row: Row) -> dict[str, Value]:
        return dict(zip(titles, map(values.exact, formats, row), strict=True))

    say_json_list(map(record, page) for page in pages)


def _titles(columns: Sequence[Column]) -> list[str]:
    """Return the columns' titles, with the kind in front where two columns share a name."""
    uses = Counter(column.title for column in columns)
    return [c.title if uses[c.title] == 1 else f"{c.kind}:{c.title}" for c in columns]


def _aligned(rows: Sequence[Sequence[str]], widths: list[int] | None = None) -> str:
    """Align the rows in columns. `widths` is updated in place, to carry over to the next page."""
    rows = [list(map(harmless, row)) for row in rows]
    widths = [] if widths is None else widths
    needed = [min(60, max(map(len, column))) for column in zip(*rows, strict=True)]
    widths[:] = map(max, needed, widths or needed)
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def listed(found: Sequence[Series]) -> str:
    rows = [(each.name, ",".join(each.prime_keys) or "-", each.description) for each in found]
    return _aligned([("SERIES", "PRIME KEYS", "DESCRIPTION"), *rows])


def described(series: Series) -> str:
    days, staging_days = series.retention_days, series.staging_retention_days
    retention = "for ever" if days is None else f"{days} days"
    facts = [
        ("Series", series.name),
        ("Description", series.description),
        ("Author", series.author),
        ("Owner", series.owner),
        ("Created", f"{series.created} by {series.creator}"),
        ("Prime keys", ", ".join(series.prime_keys) or "none"),
        ("Indexed", ", ".join(series.indexed)),
        ("Unit size", str(series.unit_size)),
        ("Archive", _ARCHIVE.get(series.archive, f"archived, in tape group {series.tape_group}")),
        ("Retention", retention + ("" if staging_days is None else f", {staging_days} on recall")),
    ]
    keywords = [("KEYWORD", "TYPE", "SCOPE", "DEFAULT", "FORMAT", "UNIT", "NOTE")]
    for k in series.keywords:
        default = "" if k.link else values.text(k, k.default)
        keywords.append((k.name, k.type, _scope(k), default, k.format, k.unit, k.note))
    links = [("LINK", "TARGET", "KIND", "NOTE")]
    for link in series.links:
        kind = f"query, when {link.binds}" if link.binds else link.kind
        links.append((link.name, link.target + link.query, kind, link.note))
    segments = [("SEGMENT", "TYPE", "SCOPE", "SHAPE", "UNIT", "PROTOCOL", "NOTE")]
    for s in series.segments:
        shape = "x".join(str(size or "*") for size in s.dims)
        segments.append((s.name, s.type or "link", _scope(s), shape, s.unit, s.protocol, s.note))
    tables: list[Sequence[Sequence[str]]] = [[f for f in facts if f[1]], keywords, links, segments]
    return "\n\n".join(_aligned(rows) for rows in tables if len(rows) > 1)


def _scope(part: Keyword | Segment) -> str:
    return f"{part.link}->{part.target}" if part.link else part.scope


def described_in_json(series: Series) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(series)
    for key, shown in zip(series.keywords, fields["keywords"], strict=True):
        shown["default"] = values.exact(key, key.default)
    del fields["id"]
    return fields
