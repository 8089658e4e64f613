"""Run an audit: ask a sink to read back the newest version of each file that it should hold."""

import os
from collections.abc import Iterator

from xfer.base.actions import AuditFinding, Post, Report
from xfer.base.errors import UsageError, show
from xfer.config.watch_filter import watch_of
from xfer.formats.events import Audited, Cleared, Unsound
from xfer.ledger.indexes.shipped_files import ShippedFile
from xfer.repair.job_and_tally import AuditJob
from xfer.repair.operation import Operation, OperationContext, Step, in_groups
from xfer.repair.query_client import whole
from xfer.repair.repairer import Repairer
from xfer.repair.unsent_files import UnsentFile, is_same

_BAD = ("missing", "damaged", "unreadable")


class Audit(Operation[AuditJob]):
    """Chooses the version to check of each file, and reports or repairs what is wrong."""

    def __init__(self, job: AuditJob, context: OperationContext) -> None:
        super().__init__(job, context)
        topics = (topic for topic in context.ledger.highest if topic.origin == self.name)
        for other in set(job.like).difference(*(topic.sinks for topic in topics)):
            raise UsageError(f"--like {other[:63]!r}: this node has sent nothing to such a sink.")
        self._repairer = Repairer(self)
        self._coming: set[str] = set()  # Open shipments that the sink has yet to answer.
        self._left_out = self._unsent = 0
        self._awaited: list[bytes] = []  # The named files that have a version under way.
        # Only restores known at the first answer are cleared. A later one may have lost files
        # that were already found sound.
        self._first_clearances: list[Post] | None = None

    async def run(self) -> None:
        job, found, shipments = self.job, self.tally.found, self.context.ledger.shipments
        await self.runner.synced(self.topic)  # By then, an earlier process's sends are cancelled.
        self._coming = {
            name
            for name, known in shipments.items()
            if job.sink in known.plan.to and job.sink not in known.receipts
        }
        watches = (watch for watch in self.context.config.watches if job.sink in watch.to)
        sinks = {job.sink, *job.like}.union(*(watch.to for watch in watches))
        await self.walk(sinks, by_name=False, choose=self._choose, steps=self._steps)
        if self._left_out:
            found["under way"] = self._left_out
        if self._unsent:
            found["unsent"] = self._unsent
        for path in self._awaited:
            self._report_finding("awaited", path, "its newest version is under way")
        counts = (found.get(state, 0) for state in ("sound", *_BAD, "newer", "repaired"))
        audited = Audited(job.sink, not job.patterns, self.tally.covers_since, *counts)
        self.context.emit(Post(self.topic, [audited]))
        is_clean = not any(map(found.get, _BAD))
        if not job.patterns and (is_clean or job.accept):
            self._clear()
        elif not is_clean and job.sink in self.context.ledger.restored_sinks.of(self.name):
            text = f"{job.sink} stays in doubt. If those files are gone for good, add --accept"
            self.report(Report("note", text))

    def is_covered(self, status: os.stat_result, versions: Iterator[ShippedFile]) -> bool:
        newest = next(filter(self._is_expected, versions), None)
        return newest is not None and is_same(status, newest)

    def on_unsent(self, file: UnsentFile) -> None:
        self._unsent += 1
        if self.job.patterns:  # A watch nearly always holds some file that is yet to be sent.
            self._report_finding("unsent", file.path, "it has not been sent as it is now")

    def _report_finding(
        self, found: str, path: bytes, outcome: str, is_repaired: bool = False
    ) -> None:
        self.tally.problems += not is_repaired
        text = f"{found} {show(path)}: {outcome}" if outcome else f"{found} {show(path)}"
        self.report(Report("result", text, AuditFinding(show(path), found, outcome or None)))

    def _is_expected(self, file: ShippedFile) -> bool:
        """Whether the sink should hold this version by now, or it is under way."""
        plan = file.shipped.plan
        holders = {*file.holders.confirmed, *plan.held_by}
        is_held = self.job.sink in holders or (bool(holders) and self._is_due(file))
        return is_held or plan.shipment in self._coming

    def tick(self) -> None:
        super().tick()
        self._repairer.tick()

    def _choose(self, versions: Iterator[ShippedFile]) -> ShippedFile | None:
        """In a worker: the version that the sink confirmed, unless it has missed a newer one."""
        sink, is_coming = self.job.sink, False
        earlier: ShippedFile | None = None
        for file in versions:
            plan = file.shipped.plan
            if file.kind == "directory":
                return None
            if sink in file.holders.confirmed:
                return file
            if plan.shipment in self._coming:
                if self.job.patterns and not is_coming:
                    self._awaited.append(file.path)
                    self.matched.update(file.patterns)
                is_coming = True
            elif sink in plan.held_by:  # An older version has the receipt, unless it was pruned.
                earlier = earlier or file
            elif (file.holders or plan.held_by) and not is_coming and self._is_due(file):
                return file
        self._left_out += is_coming and not earlier
        return earlier

    def _is_due(self, file: ShippedFile) -> bool:
        """Whether the sink should have been sent this file."""
        sink, shipped = self.job.sink, file.shipped
        watch = watch_of(self.context.config.watches, file.source) if shipped.plan.watch else None
        if watch and os.path.join(watch.dir, file.path) != file.source:
            watch = None  # The present watch would ship the file under another path.
        is_liked = not file.holders.confirmed.isdisjoint(self.job.like)
        return is_liked or sink in (watch.to if watch else shipped.meant_for)

    def _steps(self, chunk: list[ShippedFile]) -> Iterator[Step]:
        return map(self._audit, in_groups(chunk, float("inf")))

    async def _audit(self, files: list[ShippedFile]) -> None:
        sink = self.job.sink
        answer = await self.ask(sink, "audit", whole(files))
        if self._first_clearances is None:
            self._first_clearances = self._clearances()
        self.settled_bytes += sum(file.size for file in files)
        bad: list[tuple[ShippedFile, str]] = []
        for file, fault in zip(files, answer, strict=True):
            if fault in _BAD:
                bad.append((file, str(fault)))
            else:
                self.tally.add("newer" if fault else "sound", file.size)
        said = [Unsound(sink, f.path, f.source, f.digest.hex(), fault) for f, fault in bad]
        self.context.emit(Post(self.topic, said))
        faults = {file.path: fault for file, fault in bad}
        for group in in_groups(file for file, _ in bad):
            outcomes = await self._repairer.repair(group) if self.job.repair else {}
            for file in group:
                is_repaired, how = outcomes.get(file.path, (False, ""))
                self.tally.add("repaired" if is_repaired else faults[file.path], file.size)
                self._report_finding(faults[file.path], file.path, how, is_repaired=is_repaired)

    def _clearances(self) -> list[Post]:
        """The events that would clear each restore that is known of the sink now."""
        return [
            Post(chain.topic, [Cleared(chain.author, restore.at)])
            for chain, restore in self.context.ledger.restored_sinks.standing.items()
            if (chain.topic.origin, chain.author) == (self.name, self.job.sink)
        ]

    def _clear(self) -> None:
        first = self._first_clearances
        clearances = self._clearances() if first is None else first
        for post in clearances:
            self.context.emit(post)
        if clearances:
            self.report(Report("note", f"{self.job.sink} is no longer in doubt"))
