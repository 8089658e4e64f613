"""What an audit and a fetch share: the walk through the log, their questions, and their end."""

from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from msgspec import Struct

from bus.clock import Clock
from bus.streams import Topic
from xfer.actions import Emit, Report, Work
from xfer.config import Config
from xfer.errors import EXPECTED, cause, sentence, show
from xfer.ledger.fold import Ledger
from xfer.packet.jar import PAYLOAD_BYTES
from xfer.repair.coroutines import Later, Runner
from xfer.repair.job import Job, Tally
from xfer.repair.questions import Answer, Asker, Wanted
from xfer.repair.sent import Choose, Logged, Sent
from xfer.source.origin import Origin

J = TypeVar("J", bound=Job)

WINDOW = 4  # Questions, or shipments, under way at once.
FAULT_TEXTS = {
    "missing": "does not have it",
    "damaged": "has only a damaged copy",
    "unreadable": "cannot read it",
    "newer": "has a newer version in its place",
}


class Tools(Struct):
    home: bytes
    config: Config
    ledger: Ledger
    origin: Origin
    asker: Asker
    sent: Sent
    reach: Callable[[str], None]  # Dials a sink if need be. Raises if there is no way to it.
    clock: Clock
    emit: Emit


class Operation(Generic[J]):
    def __init__(self, job: J, tools: Tools, report: Callable[[Report], None]) -> None:
        self.job, self.tools, self.report = job, tools, report
        self.tally, self.runner = Tally(), Runner(tools.emit)
        self.name = tools.ledger.node
        self.topic = self.topic_for(job.sink)
        self.about = ""  # The origin, if it is another node.
        self.settled_bytes = 0
        self._lots: Generator[list[Logged], None, None] | None = None
        self._is_ending = False

    async def run(self) -> None:
        raise NotImplementedError

    def start(self) -> None:
        if self._is_ending:  # Its command went away while the node was settling.
            return
        running = self.runner.spawn(self.run())

        def ended() -> None:
            try:
                running.result()
            except EXPECTED as error:
                self.problem(sentence(cause(error)))
            self.abandon()

        running.on_done = partial(self.tools.emit, Work("now", ended))

    def abandon(self) -> None:
        def done(_: object) -> None:
            self.tally.is_done = True

        if not self._is_ending:
            self._is_ending = True
            self.runner.stop()
            self.tools.asker.forget(self)
            close = self._lots.close if self._lots else lambda: None
            self.tools.emit(Work("fetch", close, done, done))

    def tick(self) -> None:
        asker, questions = self.tools.asker, self.tools.asker.of(self)
        audits = (question for question in questions if question.plan.asks == "audit")
        self.tally.read_bytes = self.settled_bytes + sum(each.read_bytes for each in audits)
        self.tally.trouble = next(filter(None, map(asker.trouble, questions)), "")

    def topic_for(self, sink: str) -> Topic:
        return self.tools.origin.topic_of((sink,))

    def problem(self, text: str) -> None:
        self.tally.problems += 1
        self.report(Report("problem", text))

    def ask(self, sink: str, asks: str, wanted: list[Wanted]) -> Later[Answer]:
        topic, timeout_s = self.topic_for(sink), self.job.timeout_s
        return self.tools.asker.ask(self, topic, sink, asks, self.about, wanted, timeout_s).answer

    async def walk(
        self,
        sinks: set[str],
        by_name: bool,
        choose: Choose,
        steps: Callable[[list[Logged]], Iterable[Coroutine[Any, None, None]]],
    ) -> None:
        """Take the steps for each lot of the chosen files, a few at once."""
        job, sent = self.job, self.tools.sent
        await self.runner.synced(self.topic)
        ends = dict(self.tools.ledger.positions)

        def lots() -> Generator[list[Logged], None, None]:
            with sent.opened():
                yield from ([] for _ in sent.catch_up(ends))
                self.tally.covers_since = sent.covers_since(sinks)
                yield from sent.lots(job.patterns, job.cwd, job.sink, by_name, choose)

        self._lots = lots()
        under_way: deque[Later[None]] = deque()
        matched: set[int] = set()
        while (lot := await self.runner.work("fetch", partial(next, self._lots, None))) is not None:
            matched.update(*(file.patterns for file in lot))
            for step in steps(lot):
                under_way.append(self.runner.spawn(step))
                if len(under_way) >= WINDOW:
                    await under_way.popleft()
        while under_way:
            await under_way.popleft()
        if since := self.tally.covers_since:
            text = f"files shipped before {since[:19]}Z may be left out: the log no longer has them"
            self.report(Report("note", text))
        for number, pattern in enumerate(job.patterns):
            if number not in matched:
                self.problem(f"{show(pattern)}: the log has no such file for {job.sink}")


def in_groups(files: Iterable[Logged], most_bytes: float = PAYLOAD_BYTES) -> Iterator[list[Logged]]:
    """Those that one question can name. A file of more than `most_bytes` is alone."""
    groups: dict[str, tuple[list[Logged], int]] = {}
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


def whole(files: Iterable[Logged]) -> list[Wanted]:
    return [(file, 0, file.size) for file in files]


def piece(file: Logged, number: int) -> list[Wanted]:
    offset = number * PAYLOAD_BYTES
    return [(file, offset, min(PAYLOAD_BYTES, file.size - offset))]


def pieces_in(file: Logged) -> int:
    return -(-file.size // PAYLOAD_BYTES)
