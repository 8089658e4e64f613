"""This node as an origin: its sends and its watches, and the shipper that they share."""

from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import TYPE_CHECKING

from msgspec import structs

from bus.clock import Clock
from bus.names import Ids
from bus.streams import Chain, Position, Topic
from xfer.actions import Emit, Passed, Post, Report
from xfer.config import Config, Watch
from xfer.events import Released, Started
from xfer.home import Home
from xfer.ledger.fold import Fact
from xfer.ledger.keeper import Keeper
from xfer.paths import lies_in
from xfer.source import recall
from xfer.source.job import Job
from xfer.source.leftovers import Leftovers
from xfer.source.packing import Terms
from xfer.source.sending import Sending
from xfer.source.shipment import Observer
from xfer.source.shipper import Shipper
from xfer.source.surveyor import Surveyor
from xfer.spool.queues import Queues

if TYPE_CHECKING:
    from xfer.ledger.versions import Versions
    from xfer.source.watcher import Watcher


class Origin:
    def __init__(
        self,
        home: Home,
        keeper: Keeper,
        queues: Queues,
        route_count: Callable[[str], int],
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
        # Children have a shipper of their own, or parents that wait for them would take their room.
        self._shipper, self.child_shipper = (
            Shipper(
                home.key,
                keeper,
                queues,
                self._leftovers,
                route_count,
                self._covered,
                clock,
                ids,
                emit,
            )
            for _ in range(2)
        )
        self._shippers = (self._shipper, self.child_shipper)
        self._monitors: tuple[str, ...] = ()
        self._sendings: list[Sending] = []
        self._watchers: dict[bytes, Watcher] = {}
        self.versions: Versions | None = None

    def configure(self, config: Config, with_watches: bool) -> None:
        self._monitors = config.monitors
        if with_watches:
            self._leftovers.settle(lambda: self._configure_watches(config))

    def send(self, job: Job, report: Callable[[Report], None]) -> Sending:
        terms = Terms(self._topic(job.sinks), job.algorithm, rank=self._clock.utc_us)
        sending = Sending(
            job, terms, self._ids.next(), bytes(self._home.path), self._surveyor, self._shipper,
            self._leftovers, report, self._clock, self._emit,
        )  # fmt: skip
        self._sendings.append(sending)
        if job.dry_run:
            sending.start()
        else:
            self._leftovers.settle(sending.start)
        return sending

    def hint(self, paths: Iterable[bytes] | None) -> None:
        """These paths may have changed. None means that any may have."""
        for watcher in self._watchers.values():
            watcher.hint(paths and [path for path in paths if lies_in(path, watcher.watch.dir)])

    def has_more_for(self, sinks: Iterable[str]) -> bool:
        is_looking = not (
            self._leftovers.is_settled() and all(w.is_idle() for w in self._watchers.values())
        )
        return is_looking or any(s.has_more_for(sink) for s in self._shippers for sink in sinks)

    def log_progress(self) -> None:
        self._shipper.log_progress()

    def tick(self) -> None:
        self._surveyor.tick()
        for shipper in self._shippers:
            shipper.tick()
        for watcher in self._watchers.values():
            watcher.tick()
        self._sendings = [
            sending for sending in self._sendings if not sending.account.tally.is_done
        ]
        for sending in self._sendings:
            sending.tick()

    def pump(self) -> None:
        for sending in self._sendings:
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
        for sink in fact.topic.sinks if isinstance(fact.event, Started) else ():
            self._surveyor.disturbed(sink)
        self._surveyor.on_fact(fact)
        for shipper in self._shippers:
            shipper.on_fact(fact)

    def rerouted(self, sink: str) -> None:
        self._surveyor.disturbed(sink)
        for shipper in self._shippers:
            shipper.disturbed(sink)

    def moved(self, sinks: Iterable[str], packet_bytes: int) -> None:
        for sending in self._sendings:
            for sink in sinks:
                sending.account.moved(sink, packet_bytes)

    def troubled(self, sinks: Iterable[str], reason: str, is_final: bool = False) -> None:
        for sending in self._sendings:
            for sink in sinks:
                if is_final:
                    sending.give_up(sink, reason)
                else:
                    sending.account.troubled(sink, reason)

    def _topic(self, sinks: tuple[str, ...]) -> Topic:
        return Topic(self._home.name, tuple(sorted({*sinks, *self._monitors})))

    def _covered(self, observer: Observer) -> list[bytes]:
        """The paths that others are shipping, which this one must therefore not delete."""
        sendings = [s for s in self._sendings if s.account is not observer]
        covered = [root.source for s in sendings if not s.account.tally.is_done for root in s.roots]
        if observer not in self._watchers.values():
            covered += [watcher.watch.dir for watcher in self._watchers.values() if watcher.orders]
        return covered

    def _synced(self) -> dict[Chain, Position]:
        own = self._home.name
        positions = self._keeper.ledger.positions.items()
        return {chain: at for chain, at in positions if chain.author == own == chain.topic.origin}

    def _configure_watches(self, config: Config) -> None:
        old, self._watchers = self._watchers, {}
        for watch in config.watches:
            self._start_watch(watch, config, old)
        for watcher in old.values():
            watcher.stop()
        leftovers, self._leftovers.of_watches = self._leftovers.of_watches, []
        for known in leftovers:
            if heir := self._watchers.get(known.plan.watch):
                cargo = recall.cargo(self._keeper.log, known)
                order = heir.adopt(known.plan, cargo, known.packed.files if known.packed else 0)
                order.topic, order.grace_ends_us = known.topic, known.grace_ends_us
                self._shipper.restore(order, known)
            else:
                released = Released(
                    known.plan.shipment, cancelled="its watch was changed or removed"
                )
                self._emit(Post(known.topic, [structs.replace(released, holders=known.holders())]))

    def _start_watch(self, watch: Watch, config: Config, old: "dict[bytes, Watcher]") -> None:
        from xfer.ledger.versions import Versions
        from xfer.source.looking import Looker
        from xfer.source.watcher import Watcher

        # All that decides which files are its own and where they go. The rest may change freely.
        kin = [w for w in config.watches if w.dir != watch.dir and lies_in(w.dir, watch.dir)]
        kin += [w for w in config.watches[: config.watches.index(watch) + 1] if w.dir == watch.dir]
        terms = (
            [(w.dir, w.include, w.exclude, w.growing) for w in kin],
            self._topic(watch.to),
            watch.to,
        )
        identity = b"%b#%b" % (watch.dir, sha256(repr(terms).encode()).hexdigest()[:8].encode())
        if identity in self._watchers:
            return
        self.versions = self.versions or Versions(self._home.index, self._keeper.log)
        watcher = old.pop(identity, None) or Watcher(
            identity, self._topic(watch.to), self._shipper, self._synced, self._clock, self._emit
        )
        watcher.configure(watch, Looker(watch, config, bytes(self._home.path), self.versions))
        self._watchers[identity] = watcher
