"""Read and write the database's rows about storage units.

A unit's row has all that is needed to verify and fetch the unit, so the log is not needed. Times
are Unix time.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sql
from msgspec import Struct

from xfer.catalog.database import definitions, schema
from xfer.catalog.database.schema import RECEIPTS, SERIES, SESSIONS, UNITS, is_among, upsert
from xfer.catalog.storage.directory import StoredFile

DAY_S = 86400.0


class Unit(Struct):
    """A unit's row, with its series' storage settings and the time of each sink's last receipt."""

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
    """Return the first thousand matching units, in order of number."""
    rows = connection.execute(_UNITS.where(*conditions).order_by(UNITS.c.sunum).limit(1000))
    found = {row[0]: Unit(*row) for row in rows}
    receipts = RECEIPTS.select().where(is_among(RECEIPTS.c.sunum, found))
    for sunum, sink, time in connection.execute(receipts):
        found[sunum].receipts[sink] = time
    return list(found.values())


def numbered(connection: sql.Connection, sunums: Sequence[int]) -> list[Unit]:
    batches = (sunums[start : start + 1000] for start in range(0, len(sunums), 1000))
    return [unit for batch in batches for unit in find(connection, is_among(UNITS.c.sunum, batch))]


def files_of(connection: sql.Connection, sunum: int) -> list[StoredFile]:
    text = connection.execute(sql.select(UNITS.c.files).where(UNITS.c.sunum == sunum)).scalar_one()
    return msgspec.json.decode(text, type=list[StoredFile])


def change(connection: sql.Connection, sunum: int, **values: Any) -> None:
    connection.execute(UNITS.update().where(UNITS.c.sunum == sunum), values)


def drop_records(connection: sql.Connection, unit: Unit) -> None:
    series = definitions.read(connection, unit.series)
    assert series is not None
    records = schema.records_table(series)
    connection.execute(records.delete().where(records.c.sunum == unit.sunum))


def note_receipts(connection: sql.Connection, sunums: list[int], sink: str, time: float) -> None:
    insert = upsert(connection, RECEIPTS)
    renew = insert.on_conflict_do_update(index_elements=["sunum", "sink"], set_={"time": time})
    connection.execute(renew, [{"sunum": n, "sink": sink, "time": time} for n in sunums])


def settle_session(connection: sql.Connection, session: str) -> bool:
    """Say whether a session has committed. If not, it never can once the caller has committed.

    The insert waits for the lock on the session's own row, and so for a commit that was under way
    when the session's master died.
    """
    insert = upsert(connection, SESSIONS).values(id=session, is_committed=False)
    connection.execute(insert.on_conflict_do_nothing())
    outcome = sql.select(SESSIONS.c.is_committed).where(SESSIONS.c.id == session)
    return bool(connection.scalar(outcome))
