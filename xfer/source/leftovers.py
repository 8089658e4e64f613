"""The shipments that an earlier process of this node left open.

A large file that has not changed stays open, so that the sinks keep its pieces for the next send
to resume. All else is cancelled: no old receipt ever deletes anything.
"""

import os
from collections.abc import Callable

from bus.streams import Chain
from xfer.actions import Emit, Post, Report, Work
from xfer.errors import cause, show
from xfer.events import Deleted, File, Kept, Planned, Released
from xfer.ledger.fold import Ledger, OpenShipment, events_in
from xfer.ledger.logfiles import LogFiles
from xfer.paths import fingerprint
from xfer.source import freeing


def fingerprint_text(status: os.stat_result) -> str:
    # Without the device, whose number may differ after a reboot. The sink checks every piece.
    return ":".join(map(str, fingerprint(status)[1:]))


class Leftovers:
    def __init__(self, ledger: Ledger, log: LogFiles, emit: Emit) -> None:
        self._log, self._emit = log, emit
        self._own = [s for s in ledger.shipments.values() if s.topic.origin == ledger.node]
        self._resumable: dict[bytes, list[OpenShipment]] = {}

    def settle(self, then: Callable[[], None]) -> None:
        """Must come before any scan, which would miss a file left under its private name."""

        def inspected(results: list[list[Kept] | bool]) -> None:
            for shipment, result in zip(self._own, results, strict=True):
                self._settle(shipment, result)
            then()

        def failed(error: Exception) -> None:
            self._emit(Report("problem", f"cannot read the log: {cause(error)}"))
            then()

        self._emit(Work("free", lambda: list(map(self._inspect, self._own)), inspected, failed))

    def resumed_by(self, plan: Planned) -> str:
        """The shipment under whose name the sinks have staged this very file, if any."""
        for old in (shipment.plan for shipment in self._resumable.get(plan.source, ())):
            version = (old.path, old.fingerprint, old.algorithm, old.packets)
            if version == (plan.path, plan.fingerprint, plan.algorithm, plan.packets):
                return old.resumes or old.shipment
        return ""

    def supersede(self, is_dealt_with: Callable[[Planned], bool]) -> None:
        for shipments in self._resumable.values():
            for shipment in [s for s in shipments if is_dealt_with(s.plan)]:
                shipments.remove(shipment)
                self._release(shipment, "a later send took over")

    def _inspect(self, shipment: OpenShipment) -> list[Kept] | bool:
        """In a worker. What could not be put back, or else whether it can be resumed."""
        if shipment.deleting is not None:
            return freeing.put_back(self._files_of(shipment))
        try:
            return fingerprint_text(os.lstat(shipment.plan.source)) == shipment.plan.fingerprint
        except OSError:
            return False

    def _files_of(self, shipment: OpenShipment) -> list[File]:
        files: list[File] = []
        chain = Chain(shipment.topic, shipment.topic.origin)
        for found in self._log.after(chain, shipment.planned_at):
            for event in (e for batch in found for e in events_in(batch, with_files=True)):
                if event.shipment == shipment.plan.shipment:
                    if isinstance(event, Released):
                        return files
                    if isinstance(event, File):
                        files.append(event)
        return files

    def _settle(self, shipment: OpenShipment, result: list[Kept] | bool) -> None:
        if isinstance(result, list):
            for kept in result:
                self._emit(Report("problem", f"{show(kept.source)}: {kept.reason}"))
            ended = Deleted(shipment.plan.shipment, interrupted=True)
            self._emit(Post(shipment.topic, [*result, ended]))
        elif result and not _is_complete(shipment):
            self._resumable.setdefault(shipment.plan.source, []).append(shipment)
        else:
            self._release(shipment, "the send was interrupted")

    def _release(self, shipment: OpenShipment, reason: str) -> None:
        cancelled = "" if _is_complete(shipment) else reason
        self._emit(Post(shipment.topic, [Released(shipment.plan.shipment, cancelled=cancelled)]))


def _is_complete(shipment: OpenShipment) -> bool:
    return set(shipment.receipts) >= set(shipment.plan.to)
