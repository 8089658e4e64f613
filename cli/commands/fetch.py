"""`xfer fetch`: bring back files that this node once sent."""

import click

from cli.common import Texts, home_option, json_option, open_home, timeout_option


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--from", "sink", required=True, metavar="SINK", help="The sink that holds them.")
@click.option(
    "--into", default=".", metavar="DIR", help="Where to put them. By default, this directory."
)
@click.option(
    "--origin",
    default="",
    metavar="NODE",
    help="Fetch NODE's files instead. The sink must list this node under `readers`.",
)
@timeout_option
@home_option
@json_option
def fetch(paths: Texts, sink: str, into: str, origin: str, timeout: float, as_json: bool) -> int:
    """Bring back files that this node once sent.

    Each file is verified, and no existing file is overwritten. PATHS are files, directories or
    globs. Give their paths on this node, or in the sink's inbox. The files arrive under the names
    that `cp -r` would give them.
    """
    from cli.display import repair as display
    from xfer.repair.job_and_tally import fetch_job

    return display.run(open_home(), fetch_job(paths, sink, into, origin, timeout), as_json)
