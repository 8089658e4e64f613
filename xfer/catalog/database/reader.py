"""Read records a page at a time, following their links. Also bind the links of new records."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

import sqlalchemy as sql

from xfer.base.errors import UsageError, XferError
from xfer.catalog.database.conditions import bound
from xfer.catalog.database.filters import RecordSelection
from xfer.catalog.database.schema import SeriesTable, column_name, identity_columns, is_among
from xfer.catalog.interfaces import PAGE_ROWS, Query, RecordBatch, Row, place_of
from xfer.catalog.language import checks, recordset
from xfer.catalog.language.model import RECNUM, SUNUM, Keyword, RecordLink, Segment, Series

Inheritable = Keyword | Segment
Wanted = Keyword | Segment | RecordLink | str  # A string names a built-in column, such as recnum.
Page = Mapping[str, Sequence[Any]]  # The values of each column, by the column's name.

_OWN = {RECNUM.name: "recnum", SUNUM.name: "sunum"}
_MAX_HOPS = 32


class RecordReader:
    """Reads records and resolves links, on one transaction's connection."""

    def __init__(
        self, connection: sql.Connection, find_series: Callable[[str], SeriesTable | None]
    ) -> None:
        self._connection, self._find = connection, find_series

    def need_series(self, name: str) -> SeriesTable:
        if not (found := self._find(name)):
            raise XferError(f"there is no series {name[:80]!r}. See `xfer catalog list`.")
        return found

    def pages(self, query: Query) -> Iterator[list[Row]]:
        """Run a query. A mistake in it raises here, rather than when the first page is read."""
        chosen = recordset.parse(query.records)
        series, table = self.need_series(chosen.series)
        wanted: list[Wanted] = [_OWN.get(name) or series.keyword(name) for name in query.keywords]
        wanted += [*map(series.segment, query.segments), *map(series.link, query.links)]
        names = _columns(series, wanted)
        n = query.n and max(-1 << 62, min(query.n, 1 << 62))
        statement = RecordSelection(self._connection, (series, table), chosen).query(names, n)
        result = self._connection.execute(statement, execution_options={"yield_per": PAGE_ROWS})

        def pages() -> Iterator[list[Row]]:
            with result:
                for rows in result.partitions(PAGE_ROWS):
                    page = dict(zip(names, zip(*rows, strict=True), strict=True))
                    cells = [self._cells(series, table, each, page, 0) for each in wanted]
                    yield list(map(list, zip(*cells, strict=True))) or [[] for _ in rows]
                    if len(rows) < PAGE_ROWS:  # A short page is the last, so save a round trip.
                        break

        return pages()

    def bind_links(self, series: Series, batch: RecordBatch) -> dict[str, list[Any]]:
        """Return the values that new records store for their links, by column."""
        columns: dict[str, list[Any]] = {}
        for link in series.links:
            if link.binds == "made":
                keys = recordset.placeholders(series, link)
                given = {key.name: batch.column(key) for key in keys}
                found = self._answers(series, link, given, batch.count)
                columns[column_name("link", link.name)] = found
            elif texts := batch.links.get(link.name):
                stored = {text: self._bound(link, text) for text in set(texts) if text}
                columns[column_name("link", link.name)] = [stored.get(t or "") for t in texts]
        return columns

    def check_links(self, series: Series) -> None:
        """Check a new series' links to the targets that exist so far, and refuse a cycle."""
        parts: list[Inheritable] = [*series.keywords, *series.segments]
        for part in parts:
            here, trail = series, [f"{series.name}.{part.name}"]
            while part.link and (target := self._find(here.link(part.link).target)):
                here = target[0]
                part = _inherited(here, part)
                trail.append(f"{here.name}.{part.name}")
                if trail[-1] in trail[:-1] or len(trail) > _MAX_HOPS:
                    raise UsageError(f"the links form a cycle: {' -> '.join(trail)}")
        for link in series.links:
            if target := self._find(link.target):
                _check_target(link, target[0])
                if link.kind == "query":
                    sample = recordset.parse(checks.sample_query(series, link))
                    RecordSelection(self._connection, target, sample)  # Raises for a wrong filter.

    def _cells(
        self, series: Series, table: sql.Table, wanted: Wanted, page: Page, hops: int
    ) -> Sequence[Any]:
        count = len(page["recnum"])
        if isinstance(wanted, str):
            return page[wanted]
        if isinstance(wanted, RecordLink):
            recnums = self._targets(series, wanted, page)
            return [each and recordset.by_number(wanted.target, each) for each in recnums]
        if wanted.link:
            return self._through_link(series, wanted, page, hops)
        if isinstance(wanted, Keyword):
            return _values(wanted, page)
        file = table.c[column_name("segment", wanted.name)]
        if wanted.scope == "constant":
            holders = sql.select(table.c.sunum, table.c.slot, file).where(file.is_not(None))
            newest = self._connection.execute(holders.order_by(table.c.recnum.desc()).limit(1))
            return [next((place_of(*row) for row in newest.all()), None)] * count
        places = zip(page["sunum"], page["slot"], page[file.name], strict=True)
        return [name and place_of(sunum, slot, name) for sunum, slot, name in places]

    def _through_link(self, series: Series, part: Inheritable, page: Page, hops: int) -> list[Any]:
        if hops > _MAX_HOPS:
            # `check_links` misses a cycle between two series that were created concurrently.
            raise XferError(f"the links of {series.name}.{part.name} form a cycle")
        link = series.link(part.link)
        recnums = self._targets(series, link, page)
        found: dict[int | None, Any] = {}
        if linked := {recnum for recnum in recnums if recnum is not None}:
            target, table = self.need_series(link.target)
            names = _columns(target, [source := _inherited(target, part)])
            is_linked = is_among(table.c.recnum, linked)
            query = sql.select(*(table.c[name] for name in names)).where(is_linked)
            if rows := self._connection.execute(query).all():
                theirs = dict(zip(names, zip(*rows, strict=True), strict=True))
                cells = self._cells(target, table, source, theirs, hops + 1)
                found = dict(zip(theirs["recnum"], cells, strict=True))
        return list(map(found.get, recnums))

    def _targets(self, series: Series, link: RecordLink, page: Page) -> Sequence[int | None]:
        """Return the record number that each record's link leads to at this moment."""
        if link.binds == "read":
            given = {key.name: _values(key, page) for key in recordset.placeholders(series, link)}
            return self._answers(series, link, given, len(page["recnum"]))
        stored = page[column_name("link", link.name)]
        if link.kind != "dynamic":
            return stored
        newest = {primes: self._newest(link, primes) for primes in set(stored) if primes}
        return list(map(newest.get, stored))

    def _newest(self, link: RecordLink, primes: str) -> int | None:
        """Return the number of the newest record with these prime keys, which are in JSON."""
        target, table = self.need_series(link.target)
        pairs = zip(identity_columns(target), json.loads(primes), strict=True)
        same = (table.c[name] == bound(value) for name, value in pairs)
        newest = sql.select(sql.func.max(table.c.recnum)).where(*same)
        recnum: int | None = self._connection.scalar(newest)
        return recnum

    def _answers(
        self, series: Series, link: RecordLink, given: Page, count: int
    ) -> list[int | None]:
        """Return, for each record, the number of the last record that its query link selects."""
        if not (target := self._find(link.target)):
            return [None] * count
        rows = list(zip(*given.values(), strict=True) if given else repeat((), count))
        found: dict[tuple[Any, ...], int | None] = {}
        for row in set(rows):
            if text := recordset.filled(series, link, dict(zip(given, row, strict=True))):
                selection = RecordSelection(self._connection, target, recordset.parse(text))
                found[row] = self._connection.scalar(selection.query(["recnum"], -1))
        return list(map(found.get, rows))

    def _bound(self, link: RecordLink, text: str) -> int | str:
        """Return what to store for a link: the target's number, or its prime keys if dynamic."""
        chosen = recordset.parse(link.target + text if text.lstrip().startswith("[") else text)
        if chosen.series.lower() != link.target.lower():
            raise UsageError(f"the link {link.name} leads to {link.target}, not {chosen.series}")
        target, table = self.need_series(link.target)
        _check_target(link, target)
        selection = RecordSelection(self._connection, (target, table), chosen)
        query = selection.query(["recnum", *identity_columns(target)], 2)
        rows = self._connection.execute(query).all()
        if len(rows) != 1:
            found = "more than one record" if rows else "no record"
            raise XferError(f"the link {link.name} needs one record, and {text!r} selects {found}")
        row: Row = list(rows[0])
        return json.dumps(row[1:]) if link.kind == "dynamic" else int(row[0])


def _columns(series: Series, wanted: Sequence[Wanted]) -> list[str]:
    names = ["recnum"]
    for each in wanted:
        if isinstance(each, str):
            names.append(each)
        elif isinstance(each, RecordLink) and each.binds == "read":
            names += _columns(series, recordset.placeholders(series, each))
        elif isinstance(each, RecordLink):
            names.append(column_name("link", each.name))
        elif each.link:
            names += _columns(series, [series.link(each.link)])
        elif isinstance(each, Segment):
            names += ["sunum", "slot", column_name("segment", each.name)]
        elif each.is_stored:
            names.append(column_name("keyword", each.name))
    return list(dict.fromkeys(names))


def _values(key: Keyword, page: Page) -> Sequence[Any]:
    if key.is_stored:
        return page[column_name("keyword", key.name)]
    return [key.default] * len(page["recnum"])


def _inherited(target: Series, part: Inheritable) -> Inheritable:
    return target.keyword(part.target) if isinstance(part, Keyword) else target.segment(part.target)


def _check_target(link: RecordLink, target: Series) -> None:
    if link.kind == "dynamic" and not target.prime_keys:
        raise UsageError(f"the link {link.name} cannot be dynamic: {target.name} has no prime keys")
