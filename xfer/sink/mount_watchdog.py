"""Notice that an inbox's mount hangs, and hand back the packets that wait for it.

A packet holds receive credit until it is staged. All links share that credit, and a relay's link
carries packets for several inboxes, so packets stuck at one inbox would soon stop the others.
"""

import itertools
import os
from collections.abc import Callable
from functools import partial

from msgspec import structs

from xfer.base.actions import Arrived, Work
from xfer.base.errors import XferError, show
from xfer.sink.context import SinkContext

# A packet that has waited this long starts a probe, which must then return within this time.
_PATIENCE_S = 3.0


class MountWatchdog:
    """Tells a hung mount from a slow disk, which still answers `statvfs` at once."""

    def __init__(self, context: SinkContext) -> None:
        self._inbox, self._clock, self._emit = context.inbox, context.clock, context.emit
        self.trouble: XferError | None = None  # Set for as long as the mount hangs.
        self._held: dict[int, Callable[[bool], None]] = {}  # Each packet's `done`, oldest first.
        self._serials = itertools.count()
        self._oldest: int | None = None  # At the last check.
        self._check_at_s, self._is_probing = 0.0, False

    def track(self, arrived: Arrived) -> Arrived:
        """The same arrival, with a `done` that does nothing once the packet was handed back."""
        serial = next(self._serials)
        self._held[serial] = arrived.done
        return structs.replace(arrived, done=partial(self._on_done, serial))

    def tick(self) -> None:
        if self._clock.now_s < self._check_at_s:
            return
        self._check_at_s = self._clock.now_s + _PATIENCE_S
        oldest = next(iter(self._held), None)
        if self._is_probing:
            advice = "Check its mount. Deliveries go on when it answers."
            self.trouble = XferError(f"{show(self._inbox.path)} does not answer. {advice}")
            for serial in list(self._held):  # If one is staged after all, its repeat is dropped.
                self._on_done(serial, False)
        elif oldest is not None and oldest == self._oldest:
            self._is_probing, probe = True, partial(os.statvfs, self._inbox.path)
            self._emit(Work(self._inbox.lane("status"), probe, self._on_probed, self._on_probed))
        self._oldest = oldest

    def _on_done(self, serial: int, is_kept: bool) -> None:
        if done := self._held.pop(serial, None):
            done(is_kept)

    def _on_probed(self, _: object) -> None:
        self._is_probing, self.trouble = False, None
