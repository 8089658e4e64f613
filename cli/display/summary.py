"""How a send ended, as one line or as JSON."""

from cli.common import Printer
from xfer.source.job import Job, SinkTally, Tally
from xfer.units import counted, format_size


def as_line(job: Job, tally: Tally, seconds: float) -> str:
    parts = [_of_sink(name, sink, job.dry_run) for name, sink in tally.sinks.items()]
    if job.move:
        verb = "would delete" if job.dry_run else "deleted"
        parts.append(f"{verb} {counted(tally.deleted.files, 'original')}")
    if tally.skipped:
        parts.append(f"skipped {tally.skipped:,}")
    if tally.problems:
        parts.append(counted(tally.problems, "problem"))
    if not job.dry_run:
        sent = sum(sink.wire_bytes for sink in tally.sinks.values())
        moved = any(sink.delivered.size for sink in tally.sinks.values())
        parts.append(f"{seconds:.1f} s" + (f" at {format_size(sent / seconds)}/s" if moved else ""))
    return "; ".join(parts)


def as_json(
    job: Job, tally: Tally, seconds: float, printer: Printer, interrupted: bool
) -> dict[str, object]:
    sinks = {
        name: {
            "sent_files": sink.delivered.files,
            "sent_bytes": sink.delivered.size,
            "already_there": sink.already_there.files,
            "wire_bytes": sink.wire_bytes,
            "given_up": sink.given_up,
        }
        for name, sink in tally.sinks.items()
    }
    return {
        "ok": not (printer.status or interrupted),
        "interrupted": interrupted,
        "files": tally.found.files,
        "bytes": tally.found.size,
        "sinks": sinks,
        "deleted": tally.deleted.files,
        "seconds": round(seconds, 3),
        "problems": printer.kept["problem"],
        "notes": printer.kept["note"],
    } | ({"would": printer.kept["result"]} if job.dry_run else {})


def _of_sink(name: str, sink: SinkTally, dry_run: bool) -> str:
    what = f"{counted(sink.delivered.files, 'file')} ({format_size(sink.delivered.size)})"
    there = f", {sink.already_there.files:,} already there" if sink.already_there.files else ""
    return f"{'would send' if dry_run else 'sent'} {what} to {name}{there}"
