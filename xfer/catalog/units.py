"""What the database knows of storage units. What is stored here must open in every later release.

A unit's row has all that it takes to verify and fetch it, so it needs no log. Times are Unix time.
"""

import os
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sql
from msgspec import Struct
from sqlalchemy import Column, Double, Table
from sqlalchemy.dialects import postgresql, sqlite

from xfer.catalog import masters
from xfer.catalog.schema import BIG, METADATA, SERIES, TEXT, records_table
from xfer.catalog.storage import Stored

DAY_S = 86400.0

# It names the storage's directory, here and at the sinks, so two catalogs never mix their units.
IDENTITY = Table("storage_identity", METADATA, Column("id", TEXT, nullable=False))
# A session that makes units says here that it commits. Whoever finds it dead says that it did not.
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
    Column("node", TEXT, nullable=False),  # It ships the unit, and is its origin at the sinks.
    Column("expires", Double),  # None is never.
    Column("due", Double, index=True),  # When it is next to be shipped or freed, if ever.
    Column("size", BIG, nullable=False, default=0),
    Column("files", TEXT, nullable=False, default="[]"),  # `Stored`, in JSON.
    sqlite_autoincrement=True,
)
# The last time that a sink gave its receipts for the very bytes in `files`.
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


class Unit(Struct):
    sunum: int
    session: str
    node: str
    expires: float | None
    due: float | None
    size: int
    series: str
    archive: int
    tape_group: int
    staging_days: int | None
    receipts: dict[str, float] = {}

    @property
    def name(self) -> str:
        return f"D{self.sunum}"


_UNITS = sql.select(
    *UNITS.c["sunum", "session", "node", "expires", "due", "size"],
    *SERIES.c["name", "archive", "tape_group", "staging_retention_days"],
).join(SERIES, SERIES.c.id == UNITS.c.series)


def find(connection: sql.Connection, *conditions: sql.ColumnElement[bool]) -> list[Unit]:
    """The first thousand."""
    rows = connection.execute(_UNITS.where(*conditions).order_by(UNITS.c.sunum).limit(1000))
    found = {row[0]: Unit(*row) for row in rows}
    for sunum, sink, time in connection.execute(
        RECEIPTS.select().where(RECEIPTS.c.sunum.in_(found))
    ):
        found[sunum].receipts[sink] = time
    return list(found.values())


def numbered(connection: sql.Connection, sunums: Sequence[int]) -> list[Unit]:
    lots = (sunums[start : start + 1000] for start in range(0, len(sunums), 1000))
    return [unit for lot in lots for unit in find(connection, UNITS.c.sunum.in_(lot))]


def files_of(connection: sql.Connection, sunum: int) -> list[Stored]:
    text = connection.execute(sql.select(UNITS.c.files).where(UNITS.c.sunum == sunum)).scalar_one()
    return msgspec.json.decode(text, type=list[Stored])


def change(connection: sql.Connection, sunum: int, **values: Any) -> None:
    connection.execute(UNITS.update().where(UNITS.c.sunum == sunum), values)


def drop_records(connection: sql.Connection, unit: Unit) -> None:
    series = masters.read(connection, unit.series)
    assert series is not None
    records = records_table(series)
    connection.execute(records.delete().where(records.c.sunum == unit.sunum))


def note_receipts(connection: sql.Connection, sunums: list[int], sink: str, time: float) -> None:
    insert = _insert(connection, RECEIPTS)
    renew = insert.on_conflict_do_update(index_elements=["sunum", "sink"], set_={"time": time})
    connection.execute(renew, [{"sunum": n, "sink": sink, "time": time} for n in sunums])


def has_committed(connection: sql.Connection, session: str) -> bool:
    return bool(
        connection.scalar(sql.select(SESSIONS.c.is_committed).where(SESSIONS.c.id == session))
    )


def rule_out(connection: sql.Connection, session: str) -> None:
    """Once this is committed, the session either has committed or never can.

    It waits for the session's own row, and so for a commit that was under way when its master died.
    """
    insert = _insert(connection, SESSIONS).values(id=session, is_committed=False)
    connection.execute(insert.on_conflict_do_nothing())


def _insert(connection: sql.Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return (sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert)(table)
