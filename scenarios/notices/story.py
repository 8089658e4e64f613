"""Play a provider's deliveries to a watch with `notice`, with real processes on loopback."""

import gzip
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from scenarios.demo import show
from scenarios.network import Network, wait_until
from scenarios.notices.kill_at_step import SINK_STEPS, STEPS

SUMMIT = """
name = "summit"

[peers.archive]
key = "KEY OF archive"
address = "127.0.0.1:7001"

[[watch]]
dir = "out"
to = ["archive"]
notice = ["PNM_*.txt", "*.PDR"]
settle = "0s"
after = "delete"
"""
ARCHIVE = """
name = "archive"
listen = "127.0.0.1:7001"

[peers.summit]
key = "KEY OF summit"

[[inbox]]
dir = "in"
from = ["summit"]
"""


def pdr(files: dict[str, int]) -> str:
    """Return a Product Delivery Record for files of these sizes."""
    specs = "".join(
        f"OBJECT = FILE_SPEC;\nDIRECTORY_ID = /out;\nFILE_ID = {name};\nFILE_TYPE = SCIENCE;\n"
        f"FILE_SIZE = {size};\nEND_OBJECT = FILE_SPEC;\n"
        for name, size in files.items()
    )
    return (
        f"ORIGINATING_SYSTEM = SITE_A;\nTOTAL_FILE_COUNT = {len(files)};\n"
        f"OBJECT = FILE_GROUP;\nDATA_TYPE = FOF;\n{specs}END_OBJECT = FILE_GROUP;\n"
    )


class Story:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._out, self._inbox = network.root / "summit/out", network.root / "archive/in"

    def play(self) -> None:
        self._network.start()
        self._good()
        self._bad()
        self._duplicate()
        show(self._network, "summit", "status")
        self._network.stop("summit")
        for step in STEPS:
            self._killed(step)
        self._unzipped()
        print("\nEvery delivery was taken whole or not at all, and none twice.")

    def _good(self) -> None:
        self._drop("PNM_1.txt", {"T1.mrg-gz": b"first", "T2.mrg-gz": b"second"})
        self._until("a good notice is done, and its files are delivered", "PNM_1.txt_done")
        self._await_delivery("PNM_1.txt", {"T1.mrg-gz": b"first", "T2.mrg-gz": b"second"})
        show(self._network, "summit", "trace", "PNM_1.txt")

    def _bad(self) -> None:
        self._drop("PNM_2.txt", {"T3.mrg-gz": b"third"}, "T3.mrg-gz\nT4.mrg-gz\n")
        self._until("a notice that lists a missing file is bad", "PNM_2.txt_bad")
        show(self._network, "summit", "trace", "T4.mrg-gz")
        self._drop("PNM_3.txt", {}, "T3.mrg-gz\n../xfer.toml\n")
        self._until("so is a malformed one", "PNM_3.txt_bad")

    def _duplicate(self) -> None:
        files = {"T1.mrg-gz": b"first, corrected", "T5.mrg-gz": b"fifth"}
        self._drop("PNM_4.txt", files)
        self._until("a notice that lists a file again is a duplicate", "PNM_4.txt_duplicate")
        show(self._network, "summit", "trace", "PNM_4.txt")
        for name in ("T3.mrg-gz", "T5.mrg-gz"):
            stayed = (self._out / name).exists() and not (self._inbox / name).exists()
            _expect(stayed, f"{name} has moved")
        show(self._network, "summit", "shove", self._out / "PNM_4.txt_duplicate")
        self._until("a shove forces it through", "PNM_4.txt_done")
        self._await_delivery("PNM_4.txt", files)

    def _killed(self, step: str) -> None:
        notice, files = f"{step}.PDR", {f"{step}{n}.mrg-gz": os.urandom(9) for n in range(2)}
        self._drop(notice, files, pdr({name: len(_zip(data)) for name, data in files.items()}))
        reply = self._out / f"{step}.PAN"
        self._run_until_killed("summit", step)
        left = sorted(path.name for path in self._out.glob(f"{step}*"))
        if was_answered := reply.exists():
            # Remove the reply as a provider does, so that a second one would be noticed.
            reply.unlink()
        self._network.start("summit")
        self._await_delivery(notice, files)
        wait_until(self._logged(" finished ", f" path={notice} "))
        self._network.stop("summit")
        _expect(was_answered or "SUCCESSFUL" in reply.read_text(), f"{reply.name} is no success")
        expected = [f"{notice}_done"] if was_answered else [reply.name, f"{notice}_done"]
        found = sorted(path.name for path in self._out.glob(f"{step}*"))
        _expect(found == expected, f"after a kill once {step}, summit holds {found}")
        _expect(not list(self._inbox.glob(f"{step}*~")), "a file was delivered twice")
        print(f"* killed once {step}, it left {', '.join(left)}; the next start finished it")

    def _unzipped(self) -> None:
        network, archive = self._network, self._network.nodes["archive"]
        network.stop("archive")
        network.configure("archive", f'{ARCHIVE}stages = ["gunzip"]\n')
        self._drop("PNM_5.txt", {"T6.mrg-gz": b"sixth"})
        network.start("summit")
        for step, status in zip(SINK_STEPS, ("", "waiting", "processing"), strict=True):
            self._run_until_killed("archive", step)
            found = json.loads(archive.run("stages", "--json").stdout)
            first = found[0]["status"] if found else ""
            _expect(first == status, f"after a kill once {step}, gunzip is {first!r}")
            print(f"* archive was killed once {step}, and gunzip is {status or 'not reached'}")
        network.start("archive")
        wait_until(lambda: archive.run("stages", "--check").returncode == 0)
        _expect((self._inbox / "T6.mrg").read_bytes() == b"sixth", "T6.mrg differs")
        _expect(not list(self._inbox.glob("T6*~")), "a file was unzipped twice")
        show(network, "archive", "stages")

    def _run_until_killed(self, node: str, step: str) -> None:
        home = str(self._network.root / node)
        command = [
            sys.executable,
            "-m",
            "scenarios.notices.kill_at_step",
            step,
            "--home",
            home,
            "run",
        ]
        died = subprocess.run(command, capture_output=True, text=True, timeout=90)
        _expect(died.returncode == -signal.SIGKILL, f"{node} was not killed: {died.stderr}")

    def _drop(self, notice: str, files: dict[str, bytes], text: str = "") -> None:
        for name, content in files.items():
            (self._out / name).write_bytes(_zip(content))
        (draft := self._out / "draft").write_text(text or "".join(f"{name}\n" for name in files))
        draft.rename(self._out / notice)

    def _until(self, moral: str, name: str) -> None:
        wait_until((self._out / name).exists)
        print(f"\n* {moral}: {name}", flush=True)

    def _await_delivery(self, notice: str, files: dict[str, bytes]) -> None:
        wait_until((self._inbox / notice).exists)
        for name, content in files.items():
            _expect((self._inbox / name).read_bytes() == _zip(content), f"{name} differs")
        wait_until(lambda: not any((self._out / name).exists() for name in files))
        wait_until(lambda: not list(self._out.glob(".xfer-deleting-*")))

    def _logged(self, *texts: str) -> Callable[[], bool]:
        log = self._network.root / "summit/log"
        return lambda: any(
            all(text in line for text in texts)
            for file in log.rglob("*.log")
            for line in file.read_text().splitlines()
        )


def _zip(content: bytes) -> bytes:
    return gzip.compress(content, mtime=0)


def _expect(is_so: bool, otherwise: str) -> None:
    if not is_so:
        sys.exit(f"The scenario failed: {otherwise}.")


def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="xfer-notices-") as scratch,
        Network(Path(scratch), {"summit": SUMMIT, "archive": ARCHIVE}) as network,
    ):
        Story(network).play()
