"""Keep one watcher for each configured watch, through reloads, decisions and restarts."""

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from typing import TYPE_CHECKING

from bus.clock import Clock
from bus.names import Ids
from bus.signed_streams import Topic
from xfer.base.actions import Emit, Post
from xfer.config.home import Home
from xfer.config.model import Config, Watch
from xfer.formats.events import Released
from xfer.fs.paths import lies_in
from xfer.ledger.fold import OpenShipment
from xfer.ledger.ledger_store import LedgerStore
from xfer.origin.release.writer_evidence import FileClocks
from xfer.origin.ship.recovery import RecoveredShipments
from xfer.origin.ship.shipper import Shipper

if TYPE_CHECKING:  # Imported late, so that a one-off send starts quickly.
    from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex
    from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
    from xfer.origin.inputs.watch.directory import DirectoryIdentity
    from xfer.origin.inputs.watch.scanner import WatchScanner
    from xfer.origin.inputs.watch.watcher import Watcher


class WatchManager:
    """Owns a node's watchers and the indexes that they share."""

    def __init__(
        self,
        home: Home,
        ledger_store: LedgerStore,
        shipper: Shipper,
        recovered: RecoveredShipments,
        file_clocks: FileClocks,
        topic_of: Callable[[tuple[str, ...]], Topic],
        clock: Clock,
        ids: Ids,
        emit: Emit,
    ) -> None:
        self._home, self._ledger_store, self._shipper = home, ledger_store, shipper
        self._topic_of, self._clock, self._ids, self._emit = topic_of, clock, ids, emit
        self._recovered, self._file_clocks = recovered, file_clocks
        self._decisions = ledger_store.ledger.decisions
        self._watchers: dict[bytes, Watcher] = {}  # By identity, last in the configuration first.
        self._directories: dict[bytes, DirectoryIdentity] = {}  # As first seen since a reload.
        self._configured: tuple[Watch, ...] = ()
        self.symlink_troubles: dict[bytes, str] = {}  # Why each `dir` cannot be followed.
        self._versions: WatchedVersionsIndex | None = None
        self._record: NoticeDeliveriesIndex | None = None

    def __iter__(self) -> Iterator["Watcher"]:
        return iter(self._watchers.values())

    def in_order(self) -> list["Watcher"]:
        return list(reversed(self._watchers.values()))

    def is_paused(self, watch: Watch) -> bool:
        """A pause outlasts a change in where the watch's symlink leads."""
        alike = [other.dir for other in self._configured if other.written_dir == watch.written_dir]
        directories = alike if watch.written_dir else [watch.dir]
        return not self._decisions.paused_watches.keys().isdisjoint(directories)

    def trouble_of(self, watch: Watch) -> str:
        return self.symlink_troubles.get(watch.written_dir, "")

    def accept_new_directories(self) -> None:
        self._directories = {}

    def hint(self, paths: Iterable[bytes] | None) -> None:
        """These paths may have changed. None means that any may have."""
        for watcher in self:
            watcher.hint(paths and [path for path in paths if lies_in(path, watcher.watch.dir)])

    def configure(self, config: Config, only_changed: bool = False) -> None:
        """Start, change and stop watchers. A changed watch that loses no sink keeps its shipments.

        With `only_changed`, a watch that is unchanged is left running as it is.
        """
        unchanged = self._configured if only_changed else ()
        old, self._watchers, self._configured = self._watchers, {}, config.watches
        watches = {_identity(watch, config): watch for watch in reversed(config.watches)}
        kept = {identity: old.pop(identity) for identity in watches if identity in old}
        untouched = {identity for identity in kept if watches[identity] in unchanged}
        for watcher in old.values():
            was = watcher.watch
            for identity, watch in watches.items():
                is_alike = bool(watch.notice) == bool(was.notice)
                if identity not in kept and is_alike and _can_continue(watch, was.dir, was.to):
                    kept[identity] = watcher
                    break
            else:
                watcher.stop()
        retired = self._decisions.retired.keys()
        for identity, watch in watches.items():
            watcher = kept.get(identity) or self._new_watcher(watch)
            if identity not in untouched:
                left = watch.without(retired)
                is_paused = self.is_paused(watch) or not left.to
                scanner = self.scanner(left, config.without(retired), self._directories)
                watcher.configure(identity, self._topic_of(watch.to), scanner, is_paused)
            self._watchers[identity] = watcher
        recovered, self._recovered.of_watches = self._recovered.of_watches, []
        for known in recovered:
            self._restore(known)

    def scanner(
        self, watch: Watch, config: Config, identities: "dict[bytes, DirectoryIdentity]"
    ) -> "WatchScanner":
        from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
        from xfer.origin.inputs.watch.directory import WatchedDirectory
        from xfer.origin.inputs.watch.next_action import ActionPlanner
        from xfer.origin.inputs.watch.scanner import Selector, WatchScanner
        from xfer.origin.inputs.watch.unseen_writers import UnseenWriters, needs_evidence

        index, store = self._home.index, self._ledger_store
        versions = self._versions = self._versions or WatchedVersionsIndex(index, store.log)
        versions.check_against(self._recovered.open_at_start)
        directory = WatchedDirectory(watch, config, bytes(self._home.path), identities)
        planner = ActionPlanner(directory, versions, self._decisions.marks.copy())
        selector = Selector(planner)
        if watch.notice:
            from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex
            from xfer.origin.inputs.notice.selector import NoticeSelector

            self._record = self._record or NoticeDeliveriesIndex(index, store.log)
            selector = NoticeSelector(planner, self._record)
        unseen = UnseenWriters(watch, store, self._file_clocks) if needs_evidence(watch) else None
        return WatchScanner(selector, unseen)

    def _new_watcher(self, watch: Watch) -> "Watcher":
        from xfer.origin.inputs.watch.shipment_orders import WatchOrders
        from xfer.origin.inputs.watch.watcher import Intake, Watcher

        ledger, clock, emit = self._ledger_store.ledger, self._clock, self._emit
        orders, intake = WatchOrders(self._shipper, clock, emit), Intake()
        if watch.notice:
            from xfer.origin.inputs.notice.intake import NoticeIntake

            intake = NoticeIntake(orders, ledger, clock=clock, ids=self._ids, emit=emit)
        return Watcher(orders, intake, ledger=ledger, clock=clock, emit=emit)

    def _restore(self, known: OpenShipment) -> None:
        plan, directory = known.plan, known.plan.watch.rpartition(b"#")[0]
        sinks = tuple(sink for sink in plan.to if sink not in self._decisions.retired)
        others = (watcher for watcher in self if _can_continue(watcher.watch, directory, sinks))
        if watcher := self._watchers.get(plan.watch) or next(others, None):
            packer = self._recovered.packer_of(known)
            files = known.packed.files if known.packed else 0
            order = watcher.orders.adopt(plan, packer, files, self._ledger_store.ledger.has_unsound)
            order.topic, order.satisfied_us = known.topic, known.satisfied_us
            self._shipper.restore(order, known)
        else:
            reason = "its watch was changed or removed"
            holders = self._ledger_store.ledger.holders_of(known)
            released = Released(plan.shipment, cancelled=reason, holders=holders)
            self._emit(Post(known.topic, [released]))


def _identity(watch: Watch, config: Config) -> bytes:
    """A digest of all that decides which files a watch owns and where they go. Plans store it."""
    related = [w for w in config.watches if w.dir != watch.dir and lies_in(w.dir, watch.dir)]
    related += [w for w in config.watches[: config.watches.index(watch) + 1] if w.dir == watch.dir]
    patterns = [(w.dir, w.include, w.exclude, w.growing) for w in related]
    terms = (patterns, watch.to, "notice") if watch.notice else (patterns, watch.to)
    return b"%b#%b" % (watch.dir, sha256(repr(terms).encode()).hexdigest()[:8].encode())


def _can_continue(watch: Watch, directory: bytes, sinks: tuple[str, ...]) -> bool:
    return watch.dir == directory and set(sinks) <= set(watch.to)
