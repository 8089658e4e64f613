"""Find a node to do a program's sends: the home's running node, or else a private one.

A private node is a child process, so its signal handlers, limits and other process settings do not
affect the program. All of the program's sends from one home share that child, which ends with the
last of them. This module imports little, so that the child starts without delay.
"""

import fcntl
import os
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from xfer.runtime import child_python

_STOP_WITHIN_S = 30.0  # A private node that takes longer than this to stop is killed.

_lock = threading.Lock()
# Keyed by process id and home, because a forked process must start its own node.
_nodes: dict[tuple[int, Path], "_PrivateNode"] = {}


class NodeLease:
    """One send's or fetch's use of a home's node. Closing the last one stops a private node."""

    def __init__(self, home: Path) -> None:
        self._home, self._key = home, (os.getpid(), home)
        self._node: _PrivateNode | None = None
        self._share()

    def connect(self) -> socket.socket | None:
        """Connect to the node. None while a one-off command has the home, or a node is starting."""
        from xfer.runtime.control import client

        self._share()
        if self._node and (connection := self._node.connect()):
            return connection
        self.close()
        return client.connect(self._home)

    def close(self) -> None:
        with _lock:
            node, self._node = self._node, None
            if node is None:
                return
            node.users -= 1
            if not node.users and _nodes.get(self._key) is node:
                del _nodes[self._key]
            is_last = not node.users
        if is_last:
            node.stop()

    def _share(self) -> None:
        with _lock:
            if self._node:
                return
            node = _nodes.get(self._key)
            if not (node and node.is_alive()):
                if _is_taken(self._home):
                    return
                node = _nodes[self._key] = _PrivateNode(self._home)
            self._node = node
            node.users += 1


class _PrivateNode:
    """A node in a child process, which gets its connections as descriptors over a socket."""

    def __init__(self, home: Path) -> None:
        self.users = 0
        self._channel, its_end = socket.socketpair()
        # The program may have set a default timeout for new sockets.
        self._channel.settimeout(None)
        self._greeting: bytes | None = None
        self._lock = threading.Lock()
        with its_end:
            its_end.settimeout(None)
            command = child_python.command("xfer.runtime.api_child_node", home)
            # The child gets its own session, so that Ctrl-C reaches only the program.
            self._process = subprocess.Popen(
                command, stdin=its_end.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def connect(self) -> socket.socket | None:
        """Return a new connection to the child, or None if another process took the home first."""
        from bus import wire
        from xfer.base.errors import UsageError, XferError
        from xfer.runtime.control.client import ControlReply

        with self._lock:
            if self._greeting is None:
                with self._channel.makefile("rb") as file:
                    self._greeting = file.read()
        if not self._greeting:
            raise XferError("the node did not start. Its reason is on stderr.")
        reply = wire.decode(self._greeting, ControlReply)
        if reply.error:
            raise (UsageError if reply.is_usage else XferError)(reply.error)
        if not reply.progress:  # The child did not get the home's lock.
            return None
        ours, its_end = socket.socketpair()
        ours.settimeout(None)
        # If the child has died, the caller finds out when it reads from `ours`.
        with its_end, suppress(OSError):
            socket.send_fds(self._channel, [b"\0"], [its_end.fileno()])
        return ours

    def stop(self) -> None:
        with self._channel, suppress(OSError):
            # Closing is not enough, since a forked process may hold the socket too.
            self._channel.shutdown(socket.SHUT_RDWR)
        watchdog = threading.Timer(_STOP_WITHIN_S, self._process.kill)
        watchdog.start()
        self._process.wait()
        watchdog.cancel()
        watchdog.join()


def _is_taken(home: Path) -> bool:
    with suppress(OSError), (home / "lock").open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
        except BlockingIOError:
            return True
    return False
