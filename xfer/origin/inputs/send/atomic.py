"""Collect the originals of an atomic send, batch by batch, and order them as one set."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import structs

from xfer.formats.events import Names, Planned
from xfer.origin.inputs.send.batch_lifecycle import BatchOwner, SendBatch, SinkNeeds
from xfer.origin.inputs.send.earlier_move_receipts import ReceiptsBySource
from xfer.origin.originals import Original
from xfer.origin.ship import set_packing
from xfer.origin.ship.set_packing import PacketGroup
from xfer.origin.ship.shipment import Order, Outcome


class AtomicSend(SendBatch):
    """The last batch of an atomic send, to which the other batches hand their originals."""

    def __init__(self, send: BatchOwner, on_planned: Callable[[Planned], None]) -> None:
        super().__init__(send, [], 0)
        self._on_planned = on_planned
        self._files: dict[SinkNeeds, list[Original]] = {}
        self._directories: list[Original] = []
        self._paths: set[bytes] = set()
        self._count = self._name_bytes = 0
        self._lacking: list[str] = []  # The sinks that have answered, and not confirmed the set.
        self._needing: set[str] = set()  # The sinks that need any part of the set.
        self._least_age_s = self._job.assume_closed_s

    def count(self, originals: list[Original]) -> None:
        """Count scanned originals. Raises XferError once they are too many for a set."""
        self._count += len(originals)
        self._name_bytes += sum([len(original.path) for original in originals])
        set_packing.check_size(self._count, self._name_bytes)

    def add(self, originals: list[Original], needs: SinkNeeds, receipts: ReceiptsBySource) -> None:
        self._receipts = self._receipts or {}
        self._receipts |= {o.source: receipts[o.source] for o in originals if o.source in receipts}
        if not needs.is_confirmed:
            self._needing.update(needs.compare + needs.full)
        originals = [o for o in originals if o.path not in self._paths]  # A listing may repeat one.
        self._paths.update([original.path for original in originals])
        if originals and originals[0].kind == "directory":
            self._directories += originals
        else:
            self._files.setdefault(needs, []).extend(originals)

    def order(self) -> None:
        self.is_ordered, self._paths = True, set()
        send, progress = self._send, self._send.progress
        if not progress.has_failures:
            self._serve_confirmed()
        sinks = tuple(sink for sink in progress.live_sinks() if sink in self._needing)
        self._least_age_s = max((n.least_age_s for n in self._files), default=self._least_age_s)
        # Batches are answered in any order, and a send can resume only the very same set.
        groups = [
            PacketGroup(sorted(originals, key=lambda original: original.path), needs.full)
            for needs, originals in sorted(self._files.items())
            if originals
        ]
        files = [original for group in groups for original in group.originals]
        compare = tuple(s for s in sinks if any(s not in group.lacked_by for group in groups))
        groups += [PacketGroup(self._directories, sinks)] if self._directories else []
        if progress.has_failures:
            send.run_for(self, self._refuse(files))
        elif self._job.dry_run:
            self._report_dry_run_of_set(sinks)
        else:
            for sink in set(progress.live_sinks()) - set(sinks):
                progress.found_there(sink, files)
            if sinks and groups:
                send.run_for(self, self._ship_set(groups, sinks, compare))

    def answered(self, order: Order, sink: str, confirmed: bool) -> None:
        super().answered(order, sink, confirmed)
        if not confirmed and sink in self._send.progress.live_sinks():
            self._lacking.append(sink)

    def closed(self, order: Order, outcome: Outcome) -> None:
        """Retry no changed file, since it would arrive without the rest of its set."""
        self._send.progress.changed_in_a_set(outcome.changed)
        if self._lacking:
            self._say_undelivered(self._lacking)
        super().closed(order, Outcome(outcome.deleted, deferred=outcome.deferred))

    def _serve_confirmed(self) -> None:
        """Free apart from the set what every sink has confirmed to an earlier move."""
        confirmed = [needs for needs in self._files if needs.is_confirmed]
        for needs in confirmed:
            self._serve(self._files.pop(needs), needs)
        if confirmed and self._directories:
            # The directories can be removed only after the set and those files.
            self._send.add_after(self, self._directories)
            is_needed = self._files and not self._job.dry_run
            kept = [structs.replace(directory, stays=True) for directory in self._directories]
            self._directories = kept if is_needed else []

    def _report_dry_run_of_set(self, sinks: Names) -> None:
        """Report what would be done. One name that is taken has a sink refuse the whole set."""
        taken_at = tuple(sorted({sink for needs in self._files for sink in needs.taken_at}))
        parts = [*self._files.items(), (SinkNeeds((), (), sinks, (), 0), self._directories)]
        for needs, originals in parts:
            as_set = needs._replace(held_by=(), least_age_s=self._least_age_s, taken_at=taken_at)
            self._serve(originals, as_set.sending_none_to(taken_at))

    async def _ship_set(self, groups: list[PacketGroup], sinks: Names, compare: Names) -> None:
        make = partial(set_packing.make, self._send.settings, groups, sinks, compare)
        plan, packer = await self._send.read(make)
        self._on_planned(plan)
        self._place(plan, packer, self._release(plan.to, self._least_age_s))
        for sink in set(plan.to) - set(self._send.progress.live_sinks()):
            self._send.shipper.give_up(sink, self._send.progress)

    async def _refuse(self, files: list[Original]) -> None:
        """Name every file that is at fault, so that the operator can mend them all at once."""
        failures = await self._send.read(partial(set_packing.faults_in, files))
        self._send.progress.on_problems(failures)
        self._say_undelivered(self._job.sinks)

    def _say_undelivered(self, sinks: Sequence[str]) -> None:
        kept = ", and no original is deleted" if self._job.move else ""
        text = f"the send is atomic, so none of it is delivered to {', '.join(sinks)}{kept}"
        self._send.progress.problem(text)
