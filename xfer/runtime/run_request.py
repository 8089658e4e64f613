"""Perform a command's request: in the running node if there is one, and else in this process.

The node is imported only in the second case.
"""

import signal
import time
from importlib import import_module
from socket import socket

from xfer.base.actions import OnReport, Report
from xfer.base.errors import show
from xfer.config.home import Home
from xfer.origin.inputs.send.job_and_tally import SendTally
from xfer.runtime.control import client
from xfer.runtime.control.client import OnProgress, P
from xfer.runtime.control.requests import Performable, SendRequest

_SILENT_S = 1.0  # After this long, a wait that has no limit is reported to the operator.


def perform(
    home: Home,
    request: Performable,
    kind: type[P],
    on_report: OnReport,
    on_progress: OnProgress[P] = lambda _: None,
) -> tuple[P | None, bool]:
    """Return the task's last progress, and whether a signal interrupted the task."""
    connection = _lock_or_connect(home, request.needs().patience_s, on_report)
    if connection is None:
        from xfer.runtime import one_off_node

        progress = one_off_node.run(home, request, kind, on_report, on_progress)
        return progress, not progress.is_done
    last: P | None = None

    def note(progress: P) -> None:
        nonlocal last
        on_progress(last := progress)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return client.follow(connection, request, kind, on_report, note), False
    except KeyboardInterrupt:
        return last, True


class ForegroundDriver:
    """Drives the send of a command, which has its process to itself and is ended by signals."""

    def __init__(self, home: Home) -> None:
        self._home = home

    def home(self) -> Home:
        # Only a send through ssh calls this. Importing the node now overlaps with ssh's login.
        import_module("xfer.runtime.one_off_node")
        return self._home

    def perform(
        self, request: SendRequest, on_report: OnReport, on_tally: OnProgress[SendTally]
    ) -> tuple[SendTally | None, bool]:
        return perform(self._home, request, SendTally, on_report, on_tally)

    def cancel(self) -> None:
        signal.raise_signal(signal.SIGTERM)

    def is_cancelled(self) -> bool:
        return False


def _lock_or_connect(home: Home, patience_s: float | None, on_report: OnReport) -> socket | None:
    """Return a connection to the running node, or None once this process has the home's lock."""
    deadline_s = time.monotonic() + (_SILENT_S if patience_s is None else patience_s)
    while not home.try_lock():
        if connection := client.connect(home.path):
            return connection
        if time.monotonic() > deadline_s:
            if patience_s is not None:
                raise home.in_use()
            on_report(Report("note", f"waiting for another xfer in {show(home.path)}"))
            deadline_s = float("inf")
        time.sleep(0.05)  # The lock's holder is a node that is starting, or a one-off command.
    return None
