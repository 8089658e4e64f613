"""Find out whether a watch can see its files' writers, and how long deferred files must wait."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from xfer.config.model import Watch
from xfer.config.watch_filter import WatchFilter
from xfer.fs import durable
from xfer.fs.paths import is_gone, status_text
from xfer.ledger.indexes.deferred_deletions import Deferral
from xfer.ledger.indexes.index_base import Positions
from xfer.ledger.ledger_store import LedgerStore
from xfer.origin.inputs.scan import Scanner
from xfer.origin.originals import Original, Root
from xfer.origin.release import writer_evidence

_BATCHES_TO_CHECK = 5


class _Probe:
    """Finds out from a directory and its files why their writers cannot be seen."""

    def __init__(self, directory: bytes) -> None:
        self._directory, self._has_files = directory, False
        self.why = ""

    def add(self, files: Sequence[Original]) -> None:
        self._has_files |= bool(files)
        if not self.why and writer_evidence.is_foreign(file.status for file in files):
            self.why = writer_evidence.OF_ANOTHER_USER

    def end(self) -> str:
        """The owner of an empty directory is likely to own the files that will come."""
        is_undecided = not (self.why or self._has_files)
        with suppress(OSError):
            if is_undecided and writer_evidence.is_foreign([os.stat(self._directory)]):
                return writer_evidence.NOT_THE_OWNER
        return self.why


def needs_evidence(watch: Watch) -> bool:
    """Whether the watch must know about writers. A notice vouches for the files that it lists."""
    return watch.delete_after_s is not None and not watch.notice and watch.assume_closed_s > 0


def why_unseen_by(watch: Watch, home: bytes) -> str:
    """For `xfer check`: why the watch cannot see writers, judged by its first files, or ""."""
    if not needs_evidence(watch):
        return ""
    probe, takes = _Probe(watch.dir), WatchFilter(watch).takes
    with suppress(OSError), durable.opened(watch.dir, durable.DIRECTORY) as directory:
        probe.why = writer_evidence.why_unseen_in(directory, watch.dir)
        scanner = Scanner([Root(watch.dir, b"", contents_only=True, stays=True)], home)
        for found in islice(scanner, 0 if probe.why else _BATCHES_TO_CHECK):
            probe.add([o for o in found.originals if o.kind == "file" and takes(o.path)])
    return probe.end()


class UnseenWriters:
    """Looks up deferred deletions for one watch. Only its scans' workers call it."""

    def __init__(
        self, watch: Watch, ledger_store: LedgerStore, clocks: writer_evidence.FileClocks
    ) -> None:
        self._watch, self._ledger, self._clocks = watch, ledger_store.ledger, clocks
        self._deferrals = ledger_store.deferrals
        self._is_first_scan = True
        self._probe = _Probe(watch.dir)  # Of the scan under way.

    def begin_scan(self, synced: Positions, is_whole: bool) -> None:
        if self._ledger.has_deferred:
            self._deferrals.catch_up(synced)
        if is_whole:
            self._probe = _Probe(self._watch.dir)
            with suppress(OSError), durable.opened(self._watch.dir, durable.DIRECTORY) as directory:
                self._probe.why = writer_evidence.why_unseen_in(directory, self._watch.dir)
                if self._probe.why and self._is_first_scan:
                    self._clocks.now_s(directory)  # A first reading, so that a later jump shows.

    def deferrals_of(self, originals: Sequence[Original]) -> dict[bytes, Deferral]:
        files = [original for original in originals if original.kind == "file"]
        self._probe.add(files)
        if not self._ledger.has_deferred:
            return {}
        found = self._deferrals.of({file.source: status_text(file.status) for file in files})
        if found and not self._probe.why:  # These files may lie on another mount.
            self._probe.why = next(iter(found.values())).reason
        return found

    def end_scan(self) -> str:
        """Why the watch cannot see writers, or "" if it can."""
        self._is_first_scan = False
        return self._probe.end()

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
