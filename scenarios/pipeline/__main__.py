"""Run four modules that read two series and write four, with real processes on loopback.

The session is rolled back at each module in turn, each time in another way, and then commits. Its
units are archived through a relay, expire, and are read back. The catalog is a new SQLite file,
or the empty PostgreSQL database that XFER_CATALOG names.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import click

import xfer.catalog
from scenarios.demo import show
from scenarios.network import Network, configurations, wait_until
from scenarios.nodes import XFER
from scenarios.pipeline import module

RECORDS, UNIT_SIZE = 100, 90
MODULES = {  # The series that each module writes, and the one that it reads.
    "lev1.v": "lev0.cam1",
    "lev1.v_quick": "lev0.cam1",
    "lev1.m": "lev0.cam2",
    "lev1.m_quick": "lev0.cam2",
}
ARCHIVED = ("lev1.v", "lev1.m")
SERIES = """
Seriesname: {name}
Unitsize: {size}
Archive: {archive}
Tapegroup: 1
Retention: {days}
StagingRetention: 2
PrimeKeys: FSN
Keyword: FSN, int, variable, record, 0, %d, none, "Frame number"
Data: image, variable, char, 0, none, generic, "The frame"
"""


def frame(series: str, number: int) -> bytes:
    return f"{series} frame {number}\n".encode() * 50


def require(condition: object, promise: str) -> None:
    if not condition:
        sys.exit(f"The scenario failed. This does not hold: {promise}")
    print(promise, flush=True)


class Pipeline:
    def __init__(self, network: Network) -> None:
        self._network, self._home = network, network.root / "summit"
        self._commands = [
            shlex.join([sys.executable, module.__file__, source, target])
            for target, source in MODULES.items()
        ]

    def set_up(self) -> None:
        (frames := self._network.root / "frames").mkdir()
        with xfer.catalog.open(self._home) as catalog:
            for name in dict.fromkeys([*MODULES.values(), *MODULES]):
                policy = (
                    {"archive": 1, "days": 0} if name in ARCHIVED else {"archive": 0, "days": 9}
                )
                catalog.define(SERIES.format(name=name, size=UNIT_SIZE, **policy))
            for name in dict.fromkeys(MODULES.values()):
                files = {number: frames / f"{name}-{number}.dat" for number in range(RECORDS)}
                for number, file in files.items():
                    file.write_bytes(frame(name, number))
                new = (xfer.catalog.New({"FSN": n}, {"image": file}) for n, file in files.items())
                catalog.add_many(name, new)

    def roll_back(self, at: int, how: str | signal.Signals) -> None:
        """Fail module `at`. `how` is a command that it runs after writing, or a signal for the
        master.
        """
        before, commands = self._stored(), list(self._commands)
        commands[at] += f"; {how}" if isinstance(how, str) else "; echo written; sleep 600"
        name = how if isinstance(how, str) else f"{how.name} to the master"
        print(f"\nModule {at + 1} writes its records, and then: {name}", flush=True)
        with self._network.nodes["summit"].start("session", *commands, stderr=None) as master:
            assert master.stdout is not None
            if not isinstance(how, str):
                master.stdout.readline()
                require(not self._count(), "Meanwhile, nobody else sees any record.")
                master.send_signal(how)
            # This returns when the last process that holds the pipe has ended.
            master.stdout.read()
        is_clean = master.returncode and not self._count() and self._stored() == before
        require(is_clean, "No record, no file and no module is left.")

    def commit(self) -> list[Path]:
        """Run the session to its commit, and return the units that wait for the archive."""
        show(
            self._network,
            "summit",
            "session",
            *self._commands,
            f"{shlex.quote(XFER)} session --units",
        )
        require(self._count() == 4 * RECORDS, f"All {4 * RECORDS} records are committed.")
        waiting = [unit for unit in self._units() if unit["waiting_for"] == ["archive"]]
        require(
            len(waiting) == 4 and all(unit["online"] for unit in waiting),
            "The archive is down. Four units are past their retention, but stay until it has them.",
        )
        return [Path(str(unit["path"])) for unit in waiting]

    def archive(self, places: list[Path]) -> None:
        print("\nThe archive comes up.", flush=True)
        self._network.start("archive")
        wait_until(lambda: not any(place.exists() for place in places))
        show(self._network, "summit", "storage", "list")
        held = self._network.files("archive/in")
        require(len(held) == 2 * RECORDS, "It holds just what was committed, and that has expired.")

    def read_back(self) -> None:
        print(flush=True)
        with xfer.catalog.open(self._home) as catalog:
            for target, source in MODULES.items():
                found = list(map(module.image_of, catalog.query(f"{target}[]")))
                made = [module.calibrated(frame(source, n), target) for n in range(RECORDS)]
                require(found == made, f"All {RECORDS} files of {target} read back unchanged.")

    def _count(self) -> int:
        with xfer.catalog.open(self._home) as catalog:
            return sum(1 for name in MODULES for _ in catalog.query(f"{name}[]"))

    def _stored(self) -> list[Path]:
        return sorted(self._home.glob("units/**/S*/*"))

    def _units(self) -> list[dict[str, object]]:
        listed = self._network.nodes["summit"].run("storage", "list", "--json", stderr=None)
        if listed.returncode:
            raise subprocess.CalledProcessError(listed.returncode, listed.args)
        return list(json.loads(listed.stdout))


@click.command(help=__doc__)
def main() -> None:
    with (
        tempfile.TemporaryDirectory(prefix="xfer-pipeline-") as scratch,
        Network(Path(scratch), configurations("../pipeline/network")) as network,
    ):
        if url := os.environ.get("XFER_CATALOG"):
            network.configure("summit", f"catalog = {json.dumps(url)}\n{network.texts['summit']}")
        os.environ["TMPDIR"] = scratch  # Modules that are killed leave temporary files behind.
        pipeline = Pipeline(network)
        pipeline.set_up()
        abort = f"{shlex.quote(XFER)} session --abort 'a bad frame'"
        ways: list[str | signal.Signals] = ["exit 3", abort, signal.SIGINT, signal.SIGKILL]
        for at, how in enumerate(ways):
            pipeline.roll_back(at, how)
        network.start("summit", "base")
        pipeline.archive(pipeline.commit())
        pipeline.read_back()


main()
