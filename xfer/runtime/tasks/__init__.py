"""Turn a request into a task of a node at work, whether that is a one-off or runs for long."""

import os
from pathlib import Path

from msgspec import structs

from xfer.repair.job import AuditJob, FetchJob
from xfer.runtime.control.client import OnReport, StatusRequest
from xfer.runtime.control.requests import CarryRequest, Request, SendRequest, SteerRequest, Task
from xfer.runtime.node_runtime import NodeRuntime
from xfer.runtime.tasks.target_peers import dials_for, disk_peer
from xfer.sink.pipeline.requests import StagesRequest


def begin(runtime: NodeRuntime, request: Request, report: OnReport) -> Task:
    """What a send does not need is imported late."""
    node = runtime.node
    match request:
        case SendRequest():
            sinks, dials = dials_for(runtime.home, node.routes.peers, request.targets)
            # First, so that a send that is refused leaves no dial behind.
            send = node.origin.send(structs.replace(request.job, sinks=sinks), report)
            runtime.add_dials(dials)
            return Task(send.progress.tally, send.abandon, lambda: runtime.remove_dials(dials))
        case CarryRequest():
            from xfer.runtime.tasks.carry import DiskVisit

            directory = Path(os.fsdecode(request.directory))
            peer = disk_peer(runtime.config, directory, request.peer)
            visit = DiskVisit(node, directory, peer, report)
            return Task(visit.tally, visit.abandon)
        case AuditJob() | FetchJob():
            from xfer.runtime.tasks.repair import begin_operation

            return Task(*begin_operation(runtime, request, report))
        case SteerRequest():
            from xfer.runtime.tasks.steering import SteeringTask

            return Task(SteeringTask(runtime, request, report).progress, is_logged=False)
        case StagesRequest():
            from xfer.runtime.tasks.stages import StagesTask

            return Task(StagesTask(runtime, request, report).progress, is_logged=False)
        case StatusRequest():
            return Task(runtime.status_collector.ask(), is_logged=False)
