"""Notice a sink that was restored from a backup, and tell the operators at both ends.

After giving receipts, a sink raises a count in the inbox, and only then the same count in its home.
No crash can leave the inbox's count the lower one, so a lower count shows that the inbox was
restored.
"""

import os
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from bus.clock import Clock
from bus.signed_streams import Topic
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.errors import show
from xfer.formats.events import Doubted, OfRestore, Receipt, Restored
from xfer.fs import durable
from xfer.ledger.fold import Fact, Ledger

if TYPE_CHECKING:
    from xfer.sink.stores.directory.inbox import Inbox

_RAISE_EVERY_S = 1.0
_CHECK_EVERY_S = 30.0


class RestoreDetector:
    """At a sink, keeps the inboxes' counts. At an origin, logs each restore and voids receipts."""

    def __init__(
        self,
        home: Path,
        ledger: Ledger,
        inbox_of: Callable[[str], "Inbox | None"],
        void_receipts: Callable[[str], None],
        clock: Clock,
        emit: Emit,
    ) -> None:
        self._counts, self._ledger, self._name = home / "counts", ledger, ledger.node
        self._inbox_of, self._void_receipts = inbox_of, void_receipts
        self._clock, self._emit = clock, emit
        self._owed: dict[Inbox, None] = {}  # Inboxes with receipts since their last count.
        self._raised_at_s = self._checked_at_s = float("-inf")
        self._said: set[tuple[Topic, str, str]] = set()
        self._told: dict[str, float] = {}
        self._behind: set[Inbox] = set()
        self._log_restores()

    def on_fact(self, fact: Fact) -> None:
        event, origin = fact.event, fact.topic.origin
        if isinstance(event, Receipt) and fact.author == self._name and event.is_from_inbox():
            if inbox := self._inbox_of(origin):
                self._owed[inbox] = None
                self._raise_counts()
        elif isinstance(event, OfRestore) and origin == self._name:
            self._log_restores()
        elif isinstance(event, Doubted) and event.sink == self._name and not event.restated:
            self._tell(_advice(origin, self._name, event.reason))

    def tick(self) -> None:
        self._raise_counts()
        if self._clock.now_s >= self._checked_at_s + _CHECK_EVERY_S:
            self._checked_at_s = self._clock.now_s
            for inbox in self._topics():
                self.check(inbox)

    def check(self, inbox: "Inbox", then: Callable[[], None] = lambda: None) -> None:
        """Compare the inbox's count with the home's now, and then call back."""
        self._compare(inbox, False, then)

    def _raise_counts(self) -> None:
        if self._owed and self._clock.now_s >= self._raised_at_s + _RAISE_EVERY_S:
            owed, self._owed, self._raised_at_s = self._owed, {}, self._clock.now_s
            for inbox in owed:
                self._compare(inbox, True, lambda: None)

    def _compare(self, inbox: "Inbox", raises: bool, then: Callable[[], None]) -> None:
        ours = self._counts / sha256(bytes(inbox.path)).hexdigest()[:16]
        theirs = inbox.staging.with_name(f"{self._name}.count")

        def compare() -> bool:
            with inbox.opened():  # This raises for a lost mount, which is not a restore.
                expected, found = _read(ours), _read(theirs)
                if raises and found >= expected:
                    _write(theirs, found + 1)
                    _write(ours, found + 1)
            return found < expected

        def compared(is_behind: bool | Exception) -> None:
            if isinstance(is_behind, Exception) and raises:
                self._owed[inbox] = None
            elif is_behind is True and inbox not in self._behind:
                self._behind.add(inbox)
                self._on_behind(inbox, ours)
            then()

        self._emit(Work(inbox.lane("measure"), compare, compared, compared))

    def _on_behind(self, inbox: "Inbox", ours: Path) -> None:
        """Log the restore. The home's count is reset only once that event is synced."""
        for topic in self._topics().get(inbox, ()):
            self._emit(Post(topic, [Restored(bytes(inbox.path))]))
        text = (
            f"{show(inbox.path)} is older than the last receipt given for it, as after a restore. "
            f"Run `xfer audit {self._name} --repair` at each origin."
        )
        self._emit(Report("note", text))

        def forgotten(_: object) -> None:
            self._behind.discard(inbox)
            self._owed[inbox] = None

        forget = Work(inbox.lane("measure"), partial(_write, ours, 0), forgotten, forgotten)
        self._emit(Post(Topic(self._name), then=partial(self._emit, forget)))

    def _topics(self) -> dict["Inbox", list[Topic]]:
        """For each inbox, the topics on which this node has given receipts."""
        found: dict[Inbox, list[Topic]] = {}
        for chain in self._ledger.restored_sinks.receipted:
            if chain.author == self._name and (inbox := self._inbox_of(chain.topic.origin)):
                found.setdefault(inbox, []).append(chain.topic)
        return found

    def _log_restores(self) -> None:
        for chain, restore in self._ledger.restored_sinks.standing.items():
            topic, sink = chain.topic, chain.author
            if not (restore.is_logged or (topic, sink, restore.at) in self._said):
                self._said.add((topic, sink, restore.at))
                self._emit(Post(topic, [Doubted(sink, restore.at, restore.reason)]))
                self._void_receipts(sink)
                self._tell(_advice(self._name, sink, restore.reason))

    def _tell(self, text: str) -> None:
        """Skip a repeat, since one restore shows on every topic that the two nodes share."""
        if self._clock.now_s >= self._told.get(text, float("-inf")) + _RAISE_EVERY_S:
            self._emit(Report("note", text))
        self._told = {text: self._clock.now_s}


def _advice(origin: str, sink: str, reason: str) -> str:
    return (
        f"{sink} seems restored from a backup: {reason}. It may lack files that it confirmed. "
        f"Run `xfer audit {sink} --repair` at {origin}."
    )


def _read(file: Path) -> int:
    try:
        with durable.opened(file, durable.READ) as fd:
            return int(os.pread(fd, 32, 0))
    except (FileNotFoundError, ValueError):
        return 0


def _write(file: Path, count: int) -> None:
    """Write in place, which needs no free space on a full disk."""
    if is_new := not _read(file):  # An earlier try may have made the file, and then failed.
        durable.make_directories(file.parent, 0o700)
    with durable.opened(file, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW) as fd:
        durable.write_at(fd, b"%020d\n" % count, 0)
        durable.sync(fd)
    if is_new:
        durable.sync_path(file.parent)
