"""`xfer status`: show the state of this node."""

import click

from cli.common import complain, home_option, home_path, json_option, say


@click.command()
@click.option("--check", is_flag=True, help="List each exceeded [check] limit, and exit 1 if any.")
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@home_option
@json_option
def status(check: bool, watch: bool, as_json: bool) -> int:
    """Show peers, queues and disks, and why originals are still held.

    On a monitor, this also shows each node that reports to it.
    """
    import msgspec

    from cli.display import status as display
    from xfer.observe.status.snapshot import Snapshot
    from xfer.observe.web.secret_url import published_url
    from xfer.runtime import get_status

    def as_text(snapshot: Snapshot) -> str:
        return msgspec.json.encode(snapshot).decode() if as_json else display.render(snapshot)

    if check and watch:
        raise click.UsageError("--check gives one verdict, so it cannot go with --watch")
    path = home_path()
    if watch:
        display.follow(lambda: as_text(get_status.status(path)), redraws=not as_json)
        return 0
    snapshot = get_status.status(path)
    if as_json or not check:
        say(as_text(snapshot))
    if snapshot.state == "running" and not (as_json or check) and (url := published_url(path)):
        say(f"The page is at {url}")
    breaches = [finding for finding in snapshot.findings if finding.is_breach and check]
    for finding in breaches:
        complain(f"{finding.check}: {finding.describe()}")
    return 1 if breaches else 0
