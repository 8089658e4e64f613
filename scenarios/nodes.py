"""Real nodes: the installed `xfer` command, run as processes on loopback."""

import os
import secrets
import socket
import stat
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

XFER = str(Path(sys.executable).with_name("xfer"))

Argument = str | bytes | Path

_MOST_TWINS = 64
_twins: list[socket.socket] = []


def free_port() -> int:
    """Pick a port below the ephemeral range, so that no outgoing connection takes it.

    The UDP port of the same number stays bound as a reservation, so that no other test process
    picks the port while its node is not running.
    """
    if len(_twins) == _MOST_TWINS:
        _twins.pop(0).close()
    twin = socket.socket(type=socket.SOCK_DGRAM)
    while True:
        address = "127.0.0.1", 10_000 + secrets.randbelow(22_000)
        with suppress(OSError), socket.create_server(address):
            twin.bind(address)
            _twins.append(twin)
            return address[1]


class Node:
    """Runs `xfer` commands in one home."""

    def __init__(
        self, home: Path, name: str | None = None, wrapper: Sequence[str] = (), **options: Any
    ) -> None:
        """`options` go to every process started for this node.

        `wrapper` is a command that prepares each process, unless a `preexec_fn` does that.
        """
        self.home, self._wrapper, self._options = home, wrapper, options
        if name:
            self.run("init", name).check_returncode()

    def command(self, *arguments: Argument) -> list[Argument]:
        return [XFER, "--home", self.home, *arguments]

    def start(self, *arguments: Argument, **options: Any) -> "subprocess.Popen[str]":
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | self._options | options
        wrapper = () if "preexec_fn" in options else self._wrapper
        return subprocess.Popen([*wrapper, *self.command(*arguments)], text=True, **options)

    def run(self, *arguments: Argument, **options: Any) -> "subprocess.CompletedProcess[str]":
        with self.start(*arguments, **options) as process:
            try:
                stdout, stderr = process.communicate()
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


class Receiver:
    """A running `xfer recv`. It keeps its port when it is started again."""

    def __init__(self, node: Node, inbox: Path, *arguments: Argument) -> None:
        self.node, self.inbox, self._arguments = node, inbox, arguments
        self.errors = node.home.with_name(f"{node.home.name}.stderr")
        self.port = free_port()
        self.start()

    def start(self) -> None:
        listen = ("--listen", f"127.0.0.1:{self.port}")
        with self.errors.open("a") as errors:
            self.process = self.node.start(
                "recv", self.inbox, *listen, *self._arguments, stderr=errors
            )
        assert self.process.stdout is not None
        with self.process.stdout:
            self.invitation = self.process.stdout.readline().strip()
        if not self.invitation:
            raise RuntimeError(f"xfer recv did not start: {self.errors.read_text()}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> "Receiver":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()


def describe(root: Path, times: bool = True) -> dict[bytes, tuple[int, bytes, int]]:
    """Map every path under the root to its mode, content digest and mtime, for comparing trees."""
    found: dict[bytes, tuple[int, bytes, int]] = {}
    top = bytes(root)
    pending = [top]
    while pending:
        path = pending.pop()
        status, content = os.lstat(path), b""
        if stat.S_ISDIR(status.st_mode):
            pending += [path + b"/" + name for name in os.listdir(path) if name != b".xfer"]
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            hasher = xxhash.xxh3_128()
            with open(path, "rb") as file:
                while part := file.read(1 << 20):
                    hasher.update(part)
            content = hasher.digest()
        found[path[len(top) + 1 :]] = (status.st_mode, content, times and status.st_mtime_ns)
    return found
