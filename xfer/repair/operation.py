"""The base of an audit and a fetch: starting, walking the logged files, asking, and ending."""

import os
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec import Struct, structs

from bus.clock import Clock
from xfer.base.actions import Emit, Report, Work
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import EXPECTED, cause, sentence, show
from xfer.base.times import moment
from xfer.base.worker_lanes import Lane
from xfer.config.model import Config
from xfer.config.watch_filter import through_symlink
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.ledger.fold import Ledger
from xfer.ledger.indexes.shipped_files import Choose, ShippedFile, ShippedFilesIndex
from xfer.ledger.log.damaged_ranges import Gap, LogDamaged, describe
from xfer.ledger.log_mender import LogMender
from xfer.origin.origin import Origin
from xfer.repair.job_and_tally import RepairJob, RepairTally
from xfer.repair.query_client import Answer, QueryClient, Wanted
from xfer.repair.unsent_files import UnsentFile, UnsentFinder

J = TypeVar("J", bound=RepairJob)
Step = Coroutine[Any, None, None]
Reach = Callable[[str], None]  # Dials a sink if need be. Raises if there is no way to it.
_StepsFor = Callable[[list[ShippedFile]], Iterable[Step]]

WINDOW = 4  # Questions, or shipments, under way at once.


class OperationContext(Struct):
    """The parts of the node that an audit or a fetch uses."""

    home: bytes
    config: Config
    ledger: Ledger
    origin: Origin
    asker: QueryClient
    shipped_files: ShippedFilesIndex
    reach: Reach
    report: Callable[[Report], None]  # Tells the command that asked for the operation.
    log_mender: LogMender
    clock: Clock
    emit: Emit


class Operation(Generic[J]):
    """Owns one audit's or fetch's coroutines and tally. A subclass supplies `run`."""

    def __init__(self, job: J, context: OperationContext) -> None:
        typed = (through_symlink(context.config.watches, text, job.cwd) for text in job.patterns)
        job = structs.replace(job, patterns=tuple(typed))
        self.job, self.context, self.report = job, context, context.report
        self.tally, self.runner = RepairTally(), Runner(context.emit)
        self.name = context.ledger.node
        self.topic = context.origin.topic_of((job.sink,))
        # The walk reads the watches and originals, so a hung mount stalls only this operation.
        # The lane also keeps `abandon` from closing the walk in the middle of a step.
        self._lane: Lane = ("fetch", self)
        self.about = ""  # The files' origin, if that is another node.
        self.settled_bytes = 0
        self.reads_log = True
        self.matched: set[int] = set()  # The numbers of the patterns that name some file.
        self._chunks: Generator[list[ShippedFile] | list[UnsentFile], None, None] | None = None
        self._mended_by_s: float | None = None  # The deadline, while waiting for a sound log.
        self._awaits_origin = self._is_ending = False

    async def run(self) -> None:
        raise NotImplementedError

    def is_covered(self, status: os.stat_result, versions: Iterator[ShippedFile]) -> bool:
        """In a worker: whether the walk of the log has dealt with a local file as it is now."""
        raise NotImplementedError

    def on_unsent(self, file: UnsentFile) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        """Start once the part of the log that the operation reads is sound and the origin ready."""

        def checked() -> None:
            self._mended_by_s = self.context.clock.now_s + self.job.timeout_s
            self._await_log()

        self.context.log_mender.check(checked)

    def _await_log(self) -> None:
        mender = self.context.log_mender
        if self._mended_by_s is None or self._is_ending:
            return
        gaps = self._among_needed(mender.gaps())
        is_hopeless = mender.is_stuck() or self.context.clock.now_s > self._mended_by_s
        if mender.trouble and self.reads_log:
            self._fail(f"cannot rely on the log: {mender.trouble}.")
        elif not (gaps or self._awaits_origin):
            self._awaits_origin = True
            self.context.origin.when_recovered(self.start)
        elif gaps := gaps or (mender.gaps() if mender.holds_origin() else []):
            self.tally.trouble = "waiting for a neighbour to mend the log"
            if is_hopeless:
                self._fail(str(LogDamaged(gaps)))

    def _among_needed(self, gaps: list[Gap]) -> list[Gap]:
        """The gaps in the chains of the origin and its sinks. A relay's events are not needed."""
        origin = self.about or self.name
        return [
            gap
            for gap in gaps
            if self.reads_log and gap.chain.topic.origin == origin and gap.chain.topic.sinks
            if gap.chain.author in (origin, *gap.chain.topic.sinks)
        ]

    def _fail(self, text: str) -> None:
        self.tally.is_partial = True
        self.problem(text)
        self.abandon()

    def start(self) -> None:
        self._mended_by_s = None
        if self._is_ending:  # The command went away while the origin was recovering.
            return
        running = self.runner.spawn(self.run())

        def ended() -> None:
            try:
                running.result()
            except EXPECTED as error:
                self._fail(sentence(cause(error)))
            self.abandon()

        running.on_done = partial(self.context.emit, Work("now", ended))

    def abandon(self) -> None:
        """End the operation, whether it has finished or not."""
        if not self._is_ending:
            self._is_ending = True
            self.runner.stop()
            self.context.asker.forget(self)
            close = self._chunks.close if self._chunks else lambda: None
            self.context.emit(Work(self._lane, close, self._on_walk_closed, self._on_walk_closed))

    def _on_walk_closed(self, _: object) -> None:
        self.tally.is_done = True

    def tick(self) -> None:
        asker, questions = self.context.asker, self.context.asker.of(self)
        audits = (question for question in questions if not question.is_fetch)
        self.tally.read_bytes = self.settled_bytes + sum(each.read_bytes for each in audits)
        self.tally.trouble = next(filter(None, map(asker.trouble, questions)), "")
        self._await_log()

    def problem(self, text: str) -> None:
        self.tally.problems += 1
        self.report(Report("problem", text))

    def ask(self, sink: str, asks: str, wanted: Wanted) -> Future[Answer]:
        return self.context.asker.ask(self, sink, asks, self.about, wanted, self.job.timeout_s)

    async def walk(self, sinks: set[str], by_name: bool, choose: Choose, steps: _StepsFor) -> None:
        """Run the steps for each chunk of the chosen files, a few at once.

        Then report the local files that match and were never sent. `sinks` are those whose pruned
        shipments could make the walk incomplete.
        """
        job, context, index = self.job, self.context, self.context.shipped_files
        await self.runner.synced(self.topic)
        ends = dict(context.ledger.positions)

        def chunks() -> Generator[list[ShippedFile] | list[UnsentFile], None, None]:
            with index.opened():
                for _ in index.catch_up_in_steps(ends):
                    yield []
                self.tally.covers_since = index.covers_since(sinks)
                patterns = index.meanings(job.patterns, job.cwd, job.sink)
                finder = UnsentFinder(job, patterns, context.config.watches, context.home)
                yield from index.chunks(patterns, by_name, lambda v: choose(map(finder.note, v)))
                if not self.about:
                    yield from finder.chunks(is_covered)

        def is_covered(source: bytes, status: os.stat_result) -> bool:
            """An older file may have been shipped in a part of the log that was pruned."""
            is_too_old = moment(status.st_ctime_ns // 1000) < self.tally.covers_since
            return is_too_old or self.is_covered(status, index.versions_of(source))

        self._chunks = chunks()
        under_way: deque[Future[None]] = deque()
        next_chunk = partial(next, self._chunks, None)
        while (chunk := await self.runner.work(self._lane, next_chunk)) is not None:
            self.matched.update(*(file.patterns for file in chunk))
            for file in chunk:
                if isinstance(file, UnsentFile) and file.trouble:
                    self.problem(f"cannot tell what {show(file.path)} holds: {file.trouble}")
                elif isinstance(file, UnsentFile):
                    self.on_unsent(file)
            for step in steps([file for file in chunk if isinstance(file, ShippedFile)]):
                under_way.append(self.runner.spawn(step))
                if len(under_way) >= WINDOW:
                    await under_way.popleft()
        while under_way:
            await under_way.popleft()
        if since := self.tally.covers_since:
            second = since.partition(".")[0]
            text = f"files shipped before {second}Z may be left out: the log no longer has them"
            self.report(Report("note", text))
        if lost := describe(self._among_needed(context.log_mender.accepted)):
            self.report(Report("note", f"some files may be left out, because {lost}"))
        for number, pattern in enumerate(job.patterns):
            if number not in self.matched:
                self.problem(f"{show(pattern)}: the log has no such file for {job.sink}")


def in_groups(
    files: Iterable[ShippedFile], most_bytes: float = PAYLOAD_BYTES
) -> Iterator[list[ShippedFile]]:
    """Group the files that one question can name. A file over `most_bytes` goes alone."""
    groups: dict[str, tuple[list[ShippedFile], int]] = {}
    for file in files:
        algorithm = file.shipped.plan.algorithm
        group, size = groups.get(algorithm, ([], 0))
        if file.size > most_bytes:
            yield [file]
        elif size + file.size > most_bytes:
            yield group
            groups[algorithm] = ([file], file.size)
        else:
            group.append(file)
            groups[algorithm] = (group, size + file.size)
    yield from (group for group, _ in groups.values())
