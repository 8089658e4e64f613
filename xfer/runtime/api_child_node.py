"""Run a node that serves only the program that started it, and ends when that program does.

Its stdin is a socket, on which the node says whether it has got the home's lock. The program then
passes it one connection for each send.
"""

import os
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from bus import wire
from xfer.base.actions import Report
from xfer.base.errors import EXPECTED
from xfer.base.one_off_node_needs import RequestRequirements
from xfer.config.home import Home
from xfer.runtime import one_off_node, tasks
from xfer.runtime.apply_config import NodeRuntime
from xfer.runtime.control.client import ControlReply
from xfer.runtime.control.server import ControlServer


class _Channel:
    """Hands each connection that the program passes over stdin to the control server."""

    def __init__(self, runtime: NodeRuntime, channel: socket.socket, said: list[Report]) -> None:
        self._loop, self._channel, self._said = runtime.loop, channel, said
        self.is_over = False
        self.server = ControlServer(runtime.loop, partial(tasks.begin, runtime), said.append)
        self._loop.readers[channel.fileno()] = self._accept
        self._loop.after_each_turn.insert(0, self._pass_on)

    def _accept(self) -> None:
        fds: list[int] = []
        with suppress(OSError):
            fds = socket.recv_fds(self._channel, 1, 1)[1]
        if fds:
            self.server.serve(socket.socket(fileno=fds[0]))
            return
        del self._loop.readers[self._channel.fileno()]
        self.is_over = True
        self.server.hang_up_all()

    def _pass_on(self) -> None:
        """Give the reports about the whole node to each send, or keep them until there is one."""
        if self._said and self.server.tell_all([r for r in self._said if r.kind != "status"]):
            self._said.clear()


def main() -> NoReturn:
    channel, server, said = socket.socket(fileno=0), None, list[Report]()
    try:
        home = Home(Path(sys.argv[1]))
        said += [Report("note", home.warning)] if home.warning else []
        if home.try_lock():
            runtime = one_off_node.runtime_for(home, RequestRequirements(network=True), said.append)
            server = _Channel(runtime, channel, said)
        greeting = ControlReply(progress=server is not None)
    except EXPECTED as error:
        greeting = ControlReply.refusing(error)
    with suppress(OSError):
        channel.sendall(wire.encode(greeting))
        channel.shutdown(socket.SHUT_WR)
    if serving := server:
        runtime.loop.stop_on_signals()
        runtime.loop.run(lambda: serving.is_over, serving.server.tick)
    os._exit(0)  # Do not wait for workers, which may be in the middle of a read.
