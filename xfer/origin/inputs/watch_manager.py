"""A node's watches: keeps a watcher for each, through reloads, decisions and restarts."""

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from typing import TYPE_CHECKING

from bus.clock import Clock
from bus.names import Ids
from bus.streams import Topic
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

if TYPE_CHECKING:  # A one-off send imports none of these.
    from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex
    from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
    from xfer.origin.inputs.watch.directory_identity import DirectoryIdentity
    from xfer.origin.inputs.watch.scanner import WatchScanner
    from xfer.origin.inputs.watch.watcher import Watcher


class WatchManager:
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
        self._home, self._ledger_store, self._shipper, self._recovered = (
            home,
            ledger_store,
            shipper,
            recovered,
        )
        self._topic_of, self._clock, self._ids, self._emit = topic_of, clock, ids, emit
        self._file_clocks = file_clocks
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
        """Open shipments go on under a changed watch, as long as all their sinks are wanted.

        With `only_changed`, a watch that is as it was is not started anew.
        """
        unchanged = self._configured if only_changed else ()
        old, self._watchers, self._configured = self._watchers, {}, config.watches
        watches = {_identity(watch, config): watch for watch in reversed(config.watches)}
        heirs = {identity: old.pop(identity) for identity in watches if identity in old}
        untouched = {identity for identity in heirs if watches[identity] in unchanged}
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
            if identity in untouched:
                self._watchers[identity] = heirs[identity]
            else:
                self._start(
                    identity, watch, config, heirs.get(identity) or self._watcher_for(watch)
                )
        recovered, self._recovered.of_watches = self._recovered.of_watches, []
        for known in recovered:
            self._restore(known)

    def scanner(self, watch: Watch, config: Config) -> "WatchScanner":
        from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
        from xfer.origin.inputs.watch.scanner import WatchScanner
        from xfer.origin.inputs.watch.unseen_writers import UnseenWriters, needs_evidence

        if self._versions is None:
            self._versions = WatchedVersionsIndex(self._home.index, self._ledger_store.log)
        self._versions.check_against(self._recovered.open_at_start)
        marks = self._decisions.marks.copy()
        if not watch.notice:
            scanner = WatchScanner(watch, config, bytes(self._home.path), self._versions, marks)
            if needs_evidence(watch):
                scanner.unseen = UnseenWriters(watch, self._ledger_store, self._file_clocks)
            return scanner
        from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex
        from xfer.origin.inputs.notice.lifecycle import NoticeLifecycle

        record = self._record = self._record or NoticeDeliveriesIndex(
            self._home.index, self._ledger_store.log
        )
        return NoticeLifecycle(watch, config, bytes(self._home.path), self._versions, marks, record)

    def _watcher_for(self, watch: Watch) -> "Watcher":
        from xfer.origin.inputs.watch.watcher import Watcher

        if not watch.notice:
            return Watcher(self._shipper, self._ledger_store.ledger, self._clock, self._emit)
        from xfer.origin.inputs.notice.watcher import NoticeWatcher

        return NoticeWatcher(
            self._shipper, self._ledger_store.ledger, self._clock, self._ids, self._emit
        )

    def _start(self, identity: bytes, watch: Watch, config: Config, watcher: "Watcher") -> None:
        retired = self._decisions.retired.keys()
        left = watch.without(retired)
        is_paused = self.is_paused(watch) or not left.to
        scanner = self.scanner(left, config.without(retired))
        scanner.directories = self._directories
        watcher.configure(identity, self._topic_of(watch.to), left, scanner, is_paused)
        self._watchers[identity] = watcher

    def _restore(self, known: OpenShipment) -> None:
        plan, directory = known.plan, known.plan.watch.rpartition(b"#")[0]
        sinks = tuple(sink for sink in plan.to if sink not in self._decisions.retired)
        others = (watcher for watcher in self if _goes_on(watcher.watch, directory, sinks))
        if heir := self._watchers.get(plan.watch) or next(others, None):
            packer = self._recovered.packer_of(known)
            order = heir.adopt(plan, packer, known.packed.files if known.packed else 0)
            order.topic, order.satisfied_us = known.topic, known.satisfied_us
            self._shipper.restore(order, known)
        else:
            reason = "its watch was changed or removed"
            holders = self._ledger_store.ledger.holders_of(known)
            released = Released(plan.shipment, cancelled=reason, holders=holders)
            self._emit(Post(known.topic, [released]))


def _identity(watch: Watch, config: Config) -> bytes:
    """Covers all that decides which files are the watch's own, and where they go."""
    kin = [w for w in config.watches if w.dir != watch.dir and lies_in(w.dir, watch.dir)]
    kin += [w for w in config.watches[: config.watches.index(watch) + 1] if w.dir == watch.dir]
    terms: tuple[object, ...] = ([(w.dir, w.include, w.exclude, w.growing) for w in kin], watch.to)
    terms += ("notice",) if watch.notice else ()
    return b"%b#%b" % (watch.dir, sha256(repr(terms).encode()).hexdigest()[:8].encode())


def _goes_on(watch: Watch, directory: bytes, sinks: tuple[str, ...]) -> bool:
    return watch.dir == directory and set(sinks) <= set(watch.to)
