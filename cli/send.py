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
    help="An invitation, or the name of a sink sent to before. May be repeated.",
)
@click.option("--move", is_flag=True, help="Delete each original once every sink holds it.")
@click.option("--into", default="", metavar="DIR", help="A subdirectory of the inbox.")
@click.option("--checksum", is_flag=True, help="Compare bytes, not only size and mtime.")
@click.option("-n", "--dry-run", is_flag=True, help="Only list what would be done.")
@click.option(
    "--timeout",
    type=DURATION,
    default="1m",
    show_default=True,
    help="Give up on a sink after this long without progress.",
)
@digest_option
@home_option
@json_option
def send(
    paths: tuple[str, ...],
    targets: tuple[str, ...],
    move: bool,
    into: str,
    checksum: bool,
    dry_run: bool,
    timeout: float,
    digest: str,
    home: Path | None,
    as_json: bool,
) -> int:
    """Send files and directories, as `cp -r` would copy them.

    Run again, it resumes what was unfinished and sends only what a sink lacks.
    """
    from cli import summary
    from xfer.runtime.send import Send, dials_for
    from xfer.source.job import Job, subdirectory

    if not timeout:
        raise click.BadParameter("it must be longer than 0s", param_hint="'--timeout'")
    began_s = time.monotonic()
    node = open_home(home)
    dials = dials_for(node, targets)
    job = Job(
        paths=tuple(map(os.fsencode, paths)),
        sinks=tuple(dial.peer for dial in dials),
        into=subdirectory(os.fsencode(into)),
        move=move,
        checksum=checksum,
        dry_run=dry_run,
        algorithm=digest,
        timeout_s=timeout,
    )
    printer = Printer(collect=as_json)
    running = Send(node, job, dials, printer)
    if sys.stderr.isatty() and not dry_run:
        from cli.progress import ProgressBar

        with ProgressBar(running) as bar:
            signal = running.run(bar.update)
    else:
        signal = running.run(lambda: None)
    seconds = time.monotonic() - began_s
    if as_json:
        say_json(summary.as_json(job, running.tally, seconds, printer, signal is not None))
    elif running.tally.found.files or not printer.status:
        say(summary.as_line(job, running.tally, seconds))
    if signal is not None:
        complain("interrupted. Nothing is lost, and running the same command again resumes.")
        return 1
    return printer.status
