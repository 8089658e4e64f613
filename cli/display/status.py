"""Format a status snapshot as plain text: first what needs attention, then the tables."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from bus.log_lines import harmless, timestamp
from cli.common import say
from xfer.base.errors import sentence
from xfer.base.units import counted, format_age, format_size
from xfer.observe.status import snapshot as model
from xfer.observe.status.snapshot import Backlog, Snapshot

Row = Sequence[str]

_EVERY_S = 1.0
_SHOWN_S = 30 * 86400  # Refusals and skips older than this appear only in the JSON.


def render(snapshot: Snapshot) -> str:
    blocks = [[_title(snapshot)], list(_findings(snapshot)), *_tables(snapshot)]
    for report in snapshot.network:
        age = format_age((snapshot.taken_us - report.taken_us) / 1e6)
        blocks += [[f"== {report.node}, as it reported {age} ago =="], *_tables(report)]
    return "\n\n".join("\n".join(map(harmless, block)) for block in blocks if block)


def follow(take: Callable[[], str], redraws: bool) -> None:
    """Show the text from `take` every second, until Ctrl-C.

    With `redraws`, a terminal is redrawn in place. Otherwise each text follows the last.
    """
    with suppress(KeyboardInterrupt):
        if not (redraws and sys.stdout.isatty()):
            while True:
                say(take() + "\n" * redraws)
                time.sleep(_EVERY_S)
        from rich.live import Live
        from rich.text import Text

        with Live(auto_refresh=False) as live:
            while True:
                live.update(Text(take()), refresh=True)
                time.sleep(_EVERY_S)


def _title(snapshot: Snapshot) -> str:
    when = f"{timestamp(snapshot.taken_us)[:19]}Z"
    if snapshot.state == "running":
        return f"{snapshot.node} at {when}: running for {format_age(snapshot.uptime_s)}"
    if not snapshot.uptime_s:
        return f"{snapshot.node} at {when}: {snapshot.state}, and has saved no figures"
    when += f", {format_age(time.time() - snapshot.taken_us / 1e6)} ago"
    return f"{snapshot.node}: {snapshot.state}. Figures, except for disks, are from {when}"


def _findings(snapshot: Snapshot) -> Iterator[str]:
    for finding in snapshot.findings:
        yield f"{'PROBLEM' if finding.is_breach else 'note':7}  {sentence(finding.text)}"
        if finding.advice:
            yield f"{'':7}  {finding.advice}."
    if not snapshot.findings:
        yield "All is well."


def _tables(snapshot: Snapshot) -> list[list[str]]:
    queues = ("QUEUE", "FILES", "SIZE", "OLDEST", "PACKETS HERE", "DELIVERED", "")
    stages = ("INBOX", "STAGE", "WAITING", "PROCESSING", "HELD", "ERROR", "READY")
    return [
        _table(("PEER", "STATE", "CONTACT", "OUT", "IN", ""), map(_peer, snapshot.peers), 3, 4),
        _table(queues, map(_queue, snapshot.queues), 1, 2, 3),
        _table(("ORIGINALS", "FILES", "SIZE", "OLDEST", "WHY"), _originals(snapshot), 1, 2, 3),
        _table(stages, map(_stage, snapshot.stages), 2, 3, 4, 5, 6),
        _table(("DISK", "USED", "FREE", "FULL IN", "HOLDS"), map(_disk, snapshot.disks), 1, 2, 3),
    ]


def _peer(peer: model.PeerStatus) -> Row:
    contact = "never" if peer.silent_s is None else f"{format_age(peer.silent_s)} ago"
    notes = [
        f"via {', '.join(peer.via)}" if peer.via else "",
        f"limit {format_size(peer.rate_limit)}/s" if peer.rate_limit is not None else "",
        peer.trouble,
    ]
    rates = (f"{format_size(r)}/s" if r else "-" for r in (peer.send_rate, peer.receive_rate))
    return peer.name, peer.state, contact, *rates, "; ".join(filter(None, notes))


def _queue(queue: model.QueueStatus) -> Row:
    notes = []
    if (refusals := queue.refusals) and refusals.ago_s < _SHOWN_S:
        when = format_age(refusals.ago_s)
        notes.append(f"{counted(refusals.files, 'refusal')}, last {when} ago: {refusals.detail}")
    if (skips := queue.skips) and skips.ago_s < _SHOWN_S:
        notes.append(f"{skips.files:,} skipped, last {format_age(skips.ago_s)} ago")
    here = f"{queue.packets:,} ({format_size(queue.packet_bytes)})" if queue.packets else "-"
    delivered = f"{queue.delivered_files:,} ({format_size(queue.delivered_bytes)})"
    route = f"{queue.origin} > {queue.sink}"
    return route, *_amount(queue.waiting), here, delivered, "; ".join(notes)


def _originals(snapshot: Snapshot) -> Iterator[Row]:
    for watch in snapshot.watches:
        is_old = (watch.counted_s or 0) >= 5
        note = f" (counted {format_age(watch.counted_s or 0)} ago)" if is_old else ""
        note += " (paused)" if watch.is_paused else ""
        for held in watch.held:
            yield watch.dir, *_amount(held.amount), held.describe() + note
        if watch.counted_s is None:
            yield watch.dir, "?", "?", "?", "not counted yet"
        elif not watch.held:
            yield watch.dir, *_amount(Backlog()), note.strip()
    for held in snapshot.sends:
        yield "a send", *_amount(held.amount), held.describe()


def _stage(stage: model.StageStatus) -> Row:
    counts = (stage.waiting, stage.processing, stage.held, stage.error, stage.ready)
    return stage.inbox, stage.stage, *("" if count is None else f"{count:,}" for count in counts)


def _disk(disk: model.DiskStatus) -> Row:
    if not disk.total_bytes:
        return disk.path, "?", "?", "?", disk.trouble
    full_in = "-" if disk.full_in_s is None else format_age(disk.full_in_s)
    uses = disk.uses if len(disk.uses) <= 4 else [*disk.uses[:3], f"{len(disk.uses) - 3} more"]
    used, free = f"{disk.used_percent:.0f}%", format_size(disk.free_bytes)
    return disk.path, used, free, full_in, ", ".join(uses)


def _amount(amount: Backlog) -> Row:
    if not amount.files:
        return "0", "-", "-"
    return f"{amount.files:,}", format_size(amount.bytes), format_age(amount.age_s)


def _table(heading: Row, body: Iterator[Row], *to_the_right: int) -> list[str]:
    rows = [heading, *body]
    if len(rows) == 1:
        return []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, n: int) -> str:
        return cell.rjust(widths[n]) if n in to_the_right else cell.ljust(widths[n])

    return ["  ".join(padded(cell, n) for n, cell in enumerate(row)).rstrip() for row in rows]
