"""The `Transaction` of `interfaces.py`, on a connection to the database."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain, islice, repeat
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import sqlalchemy as sql
from msgspec import msgpack

from xfer.catalog.database import definitions, schema
from xfer.catalog.database.reader import RecordReader
from xfer.catalog.database.schema import SeriesTable, column_name
from xfer.catalog.interfaces import Query, RecordBatch, Row, TransactionFiles, add_file
from xfer.catalog.language.model import SERIES_NAME, Series


class SqlTransaction:
    """One open transaction. `Database.transaction` makes it, and commits or rolls it back."""

    def __init__(
        self,
        connection: sql.Connection,
        write: bool,
        known: dict[str, SeriesTable],
        files: TransactionFiles,
        plain_errors: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.connection, self._write, self._known = connection, write, known
        self.files, self._plain_errors = files, plain_errors
        self._is_sqlite = connection.dialect.name == "sqlite"

    def create(self, series: Series) -> None:
        # Copy the shared cache, so that other transactions do not see a series that may be rolled
        # back.
        self._known = dict(self._known)
        with self._savepoint():
            definitions.write(self.connection, series)
            try:
                self._reader().check_links(self.describe(series.name))
            except BaseException:
                self._known.pop(series.name.lower(), None)
                raise

    def names(self) -> list[str]:
        with self._plain_errors():
            return definitions.names(self.connection)

    def describe(self, name: str) -> Series:
        return self._reader().need_series(name)[0]

    def _find(self, name: str) -> SeriesTable | None:
        if name.lower() not in self._known and SERIES_NAME.fullmatch(name):
            with self._plain_errors():
                if series := definitions.read(self.connection, name):
                    self._known[name.lower()] = series, schema.records_table(series)
        return self._known.get(name.lower())

    def insert(self, batch: RecordBatch) -> list[int]:
        series, table = self._reader().need_series(batch.series)
        columns: dict[str, Iterable[Any]] = {}
        for key in series.keywords:
            if key.name in batch.keywords:
                columns[column_name("keyword", key.name)] = batch.keywords[key.name]
            elif key.is_stored and key.default is not None:
                columns[column_name("keyword", key.name)] = repeat(key.default, batch.count)
        if series.links:
            with self._savepoint():
                columns |= self._reader().bind_links(series, batch)
        if series.retention_days is not None and series.archive != 1:
            self._carry_constants(series, batch)
        if any(batch.files):
            columns |= self._place(series, batch)
        with self._savepoint():
            columns["recnum"] = recnums = self._next_recnums(series, batch.count)
            self._append(table, columns)
        return recnums

    def select(self, query: Query) -> Iterator[list[Row]]:
        if not self._write:
            with self._plain_errors():
                return self._with_plain_errors(self._reader().pages(query))
        # In a writing transaction, read the whole result at once. Otherwise later inserts could
        # appear in it, and an error in a later page would abort the whole transaction.
        spool = SpooledTemporaryFile(8 << 20)  # noqa: SIM115
        try:
            with self._savepoint():
                sizes = [spool.write(msgpack.encode(page)) for page in self._reader().pages(query)]
        except BaseException:
            spool.close()
            raise
        return _replay(spool, sizes)

    def locate(self, places: list[str], fetch: bool) -> list[bytes | None]:
        with self._plain_errors():
            return self.files.locate(places, fetch)

    def mark(self, token: str) -> bool:
        insert = schema.upsert(self.connection, schema.MARKS).values(token=token)
        new = insert.on_conflict_do_nothing().execution_options(preserve_rowcount=True)
        with self._savepoint():
            return self.connection.execute(new).rowcount > 0

    @contextmanager
    def _savepoint(self) -> Iterator[None]:
        """Run the block in a savepoint, since an error would abort PostgreSQL's transaction."""
        with self._plain_errors(), self.connection.begin_nested():
            yield

    def _reader(self) -> RecordReader:
        return RecordReader(self.connection, self._find)

    def _with_plain_errors(self, pages: Iterator[list[Row]]) -> Iterator[list[Row]]:
        with self._plain_errors():
            yield from pages

    def _carry_constants(self, series: Series, batch: RecordBatch) -> None:
        """Copy each constant segment's file into the batch's last record.

        The file would otherwise expire with an older unit, before the new records that share it.
        """
        given = {file.segment for files in batch.files for file in files}
        lacking = [s.name for s in series.segments if s.scope == "constant" and s.name not in given]
        for name in lacking:
            newest = Query(f"{series.name}[:#$]", segments=(name,))
            places = [place for page in self.select(newest) for (place,) in page if place]
            for path in filter(None, self.locate(places, fetch=False)):
                batch.files = batch.files or [[] for _ in range(batch.count)]
                add_file(batch.files[-1], name, path)

    def _place(self, series: Series, batch: RecordBatch) -> dict[str, list[Any]]:
        """Store the batch's files, and return the columns that say where they are.

        This runs outside any savepoint, whose rollback would delete rows of units that the storage
        still counts as open.
        """
        with self._plain_errors():
            given = iter(self.files.place(series, [files for files in batch.files if files]))
        columns: dict[str, list[Any]] = defaultdict(lambda: [None] * batch.count)
        for at, files in enumerate(batch.files):
            if files:
                columns["sunum"][at], columns["slot"][at] = next(given)
            for file in files:
                columns[column_name("segment", file.segment)][at] = file.name
        return columns

    def _next_recnums(self, series: Series, count: int) -> list[int]:
        if self._is_sqlite:
            counter = schema.SERIES.c.last_recnum
            is_ours = schema.SERIES.c.id == series.id
            advance = schema.SERIES.update().where(is_ours).values(last_recnum=counter + count)
            self.connection.execute(advance)
            last = self.connection.execute(sql.select(counter).where(is_ours)).scalar_one()
            return list(range(last - count + 1, last + 1))
        number = sql.Sequence(schema.sequence_name(series)).next_value()
        numbers = sql.select(sql.func.array_agg(number))
        taken = self.connection.scalar(numbers.select_from(sql.func.generate_series(1, count)))
        return sorted(taken or ())

    def _append(self, table: sql.Table, columns: dict[str, Iterable[Any]]) -> None:
        """Insert rows through the driver, as SQLAlchemy would take longer than the database."""
        quote = self.connection.dialect.identifier_preparer.quote
        target = f"{table.name} ({', '.join(quote(table.c[name].name) for name in columns)})"
        rows = zip(*columns.values(), strict=True)
        cursor: Any = self.connection.connection.cursor()
        if self._is_sqlite:
            # Several rows in a statement save a quarter of the time. Every SQLite accepts 999
            # parameters.
            marks, most = f"({','.join('?' * len(columns))})", max(999 // len(columns), 1)
            while flat := list(chain.from_iterable(islice(rows, most))):
                values = ",".join([marks] * (len(flat) // len(columns)))
                cursor.execute(f"INSERT INTO {target} VALUES {values}", flat)
        else:
            with cursor.copy(f"COPY {target} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
        cursor.close()


def _replay(spool: IO[bytes], sizes: list[int]) -> Iterator[list[Row]]:
    with spool:
        spool.seek(0)
        for size in sizes:
            yield msgpack.decode(spool.read(size))
