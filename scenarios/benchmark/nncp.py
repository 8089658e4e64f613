"""Three NNCP nodes in a row, with only loopback addresses and no discovery."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

from scenarios.network import wait_until
from scenarios.nodes import Argument, free_port


class Nncp:
    def __init__(self, work: Path, inbox: Path, stack: ExitStack) -> None:
        self._work = work
        keys = {name: _new_keys() for name in ("origin", "relay", "sink")}
        ports = {name: free_port() for name in keys}
        public = {
            name: {key: value for key, value in own.items() if not key.endswith("prv")}
            | {"incoming": str(inbox), "addrs": {"lan": f"127.0.0.1:{ports[name]}"}}
            for name, own in keys.items()
        }
        for name, own in keys.items():
            neighbours = {"self" if other == name else other: public[other] for other in keys}
            (work / name).mkdir()
            paths = {"spool": str(work / name), "log": str(work / f"{name}.log")}
            settings = paths | {"self": own, "neigh": neighbours, "nohdr": True}
            (work / f"{name}.hjson").write_text(json.dumps(settings, indent=1))
        for name in ("relay", "sink"):
            command = self._command(name, "daemon", "-bind", f"127.0.0.1:{ports[name]}")
            daemon = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(daemon.terminate)
            _await_port(ports[name])

    def deliver(self, names: dict[Path, Path]) -> None:
        for file, name in names.items():
            queue = self._command("origin", "file", "-via", "relay", file, f"sink:{name}")
            subprocess.run(queue, check=True)
        self._hop("origin", "relay")
        self._hop("relay", "sink")

    def _hop(self, sender: str, receiver: str) -> None:
        def is_sent() -> bool:
            return not any(path.is_file() for path in (self._work / sender).glob("*/tx/*"))

        # `nncp-call` lingers after everything is sent, which should not count against NNCP.
        with subprocess.Popen(self._command(sender, "call", receiver)) as call:
            try:
                wait_until(lambda: is_sent() or call.poll() is not None, 600)
            finally:
                call.terminate()
        subprocess.run(self._command(receiver, "toss"), check=True)

    def _command(self, node: str, verb: str, *arguments: Argument) -> list[Argument]:
        return [f"nncp-{verb}", "-cfg", self._work / f"{node}.hjson", "-quiet", *arguments]


def _new_keys() -> dict[str, str]:
    text = subprocess.check_output(["nncp-cfgnew", "-nocomments"], text=True)
    return dict(re.findall(r"\b(id|\w+pub|\w+prv): (\w+)", text))


def _await_port(port: int) -> None:
    def answers() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_until(answers)
