"""Build the status's snapshot, from the ledger and from what only a running node knows.

A snapshot is taken on the cores' thread, so it reads no file, and does no more for an open shipment
than add up its size. The last snapshot is kept in the index, for when the node has stopped.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from bus.broadcast import Broadcast
from bus.clock import Clock
from bus.link.session import Neighbour, Session
from bus.names import id_of
from xfer.base.actions import Work, ignore
from xfer.base.errors import show
from xfer.base.times import micros
from xfer.config import model
from xfer.config.home import Home
from xfer.ledger.flow_stats import MAX_COUNT, Flow, ProblemCount
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log_mender import LogMender
from xfer.observe.status import disks, findings, rates
from xfer.observe.status.monitor_reports import MonitorReports
from xfer.observe.status.snapshot import (
    REASONS,
    Backlog,
    FileProblem,
    HeldOriginals,
    PeerStatus,
    QueueStatus,
    Snapshot,
    StageStatus,
    WatchStatus,
)
from xfer.origin.origin import Origin
from xfer.origin.release.writer_evidence import advice_on_unseen
from xfer.transport.routes import TOP_PRIORITY, Routes
from xfer.transport.spool.queues import Queues

if TYPE_CHECKING:
    from xfer.origin.inputs.watch.watcher import Watcher
    from xfer.sink.pipeline.scheduler import PipelineScheduler

_RATE_WINDOW_S = 5.0
_SAVE_EVERY_S = 60.0
_HEARD_WITHIN_S = 60.0
_FRESH_WITHIN_S = 0.05
_LOG_CHECKED_WITHIN_S = 2.0
_MOST_SEARCHED = 500
_TIME_DIGITS = 14  # A shipment's id begins with its time in microseconds, in hexadecimal.
_OWED = ("waiting", "refused", "grace")  # Of held files, those that their sinks still lack.

_Pipeline = Callable[[], "PipelineScheduler | None"]  # Gets the scheduler, if there is one yet.


class ObservedLinks(Protocol):
    """What the status reads of the link manager."""

    sessions: dict[int, Session]
    neighbours: dict[str, Neighbour]

    def refused_version(self, peer: str) -> int | None: ...

    def trouble_of(self, peer: str) -> str: ...


class ObservedNode(Protocol):
    """The parts of a node that the status reads."""

    home: Home
    config: model.Config
    clock: Clock
    ledger_store: LedgerStore
    log_mender: LogMender
    bus: Broadcast
    routes: Routes
    queues: Queues
    origin: Origin
    emit: Callable[[Any], None]

    @property
    def links(self) -> ObservedLinks: ...


class StatusCollector:
    """Owns the measurements behind the status, and the requests that wait for fresh ones."""

    def __init__(self, node: ObservedNode, guest_inbox: Path | None, pipeline: _Pipeline) -> None:
        self._node, self._guest_inbox, self._pipeline = node, guest_inbox, pipeline
        self._name, self._index = node.home.name, node.home.index
        self._ledger, self._clock = node.ledger_store.ledger, node.clock
        self._began_s = self._clock.now_s
        self._reports = MonitorReports(self._ledger, self._clock, self._node.emit)
        self._rates: dict[str, tuple[rates.Trend, rates.Trend]] = defaultdict(
            lambda: (rates.Trend(_RATE_WINDOW_S), rates.Trend(_RATE_WINDOW_S))
        )
        self._disks = disks.DiskMonitor(self._places, self._clock, node.emit)
        self._sample_at_s = 0.0
        self._save_at_s = self._began_s + 1
        self._askers: list[Callable[[Snapshot], None]] = []
        self._answer_at_s = 0.0  # When they are answered, even if measurements are still under way.
        self._log_checks = 0  # The number under way.
        self._contact_us: dict[str, int] = {}
        self._neighbours: set[str] = set()
        if last := Snapshot.saved_in(self._index):
            self._neighbours = {peer.name for peer in last.peers if peer.is_neighbour}
            for peer in last.peers:
                if peer.silent_s is not None:
                    self._contact_us[peer.name] = last.taken_us - int(peer.silent_s * 1e6)

    def snapshot(self) -> Snapshot:
        watches, sends = list(map(self._watch, self._node.origin.watches.in_order())), self._sends()
        linked = {link.peer for link in self._node.links.sessions.values()}
        peers, pauses = self._node.routes.peers, self._node.routes.pauses()
        snapshot = Snapshot(
            self._name,
            self._clock.utc_us,
            uptime_s=round(self._clock.now_s - self._began_s, 1),
            peers=[self._peer(name, peers[name], linked, pauses) for name in sorted(peers)],
            queues=self._queues(watches, sends),
            watches=watches,
            sends=sends,
            disks=self._disks.disks(),
            log_trouble=self._node.bus.trouble,
            log_damage=self._node.log_mender.damage(),
            network=self._reports.heard(peers),
        )
        if pipeline := self._pipeline():
            snapshot.stages, snapshot.stages_trouble = _stages(pipeline), pipeline.trouble
        snapshot.findings = findings.of(snapshot, self._node.config.limits)
        return snapshot

    def ask(self, then: Callable[[Snapshot], None]) -> None:
        """Measure anew whatever is quick to measure, and then give `then` a snapshot."""
        self._disks.measure()
        for watcher in self._node.origin.watches.in_order():
            watcher.recount()
        self._log_checks += 1
        self._node.log_mender.check(self._on_log_checked)
        if not self._askers:
            self._answer_at_s = self._clock.now_s + _FRESH_WITHIN_S
        self._askers.append(then)

    def tick(self) -> None:
        now_s = self._clock.now_s
        if now_s < self._sample_at_s:
            return
        self._sample_at_s = now_s + 1
        self._sample_links()
        self._disks.tick()
        self._reports.tick(self._node.config.monitors, self.snapshot)
        if now_s >= self._save_at_s:
            self._save_at_s = now_s + _SAVE_EVERY_S
            write = partial(self.snapshot().save, self._index)
            self._node.emit(Work("status", write, failed=ignore))

    def save(self) -> None:
        """Save a last snapshot, after the node's loop has ended."""
        with suppress(OSError):
            self.snapshot().save(self._index)

    def save_decisions(self) -> None:
        """After a command has steered a stopped node, update only the pauses and retirements."""
        index, decisions = self._index, self._ledger.decisions
        if last := Snapshot.saved_in(index):
            states = {peer.name: peer for peer in self.snapshot().peers}
            for peer in (peer for peer in last.peers if peer.name in states):
                peer.state, peer.paused_at = states[peer.name].state, states[peer.name].paused_at
            for watch in last.watches:
                watch.is_paused = watch.dir in map(show, decisions.paused_watches)
            with suppress(OSError):
                last.save(index)

    def _on_log_checked(self) -> None:
        self._log_checks -= 1

    def answer_if_ready(self) -> None:
        """Call this after each turn of the loop. No measurement delays an answer for long."""
        if not self._askers:
            return
        if self._log_checks and self._clock.now_s < self._answer_at_s + _LOG_CHECKED_WITHIN_S:
            return
        is_counting = any(watcher.is_counting() for watcher in self._node.origin.watches.in_order())
        is_fresh = not (self._disks.is_measuring() or is_counting)
        if is_fresh or self._clock.now_s >= self._answer_at_s:
            snapshot, askers, self._askers = self.snapshot(), self._askers, []
            for then in askers:
                then(snapshot)

    def _sample_links(self) -> None:
        now_s, routes = self._clock.now_s, self._node.routes
        for name, neighbour in self._node.links.neighbours.items():
            self._rates[name][0].add(now_s, neighbour.sent_bytes)
            self._rates[name][1].add(now_s, neighbour.received_bytes)
        for name, peer in routes.peers.items():
            if (peer.via or peer.fallback) and routes.is_live(name, TOP_PRIORITY):
                self._contact_us[name] = self._clock.utc_us

    def _places(self) -> list[disks.Place]:
        guests = [bytes(self._guest_inbox.absolute())] if self._guest_inbox else []
        return disks.places(bytes(self._node.home.path), self._node.config, *guests)

    def _peer(
        self, name: str, peer: model.Peer, linked: set[str], pauses: dict[str, str]
    ) -> PeerStatus:
        links, is_routed = self._node.links, bool(peer.via or peer.fallback)
        neighbour = links.neighbours.get(name)
        is_neighbour = bool(neighbour or peer.address or peer.disk or name in self._neighbours)
        found = PeerStatus(name, "away", is_neighbour, peer.via, peer.fallback)
        found.link_version = links.refused_version(name)
        is_linked = name in linked and found.link_version is None
        if is_linked:
            found.state = "up"
        elif is_routed and self._node.routes.is_live(name, TOP_PRIORITY):
            found.state = "reachable"
        elif peer.disk:
            found.state = "disk"
        elif peer.is_configured and (peer.address or is_routed):
            found.state = "down" if peer.address else "unreachable"
        if where := pauses.get(name):
            found.state, found.paused_at = "paused", where
        if name in self._ledger.decisions.retired:
            found.state = "retired"
        contacts_us = [self._contact_us.get(name, 0), self._ledger.loads.get(name, 0)]
        if name in self._ledger.heard and not neighbour:
            contacts_us.append(micros(self._ledger.heard[name]))
        if neighbour:
            silent_s = self._clock.now_s - neighbour.heard_at_s
            contacts_us.append(self._clock.utc_us - int(silent_s * 1e6))
            found.send_rate, found.receive_rate = (round(t.rate()) for t in self._rates[name])
            found.sent_bytes, found.received_bytes = neighbour.sent_bytes, neighbour.received_bytes
        if found.state == "reachable":
            contacts_us.append(self._clock.utc_us)
        found.silent_s = self._since(max(contacts_us)) if any(contacts_us) else None
        is_heard = found.silent_s is not None and found.silent_s < _HEARD_WITHIN_S
        if found.state == "away" and is_heard and not is_neighbour:
            found.state = "reachable"
        found.rate_limit = peer.rate.rate_at(self._clock.utc_us)
        found.trouble = "" if is_linked else links.trouble_of(name)
        return found

    def _watch(self, watcher: "Watcher") -> WatchStatus:
        watch, pending = watcher.watch, watcher.pending
        found = WatchStatus(show(watch.dir), watch.to, watch.delete_after_s is not None)
        found.is_paused = self._node.origin.watches.is_paused(watch)
        found.trouble = watcher.trouble() or self._node.origin.watches.trouble_of(watch)
        if pending:
            if pending.why_unseen:
                found.unseen_writers = advice_on_unseen(watch, pending.why_unseen)
            found.counted_s = self._since(pending.utc_us)
            for (reason, sinks), group in pending.groups.items():
                age_s = round((pending.utc_us - group.oldest_ns // 1000) / 1e6, 1)
                amount = Backlog(group.files, group.size, age_s)
                found.held.append(HeldOriginals(reason, sinks, amount, group.example))
            found.held.sort(key=lambda held: (list(REASONS).index(held.reason), held.sinks))
        return found

    def _sends(self) -> list[HeldOriginals]:
        held = []
        for send in self._node.origin.sends:
            tally, age_s = send.progress.tally, self._since(send.settings.rank)
            if send.progress.job.dry_run:
                continue
            for sink in send.progress.live_sinks():
                there = tally.sinks[sink].delivered, tally.sinks[sink].already_there
                files = max(0, tally.found.files - sum(amount.files for amount in there))
                size = max(0, tally.found.size - sum(amount.size for amount in there))
                held.append(HeldOriginals("waiting", (sink,), Backlog(files, size, age_s)))
        return held

    def _queues(self, watches: list[WatchStatus], sends: list[HeldOriginals]) -> list[QueueStatus]:
        queues: dict[tuple[str, str], QueueStatus] = {}

        def queue_of(origin: str, sink: str) -> QueueStatus:
            return queues.setdefault((origin, sink), QueueStatus(origin, sink))

        # The ledger knows only planned shipments, so our own files are counted from the scans.
        is_counted = all(watch.counted_s is not None for watch in watches)
        for origin, flows in self._ledger.flows.by_origin.items():
            for sink, flow in flows.items():
                queue = queue_of(origin, sink)
                if flow.open and not (origin == self._name and is_counted):
                    files = min(sum(map(itemgetter(0), flow.open.values())), MAX_COUNT)
                    size = min(sum(map(itemgetter(1), flow.open.values())), MAX_COUNT)
                    queue.waiting = Backlog(files, size, self._age(next(iter(flow.open))))
                if (origin, sink) in self._node.queues.sizes:
                    queue.packet_age_s = self._packet_age(flow, sink)
                queue.delivered_files = flow.delivered_files
                queue.delivered_bytes = flow.delivered_bytes
                queue.refusals = self._problem(flow.refusals)
                queue.skips = self._problem(flow.skips)
                queue.trouble = flow.trouble
        for sink in (sink for watch in watches for sink in watch.to):
            queue_of(self._name, sink)
        for held in [*sends, *(h for watch in watches for h in watch.held)]:
            if is_counted and held.reason in _OWED:
                for sink in held.sinks:
                    queue_of(self._name, sink).waiting.add(held.amount)
        for (origin, sink), (packets, size) in self._node.queues.sizes.items():
            queue = queue_of(origin, sink)
            queue.packets, queue.packet_bytes = packets, size
        for chain, doubt in self._ledger.restored_sinks.standing.items():
            queue_of(chain.topic.origin, chain.author).restored = doubt.reason
        return [queues[key] for key in sorted(queues)]

    def _packet_age(self, flow: Flow, sink: str) -> float:
        """The age of the oldest shipment that has a packet queued here. Older ones may be open."""
        name = ""
        for name in islice(flow.open, _MOST_SEARCHED):
            if self._node.queues.numbers(name, sink):
                return self._age(name)
        return self._age(name) if len(flow.open) > _MOST_SEARCHED else 0.0

    def _age(self, shipment: str) -> float:
        return self._since(int(id_of(shipment)[:_TIME_DIGITS], 16))

    def _problem(self, cases: ProblemCount | None) -> FileProblem | None:
        if cases is None:
            return None
        return FileProblem(cases.files, self._since(micros(cases.time)), cases.detail)

    def _since(self, utc_us: int) -> float:
        return round(max(0, self._clock.utc_us - utc_us) / 1e6, 1)


def _stages(pipeline: "PipelineScheduler") -> list[StageStatus]:
    counted = [(count.inbox, count.stage) for count in pipeline.counts if count.stage]
    places = [*pipeline.steps, *counted]
    found = {(inbox, name): StageStatus(show(inbox), name) for inbox, name in places}
    last = {inbox: found[inbox, name] for inbox, name in pipeline.steps}
    for stage in last.values():
        stage.ready = 0
    for count in pipeline.counts:
        if count.stage:
            setattr(found[count.inbox, count.stage], count.status, count.files)
        elif count.inbox in last:
            last[count.inbox].ready = count.files
    return list(found.values())
