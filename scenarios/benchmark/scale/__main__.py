"""Measure xfer at scale, and exit 1 if it misses a target. With no CASES, all of them run.

Needs 10 GiB and 2.2 million inodes free in the work directory, and 12 GiB of memory.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import click

from scenarios.benchmark.measuring import remove
from scenarios.benchmark.scale import crowd, files, history, rest

# The cases that leave a million files to delete come last: that slows the making of new ones.
CASES: dict[str, Callable[[Path, float], bool]] = {
    "sends": history.sends,
    "senders": crowd.senders,
    "idle": rest.idle,
    "restart": history.restart,
    "tree": files.tree,
    "flat": files.flat,
}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--size", default=1.0, help="Multiplies every count: 0.1 gives a quick look.")
@click.option("--work", type=Path, help="A directory on the disk to measure.")
def main(cases: tuple[str, ...], size: float, work: Path | None) -> None:
    is_met = True
    print("| Case | Measured | Target |\n|---|---|---|", flush=True)
    for name in cases or CASES:
        directory = Path(tempfile.mkdtemp(prefix="xfer-scale-", dir=work))
        try:
            is_met &= CASES[name](directory, size)
        finally:
            remove(directory)
    sys.exit(0 if is_met else "A target was missed.")


if __name__ == "__main__":
    main()
