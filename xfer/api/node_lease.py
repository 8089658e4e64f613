"""The node that does a program's sends: the home's running node, or else a private one.

A private node is a child process, so nothing that a node does to its process touches the program.
All the program's sends from one home share it, and it ends with the last of them. This module
imports little, so that the child starts at once.
"""

import fcntl
import os
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from xfer.runtime import child_python

_FAREWELL_S = 30.0

_lock = threading.Lock()
_nodes: dict[tuple[int, Path], "_Private"] = {}  # By process too: a fork must start its own.


class NodeLease:
    def __init__(self, home: Path) -> None:
        self._home, self._key = home, (os.getpid(), home)
        self._node: _Private | None = None
        self._share()

    def connect(self) -> socket.socket | None:
        """None while a one-off command has the home, or a node there is starting."""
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
                node = _nodes[self._key] = _Private(self._home)
            self._node = node
            node.users += 1


class _Private:
    def __init__(self, home: Path) -> None:
        self.users = 0
        self._channel, its_end = socket.socketpair()
        self._channel.settimeout(None)  # Whatever the program has made the default.
        self._greeting: bytes | None = None
        self._lock = threading.Lock()
        with its_end:
            its_end.settimeout(None)
            # In a session of its own, so that Ctrl-C is for the program to handle.
            self._process = subprocess.Popen(
                child_python.command("xfer.runtime.private_node", home),
                stdin=its_end.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def connect(self) -> socket.socket | None:
        """None if another process took the home first."""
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
        if not reply.progress:
            return None
        ours, its_end = socket.socketpair()
        ours.settimeout(None)
        with its_end, suppress(OSError):  # If it has died, the send hears so from `ours`.
            socket.send_fds(self._channel, [b"\0"], [its_end.fileno()])
        return ours

    def stop(self) -> None:
        with self._channel, suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # A fork may hold it open too.
        watchdog = threading.Timer(_FAREWELL_S, self._process.kill)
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
