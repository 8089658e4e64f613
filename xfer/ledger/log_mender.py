"""Look for damage in the log, and mend it with a neighbour's copy of the same stream.

Every node holds the same bytes of a stream, and each batch is signed by its author, so a copy is
verified and written at its own offset. One part is asked for at a time. If the ledger was folded
across a gap, it is folded again once that gap is mended or accepted as lost.

This core does no I/O.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from bus.broadcast import Broadcast, Copied
from bus.clock import Clock
from bus.signed_streams import Chain, Topic
from xfer.base.actions import Emit, Post, Report, Work
from xfer.base.errors import cause, sentence
from xfer.formats.events import Noted, Started
from xfer.ledger.fold import Fact
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log import damage_check
from xfer.ledger.log.damage_check import Stream
from xfer.ledger.log.damaged_ranges import ADVICE, Gap, describe
from xfer.ledger.log.topic_directories import is_identified

_CHECK_EVERY_S = 5.0
_PAUSE_FACTOR = 100  # Checks are at least this many times as far apart as one takes.
_LONGEST_PAUSE_S = 600.0
_SCRUB_EVERY_S = 60.0  # One stream is then read whether or not its file has changed.
_ANSWER_WITHIN_S = 30.0
_ASK_AGAIN_S = 60.0
_LINKS_WITHIN_S = 2.0  # A command waits this long after one link is up for the others.


class _Request(Struct):
    link: int
    gap: Gap
    deadline_s: float


class LogMender:
    """Owns the list of the log's gaps, and the requests for copies that could mend them.

    It is a state machine, since checks, copies and changes of links may come in any order.
    """

    def __init__(
        self,
        ledger_store: LedgerStore,
        bus: Broadcast,
        keys_of: Callable[[Chain], tuple[bytes, ...]],
        on_refolded: Callable[[list[Fact]], None],
        clock: Clock,
        emit: Emit,
    ) -> None:
        self._ledger_store, self._log, self._bus = ledger_store, ledger_store.log, bus
        self._keys_of, self._on_refolded = keys_of, on_refolded
        self._clock, self._emit = clock, emit
        self._gaps: dict[Stream, list[Gap]] = {}
        self.accepted: list[Gap] = []  # The gaps that an operator has accepted as lost.
        self._to_ask: deque[tuple[Stream, int]] = deque()
        self._request: _Request | None = None
        self._links: list[int] = []
        self._linked_at_s = self._asked_at_s = clock.now_s
        self._check_at_s = clock.now_s + _CHECK_EVERY_S
        self._scrub_at_s = clock.now_s + _SCRUB_EVERY_S
        self._to_scrub: list[Stream] = []
        self._await_check: list[Callable[[], None]] = []
        self._is_working = self._is_mending = False
        self.trouble = ""  # Why the last check failed.
        for gap in ledger_store.unfolded:
            self._gaps.setdefault(_stream_of(gap), []).append(gap)
        if self._gaps:
            self._report_damage(self.gaps())

    def gaps(self) -> list[Gap]:
        """The gaps that are neither mended nor accepted as lost."""
        return [gap for gaps in self._gaps.values() for gap in gaps]

    def damage(self) -> str:
        return describe(self.gaps()) or self.trouble

    def is_stuck(self) -> bool:
        """Whether there is damage, and no linked neighbour could mend it."""
        is_trying = self._request or self._to_ask or self._is_mending or self._refold_is_due()
        patience_s = _LINKS_WITHIN_S if self._links else _ANSWER_WITHIN_S
        has_waited = self._clock.now_s > self._linked_at_s + patience_s
        return bool(self._gaps and has_waited and not is_trying)

    def holds_origin(self) -> bool:
        """Whether this node starts no shipment until its log is mended."""
        return self._ledger_store.is_held()

    def check(self, then: Callable[[], None]) -> None:
        """Look for damage now, and call back when `gaps` is up to date."""
        self._await_check.append(then)
        self._step()

    def tick(self) -> None:
        now_s, links = self._clock.now_s, self._bus.greeted_links()
        if links != self._links or now_s >= self._asked_at_s + _ASK_AGAIN_S:
            if set(links) - set(self._links):
                self._linked_at_s = now_s
            self._links, self._asked_at_s = links, now_s
            self._to_ask = deque((stream, link) for stream in self._gaps for link in links)
        request = self._request
        if request and (request.link not in links or now_s > request.deadline_s):
            self._request = None
        self._step()

    def on_copied(self, copied: Copied) -> None:
        request = self._request
        if request is None or request.link != copied.link:
            return
        if copied.batches and copied.batches[0].start != request.gap.start:
            return  # The copy answers an earlier request.
        self._request, gap = None, request.gap
        keys = self._keys_of(gap.chain)
        # A copy of our own sinks' chains needs a known key: a forged receipt would free originals.
        topic, node = gap.chain.topic, self._ledger_store.ledger.node
        needs_key = topic.origin == node and gap.chain.author in topic.sinks

        def mend() -> list[Gap]:
            self._log.mend(gap, copied.batches, keys, needs_key)
            return self._log.unaccepted(self._log.verify(*_stream_of(gap)))

        def failed(error: Exception) -> None:
            self._emit(Report("note", f"cannot mend log/{gap.file}: {cause(error)}"))
            self._on_worked()

        if copied.batches:
            self._is_working = self._is_mending = True
            self._emit(Work("log", mend, partial(self._on_mended, request, copied.node), failed))
        else:
            self._step()

    def _step(self) -> None:
        if self._is_working:
            return
        is_due = self._log.has_suspects or self._clock.now_s >= self._check_at_s
        if self._refold_is_due():
            self._is_working = True
            self._emit(self._ledger_store.refold(self._bus, self._emit, self._refolded))
        elif self._await_check or (is_due and not self._request):
            if request := self._request:  # The answer would come during the check, so ask again.
                self._to_ask.appendleft((_stream_of(request.gap), request.link))
                self._request = None
            self._check()
        elif not self._request:
            self._ask_next()

    def _ask_next(self) -> None:
        while self._to_ask:
            stream, link = self._to_ask.popleft()
            gap = self._gaps[stream][0] if stream in self._gaps else None
            if gap is None or not is_identified(gap.chain.topic):
                continue
            if self._bus.ask_for_copy(link, gap.chain, gap.start, gap.end.offset):
                self._request = _Request(link, gap, self._clock.now_s + _ANSWER_WITHIN_S)
                return

    def _check(self) -> None:
        began_s, log, to_scrub = self._clock.now_s, self._log, self._to_scrub
        waiting, self._await_check = self._await_check, []
        scrubs = began_s >= self._scrub_at_s and not waiting
        if scrubs:
            self._scrub_at_s = began_s + _SCRUB_EVERY_S

        def check() -> tuple[list[Gap], list[Gap]]:
            log.has_suspects = False
            if scrubs and not to_scrub:
                to_scrub.extend(damage_check.streams_of(log))
            gaps = damage_check.find_gaps(log, [to_scrub.pop()] if scrubs and to_scrub else [])
            return gaps, log.unaccepted(gaps)

        def checked(result: tuple[list[Gap], list[Gap]] | Exception) -> None:
            took_s = self._clock.now_s - began_s
            pause_s = 0 if self._gaps else min(_PAUSE_FACTOR * took_s, _LONGEST_PAUSE_S)
            self._check_at_s = self._clock.now_s + max(_CHECK_EVERY_S, pause_s)
            if isinstance(result, Exception):
                self.trouble = f"it cannot be checked: {cause(result)}"
            else:
                self._on_found(*result)
            for then in waiting:
                then()
            self._on_worked()

        self._is_working = True
        self._emit(Work("log_check", check, checked, checked))

    def _on_found(self, every: list[Gap], unaccepted: list[Gap]) -> None:
        before, self._gaps, self.trouble = self._gaps, {}, ""
        for gap in unaccepted:
            self._gaps.setdefault(_stream_of(gap), []).append(gap)
        standing = set(unaccepted)
        known, self.accepted = self.accepted, [gap for gap in every if gap not in standing]
        self._leave_streams_with([gap for gap in self.accepted if gap not in known])
        new = [stream for stream, gaps in self._gaps.items() if gaps != before.get(stream)]
        self._to_ask += ((stream, link) for stream in new for link in self._links)
        if new:
            self._report_damage([gap for stream in new for gap in self._gaps[stream]])
        if lost := [gap for gap in self.accepted if gap in before.get(_stream_of(gap), ())]:
            self._note(f"an operator has accepted a loss: {describe(lost)}")
        if before.keys() - self._gaps.keys():
            self._bus.reconsider()
        self._ledger_store.wake()

    def _leave_streams_with(self, losses: list[Gap]) -> None:
        """Begin a new stream after a loss in our newest one.

        A neighbour that lacks the lost part could never take the rest of that stream.
        """
        ledger = self._ledger_store.ledger
        for chain, stream in dict.fromkeys(map(_stream_of, losses)):
            is_newest = chain in ledger.positions and ledger.positions[chain].stream == stream
            if is_newest and chain.author == ledger.node:
                self._bus.end_stream(chain.topic)
                self._emit(Post(chain.topic, [Started()]))

    def _on_mended(self, request: _Request, node: str, left: list[Gap]) -> None:
        stream = _stream_of(request.gap)
        if not left:
            del self._gaps[stream]
            self._note(f"mended log/{request.gap.file} with the copy at {node}")
            self._bus.reconsider()  # A neighbour may be waiting for that part.
            self._ledger_store.wake()
        else:
            self._gaps[stream] = left
            if left[0].start > request.gap.start:
                self._to_ask.appendleft((stream, request.link))
        self._on_worked()

    def _refold_is_due(self) -> bool:
        unfolded = self._ledger_store.unfolded
        damaged = {gap.chain.topic for gap in unfolded if _stream_of(gap) in self._gaps}
        return any(gap.chain.topic not in damaged for gap in unfolded) and not self._bus.trouble

    def _refolded(self, closed: list[Fact] | None) -> None:
        """After a failure, `closed` is None and the next tick tries again."""
        self._is_working = False
        if closed is not None:
            for gap in self._ledger_store.unfolded:
                self._gaps.setdefault(_stream_of(gap), [gap])
            self._on_refolded(closed)
            self._ledger_store.wake()

    def _on_worked(self) -> None:
        self._is_working = self._is_mending = False
        self._step()

    def _report_damage(self, gaps: list[Gap]) -> None:
        self._note(f"the log is damaged: {describe(gaps)}", f". {sentence(ADVICE)}")

    def _note(self, text: str, advice: str = "") -> None:
        """The advice is shown to the operator, but not logged."""
        self._emit(Post(Topic(self._ledger_store.ledger.node), [Noted(text)]))
        self._emit(Report("note", text + advice))


def _stream_of(gap: Gap) -> Stream:
    return gap.chain, gap.start.stream
