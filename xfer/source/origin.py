"""This node as an origin: its sends and its watches, and the shipper that they share."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

from msgspec import structs

from bus.clock import Clock
from bus.link.rates import Pace
from bus.names import Ids, id_of
from bus.streams import Topic
from xfer.actions import Emit, Passed, Post, Report
from xfer.config import Config, Watch
from xfer.errors import UsageError
from xfer.events import Decision, OfSink, Planned, Released, Started, Unknown
from xfer.home import Home
from xfer.ledger.fold import Fact, OpenShipment
from xfer.ledger.keeper import Keeper
from xfer.paths import lies_in
from xfer.source.job import Job
from xfer.source.leftovers import Leftovers
from xfer.source.packing import Terms
from xfer.source.sending import Sending
from xfer.source.shipment import Observer
from xfer.source.shipper import Shipper
from xfer.source.surveyor import Surveyor
from xfer.spool.queues import Queues

if TYPE_CHECKING:
    from xfer.ledger.deliveries import Deliveries
    from xfer.ledger.versions import Versions
    from xfer.source.looking import Looker
    from xfer.source.watcher import Watcher


class Origin:
    def __init__(
        self,
        home: Home,
        keeper: Keeper,
        queues: Queues,
        has_another_route: Callable[[str, set[str]], bool],
        clock: Clock,
        ids: Ids,
        emit: Emit,
    ) -> None:
        self._home, self._keeper, self._clock, self._ids, self._emit = (
            home,
            keeper,
            clock,
            ids,
            emit,
        )
        self._leftovers = Leftovers(keeper, emit)
        self._surveyor = Surveyor(home.key, queues, clock, ids, emit)
        self._new_shipper = partial(
            Shipper, home.key, keeper, queues, self._leftovers, has_another_route, self._covered,
            clock, ids, emit,
        )  # fmt: skip
        # Children have a shipper of their own, or parents that wait for them would take their room.
        self._shipper, self.child_shipper = self._new_shipper(), self._new_shipper()
        self._shippers = [self._shipper, self.child_shipper]
        self._paces: dict[Sending, Pace] = {}  # So has each send with a limit, for the same reason.
        queues.pace_of = self._pace_of
        self.shipper, self.surveyor = self._shipper, self._surveyor
        self.when_settled = self._leftovers.settle
        self.troubles: dict[str, tuple[str, bool]] = {}  # By sink, with whether each is final.
        self._config, self._runs_watches = Config(home.name), False
        self._decisions, self._has_news = keeper.ledger.decisions, False
        self.sendings: list[Sending] = []
        self._watchers: dict[bytes, Watcher] = {}
        self._directories: dict[bytes, tuple[int, int]] = {}  # As first seen since a reload.
        self._versions: Versions | None = None
        self._record: Deliveries | None = None

    def configure(self, config: Config, with_watches: bool) -> None:
        self._config, self._runs_watches = config, with_watches
        self._directories = {}
        self._apply()

    def _apply(self) -> None:
        """The configuration, with what the operator has decided."""
        self._has_news = False
        if self._runs_watches:
            self._leftovers.settle(partial(self._configure_watches, self._config))
        for sink in self._decisions.retired:
            for sending in self.sendings:
                sending.give_up(sink, "it is retired")
            for shipper in self._own_shippers():
                shipper.retire(sink)
        self._leftovers.heed_retirements()

    def send(self, job: Job, report: Callable[[Report], None]) -> Sending:
        for sink in self._decisions.retired.keys() & job.sinks:
            raise UsageError(f"{sink} is retired. If it is back, run `xfer resume {sink}`.")
        terms = Terms(self.topic_of(job.sinks), job.algorithm, rank=self._clock.utc_us)
        shipper = self._new_shipper() if job.rate else self._shipper
        sending = Sending(
            job, terms, self._ids.next(), bytes(self._home.path), self._surveyor, shipper,
            self._leftovers, report, self._clock, self._emit,
        )  # fmt: skip
        self.sendings.append(sending)
        if job.rate:
            self._shippers.append(shipper)
            self._paces[sending] = Pace(job.rate, self._clock)
        if job.dry_run:
            sending.start()
        else:
            self._leftovers.settle(sending.start)
        return sending

    def watchers(self) -> list["Watcher"]:
        return list(reversed(self._watchers.values()))

    def hint(self, paths: Iterable[bytes] | None) -> None:
        """These paths may have changed. None means that any may have."""
        for watcher in self._watchers.values():
            watcher.hint(paths and [path for path in paths if lies_in(path, watcher.watch.dir)])

    def has_more_for(self, sinks: Iterable[str]) -> bool:
        is_looking = not (
            self._leftovers.is_settled() and all(w.is_idle() for w in self._watchers.values())
        )
        return is_looking or any(s.has_more_for(sink) for s in self._shippers for sink in sinks)

    def doubt(self, sink: str) -> None:
        for shipper in self._own_shippers():
            shipper.doubt(sink)

    def log_progress(self) -> None:
        for shipper in self._own_shippers():
            shipper.log_progress()

    def tick(self) -> None:
        self._surveyor.tick()
        for shipper in self._shippers:
            shipper.tick()
        for watcher in self._watchers.values():
            watcher.tick()
        self.sendings = [sending for sending in self.sendings if not sending.account.tally.is_done]
        for sending in self.sendings:
            sending.tick()
        for sending in [s for s in self._paces if s.account.tally.is_done and s.shipper.is_idle()]:
            self._shippers.remove(sending.shipper)
            del self._paces[sending]

    def retry(self) -> None:
        for shipper in self._shippers:
            shipper.retry()
        for watcher in self._watchers.values():
            watcher.retry()

    def cancel_sends(self, sendings: list[Sending], paths: list[bytes]) -> None:
        """Also the unfinished files of earlier sends, for which the sinks keep space."""
        paths = [*paths, *(root.source for sending in sendings for root in sending.roots)]
        for sending in sendings:
            for sink in sending.account.live_sinks():
                sending.give_up(sink, "cancelled by the operator")

        def is_named(plan: Planned) -> bool:
            return any(lies_in(plan.source, path) for path in paths)

        self._leftovers.settle(partial(self._leftovers.supersede, is_named, "by the operator"))

    def reorder_sends(self, sendings: list[Sending], priority: int) -> None:
        for sending in sendings:
            sending.terms = structs.replace(sending.terms, priority=priority)
            shipper = sending.shipper
            shipper.reorder(dict.fromkeys(shipper.orders_of(sending.account), priority))

    def unfinished(self) -> list[bytes]:
        """The files that earlier sends left half sent."""
        plans = (known.plan for known in self._keeper.ledger.own_shipments())
        return [plan.source for plan in plans if plan.source and not plan.watch]

    def looker(self, watch: Watch, config: Config) -> "Looker":
        from xfer.ledger.versions import Versions
        from xfer.source.looking import Looker

        self._versions = self._versions or Versions(self._home.index, self._keeper.log)
        marks = self._decisions.marks.copy()
        if not watch.notice:
            return Looker(watch, config, bytes(self._home.path), self._versions, marks)
        from xfer.ledger.deliveries import Deliveries
        from xfer.source.reviewing import NoticeLooker

        record = self._record = self._record or Deliveries(self._home.index, self._keeper.log)
        return NoticeLooker(watch, config, bytes(self._home.path), self._versions, marks, record)

    def pump(self) -> None:
        if self._has_news:
            self._apply()
        for sending in self.sendings:
            sending.pump()
        for watcher in self._watchers.values():
            watcher.pump()
        for shipper in self._shippers:
            shipper.pump()

    def on_passed(self, passed: Passed) -> None:
        self._surveyor.on_passed(passed)
        for shipper in self._shippers:
            shipper.on_passed(passed)

    def on_fact(self, fact: Fact) -> None:
        self._has_news |= isinstance(fact.event, Decision)
        for sink in fact.topic.sinks if isinstance(fact.event, Started) else ():
            self._surveyor.disturbed(sink)
        # Whatever the clock says, a new version must rank above all that a sink has had from us.
        if isinstance(fact.event, OfSink) and fact.shipment is None:
            self._ids.move_past(id_of(fact.event.shipment))
        elif isinstance(fact.event, Unknown):
            self._ids.move_past(fact.event.highest)
        self._surveyor.on_fact(fact)
        for shipper in self._shippers:
            shipper.on_fact(fact)

    def rerouted(self, sink: str) -> None:
        self._surveyor.disturbed(sink)
        for shipper in self._shippers:
            shipper.disturbed(sink)

    def moved(self, sinks: Iterable[str], packet_bytes: int) -> None:
        for sending in self.sendings:
            for sink in sinks:
                sending.account.moved(sink, packet_bytes)

    def troubled(self, sinks: Iterable[str], reason: str, is_final: bool = False) -> None:
        self.troubles |= dict.fromkeys(sinks, (reason, is_final))
        for sending in self.sendings:
            for sink in sinks:
                if is_final:
                    sending.give_up(sink, reason)
                else:
                    sending.account.troubled(sink, reason)

    def _own_shippers(self) -> list[Shipper]:
        """Those that ship originals."""
        return [shipper for shipper in self._shippers if shipper is not self.child_shipper]

    def _pace_of(self, names: Sequence[str]) -> Pace | None:
        """A child packet inherits its parent's names, and so its limit."""
        paces = self._paces.items()
        return next((pace for s, pace in paces if any(map(s.shipper.has_planned, names))), None)

    def topic_of(self, sinks: tuple[str, ...]) -> Topic:
        return Topic(self._home.name, tuple(sorted({*sinks, *self._config.monitors})))

    def _covered(self, observer: Observer) -> list[bytes]:
        """The paths that others are shipping, which this one must therefore not delete."""
        sendings = [s for s in self.sendings if s.account is not observer]
        covered = [root.source for s in sendings if not s.account.tally.is_done for root in s.roots]
        if observer not in self._watchers.values():
            covered += [watcher.watch.dir for watcher in self._watchers.values() if watcher.orders]
        return covered

    def _configure_watches(self, config: Config) -> None:
        """Open shipments go on under a changed watch, as long as all their sinks are wanted."""
        old, self._watchers = self._watchers, {}
        watches = {self._identity(watch, config): watch for watch in reversed(config.watches)}
        heirs = {identity: old.pop(identity) for identity in watches if identity in old}
        for watcher in old.values():
            free = (
                i
                for i, w in watches.items()
                if i not in heirs
                and _goes_on(w, watcher.watch.dir, watcher.watch.to)
                and bool(w.notice) == bool(watcher.watch.notice)
            )
            if identity := next(free, None):
                heirs[identity] = watcher
            else:
                watcher.stop()
        for identity, watch in watches.items():
            self._start_watch(identity, watch, config, heirs.get(identity))
        leftovers, self._leftovers.of_watches = self._leftovers.of_watches, []
        for known in leftovers:
            self._restore(known)

    def _identity(self, watch: Watch, config: Config) -> bytes:
        """Covers all that decides which files are the watch's own, and where they go."""
        kin = [w for w in config.watches if w.dir != watch.dir and lies_in(w.dir, watch.dir)]
        kin += [w for w in config.watches[: config.watches.index(watch) + 1] if w.dir == watch.dir]
        terms: tuple[object, ...] = (
            [(w.dir, w.include, w.exclude, w.growing) for w in kin],
            watch.to,
        )
        terms += ("notice",) if watch.notice else ()
        return b"%b#%b" % (watch.dir, sha256(repr(terms).encode()).hexdigest()[:8].encode())

    def _start_watch(
        self, identity: bytes, watch: Watch, config: Config, heir: "Watcher | None"
    ) -> None:
        from xfer.source.watcher import Watcher

        if watch.notice and not heir:
            from xfer.source.intake import Intake

            heir = Intake(self._shipper, self._keeper.ledger, self._clock, self._ids, self._emit)
        watcher = heir or Watcher(self._shipper, self._keeper.ledger, self._clock, self._emit)
        retired = self._decisions.retired.keys()
        left = watch.without(retired)
        is_paused = watch.dir in self._decisions.paused_watches or not left.to
        looker = self.looker(left, config.without(retired))
        looker.directories = self._directories
        watcher.configure(identity, self.topic_of(watch.to), left, looker, is_paused)
        self._watchers[identity] = watcher

    def _restore(self, known: OpenShipment) -> None:
        plan, directory = known.plan, known.plan.watch.rpartition(b"#")[0]
        sinks = tuple(sink for sink in plan.to if sink not in self._decisions.retired)
        others = (w for w in self._watchers.values() if _goes_on(w.watch, directory, sinks))
        if heir := self._watchers.get(plan.watch) or next(others, None):
            cargo = self._leftovers.cargo_of(known)
            order = heir.adopt(plan, cargo, known.packed.files if known.packed else 0)
            order.topic, order.satisfied_us = known.topic, known.satisfied_us
            self._shipper.restore(order, known)
        else:
            reason = "its watch was changed or removed"
            self._emit(
                Post(
                    known.topic,
                    [Released(plan.shipment, cancelled=reason, holders=known.holders())],
                )
            )


def _goes_on(watch: Watch, directory: bytes, sinks: tuple[str, ...]) -> bool:
    return watch.dir == directory and set(sinks) <= set(watch.to)
