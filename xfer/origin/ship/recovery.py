"""The shipments that an earlier process of this node, or a send that has ended, left open.

A watch's shipments carry on. Of a send's, a large file or a set that seems unchanged stays open,
so that the sinks keep its packets for the next send to resume. All else is cancelled: no receipt
from an earlier send ever deletes anything.
"""

import os
from collections.abc import Callable

from bus.streams import Chain, Position, Topic
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.errors import XferError, as_expected, cause, show
from xfer.formats.events import Deleted, Kept, Planned, Released
from xfer.formats.packet.digests import ALGORITHMS
from xfer.fs.paths import fingerprint, status_from
from xfer.ledger.fold import OpenShipment
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log.gaps import LogDamaged
from xfer.origin.release import delete
from xfer.origin.ship import originals_from_log
from xfer.origin.ship.packing import Packer


class RecoveredShipments:
    def __init__(self, ledger_store: LedgerStore, emit: Emit) -> None:
        ledger, self._log, self._emit = ledger_store.ledger, ledger_store.log, emit
        self._ledger_store, self._earlier = ledger_store, ledger.own_positions()
        self._own: list[OpenShipment] = []
        self._resumable: dict[bytes, list[tuple[Topic, Planned]]] = {}
        self._waiting: list[Callable[[], None]] | None = []
        self.of_watches: list[OpenShipment] = []
        self.open_at_start: set[str] | None = None  # Known once no damage holds up the ledger.
        self._decisions = ledger.decisions
        self._unread_sets: dict[str, Packer] = {}

    def settle(self, then: Callable[[], None]) -> None:
        """Must come before any scan, which would miss a file left under its private name."""
        if self._waiting is None:
            then()
            return
        self._waiting.append(then)
        if len(self._waiting) == 1:
            self._inspect_all()

    def _inspect_all(self) -> None:
        """If the log is damaged, nothing is taken up or cancelled before it is mended."""
        if self._ledger_store.is_held():
            self._ledger_store.after_mending(self._inspect_all)
            return
        node = self._ledger_store.ledger.node
        self.open_at_start = {
            each.plan.shipment for each in self._ledger_store.ledger.own_shipments()
        }
        self._own = [
            known
            for known in self._ledger_store.ledger.own_shipments()
            if known.since[node] <= self._earlier.get(Chain(known.topic, node), Position()).stream
        ]

        def failed(error: Exception) -> None:
            if not isinstance(error, LogDamaged):
                raise error
            self._ledger_store.after_mending(self._inspect_all)

        self._emit(
            Work("free", lambda: list(map(self._inspect, self._own)), self._on_inspected, failed)
        )

    def packer_of(self, shipment: OpenShipment) -> Packer:
        """For one of `of_watches`."""
        unread = self._unread_sets.pop(shipment.plan.shipment, None)
        return unread or originals_from_log.packer(self._log, shipment)

    def keep(self, topic: Topic, plan: Planned) -> None:
        self._resumable.setdefault(plan.source, []).append((topic, plan))
        if not self._decisions.retired.keys().isdisjoint(plan.to):
            self.heed_retirements()

    def heed_retirements(self) -> None:
        """No send can take those up any more."""
        retired = self._decisions.retired.keys()
        self.supersede(lambda plan: not retired.isdisjoint(plan.to), "a sink of it is retired")

    def resumed_by(self, plan: Planned) -> str:
        """The shipment under whose name the sinks have staged this very file, if any."""
        for _, old in self._resumable.get(plan.source, ()):
            if _identity(old) == _identity(plan):
                return old.resumes or old.shipment
        return ""

    def supersede(
        self, is_dealt_with: Callable[[Planned], bool], reason: str = "a later send took over"
    ) -> None:
        for kept in self._resumable.values():
            for topic, plan in [pair for pair in kept if is_dealt_with(pair[1])]:
                kept.remove((topic, plan))
                self._emit(Post(topic, [Released(plan.shipment, cancelled=reason)]))

    def _inspect(self, shipment: OpenShipment) -> list[Kept] | bool:
        """In a worker. What could not be put back, or else whether it can go on."""
        plan = shipment.plan
        try:
            if shipment.deleting is not None:
                files = originals_from_log.files(self._log, shipment)
                return delete.put_back(files, shipment.deleting, ALGORITHMS[plan.algorithm])
            if plan.held_by and not (shipment.packed or plan.known_digest):
                return False  # What it reads now may not be what those sinks hold.
            if plan.watch and plan.set_files:
                return self._is_logged_whole(shipment)
            if plan.watch or not plan.source:
                return bool(plan.watch and (shipment.packed or plan.source))
            return fingerprint(os.lstat(plan.source)) == fingerprint(status_from(plan.status))
        except Exception as error:  # One shipment must not keep all watches from starting.
            stuck = Kept(plan.shipment, 0, plan.shipment.encode(), cause(as_expected(error)))
            return [stuck] if shipment.deleting is not None else False

    def _is_logged_whole(self, shipment: OpenShipment) -> bool:
        """A set's lines fill many batches. If a crash cut them short, its seal never left."""
        if shipment.packed:
            return bool(shipment.receipts) or (
                len(originals_from_log.files(self._log, shipment)) == shipment.packed.files
            )
        try:
            self._unread_sets[shipment.plan.shipment] = originals_from_log.listed(
                self._log, shipment
            )
        except LogDamaged:
            raise
        except XferError:
            return False
        return True

    def _on_inspected(self, results: list[list[Kept] | bool]) -> None:
        for shipment, result in zip(self._own, results, strict=True):
            topic, plan = shipment.topic, shipment.plan
            is_complete = shipment.packed is not None and set(shipment.receipts) >= set(plan.to)
            if isinstance(result, list):
                for kept in result:
                    self._emit(Report("problem", f"{show(kept.source)}: {kept.reason}"))
                self._emit(Post(topic, [*result, Deleted(plan.shipment, interrupted=True)]))
            elif result and plan.watch:
                self.of_watches.append(shipment)
            elif result and not is_complete:
                self.keep(topic, plan)
            else:
                cancelled = "" if is_complete else "the node was interrupted"
                self._emit(Post(topic, [Released(plan.shipment, cancelled=cancelled)]))
        waiting, self._waiting, self._own = self._waiting or [], None, []
        for then in waiting:
            then()


def _identity(plan: Planned) -> tuple[object, ...]:
    return plan.path, plan.status, plan.algorithm, plan.listing
