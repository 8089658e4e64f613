"""Collect each unit's state for `xfer storage list`."""

from collections.abc import Iterator

from msgspec import Struct

from xfer.catalog.database.schema import UNITS
from xfer.catalog.language import times
from xfer.catalog.storage.direct_access import LocalSource


class UnitState(Struct):
    """One row of `xfer storage list`."""

    sunum: int
    series: str
    bytes: int
    online: bool
    path: str  # Where the unit is whenever it is online.
    expires: str | None
    archived_at: list[str]
    waiting_for: list[str]
    unmapped_group: int | None  # The unit's tape group, if that group has no sinks.


def inventory(local: LocalSource, series: str | None) -> Iterator[UnitState]:
    with local.begin(False) as transaction:
        chosen = [UNITS.c.series == transaction.describe(series).id] if series else []
    for unit in local.find_units(*chosen):
        is_online, expires = local.is_online(unit, hold=False), local.expiry(unit)
        sinks, is_owed = local.sinks_of(unit.tape_group), unit.archive == 1 and is_online
        yield UnitState(
            sunum=unit.sunum,
            series=unit.series,
            bytes=unit.size,
            online=is_online,
            path=str(local.storage.path_of(unit.sunum)),
            expires=times.from_unix(expires) if expires < 2e11 else None,
            archived_at=sorted(unit.receipts),
            waiting_for=[s for s in sinks if s not in unit.receipts and is_owed],
            unmapped_group=unit.tape_group if is_owed and not sinks else None,
        )
