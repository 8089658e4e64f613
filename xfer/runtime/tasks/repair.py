"""Start an audit or a fetch, and dial the sinks that it needs until it ends."""

from bus.link.dialler import Dial
from xfer.base.errors import UsageError
from xfer.repair.job import AuditJob, FetchJob
from xfer.runtime.control.client import OnReport
from xfer.runtime.control.requests import Task
from xfer.runtime.node_runtime import NodeRuntime
from xfer.runtime.tasks.target_peers import dials_for


def begin_operation(runtime: NodeRuntime, job: AuditJob | FetchJob, report: OnReport) -> Task:
    node, dialled = runtime.node, dict[str, list[Dial]]()

    def reach(sink: str) -> None:
        if sink == runtime.home.name and sink in node.config.inboxes:
            return
        sinks = sorted(n for n, p in node.routes.peers.items() if p.address or p.is_configured)
        if sink not in sinks:  # The name is not quoted, since it may be a secret invitation.
            known = f"It knows {', '.join(sinks)}" if sinks else "It has sent to none"
            raise UsageError(f"this node knows no sink of that name. {known}.")
        if sink in node.ledger_store.ledger.decisions.retired:
            raise UsageError(f"{sink} is retired. If it is back, run `xfer resume {sink}`.")
        if sink not in dialled:
            _, dialled[sink] = dials_for(runtime.home, node.routes.peers, [sink])
            runtime.add_dials(dialled[sink])

    def hang_up() -> None:
        runtime.remove_dials([dial for dials in dialled.values() for dial in dials])

    operation = node.repair_service.begin(job, reach, report)
    return Task(operation.tally, operation.abandon, hang_up)
