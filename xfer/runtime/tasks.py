"""A command's task, done by the running node if there is one, and else by this process."""

import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from xfer.actions import Report
from xfer.errors import UsageError, XferError, show
from xfer.home import Home
from xfer.repair.job import AuditJob, FetchJob, FetchKnownJob
from xfer.runtime import asking
from xfer.runtime.asking import OnReport, P, Progress
from xfer.runtime.requests import Met, NewerSendRequest, SendRequest
from xfer.runtime.station import Station
from xfer.runtime.status.inquiry import StatusRequest
from xfer.runtime.targets import dials_for
from xfer.stages.orders import StagesRequest


class CarryRequest(Struct, tag="carry"):
    directory: bytes
    peer: str = ""


Verb = Literal[
    "pause", "resume", "cancel", "priority", "retry", "foresee", "retire", "reload", "shove"
]


class SteerRequest(Struct, tag="steer"):
    verb: Verb
    targets: tuple[bytes, ...] = ()  # Names of peers and shipments, and resolved paths.
    priority: int = 5
    by: str = ""

    def needs_a_node(self) -> bool:
        return self.verb in ("cancel", "priority", "retry", "reload", "shove")


Request = (
    SendRequest
    | NewerSendRequest
    | CarryRequest
    | SteerRequest
    | StagesRequest
    | StatusRequest
    | AuditJob
    | FetchJob
    | FetchKnownJob
)


class Task(Struct):
    progress: Progress
    abandon: Callable[[], None]
    finish: Callable[[], None] = lambda: None
    is_logged: bool = True  # It is over only once its events are on disk.


def begin(station: Station, request: Request, report: OnReport) -> Task:
    node = station.node
    if isinstance(request, SteerRequest):
        from xfer.runtime.steering import Steering

        return Task(Steering(station, request, report).progress, lambda: None, is_logged=False)
    if isinstance(request, StagesRequest):
        from xfer.runtime.stages import Ordering

        return Task(Ordering(station, request, report).progress, lambda: None, is_logged=False)
    if isinstance(request, StatusRequest):
        return Task(station.lookout.ask(), lambda: None, is_logged=False)
    if isinstance(request, AuditJob | FetchJob):
        from xfer.runtime.errands import begin_errand

        return Task(*begin_errand(station, request, report))
    if isinstance(request, CarryRequest):
        directory = Path(os.fsdecode(request.directory))
        visit = node.carry(directory, _disk_peer(station, directory, request.peer), report)
        return Task(visit.tally, visit.abandon)
    sinks, dials = dials_for(station.home, node.routes.peers, request.targets)
    station.add_dials(dials)
    sending = node.origin.send(structs.replace(request.job, sinks=sinks), report)
    return Task(sending.account.tally, sending.abandon, lambda: station.remove_dials(dials))


def perform(
    home: Home,
    request: Request,
    kind: type[P],
    on_report: OnReport,
    on_progress: Callable[[P], None] = lambda _: None,
) -> tuple[P | None, bool]:
    """Returns how far it got, and whether a signal cut it short."""
    patience_s = request.job.timeout_s if isinstance(request, SendRequest) else 60.0
    # People start several sends through ssh at once, as they would rsync. Those wait their turn.
    queues = isinstance(request, SendRequest) and Met in map(type, request.targets)
    deadline_s = time.monotonic() + (1.0 if queues else patience_s)
    while not home.try_lock():
        if connection := asking.connect(home.path):
            return _follow(connection, request, kind, on_report, on_progress)
        if time.monotonic() > deadline_s:
            if not queues:
                raise home.in_use()
            on_report(Report("note", f"waiting for another xfer in {show(home.path)}"))
            deadline_s = float("inf")
        time.sleep(0.05)  # It is starting up, or is another one-off command.
    if isinstance(request, SendRequest) and not request.wait:
        raise UsageError("--no-wait needs a running node. Start `xfer run`, or leave it out.")
    if isinstance(request, SteerRequest) and request.needs_a_node():
        raise XferError(f"no node is running in {show(home.path)}. Start `xfer run` first.")
    station = one_off(
        home,
        lambda report: None if report.kind == "status" else on_report(report),
        type(request),
    )
    progress = begin(station, request, on_report).progress
    assert isinstance(progress, kind)
    station.loop.stop_on_signals()
    station.loop.run(lambda: progress.is_done, lambda: on_progress(progress))
    if isinstance(request, CarryRequest):  # Such a node may never run in any other way.
        station.lookout.save()
    if isinstance(request, SteerRequest):  # `retire` goes on to a second task.
        station.lookout.save_decisions()
        home.unlock()
    return progress, not progress.is_done


def one_off(home: Home, on_report: OnReport, kind: type[Request]) -> Station:
    """A node for the length of some tasks. The caller holds the home's lock."""
    station, config = Station(home, on_report), home.config
    if not config.peers:  # It relays nothing, and its own packets need no disk.
        config = structs.replace(config, spool_bytes=0)
    is_send = issubclass(kind, SendRequest | AuditJob | FetchJob)
    station.apply(config, watches=kind is CarryRequest, network=is_send, listen=config.listen)
    return station


def _follow(
    connection: socket.socket,
    request: Request,
    kind: type[P],
    on_report: OnReport,
    on_progress: Callable[[P], None],
) -> tuple[P | None, bool]:
    last: P | None = None

    def note(progress: P) -> None:
        nonlocal last
        on_progress(last := progress)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return asking.follow(connection, request, kind, on_report, note), False
    except KeyboardInterrupt:
        return last, True


def _disk_peer(station: Station, directory: Path, chosen: str) -> str:
    from xfer.route.disk import Hold

    if not directory.is_dir():
        raise XferError(f"{show(directory)} is not a directory. Mount the disk, and give its path.")
    names = [name for name, peer in station.config.peers.items() if peer.disk]
    if not names or (chosen and chosen not in names):
        who = f"[peers.{chosen or 'NAME'}]"
        raise UsageError(f"no such peer is reached by disk. Add `disk = true` under {who}.")
    senders = [name for name in names if Hold(directory, name, station.home.name).path.exists()]
    candidates = [chosen] if chosen else senders or names
    if len(candidates) > 1:
        raise UsageError(
            f"this disk could be for {' or '.join(candidates)}. Say which with --peer."
        )
    return candidates[0]
