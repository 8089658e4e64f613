"""Show a send's progress on the terminal, with one bar for each sink."""

import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from xfer.api import results
from xfer.origin.inputs.send.choose_scanner import measure
from xfer.origin.inputs.send.job_and_tally import SendJob

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_DELAY_S = 0.3  # A shorter send shows no bar, and so neither imports rich nor scans a second time.


class ProgressBar:
    """Draws the bars on stderr, and measures the send's total size in a thread of its own."""

    def __init__(self, job: SendJob, home: Path, is_shown: bool) -> None:
        self._job, self._home = job, home
        self._measured: int | None = None
        self._show_at_s = time.monotonic() + (_DELAY_S if is_shown else float("inf"))
        self._progress: Progress | None = None
        self._tasks: dict[str, TaskID] = {}

    def close(self) -> None:
        if self._progress:
            self._progress.stop()

    def update(self, state: results.Progress) -> None:
        if time.monotonic() < self._show_at_s:
            return
        progress = self._progress = self._progress or self._start(state)
        measured = self._measured
        # With --move, the measuring scan misses the files that are already deleted.
        total = None if measured is None else max(measured, state.bytes)
        for name, sink in state.sinks.items():
            done = sink.done_bytes
            progress.update(self._tasks[name], total=total, completed=done, trouble=sink.trouble)
        progress.refresh()

    def _measure(self) -> None:
        """Add up the files' sizes. The send's own scan runs too little ahead to give a total."""
        self._measured = measure(self._job, bytes(self._home))

    def _start(self, state: results.Progress) -> "Progress":
        from rich import progress as rich
        from rich.console import Console
        from rich.table import Column

        threading.Thread(target=self._measure, daemon=True).start()
        clipped = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        progress = rich.Progress(
            rich.TextColumn("{task.description}", markup=False),
            rich.BarColumn(bar_width=20),
            rich.DownloadColumn(),
            rich.TransferSpeedColumn(),
            rich.TimeRemainingColumn(),
            rich.TextColumn("{task.fields[trouble]}", markup=False, table_column=clipped),
            console=Console(stderr=True, soft_wrap=True),
            auto_refresh=False,
            transient=True,
            expand=True,
            redirect_stdout=False,
        )
        for name in state.sinks:
            self._tasks[name] = progress.add_task(name, total=None, trouble="")
        progress.start()
        return progress
