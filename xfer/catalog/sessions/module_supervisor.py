"""The process that runs a pipeline session's modules in order, and outlives a killed master.

It shares a socket with the master. When the master's end closes, it ends every process that a
module has started. The master commits only after this process has exited with 0, so on any other
path this process may safely remove the session's files. It imports little, and never opens the
database.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from xfer.fs import linux, walk_by_path

_GRACE_S = 2.0  # Between SIGTERM and SIGKILL.
# How long a module's background processes may outlast it before the user is told.
_QUIET_S = 2.0
# Exit codes that are no failure in a background process, since a module may end its own that way.
_BENIGN_CODES = (0, -signal.SIGTERM, -signal.SIGPIPE)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class _MasterGone(Exception):
    """The master has closed its end of the socket, because it died or the session failed."""


def end_children(known: set[int]) -> None:
    """End all descendants. The children of each become ours when it ends.

    Only this process reaps them, so no id that is signalled can have passed to another process.
    """
    told: set[int] = set()
    deadline_s = time.monotonic() + _GRACE_S
    while living := known | set(linux.children()):
        for pid in living:
            is_late = time.monotonic() > deadline_s
            if is_late or pid not in told:
                told.add(pid)
                with suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL if is_late else signal.SIGTERM)
            if os.waitpid(pid, os.WNOHANG)[0]:
                known.discard(pid)
        time.sleep(0.01)


def _run(command: str, title: str, master: int, wakeups: int, running: set[int]) -> int:
    """Run a module until all its processes have ended or one fails, and return the exit code."""
    # Python ignores these, and a child would inherit that.
    defaults = (signal.SIGPIPE, signal.SIGXFSZ)
    shell = os.posix_spawn("/bin/sh", ["sh", "-c", command], os.environ, setsigdef=defaults)
    running.add(shell)
    has_said = False
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return 0
        if pid:
            running.discard(pid)
            code = os.waitstatus_to_exitcode(status)
            if code and (pid == shell or code not in _BENIGN_CODES):
                return code
            continue
        ready = select.select([master, wakeups], [], [], _QUIET_S)[0]
        if master in ready:
            raise _MasterGone
        if ready:
            os.read(wakeups, 4096)
        elif not (running or has_said):
            has_said = True
            print(f"xfer: waiting for processes that {title} left running", file=sys.stderr)


def main() -> NoReturn:
    fd, socket_file, drafts, *commands = sys.argv[1:]
    os.set_inheritable(master := int(fd), False)
    linux.adopt_orphans()
    wakeups, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # These only wake the loop. The master decides what a stop signal means.
    for number in (signal.SIGCHLD, *STOP_SIGNALS):
        if number == signal.SIGCHLD or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    running: set[int] = set()
    with suppress(_MasterGone, BrokenPipeError):
        for nth, command in enumerate(commands, 1):
            if select.select([master], [], [], 0)[0]:
                raise _MasterGone
            if code := _run(command, f"module {nth}", master, wakeups, running):
                os.write(master, b"%d %d" % (nth, code))
                break
        else:
            os._exit(0)
    end_children(running)
    walk_by_path.discard(drafts)
    with suppress(OSError):
        os.unlink(socket_file)
    os._exit(1)
