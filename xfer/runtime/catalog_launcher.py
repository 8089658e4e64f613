"""Start the catalog's maintenance process whenever its storage is due for maintenance.

A node never imports the catalog. All that they share is one file in the home, which exists once a
storage unit has been made there, and whose mtime is the time when maintenance is next due.
"""

import fcntl
import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from xfer.base.errors import show
from xfer.config.home import Home, lock_in_home
from xfer.fs import durable
from xfer.runtime import child_python
from xfer.runtime.control import client

LONGEST_S = 3600.0  # Maintenance is never postponed for longer.
SOON_S = 5.0
_CHECK_EVERY_S = 0.5
_AFTER_FAILURE_S = 60.0
_AWAITED = "awaited.lock"  # A node holds it while it waits for the home's lock.


def due_file(home: Path) -> Path:
    return home / "storage.due"


def is_due(home: Path) -> bool:
    try:
        ahead_s = due_file(home).stat().st_mtime - time.time()
    except OSError:
        return False
    return not 0 < ahead_s <= LONGEST_S + 60  # Any later time means the clock was set back.


def postpone(home: Path) -> None:
    """Call this before a round of maintenance, so that a commit during it brings on another."""
    _set(home, time.time() + LONGEST_S)


def bring_forward(home: Path, within_s: float) -> None:
    if (due_s := time.time() + within_s) < due_file(home).stat().st_mtime:
        _set(home, due_s)


def _set(home: Path, due_s: float) -> None:
    os.utime(due_file(home), (due_s, due_s))


def start(home: Path, for_node: bool, **options: Any) -> "subprocess.Popen[bytes]":
    """Start the maintenance process. If it is for a node, it ends when its stdin closes."""
    mode = "node" if for_node else "alone"
    return subprocess.Popen(
        child_python.command("xfer.catalog.maintenance_process", home, mode),
        stdin=subprocess.PIPE if for_node else subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )


def take_home(home: Home, tell: Callable[[str], None]) -> None:
    """Take the home's lock for a standing node. Raises if another node is running there.

    A maintenance process that holds the lock gives it up, and a one-off command is waited for.
    """
    tell_s = time.monotonic() + 2
    if home.try_lock():
        return
    with durable.opened(home.path / _AWAITED, os.O_RDWR | os.O_CREAT, 0o600) as awaited:
        while not home.try_lock():
            if client.is_running(home.path):
                raise home.in_use()
            lock_in_home(home.path, awaited, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > tell_s:
                tell(f"waiting for another xfer in {show(home.path)}")
                tell_s = float("inf")
            time.sleep(0.05)


def is_awaited(home: Path) -> bool:
    """Whether a node is waiting for the home's lock, in `take_home`."""
    with suppress(OSError), durable.opened(home / _AWAITED, os.O_RDONLY) as awaited:
        return not durable.lock(awaited, fcntl.LOCK_SH)
    return False


def start_when_due(home: Path) -> None:
    """Start a thread that runs the maintenance process each time that it is due."""

    def succeeds() -> bool:
        with suppress(OSError), start(home, for_node=True) as process:
            return process.wait() == 0
        return False

    def run() -> None:
        while True:
            with suppress(OSError):
                os.utime(due_file(home))  # A crash or a failure may have cut the last round short.
            while not is_due(home) or succeeds():
                time.sleep(_CHECK_EVERY_S)
            time.sleep(_AFTER_FAILURE_S)

    threading.Thread(target=run, name="catalog launcher", daemon=True).start()
