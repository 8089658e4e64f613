"""Report this node's snapshot to its monitors as an event, and read the reports of other nodes.

The other events cannot tell a monitor of a disk, a dead link, or a backlog that is not planned yet.
Reports are logged like any event, so they are kept few: an idle node makes one an hour.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec
from msgspec import structs

from bus.clock import Clock
from bus.log_lines import harmless_within
from bus.signed_streams import Topic
from xfer.base.actions import Emit, Post
from xfer.config.model import Peer
from xfer.formats.events import Reported
from xfer.ledger.fold import REPORT_BYTES, Ledger
from xfer.observe.status.snapshot import REPORT_EVERY_S, Snapshot

_FIRST_S, _CHECK_EVERY_S, _BUSY_EVERY_S = 2.0, 2.0, 300.0
# This many changes of state in a row are reported at once. Then one each `_BUSY_EVERY_S`.
_BURST = 10
_FORGOTTEN_AFTER_S = 7 * 86400


class MonitorReports:
    """Decides when this node reports, and caches the decoded reports of other nodes."""

    def __init__(self, ledger: Ledger, clock: Clock, emit: Emit) -> None:
        self._ledger, self._clock, self._emit = ledger, clock, emit
        self._check_at_s = clock.now_s + _FIRST_S
        self._sent_at_s, self._credit = clock.now_s, float(_BURST)
        self._state: object = None
        self._figures: object = None
        self._decoded: dict[str, tuple[bytes, Snapshot | None]] = {}

    def tick(self, monitors: tuple[str, ...], take: Callable[[], Snapshot]) -> None:
        now_s = self._clock.now_s
        if not monitors or now_s < self._check_at_s:
            return
        self._check_at_s, snapshot = now_s + _CHECK_EVERY_S, take()
        if snapshot.log_trouble:  # The report could not be logged, and would pile up in memory.
            return
        state, figures = (monitors, _state(snapshot)), _figures(snapshot)
        quiet_s = now_s - self._sent_at_s
        credit = min(self._credit + quiet_s / _BUSY_EVERY_S, _BURST)
        due_s = REPORT_EVERY_S if figures == self._figures else _BUSY_EVERY_S
        if (state != self._state and credit >= 1) or quiet_s >= due_s:
            self._state, self._figures = state, figures
            self._sent_at_s, self._credit = now_s, credit - 1
            topic = Topic(self._ledger.node, tuple(sorted(monitors)))
            self._emit(Post(topic, [Reported(_encoded(snapshot))]))

    def heard(self, peers: Mapping[str, Peer]) -> list[Snapshot]:
        """The latest report of each node. One that is not a peer is dropped after a week."""
        before, self._decoded = self._decoded, {}
        for node in self._reporters(peers):
            text = self._ledger.reports[node]
            is_same = node in before and before[node][0] is text
            self._decoded[node] = before[node] if is_same else (text, _decoded(node, text))
        oldest_us = self._clock.utc_us - _FORGOTTEN_AFTER_S * 1_000_000
        nodes = sorted(self._decoded.keys() - self._ledger.decisions.retired.keys())
        reports = filter(None, (self._decoded[node][1] for node in nodes))
        return [report for report in reports if report.node in peers or report.taken_us > oldest_us]

    def _reporters(self, peers: Mapping[str, Peer]) -> set[str]:
        """The nodes whose reports count: configured peers, and those that a relay brought.

        A peer that was only invited is left out, so that it cannot make `status --check` fail.
        """
        nodes = self._ledger.reports.keys()
        unlisted, carriers = nodes - peers.keys(), self._ledger.carriers
        found = {node for node in nodes if node in peers and peers[node].is_configured}
        if unlisted:
            topics = (topic for topic in carriers if topic.origin in unlisted)
            found |= {topic.origin for topic in topics if any(carriers[topic].values())}
        return found


def _state(snapshot: Snapshot) -> object:
    """The parts of a snapshot whose change is reported at once."""
    found = {(finding.check, finding.subject, finding.is_breach) for finding in snapshot.findings}
    return found, [(peer.name, peer.state) for peer in snapshot.peers]


def _figures(snapshot: Snapshot) -> object:
    """The parts of a snapshot whose change is reported within `_BUSY_EVERY_S`."""
    return (
        [(q.waiting.files, q.delivered_files, q.packets) for q in snapshot.queues],
        [(p.sent_bytes, p.received_bytes, p.send_rate, p.receive_rate) for p in snapshot.peers],
        snapshot.stages,
        [round(disk.used_percent) for disk in snapshot.disks],
    )


def _encoded(snapshot: Snapshot) -> bytes:
    """Encode a report, with its lists cut until it fits. Breaches come first, so they stay."""
    report, most = structs.replace(snapshot, network=[]), 256
    while len(text := msgspec.json.encode(report)) > REPORT_BYTES and most:
        most //= 2
        lists = ("peers", "queues", "watches", "sends", "disks", "stages", "findings")
        report = structs.replace(report, **{name: getattr(report, name)[:most] for name in lists})
    return text


def _decoded(node: str, text: bytes) -> Snapshot | None:
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        report = msgspec.convert(harmless_within(msgspec.json.decode(text)), Snapshot)
        return structs.replace(report, node=node, network=[])  # No node can speak for another.
    return None
