"""Take up the shipments that an earlier process, or a send that has ended, left open.

A watch's shipments carry on. Of a send's, a large file or a set that seems unchanged stays open,
so that the sinks keep its packets for the next send to resume. All else is cancelled: no receipt
from an earlier send ever deletes anything.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from bus.signed_streams import Chain, Position, Topic
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import as_expected, cause, show
from xfer.formats.events import Deleted, Kept, Planned, Released
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.shipment_kinds import AtomicSet
from xfer.fs.paths import fingerprint, status_from
from xfer.ledger.fold import OpenShipment
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log.damaged_ranges import LogDamaged
from xfer.origin.release import delete
from xfer.origin.ship import originals_from_log
from xfer.origin.ship.packing import Packer

# For a shipment that was being freed, the files that could not be put back. For any other,
# whether it can go on.
_Finding = list[Kept] | bool


class RecoveredShipments:
    """Decides once what becomes of the shipments open at start-up, and owns the resumable ones."""

    def __init__(self, ledger_store: LedgerStore, emit: Emit) -> None:
        self._ledger_store, self._ledger = ledger_store, ledger_store.ledger
        self._log, self._emit, self._runner = ledger_store.log, emit, Runner(emit)
        self._positions_at_start = self._ledger.own_positions()
        self._resumable: dict[bytes, list[tuple[Topic, Planned]]] = {}  # By source.
        self._waiting: list[Callable[[], None]] | None = []  # None once recovery is over.
        self._unread_sets: dict[str, Packer] = {}
        self.of_watches: list[OpenShipment] = []  # For the watches to take up.
        self.open_at_start: set[str] | None = None  # Known once no damage holds up the ledger.

    def when_recovered(self, then: Callable[[], None]) -> None:
        """Call back after recovery, which the first caller starts.

        No scan may come earlier, for it would miss a file that was left under its private name.
        """
        if self._waiting is None:
            then()
            return
        self._waiting.append(then)
        if len(self._waiting) == 1:
            recovery = self._runner.spawn(self._recover())
            # Nobody awaits the recovery, so this is what reports an error in it.
            recovery.on_done = partial(self._emit, Work("now", recovery.result))

    async def _recover(self) -> None:
        for shipment, result in await self._inspect_all():
            self._take_up(shipment, result)
        waiting, self._waiting = self._waiting or [], None
        for then in waiting:
            then()

    async def _inspect_all(self) -> list[tuple[OpenShipment, _Finding]]:
        """If the log is damaged, nothing is taken up or cancelled before it is mended."""
        while True:
            if not self._ledger_store.is_held():
                own = list(self._ledger.own_shipments())
                self.open_at_start = {known.plan.shipment for known in own}
                earlier = list(filter(self._is_of_earlier_process, own))
                with suppress(LogDamaged):
                    return await self._runner.work("free", partial(self._inspect_each, earlier))
            mended: Future[None] = Future()
            self._ledger_store.after_mending(partial(mended.give, None))
            await mended

    def _is_of_earlier_process(self, known: OpenShipment) -> bool:
        node = self._ledger.node
        at_start = self._positions_at_start.get(Chain(known.topic, node), Position())
        return known.since[node] <= at_start.stream

    def packer_of(self, shipment: OpenShipment) -> Packer:
        """The packer for a shipment in `of_watches`."""
        unread = self._unread_sets.pop(shipment.plan.shipment, None)
        return unread or originals_from_log.packer(self._log, shipment)

    def keep(self, topic: Topic, plan: Planned) -> None:
        """Leave a send's shipment open, for a later send to resume."""
        self._resumable.setdefault(plan.source, []).append((topic, plan))
        if not self._ledger.decisions.retired.keys().isdisjoint(plan.to):
            self.cancel_for_retired_sinks()

    def cancel_for_retired_sinks(self) -> None:
        """Cancel the resumable shipments to retired sinks, since no send can take them up."""
        retired = self._ledger.decisions.retired.keys()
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
        """Cancel the resumable shipments whose plans match."""
        for kept in self._resumable.values():
            for topic, plan in [pair for pair in kept if is_dealt_with(pair[1])]:
                kept.remove((topic, plan))
                self._emit(Post(topic, [Released(plan.shipment, cancelled=reason)]))

    def _inspect_each(self, earlier: list[OpenShipment]) -> list[tuple[OpenShipment, _Finding]]:
        return [(known, self._inspect(known)) for known in earlier]

    def _inspect(self, shipment: OpenShipment) -> _Finding:
        """Runs in a worker. Puts back the files of a deletion that was interrupted."""
        plan = shipment.plan
        try:
            if shipment.deleting is not None:
                files = originals_from_log.files(self._log, shipment)
                return delete.put_back(files, shipment.deleting, ALGORITHMS[plan.algorithm])
            if plan.held_by and not (shipment.packed or plan.known_digest):
                return False  # With no digest, a new read may differ from what `held_by` hold.
            if plan.watch and isinstance(shipment.kind, AtomicSet):
                return self._is_logged_whole(shipment)
            if plan.watch or not plan.source:
                return bool(plan.watch and (shipment.packed or plan.source))
            return fingerprint(os.lstat(plan.source)) == fingerprint(status_from(plan.status))
        except LogDamaged:  # A sink may have a copy of that part, so wait for the mending.
            raise
        except Exception as error:  # One shipment must not keep all watches from starting.
            stuck = Kept(plan.shipment, 0, plan.shipment.encode(), cause(as_expected(error)))
            return [stuck] if shipment.deleting is not None else False

    def _is_logged_whole(self, shipment: OpenShipment) -> bool:
        """Whether the log has all of a set's lines. If a crash cut them short, no seal has left.

        Missing `listed` lines raise XferError, which `_inspect` also takes for "no".
        """
        if shipment.packed:
            return bool(shipment.receipts) or (
                len(originals_from_log.files(self._log, shipment)) == shipment.packed.files
            )
        self._unread_sets[shipment.plan.shipment] = originals_from_log.listed(self._log, shipment)
        return True

    def _take_up(self, shipment: OpenShipment, result: _Finding) -> None:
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


def _identity(plan: Planned) -> tuple[object, ...]:
    return plan.path, plan.status, plan.algorithm, plan.listing
