"""Format the result of a send, as one line or as JSON."""

from xfer.api.results import Result, SinkProgress
from xfer.base.units import counted, format_size
from xfer.origin.inputs.send.job_and_tally import SendJob

_OF_A_SINK = ("sent_files", "sent_bytes", "already_there", "wire_bytes", "given_up")


def as_line(job: SendJob, result: Result) -> str:
    parts = [_of_sink(name, sink, job.dry_run) for name, sink in result.sinks.items()]
    if job.move:
        verb = "would delete" if job.dry_run else "deleted"
        parts.append(f"{verb} {counted(result.deleted, 'original')}")
    if result.deferred:
        parts.append(f"kept {result.deferred:,} for now")
    if result.skipped:
        parts.append(f"skipped {result.skipped:,}")
    if result.problems:
        parts.append(counted(len(result.problems), "problem"))
    if not job.dry_run:
        rate = format_size(sum(sink.wire_bytes for sink in result.sinks.values()) / result.seconds)
        moved = any(sink.sent_bytes for sink in result.sinks.values())
        parts.append(f"{result.seconds:.1f} s" + (f" at {rate}/s" if moved else ""))
    return "; ".join(parts)


def as_json(job: SendJob, result: Result) -> dict[str, object]:
    sinks = {
        name: {field: getattr(sink, field) for field in _OF_A_SINK}
        for name, sink in result.sinks.items()
    }
    return {
        "ok": result.ok,
        "interrupted": result.interrupted,
        "files": result.files,
        "bytes": result.bytes,
        "sinks": sinks,
        "deleted": result.deleted,
        "deferred": result.deferred,
        "seconds": round(result.seconds, 3),
        "problems": result.problems,
        "notes": result.notes,
    } | ({"would": result.would} if job.dry_run else {})


def _of_sink(name: str, sink: SinkProgress, dry_run: bool) -> str:
    what = f"{counted(sink.sent_files, 'file')} ({format_size(sink.sent_bytes)})"
    there = f", {sink.already_there:,} already there" if sink.already_there else ""
    return f"{'would send' if dry_run else 'sent'} {what} to {name}{there}"
