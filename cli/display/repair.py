"""Run an audit or a fetch, and print its progress and its summary."""

import sys
import time

from cli.common import Printer, complain, say, say_json
from xfer.base.actions import Report
from xfer.base.units import counted, format_size
from xfer.config.home import Home
from xfer.repair.job_and_tally import AuditJob, FetchJob, RepairTally
from xfer.runtime.run_request import perform

_TERMINAL_EVERY_S, _PIPE_EVERY_S = 0.3, 10.0
_WIPE = "\r\x1b[K"


class _Meter:
    """Shows progress on stderr: one redrawn line on a terminal, or else a line now and then."""

    def __init__(self) -> None:
        self._is_terminal, self._is_shown = sys.stderr.isatty(), False
        self._every_s = _TERMINAL_EVERY_S if self._is_terminal else _PIPE_EVERY_S
        self._shown_at_s = time.monotonic()

    def update(self, tally: RepairTally) -> None:
        if time.monotonic() < self._shown_at_s + self._every_s:
            return
        self._shown_at_s = time.monotonic()
        text = f"so far {counted(tally.files.files, 'file')}, {format_size(tally.read_bytes)} read"
        text += f"; {tally.trouble}" if tally.trouble else ""
        if self._is_terminal:
            self._is_shown = True
            print(_WIPE + text[:79], end="", file=sys.stderr, flush=True)
        else:
            complain(text)

    def wipe(self) -> None:
        if self._is_shown:
            self._is_shown = False
            print(_WIPE, end="", file=sys.stderr, flush=True)


def run(home: Home, job: AuditJob | FetchJob, as_json: bool) -> int:
    meter, kept = _Meter(), list[Report]()
    printer = Printer(shows_results=not as_json)

    def on_report(report: Report) -> None:
        meter.wipe()
        if as_json:
            kept.append(report)
        printer(report)

    tally, was_interrupted = perform(home, job, RepairTally, on_report, meter.update)
    meter.wipe()
    tally = tally or RepairTally()
    is_ok = not (was_interrupted or tally.problems)
    is_partial = was_interrupted or tally.is_partial
    if as_json:
        summary = {
            "ok": is_ok,
            "complete": not is_partial,
            "sink": job.sink,
            "files": tally.files.files,
            "bytes": tally.files.size,
            "counts": tally.found,
            "covers_since": tally.covers_since or None,
            "findings": [report.finding for report in kept if report.finding],
            "notes": [report.text for report in kept if report.kind == "note"],
            "problems": [report.text for report in kept if report.kind == "problem"],
        }
        say_json(summary)
    elif tally.found:
        counts = ", ".join(f"{count:,} {state}" for state, count in sorted(tally.found.items()))
        amount = f"{counted(tally.files.files, 'file')} ({format_size(tally.files.size)})"
        rest = "; it stopped before the rest" if is_partial else ""
        say(f"{job.sink}: {amount}: {counts}{rest}")
    elif is_ok:
        say(f"{job.sink}: the log lists no files sent to this sink")
    if was_interrupted:
        complain("interrupted. Nothing is lost; run the same command again.")
    return 0 if is_ok else 1
