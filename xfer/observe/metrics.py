"""Render a status snapshot as Prometheus metrics, each of which is one of its figures.

Dashboards and alerts rely on these names and labels, so they must never change.
"""

from collections.abc import Iterator
from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from xfer.observe.status.snapshot import Backlog, Snapshot

KIND = "text/plain; version=0.0.4; charset=utf-8"

_HELP = {
    "node_report_timestamp_seconds": "When the node took these figures, by its own clock.",
    "node_uptime_seconds": "Time since the node started.",
    "node_breaches": "Findings that make `xfer status --check` fail.",
    "peer_state": "1 for the state that the peer is in.",
    "peer_up": "1 if the peer is up, or reachable through others.",
    "peer_silent_seconds": "Time since the last contact with the peer.",
    "peer_sent_bytes_total": "Bytes of packets sent to the neighbour since the node started.",
    "peer_received_bytes_total": "Bytes of packets from the neighbour since the node started.",
    "queue_files": "Files that the sink has yet to confirm.",
    "queue_bytes": "Bytes of the files that the sink has yet to confirm.",
    "queue_oldest_seconds": "The age of the oldest file that the sink has yet to confirm.",
    "queue_packets": "Packets queued at this node.",
    "queue_packet_bytes": "Bytes of the packets queued at this node.",
    "delivered_files": "Files that the sink has confirmed, as far back as the log goes.",
    "delivered_bytes": "Bytes that the sink has confirmed, as far back as the log goes.",
    "refused_files": "Files that the sink has refused, as far back as the log goes.",
    "skipped_files": "Files freed without the sink, as far back as the log goes.",
    "held_files": "Originals on the disk, by the reason and the sinks that block them.",
    "held_bytes": "Bytes of originals on the disk, by the reason and the sinks that block them.",
    "held_oldest_seconds": "The age of the oldest original that is held for this reason.",
    "disk_size_bytes": "The size of the file system.",
    "disk_free_bytes": "The free space on the file system.",
    "disk_full_in_seconds": "Time until the disk is full at its present rate, if it is filling.",
}

Figure = tuple[str, dict[str, str], float | None]


def text(snapshot: Snapshot) -> bytes:
    families: dict[str, Metric] = {}
    for report in (snapshot, *snapshot.network):
        # Drop duplicates, which another node's report might hold, and which would make Prometheus
        # reject the whole scrape.
        distinct = {(each[0], *each[1].values()): each for each in _figures(report)}
        for name, labels, value in distinct.values():
            if value is not None:
                if name not in families:
                    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    families[name] = kind(f"xfer_{name}", _HELP[name])
                families[name].add_sample(f"xfer_{name}", labels | {"node": report.node}, value)
    registry = SimpleNamespace(collect=families.values)  # The library calls only `collect`.
    return generate_latest(registry)  # type: ignore[arg-type,unused-ignore]


def _figures(snapshot: Snapshot) -> Iterator[Figure]:
    yield "node_report_timestamp_seconds", {}, snapshot.taken_us / 1e6
    yield "node_uptime_seconds", {}, snapshot.uptime_s
    yield "node_breaches", {}, sum(finding.is_breach for finding in snapshot.findings)
    for peer in snapshot.peers:
        labels = {"peer": peer.name}
        yield "peer_state", labels | {"state": peer.state}, 1
        yield "peer_up", labels, peer.state in ("up", "reachable")
        yield "peer_silent_seconds", labels, peer.silent_s
        yield "peer_sent_bytes_total", labels, peer.sent_bytes
        yield "peer_received_bytes_total", labels, peer.received_bytes
    for queue in snapshot.queues:
        labels = {"origin": queue.origin, "sink": queue.sink}
        yield from _amount("queue", labels, queue.waiting)
        yield "queue_packets", labels, queue.packets
        yield "queue_packet_bytes", labels, queue.packet_bytes
        yield "delivered_files", labels, queue.delivered_files
        yield "delivered_bytes", labels, queue.delivered_bytes
        yield "refused_files", labels, queue.refusals.files if queue.refusals else 0
        yield "skipped_files", labels, queue.skips.files if queue.skips else 0
    for (watch, reason, sinks), amount in _held(snapshot).items():
        yield from _amount("held", {"watch": watch, "reason": reason, "sinks": sinks}, amount)
    for disk in snapshot.disks:
        labels = {"path": disk.path}
        yield "disk_size_bytes", labels, None if disk.trouble else disk.total_bytes
        yield "disk_free_bytes", labels, None if disk.trouble else disk.free_bytes
        yield "disk_full_in_seconds", labels, disk.full_in_s


def _amount(prefix: str, labels: dict[str, str], amount: Backlog) -> Iterator[Figure]:
    yield f"{prefix}_files", labels, amount.files
    yield f"{prefix}_bytes", labels, amount.bytes
    yield f"{prefix}_oldest_seconds", labels, amount.age_s


def _held(snapshot: Snapshot) -> dict[tuple[str, str, str], Backlog]:
    """Sum the held originals by their labels.

    Two watches may share a directory, and Prometheus accepts each set of labels only once.
    """
    places = [(watch.dir, watch.held) for watch in snapshot.watches]
    amounts: dict[tuple[str, str, str], Backlog] = {}
    for place, groups in [*places, ("", snapshot.sends)]:
        for held in groups:
            key = (place, held.reason, ",".join(held.sinks))
            amounts.setdefault(key, Backlog()).add(held.amount)
    return amounts
