"""What a watch that frees its files knows about writers that it cannot see. It runs in a worker."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from bus.streams import Chain, Position
from xfer.config.model import Watch
from xfer.config.watch_filter import WatchFilter
from xfer.fs import durable
from xfer.fs.paths import is_gone, status_text
from xfer.ledger.indexes.deferred_deletions import Deferral
from xfer.ledger.ledger_store import LedgerStore
from xfer.origin.inputs.scan import Scanner
from xfer.origin.originals import Original, Root
from xfer.origin.release import writer_evidence

_LOTS_TO_CHECK = 5


class _Survey:
    """Finds out from a directory and its files why their writers cannot be seen."""

    def __init__(self, directory: bytes) -> None:
        self._directory, self._has_files = directory, False
        self.why = ""

    def begin(self, fd: int) -> None:
        self.why = writer_evidence.why_unseen_in(fd, self._directory)

    def add(self, files: Sequence[Original]) -> None:
        self._has_files |= bool(files)
        if not self.why and writer_evidence.is_foreign(file.status for file in files):
            self.why = writer_evidence.OF_ANOTHER_USER

    def end(self) -> str:
        """The owner of an empty directory is likely to own the files that will come."""
        with suppress(OSError):
            if not (self.why or self._has_files) and writer_evidence.is_foreign(
                [os.stat(self._directory)]
            ):
                return writer_evidence.NOT_THE_OWNER
        return self.why


def needs_evidence(watch: Watch) -> bool:
    """A notice is the evidence for the files that it lists."""
    return watch.delete_after_s is not None and not watch.notice and watch.assume_closed_s > 0


def why_unseen_by(watch: Watch, home: bytes) -> str:
    """For `xfer check`, by the watch's first files. Empty if it sees writers, or need not."""
    if not needs_evidence(watch):
        return ""
    survey, takes = _Survey(watch.dir), WatchFilter(watch).takes
    with suppress(OSError), durable.opened(watch.dir, durable.DIRECTORY) as directory:
        survey.begin(directory)
        scanner = Scanner([Root(watch.dir, b"", contents_only=True, stays=True)], home)
        for found in islice(scanner, 0 if survey.why else _LOTS_TO_CHECK):
            survey.add([o for o in found.originals if o.kind == "file" and takes(o.path)])
    return survey.end()


class UnseenWriters:
    def __init__(
        self, watch: Watch, ledger_store: LedgerStore, clocks: writer_evidence.FileClocks
    ) -> None:
        self._watch, self._ledger, self._clocks = watch, ledger_store.ledger, clocks
        self._deferrals = ledger_store.deferrals
        self._is_first_scan = True
        self._survey = _Survey(watch.dir)  # Of the scan under way.

    def catch_up(self, synced: dict[Chain, Position]) -> None:
        if self._ledger.has_deferred:
            self._deferrals.catch_up(synced)

    def begin_scan(self) -> None:
        self._survey = _Survey(self._watch.dir)
        with suppress(OSError), durable.opened(self._watch.dir, durable.DIRECTORY) as directory:
            self._survey.begin(directory)
            if self._survey.why and self._is_first_scan:
                self._clocks.now_s(directory)  # Any later jump of that clock then shows.

    def deferrals_of(self, originals: Sequence[Original]) -> dict[bytes, Deferral]:
        files = [original for original in originals if original.kind == "file"]
        self._survey.add(files)
        if not self._ledger.has_deferred:
            return {}
        found = self._deferrals.of({file.source: status_text(file.status) for file in files})
        if found and not self._survey.why:  # They may lie on another mount.
            self._survey.why = next(iter(found.values())).reason
        return found

    def end_scan(self) -> str:
        """Why the watch cannot see writers, or "" if it can."""
        self._is_first_scan = False
        return self._survey.end()

    def wait_left_s(self, original: Original, deferral: Deferral) -> float:
        """How much longer a deferred file must stay unchanged."""
        left_s = writer_evidence.wait_left_s(deferral, self._watch.assume_closed_s) or 0.0
        # A node that has just started may have been given the right to take leases.
        if left_s and self._is_first_scan and writer_evidence.can_be_seen(original.source):
            return 0.0
        return left_s

    def least_age_s(self, original: Original, deferral: Deferral) -> float:
        least_s = writer_evidence.least_age_s(deferral, self._watch.assume_closed_s)
        # The wait counts only for the very content that was deferred.
        is_checked = original.known_digest.hex() == deferral.digest
        return least_s if least_s or is_checked or not self._watch.assume_closed_s else math.inf

    def forget_gone(self) -> None:
        if self._ledger.has_deferred:
            self._deferrals.forget(self._watch.dir, is_gone)
