"""Finish the commits that an earlier process began in an inbox, before new work starts there.

A topic whose log is damaged is postponed until the log is mended. Its ledger may lack a receipt, so
that a delivered shipment looks undelivered, or a plan, so that a half-done commit looks abandoned.
"""

from collections.abc import Callable
from functools import partial

from bus.signed_streams import Topic
from xfer.base.coroutine_runner import Runner
from xfer.base.errors import as_expected
from xfer.ledger.log.damaged_ranges import AwaitsMending, Gap
from xfer.sink.committer import Committer
from xfer.sink.context import SinkContext
from xfer.sink.stores.directory.staging import Staged, directory_for

_Proceed = Callable[[], None]
_TurnAway = Callable[[Exception], None]


class InboxRecovery:
    """Owns the recovery of one inbox, and the work that waits for it."""

    def __init__(self, context: SinkContext, committer: Committer) -> None:
        self._ledger_store, self._committer = context.ledger_store, committer
        self._awaited_plans, self._runner = context.awaited_plans, Runner(context.emit)
        self.is_finished = False
        self.waiting: list[tuple[Topic, _Proceed, _TurnAway]] = []
        self._is_running = False
        self._postponed: dict[str, set[Topic]] = {}  # Intents, with the topics of their shipments.
        self._owes_sweep = False

    def start(self) -> None:
        if not self._is_running:
            self._is_running = True
            self._runner.spawn(self._recover())

    def admit(self, topic: Topic, proceed: _Proceed, turn_away: _TurnAway) -> None:
        """Make one of the two calls, once recovery has ended. A failed recovery is tried again.

        A sound topic is turned away too if it shares an unfinished commit with a damaged one.
        """
        if not self.is_finished:
            self.waiting.append((topic, proceed, turn_away))
            self.start()
        elif self._is_in_postponed_intent(topic) or not self._ledger_store.knows_all_of(topic):
            turn_away(AwaitsMending())
        else:
            proceed()

    def tick(self, is_sink_idle: Callable[[], bool]) -> None:
        """Do what damage to the log had put off, as soon as the log has been mended."""
        if self._is_running or not self.is_finished:
            return
        is_sound = self._ledger_store.knows_all_of
        if due := {name for name, topics in self._postponed.items() if all(map(is_sound, topics))}:
            self._is_running = True
            self._runner.spawn(self._recover_postponed(due))
        elif self._owes_sweep and self._may_sweep() and is_sink_idle() and not self._committer.busy:
            self.is_finished = False
            self.start()

    async def _recover(self) -> None:
        try:
            self._postponed = {}
            await self._finish_intents(partial(self._is_due, self._ledger_store.unfolded))
            # The ledger must have those receipts before it says which shipments are still awaited.
            await self._runner.synced(Topic(self._ledger_store.ledger.node))
            self._owes_sweep = not self._may_sweep()
            if not self._owes_sweep:
                resumable = (plan for plan in self._awaited_plans() if plan.packets > 1)
                await self._committer.sweep(map(directory_for, resumable))
        except Exception as error:
            self._is_running, waiting, self.waiting = False, self.waiting, []
            for _, _, turn_away in waiting:
                turn_away(as_expected(error))
            raise
        self._is_running, self.is_finished, waiting, self.waiting = False, True, self.waiting, []
        for each in waiting:
            self.admit(*each)

    async def _recover_postponed(self, intents: set[str]) -> None:
        """Other commits may be under way, so no other intent may be touched."""
        try:
            await self._finish_intents(lambda intent, _: intent in intents)
            for intent in intents:
                del self._postponed[intent]
        finally:
            self._is_running = False  # After a failure, the next tick tries again.

    async def _finish_intents(self, is_due: Callable[[str, list[Staged]], bool]) -> None:
        await self._committer.recover({plan.shipment for plan in self._awaited_plans()}, is_due)

    def _is_due(self, gaps: list[Gap], intent: str, batch: list[Staged]) -> bool:
        """Whether the intent may be recovered, or else postpone it. This runs in a worker.

        The cores' thread leaves `_postponed` alone until the recovery has finished.
        """
        topics = {staged.header.bus_topic() for staged in batch}
        if not all(self._ledger_store.knows_all_of(topic, gaps) for topic in topics):
            self._postponed[intent] = topics
        return intent not in self._postponed

    def _is_in_postponed_intent(self, topic: Topic) -> bool:
        return any(topic in topics for topics in self._postponed.values())

    def _may_sweep(self) -> bool:
        """A staging directory's name does not tell its topic, so any damage keeps them all."""
        return not (self._postponed or self._ledger_store.unfolded)
