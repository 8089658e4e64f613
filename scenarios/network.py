"""A network of standing nodes on loopback, from their `xfer.toml` files.

`"KEY OF name"` in a file becomes that node's key, and each port 70NN becomes a free one.
"""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scenarios.nodes import Node, free_port
from scenarios.proxy import Proxy

NETWORKS = Path(__file__).with_name("networks")


def configurations(scenario: str) -> dict[str, str]:
    return {f.parent.name: f.read_text() for f in sorted((NETWORKS / scenario).glob("*/xfer.toml"))}


def wait_until(condition: Callable[[], object], seconds: float = 90, pause_s: float = 0.01) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"it did not happen within {seconds} s")
        time.sleep(pause_s)


class Network:
    """Owns the homes, processes and proxies of a set of nodes, and kills them on exit."""

    def __init__(self, root: Path, texts: dict[str, str], **options: Any) -> None:
        self.root, self.texts = root, dict(texts)
        self.nodes = {name: Node(root / name, **options) for name in texts}
        self.keys = self.create_homes()
        self._ports: dict[str, int] = {}
        self._proxies: dict[tuple[str, str], Proxy] = {}
        self.processes: dict[str, subprocess.Popen[str]] = {}
        for name, text in texts.items():
            self.configure(name, text)

    def create_homes(self) -> dict[str, str]:
        """Return each node's public key."""
        inits = {name: node.start("init", name) for name, node in self.nodes.items()}
        return {name: init.communicate()[0].strip() for name, init in inits.items()}

    def configure(self, name: str, text: str) -> None:
        def port(match: re.Match[str]) -> str:
            proxy = self._proxies.get((name, match[1]))
            return f"127.0.0.1:{proxy.port if proxy else self._port(match[1])}"

        self.texts[name] = text
        text = re.sub(r"KEY OF ([\w.-]+)", lambda match: self.keys[match[1]], text)
        (self.root / name / "xfer.toml").write_text(re.sub(r"127\.0\.0\.1:(70\d\d)", port, text))
        for directory in re.findall(r'\[\[watch\]\]\ndir = "(.*)"', text):
            (self.root / name / directory).mkdir(parents=True, exist_ok=True)

    def proxy(self, dialler: str, port: int, bytes_per_s: float | None = None) -> Proxy:
        """Put a proxy on the link that a node dials. Call it before that node starts."""
        proxy = self._proxies[dialler, str(port)] = Proxy(self._port(str(port)), bytes_per_s)
        self.configure(dialler, self.texts[dialler])
        return proxy

    def start(self, *names: str) -> None:
        """Start these nodes, or all of them, and wait until they are running."""
        runs = {name: self.said(name).count(" is running") for name in names or self.nodes}
        for name in runs:
            self.launch(name)
        for name, before in runs.items():
            while self.said(name).count(" is running") == before:
                if self.processes[name].poll() is not None:
                    raise RuntimeError(f"{name} did not start: {self.said(name)}")
                time.sleep(0.01)

    def launch(self, name: str) -> None:
        """Start a node without waiting for it."""
        with (self.root / f"{name}.stderr").open("a") as errors:
            self.processes[name] = self.nodes[name].start("run", stdout=errors, stderr=errors)

    def stop(self, name: str, how: signal.Signals = signal.SIGTERM) -> int:
        process = self.processes.pop(name)
        process.send_signal(how)
        return process.wait()

    def said(self, name: str) -> str:
        """Return all that the node has printed, over all its runs."""
        file = self.root / f"{name}.stderr"
        return file.read_text() if file.exists() else ""

    def files(self, directory: str) -> list[Path]:
        """List the files under a directory such as `archive/in`, leaving out staged ones."""
        found = []
        for parent, directories, names in os.walk(self.root / directory):
            links = [name for name in directories if os.path.islink(f"{parent}/{name}")]
            directories[:] = set(directories) - {".xfer"}
            found += [Path(parent, name) for name in names + links]
        return sorted(found)

    def queued(self) -> list[Path]:
        return sorted(self.root.glob("*/queue/*/*.jar"))

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.processes):
            self.stop(name, signal.SIGKILL)
        for proxy in self._proxies.values():
            proxy.close()

    def _port(self, written: str) -> int:
        if written not in self._ports:
            self._ports[written] = free_port()
        return self._ports[written]
