"""`xfer log`: print the events that this node holds."""

import os
import time

import click

from cli.common import Texts, complain, home_option, home_path, json_option, say, say_json


@click.command()
@click.argument("paths", nargs=-1, metavar="[FILE]...")
@click.option("-f", "--follow", is_flag=True, help="Show the last 10 events, then new ones.")
@click.option("-n", "--lines", "count", metavar="N|all", help="Only the last N events.")
@click.option("--verb", multiple=True, metavar="VERB,...", help="Only these verbs, like refused.")
@click.option("--node", multiple=True, metavar="NAME,...", help="Only what these nodes wrote.")
@click.option("--shipment", multiple=True, metavar="NAME,...", help="Only these shipments' events.")
@click.option("-S", "--since", metavar="TIME", help="A time: '2027-01-02 18:30' UTC, today or 10m.")
@click.option("-U", "--until", metavar="TIME", help="Only events up to this time.")
@click.option("--accept-loss", is_flag=True, help="Continue without the log's damaged parts.")
@home_option
@json_option
def log(
    paths: Texts,
    follow: bool,
    count: str | None,
    verb: Texts,
    node: Texts,
    shipment: Texts,
    since: str | None,
    until: str | None,
    accept_loss: bool,
    as_json: bool,
) -> None:
    """Print the events that this node holds, oldest first.

    With FILE, print only the events of that file and of its shipments. FILE may be anything that
    `xfer trace` takes.
    """
    from xfer.base.errors import XferError, show
    from xfer.base.times import parse_time
    from xfer.formats.events import VERBS
    from xfer.ledger.log import damage_check, damaged_ranges
    from xfer.observe.log import event_reader

    path = home_path()
    if not (follow or (path / "log").exists() or (path / "xfer.toml").exists()):
        raise XferError(f"there is no node in {show(path)}. Choose one with --home or XFER_HOME.")
    if accept_loss:
        if paths or follow or count or verb or node or shipment or since or until:
            raise click.UsageError("--accept-loss is for the whole log, so it takes no filter")
        lost = damage_check.accept_loss(path)
        for gap in lost:
            complain(f"accepted that {gap.describe()}")
        if not lost:
            complain("the log has no damage to accept.")
        return
    if count is None:
        count = "10" if follow and since is None else "all"
    if count != "all" and not (count.isdecimal() and len(count) < 19):
        raise click.BadParameter(f"{count!r} is neither a count nor 'all'", param_hint="-n")
    now_us = time.time_ns() // 1000
    only = event_reader.EventFilter(
        verbs=tuple(each.lower() for each in _listed(verb)),
        nodes=_listed(node),
        shipments=_listed(shipment),
        paths=tuple(map(os.fsencode, paths)),
        since_us=None if since is None else parse_time(since, now_us),
        until_us=None if until is None else parse_time(until, now_us),
    )
    # An unknown verb gets only a warning, because a newer node may have logged it.
    for unknown in (each for each in only.verbs if each not in VERBS):
        complain(f"{unknown!r} is not a known verb. The verbs are {', '.join(sorted(VERBS))}.")

    def is_over() -> bool:
        return only.until_us is not None and time.time_ns() // 1000 > only.until_us + 1_000_000

    last = None if count == "all" else int(count)
    if follow and (damage := damaged_ranges.describe(damage_check.gaps_in(path))):
        complain(f"the log is damaged, so some events may be wrong or missing: {damage}.")
    is_empty = True
    if as_json:
        for line in event_reader.events(path, only, last=last, follow=follow, stop=is_over):
            fields = {key: raw.decode(errors="surrogateescape") for key, raw in line.fields.items()}
            say_json(fields | {"time": line.time, "node": line.node, "event": line.verb})
            is_empty = False
    else:
        for batch in event_reader.texts(path, only, last, follow, is_over):
            say("\n".join(batch))
            is_empty = False
    # Report damage last, because the rest of the log is still useful.
    damage_check.require_sound(path)
    if follow or (len(only.paths) == 1 and not is_empty):
        return
    if unmentioned := [each for each in only.paths if not event_reader.mentions(path, each)]:
        raise XferError(f"the log does not mention {', '.join(map(show, unmentioned))}.")


def _listed(given: Texts) -> Texts:
    return tuple(each.strip() for text in given for each in text.split(","))
