"""`xfer send`: send files, and return once their receipts are in."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import click

from cli import common
from cli.common import Printer, Texts, complain, home_path, open_home, say, say_json

_RULE_OPTIONS = ("include", "exclude", "include_from", "exclude_from")
_FILE = click.Path(dir_okay=False, allow_dash=True)


class _InOrder(click.Command):
    """Records the order of the include and exclude options, which click does not pass on."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        order = self.make_parser(ctx).parse_args(list(args))[2]
        ctx.meta["rules"] = [param.name for param in order if param.name in _RULE_OPTIONS]
        return super().parse_args(ctx, args)


@click.command(cls=_InOrder)
@click.argument("paths", nargs=-1, required=True)
@click.option(
    "--to",
    "targets",
    multiple=True,
    required=True,
    metavar="SINK",
    help="An invitation, ssh://HOST/DIR, a peer, or a sink sent to before. May be repeated.",
)
@click.option("--move", is_flag=True, help="Delete each original once every sink holds it.")
@click.option(
    "--assume-closed-after",
    type=common.DURATION,
    help="Where xfer cannot see writers, as on NFS, --move deletes only files that have been "
    "unchanged for this long. [default: 1d]",
)
@click.option("--into", default="", metavar="DIR", help="Deliver to this directory in the inbox.")
@click.option("--atomic", is_flag=True, help="Deliver all the files together, or none.")
@click.option("--checksum", is_flag=True, help="Compare bytes, not only size and mtime.")
@click.option("-n", "--dry-run", is_flag=True, help="Only list what would be done.")
@common.timeout_option
@click.option("--no-wait", is_flag=True, help="Return once the running node has the job.")
@click.option(
    "--include", multiple=True, metavar="PATTERN", help="Send what matches. The first match wins."
)
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave out what matches.")
@click.option("--include-from", multiple=True, type=_FILE, help="Patterns to include, one a line.")
@click.option("--exclude-from", multiple=True, type=_FILE, help="Patterns to exclude, one a line.")
@click.option("--files-from", type=_FILE, help="A list of the names in PATH to send. - is stdin.")
@click.option("-0", "--from0", is_flag=True, help="Lists are separated by NUL, not newline.")
@click.option("-r", "--recursive", is_flag=True, help="Enter the directories of --files-from.")
@click.option("--bwlimit", default="0", metavar="RATE", help="Rate limit, in KiB/s or like 1.5M.")
@click.option("-e", "--rsh", default="ssh", metavar="COMMAND", help="The ssh command and options.")
@click.option("--xfer-path", default="", metavar="COMMAND", help="How to run xfer on the ssh host.")
@common.digest_option
@common.home_option
@common.json_option
def send(
    paths: Texts,
    targets: Texts,
    no_wait: bool,
    files_from: str | None,
    from0: bool,
    as_json: bool,
    **options: Any,
) -> int:
    """Send files and directories, as `cp -r` would copy them.

    Running the same command again resumes the send, and sends only what a sink lacks.
    """
    from xfer.api.prepared_send import PreparedSend

    given = {name: options.pop(name) for name in _RULE_OPTIONS}
    if [files_from, *given["include_from"], *given["exclude_from"]].count("-") > 1:
        raise click.UsageError("only one list can come from stdin")
    names = None if files_from is None else _entries(files_from, from0)
    path, rules = home_path(), _rules(given, from0)
    prepared = PreparedSend(
        paths, targets, path, rules=rules, files_from=names, wait=not no_wait, **options
    )

    from cli.display import send_summary
    from cli.display.progress import ProgressBar
    from xfer.runtime.run_request import ForegroundDriver

    job, printer = prepared.job, Printer(shows_results=not as_json)
    is_shown = sys.stderr.isatty() and not job.dry_run
    with closing(prepared), closing(ProgressBar(job, path, is_shown)) as bar:
        result = prepared.run(ForegroundDriver(open_home()), printer, bar.update, keeps_all=as_json)
    if no_wait and result.ok:
        say('{"ok": true}' if as_json else "the running node has the job")
    elif as_json:
        say_json(send_summary.as_json(job, result))
    elif result.sinks and (result.files or not result.problems):
        say(send_summary.as_line(job, result))
    if result.interrupted:
        complain("interrupted. Nothing is lost, and running the same command again resumes.")
    return 0 if result.ok else 1


def _entries(path: str, from0: bool, are_patterns: bool = False) -> Iterator[bytes]:
    from xfer.origin.inputs.send.files_from_list import entries_in, patterns_in

    with click.open_file(path, "rb") as file:
        yield from (patterns_in if are_patterns else entries_in)(file, path, from0)


def _rules(given: dict[str, Texts], from0: bool) -> list[str]:
    order: list[str] = click.get_current_context().meta["rules"]
    if not order:
        return []
    from xfer.origin.inputs.send.include_exclude import rules_from

    values, signed = {name: iter(each) for name, each in given.items()}, []
    for name in order:
        value, sign = next(values[name]), b"+" if name.startswith("include") else b"-"
        texts = _entries(value, from0, True) if name.endswith("from") else [os.fsencode(value)]
        signed += [(sign, text) for text in texts]
    return list(map(os.fsdecode, rules_from(signed)))
