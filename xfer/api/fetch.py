"""`xfer.fetch`: bring back files that this node once sent."""

import time
from contextlib import closing

from xfer.api import arguments
from xfer.api.arguments import AnyPath, AnyPaths
from xfer.api.errors import FetchFailed, as_xfer_errors
from xfer.api.node_lease import NodeLease
from xfer.api.results import FetchResult
from xfer.base.actions import Report
from xfer.repair.job_and_tally import FetchJob, RepairTally, fetch_job
from xfer.runtime.control import client


def fetch(
    paths: AnyPaths,
    sink: str,
    into: AnyPath = ".",
    *,
    origin: str = "",
    timeout: float = 60.0,
    home: AnyPath | None = None,
) -> FetchResult:
    """Bring back files that this node once sent to `sink`, as `xfer fetch` does.

    `paths` are files, directories or globs, named by their path at the origin or in the inbox. With
    `origin`, that node's files are fetched instead. The fetch gives up after `timeout` seconds
    without progress.

    Returns once every file is verified and synced under `into`. Raises `FetchFailed` if any file
    could not be fetched.
    """
    with as_xfer_errors():
        job = fetch_job(arguments.several(paths), sink, into, origin, timeout)
    return perform(job, home)


def perform(job: FetchJob, home: AnyPath | None) -> FetchResult:
    """Have the home's node run the fetch, and wait for its result."""
    problems: list[str] = []

    def on_report(report: Report) -> None:
        if report.kind == "problem":
            problems.append(report.text)

    with as_xfer_errors(), closing(NodeLease(arguments.home_path(home))) as lease:
        while not (connection := lease.connect()):
            time.sleep(0.05)
        found = (client.follow(connection, job, RepairTally, on_report) or RepairTally()).found
    result = FetchResult(found.get("fetched", 0), found.get("already here", 0), tuple(problems))
    if problems:
        raise FetchFailed(result)
    return result
