"""Run the seeds from FIRST to LAST, and name each that fails. With FIRST alone, log that run."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from msgspec import structs

from scenarios.simulation import seeds
from scenarios.simulation.bugs import BUGS
from scenarios.simulation.faults import KINDS
from scenarios.simulation.seeds import Outcome, Setup


@click.command(help=__doc__)
@click.argument("first", type=int)
@click.argument("last", type=int, required=False)
@click.option("--nodes", type=click.IntRange(2, 12), help="Networks of only this size.")
@click.option("--fault", "faults", type=click.Choice(KINDS), multiple=True, help="Only these.")
@click.option("--every-point", is_flag=True, help="Each --fault alone, before each call in turn.")
@click.option("--atomic", is_flag=True, help="Every origin ships atomic sets.")
@click.option("--unseen", is_flag=True, help="No origin can see who writes its files.")
@click.option("--bug", type=click.Choice(list(BUGS)), help="Run until this bug is caught.")
@click.option("--keep", type=Path, help="Copy the files of one seed's machines here.")
@click.option("--jobs", default=os.cpu_count(), help="Processes to use.")
def main(
    first: int,
    last: int | None,
    nodes: int | None,
    faults: tuple[str, ...],
    every_point: bool,
    atomic: bool,
    unseen: bool,
    bug: str | None,
    keep: Path | None,
    jobs: int,
) -> None:
    if bug:
        nodes, faults = nodes or BUGS[bug].nodes, faults or BUGS[bug].faults
        atomic |= BUGS[bug].atomic
        unseen |= BUGS[bug].unseen
    if every_point and not (nodes and faults):
        raise click.UsageError("--every-point needs --nodes and --fault.")
    numbers = [*range(first, (first if last is None else last) + 1)]
    if bug:
        numbers.sort(key=lambda number: number != BUGS[bug].seed)
    common = Setup(
        first, nodes or 0, faults, bug or "", keeps_files=bool(keep), atomic=atomic, unseen=unseen
    )
    setups = [structs.replace(common, seed=number) for number in numbers]
    stride = BUGS[bug].stride if bug else 0
    at_points = (each for setup in setups for each in seeds.run_at_every_point(setup, stride or 1))
    if every_point:
        is_good = _sum_up(at_points)
    elif last is None:
        is_good = _tell(seeds.run(setups[0]), keep)
    elif bug:
        outcomes = at_points if stride else map(seeds.run, setups)
        is_good = _catch(BUGS[bug].verdict, outcomes)
    else:
        with ProcessPoolExecutor(jobs) as pool:
            is_good = _sum_up(pool.map(seeds.run, setups))
    sys.exit(not is_good)


def _tell(outcome: Outcome, keep: Path | None) -> bool:
    for path, data in outcome.files.items():
        file = Path(keep or ".", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    click.echo("\n".join([*outcome.story, outcome.failure or "Every promise was kept."]))
    return not outcome.failure


def _catch(verdict: str, outcomes: Iterable[Outcome]) -> bool:
    caught = next((each for each in outcomes if re.search(verdict, each.failure)), None)
    click.echo(f"Caught by {_describe(caught)}" if caught else "It was not caught.")
    return caught is not None


def _sum_up(outcomes: Iterable[Outcome]) -> bool:
    tally: Counter[str] = Counter()
    kept = broken = 0
    for outcome in outcomes:
        tally += outcome.tally
        kept, broken = kept + (not outcome.failure), broken + bool(outcome.failure)
        if outcome.failure:
            click.echo(_describe(outcome))
    click.echo(", ".join(f"{kind}: {count:,}" for kind, count in sorted(tally.items())))
    click.echo(f"{kept:,} runs kept every promise, and {broken:,} did not.")
    return kept > 0 and not broken


def _describe(outcome: Outcome) -> str:
    setup = outcome.setup
    point = " ({} at node {}, call {})".format(*setup.faults, *setup.point) if setup.point else ""
    return f"seed {setup.seed}{point}: {outcome.failure.splitlines()[-1]}"


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":
        # Otherwise sets of names would iterate in a different order in each run.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    main()
