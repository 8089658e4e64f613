"""Run a node for the length of one command, in a home where none is running."""

from msgspec import structs

from xfer.base.actions import OnReport, Report
from xfer.base.one_off_node_needs import RequestRequirements
from xfer.config.home import Home
from xfer.runtime import tasks
from xfer.runtime.apply_config import NodeRuntime
from xfer.runtime.control.client import OnProgress, P
from xfer.runtime.control.requests import Performable


def run(
    home: Home, request: Performable, kind: type[P], on_report: OnReport, on_progress: OnProgress[P]
) -> P:
    """Perform the request. The caller has taken the home's lock, and this releases it."""

    def of_the_node(report: Report) -> None:
        if report.kind != "status":
            on_report(report)

    needs, runtime = request.needs(), None
    try:
        if needs.refusal_if_stopped:
            raise needs.refusal_if_stopped(home.path)
        runtime = runtime_for(home, needs, of_the_node)
        progress = tasks.begin(runtime, request, on_report).progress
        assert isinstance(progress, kind)
        runtime.loop.stop_on_signals()
        runtime.loop.run(lambda: progress.is_done, lambda: on_progress(progress))
        if needs.saves == "figures":
            runtime.status_collector.save()
        elif needs.saves == "decisions":
            runtime.status_collector.save_decisions()
        return progress
    finally:
        if runtime:  # No other node may start beside a worker that may still write.
            runtime.loop.when_workers_end(home.unlock)
        else:
            home.unlock()


def runtime_for(home: Home, needs: RequestRequirements, on_report: OnReport) -> NodeRuntime:
    """Make a node with only what the request needs. The caller holds the home's lock."""
    runtime, config = NodeRuntime(home, on_report), home.config
    if not config.peers:  # Such a node relays nothing, so its own packets need no spool.
        config = structs.replace(config, spool_bytes=0)
    runtime.apply(config, needs.watches, needs.network, config.listen)
    return runtime
