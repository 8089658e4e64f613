"""`xfer catalog`: define series, and add and query their records."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from cli.common import Texts, complain, home_option, home_path, json_option, say, say_json

if TYPE_CHECKING:
    from xfer.catalog.api import Catalog


@click.group()
@home_option
def catalog() -> None:
    """Define series of records, add to them and query them."""


def _open() -> "Catalog":
    from xfer.catalog import api

    return api.open(home_path(), tell=complain)


def _pairs(given: Iterable[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for name, equals, value in (text.partition("=") for text in given):
        if not (name and equals):
            raise click.UsageError(f"{name + equals + value!r} is not of the form NAME=VALUE")
        if name in pairs:
            raise click.UsageError(f"{name!r} is given twice")
        pairs[name] = value
    return pairs


def _say_added(series: str, recnums: list[int], as_json: bool) -> None:
    from xfer.catalog.language.recordset import by_number

    if as_json:
        say_json([{"series": series, "recnum": recnum} for recnum in recnums])
    else:
        say("\n".join(by_number(series, recnum) for recnum in recnums))


@catalog.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE.jsd...")
@home_option
@json_option
def create(files: Texts, as_json: bool) -> None:
    """Create the series that the files define. If one fails, none is created."""
    with _open() as opened, opened.transaction():
        names = [opened.create(file).name for file in files]
    say_json(names) if as_json else say("\n".join(f"created {name}" for name in names))


@catalog.command("list")
@home_option
@json_option
def list_(as_json: bool) -> None:
    """Show every series."""
    from cli.display import catalog as display

    with _open() as opened:
        found = list(map(opened.describe, opened.series()))
    if as_json:
        fields = ("name", "prime_keys", "description")
        say_json([{field: getattr(series, field) for field in fields} for series in found])
    elif found:
        say(display.listed(found))
    else:
        complain("there is no series yet. Make one with `xfer catalog create FILE.jsd`.")


@catalog.command()
@click.argument("series")
@home_option
@json_option
def describe(series: str, as_json: bool) -> None:
    """Show a series' keywords, links, segments, storage policy and creator."""
    from cli.display import catalog as display

    with _open() as opened:
        found = opened.describe(series)
    say_json(display.described_in_json(found)) if as_json else say(display.described(found))


@catalog.command()
@click.argument("series")
@click.argument("keywords", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--segment", multiple=True, metavar="NAME=FILE", help="Copy FILE into a segment.")
@click.option("--link", multiple=True, metavar="NAME=RECORDSET", help="The one record to link to.")
@home_option
@json_option
def add(series: str, keywords: Texts, segment: Texts, link: Texts, as_json: bool) -> None:
    """Add a record to SERIES.

    If an earlier record has the same prime keys, this one becomes its new version.
    """
    given = _pairs(keywords), _pairs(segment), _pairs(link)
    with _open() as opened:
        _say_added(opened.describe(series).name, [opened.add(series, *given)], as_json)


@catalog.command()
@click.argument("series")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--set", "keywords", multiple=True, metavar="KEY=VALUE", help="Overrides the header.")
@click.option(
    "--segment", metavar="NAME", help="The segment for the files. By default the first FITS one."
)
@click.option("--hdu", metavar="N|NAME", help="The HDU to read. By default the first image.")
@home_option
@json_option
def ingest(
    series: str, files: Texts, keywords: Texts, segment: str | None, hdu: str | None, as_json: bool
) -> None:
    """Add a record for each FITS file, with keywords from its header.

    If one file fails, no record is added.
    """
    with _open() as opened:
        recnums = opened.ingest(series, files, _pairs(keywords), segment, hdu)
        _say_added(opened.describe(series).name, recnums, as_json)


@catalog.command()
@click.argument("recordset")
@click.argument("limit", required=False, metavar="[n=N]")
@click.option("--key", multiple=True, metavar="A,B", help="Keywords to show, or '**ALL**'.")
@click.option("--segment", multiple=True, metavar="A,B", help="Segments whose paths to show.")
@click.option("--link", multiple=True, metavar="A,B", help="Links whose targets to show.")
@click.option("-n", type=int, metavar="N", help="Only the first N records, or the last if N < 0.")
@click.option("--fetch", is_flag=True, help="Fetch offline segments back from the archive.")
@click.option("--csv", "as_csv", is_flag=True, help="Report in CSV.")
@home_option
@json_option
def query(
    recordset: str,
    limit: str | None,
    key: Texts,
    segment: Texts,
    link: Texts,
    n: int | None,
    fetch: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show the records of a record set, such as 'obs.img[2020.01.01_TAI/1d][2]'.

    By default this shows each record's number, its prime keys, and any segments that the record set
    names in braces.
    """
    from cli.display import catalog as display
    from xfer.catalog.language.recordset import names_in
    from xfer.catalog.output_columns import Columns

    if limit is not None:
        if n is not None or not re.fullmatch("n=-?[0-9]{1,18}", limit):
            raise click.UsageError(
                f"{limit!r} is an extra argument. Quote the record set, and give n=N only once"
            )
        n = int(limit[2:])
    if as_csv and as_json:
        raise click.UsageError("give only one of --csv and --json")
    show = display.json if as_json else display.csv if as_csv else display.table
    with _open() as opened:
        chosen = Columns(opened, recordset)
        keys = names_in(*key) if key or segment or link else ["recnum", *chosen.series.prime_keys]
        asked = [(chosen.kind_of(name), name) for name in chosen.expanded("keyword", keys)]
        segments = names_in(*segment) or ([] if key else chosen.braces or [])
        asked += [("segment", name) for name in chosen.expanded("segment", segments)]
        asked += [("link", name) for name in chosen.expanded("link", names_in(*link))]
        columns = [chosen.column(*each) for each in dict.fromkeys(asked)]
        if not columns:
            raise click.UsageError("name at least one column")
        show(columns, chosen.pages(columns, n, fetch))
    if chosen.offline:
        complain(f"files that are offline show no path ({chosen.offline:,} here). Try --fetch.")


@catalog.command()
@click.option(
    "--listen",
    default="127.0.0.1:7381",
    show_default=True,
    metavar="[HOST:]PORT",
    help="Where to listen.",
)
@home_option
def serve(listen: str) -> None:
    """Answer the Python `drms` client's queries, read-only, until stopped."""
    import signal

    from bus.errors import BusError
    from bus.link.address import Address
    from xfer.base.errors import XferError, cause
    from xfer.catalog.drms_server import start

    try:
        address = Address.parse(f"127.0.0.1:{listen}" if listen.isdecimal() else listen)
    except BusError as error:
        raise click.BadParameter(str(error), param_hint="--listen") from None
    stops = {signal.SIGINT, signal.SIGTERM}
    with _open() as opened:
        signal.pthread_sigmask(signal.SIG_BLOCK, stops)
        try:
            server = start(opened, address)
        except OSError as error:
            raise XferError(
                f"cannot listen on {address}: {cause(error)}. Change --listen."
            ) from None
        if not server.is_local:
            complain("whoever can reach that address can read the whole catalog.")
        complain(f"the catalog is served at http://{server.address}/cgi-bin/")
        signal.sigwait(stops)
        server.stop()
