"""Keep one `Sink` for each of this node's inboxes, and find the one for an origin."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from bus.clock import Clock
from xfer.base.actions import Emit
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.ledger_store import LedgerStore
from xfer.sink.context import SinkContext
from xfer.sink.sink import Sink
from xfer.sink.stores.directory.inbox import Inbox


class SinkRegistry:
    """Owns the node's sinks, and passes the event loop's calls on to each."""

    def __init__(
        self, ledger_store: LedgerStore, owners: PathOwnersIndex, clock: Clock, emit: Emit
    ) -> None:
        self.owners, name = owners, ledger_store.ledger.node
        self._context_of = partial(SinkContext, name, ledger_store, owners, clock, emit)
        self._sinks: dict[Path, Sink] = {}
        self._path_for: Callable[[str], Path | None] = lambda _: None

    def configure(self, inboxes: list[Inbox], path_for: Callable[[str], Path | None]) -> None:
        """Put a configuration in force. An inbox that it omits still finishes what it has begun."""
        self._path_for = path_for
        for inbox in sorted(inboxes, key=lambda inbox: len(inbox.path.parts)):  # Outermost first.
            if inbox.path not in self._sinks:
                # Inboxes that overlap share their lanes, so that their commits take turns.
                for other in (sink.inbox for sink in self._sinks.values()):
                    if inbox.lies_in(other) or other.lies_in(inbox):
                        inbox.lane_key = other.lane_key
                self._sinks[inbox.path] = Sink(self._context_of(inbox))
            in_use = self._sinks[inbox.path].inbox
            in_use.conflict, in_use.attributes = inbox.conflict, inbox.attributes
            in_use.stages = inbox.stages

    def of(self, origin: str) -> Sink | None:
        path = self._path_for(origin)
        return self._sinks.get(path) if path else None

    def pump(self, is_busy: bool) -> None:
        for sink in self._sinks.values():
            sink.pump(is_busy)

    def tick(self) -> None:
        for sink in self._sinks.values():
            sink.tick()

    def is_idle(self) -> bool:
        return all(sink.is_idle() for sink in self._sinks.values())
