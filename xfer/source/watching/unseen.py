"""What a watch that frees its files knows about writers that it cannot see. It runs in a worker."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress

from bus.streams import Chain, Position
from xfer import durable
from xfer.config import Watch
from xfer.ledger.deferrals import Deferral
from xfer.ledger.keeper import Keeper
from xfer.paths import is_gone, status_text
from xfer.source import writers
from xfer.source.originals import Original


class Unseen:
    def __init__(self, watch: Watch, keeper: Keeper, clocks: writers.FileClocks) -> None:
        self._watch, self._ledger, self._clocks = watch, keeper.ledger, clocks
        self._deferrals = keeper.deferrals
        self._is_first_scan = True
        self._why = ""  # Of the scan under way.
        self._has_files = False

    def catch_up(self, synced: dict[Chain, Position]) -> None:
        if self._ledger.has_deferred:
            self._deferrals.catch_up(synced)

    def begin_scan(self) -> None:
        self._why, self._has_files = "", False
        with suppress(OSError), durable.opened(self._watch.dir, durable.DIRECTORY) as directory:
            self._why = writers.why_unseen_in(directory, self._watch.dir)
            if self._why and self._is_first_scan:
                self._clocks.now_s(directory)  # Any later jump of that clock then shows.

    def deferrals_of(self, originals: Sequence[Original]) -> dict[bytes, Deferral]:
        files = [original for original in originals if original.kind == "file"]
        self._has_files |= bool(files)
        if not self._why and writers.is_foreign(file.status for file in files):
            self._why = writers.OF_ANOTHER_USER
        if not self._ledger.has_deferred:
            return {}
        found = self._deferrals.of({file.source: status_text(file.status) for file in files})
        if found and not self._why:  # They may lie on another mount.
            self._why = next(iter(found.values())).reason
        return found

    def end_scan(self) -> str:
        """Why the watch cannot see writers, or "" if it can."""
        self._is_first_scan = False
        with suppress(OSError):
            if not (self._why or self._has_files) and writers.is_foreign(
                [os.stat(self._watch.dir)]
            ):
                return writers.NOT_THE_OWNER
        return self._why

    def is_waiting(self, original: Original, deferral: Deferral) -> bool:
        """A node that has just started may have been given the right to ask for writers."""
        if not writers.wait_left_s(deferral, self._watch.assume_closed_s):
            return False
        return not (self._is_first_scan and writers.can_be_seen(original.source))

    def least_age_s(self, original: Original, deferral: Deferral) -> float:
        least_s = writers.least_age_s(deferral, self._watch.assume_closed_s)
        # The wait counts only for the very content that was deferred.
        is_checked = original.known_digest.hex() == deferral.digest
        return least_s if least_s or is_checked or not self._watch.assume_closed_s else math.inf

    def forget_gone(self) -> None:
        if self._ledger.has_deferred:
            self._deferrals.forget(self._watch.dir, is_gone)
