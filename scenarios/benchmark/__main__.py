"""Time xfer, and exit 1 if it misses a target. With no CASES, all of them run: about 12 minutes.

Needs rsync, ssh and sshd, and 25 GiB free in the work directory.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

from scenarios.benchmark import catalog_insert, direct, standing

Cases = dict[str, Callable[[Path, int], bool]]

RACES: Cases = {
    **{name: shape.run for name, shape in direct.SHAPES.items()},
    "relay": standing.relay,
}
FIGURES: Cases = {
    "memory": direct.memory,
    "resume": direct.resume,
    "latency": standing.latency,
    "routes": standing.routes,
    "urgent": standing.urgent,
    "flapping": standing.flapping,
    "inserts": catalog_insert.inserts,
}
TABLES = {
    "| Seconds: median (range) | xfer | rsync, sync | cp, sync | rsync / xfer | Target |": RACES,
    "| Case | Measured | Target |": FIGURES,
}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice([*RACES, *FIGURES]))
@click.option("--rounds", default=7, show_default=True)
@click.option("--work", type=Path, help="A directory on the disk to measure.")
def main(cases: tuple[str, ...], rounds: int, work: Path | None) -> None:
    is_met = True
    # One clean-up at the end, since deleting many files slows the making of new ones.
    with tempfile.TemporaryDirectory(prefix="xfer-bench-", dir=work) as scratch:
        for heading, table in TABLES.items():
            chosen = [name for name in table if name in cases or not cases]
            if chosen:
                print(f"\n{heading}\n{'|---' * (heading.count('|') - 1)}|")
            for name in chosen:
                (directory := Path(scratch, name)).mkdir()
                is_met &= table[name](directory, rounds)
                for file in directory.rglob("*"):
                    if file.lstat().st_size > 1 << 20:
                        file.unlink()
    sys.exit(0 if is_met else "A target was missed.")


main()
