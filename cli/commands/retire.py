"""`xfer retire`: stop waiting for a sink that is gone for good."""

import os
from typing import TYPE_CHECKING

import click

from cli.common import complain, home_option, json_option, say, say_json
from cli.steering import steer

if TYPE_CHECKING:
    from xfer.base.actions import Report

_FILES_SHOWN = 10


@click.command()
@click.argument("sink")
@click.option("-n", "--dry-run", is_flag=True, help="Only list every file that would be freed.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
@home_option
@json_option
def retire(sink: str, dry_run: bool, yes: bool, as_json: bool) -> int:
    """Stop waiting for SINK, because it is gone for good.

    This first shows which originals would then be deleted, and asks you to confirm. A file that no
    other sink holds is never deleted or moved.
    """
    from cli.display import retire_preview as display

    files: list[str] = []

    def note(report: "Report") -> None:
        if report.kind == "result" and (dry_run or len(files) < _FILES_SHOWN):
            files.append(report.text)

    forecasts = steer("foresee", [os.fsencode(sink)], on_report=note).forecasts
    unlisted = sum(forecast.freed.files for forecast in forecasts) - len(files)
    lines = [*files, f"and {unlisted:,} more; --dry-run lists them"] if unlisted else files
    lines = lines + (list(map(display.as_line, forecasts)) or ["Nothing would be deleted."])
    if not (as_json and (dry_run or yes)):
        say("\n".join(lines), err=as_json)
    is_agreed = not dry_run and (yes or _confirms(f"Retire {sink}?"))
    if is_agreed:
        steer("retire", [os.fsencode(sink)])
    if as_json:
        watches = list(map(display.as_json, forecasts))
        say_json({"retired": is_agreed, "watches": watches} | ({"files": files} if dry_run else {}))
    elif is_agreed:
        say(f"retired {sink}. `xfer resume {sink}` would take it back.")
    if not (is_agreed or dry_run):
        complain(f"{sink} is not retired. To agree without being asked, give --yes.")
        return 1
    return 0


def _confirms(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        say("", err=True)
        return False
