"""The catalog's Python API, which works the same on a database and in a pipeline session."""

import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from bus.log_lines import harmless
from xfer.api.arguments import AnyPath, AnyPaths, home_path, several
from xfer.api.errors import as_xfer_errors
from xfer.base.errors import UsageError, XferError, show
from xfer.catalog.database_url import location, require_extra
from xfer.catalog.interfaces import Query, Row, Source, Transaction
from xfer.catalog.language import jsd, recordset, times, values
from xfer.catalog.language.model import RECNUM, Keyword, Series, Value
from xfer.catalog.record_batches import New, batch_of
from xfer.catalog.sessions import client
from xfer.config.home import Home, host_name

# Records are inserted in batches of about this many values.
_BATCH_VALUES = 100_000


def to_stderr(text: str) -> None:
    with suppress(OSError):
        print(f"xfer: {harmless(text)}", file=sys.stderr, flush=True)


@as_xfer_errors()
def open(
    home: AnyPath | None = None, url: str | None = None, tell: Callable[[str], None] = to_stderr
) -> "Catalog":
    """Open the home's catalog, or join the pipeline session that this program is a module of.

    `tell` is called with each warning.
    """
    require_extra()
    node = Home(home_path(home))
    if node.warning:
        tell(node.warning)
    if file := client.own_session():
        return Catalog(client.join(file, location(node, url)), tell)
    # Imported late, so that a session's modules do not load SQLAlchemy.
    from xfer.catalog.storage.direct_access import LocalSource

    return Catalog(LocalSource(node, url, tell), tell)


class _Block(threading.local):
    """The `Catalog.transaction` block that the current thread is in, if any."""

    transaction: Transaction | None = None
    # An inner block has raised, so the outer block must not commit.
    has_failed = False


class Catalog:
    """An open catalog, which any thread may use.

    Each call is a transaction of its own, unless it is made inside a `transaction` block.
    """

    def __init__(self, source: Source, tell: Callable[[str], None] = to_stderr) -> None:
        self.source, self._tell, self._block = source, tell, _Block()
        self._described: dict[str, Series] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.source.close()

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Commit all that this thread does in the block at the block's end, or else none of it."""
        block = self._block
        if block.transaction:
            try:
                yield self
            except BaseException:
                block.has_failed = True
                raise
            return
        try:
            with self.source.begin(True) as block.transaction:
                yield self
                if block.has_failed:
                    raise XferError("part of the transaction failed halfway, so it is rolled back.")
        finally:
            block.transaction, block.has_failed = None, False

    @contextmanager
    def begin(self, write: bool) -> Iterator[Transaction]:
        """Yield the transaction of this thread's `transaction` block, or else a new one."""
        if self._block.transaction:
            yield self._block.transaction
        else:
            with self.source.begin(write) as transaction:
                yield transaction

    @as_xfer_errors()
    def create(self, file: AnyPath) -> Series:
        """Make the series that a .jsd file defines."""
        path = Path(os.fsdecode(file))
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as opened:
            text = opened.read(jsd.MAX_BYTES + 1)
        try:
            return self._create(jsd.parse(text, lambda note: self._tell(f"{show(path)}: {note}")))
        except UsageError as error:
            raise UsageError(f"{show(path)}: {error}") from None

    def define(self, text: str) -> Series:
        """Make a series from the text of a .jsd file."""
        return self._create(jsd.parse(text, self._tell))

    def _create(self, series: Series) -> Series:
        import getpass

        user = str(os.getuid())
        with suppress(KeyError, OSError):
            user = harmless(getpass.getuser())
        now = times.from_unix(time.time())
        with self.begin(True) as transaction:
            transaction.create(replace(series, created=now, creator=f"{user}@{host_name()}"))
            return transaction.describe(series.name)

    def series(self) -> list[str]:
        with self.begin(False) as transaction:
            return transaction.names()

    def describe(self, name: str) -> Series:
        if not (series := self._described.get(name)):
            with self.begin(False) as transaction:
                series = transaction.describe(name)
            if not self._block.transaction:
                # A series that was made in this block may yet be rolled back, so it is not cached.
                self._described[name] = series
        return series

    def add(
        self,
        series: str,
        keywords: Mapping[str, object] | None = None,
        segments: Mapping[str, AnyPath] | None = None,
        links: Mapping[str, object] | None = None,
    ) -> int:
        """Add one record, and return its record number."""
        return self.add_many(series, [New(keywords or {}, segments or {}, links or {})])[0]

    def add_many(self, series: str, records: Iterable[New | Mapping[str, object]]) -> list[int]:
        """Add all the records or none of them, and return their record numbers."""
        defined, left = self.describe(series), iter(records)
        # A link into the same series may lead to the record just before it, so the records of such
        # a series are inserted one at a time.
        has_own_link = any(link.target.lower() == series.lower() for link in defined.links)
        size = 1 if has_own_link else _BATCH_VALUES // (len(defined.keywords) + 4)
        if not (first := list(islice(left, size))):
            return []
        batch = batch_of(defined, first)
        if len(first) < size or not (more := list(islice(left, size))):
            with self.begin(True) as transaction:  # A single insert is atomic by itself.
                return transaction.insert(batch)
        with self.transaction(), self.begin(True) as transaction:
            recnums = transaction.insert(batch)
            while more:
                recnums += transaction.insert(batch_of(defined, more))
                more = list(islice(left, size))
        return recnums

    @as_xfer_errors()
    def ingest(
        self,
        series: str,
        files: AnyPaths,
        keywords: Mapping[str, object] | None = None,
        segment: str | None = None,
        hdu: int | str | None = None,
    ) -> list[int]:
        """Add a record for each FITS file, or none at all. `keywords` override the headers."""
        from xfer.catalog.fits.records import records_of

        reading = records_of(self.describe(series), several(files), keywords or {}, segment, hdu)
        with self.transaction(), reading as records:
            return self.add_many(series, records)

    def query(
        self, records: str, keys: str | Sequence[str] | None = None, n: int | None = None
    ) -> "Iterator[Record]":
        """Stream the records of a record set. `keys` are the keywords to read, by default all."""
        shape = _QueryShape(self, records, keys)
        pages = self.pages(Query(records, (RECNUM.name, *(key.name for key in shape.keys)), n=n))
        return (Record(shape, row) for page in pages for row in page)

    def pages(self, query: Query) -> Iterator[list[Row]]:
        """Run the query at once, so that a mistake raises here, and return its pages of rows."""

        def read() -> Generator[list[Row], None, None]:
            with self.begin(False) as transaction:
                pages = transaction.select(query)
                yield []
                yield from pages

        next(started := read())
        return started

    @as_xfer_errors()
    def locate(self, places: Sequence[str | None], fetch: bool) -> list[Path | None]:
        if not (wanted := list(set(filter(None, places)))):
            return [None] * len(places)
        with self.begin(False) as transaction:
            found = dict(zip(wanted, transaction.locate(wanted, fetch), strict=True))
        paths = (found[place] if place else None for place in places)
        return [Path(os.fsdecode(path)) if path else None for path in paths]

    def source_keyword(self, series: Series, key: Keyword) -> Keyword:
        """Return the keyword from which an inherited keyword takes its type and format.

        The links are followed only as far as their target series exist.
        """
        seen = set()
        while key.link and (series.name, key.name) not in seen:
            seen.add((series.name, key.name))
            target = series.link(key.link).target
            if target.lower() not in map(str.lower, self.series()):
                break
            series = self.describe(target)
            key = series.keyword(key.target)
        return key


class _QueryShape:
    """What the records of one query share: their series, keywords and segments."""

    def __init__(self, catalog: Catalog, records: str, keys: str | Sequence[str] | None) -> None:
        chosen = recordset.parse(records)
        series = catalog.describe(chosen.series)
        names = recordset.names_in(keys) if isinstance(keys, str) else keys
        self.catalog, self.series = catalog, series
        self.keys = series.keywords if names is None else tuple(map(series.keyword, names))
        self.positions = {key.name.lower(): at for at, key in enumerate(self.keys, 1)}
        braces = chosen.segments
        segments = series.segments if braces is None else map(series.segment, braces)
        self.segments = tuple(segment.name for segment in segments)


class Record(Mapping[str, Value]):
    """One version of a record, as a mapping of its keywords, whose names match in any case.

    `str()` gives a record set that selects exactly this version.
    """

    __slots__ = ("_row", "_shape")

    def __init__(self, shape: _QueryShape, row: Row) -> None:
        self._shape, self._row = shape, row

    @property
    def recnum(self) -> int:
        return int(self._row[0])

    @property
    def series(self) -> str:
        return self._shape.series.name

    @property
    def segments(self) -> tuple[str, ...]:
        return self._shape.segments

    def __getitem__(self, name: str) -> Any:
        if not (at := self._shape.positions.get(name.lower())):
            raise KeyError(name)
        return self._row[at]

    def __iter__(self) -> Iterator[str]:
        return (key.name for key in self._shape.keys)

    def __len__(self) -> int:
        return len(self._shape.keys)

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        return recordset.by_number(self.series, self.recnum)

    def __repr__(self) -> str:
        return f"<{self} {dict(self)}>"

    def text(self, name: str) -> str:
        """Return the keyword's value as text, in the keyword's format."""
        catalog, series = self._shape.catalog, self._shape.series
        return values.text(catalog.source_keyword(series, series.keyword(name)), self[name])

    def path(self, segment: str) -> Path | None:
        """Return the path of the segment's file, which is fetched back if it is offline.

        The file is kept online until the catalog is closed.
        """
        if (name := self._shape.series.segment(segment).name) not in self.segments:
            raise UsageError(f"the record set's braces leave out the segment {name}")
        place = self._ask(Query(str(self), segments=(name,)))
        return self._shape.catalog.locate([place], fetch=True)[0]

    def link(self, name: str) -> "Record | None":
        """Return the record that the link leads to at this moment, if any."""
        target = self._ask(Query(str(self), links=(name,)))
        return next(self._shape.catalog.query(target), None) if target else None

    def _ask(self, query: Query) -> str | None:
        rows = list(chain.from_iterable(self._shape.catalog.pages(query)))
        return rows[0][0] if rows else None
