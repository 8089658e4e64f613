"""Keeps a home's log and its ledger in step: loads them, and does the bus's reading and writing."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from bus.broadcast import BATCH_BYTES, Append, Broadcast, Fetch
from bus.streams import Batch
from xfer.actions import Work
from xfer.errors import XferError, cause, show
from xfer.home import Home
from xfer.ledger import checkpoint
from xfer.ledger.logfiles import LogFiles

if TYPE_CHECKING:
    from xfer.ledger.deferrals import Deferrals

_CHECKPOINT_EVERY_BYTES = 4 << 20


class Keeper:
    def __init__(self, home: Home) -> None:
        self._index = home.index
        self.log = LogFiles(home.log)
        try:
            self.ledger = checkpoint.load(home.name, home.index, self.log)
        except OSError as error:
            raise XferError(
                f"cannot use the log in {show(home.log)}: {cause(error)}. Check that disk."
            ) from None
        self.log.reserve_space()
        self._unsaved_bytes = self._saved_bytes = 0

    @cached_property
    def deferrals(self) -> "Deferrals":
        """Only work in the "watch" lane may use it."""
        from xfer.ledger.deferrals import Deferrals

        return Deferrals(self._index, self.log)

    def work_for(self, action: Append | Fetch, bus: Broadcast) -> Work[Any]:
        if isinstance(action, Fetch):
            fetched = partial(bus.fetched, action.link, action.chain)
            return Work("log", partial(self._fetch, action), fetched, lambda _: fetched([]))
        self._unsaved_bytes += sum(len(batch.text) for batch in action.batches)
        state = None
        # A byte of log takes ten times as long to fold as a byte of the checkpoint to read.
        is_due = self._unsaved_bytes > max(_CHECKPOINT_EVERY_BYTES, self._saved_bytes // 8)
        # What the ledger holds now is on disk once this write is done, unless more came meanwhile.
        if is_due and not action.is_retry:
            state = checkpoint.encode(self.ledger)
            self._unsaved_bytes, self._saved_bytes = 0, len(state)

        def append() -> None:
            self.log.append(action.batches)
            if state:
                checkpoint.save(self._index, state)

        return Work("log", append, lambda _: bus.appended(), lambda e: bus.append_failed(cause(e)))

    def _fetch(self, fetch: Fetch) -> list[Batch]:
        found, size = [], 0
        for batch in self.log.after(fetch.chain, fetch.after):
            found.append(batch)
            if (size := size + len(batch.text)) >= BATCH_BYTES:
                break
        return found

    def save(self) -> None:
        """At a clean stop, when every event folded is on disk."""
        checkpoint.save(self._index, checkpoint.encode(self.ledger))
