"""Start the task that a command's request asks for, in a one-off node or a standing one."""

import os
from pathlib import Path

from msgspec import Struct, json, structs

from bus.link.dialler import Dial
from xfer.base.actions import OnReport
from xfer.base.errors import UsageError
from xfer.repair.job_and_tally import AuditJob, FetchJob
from xfer.runtime.apply_config import NodeRuntime
from xfer.runtime.control import requests
from xfer.runtime.control.client import StatusAnswer, StatusRequest
from xfer.runtime.control.requests import Reload, Request, Task
from xfer.runtime.tasks.target_peers import dials_for, disk_peer
from xfer.sink.pipeline.requests import StagesRequest


def begin(
    runtime: NodeRuntime, request: Request, report: OnReport, reload: Reload = lambda: None
) -> Task:
    """Start the task. Only a standing node has a `reload`.

    The modules that a send does not need are imported late, so that a one-off send starts quickly.
    """
    node = runtime.node
    match request:
        case requests.SendRequest():
            sinks, dials = dials_for(runtime.home, node.routes.peers, request.targets)
            # The send comes first, so that one that is refused leaves no dial behind.
            send = node.origin.send(structs.replace(request.job, sinks=sinks), report)
            runtime.add_dials(dials)
            return Task(send.progress.tally, send.abandon, lambda: runtime.remove_dials(dials))
        case requests.CarryRequest():
            from xfer.runtime.tasks.carry import DiskVisit

            directory = Path(os.fsdecode(request.directory))
            peer = disk_peer(node.config, directory, request.peer)
            visit = DiskVisit(node, directory, peer, report)
            return Task(visit.tally, visit.abandon)
        case AuditJob() | FetchJob():
            return _begin_repair(runtime, request, report)
        case requests.SteerRequest():
            from xfer.runtime.tasks.steering import SteeringTask

            return Task(SteeringTask(node, request, report, reload).progress, is_logged=False)
        case StagesRequest():
            from xfer.runtime.tasks.stages import StagesTask

            return Task(StagesTask(node, request, report).progress, is_logged=False)
        case StatusRequest():
            answer = StatusAnswer()

            def give(snapshot: Struct) -> None:
                answer.snapshot, answer.is_done = json.encode(snapshot).decode(), True

            runtime.status_collector.ask(give)
            return Task(answer, is_logged=False)


def _begin_repair(runtime: NodeRuntime, job: AuditJob | FetchJob, report: OnReport) -> Task:
    """Start an audit or a fetch, and dial the sinks that it needs until it ends."""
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
