"""Ask what became of the packets that have left, and act on what sinks and relays answer."""

from collections.abc import Callable

from bus.clock import Clock
from xfer.base.actions import Emit, Post
from xfer.formats import events
from xfer.formats.shipment_kinds import AtomicSet, Query, Reply
from xfer.ledger.fold import OpenShipment
from xfer.origin.ship.releaser import Releaser
from xfer.origin.ship.set_packing import space_for
from xfer.origin.ship.shipment import Shipment
from xfer.origin.ship.shipment_table import ShipmentTable
from xfer.origin.ship.sink_transfer import SinkTransfer


class Retransmitter:
    """Asks the questions for one shipper's transfers, and passes receipts to its releaser."""

    def __init__(
        self,
        table: ShipmentTable,
        releaser: Releaser,
        *,
        has_another_route: Callable[[str, set[str]], bool],
        clock: Clock,
        emit: Emit,
    ) -> None:
        self._table, self._releaser = table, releaser
        self._has_another_route, self._clock, self._emit = has_another_route, clock, emit
        self._too_large: dict[str, int] = {}  # By sink: the fewest bytes that have not fitted.

    def restore(self, shipment: Shipment, transfer: SinkTransfer, known: OpenShipment) -> None:
        """Take up a transfer where the log says that an earlier process left it."""
        if transfer.sink in known.lacking:
            transfer.send_in_full()
        if sent := known.sent.get(transfer.sink):
            transfer.gone = sent.packets & transfer.todo
            transfer.todo -= sent.packets
            transfer.vias, transfer.loaded_us = set(sent.via), sent.loaded_us
        if sent and not transfer.todo:  # There may be very many of these, so they ask in turn.
            transfer.disturbed(self._clock.now_s)
            self._table.update(shipment, transfer)
        elif sent or shipment.order.plan.packets > 1:
            self._ask(shipment, transfer)

    def tick(self) -> None:
        now_s = self._clock.now_s
        for shipment, transfer in self._table.take_due():
            if transfer.decide_at_s <= now_s:
                self._decide(shipment, transfer)
            if transfer.ask_at_s <= now_s:
                self._ask(shipment, transfer)
            self._table.update(shipment, transfer)

    def on_event(self, shipment: Shipment, author: str, event: events.Event) -> None:
        """Act on what a sink or a relay has said about the shipment."""
        sink = event.sink if isinstance(event, events.Holds | events.Dropped) else author
        order, is_unknown = shipment.order, isinstance(event, events.Unknown)
        if transfer := shipment.transfers.get(sink):
            self._on_answer(shipment, transfer, author, event)
            self._table.update(shipment, transfer)
        elif is_unknown and not (shipment.is_closed or author in order.plan.to):
            # A relay has missed the plan. Shipping anew on its word could deliver files twice.
            self._emit(Post(order.topic, [order.plan]))

    def ask_before_resuming(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        """If the shipment resumes another, send nothing until the sink has said what it holds."""
        plan = shipment.order.plan
        if plan.resumes and (isinstance(shipment.kind, AtomicSet) or not transfer.is_hollow):
            transfer.is_paused = True
            self._ask(shipment, transfer)

    def ask_if_short_of_room(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        """Once a sink has lacked room, a large shipment asks for room before its first packet."""
        too_large = self._too_large.get(transfer.sink)
        may_go_on = transfer.had_room or transfer.gone or transfer.out
        if too_large is None or may_go_on or not transfer.is_ready():
            return
        if (size := _space_needed(shipment, transfer)) > too_large // 2:
            transfer.needs = size
            self._ask(shipment, transfer)

    def withdraw(self, shipment: Shipment, transfers: list[SinkTransfer]) -> None:
        """Send these sinks no more, and ask each for a receipt that confirms or refuses it all."""
        assert shipment.packed is not None
        for transfer in transfers:
            self._table.clear_queue(shipment, transfer)
            transfer.withdraw(shipment.packed.files)
            self._ask(shipment, transfer)

    def _on_answer(
        self, shipment: Shipment, transfer: SinkTransfer, author: str, event: events.Event
    ) -> None:
        order, sink, now_s = shipment.order, transfer.sink, self._clock.now_s
        if transfer.needs and author == sink and isinstance(event, events.Holds | events.Fits):
            transfer.needs, transfer.had_room = 0, True
            self._too_large.pop(sink, None)
        match event:
            case events.Holds() if transfer.withdrawn:
                if author == sink:  # It is committing the shipment, so a receipt should follow.
                    transfer.is_paused = False
                    transfer.await_receipt(now_s)
            case events.Lacks() | events.Rechecked() if transfer.withdrawn:
                self._ask(shipment, transfer)
            case events.Holds():
                if spared := transfer.on_holds(author, event, now_s):
                    order.observer.progressed(sink, sum(map(order.packer.payload_bytes, spared)))
                if transfer.decide_at_s == now_s:
                    self._decide(shipment, transfer)
            case events.Lacks() if transfer.is_hollow:
                compared_bytes = sum(map(order.packer.payload_bytes, transfer.gone))
                order.observer.progressed(sink, -compared_bytes)
                self._table.clear_queue(shipment, transfer)
                transfer.send_in_full()
                self.ask_before_resuming(shipment, transfer)
            case events.Rechecked(bad=bad):
                transfer.lose(bad)
                if isinstance(shipment.kind, AtomicSet):
                    transfer.in_full |= bad
                order.observer.progressed(sink, 0)
            case events.Waiting(reason=reason, needs=needs) if needs > 0 and not transfer.withdrawn:
                self._too_large[sink] = min(needs, self._too_large.get(sink, needs))
                self._table.clear_queue(shipment, transfer)
                transfer.wait_for_room(_space_needed(shipment, transfer) or needs, now_s)
                order.observer.troubled(sink, reason)
            case events.Fits():
                transfer.is_paused = True
                self._ask(shipment, transfer)
            case events.Waiting(reason=reason) | events.Dropped(reason=reason):
                transfer.pause(now_s)
                if author != order.topic.origin:  # What we drop ourselves is reported already.
                    prefix = "" if author == sink else f"{author}: "
                    order.observer.troubled(sink, prefix + reason)
            case events.Refused(index=index, reason=reason) if index < order.files:
                shipment.refusals[sink, index] = reason
            case events.Displaced():
                order.observer.displaced(sink, event)
            case events.Receipt():
                self._releaser.on_receipt(shipment, sink, event)
            case events.Unknown():
                self._on_unknown(shipment, sink)

    def _on_unknown(self, shipment: Shipment, sink: str) -> None:
        """The sink will never take the shipment, nor relay it to the other sinks."""
        if not shipment.must_not_be_cancelled():
            self._releaser.ship_anew(shipment, f"{sink} does not know it, as after a restore")
            return
        others = (each for each in shipment.transfers.values() if each.sink != sink)
        self.withdraw(shipment, [each for each in others if not each.withdrawn])
        self._releaser.stop_waiting_for(shipment, sink)

    def _ask(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        self._emit(Post(shipment.order.topic, [transfer.ask(shipment.name, self._clock.utc_us)]))

    def _decide(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        has_another_route = self._has_another_route(transfer.sink, transfer.vias)
        transfer.decide(shipment.order.topic.origin, has_another_route, self._clock)


def _space_needed(shipment: Shipment, transfer: SinkTransfer) -> int:
    """The bytes that the shipment needs at the transfer's sink, or 0 if that is not known."""
    kind = shipment.kind
    if transfer.is_hollow or isinstance(kind, Query | Reply):
        return 0
    if isinstance(kind, AtomicSet):
        return kind.size
    return space_for(shipment.order.packer.originals())
