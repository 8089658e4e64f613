"""Ask after the packets that have left, and act on what sinks and relays say of them."""

from collections.abc import Callable

from bus.clock import Clock
from xfer.base.actions import Emit, Post
from xfer.base.ranges import Ranges
from xfer.formats import events
from xfer.origin.ship.releaser import Releaser
from xfer.origin.ship.set_packing import space_for
from xfer.origin.ship.shipment import Shipment
from xfer.origin.ship.sink_transfer import SinkTransfer


class Retransmitter:
    def __init__(
        self,
        name: str,
        releaser: Releaser,
        clear_queue: Callable[[Shipment, SinkTransfer], None],
        has_another_route: Callable[[str, set[str]], bool],
        clock: Clock,
        emit: Emit,
    ) -> None:
        self._name, self._releaser, self._clear_queue = name, releaser, clear_queue
        self._has_another_route, self._clock, self._emit = has_another_route, clock, emit
        self._too_large: dict[str, int] = {}  # By sink: the fewest bytes that have not fitted.

    def on_due(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        now_s = self._clock.now_s
        if transfer.decide_at_s is not None and transfer.decide_at_s <= now_s:
            self._decide(transfer)
        if transfer.ask_at_s is not None and transfer.ask_at_s <= now_s:
            self.ask(shipment, transfer)

    def on_word(self, shipment: Shipment, author: str, event: events.Event) -> SinkTransfer | None:
        """From a sink or a relay. Returns the leg that it may have changed."""
        sink = event.sink if isinstance(event, events.Holds | events.Dropped) else author
        transfer, order = shipment.transfers.get(sink), shipment.order
        if not isinstance(event, events.Unknown):
            if transfer:
                self._on_answer(shipment, transfer, author, event)
        elif transfer:
            self._on_unknown(shipment, sink)
        elif not (shipment.is_closed or author in order.plan.to):
            # A relay has missed the plan. Its word must not have anything delivered twice.
            self._emit(Post(order.topic, [order.plan]))
        return transfer

    def ask(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        self._emit(Post(shipment.order.topic, [transfer.ask(shipment.name, self._clock.utc_us)]))

    def ask_before_resuming(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        plan = shipment.order.plan
        if plan.resumes and (plan.set_files or not transfer.is_hollow):
            transfer.is_paused = True
            self.ask(shipment, transfer)

    def ask_if_short_of_room(self, shipment: Shipment, transfer: SinkTransfer) -> None:
        """Before a leg's first packet. Once a sink has lacked room, only small ones go unasked."""
        too_large = self._too_large.get(transfer.sink)
        if (
            too_large is None
            or transfer.had_room
            or transfer.gone
            or transfer.out
            or not transfer.is_ready()
        ):
            return
        if (size := _space_needed(shipment, transfer)) > too_large // 2:
            transfer.needs = size
            self.ask(shipment, transfer)

    def withdraw(self, shipment: Shipment, transfers: list[SinkTransfer]) -> None:
        assert shipment.packed is not None
        for transfer in transfers:
            self._clear_queue(shipment, transfer)
            transfer.withdraw(shipment.packed.files)
            self.ask(shipment, transfer)

    def _on_answer(
        self, shipment: Shipment, transfer: SinkTransfer, author: str, event: events.Event
    ) -> None:
        order, sink, now_s = shipment.order, transfer.sink, self._clock.now_s
        if transfer.needs and author == sink and isinstance(event, events.Holds | events.Fits):
            transfer.needs, transfer.had_room = 0, True
            self._too_large.pop(sink, None)
        match event:
            case events.Holds() if transfer.withdrawn:
                if transfer.is_turned_down(author, event, now_s):
                    self._releaser.do_without(shipment, sink)
            case events.Lacks() | events.Rechecked() if transfer.withdrawn:
                self.ask(shipment, transfer)
            case events.Holds():
                if spared := transfer.on_holds(author, event, now_s):
                    order.observer.progressed(sink, sum(map(order.packer.payload_bytes, spared)))
                if transfer.decide_at_s == now_s:
                    self._decide(transfer)
            case events.Lacks() if transfer.is_hollow:
                order.observer.progressed(
                    sink, -sum(map(order.packer.payload_bytes, transfer.gone))
                )
                self._clear_queue(shipment, transfer)
                transfer.send_in_full()
                self.ask_before_resuming(shipment, transfer)
            case events.Rechecked(bad=bad):
                transfer.lose(bad)
                transfer.in_full |= bad if order.plan.set_files else Ranges()
                order.observer.progressed(sink, 0)
            case events.Waiting(reason=reason, needs=needs) if needs > 0 and not transfer.withdrawn:
                self._too_large[sink] = min(needs, self._too_large.get(sink, needs))
                self._clear_queue(shipment, transfer)
                transfer.wait_for_room(_space_needed(shipment, transfer) or needs, now_s)
                order.observer.troubled(sink, reason)
            case events.Fits():
                transfer.is_paused = True
                self.ask(shipment, transfer)
            case events.Waiting(reason=reason) | events.Dropped(reason=reason):
                transfer.pause(now_s)
                if author != order.topic.origin:  # What we drop ourselves is reported already.
                    order.observer.troubled(
                        sink, reason if author == sink else f"{author}: {reason}"
                    )
            case events.Refused(index=index, reason=reason) if index < order.files:
                shipment.refusals[sink, index] = reason
            case events.Displaced():
                order.observer.displaced(sink, event)
            case events.Receipt():
                self._releaser.on_receipt(shipment, sink, event)

    def _on_unknown(self, shipment: Shipment, sink: str) -> None:
        """That sink will never take it, nor pass it on to the others."""
        if not shipment.must_not_be_cancelled():
            self._releaser.ship_anew(shipment, f"{sink} does not know it, as after a restore")
            return
        others = [
            transfer
            for transfer in shipment.transfers.values()
            if transfer.sink != sink and not transfer.withdrawn
        ]
        self.withdraw(shipment, others)
        self._releaser.do_without(shipment, sink)

    def _decide(self, transfer: SinkTransfer) -> None:
        transfer.decide(
            self._name, self._has_another_route(transfer.sink, transfer.vias), self._clock
        )


def _space_needed(shipment: Shipment, transfer: SinkTransfer) -> int:
    """At the leg's sink, or 0 if that is not known."""
    plan = shipment.order.plan
    if transfer.is_hollow or plan.asks or plan.answers:
        return 0
    return plan.set_bytes if plan.set_files else space_for(shipment.order.packer.originals())
