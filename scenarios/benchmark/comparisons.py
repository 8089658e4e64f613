"""Compare tools: they take turns to copy one data set, and the results are held against targets."""

import stat
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple

from scenarios.benchmark.common import Row, check, delete_large, find_program, spread
from scenarios.benchmark.cost_meter import Cost, children
from scenarios.benchmark.delayed_link import FAR, NEAR, DelayedLink
from scenarios.benchmark.tools import TOOLS, Rig, Tool
from scenarios.nodes import describe

Medians = dict[str, Cost]


class Target(NamedTuple):
    """A performance target, judged from the tools' median costs."""

    text: str
    tools: list[str]  # The tool that is judged comes first.
    judge: Callable[[Medians], tuple[str, bool]]


def faster(tool: str, times: float, *peers: str) -> Target:
    """Require the tool to be `times` as fast as the fastest of the peers."""

    def judge(costs: Medians) -> tuple[str, bool]:
        best = min(peers, key=lambda peer: costs[peer].seconds)
        ratio = costs[best].seconds / costs[tool].seconds
        return f"{ratio:.2f}x the speed of {TOOLS[best].title}", ratio >= times

    whom = "the fastest peer" if peers[1:] else TOOLS[peers[0]].title
    return Target(
        f"{times}x {whom}" if times != 1 else f"faster than {whom}", [tool, *peers], judge
    )


def within(tool: str, times: float, other: str) -> Target:
    def judge(costs: Medians) -> tuple[str, bool]:
        ratio = costs[tool].seconds / costs[other].seconds
        return f"{ratio:.2f}x the time of {TOOLS[other].title}", ratio <= times

    return Target(f"within {times}x", [tool, other], judge)


def either(first: Target, second: Target) -> Target:
    def judge(costs: Medians) -> tuple[str, bool]:
        results = [first.judge(costs), second.judge(costs)]
        return "; ".join(figure for figure, _ in results), any(is_met for _, is_met in results)

    return Target(f"{first.text}, or {second.text}", first.tools + second.tools, judge)


def smaller(tool: str, mib: int) -> Target:
    def judge(costs: Medians) -> tuple[str, bool]:
        return f"{costs[tool].peak_mib:.0f} MiB", costs[tool].peak_mib < mib

    return Target(f"under {mib} MiB at each end", [tool], judge)


class Comparison(NamedTuple):
    """One comparison of tools on one of the shapes in `datasets.py`."""

    shape: str
    targets: list[Target]
    also: str = ""  # Tools to time although no target names them.
    note: str = ""
    pace: float = 1  # Multiplies the rounds.
    slow: str = ""  # A tool that is slow in this case only, and so runs fewer rounds.
    round_trip_s: float = 0
    # Time repeated copies to a destination that is already up to date.
    is_again: bool = False

    def run(self, work: Path, source: Path, rounds: int, wanted: set[str]) -> Iterator[Row]:
        named = {*self.also.split(), *(name for target in self.targets for name in target.tools)}
        names = [name for name in TOOLS if name in named & wanted]
        title = self.shape + self.note
        absent = {
            name: f"{program} is not installed"
            for name in names
            for program in TOOLS[name].needs.split()
            if not find_program(program)
        }
        with ExitStack() as stack:
            link = None
            try:
                if self.round_trip_s:
                    link = stack.enter_context(DelayedLink(self.round_trip_s))
            except OSError as error:
                absent = dict.fromkeys(names, f"no delayed link, which needs root and ip: {error}")
            present = [name for name in names if name not in absent]
            costs = self._take_turns(work, source, rounds, present, link, stack)
        medians = {}
        for name in names:
            if name in absent:
                yield Row(title, TOOLS[name].title, absent[name])
                continue
            medians[name] = _median(costs[name])
            yield _row(title, TOOLS[name], costs[name])
        for target in self.targets:
            if not set(target.tools) <= wanted:
                continue
            if lacking := [TOOLS[name].title for name in target.tools if name in absent]:
                figure, is_met = f"cannot be judged without {', '.join(lacking)}", False
            else:
                figure, is_met = target.judge(medians)
            yield Row(
                title, TOOLS[target.tools[0]].title, figure, target=target.text, is_met=is_met
            )

    def _take_turns(
        self,
        work: Path,
        source: Path,
        rounds: int,
        names: list[str],
        link: DelayedLink | None,
        stack: ExitStack,
    ) -> dict[str, list[Cost]]:
        files = [file.relative_to(source.parent) for file in source.rglob("*") if file.is_file()]
        size = sum((source.parent / file).stat().st_size for file in files)
        rigs, copies, expected = {}, {}, describe(source)
        for name in names:
            rig = rigs[name] = Rig(work / name, source, files, size, link, stack)
            rig.inbox.mkdir(parents=True)
            before = children()
            with link.at(FAR) if link else nullcontext():
                copies[name] = TOOLS[name].start(rig)
            rig.servers = children() - before
        rounds = max(1, int(rounds * self.pace))
        for turn in range(rounds + self.is_again):
            first = turn * len(names) // rounds % max(1, len(names))
            for name in names[first:] + names[:first]:
                tool, rig = TOOLS[name], rigs[name]
                if (tool.is_slow or name == self.slow) and turn >= max(1, rounds // 3):
                    continue
                (into := rig.inbox / f"copy{0 if self.is_again else turn}").mkdir(exist_ok=True)
                if not self.is_again:
                    # Read the source, so that every tool finds it in the page cache.
                    describe(source)
                with link.at(NEAR) if link else nullcontext():
                    copies[name](into)
                if tool.keeps:
                    found = _kept(describe(into / source.name), tool.keeps)
                    check(found == _kept(expected, tool.keeps), f"the copy by {tool.title}")
                if not self.is_again:
                    delete_large(into, rig.work / into.name)
        return {name: rig.costs[self.is_again :] for name, rig in rigs.items()}


def _median(costs: list[Cost]) -> Cost:
    """Return the median times, with the highest peak of memory."""
    seconds, processor_s, peaks = zip(*costs, strict=True)
    return Cost(statistics.median(seconds), statistics.median(processor_s), max(peaks))


def _row(title: str, tool: Tool, costs: list[Cost]) -> Row:
    seconds, processor_s, peak_mib = _median(costs)
    figure = f"{seconds:.2f} s, 1 round"
    if costs[1:]:
        figure = f"{spread([cost.seconds for cost in costs])} s, {len(costs)} rounds"
    if not tool.keeps:  # A baseline that copies no files, and starts no processes.
        return Row(title, tool.title, figure)
    return Row(
        title, tool.title, figure, f"{processor_s:.2f}", f"{peak_mib:.0f}" if peak_mib else ""
    )


def _kept(tree: dict[bytes, tuple[int, bytes, int]], keeps: int) -> dict[bytes, object]:
    """Reduce a tree to what is compared. For a directory that is only its name."""
    return {
        name: stat.S_ISDIR(mode) or (content, mode, mtime)[:keeps]
        for name, (mode, content, mtime) in tree.items()
    }
