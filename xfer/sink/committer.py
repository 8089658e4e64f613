"""Run an inbox's commits one at a time, post their receipts, and clear up after them.

`_announce` posts each receipt on its shipment's topic. The receipt thus enters this node's log, and
goes to the origin once the log is synced.

Before a commit renames any file, it writes an intent: a file that lists its staging directories, so
that a recovery can finish the commit. A staging directory is busy, and may not be used again, until
that file has been deleted and the deletion synced. Otherwise a recovery could apply the old intent
to the directory's new contents, and give a receipt for files that were never delivered.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from bus.log_lines import timestamp
from bus.signed_streams import Topic
from bus.timers import Timers
from xfer.base.actions import Post, Report
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import EXPECTED, as_expected, bare, show
from xfer.formats.events import Rechecked, Refused
from xfer.sink.context import SinkContext
from xfer.sink.pipeline import enqueue
from xfer.sink.stores.directory import commit
from xfer.sink.stores.directory.commit import Committed, IsDue
from xfer.sink.stores.directory.staging import Staged

T = TypeVar("T")
_SayWaiting = Callable[[Topic, str, Exception], None]  # Tells an origin why its shipment waits.

_GATHER_S = 0.2
_RETRY_S = 2.0
_PROGRESS_S = 2.0
_MOST_READY_FILES = 16_000


class Committer:
    """Owns the shipments that are staged in one inbox, until their staging directories are gone."""

    def __init__(self, context: SinkContext, say_waiting: _SayWaiting) -> None:
        self._name, self._inbox, self._owners = context.name, context.inbox, context.owners
        self._awaited, self._say_waiting = context.awaited, say_waiting
        self._clock, self._emit, self._runner = context.clock, context.emit, Runner(context.emit)
        # The shipment in each busy staging directory, or "" while that is being removed.
        self.busy: dict[str, str] = {}
        self._ready: list[Staged] = []
        self._held_back: list[Callable[[], None]] = []
        self._retries: Timers[Future[None]] = Timers()
        self._committing: Staged | None = None  # The first shipment of the commit under way.
        self._committed_at_s = -_GATHER_S
        self._report_at_s, self._reported_steps = 0.0, 0

    def when_there_is_room(self, then: Callable[[], None]) -> None:
        """Hold the call back while many files wait, so that staging cannot outrun a slow disk."""
        if sum(len(staged.entries) for staged in self._ready) < _MOST_READY_FILES:
            then()
        else:
            self._held_back.append(then)

    def add(self, staged: Staged) -> None:
        self._ready.append(staged)

    def is_idle(self) -> bool:
        """A committer that waits to retry counts as idle, since that wait may never end."""
        return not self.busy or bool(self._retries)

    def tick(self) -> None:
        now_s, staged = self._clock.now_s, self._committing
        for pause in self._retries.take_due(now_s):
            pause.give(None)
        # A large set may take longer than its sender's timeout, so its progress is reported.
        if staged and now_s >= self._report_at_s:
            if staged.steps > self._reported_steps:
                self._emit(Post(staged.header.bus_topic(), [Rechecked(staged.header.shipment)]))
            self._report_at_s, self._reported_steps = now_s + _PROGRESS_S, staged.steps

    def pump(self, is_busy: bool) -> None:
        """Start the next commit. While packets stream in, wait a little so that more share it."""
        now_s = self._clock.now_s
        if self._committing or not self._ready:
            return
        if is_busy and now_s < self._committed_at_s + _GATHER_S:
            return
        self._committed_at_s = now_s
        # A set is committed alone. Its names are all checked before any file is renamed, and
        # another shipment in the same commit could take one of them after that check.
        count = next((n or 1 for n, s in enumerate(self._ready) if s.header.set_files), None)
        ready, held_back, self._held_back = self._ready[:count], self._held_back, []
        del self._ready[:count]
        for then in held_back:
            then()
        batch = [staged for staged in ready if self._awaited(staged.header.shipment)]
        if cancelled := [staged for staged in ready if staged not in batch]:
            self._runner.spawn(self._tidy(commit.intent_of(cancelled), cancelled))
        if batch:
            self._committing = batch[0]
            self._report_at_s, self._reported_steps = now_s + _PROGRESS_S, 0
            self._runner.spawn(self._commit(batch))

    async def recover(self, awaited: set[str], is_due: IsDue) -> None:
        """Finish the intents that are due, for the awaited shipments, and post their receipts."""
        recover = partial(commit.recover, self._inbox, self._owners, awaited.__contains__, is_due)
        for committed in await self._work(recover):
            self.conclude(committed)

    def sweep(self, wanted: Iterable[str]) -> Future[None]:
        """Remove the staging directories that are neither wanted nor busy."""
        return self._work(partial(commit.sweep, self._inbox, {*wanted, *self.busy}))

    def conclude(self, committed: Committed) -> None:
        """Post the receipts of a commit at once, and then see the commit through to its end.

        The wait for their sync also begins at once. A recovery's sweep waits for a later sync, and
        so comes after the removal of a finished commit's intent.
        """
        self._announce(committed)
        self._runner.spawn(self._finish(committed, self._runner.synced(Topic(self._name))))

    async def _commit(self, batch: list[Staged]) -> None:
        try:
            committed = await self._work(partial(commit.commit, self._inbox, self._owners, batch))
        except EXPECTED as error:
            self._committing = None
            self._say_all_waiting(batch, bare(error))
            self._runner.spawn(self._tidy(commit.intent_of(batch), batch))
            return
        self._committing = None
        try:
            self.conclude(committed)
        except Exception as error:  # Files may be visible, so the intent stays for the next start.
            self._say_all_waiting(batch, as_expected(error))
            raise

    async def _finish(self, committed: Committed, synced: Future[None]) -> None:
        intent, batch = committed.intent, [staged for staged, _ in committed.shipments]
        while committed.unfinished:
            await self._pause()
            # A set that has begun to appear is finished even if its origin has cancelled it.
            left = (staged for staged, _ in committed.unfinished)
            wanted = [s for s in left if s.header.set_files or self._awaited(s.header.shipment)]
            resume = partial(commit.resume, self._inbox, self._owners, intent, wanted)
            try:
                resumed = await self._work(resume)
                # As work, so that a bug in it is reported, and the commit is then tried again.
                await self._runner.work("now", partial(self._announce, resumed))
            except commit.StagingGone:
                break
            except EXPECTED:
                continue
            committed, synced = resumed, self._runner.synced(Topic(self._name))
        await synced  # The intent must outlast unsynced receipts.
        await self._tidy(intent, batch)

    async def _tidy(self, intent: str, batch: list[Staged]) -> None:
        dir_names = [staged.dir_name for staged in batch]
        self.busy |= dict.fromkeys(dir_names, "")
        while True:
            try:
                await self._work(partial(commit.tidy, self._inbox, intent, dir_names))
                break
            except EXPECTED:
                await self._pause()
        for dir_name in dir_names:
            self.busy.pop(dir_name, None)

    def _announce(self, committed: Committed) -> None:
        for staged, events in committed.shipments:
            header = staged.header
            self.busy[staged.dir_name] = header.shipment
            if stages := self._inbox.stages:
                known = self._awaited(header.shipment)
                shoved = bool(known and known.plan.shoved)
                at = timestamp(self._clock.utc_us), self._name
                lines = enqueue.lines_for(staged, events, stages=stages, shoved=shoved, at=at)
                self._emit(Post(header.bus_topic(), lines=lines))
            self._emit(Post(header.bus_topic(), events))
            for refused in (event for event in events if isinstance(event, Refused)):
                text = f"refused {show(refused.path)} from {header.origin}: {refused.reason}"
                self._emit(Report("note", text))
        for staged, error in committed.unfinished:
            self._say_all_waiting([staged], error)

    def _say_all_waiting(self, batch: list[Staged], error: Exception) -> None:
        for staged in batch:
            self._say_waiting(staged.header.bus_topic(), staged.header.shipment, error)

    def _work(self, call: Callable[[], T]) -> Future[T]:
        """The lane serialises all that reads or writes this inbox's intents, recovery included."""
        return self._runner.work(self._inbox.lane("commit"), call)

    def _pause(self) -> Future[None]:
        pause: Future[None] = Future()
        self._retries.set(pause, self._clock.now_s + _RETRY_S)
        return pause
