"""Check a soak's result from what was written and what is on the disks, without xfer's code."""

import hashlib
import os
import re
from collections import Counter
from pathlib import Path

from scenarios.network import Network
from scenarios.soak.layout import NODES, SINKS, WATCHED, inbox_of

Version = tuple[str, bytes]  # A name, and the SHA-256 of its content.


class Oracle:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._written: set[Version] = set()
        self._newest: dict[str, Version] = {}
        # Versions that the producer overwrote, which need not arrive.
        self._overwritten: set[Version] = set()
        self._taken: dict[str, Counter[Version]] = {sink: Counter() for sink in SINKS}

    def wrote(self, name: str, content: bytes, overwrites: bool) -> None:
        if overwrites:
            self._overwritten.add(self._newest[name])
        self._newest[name] = version = (name, hashlib.sha256(content).digest())
        self._written.add(version)

    def took(self, sink: str, name: str, file: Path) -> None:
        self._taken[sink][_version(name, file)] += 1

    def leftovers(self) -> list[Path]:
        """List what should be gone in the end: originals, queued jars, staged files and drafts."""
        root, found = self._network.root, self._network.files(WATCHED)
        for sink in SINKS:
            found += (root / inbox_of(sink)).glob(".xfer/*/*")
        for node in NODES:
            found += self._network.files(f"{node}/queue")
            for parent, _, names in os.walk(root / node):
                found += [Path(parent, n) for n in names if n.endswith((".draft", ".jar"))]
        return sorted(set(found))

    def faults(self) -> list[str]:
        """List everything that is wrong. Call this once the nodes have stopped."""
        root = self._network.root
        faults = [fault for sink in SINKS for fault in self._faults_at(sink)]
        faults += [f"left behind: {file.relative_to(root)}" for file in self.leftovers()]
        crashed = [node for node in NODES if "Traceback" in self._network.said(node)]
        return faults + [f"traceback: {node}" for node in crashed]

    def _faults_at(self, sink: str) -> list[str]:
        inbox = self._network.root / inbox_of(sink)
        names = [str(file.relative_to(inbox)) for file in self._network.files(inbox_of(sink))]
        held = {name: _version(name, inbox / name) for name in names}
        arrived = self._taken[sink] + Counter(held.values())
        newest = set(self._newest.values())
        wrong = {
            "lost": self._written - self._overwritten - set(arrived),
            "doubled": {version for version, count in arrived.items() if count > 1},
            "never written": set(arrived) - self._written,
            "displaced by an older version": {
                version
                for name, version in held.items()
                if version in newest and name != version[0]
            },
        }
        return [f"{how}: {n} at {sink}" for how, which in wrong.items() for n, _ in sorted(which)]


def _version(name: str, file: Path) -> Version:
    """Identify a delivered file's version. An older version may be kept as `NAME.~N~`."""
    with file.open("rb") as opened:
        return re.sub(r"(\.~\d+~)+$", "", name), hashlib.file_digest(opened, "sha256").digest()
