"""`xfer send`: send files, and return once their receipts are in."""

import os
import sys
import time
from pathlib import Path

import click

from cli.common import (
    DURATION,
    Printer,
    complain,
    digest_option,
    home_option,
    json_option,
    open_home,
    say,
    say_json,
)


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option(
    "--to",
    "targets",
    multiple=True,
    required=True,
    metavar="SINK",
    help="An invitation, or the name of a peer or of a sink sent to before. May be repeated.",
)
@click.option("--move", is_flag=True, help="Delete each original once every sink holds it.")
@click.option("--into", default="", metavar="DIR", help="A subdirectory of the inbox.")
@click.option("--atomic", is_flag=True, help="Deliver all of it together, or nothing.")
@click.option("--checksum", is_flag=True, help="Compare bytes, not only size and mtime.")
@click.option("-n", "--dry-run", is_flag=True, help="Only list what would be done.")
@click.option(
    "--timeout",
    type=DURATION,
    default="1m",
    show_default=True,
    help="Give up on a sink after this long without progress.",
)
@click.option("--no-wait", is_flag=True, help="Return once the running node has the job.")
@digest_option
@home_option
@json_option
def send(
    paths: tuple[str, ...],
    targets: tuple[str, ...],
    move: bool,
    into: str,
    atomic: bool,
    checksum: bool,
    dry_run: bool,
    timeout: float,
    no_wait: bool,
    digest: str,
    home: Path | None,
    as_json: bool,
) -> int:
    """Send files and directories, as `cp -r` would copy them.

    Run again, it resumes what was unfinished and sends only what a sink lacks.
    """
    from cli.display import summary
    from cli.display.progress import ProgressBar
    from xfer.invitations import without_secrets
    from xfer.runtime.tasks import SendRequest, perform
    from xfer.source.job import Job, Tally, subdirectory

    if not timeout:
        raise click.BadParameter("it must be longer than 0s", param_hint="'--timeout'")
    if no_wait and dry_run:
        raise click.UsageError("--no-wait and --dry-run do not go together")
    if any(without_secrets(text) != text for text in (*paths, into)):  # Paths go into the log.
        raise click.UsageError("an invitation stands where a path should. Put --to before each")
    began_s = time.monotonic()
    node = open_home(home)
    job = Job(
        paths=tuple(map(os.fsencode, paths)),
        into=subdirectory(os.fsencode(into)),
        move=move,
        atomic=atomic,
        checksum=checksum,
        dry_run=dry_run,
        algorithm=digest,
        timeout_s=timeout,
    )
    for path in job.paths if no_wait else ():
        os.lstat(path)  # Nobody would be there to be told.
    printer, request = Printer(collect=as_json), SendRequest(job, targets, not no_wait)
    with ProgressBar(job, node, sys.stderr.isatty() and not dry_run) as bar:
        tally, was_interrupted = perform(node, request, Tally, printer, bar.update)
    seconds = time.monotonic() - began_s
    if tally is None:
        if not was_interrupted:
            say('{"ok": true}' if as_json else "the running node has the job")
    elif as_json:
        say_json(summary.as_json(job, tally, seconds, printer, was_interrupted))
    elif tally.found.files or not printer.status:
        say(summary.as_line(job, tally, seconds))
    if was_interrupted:
        complain("interrupted. Nothing is lost, and running the same command again resumes.")
        return 1
    return printer.status
