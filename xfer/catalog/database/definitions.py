"""Write a series' definition to the `master_*` tables, and read it back."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
import sqlalchemy as sql

from xfer.base.errors import XferError
from xfer.catalog.database import schema
from xfer.catalog.language.model import Series

_PARTS = {"keywords": schema.KEYWORDS, "links": schema.LINKS, "segments": schema.SEGMENTS}


def write(connection: sql.Connection, series: Series) -> None:
    """Store the definition, and create the series' table of records, indexes and sequence."""
    row = _stored(series) | {"folded": series.name.lower()}
    row = {name: value for name, value in row.items() if name not in (*_PARTS, "id")}
    try:
        id = schema.insert_numbered(connection, schema.SERIES, row)
    except sql.exc.IntegrityError:
        raise XferError(f"the series {series.name} exists already. Choose another name.") from None
    series = msgspec.structs.replace(series, id=id)
    for field, table in _PARTS.items():
        parts = enumerate(getattr(series, field))
        if rows := [_stored(part) | {"series": id, "position": at} for at, part in parts]:
            connection.execute(table.insert(), rows)
    schema.records_table(series).create(connection)
    if connection.dialect.supports_sequences:
        sql.Sequence(schema.sequence_name(series)).create(connection, checkfirst=False)


def names(connection: sql.Connection) -> list[str]:
    listed = sql.select(schema.SERIES.c.name).order_by(schema.SERIES.c.folded)
    return list(connection.scalars(listed))


def read(connection: sql.Connection, name: str) -> Series | None:
    named = schema.SERIES.select().where(schema.SERIES.c.folded == name.lower())
    if not (row := connection.execute(named).mappings().first()):
        return None
    fields = _loaded(row)
    for field, table in _PARTS.items():
        parts = table.select().where(table.c.series == row["id"]).order_by(table.c.position)
        fields[field] = list(map(_loaded, connection.execute(parts).mappings()))
    return msgspec.convert(fields, Series)


def _stored(part: msgspec.Struct) -> dict[str, Any]:
    fields = msgspec.structs.asdict(part).items()
    return {k: json.dumps(v) if k in schema.JSON_COLUMNS else v for k, v in fields}


def _loaded(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(k): json.loads(v) if k in schema.JSON_COLUMNS else v for k, v in row.items()}
