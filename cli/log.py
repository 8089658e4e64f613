"""`xfer log`: the events that this node holds."""

import os
import time
from pathlib import Path

import click

from cli.common import complain, home_option, home_path, json_option, say, say_json


@click.command()
@click.argument("paths", nargs=-1, metavar="[FILE]...")
@click.option("-f", "--follow", is_flag=True, help="Show the last 10, then each as it comes.")
@click.option("-n", "--lines", "count", metavar="N|all", help="Only the last N.")
@click.option("--verb", multiple=True, metavar="VERB,...", help="Only these, such as refused.")
@click.option("--node", multiple=True, metavar="NAME,...", help="Only what these nodes wrote.")
@click.option("--shipment", multiple=True, metavar="NAME,...", help="Only of these shipments.")
@click.option("-S", "--since", metavar="TIME", help="Like '2027-01-02 18:30' (UTC), today or 10m.")
@click.option("-U", "--until", metavar="TIME", help="None after this time.")
@home_option
@json_option
def log(
    paths: tuple[str, ...],
    follow: bool,
    count: str | None,
    verb: tuple[str, ...],
    node: tuple[str, ...],
    shipment: tuple[str, ...],
    since: str | None,
    until: str | None,
    home: Path | None,
    as_json: bool,
) -> None:
    """Print the events that this node holds, oldest first.

    With a FILE, which is anything that `trace` takes, only its events and its shipments'.
    """
    from xfer.events import VERBS
    from xfer.history import following
    from xfer.history.times import parse_time

    if count is None:
        count = "10" if follow and since is None else "all"
    if count != "all" and not (count.isdecimal() and len(count) < 19):
        raise click.BadParameter(f"{count!r} is neither a count nor 'all'", param_hint="-n")
    now_us = time.time_ns() // 1000
    only = following.Filter(
        verbs=tuple(each.lower() for each in _listed(verb)),
        nodes=_listed(node),
        shipments=_listed(shipment),
        paths=tuple(map(os.fsencode, paths)),
        since_us=None if since is None else parse_time(since, now_us),
        until_us=None if until is None else parse_time(until, now_us),
    )
    for unknown in (each for each in only.verbs if each not in VERBS):  # A newer node may say it.
        complain(f"{unknown!r} is no verb of this version. Those are {', '.join(sorted(VERBS))}.")

    def is_over() -> bool:
        return only.until_us is not None and time.time_ns() // 1000 > only.until_us + 1_000_000

    last = None if count == "all" else int(count)
    if not as_json:
        for lot in following.texts(home_path(home), only, last, follow, is_over):
            say("\n".join(lot))
        return
    for line in following.events(home_path(home), only, last=last, follow=follow, stop=is_over):
        fields = {key: raw.decode(errors="surrogateescape") for key, raw in line.fields.items()}
        say_json(fields | {"time": line.time, "node": line.node, "event": line.verb})


def _listed(given: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(each.strip() for text in given for each in text.split(","))
