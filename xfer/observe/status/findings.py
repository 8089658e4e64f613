"""Derive the findings from a status snapshot: what is wrong, why, and what to do next."""

from collections.abc import Iterator

from bus.link import version_mismatch
from xfer.base.units import counted, format_age, format_size
from xfer.config.model import Limits
from xfer.ledger.log.damaged_ranges import ADVICE
from xfer.observe.status.snapshot import (
    REPORT_EVERY_S,
    DiskStatus,
    Finding,
    HeldOriginals,
    PeerStatus,
    QueueStatus,
    Snapshot,
    WatchStatus,
)

_RECENT_S = 86400.0
_LEAST_OBSERVED_S = 60.0  # Over a shorter time, one large file would look like a trend.
# A peer that was refused for its version, and is then silent for this long, may be upgraded by now.
_STILL_TRYING_S = 60.0
_OUT_OF_TOUCH = ("down", "unreachable", "away")
_ADVICE_ON_FAILURES = {
    "refused": "Mend the cause at the sink, then `xfer retry`",
    "unreadable": "Mend the cause, then `xfer retry`",
    "undeletable": "Mend the cause, then `xfer retry`",
    "bad": "`xfer trace` on it says why. Remove it once that is dealt with",
    "duplicate": "Force it through with `xfer shove FILE`, or remove it",
}

_Peers = dict[str, PeerStatus]  # By name.


def of(snapshot: Snapshot, limits: Limits) -> list[Finding]:
    """The findings, with the breaches first. A stopped node's peers and queues are not judged."""
    found = list(_of_node(snapshot, limits))
    for disk in snapshot.disks:
        found += _of_disk(disk, snapshot, limits)
    found += _of_decisions(snapshot)
    found += _of_stages(snapshot)
    if snapshot.state == "running":
        peers = {peer.name: peer for peer in snapshot.peers}
        found += _of_versions(snapshot)
        for peer in _missed_peers(snapshot):
            found.append(_of_absence(peer, snapshot, peers, limits))
        for queue in snapshot.queues:
            found += _of_queue(queue, snapshot.node, peers, limits)
        for watch in snapshot.watches:
            found += _of_watch(watch)
        for report in snapshot.network:
            found += _of_report(report, snapshot.taken_us, report.node in peers, limits)
    return sorted(found, key=lambda finding: not finding.is_breach)


def _of_node(snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    node = snapshot.node
    if snapshot.state == "stopped":
        advice = "Start it with `xfer run`" if limits.running else ""
        yield Finding("running", node, f"{node} is not running", advice, bool(limits.running))
    elif snapshot.state == "incompatible":
        text = f"{node} is running another version of xfer than this command"
        yield Finding("running", node, text, "Restart it with this version; nothing is lost")
    elif snapshot.state != "running":
        text = f"{node} does not answer"
        yield Finding("running", node, text, "Restart it; nothing is lost")
    elif snapshot.log_trouble:
        text = f"{node} cannot write its log, so nothing moves: {snapshot.log_trouble}"
        yield Finding("log", node, text, "Make room on the home's disk, or mend it")
    if snapshot.log_damage:
        text = f"the log of {node} is damaged: {snapshot.log_damage}"
        yield Finding("log_damage", node, text, ADVICE)


def _of_disk(disk: DiskStatus, snapshot: Snapshot, limits: Limits) -> Iterator[Finding]:
    if disk.trouble:
        yield Finding("disk", disk.path, f"{disk.path}: {disk.trouble}")
    is_full = limits.disk_used is not None and disk.used_percent > limits.disk_used
    is_filling = disk.observed_s >= _LEAST_OBSERVED_S and disk.full_in_s is not None
    is_filling = is_filling and (disk.full_in_s or 0) < (limits.disk_full_in or 0)
    if not (is_full or is_filling):
        return
    text = f"the disk of {disk.path} is {disk.used_percent:.0f}% full"
    if disk.full_in_s is not None:
        text += f", and will be full in {format_age(disk.full_in_s)}"
    why, advice = _why_full(disk, snapshot)
    yield Finding("disk_used" if is_full else "disk_full_in", disk.path, text + why, advice)


def _why_full(disk: DiskStatus, snapshot: Snapshot) -> tuple[str, str]:
    """A sentence on the largest thing that xfer holds on that disk, and the next step."""
    causes = [
        (held.amount.bytes, f"in {watch.dir}: {held.describe()}", _advice(held, watch, snapshot))
        for watch in snapshot.watches
        for held in watch.held
        if f"watch {watch.dir}" in disk.uses
    ]
    for queue in snapshot.queues:
        # Only relayed packets count. Our own are few, and may be in memory.
        if "home" in disk.uses and queue.origin != snapshot.node:
            advice = "Lower `spool`, or raise `min_free`"
            causes.append((queue.packet_bytes, f"of packets for {queue.sink}", advice))
    size, what, advice = max(causes, default=(0, "", ""))
    if size > (disk.total_bytes - disk.free_bytes) / 100:
        return f". The most that xfer holds there is {format_size(size)} {what}", advice
    if any(use.startswith("inbox") for use in disk.uses):
        return "", "Make room; senders wait while an inbox is full"
    is_scanned = all(watch.counted_s is not None for watch in snapshot.watches)
    is_counted = snapshot.state == "running" and is_scanned
    return (". Little or nothing on it is waiting for xfer" if is_counted else ""), ""


def _advice(held: HeldOriginals, watch: WatchStatus, snapshot: Snapshot) -> str:
    if watch.is_paused:
        return _resume(watch)
    if held.reason == "waiting" and held.sinks:
        peers = {peer.name: peer for peer in snapshot.peers}
        advice = (_about_sink(sink, peers, is_ours=True)[1] for sink in held.sinks)
        return next(filter(None, advice), "")
    return {
        "grace": "Shorten `grace` in xfer.toml, and run `xfer reload`",
        "delay": "Shorten the delay of `after` in xfer.toml, and run `xfer reload`",
        "deferred": "Shorten `assume_closed_after` in xfer.toml, and run `xfer reload`",
        "kept": "" if watch.frees else 'Set `after = "delete"` in xfer.toml, and run `xfer reload`',
        "cancelled": "Delete them, or send them after all with `xfer retry PATH`",
        "excluded": "xfer never deletes those",
        "unfinished": "Finish or delete them, or set `skip_unfinished = false` in xfer.toml",
        "unlisted": "xfer never deletes those",
        **_ADVICE_ON_FAILURES,
    }.get(held.reason, "")


def _about_sink(sink: str, peers: _Peers, is_ours: bool) -> tuple[str, str]:
    """What holds up delivery to that sink, if this node can tell, and the next step."""
    peer = peers.get(sink)
    if peer is None:
        return "", ""
    hops = [peers[hop] for hop in peer.via if hop in peers and peer.state == "unreachable"]
    for each in (peer, *hops):
        if each.state == "paused":
            return _pause(each)
        if _refused_version(each) is not None:
            return f"{each.name} speaks another link version", ""  # Its own finding has the advice.
    if peer.state in _OUT_OF_TOUCH:
        lost = [hop.name for hop in hops if hop.state in _OUT_OF_TOUCH]
        if lost and len(lost) == len(hops):
            return f"{lost[0]}, on the way, is out of reach", f"Bring {lost[0]} back"
        retire = f". If {sink} is gone for good, run `xfer retire {sink}`" if is_ours else ""
        if linked := [hop.name for hop in hops if hop.name not in lost]:
            return f"{sink} is out of reach", f"Run `xfer status` at {linked[0]}{retire}"
        return f"{sink} is out of reach", f"Bring {sink} back{retire}"
    if peer.state == "disk":
        return f"{sink} is reached by disk", "Load one with `xfer carry DIR`"
    for hop in (peers[name] for name in (sink, *peer.via) if name in peers):
        if hop.rate_limit is not None and hop.send_rate >= 0.8 * hop.rate_limit:
            why = f"the link to {hop.name} is at its limit of {format_size(hop.rate_limit)}/s"
            return why, f"Raise `rate` under [peers.{hop.name}]"
    return "", ""


def _pause(peer: PeerStatus) -> tuple[str, str]:
    if peer.paused_at == peer.name:
        return f"{peer.name} has paused this node", f"Ask for an `xfer resume` at {peer.name}"
    return f"{peer.name} is paused", f"Run `xfer resume {peer.name}`"


def _of_decisions(snapshot: Snapshot) -> Iterator[Finding]:
    """Pauses and retirements are deliberate, so none is a breach. Their backlog may be one."""
    for peer in snapshot.peers:
        name = peer.name
        if peer.state == "paused":
            yield Finding("paused", name, *_pause(peer), is_breach=False)
        elif peer.state == "retired":
            advice = f"Remove it from xfer.toml, or if it is back, run `xfer resume {name}`"
            yield Finding("retired", name, f"{name} is retired", advice, is_breach=False)
    for watch in snapshot.watches:
        if watch.is_paused:
            text = f"the watch of {watch.dir} is paused"
            yield Finding("paused", watch.dir, text, _resume(watch), is_breach=False)


def _of_stages(snapshot: Snapshot) -> Iterator[Finding]:
    if snapshot.stages_trouble:
        yield Finding("stages", snapshot.node, f"no stage can run: {snapshot.stages_trouble}")
    for stage in (stage for stage in snapshot.stages if stage.error):
        text = f"the stage {stage.stage} has failed on {counted(stage.error, 'file')}"
        advice = "See `xfer stages --status error`, mend the cause, then `xfer stages --retry`"
        yield Finding("stages", f"{stage.inbox} {stage.stage}", f"{text} in {stage.inbox}", advice)


def _of_versions(snapshot: Snapshot) -> Iterator[Finding]:
    for peer in snapshot.peers:
        if (version := _refused_version(peer)) is not None:
            cause, advice = version_mismatch.explain(snapshot.node, peer.name, version)
            text = f"{cause}, so nothing moves between them"
            yield Finding("link_version", peer.name, text, advice)


def _refused_version(peer: PeerStatus) -> int | None:
    """The peer's link version, if attempts to link are still failing because of it."""
    return None if _is_past(peer.silent_s or 0, _STILL_TRYING_S) else peer.link_version


def _missed_peers(snapshot: Snapshot) -> list[PeerStatus]:
    """The absent peers that matter: we dial them, have something for them, or monitor them."""
    awaited = {queue.sink for queue in snapshot.queues if _is_held_here(queue, snapshot.node)}
    reporting = {report.node for report in snapshot.network}
    monitored = {peer.name for peer in snapshot.peers if peer.is_neighbour} & reporting
    absent = [p for p in snapshot.peers if p.state in _OUT_OF_TOUCH and _refused_version(p) is None]
    return [p for p in absent if p.state == "down" or p.name in awaited or p.name in monitored]


def _of_absence(peer: PeerStatus, snapshot: Snapshot, peers: _Peers, limits: Limits) -> Finding:
    silent_s = snapshot.uptime_s if peer.silent_s is None else peer.silent_s
    since = "with no contact yet" if peer.silent_s is None else f"silent for {format_age(silent_s)}"
    text = f"{peer.name} is {peer.state}, {since}{f': {peer.trouble}' if peer.trouble else ''}"
    is_ours = any(peer.name in watch.to for watch in snapshot.watches)
    is_breach = _is_past(silent_s, limits.silent)
    return Finding("silent", peer.name, text, _about_sink(peer.name, peers, is_ours)[1], is_breach)


def _is_held_here(queue: QueueStatus, node: str) -> bool:
    return bool(queue.packets or (queue.origin == node and queue.waiting.files))


def _of_queue(queue: QueueStatus, node: str, peers: _Peers, limits: Limits) -> Iterator[Finding]:
    origin, sink, waiting = queue.origin, queue.sink, queue.waiting
    subject, is_ours = f"{origin} > {sink}", origin == node
    age_s = waiting.age_s if is_ours else queue.packet_age_s
    if _is_past(age_s, limits.waiting):
        why, advice = _about_sink(sink, peers, is_ours)
        amount = f"{counted(waiting.files, 'file')} ({format_size(waiting.bytes)})"
        text = f"{sink} lacks {amount} from {origin}, the oldest for {format_age(age_s)}"
        yield Finding("waiting", subject, f"{text}: {why}" if why else text, advice)
    if queue.trouble:
        text = f"{sink} is not getting files from {origin}: {queue.trouble}"
        yield Finding("delivery", subject, text, is_breach=node in (origin, sink))
    if queue.restored:
        text = f"{sink} seems restored from a backup, and may lack files from {origin}"
        advice = f"Run `xfer audit {sink} --repair` at {origin}"
        yield Finding("restored", subject, f"{text}: {queue.restored}", advice)
    if (skips := queue.skips) and skips.ago_s < _RECENT_S:
        files, ago = counted(skips.files, "file"), format_age(skips.ago_s)
        text = f"{origin} has released {files} that {sink} never confirmed, the last {ago} ago"
        advice = f"When it is back, run `xfer audit {sink} --repair` at {origin}"
        is_meant = sink in peers and peers[sink].state == "retired"
        yield Finding("skipped", subject, text, advice, is_ours and not is_meant)


def _of_watch(watch: WatchStatus) -> Iterator[Finding]:
    if watch.trouble:
        yield Finding("watch", watch.dir, watch.trouble)
    if watch.unseen_writers:
        yield Finding("writers", watch.dir, watch.unseen_writers, is_breach=False)
    for held in watch.held:
        if held.reason in _ADVICE_ON_FAILURES:
            text = f"{counted(held.amount.files, 'file')} {held.describe()}, such as {held.example}"
            yield Finding(held.reason, watch.dir, text, _ADVICE_ON_FAILURES[held.reason])


def _resume(watch: WatchStatus) -> str:
    return f"Run `xfer resume {_for_a_shell(watch.dir)}`"


def _for_a_shell(shown: str) -> str:
    """Quote a path for a shell. The log's escapes are those of `$'...'`, which expands nothing."""
    if not shown.startswith('"'):
        return shown
    return "$'{}'".format(shown[1:-1].replace("'", r"\'"))


def _of_report(report: Snapshot, now_us: int, is_listed: bool, limits: Limits) -> Iterator[Finding]:
    """A monitor judges only a report's age. The reporting node has judged the rest itself."""
    node, age_s = report.node, (now_us - report.taken_us) / 1e6
    if _is_past(age_s - REPORT_EVERY_S, limits.silent):
        text = f"{node} has not reported for {format_age(age_s)}"
        advice = f"If it is gone for good, run `xfer retire {node}`" if is_listed else ""
        yield Finding("report", node, text, advice)
    elif _is_past(-age_s, limits.silent):  # Its last report would look fresh after it had died.
        text = f"the clock of {node} is {format_age(-age_s)} ahead of this node's"
        yield Finding("report", node, text, "Set the one that is wrong")
    for each in report.findings:
        subject, text = f"{node}: {each.subject}", f"at {node}: {each.text}"
        advice = each.advice and f"At {node}: {each.advice[0].lower()}{each.advice[1:]}"
        yield Finding(each.check, subject, text, advice, each.is_breach)


def _is_past(value: float, limit: float | None) -> bool:
    return limit is not None and value > limit
