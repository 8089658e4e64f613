"""Run a fetch: bring back from a sink the newest version that it confirmed of each file."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from xfer.base.actions import Post, Work
from xfer.base.coroutine_runner import Future
from xfer.base.errors import EXPECTED, UsageError, XferError, cause, show
from xfer.formats.events import Fetched, Planned
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.fs.paths import lies_in, status_from
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.shipped_files import LoggedShipment, ShippedFile
from xfer.repair.fetch_writer import ALREADY_HERE, FetchWriter, PartialFile
from xfer.repair.job_and_tally import FetchJob, FetchKnownJob, KnownFile
from xfer.repair.operation import WINDOW, Operation, OperationContext, Step, in_groups
from xfer.repair.query_client import FAULT_TEXTS, Answer, Unanswered, piece, pieces_in, whole
from xfer.repair.unsent_files import UnsentFile

T = TypeVar("T")

_IN_A_WATCH = "would land in the watched {}, and be shipped again. Choose another --into"


class Fetch(Operation[FetchJob]):
    """Chooses the version to fetch of each file, asks for it, and has it written."""

    def __init__(self, job: FetchJob, context: OperationContext) -> None:
        """`job.into` must be absolute, with its symlinks resolved."""
        super().__init__(job, context)
        self.about = "" if job.origin == self.name else job.origin
        self.reads_log = not isinstance(job, FetchKnownJob)
        self._destination: FetchWriter
        self._write_lane = self._lane  # Until the destination has been looked up.
        self._unconfirmed: list[ShippedFile] = []  # Files of which the sink confirmed no version.
        if refusal := self._refusal(job.into):
            raise UsageError(f"the files {refusal}.")

    async def run(self) -> None:
        job, tally = self.job, self.tally
        self._destination = await self._write(partial(FetchWriter, job.into, self.context.home))
        # Two fetches into nested directories can share a draft, so the fetches into one file system
        # take turns. A hung mount stalls only those.
        self._write_lane = ("fetch", self._destination.device)
        if isinstance(job, FetchKnownJob):
            await self.runner.synced(self.topic)
            for step in self._steps([_as_logged(file, job.sink) for file in job.files]):
                await step
        else:
            await self.walk({job.sink}, by_name=True, choose=self._choose, steps=self._steps)
            for file in self._unconfirmed:
                self._settle(file, f"{job.sink} has not confirmed it")
        await self._write(self._destination.finish)
        if fetched := tally.found.get("fetched"):
            said = Fetched(job.sink, job.into, fetched, self.settled_bytes, self.about)
            self.context.emit(Post(self.topic, [said]))

    def is_covered(self, status: os.stat_result, versions: Iterator[ShippedFile]) -> bool:
        return any(map(self._is_meant_for_sink, versions))

    def on_unsent(self, file: UnsentFile) -> None:
        self.problem(f"{show(file.path)}: it has not been sent to {self.job.sink}")
        self.tally.add("failed", file.size)

    def _is_meant_for_sink(self, file: ShippedFile) -> bool:
        return self.job.sink in (*file.shipped.meant_for, *file.shipped.plan.held_by)

    def _write(self, call: Callable[[], T]) -> Future[T]:
        return self.runner.work(self._write_lane, call)

    def _on_walk_closed(self, _: object) -> None:
        """Wait for the writes under way too. A command that exited now would leave their drafts."""
        self.context.emit(Work(self._write_lane, lambda: None, super()._on_walk_closed))

    def _refusal(self, target: bytes) -> str:
        watched = (watch.dir for watch in self.context.config.watches if lies_in(target, watch.dir))
        return next((_IN_A_WATCH.format(show(directory)) for directory in watched), "")

    def _choose(self, versions: Iterator[ShippedFile]) -> ShippedFile | None:
        """In a worker: the newest version that the sink has confirmed."""
        earlier: ShippedFile | None = None
        unconfirmed: ShippedFile | None = None
        for file in versions:
            if self.job.sink in file.holders.confirmed:
                return file
            if self.job.sink in file.shipped.plan.held_by:
                earlier = earlier or file
            elif file.kind != "directory" and self._is_meant_for_sink(file):
                unconfirmed = unconfirmed or file
                self.matched.update(file.patterns)
        if unconfirmed and not earlier:
            self._unconfirmed.append(unconfirmed)
        return earlier

    def _steps(self, chunk: list[ShippedFile]) -> Iterator[Step]:
        allowed = []
        for file in chunk:
            if refusal := self._refusal(os.path.join(self.job.into, file.name)):
                self._settle(file, f"it {refusal}")
            else:
                allowed.append(file)
        if directories := [file for file in allowed if file.kind == "directory"]:
            yield self._fetch(directories)
        yield from map(self._fetch, in_groups(f for f in allowed if f.kind != "directory"))

    async def _fetch(self, files: list[ShippedFile]) -> None:
        wanted = []
        reasons = await self._write(partial(self._destination.check, files))
        for file, reason in zip(files, reasons, strict=True):
            if reason:
                self._settle(file, reason)
            elif file.kind != "directory":
                wanted.append(file)
        if wanted and wanted[0].size <= PAYLOAD_BYTES:
            await self._fetch_small(wanted)
        elif wanted:
            try:
                while not await self._fetch_large(wanted[0]):
                    pass
                self._settle(wanted[0], "")
            except Unanswered:
                raise
            except EXPECTED as error:
                self._settle(wanted[0], cause(error))

    async def _fetch_small(self, files: list[ShippedFile]) -> None:
        served = []
        answer = await self.ask(self.job.sink, "fetch", whole(files))
        for file, part in zip(files, answer, strict=True):
            if isinstance(part, tuple):
                served.append((file, part))
            else:
                self._settle(file, self._fault_text(part))
        faults = await self._write(partial(self._destination.put, served))
        for (file, _), fault in zip(served, faults, strict=True):
            self.settled_bytes += 0 if fault else file.size
            self._settle(file, fault)

    async def _fetch_large(self, file: ShippedFile) -> bool:
        """Returns False if the draft that an earlier fetch left was wrong, so it must restart."""
        draft = await self._write(partial(PartialFile, self._destination, file))
        numbers = deque(range(draft.pieces, pieces_in(file)))
        asked: deque[Future[Answer]] = deque()
        try:
            while numbers or asked:
                while numbers and len(asked) < WINDOW:
                    asked.append(self.ask(self.job.sink, "fetch", piece(file, numbers.popleft())))
                (part,) = await asked.popleft()
                if not isinstance(part, tuple):
                    raise XferError(self._fault_text(part))
                await self._write(partial(draft.add, part))
                self.settled_bytes += len(part[0])
            is_sound = await self._write(draft.finish)
        except EXPECTED as error:
            if not (isinstance(error, Unanswered) and draft.pieces):  # Keep a resumable draft.
                await self._write(draft.discard)
            raise
        if not (is_sound or draft.is_resumed):
            raise XferError(f"what {self.job.sink} sent does not have the logged digest")
        return is_sound

    def _fault_text(self, fault: str | None) -> str:
        return f"{self.job.sink} {FAULT_TEXTS[fault or 'missing']}"

    def _settle(self, file: ShippedFile, reason: str) -> None:
        """Count a file, and report `reason` if it is a failure. An empty one means fetched."""
        is_fine = reason in ("", ALREADY_HERE)
        if not is_fine:
            self.problem(f"{show(file.name)}: {reason}")
        if file.kind != "directory":
            self.tally.add((reason or "fetched") if is_fine else "failed", file.size)


def _as_logged(file: KnownFile, sink: str) -> ShippedFile:
    shipped = LoggedShipment(Planned("", (sink,), "sha256"), {}, {sink}, b"")
    status = status_from(f"0:{file.size}:{file.mtime_ns}:0:{file.mode:o}:0")
    version = "~"  # Above every id, so the sink calls other bytes damaged rather than newer.
    holders = Holders.of([sink])
    return ShippedFile(
        shipped, version, file.path, b"", "file", status, file.sha256, holders, file.name, set()
    )
