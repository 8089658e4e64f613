"""`xfer storage`: list, archive and expire the catalog's storage units."""

from typing import TYPE_CHECKING

import click

from cli import common
from cli.common import complain, existing_home, say, say_json

if TYPE_CHECKING:
    from xfer.catalog.storage.direct_access import LocalSource


@click.group()
def storage() -> None:
    """List, archive and expire the catalog's storage units.

    A running node archives and expires them automatically.
    """


@storage.command("list")
@click.argument("series", required=False)
@common.home_option
@common.json_option
def list_units(series: str | None, as_json: bool) -> None:
    """List the units of SERIES, or of every series.

    Each line says whether the unit is online, until when, and which sinks have archived it.
    """

    from xfer.catalog.storage.unit_listing import inventory

    units = inventory(_open_catalog(), series)
    if as_json:
        common.say_json_list([unit] for unit in units)
        return
    for unit in units:
        until = f" until {unit.expires}" if unit.expires else ""
        words = [f"online{until}" if unit.online else "offline"]
        words += [f"archived at {', '.join(unit.archived_at)}"] if unit.archived_at else []
        words += [f"waiting for {', '.join(unit.waiting_for)}"] if unit.waiting_for else []
        if unit.unmapped_group is not None:
            words.append(f"waiting for a sink in tape group {unit.unmapped_group}")
        say(f"D{unit.sunum}  {unit.series}  {unit.bytes:,} bytes  {'; '.join(words)}")


@storage.command()
@common.timeout_option
@common.home_option
@common.json_option
def archive(timeout: float, as_json: bool) -> int:
    """Ship the units that a sink has yet to confirm, and wait for its receipts."""
    return _maintain(False, timeout, as_json)


@storage.command()
@common.timeout_option
@common.home_option
@common.json_option
def expire(timeout: float, as_json: bool) -> int:
    """Archive what is due, and then free the units that are past their retention and not open."""
    return _maintain(True, timeout, as_json)


def _open_catalog() -> "LocalSource":
    from xfer.catalog.database_url import require_extra
    from xfer.catalog.sessions.client import own_session

    if own_session():
        raise click.UsageError("a module cannot do this. Run it after the pipeline session")
    require_extra()
    from xfer.catalog.storage.direct_access import LocalSource

    return LocalSource(existing_home(), None, complain)


def _maintain(frees: bool, timeout_s: float, as_json: bool) -> int:
    if not timeout_s > 0:
        raise click.UsageError("--timeout must be longer than 0s")
    local = _open_catalog()
    from xfer.catalog.storage.maintenance import StorageMaintenance

    maintenance = StorageMaintenance(local, frees, timeout_s, complain)
    maintenance.run()
    shipped, freed, in_use = +maintenance.shipped, maintenance.freed, sorted(maintenance.in_use)
    for sunum in in_use:
        complain(f"D{sunum} stays for now: a process has it open.")
    if as_json:
        say_json({"confirmed": shipped, "freed": freed, "open": in_use})
    else:
        done = [f"{count:,} confirmed by {sink}" for sink, count in sorted(shipped.items())]
        done += [f"{len(freed):,} freed"] if frees else []
        say(f"Units: {', '.join(done) or 'none confirmed'}")
    return int(maintenance.has_failed)
