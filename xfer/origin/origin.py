"""Run this node as an origin: its sends, its watches, and the shippers that serve them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from msgspec import structs

from bus.clock import Clock
from bus.link.rates import Pace
from bus.names import Ids, id_of
from bus.signed_streams import Topic
from xfer.base.actions import Emit, Passed, Report
from xfer.base.errors import UsageError
from xfer.config.home import Home
from xfer.config.model import Config, Watch
from xfer.formats.events import Decision, OfSink, Planned, Started, Unknown, Unsound
from xfer.fs.paths import lies_in
from xfer.ledger.fold import Fact
from xfer.ledger.ledger_store import LedgerStore
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.origin.inputs.send.sink_survey import Surveyor
from xfer.origin.inputs.send.task import SendTask
from xfer.origin.inputs.watch_manager import WatchManager
from xfer.origin.release.delete import Freer
from xfer.origin.release.writer_evidence import FileClocks
from xfer.origin.ship.packing import ShipmentSettings
from xfer.origin.ship.recovery import RecoveredShipments
from xfer.origin.ship.shipment import Observer
from xfer.origin.ship.shipper import Shipper
from xfer.transport.spool.queues import Queues


class Origin:
    """Owns the node's sends, watches and shippers, and passes the node's events to each."""

    def __init__(
        self,
        home: Home,
        ledger_store: LedgerStore,
        queues: Queues,
        has_another_route: Callable[[str, set[str]], bool],
        clock: Clock,
        ids: Ids,
        emit: Emit,
    ) -> None:
        self._home, self._ledger_store = home, ledger_store
        self._clock, self._ids, self._emit = clock, ids, emit
        self._recovered = recovered = RecoveredShipments(ledger_store, emit)
        self.surveyor = Surveyor(home.key, queues, clock=clock, ids=ids, emit=emit)
        file_clocks = FileClocks()
        self._new_shipper = partial(
            Shipper,
            key=home.key,
            ledger_store=ledger_store,
            queues=queues,
            recovered=recovered,
            freer=Freer(file_clocks),
            has_another_route=has_another_route,
            busy_paths=self._busy_paths,
            clock=clock,
            ids=ids,
            emit=emit,
        )
        self.shipper = shipper = self._new_shipper()
        # The child shipments of split hops have a shipper of their own. Otherwise the packets that
        # wait to be split would use up the read-ahead that their children need.
        self.child_shipper = self._new_shipper()
        self._shippers = [self.shipper, self.child_shipper]
        # Each rate-limited send also has its own shipper, so that its slow packets do not use up
        # the others' read-ahead.
        self._paces: dict[SendTask, Pace] = {}
        self.troubles: dict[str, tuple[str, bool]] = {}  # By sink: why, and whether it is final.
        self._config, self._runs_watches = Config(home.name), False
        self._decisions, self._has_new_decision = ledger_store.ledger.decisions, False
        self.sends: list[SendTask] = []
        self.watches = WatchManager(
            home, ledger_store, shipper, recovered, file_clocks, self.topic_of, clock, ids, emit
        )

    def configure(self, config: Config, with_watches: bool) -> None:
        self._config, self._runs_watches = config, with_watches
        self.watches.accept_new_directories()
        self._apply()

    def set_watches(self, watches: tuple[Watch, ...]) -> None:
        """Change the watches. Unlike a reload, this accepts no replaced watch directory."""
        self._config = structs.replace(self._config, watches=watches)
        self.when_recovered(lambda: self.watches.configure(self._config, only_changed=True))

    def _apply(self) -> None:
        """Apply the configuration, and the operator's decisions such as retiring a sink."""
        self._has_new_decision = False
        if self._runs_watches:
            self.when_recovered(partial(self.watches.configure, self._config))
        for sink in self._decisions.retired:
            for send in self.sends:
                send.give_up(sink, "it is retired")
            for shipper in self._own_shippers():
                shipper.retire(sink)
        self._recovered.cancel_for_retired_sinks()

    def send(self, job: SendJob, report: Callable[[Report], None]) -> SendTask:
        for sink in self._decisions.retired.keys() & job.sinks:
            raise UsageError(f"{sink} is retired. If it is back, run `xfer resume {sink}`.")
        job_id, shipper = self._ids.next(), self._new_shipper() if job.rate else self.shipper
        settings = ShipmentSettings(
            self.topic_of(job.sinks),
            job.algorithm,
            into_depth=len(job.into.split(b"/")) if job.into else 0,
            rank=self._clock.utc_us,
            lane=("read", job_id),
        )
        send = SendTask(
            job,
            settings=settings,
            job_id=job_id,
            home=bytes(self._home.path),
            other_moves=[s for s in self.sends if _is_same_move(job, s.progress.job)],
            surveyor=self.surveyor,
            shipper=shipper,
            recovered=self._recovered,
            ledger_store=self._ledger_store,
            report=report,
            clock=self._clock,
            emit=self._emit,
        )
        self.sends.append(send)
        if job.rate:
            self._shippers.append(shipper)
            self._paces[send] = Pace(job.rate, self._clock)
        if job.dry_run:
            send.start()
        else:
            self.when_recovered(send.start)
        return send

    def when_recovered(self, then: Callable[[], None]) -> None:
        """Call back once the shipments that an earlier process left open have been taken up."""
        self._recovered.when_recovered(then)

    def has_more_for(self, sinks: Iterable[str]) -> bool:
        """Whether more packets may be about to be queued for any of these sinks."""
        is_scanning = not all(watcher.is_idle() for watcher in self.watches)
        schedulers = [shipper.scheduler for shipper in self._shippers]
        return is_scanning or any(s.has_more_for(sink) for s in schedulers for sink in sinks)

    def on_sink_restored(self, sink: str) -> None:
        for shipper in self._own_shippers():
            shipper.on_sink_restored(sink)

    def log_progress(self) -> None:
        for shipper in self._own_shippers():
            shipper.log_progress()

    def tick(self) -> None:
        self.surveyor.tick()
        for shipper in self._shippers:
            shipper.tick()
        for watcher in self.watches:
            watcher.tick()
        self.sends = [send for send in self.sends if not send.progress.tally.is_done]
        for send in self.sends:
            send.tick()
        for send in [s for s in self._paces if s.progress.tally.is_done and s.shipper.is_idle()]:
            self._shippers.remove(send.shipper)
            del self._paces[send]

    def retry(self) -> None:
        for shipper in self._shippers:
            shipper.retry()
        for watcher in self.watches:
            watcher.retry()

    def cancel_sends(self, sends: list[SendTask], paths: list[bytes]) -> None:
        """Cancel these sends, and what earlier sends left half sent under the same paths."""
        paths = [*paths, *(root.source for send in sends for root in send.roots)]
        for send in sends:
            for sink in send.progress.live_sinks():
                send.give_up(sink, "cancelled by the operator")

        def is_named(plan: Planned) -> bool:
            return any(lies_in(plan.source, path) for path in paths)

        self.when_recovered(partial(self._recovered.supersede, is_named, "by the operator"))

    def refuse_sends(self, reason: str) -> None:
        """End the sends that are still waiting to start."""
        for send in self.sends:
            if not (send.roots or send.progress.job.dry_run):
                for sink in send.progress.live_sinks():
                    send.give_up(sink, reason)
                send.progress.tally.is_done = True

    def reorder_sends(self, sends: list[SendTask], priority: int) -> None:
        for send in sends:
            send.settings = structs.replace(send.settings, priority=priority)
            send.shipper.reorder(dict.fromkeys(send.shipper.orders_of(send.progress), priority))

    def unfinished(self) -> list[bytes]:
        """The files that earlier sends left half sent."""
        plans = (known.plan for known in self._ledger_store.ledger.own_shipments())
        return [plan.source for plan in plans if plan.source and not plan.watch]

    def pump(self) -> None:
        if self._has_new_decision:
            self._apply()
        for send in self.sends:
            send.pump()
        for watcher in self.watches:
            watcher.pump()
        for shipper in self._shippers:
            shipper.pump()

    def on_passed(self, passed: Passed) -> None:
        self.surveyor.on_passed(passed)
        for shipper in self._shippers:
            shipper.on_passed(passed)

    def on_fact(self, fact: Fact) -> None:
        self._has_new_decision |= isinstance(fact.event, Decision)
        if isinstance(fact.event, Started):
            for sink in fact.topic.sinks:
                self.surveyor.disturbed(sink)
        # Whatever the clock says, a new version must rank above all that a sink has had from us.
        if isinstance(fact.event, OfSink) and fact.shipment is None:
            self._ids.move_past(id_of(fact.event.shipment))
        elif isinstance(fact.event, Unknown):
            self._ids.move_past(fact.event.highest)
        elif isinstance(fact.event, Unsound):
            self._on_unsound(fact.event)
        self.surveyor.on_fact(fact)
        for shipper in self._shippers:
            shipper.on_fact(fact)

    def _on_unsound(self, finding: Unsound) -> None:
        """No shipment that is open now may free that original."""
        for send in self.sends:
            if send.progress.job.move and finding.sink in send.progress.job.sinks:
                send.progress.unsound.add(finding.source)
        for watcher in self.watches:
            if lies_in(finding.source, watcher.watch.dir):
                watcher.orders.on_unsound()

    def rerouted(self, sink: str) -> None:
        """One of the routes to the sink has gone, perhaps with packets on it."""
        self.surveyor.disturbed(sink)
        for shipper in self._shippers:
            shipper.disturbed(sink)

    def moved(self, sinks: Iterable[str], packet_bytes: int) -> None:
        """That many bytes have crossed a link on the way to these sinks."""
        for send in self.sends:
            for sink in sinks:
                send.progress.moved(sink, packet_bytes)

    def troubled(self, sinks: Iterable[str], reason: str, is_final: bool = False) -> None:
        """These sinks cannot be reached. If that is final, the sends give up on them."""
        self.troubles |= dict.fromkeys(sinks, (reason, is_final))
        for send in self.sends:
            for sink in sinks:
                if is_final:
                    send.give_up(sink, reason)
                else:
                    send.progress.troubled(sink, reason)

    def _own_shippers(self) -> list[Shipper]:
        """The shippers of originals, as opposed to child shipments."""
        return [shipper for shipper in self._shippers if shipper is not self.child_shipper]

    def pace_of(self, names: Sequence[str]) -> Pace | None:
        """The rate limit for a packet of these shipments. A child inherits its parent's."""
        paces = self._paces.items()
        return next((pace for s, pace in paces if any(map(s.shipper.order_of, names))), None)

    def topic_of(self, sinks: tuple[str, ...]) -> Topic:
        return Topic(self._home.name, tuple(sorted({*sinks, *self._config.monitors})))

    def _busy_paths(self, observer: Observer) -> list[bytes]:
        """The paths that other sends or watches are shipping, which this one must not delete."""
        sends = [s for s in self.sends if s.progress is not observer and s.is_shipping()]
        busy_paths = [root.source for send in sends for root in send.roots]
        if not any(watcher.orders is observer for watcher in self.watches):
            busy_paths += [watcher.watch.dir for watcher in self.watches if watcher.orders.open]
        return busy_paths


def _is_same_move(job: SendJob, other: SendJob) -> bool:
    """Whether both jobs are moves to the same sinks, so that one must wait for the other."""
    are_moves = job.move and other.move and not (job.dry_run or other.dry_run)
    return are_moves and job.sinks == other.sinks
