"""The tables. What is stored here must open in every later release.

Users' names never become identifiers as they are: a series' table is named by its number, and a
column has a prefix. So no name is reserved, too long, or different in the two databases.
"""

from typing import Any

import sqlalchemy as sql
from sqlalchemy import Column, Double, Integer, Table

from xfer.catalog.model import INTEGER_BITS, Series

VERSION = 1
METADATA = sql.MetaData()

# SQLite's INTEGER has 64 bits, and as a primary key it is the row's own number.
BIG = sql.BigInteger().with_variant(Integer(), "sqlite")
# Ordered by code point, whatever the server's locale.
TEXT = sql.Text().with_variant(sql.Text(collation="C"), "postgresql")


def _texts(names: str) -> list[Column[str]]:
    return [Column(name, TEXT, nullable=False) for name in names.split()]


def _parts(name: str, *columns: Column[Any]) -> Table:
    return Table(
        name,
        METADATA,
        Column("series", BIG, sql.ForeignKey("master_series.id"), primary_key=True),
        Column("position", Integer, primary_key=True),
        *columns,
    )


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
    Column("last_recnum", BIG, nullable=False, default=0),  # SQLite has no sequences.
)
KEYWORDS = _parts(
    "master_keywords", *_texts("name type scope default format unit note link target")
)
LINKS = _parts("master_links", *_texts("name target kind note binds query"))
SEGMENTS = _parts(
    "master_segments",
    *_texts("name scope type dims unit protocol note compression link target"),
    Column("bzero", Double),
    Column("bscale", Double),
)
MARKS = Table("master_marks", METADATA, Column("token", TEXT, primary_key=True))
JSON_COLUMNS = ("prime_keys", "indexed", "default", "dims")


def column_name(kind: str, name: str) -> str:
    """`kind` is "keyword", "link" or "segment"."""
    return f"{kind[0]}_{name.lower()}"


def sequence_name(series: Series) -> str:
    return f"recnums_{series.id}"


def records_table(series: Series) -> Table:
    name = f"records_{series.id}"
    table = Table(
        name,
        sql.MetaData(),
        Column("recnum", BIG, primary_key=True, autoincrement=False),
        Column("sunum", BIG),
        Column("slot", BIG),
    )

    def add(kind: str, name: str, type: sql.types.TypeEngine[Any]) -> None:
        table.append_column(Column(column_name(kind, name), type))

    for keyword in series.keywords:
        if keyword.is_stored:
            add("keyword", keyword.name, sql_type(keyword.type))
    for link in series.links:
        if link.binds != "read":  # The target's record number, or its prime keys in JSON.
            add("link", link.name, TEXT if link.kind == "dynamic" else BIG)
    for segment in series.segments:
        if not segment.link:  # The file's name in the slot.
            add("segment", segment.name, TEXT)

    primes = [table.c[column_name("keyword", key.name)] for key in series.identity()]
    if primes:
        sql.Index(f"{name}_prime", *primes, table.c.recnum)
    for key in series.indexed:
        column = table.c.get(column_name("keyword", key))
        if column is not None and not (primes and column is primes[0]):
            sql.Index(f"{name}_{column.name}", column)
    if any(not segment.link for segment in series.segments):
        has_unit = table.c.sunum.is_not(None)
        sql.Index(f"{name}_sunum", table.c.sunum, sqlite_where=has_unit, postgresql_where=has_unit)
    for segment in series.segments:
        if segment.scope == "constant":  # To find the record that has the series' one file.
            file = table.c[column_name("segment", segment.name)]
            where = file.is_not(None)
            sql.Index(f"{name}_{file.name}", file, sqlite_where=where, postgresql_where=where)
    return table


def sql_type(type: str) -> sql.types.TypeEngine[Any]:
    return BIG if type in INTEGER_BITS else TEXT if type == "string" else Double()
