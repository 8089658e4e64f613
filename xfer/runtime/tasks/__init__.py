"""Start the task that a command's request asks for, in a one-off node or a standing one."""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct, json, structs

from xfer.repair.job import AuditJob, FetchJob
from xfer.runtime.control.client import OnReport, StatusAnswer, StatusRequest
from xfer.runtime.control.requests import CarryRequest, Request, SendRequest, SteerRequest, Task
from xfer.runtime.node_runtime import NodeRuntime
from xfer.runtime.tasks.target_peers import dials_for, disk_peer
from xfer.sink.pipeline.requests import StagesRequest


def begin(
    runtime: NodeRuntime,
    request: Request,
    report: OnReport,
    reload: Callable[[], None] = lambda: None,
) -> Task:
    """Start the task. Only a standing node has a `reload`.

    The modules that a send does not need are imported late, so that a one-off send starts quickly.
    """
    node = runtime.node
    match request:
        case SendRequest():
            sinks, dials = dials_for(runtime.home, node.routes.peers, request.targets)
            # The send comes first, so that one that is refused leaves no dial behind.
            send = node.origin.send(structs.replace(request.job, sinks=sinks), report)
            runtime.add_dials(dials)
            return Task(send.progress.tally, send.abandon, lambda: runtime.remove_dials(dials))
        case CarryRequest():
            from xfer.runtime.tasks.carry import DiskVisit

            directory = Path(os.fsdecode(request.directory))
            peer = disk_peer(node.config, directory, request.peer)
            visit = DiskVisit(node, directory, peer, report)
            return Task(visit.tally, visit.abandon)
        case AuditJob() | FetchJob():
            from xfer.runtime.tasks.repair import begin_operation

            return begin_operation(runtime, request, report)
        case SteerRequest():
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
