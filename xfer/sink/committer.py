"""Run an inbox's commits one at a time, give their receipts, and clear up after them.

A stage is busy from when a packet is staged in it until its intent is gone for certain. Used
again any sooner, it could make an old intent vouch for files that were never delivered.
"""

from collections.abc import Callable
from functools import partial

from bus.clock import Clock
from bus.lines import timestamp
from bus.streams import Topic
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.errors import show
from xfer.formats.events import Rechecked, Refused
from xfer.ledger.fold import OpenShipment
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.pipeline import enqueue
from xfer.sink.stores.directory import commit
from xfer.sink.stores.directory.commit import Committed
from xfer.sink.stores.directory.inbox import Inbox
from xfer.sink.stores.directory.staging import Staged

_GATHER_S = 0.2
_RETRY_S = 2.0
_PROGRESS_S = 2.0
_READY_FILES = 16_000


class Committer:
    def __init__(
        self,
        name: str,
        inbox: Inbox,
        owners: PathOwnersIndex,
        is_awaited: Callable[[str], OpenShipment | None],
        wait: Callable[[Topic, str, Exception], None],
        clock: Clock,
        emit: Emit,
    ) -> None:
        self._name, self._inbox, self._owners = name, inbox, owners
        self._is_awaited, self._wait, self._clock, self._emit = is_awaited, wait, clock, emit
        self.busy: dict[str, str] = {}  # For each stage, the shipment that it holds, if any.
        self._ready: list[Staged] = []
        self._held_back: list[Callable[[], None]] = []
        self._retries: list[tuple[float, Callable[[], None]]] = []
        self._committing: Staged | None = None  # The first of its batch.
        self._told = (0.0, 0)  # When its progress was last looked at, and its steps then.
        self._committed_at_s = -_GATHER_S

    def when_there_is_room(self, then: Callable[[], None]) -> None:
        """Staging must not run away from a slow disk's commits."""
        if sum(len(staged.entries) for staged in self._ready) < _READY_FILES:
            then()
        else:
            self._held_back.append(then)

    def add(self, staged: Staged) -> None:
        self._ready.append(staged)

    def is_idle(self) -> bool:
        return not self.busy or bool(self._retries)

    def tick(self) -> None:
        while self._retries and self._retries[0][0] <= self._clock.now_s:
            self._retries.pop(0)[1]()
        staged, (told_s, steps) = self._committing, self._told
        if staged and self._clock.now_s >= told_s + _PROGRESS_S:
            self._told = (self._clock.now_s, staged.steps)
            if staged.steps > steps:  # A large set may take longer than its sender's timeout.
                self._emit(Post(staged.header.bus_topic(), [Rechecked(staged.header.shipment)]))

    def pump(self, is_busy: bool) -> None:
        """Start the next commit. While packets stream in, more are left to share its syncs."""
        if self._committing or not self._ready:
            return
        if is_busy and self._clock.now_s < self._committed_at_s + _GATHER_S:
            return
        self._committed_at_s = self._clock.now_s
        # A set goes alone, so that no other shipment takes a name between its vetting and its turn.
        count = next((n or 1 for n, s in enumerate(self._ready) if s.header.set_files), None)
        ready, held_back, self._held_back = self._ready[:count], self._held_back, []
        del self._ready[:count]
        for then in held_back:
            then()
        batch = [staged for staged in ready if self._is_awaited(staged.header.shipment)]
        if cancelled := [staged for staged in ready if staged not in batch]:
            self._tidy(commit.intent_of(cancelled), cancelled)
        if not batch:
            return

        has_returned = False

        def committed(result: Committed) -> None:
            nonlocal has_returned
            self._committing, has_returned = None, True
            self.conclude(result)

        def failed(error: Exception) -> None:
            self._committing = None
            self._all_wait(batch, error)
            # If `conclude` failed, files may show. The intent stays for the next start to finish.
            if not has_returned:
                self._tidy(commit.intent_of(batch), batch)

        self._committing, self._told = batch[0], (self._clock.now_s, 0)
        work = partial(commit.commit, self._inbox, self._owners, batch)
        self._emit(Work("commit", work, committed, failed))

    def conclude(self, committed: Committed, batch: list[Staged] | None = None) -> None:
        batch = batch or [staged for staged, _ in committed.shipments]
        for staged, events in committed.shipments:
            self.busy[staged.dir_name] = staged.header.shipment
            if stages := self._inbox.stages:
                known = self._is_awaited(staged.header.shipment)
                shoved, now = bool(known and known.plan.shoved), timestamp(self._clock.utc_us)
                lines = enqueue.lines_for(staged, events, stages, shoved, (now, self._name))
                self._emit(Post(staged.header.bus_topic(), lines=lines))
            self._emit(Post(staged.header.bus_topic(), events))
            for refused in (event for event in events if isinstance(event, Refused)):
                text = f"refused {show(refused.path)} from {staged.header.origin}: {refused.reason}"
                self._emit(Report("note", text))
        for staged, error in committed.unfinished:
            self._all_wait([staged], error)
        if unfinished := [staged for staged, _ in committed.unfinished]:
            self._later(partial(self._resume, committed.intent, unfinished, batch))
        else:
            self._emit(Post(Topic(self._name), then=partial(self._tidy, committed.intent, batch)))

    def _resume(self, intent: str, unfinished: list[Staged], batch: list[Staged]) -> None:
        def failed(error: Exception) -> None:
            if isinstance(error, commit.StagingGone):
                self._tidy(intent, batch)
            else:
                self._later(partial(self._resume, intent, unfinished, batch))

        awaited = [
            s for s in unfinished if s.header.set_files or self._is_awaited(s.header.shipment)
        ]
        work = partial(commit.resume, self._inbox, self._owners, intent, awaited)
        self._emit(Work("commit", work, lambda done: self.conclude(done, batch), failed))

    def _tidy(self, intent: str, batch: list[Staged]) -> None:
        dir_names = [staged.dir_name for staged in batch]
        self.busy |= dict.fromkeys(dir_names, "")

        def tidied(_: None) -> None:
            for dir_name in dir_names:
                self.busy.pop(dir_name, None)

        def failed(_: Exception) -> None:
            self._later(partial(self._tidy, intent, batch))

        self._emit(
            Work("commit", partial(commit.tidy, self._inbox, intent, dir_names), tidied, failed)
        )

    def _all_wait(self, batch: list[Staged], error: Exception) -> None:
        for staged in batch:
            self._wait(staged.header.bus_topic(), staged.header.shipment, error)

    def _later(self, retry: Callable[[], None]) -> None:
        self._retries.append((self._clock.now_s + _RETRY_S, retry))
