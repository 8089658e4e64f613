"""`xfer audit`: have a sink read back what it was sent, and repair what it has lost."""

import click

from cli.common import Texts, home_option, json_option, open_home, timeout_option


@click.command()
@click.argument("sink")
@click.argument("paths", nargs=-1)
@click.option("--repair", is_flag=True, help="Send again what is damaged or missing.")
@click.option(
    "--like",
    multiple=True,
    metavar="OTHER",
    help="Also expect SINK to hold all that OTHER does. May be repeated.",
)
@click.option(
    "--accept", is_flag=True, help="Trust a restored sink again, even if it still lacks files."
)
@timeout_option
@home_option
@json_option
def audit(
    sink: str, paths: Texts, repair: bool, like: Texts, accept: bool, timeout: float, as_json: bool
) -> int:
    """Have SINK read back the files that this node sent, and list what is damaged or missing.

    PATHS limit the audit to some files, directories or globs. Give their paths on this node, or in
    the sink's inbox.
    """
    from cli.display import repair as display
    from xfer.repair.job_and_tally import audit_job

    job = audit_job(sink, paths, repair, like, accept, timeout)
    return display.run(open_home(), job, as_json)
