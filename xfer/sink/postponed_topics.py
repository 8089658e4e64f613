"""The topics that an inbox leaves alone until this node's log is mended.

A ledger that lacks some of a topic's events may lack a receipt, so a delivered shipment would look
undelivered. It may also lack a plan, so a half-finished commit would look abandoned.
"""

from collections.abc import Callable
from functools import partial

from bus.streams import Topic
from xfer.ledger.ledger_store import LedgerStore
from xfer.sink.stores.directory.staging import Staged


class PostponedTopics:
    def __init__(self, ledger_store: LedgerStore) -> None:
        self._ledger_store = ledger_store
        self._intents: dict[str, set[Topic]] = {}  # With the topics of the shipments in each.

    def holds(self, topic: Topic) -> bool:
        """A sound topic waits too if it shares an unfinished commit with a damaged one."""
        is_in_intent = any(topic in topics for topics in self._intents.values())
        return is_in_intent or not self._ledger_store.knows_all_of(topic)

    def may_sweep(self) -> bool:
        """A stage's name does not tell its topic, so any damage keeps all leftover stages."""
        return not (self._intents or self._ledger_store.unfolded)

    def sorter(self) -> Callable[[str, list[Staged]], bool]:
        """For a worker: whether an intent may be recovered now. If not, it is postponed."""
        self._intents = {}  # A recovery that failed may have left some.
        knows_all_of = partial(self._ledger_store.knows_all_of, gaps=self._ledger_store.unfolded)

        def is_due(intent: str, batch: list[Staged]) -> bool:
            topics = {staged.header.bus_topic() for staged in batch}
            if all(map(knows_all_of, topics)):
                return True
            # A new dict is made, because the cores may be reading the old one.
            self._intents = self._intents | {intent: topics}
            return False

        return is_due

    def due(self) -> set[str]:
        """The postponed intents that can now be recovered."""
        knows_all_of = self._ledger_store.knows_all_of
        return {name for name, topics in self._intents.items() if all(map(knows_all_of, topics))}

    def forget(self, intents: set[str]) -> None:
        self._intents = {name: t for name, t in self._intents.items() if name not in intents}
