"""Measure xfer at scale, and exit 1 if it misses a target. With no CASES, all of them run.

Needs 12 GiB of disk and 16 GiB of memory. As root, each case gets a file system of its own.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from scenarios import disks
from scenarios.benchmark.scale import (
    idle_watch,
    large_notice,
    long_history,
    many_files,
    many_senders,
    trace_and_status,
)

_DISK_BYTES = 48 << 30  # The image is sparse. It is this large only to have enough inodes.

CASES: dict[str, Callable[[Path, float], bool]] = {
    "sends": long_history.sends,
    "senders": many_senders.senders,
    "idle": idle_watch.idle,
    "restart": long_history.restart,
    "ask": trace_and_status.ask,
    "notice": large_notice.notice,
    "tree": many_files.tree,
    "flat": many_files.flat,
}


@contextmanager
def _scratch(work: Path | None) -> Iterator[Path]:
    """Use a new file system if possible, since deleting two million files can take 20 minutes."""
    with tempfile.TemporaryDirectory(prefix="xfer-scale-", dir=work) as name, ExitStack() as stack:
        if work is None and (kind := disks.mount(Path(name), _DISK_BYTES)):
            stack.callback(disks.unmount, Path(name))
            if kind != "ext4":
                print(f"Measured on {kind}. Name a directory on a disk with --work.")
            # Without direct I/O, every page would be cached twice.
            disks.succeeds("sh", "-c", 'losetup --direct-io=on "$(findmnt -no SOURCE "$0")"', name)
        yield Path(name)


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--size", default=1.0, help="Multiplies every count: 0.1 gives a quick look.")
@click.option("--work", type=Path, help="A directory on the disk to measure.")
def main(cases: tuple[str, ...], size: float, work: Path | None) -> None:
    is_met = True
    print("| Case | Measured | Target |\n|---|---|---|", flush=True)
    for name in cases or CASES:
        with _scratch(work) as directory:
            is_met &= CASES[name](directory, size)
    sys.exit(0 if is_met else "A target was missed.")


if __name__ == "__main__":
    main()
