"""The catalog's tables. What is stored in them must open in every later release.

Users' names are never used as SQL identifiers unchanged: a series' table is named by the series'
number, and a column's name has a prefix. So no name is reserved, too long, or different in the two
databases.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sql
from sqlalchemy import Column, Double, Integer, Table
from sqlalchemy.dialects import postgresql, sqlite

from xfer.catalog.language.model import INTEGER_BITS, Series

SeriesTable = tuple[Series, Table]  # A series' definition, and its table of records.

VERSION = 1
METADATA = sql.MetaData()

# SQLite's INTEGER has 64 bits, and as a primary key it is the rowid.
BIG = sql.BigInteger().with_variant(Integer(), "sqlite")
# Text sorts by code point, whatever the server's locale.
TEXT = sql.Text().with_variant(sql.Text(collation="C"), "postgresql")


def _texts(names: str) -> list[Column[str]]:
    return [Column(name, TEXT, nullable=False) for name in names.split()]


def _parts(name: str, text_columns: str, *others: Column[Any]) -> Table:
    """Define a table with a row for each keyword, link or segment of each series."""
    series = Column("series", BIG, sql.ForeignKey("master_series.id"), primary_key=True)
    position = Column("position", Integer, primary_key=True)
    return Table(name, METADATA, series, position, *_texts(text_columns), *others)


VERSIONS = Table("master_version", METADATA, Column("version", Integer, nullable=False))
SERIES = Table(
    "master_series",
    METADATA,
    Column("id", BIG, primary_key=True),
    Column("folded", TEXT, nullable=False, unique=True),  # The name in lower case.
    *_texts("name description author owner created creator"),
    *(Column(name, BIG, nullable=False) for name in ("unit_size", "archive", "tape_group")),
    Column("retention_days", BIG),
    Column("staging_retention_days", BIG),
    *_texts("prime_keys indexed"),  # JSON, as are `default` and `dims` below.
    # Used only on SQLite, which has no sequences.
    Column("last_recnum", BIG, nullable=False, default=0),
)
KEYWORDS = _parts("master_keywords", "name type scope default format unit note link target")
LINKS = _parts("master_links", "name target kind note binds query")
SEGMENTS = _parts(
    "master_segments",
    "name scope type dims unit protocol note compression link target",
    Column("bzero", Double),
    Column("bscale", Double),
)
MARKS = Table("master_marks", METADATA, Column("token", TEXT, primary_key=True))
JSON_COLUMNS = ("prime_keys", "indexed", "default", "dims")

# The catalog's random id. It names the storage's directory, here and at the sinks, so that two
# catalogs never mix their units.
IDENTITY = Table("storage_identity", METADATA, Column("id", TEXT, nullable=False))
# A session that makes units inserts its row, with is_committed true, in its own transaction. A
# process that finds the session dead without a row inserts one with is_committed false.
SESSIONS = Table(
    "storage_sessions",
    METADATA,
    Column("id", TEXT, primary_key=True),
    Column("is_committed", sql.Boolean, nullable=False),
)
UNITS = Table(
    "storage_units",
    METADATA,
    Column("sunum", BIG, primary_key=True),
    Column("series", BIG, nullable=False),
    Column("session", TEXT, nullable=False),
    # The node that ships the unit, and so its origin at the sinks.
    Column("node", TEXT, nullable=False),
    Column("expires", Double),  # NULL means never.
    Column("due", Double, index=True),  # When the unit is next to be shipped or freed, if ever.
    Column("size", BIG, nullable=False, default=0),
    Column("files", TEXT, nullable=False, default="[]"),  # A list of `StoredFile`, in JSON.
    sqlite_autoincrement=True,
)
# The last time that each sink confirmed the exact bytes that the unit's `files` column describes.
RECEIPTS = Table(
    "storage_receipts",
    METADATA,
    Column("sunum", BIG, primary_key=True),
    Column("sink", TEXT, primary_key=True),
    Column("time", Double, nullable=False),
)


@sql.event.listens_for(IDENTITY, "after_create")
def _name_the_catalog(table: Table, connection: sql.Connection, **_: object) -> None:
    connection.execute(table.insert().values(id=os.urandom(6).hex()))


def insert_numbered(connection: sql.Connection, table: Table, row: Mapping[str, object]) -> int:
    """Insert a row and return its generated key, without RETURNING, which needs SQLite 3.35."""
    key = connection.execute(table.insert(), row).inserted_primary_key
    assert key is not None
    return int(key[0])


def is_among(column: sql.ColumnElement[int], numbers: Iterable[int]) -> sql.ColumnElement[bool]:
    """Return an IN test with literal numbers, as SQLite before 3.32 takes only 999 parameters."""
    return column.in_(sql.bindparam(None, list(numbers), expanding=True, literal_execute=True))


def upsert(connection: sql.Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """Return an INSERT that supports ON CONFLICT in the connection's dialect."""
    return (sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert)(table)


def column_name(kind: str, name: str) -> str:
    """`kind` is "keyword", "link" or "segment"."""
    return f"{kind[0]}_{name.lower()}"


def identity_columns(series: Series) -> list[str]:
    return [column_name("keyword", key.name) for key in series.identity()]


def sequence_name(series: Series) -> str:
    return f"recnums_{series.id}"


def records_table(series: Series) -> Table:
    name = f"records_{series.id}"
    recnum = Column("recnum", BIG, primary_key=True, autoincrement=False)
    table = Table(name, sql.MetaData(), recnum, Column("sunum", BIG), Column("slot", BIG))

    def add(kind: str, name: str, type: sql.types.TypeEngine[Any]) -> None:
        table.append_column(Column(column_name(kind, name), type))

    for keyword in series.keywords:
        if keyword.is_stored:
            add("keyword", keyword.name, sql_type(keyword.type))
    for link in series.links:
        if link.binds != "read":
            # The column holds the target's record number, or its prime keys in JSON.
            add("link", link.name, TEXT if link.kind == "dynamic" else BIG)
    for segment in series.segments:
        if not segment.link:  # The column holds the file's name in its slot.
            add("segment", segment.name, TEXT)

    primes = [table.c[column] for column in identity_columns(series)]
    if primes:
        sql.Index(f"{name}_prime", *primes, table.c.recnum)
    for key in series.indexed:
        column = table.c.get(column_name("keyword", key))
        if column is not None and not (primes and column is primes[0]):
            sql.Index(f"{name}_{column.name}", column)
    # These indexes leave out NULLs. They find a unit's records, and the records that hold a
    # constant segment's shared file.
    sparse = ["sunum"] if any(not segment.link for segment in series.segments) else []
    sparse += [column_name("segment", s.name) for s in series.segments if s.scope == "constant"]
    for each in sparse:
        is_set = table.c[each].is_not(None)
        sql.Index(f"{name}_{each}", table.c[each], sqlite_where=is_set, postgresql_where=is_set)
    return table


def sql_type(type: str) -> sql.types.TypeEngine[Any]:
    return BIG if type in INTEGER_BITS else TEXT if type == "string" else Double()
