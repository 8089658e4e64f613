"""Close each shipment with a `released` line, and have the originals freed that the policy allows.

The release is synced before an original is touched: deleting starts only when the bus hands our
own `released` event back.
"""

from collections.abc import Callable
from functools import partial

from msgspec import structs

from bus.clock import Clock
from xfer.base.actions import Emit, Post, Work
from xfer.base.errors import cause
from xfer.base.ranges import Ranges
from xfer.base.worker_lanes import Lane
from xfer.formats import events
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.shipment_kinds import AtomicSet
from xfer.origin.originals import Original, Reading
from xfer.origin.release.delete import Freer, FreeRequest, FreeResult
from xfer.origin.ship.recovery import RecoveredShipments
from xfer.origin.ship.shipment import Observer, Shipment
from xfer.origin.ship.shipment_table import ShipmentTable


class Releaser:
    """Owns the end of each shipment: its receipts, its grace, its release and the deletions."""

    def __init__(
        self,
        table: ShipmentTable,
        *,
        recovered: RecoveredShipments,
        freer: Freer,
        busy_paths: Callable[[Observer], list[bytes]],
        clock: Clock,
        emit: Emit,
    ) -> None:
        """`busy_paths` gives what other sends and watches are shipping. Nothing there is freed."""
        self._table, self._recovered, self._freer = table, recovered, freer
        self._busy_paths, self._clock, self._emit = busy_paths, clock, emit
        self._in_grace: dict[Shipment, None] = {}
        self._reviewed_at_s = 0.0

    def on_receipt(self, shipment: Shipment, sink: str, receipt: events.Receipt) -> None:
        shipment.on_receipt(sink, receipt)
        observer, confirmed = shipment.order.observer, shipment.confirmed[sink]

        def report(originals: list[Original]) -> None:
            every = Ranges.below(len(originals))
            sent = [originals[index] for index in every & confirmed - receipt.had]
            had = [originals[index] for index in every & confirmed & receipt.had]
            observer.delivered(sink, sent, had)
            if not receipt.inbox:  # The shipment was withdrawn, so no file is at fault.
                return
            at_fault = every - confirmed
            if isinstance(shipment.kind, AtomicSet):  # Report only the files that the sink named.
                named = every & Ranges(index for by, index in shipment.refusals if by == sink)
                at_fault = named or at_fault
            for index in at_fault:
                reason = shipment.refusals.get((sink, index), "its receipt does not confirm it")
                observer.failed(originals[index].refused(sink, reason))

        observer.progressed(sink, 0)
        is_whole = confirmed and not shipment.leaves_out((sink,))
        if not (is_whole and shipment.order.plan.watch):  # A watch counts no deliveries.
            self._with_originals(shipment, report)
        self.stop_waiting_for(shipment, sink)

    def stop_waiting_for(self, shipment: Shipment, sink: str) -> None:
        """End the sink's part in the shipment, whatever it has confirmed."""
        self._table.end_transfer(shipment, sink)
        self.review(shipment)

    def ship_anew(self, shipment: Shipment, reason: str) -> None:
        self._with_originals(shipment, shipment.outcome.spare.extend)
        self.close(shipment, reason)

    def review(self, shipment: Shipment) -> None:
        """Call after any change that may let the shipment close, or start its grace."""
        order = shipment.order
        if shipment.is_closed:
            return
        if shipment.transfers:
            self._log_answers(shipment)
            self._watch_grace(shipment)
        elif not shipment.given_up:
            (self.close if order.plan.to else self._close_when_read)(shipment)
        elif shipment.name and order.plan.packets > 1:
            # Left open, so that the sink keeps its pieces for the next send.
            shipment.is_closed = True
            self._recovered.keep(order.topic, order.plan)
            self._with_originals(shipment, lambda _: self._finish(shipment))
        else:
            self.close(shipment, f"gave up on {', '.join(shipment.given_up)}")

    def end_grace(self, observer: Observer) -> None:
        """Have the next `tick` close those of this observer's shipments that are in their grace."""
        for shipment in self._in_grace:
            shipment.is_grace_cut_short |= shipment.order.observer is observer

    def tick(self) -> None:
        if self._clock.now_s - self._reviewed_at_s >= 1:
            self._reviewed_at_s = self._clock.now_s
            for shipment in [s for s in self._in_grace if s.is_grace_over(self._clock.utc_us)]:
                self._close_when_read(shipment)

    def report_packing_failure(self, shipment: Shipment, has_changed: bool, reason: str) -> None:
        """Report that a packet cannot be made, or would differ from the one made before."""
        order = shipment.order

        def report(originals: list[Original]) -> None:
            said: list[events.Event] = []
            if has_changed:
                shipment.outcome.changed += originals
                said += [events.Changed(o.path, o.source) for o in originals if len(originals) == 1]
            else:
                said += (failures := [original.failed(reason) for original in originals])
                for failure in failures:
                    order.observer.failed(failure)
            self._emit(Post(order.topic, said))

        self._with_originals(shipment, report)

    def close(self, shipment: Shipment, cancelled: str = "") -> None:
        if shipment.is_closed:
            return
        shipment.is_closed = True
        self._in_grace.pop(shipment, None)
        order = shipment.order
        skipped = () if cancelled else (*shipment.retired, *shipment.transfers)
        for sink in list(shipment.transfers):
            self._table.end_transfer(shipment, sink)
        if not shipment.name:
            self._finish(shipment)
            return
        delete = Ranges()
        if order.release.delete and not cancelled:
            delete = shipment.freeable(self._clock.utc_us)
            skipped += shipment.left_out() if delete else ()
        released = events.Released(
            shipment.name,
            delete=delete,
            cancelled=cancelled,
            holders=shipment.holders(),
            skipped=skipped,
            held_before=order.plan.held_by,
            satisfied_us=order.satisfied_us,
            fate=(order.release.move_to or events.UNLINK) if delete else b"",
        )
        self._emit(Post(order.topic, [released]))

    def on_released(self, shipment: Shipment, released: events.Released) -> None:
        order, outcome, source = shipment.order, shipment.outcome, shipment.readings
        if not released.delete:  # Finish only after any report that is still reading the log.
            lane: Lane = "now" if isinstance(source, list) else _lane_of(shipment)
            self._emit(Work(lane, lambda: None, lambda _: self._finish(shipment)))
            return
        freeing = FreeRequest(
            shipment=shipment.name,
            algorithm=ALGORITHMS[order.plan.algorithm],
            least_age_s=order.release.least_age_s,
            move_to=released.move_to(),
            busy_paths=self._busy_paths(order.observer),
            unsound=order.observer.unsound,
            is_local_copy=bool(order.plan.lent),
        )
        restored: list[str] = []  # Sinks that the release relies on, and that were restored since.

        def free() -> tuple[dict[int, Reading], FreeResult]:
            # The news of a restore often comes right behind the receipts that it voids. The worker
            # therefore reads the live set, at the last moment before it deletes.
            restored.extend(sink for sink in released.holders if sink in shipment.restored_sinks)
            if restored:
                return {}, FreeResult()
            every = source if isinstance(source, list) else source()
            readings = {index: every[index] for index in released.delete}
            return readings, self._freer.free(freeing, readings)

        def freed(result: tuple[dict[int, Reading], FreeResult]) -> None:
            readings, done = result
            for sink in restored:
                shipment.report_restore(sink)
            outcome.deleted = [readings[index].original for index in done.deleted]
            outcome.changed += [readings[kept.index].original for kept in done.changed]
            outcome.deferred = [readings[d.index].original for d in done.deferred if d.digest]
            for kept in done.kept:
                order.observer.failed(readings[kept.index].original.undeleted(kept.reason))
            deferred = [_with_receipts(event, shipment) for event in done.deferred]
            deleted = events.Deleted(shipment.name, done.deleted, deferred=len(deferred))
            self._emit(Post(order.topic, [*done.changed, *done.kept, *deferred, deleted]))
            self._finish(shipment)

        def failed(error: Exception) -> None:
            self._report_error(shipment, error)
            freed(({}, FreeResult()))

        self._emit(Work(_lane_of(shipment), free, freed, failed))

    def _close_when_read(self, shipment: Shipment) -> None:
        """Read the files first: earlier receipts count only if the bytes are still the same."""
        if shipment.packed:
            self.close(shipment)
        elif not shipment.is_being_read:
            shipment.is_being_read = True
            self._table.to_read.append(shipment)

    def _log_answers(self, shipment: Shipment) -> None:
        """Log which sinks have finished, so that a watch can retry them before the rest answer."""
        plan = shipment.order.plan
        done = tuple(sink for sink in plan.to if sink not in shipment.transfers)
        done += tuple(sink for sink in plan.held_by if sink in shipment.restored_sinks)
        # A sink that the watch has gained since will get nothing from this shipment either.
        done += () if plan.beside or plan.growing else shipment.left_out()
        is_new = shipment.packed is not None and done != shipment.said_done
        if plan.watch and is_new and shipment.leaves_out(done):
            shipment.said_done = done
            answered = events.Answered(shipment.name, done, shipment.holders(), plan.held_by)
            self._emit(Post(shipment.order.topic, [answered]))

    def _watch_grace(self, shipment: Shipment) -> None:
        order = shipment.order
        if not shipment.is_rule_met():
            return
        self._in_grace[shipment] = None
        order.satisfied_us = order.satisfied_us or self._clock.utc_us
        if shipment.name and not shipment.has_said_satisfied:
            shipment.has_said_satisfied = True
            ends_us = order.satisfied_us + order.release.grace_us
            satisfied = events.Satisfied(shipment.name, order.satisfied_us, ends_us)
            self._emit(Post(order.topic, [satisfied]))

    def _with_originals(self, shipment: Shipment, then: Callable[[list[Original]], None]) -> None:
        source, packer = shipment.readings, shipment.order.packer
        if shipment.packed is None:
            then(packer.originals())
        elif isinstance(source, list):
            then([reading.original for reading in source])
        else:
            lane, failed = _lane_of(shipment), partial(self._report_error, shipment)
            self._emit(Work(lane, lambda: [each.original for each in source()], then, failed))

    def _report_error(self, shipment: Shipment, error: Exception) -> None:
        shipment.order.observer.failed(events.Failed(b"", shipment.name.encode(), cause(error)))

    def _finish(self, shipment: Shipment) -> None:
        self._table.remove(shipment)
        shipment.order.client.closed(shipment.order, shipment.outcome)


def _lane_of(shipment: Shipment) -> Lane:
    """One for each watched directory and each send, so that a hung mount stalls only its own.

    The lane puts a shipment's reports before its end, and a send's files before their directories.
    `InodeLock` keeps two lanes from freeing one file at once.
    """
    return "free", shipment.order.lane


def _with_receipts(deferred: events.Deferred, shipment: Shipment) -> events.Deferred:
    sinks = (sink for sink in shipment.inboxes if deferred.index in shipment.confirmed[sink])
    held = (f"{sink}:{shipment.inboxes[sink]}" for sink in sinks)
    return structs.replace(deferred, inboxes=tuple(sorted(held)))
