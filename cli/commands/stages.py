"""`xfer stages`: show or steer delivered files in their inbox's stages."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from cli import common
from cli.common import Texts, complain, existing_home, home_option, json_option, say, say_json
from cli.steering import operator, submit_order

if TYPE_CHECKING:
    from xfer.config.home import Home
    from xfer.sink.pipeline.operator_view import StageEntry
    from xfer.sink.pipeline.requests import EntrySelection, Order

_STATUSES = ("waiting", "processing", "complete", "error", "held")
_ORDERS: "dict[str, Order]" = {
    "retry": "retried",
    "hold": "held",
    "release": "released",
    "skip": "skipped",
}


@click.command()
@click.argument("files", nargs=-1)
@click.option("--stage", default="", metavar="NAME", help="Only files that are at this stage.")
@click.option(
    "--status",
    type=click.Choice(_STATUSES, case_sensitive=False),
    multiple=True,
    help="Only files with this status. May be repeated.",
)
@click.option("--from", "origin", default="", metavar="NODE", help="Only this origin's files.")
@click.option(
    "--ready", is_flag=True, help="Print the path of each ready file, if its whole set is ready."
)
@click.option("--check", is_flag=True, help="Exit with 1 unless every file and its set is ready.")
@click.option("--retry", is_flag=True, help="Run each failed stage again.")
@click.option("--hold", is_flag=True, help="Start no stage on the files until --release.")
@click.option("--release", is_flag=True, help="Undo --hold.")
@click.option("--skip", is_flag=True, help="Count the --stage as complete, without running it.")
@home_option
@json_option
def stages(
    files: Texts, stage: str, status: Texts, origin: str, as_json: bool, **modes: bool
) -> int:
    """Show delivered files' progress through their stages, or retry, hold or release them.

    FILES are paths, names, quoted globs or shipments. The default is every file. For each stage the
    table shows the first letter of the file's status (waiting, processing, complete, error or
    held), or _ if the file has not reached that stage.
    """
    from cli.display import stages as display
    from xfer.base.errors import UsageError, XferError, show
    from xfer.sink.pipeline.operator_view import entries_in, index_of
    from xfer.sink.pipeline.requests import EntrySelection

    given = [name for name, is_given in modes.items() if is_given]
    ready, check = modes["ready"], modes["check"]
    if len(given) > 1:
        choices = "--ready, --check, --retry, --hold, --release and --skip"
        raise UsageError(f"give only one of {choices}.")
    if given == ["skip"] and not stage:
        raise UsageError("say which stage to skip, with --stage.")
    if "" in files:
        raise UsageError("a name is empty. Leave it out to mean every file.")
    node = existing_home()
    targets = tuple((os.fsencode(file), os.fsencode(os.path.realpath(file))) for file in files)
    selection = EntrySelection(targets, stage, status, origin)
    if given and given[0] in _ORDERS:
        return _order(node, given[0], selection, as_json)
    if index_of(node).is_outdated():  # Converting it would stop the stages of an older node.
        from xfer.runtime import get_status
        from xfer.runtime.control.client import OtherVersion

        if get_status.status(node.path).state == "incompatible":
            raise OtherVersion
    # For --check, a file that has not arrived yet counts as not ready.
    for target in targets:
        if check and not any(entries_in(node, EntrySelection((target,), origin=origin))):
            raise XferError(f"{show(target[0])} has not entered the stages.")
    counts = {True: 0, False: 0}

    def shown() -> Iterator["StageEntry"]:
        for entry in entries_in(node, selection):
            is_ready = entry.ready and entry.set_ready is not False
            counts[is_ready] += 1
            if is_ready if ready else not (check and is_ready):
                yield entry

    if as_json:
        common.say_json_list([entry] for entry in shown())
    else:
        for line in (show(entry.file) for entry in shown()) if ready else display.table(shown()):
            say(line)
    if not any(counts.values()):
        has_stages = any(rule.stages for rule in node.config.inboxes.values())
        text = "no such file has entered the stages." if has_stages else "no inbox here has stages."
        if check or (files and not (ready or status or stage)):
            raise XferError(text)
        if not (ready or as_json):
            complain(text)
    return 1 if check and counts[False] else 0


def _order(home: "Home", verb: str, selection: "EntrySelection", as_json: bool) -> int:
    from xfer.base.errors import XferError
    from xfer.base.units import counted
    from xfer.runtime.tasks.stages import StagesProgress
    from xfer.sink.pipeline.requests import StagesRequest

    request = StagesRequest(_ORDERS[verb], selection, operator())
    done = submit_order(home, request, StagesProgress, "`xfer stages` shows how far it got")
    if as_json:
        say_json({_ORDERS[verb]: done.files})
    elif done.files:
        say(f"{_ORDERS[verb]} {counted(done.files, 'file')}")
    if not done.files:
        raise XferError(f"there is no such file to {verb}. `xfer stages` shows their status.")
    return 0
