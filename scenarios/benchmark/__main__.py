"""Time xfer beside its peers, and exit 1 if it misses a target. With no CASES, all of them run.

`inserts`, which times the catalog and needs PostgreSQL, runs only if it is named.

Needs root, rsync, ssh, sshd, rclone, NNCP, ip, and 35 GiB free in the work directory.
"""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from scenarios.benchmark import datasets, standing_nodes, startup_and_resume
from scenarios.benchmark.common import HEADING, Row, delete_large, scratch_in
from scenarios.benchmark.comparisons import Comparison, either, faster, smaller, within
from scenarios.benchmark.tools import OURS, TOOLS

_PEERS = ("rsync", "fsync", "tar", "rclone")
_WAYS_IN = [within(way, 1.2, "send") for way in ("watch", "notice", "api")]
_FAR = ", 100 ms round trip"

CASES: dict[str, Comparison | Callable[[Path, int, float], Row]] = {
    "help": startup_and_resume.start_up,
    "tiny": Comparison("one byte", [faster("send", 1, "rsync")], "beside api ssh tar", pace=3),
    "large": Comparison(
        "one file of 1.1 GB",
        [faster("send", 2.3, *_PEERS), *_WAYS_IN, within("split", 1.4, "beside")],
        "ssh carry cp",
    ),
    "relay": Comparison(
        "one file of 1.1 GB", [faster("relay", 2.2, "twice"), faster("relay", 6, "nncp")]
    ),
    "medium": Comparison("220 files of 1 to 9 MiB", [faster("send", 2.3, *_PEERS)], "cp"),
    "small": Comparison(
        "25,000 small files",
        [faster("send", 1, *_PEERS), faster("send", 6, "fsync"), *_WAYS_IN],
        "beside ssh carry cp",
    ),
    "far": Comparison(
        "one file of 500 MB",
        [either(faster("send", 4, "rsync"), faster("send", 0.8, "tcp"))],
        note=_FAR,
        slow="rsync",
        round_trip_s=0.1,
    ),
    "far-small": Comparison(
        "5,000 small files", [faster("send", 1, "rsync")], note=_FAR, round_trip_s=0.1
    ),
    "again": Comparison(
        "100,000 tiny files", [within("send", 1.5, "rsync")], note=", unchanged", is_again=True
    ),
    "mixed": Comparison("1,500 files of 0 to 64 MiB", [], "send rsync fsync tar rclone cp"),
    "library": Comparison("Python's standard library", [], "send rsync fsync tar rclone cp"),
    "memory": Comparison("one file of 10 GiB", [smaller("send", 300)], "rsync tar", pace=0),
    "resume": startup_and_resume.resume,
    "latency": standing_nodes.latency,
    "routes": standing_nodes.routes,
    "urgent": standing_nodes.urgent,
    "flapping": standing_nodes.flapping,
}


def _rows(names: list[str], work: Path, rounds: int, size: float, tools: set[str]) -> Iterator[Row]:
    sources: dict[str, Path] = {}
    with ProcessPoolExecutor(1) as pool:
        # This case waits for minutes on a slow link and uses almost no CPU, so it runs alongside
        # the others.
        if "flapping" in names:
            flapping = pool.submit(standing_nodes.flapping, work / "flapping", rounds, size)
        for number, name in enumerate(names):
            (directory := work / name).mkdir(exist_ok=True)
            if isinstance(case := CASES[name], Comparison):
                if case.shape not in sources:
                    sources[case.shape] = work / f"source-{name}/data"
                    datasets.make(case.shape, sources[case.shape], size)
                yield from case.run(directory, sources[case.shape], rounds, tools)
                later = (CASES[other] for other in names[number + 1 :])
                if not any(
                    isinstance(each, Comparison) and each.shape == case.shape for each in later
                ):
                    delete_large(sources[case.shape])
            else:
                yield flapping.result() if name == "flapping" else case(directory, rounds, size)
                delete_large(directory)


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice([*CASES, "inserts"]))
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True)
@click.option(
    "--size",
    default=1.0,
    type=click.FloatRange(0, min_open=True),
    help="Multiplies the data: 0.1 gives a quick look.",
)
@click.option("--alone", is_flag=True, help="Time xfer without its peers.")
@click.option("--tool", multiple=True, type=click.Choice(list(TOOLS)), help="Time only these.")
@click.option("--work", type=Path, help="A directory on the disk to measure.")
def main(
    cases: tuple[str, ...],
    rounds: int,
    size: float,
    alone: bool,
    tool: tuple[str, ...],
    work: Path | None,
) -> None:
    names = [name for name in CASES if name in cases or not cases]
    tools, missed = set(tool or (OURS if alone else TOOLS)), 0
    if size != 1:
        print(f"The data is {size} times what each case says.\n")
    if names:
        print(HEADING, flush=True)
    # Clean up only at the end, since deleting many files slows the creation of new ones.
    with scratch_in(work) as scratch:
        for row in _rows(names, scratch, rounds, size, tools):
            print(row, flush=True)
            missed += not row.is_met
        if "inserts" in cases:
            from scenarios.benchmark.catalog_insert import inserts  # Needs the catalog's extra.

            print("\n| Case | Measured | Target |\n|---|---|---|")
            missed += not inserts(scratch, rounds)
        print(f"Targets missed: {missed}. Cleaning up.", file=sys.stderr)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
