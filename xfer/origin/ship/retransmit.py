"""Ask after the packets that have left, and act on what sinks and relays say of them."""

from collections.abc import Callable

from bus.clock import Clock
from xfer.base.actions import Emit, Post
from xfer.base.ranges import Ranges
from xfer.formats import events
from xfer.origin.release.releaser import Releaser
from xfer.origin.ship.set_packing import space_for, too_old
from xfer.origin.ship.shipment import Shipment
from xfer.origin.ship.sink_transfer import Leg


class Chaser:
    def __init__(
        self,
        name: str,
        releaser: Releaser,
        clear_queue: Callable[[Shipment, Leg], None],
        has_another_route: Callable[[str, set[str]], bool],
        clock: Clock,
        emit: Emit,
    ) -> None:
        self._name, self._releaser, self._clear_queue = name, releaser, clear_queue
        self._has_another_route, self._clock, self._emit = has_another_route, clock, emit
        self._too_large: dict[str, int] = {}  # By sink: the fewest bytes that have not fitted.

    def on_due(self, shipment: Shipment, leg: Leg) -> None:
        now_s = self._clock.now_s
        if leg.decide_at_s is not None and leg.decide_at_s <= now_s:
            self._decide(leg)
        if leg.ask_at_s is not None and leg.ask_at_s <= now_s:
            self.ask(shipment, leg)

    def on_word(self, shipment: Shipment, author: str, event: events.Event) -> Leg | None:
        """From a sink or a relay. Returns the leg that it may have changed."""
        sink = event.sink if isinstance(event, events.Holds | events.Dropped) else author
        leg, order = shipment.legs.get(sink), shipment.order
        if not isinstance(event, events.Unknown):
            if leg:
                self._on_answer(shipment, leg, author, event)
        elif leg:
            self._on_unknown(shipment, sink)
        elif not (shipment.is_closed or author in order.plan.to):
            # A relay has missed the plan. Its word must not have anything delivered twice.
            self._emit(Post(order.topic, [order.plan]))
        return leg

    def ask(self, shipment: Shipment, leg: Leg) -> None:
        self._emit(Post(shipment.order.topic, [leg.ask(shipment.name, self._clock.utc_us)]))

    def ask_before_resuming(self, shipment: Shipment, leg: Leg) -> None:
        plan = shipment.order.plan
        if plan.resumes and (plan.set_files or not leg.is_hollow):
            leg.is_paused = True
            self.ask(shipment, leg)

    def ask_if_short_of_room(self, shipment: Shipment, leg: Leg) -> None:
        """Before a leg's first packet. Once a sink has lacked room, only small ones go unasked."""
        too_large = self._too_large.get(leg.sink)
        if too_large is None or leg.had_room or leg.gone or leg.out or not leg.is_ready():
            return
        if (size := _space_needed(shipment, leg)) > too_large // 2:
            leg.needs = size
            self.ask(shipment, leg)

    def withdraw(self, shipment: Shipment, legs: list[Leg]) -> None:
        assert shipment.packed is not None
        for leg in legs:
            self._clear_queue(shipment, leg)
            leg.withdraw(shipment.packed.files)
            self.ask(shipment, leg)

    def _on_answer(self, shipment: Shipment, leg: Leg, author: str, event: events.Event) -> None:
        order, sink, now_s = shipment.order, leg.sink, self._clock.now_s
        if isinstance(event, events.Holds) and order.plan.set_files and not event.sets:
            order.observer.troubled(sink, too_old(author))
        if leg.needs and author == sink and isinstance(event, events.Holds | events.Fits):
            leg.needs, leg.had_room = 0, True
            self._too_large.pop(sink, None)
        match event:
            case events.Holds() if leg.withdrawn:
                if leg.is_turned_down(author, event, now_s):
                    self._releaser.do_without(shipment, sink)
            case events.Lacks() | events.Rechecked() if leg.withdrawn:
                self.ask(shipment, leg)
            case events.Holds():
                if spared := leg.on_holds(author, event, now_s):
                    order.observer.progressed(sink, sum(map(order.cargo.payload_bytes, spared)))
                if leg.decide_at_s == now_s:
                    self._decide(leg)
            case events.Lacks() if leg.is_hollow:
                order.observer.progressed(sink, -sum(map(order.cargo.payload_bytes, leg.gone)))
                self._clear_queue(shipment, leg)
                leg.send_in_full()
                self.ask_before_resuming(shipment, leg)
            case events.Rechecked(bad=bad):
                leg.lose(bad)
                leg.in_full |= bad if order.plan.set_files else Ranges()
                order.observer.progressed(sink, 0)
            case events.Waiting(reason=reason, needs=needs) if needs > 0 and not leg.withdrawn:
                self._too_large[sink] = min(needs, self._too_large.get(sink, needs))
                self._clear_queue(shipment, leg)
                leg.wait_for_room(_space_needed(shipment, leg) or needs, now_s)
                order.observer.troubled(sink, reason)
            case events.Fits():
                leg.is_paused = True
                self.ask(shipment, leg)
            case events.Waiting(reason=reason) | events.Dropped(reason=reason):
                leg.pause(now_s)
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
        others = [leg for leg in shipment.legs.values() if leg.sink != sink and not leg.withdrawn]
        self.withdraw(shipment, others)
        self._releaser.do_without(shipment, sink)

    def _decide(self, leg: Leg) -> None:
        leg.decide(self._name, self._has_another_route(leg.sink, leg.vias), self._clock)


def _space_needed(shipment: Shipment, leg: Leg) -> int:
    """At the leg's sink, or 0 if that is not known."""
    plan = shipment.order.plan
    if leg.is_hollow or plan.asks or plan.answers:
        return 0
    return plan.set_bytes if plan.set_files else space_for(shipment.order.cargo.originals())
