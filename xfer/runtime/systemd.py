"""Write a systemd unit, and send the notifications that it expects. See sd_notify(3)."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from bus.clock import Clock
from xfer.base.errors import UsageError, show

_UNIT = """\
[Unit]
Description=xfer node {name}
After=network.target
RequiresMountsFor={home}
StartLimitIntervalSec=0

[Service]
Type=notify
{user}ExecStart={program} run --home {home_argument}
ExecReload={program} reload --home {home_argument}
# A start that rebuilds the index reads the whole log.
TimeoutStartSec=1h
WatchdogSec=2min
Restart=on-failure
RestartSec=5s
# Status 2 is a mistake in xfer.toml, which a restart does not mend.
RestartPreventExitStatus=2
# A hung node leaves its threads' tracebacks in the journal, and no core file with its key.
Environment=PYTHONFAULTHANDLER=1
LimitCORE=0

[Install]
WantedBy={target}
"""
# A user's service manager has no capability to give, and would refuse to start the unit.
_SYSTEM_ONLY = """\
User={user}
# With this, xfer can tell whether another user's file is still open for writing.
AmbientCapabilities=CAP_LEASE
"""


def unit(name: str, program: Path, home: Path, user: str | None) -> str:
    """The text of the unit. With no `user`, the unit is for a user's own service manager."""
    return _UNIT.format(
        name=name,
        program=_quoted(program),
        home=_quoted(home),
        home_argument=_quoted(home).replace("$", "$$"),
        user=_SYSTEM_ONLY.format(user=user) if user else "",
        target="multi-user.target" if user else "default.target",
    )


def _quoted(path: Path) -> str:
    text = str(path)
    if not text.isprintable() or set(text) & set("\"'\\"):
        fix = "Choose a path in UTF-8, with no quote, backslash or control character."
        raise UsageError(f"a unit cannot name {show(path)}. {fix}")
    return '"' + text.replace("%", "%%") + '"'


class SystemdNotifier:
    """Tells the service manager the node's state. Does nothing if no service manager listens."""

    def __init__(self, clock: Clock) -> None:
        # These are removed from the environment, so that no child process speaks for the node.
        address, period_us, pid = (
            os.environ.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
        )
        self._clock, self._feed_at_s = clock, 0.0
        self._address = "\0" + address[1:] if address.startswith("@") else address
        is_watched = period_us.isdecimal() and pid in ("", str(os.getpid()))
        self._feed_every_s = int(period_us) / 4e6 if is_watched else 0.0

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def feed_watchdog(self) -> None:
        """Call this only from the cores' thread, or a hung node would look alive."""
        if self._feed_every_s and self._clock.now_s >= self._feed_at_s:
            self._feed_at_s = self._clock.now_s + self._feed_every_s
            self._send("WATCHDOG=1", patience_s=0)  # If this one is lost, another follows soon.

    def _send(self, text: str, patience_s: float = 5.0) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(patience_s)
                sender.connect(self._address)
                sender.send(text.encode())
