"""The reliable broadcast: every event reaches its audience once, in its author's order.

Neighbours tell each other how far they hold each chain, and send what the other lacks, whoever
wrote it. Nothing is sent or acknowledged before it is synced here. This core does no I/O: it asks
for the log to be written and read, and is told when that is done.

A reader accepts any later stream of a chain, so it may miss whole streams. Each stream therefore
opens with a preface, in which its author repeats what a reader must know.

An author is "overtaken" if a neighbour holds more of the author's own chain than the author does.
Either it has lost its log, or a copy of it is running. Readers would ignore its next events as old,
so it opens a stream with a higher id.

A node whose own copy of a stream is damaged asks a neighbour for that part again. The answer goes
only to the caller that asked, so its events are not acted on a second time.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Protocol

from msgspec import Struct

from bus import signed_streams, wire
from bus.backoff import Backoff
from bus.clock import Clock
from bus.errors import BusError
from bus.keys import SecretKey
from bus.link.messages import CONTROL_LIMIT
from bus.log_lines import timestamp
from bus.names import Ids
from bus.signed_streams import Batch, Chain, Position, Topic
from bus.timers import Timers

BATCH_BYTES = 1 << 20
STREAM_BYTES = 4 << 20  # A stream ends at about this size, which keeps log files small.
_LINE_BYTES = CONTROL_LIMIT - (128 << 10)  # The longest seal must fit in the same message.
_UNACKNOWLEDGED_BYTES = 8 << 20
_RETRY_S = 1.0
_GATHER_S = 0.05
# The wait before an overtaken author opens a new stream. Without it, two copies of a node would
# flood the log by overtaking each other.
_AFTER_OVERTAKING = Backoff(first_s=1.0, longest_s=3600.0, factor=4)
# The most topics in which we open a stream only because a neighbour says that we once wrote there.
# A neighbour could name any number of them.
_LOST_TOPICS = 256


class AudiencePolicy(Protocol):
    """Decides which neighbours are sent a chain, and whose batches are believed."""

    def reaches(self, chain: Chain, node: str) -> bool:
        """Whether the chain is to be sent to that neighbour."""

    def admits(self, batch: Batch, neighbour: str) -> bool:
        """Whether to believe a batch from that neighbour. May raise BusError to cut the link."""


class StreamSpan(Struct, array_like=True):
    """A part of one stream."""

    chain: Chain
    start: Position
    end_offset: int


class Have(Struct, tag="have", omit_defaults=True):
    """The message that says how far a node holds each chain. It greets, and it acknowledges."""

    positions: list[tuple[Chain, Position]]
    trouble: str = ""  # Why the sender cannot write its log. An event would need that log.
    damaged: StreamSpan | None = None  # A part that the sender has lost, and wants a `Copy` of.


class Events(Struct, tag="events"):
    """The message that carries sealed batches."""

    text: bytes


class Copy(Struct, tag="copy"):
    """The message that answers `Have.damaged`."""

    text: bytes  # The first batches of the span, or nothing if this node cannot give them.


class Tell(Struct):
    """Send this control message over the link."""

    link: int
    message: bytes


class Append(Struct):
    """Write and sync these batches, then call `appended` or `append_failed`."""

    batches: list[Batch]
    is_retry: bool = False


class ReadBatches(Struct):
    """Read the batches that follow a position, then call `batches_read`."""

    link: int
    chain: Chain
    after: Position


class ReadSpan(Struct):
    """Read the first batches of the span, then call `send_copy`."""

    link: int
    span: StreamSpan


class Copied(Struct):
    """A neighbour's answer to `ask_for_copy`. The caller must check whose keys signed it."""

    link: int
    node: str
    batches: list[Batch]


class Heard(Struct):
    """A batch to act on: another node's as it arrives, our own once it is synced."""

    batch: Batch


class Troubled(Struct):
    """That node, which may be this one, cannot write its log."""

    node: str
    reason: str


class Overtaken(Struct):
    """Readers may have ignored some of our events on the topic. They will accept later ones."""

    topic: Topic
    times: int


Action = Tell | Append | ReadBatches | ReadSpan | Copied | Heard | Troubled | Overtaken


class _LinkState(Struct):
    """What the neighbour on one link holds, and what has been sent to it."""

    name: str
    greeted: bool = False
    is_reading: bool = False
    is_copying: bool = False
    sent: dict[Chain, Position] = {}
    lacks: dict[Chain, None] = {}
    unacknowledged: list[tuple[Chain, Position, int]] = []  # Each batch's chain, end and size.
    unacknowledged_bytes: int = 0
    unsynced_bytes: int = 0


class Broadcast:
    """Owns this node's position in each chain, and decides what to log and what to send."""

    def __init__(
        self,
        *,
        name: str,
        key: SecretKey,
        policy: AudiencePolicy,
        held: dict[Chain, Position],
        clock: Clock,
        ids: Ids,
        emit: Callable[[Action], None],
        preface: Callable[[Topic], bytes],
    ) -> None:
        self._name, self._key, self._policy, self._preface = name, key, policy, preface
        self._clock, self._ids, self._emit = clock, ids, emit
        self._synced = dict(held)
        self._accepted = dict(held)
        self._own_streams: dict[Chain, str] = {}
        self._overtakings: Counter[Topic] = Counter()
        self._new_streams: Timers[Topic] = Timers()
        self._neighbours: dict[int, _LinkState] = {}
        self._posted: dict[Topic, list[bytes]] = {}
        self._unwritten: list[Batch] = []
        self._writing: list[Batch] = []
        self._await_next: list[Callable[[], None]] = []
        self._await_writing: list[Callable[[], None]] = []
        self._retry_at_s: float | None = None
        self._wrote_at_s = -_GATHER_S
        self.trouble = ""  # Why the log cannot be written.
        for chain, position in held.items():
            if chain.author == name:
                ids.move_past(position.stream, is_from_own_log=True)

    def post(self, topic: Topic, lines: bytes) -> None:
        self._posted.setdefault(topic, []).append(lines)

    def end_stream(self, topic: Topic) -> None:
        """Make the next event on the topic open a new stream."""
        self._own_streams.pop(Chain(topic, self._name), None)

    def when_synced(self, then: Callable[[], None]) -> None:
        """Call back once every event that was posted or heard so far is on our disk."""
        if self._posted or self._unwritten:
            self._await_next.append(then)
        elif self._writing:
            self._await_writing.append(then)
        else:
            then()

    def is_synced(self) -> bool:
        return not (self._posted or self._unwritten or self._writing)

    def is_current(self, link: int) -> bool:
        """Whether every event that the neighbour should hold has been put on this link."""
        neighbour = self._neighbours.get(link)
        return neighbour is not None and neighbour.greeted and not neighbour.lacks

    def is_acknowledged(self, link: int) -> bool:
        return self.is_current(link) and not self._neighbours[link].unacknowledged

    def have_for(self, name: str) -> Have:
        return Have([item for item in self._synced.items() if self._policy.reaches(item[0], name)])

    def link_up(self, link: int, name: str) -> None:
        self._neighbours[link] = _LinkState(name)
        self._emit(Tell(link, _greeting(self.have_for(name))))
        self._find_lacks(self._neighbours[link])

    def reconsider(self) -> None:
        """Work out again what each neighbour lacks. Call this when the policy has changed."""
        for link, neighbour in self._neighbours.items():
            # A node that lost its log learns a topic's audience only from the topic's events, so it
            # may only now be able to tell that it is overtaken.
            self._notice_overtaking(neighbour, neighbour.sent)
            self._find_lacks(neighbour)
            self._catch_up(link, neighbour)

    def link_down(self, link: int) -> None:
        self._neighbours.pop(link, None)

    def on_message(self, link: int, data: bytes | memoryview) -> None:
        """Raises BusError if the neighbour misbehaves; the caller then cuts the link."""
        neighbour = self._neighbours.get(link)
        if neighbour is None:
            return
        match wire.decode(data, Have | Events | Copy):
            case Have() as have:
                self._on_have(link, neighbour, have)
            case Events(text):
                for batch in signed_streams.batches(text):
                    self._on_batch(link, neighbour, batch)
            case Copy(text):
                self._emit(Copied(link, neighbour.name, list(signed_streams.batches(text))))

    def greeted_links(self) -> list[int]:
        return [link for link, neighbour in self._neighbours.items() if neighbour.greeted]

    def unsynced(self) -> list[Batch]:
        """The other nodes' batches that have been heard, and may not be on our disk yet."""
        return [b for b in self._writing + self._unwritten if b.chain.author != self._name]

    def ask_for_copy(self, link: int, chain: Chain, start: Position, end_offset: int) -> bool:
        """Returns False, without asking, if the policy keeps the chain from that neighbour."""
        neighbour = self._neighbours.get(link)
        if neighbour is None or not self._policy.reaches(chain, neighbour.name):
            return False
        self._emit(Tell(link, wire.encode(Have([], damaged=StreamSpan(chain, start, end_offset)))))
        return True

    def send_copy(self, link: int, found: list[Batch]) -> None:
        if neighbour := self._neighbours.get(link):
            neighbour.is_copying = False
            self._emit(Tell(link, wire.encode(Copy(b"".join(batch.text for batch in found)))))

    def flush(self, is_busy: bool = False) -> None:
        """Start the next write. Events that come during one write share the sync of the next.

        While links are busy with packets, writes are spaced out, so that there are fewer syncs.
        """
        if self._retry_at_s is not None and self._clock.now_s >= self._retry_at_s:
            self._retry_at_s = None
            self._emit(Append(self._writing, is_retry=True))
        if self._writing or (is_busy and self._clock.now_s < self._wrote_at_s + _GATHER_S):
            return
        if due := self._new_streams.take_due(self._clock.now_s):
            for topic in due:
                self.end_stream(topic)
                self._emit(Overtaken(topic, self._overtakings[topic]))
            return  # Events that are posted in answer to `Overtaken` then share the next write.
        if self.is_synced():
            return
        self._wrote_at_s = self._clock.now_s
        for topic, posted in self._posted.items():
            self._seal(Chain(topic, self._name), b"".join(posted))
        self._posted = {}
        self._writing, self._unwritten = self._unwritten, []
        self._await_writing, self._await_next = self._await_next, []
        self._emit(Append(self._writing))

    def appended(self) -> None:
        written, self._writing, self.trouble = self._writing, [], ""
        for batch in written:
            before = self._synced.get(batch.chain, Position())
            self._synced[batch.chain] = batch.end
            if batch.chain.author == self._name:
                self._emit(Heard(batch))
            for link, neighbour in self._neighbours.items():
                if self._is_for(batch.chain, neighbour):
                    self._offer(link, neighbour, batch, before=before)
        foreign = dict.fromkeys(b.chain for b in written if b.chain.author != self._name)
        for link, neighbour in self._neighbours.items():
            if chains := [c for c in foreign if self._policy.reaches(c, neighbour.name)]:
                neighbour.unsynced_bytes = 0
                self._acknowledge(link, chains)
            self._catch_up(link, neighbour)
        waiting, self._await_writing = self._await_writing, []
        for then in waiting:
            then()

    def append_failed(self, reason: str) -> None:
        self._retry_at_s, self.trouble = self._clock.now_s + _RETRY_S, reason
        self._emit(Troubled(self._name, reason))
        for link in self._neighbours:
            self._emit(Tell(link, wire.encode(Have([], reason))))

    def batches_read(self, link: int, chain: Chain, found: list[Batch]) -> None:
        neighbour = self._neighbours.get(link)
        if neighbour is None:
            return
        neighbour.is_reading = False
        for batch in found:
            if batch.end <= self._synced[chain]:
                self._send(link, neighbour, batch)
        if not found:  # The rest of the chain is pruned or damaged here, so stop offering it.
            neighbour.lacks.pop(chain, None)
            if chain.author == self._name:
                self.end_stream(chain.topic)
        self._catch_up(link, neighbour)

    def _seal(self, chain: Chain, lines: bytes) -> None:
        """Sign our new lines as batches.

        A stream opens only here, because every earlier batch has been `Heard` by now, and the
        preface is therefore up to date.
        """
        start = self._accepted.get(chain, Position())
        if start.stream != self._own_streams.get(chain) or start.offset >= STREAM_BYTES:
            start = Position(self._ids.next())
            self._own_streams[chain] = start.stream
            lines = self._preface(chain.topic) + lines
        for part in _split_into_batches(lines):
            time = timestamp(self._clock.utc_us)
            batch = signed_streams.seal(chain, start, part, time=time, key=self._key)
            self._accepted[chain] = start = batch.end
            self._unwritten.append(batch)

    def _on_have(self, link: int, neighbour: _LinkState, have: Have) -> None:
        is_greeting, neighbour.greeted = not neighbour.greeted, True
        if have.trouble:
            self._emit(Troubled(neighbour.name, have.trouble))
        if have.damaged and not neighbour.is_copying:
            neighbour.is_copying, chain = True, have.damaged.chain
            if chain in self._synced and self._policy.reaches(chain, neighbour.name):
                self._emit(ReadSpan(link, have.damaged))
            else:
                self.send_copy(link, [])
        held = dict(have.positions)
        # Only a greeting may name unknown chains, or a neighbour could make us store any number.
        if not is_greeting:
            held = {c: at for c, at in held.items() if c in self._accepted or c in neighbour.sent}
        for chain, position in held.items():
            neighbour.sent[chain] = max(position, neighbour.sent.get(chain, position))
        self._notice_overtaking(neighbour, held)
        waiting = [s for s in neighbour.unacknowledged if s[1] > held.get(s[0], Position())]
        neighbour.unacknowledged = waiting
        neighbour.unacknowledged_bytes = sum(size for _, _, size in waiting)
        self._catch_up(link, neighbour)

    def _notice_overtaking(self, neighbour: _LinkState, held: dict[Chain, Position]) -> None:
        for chain, position in held.items():
            is_ours = chain.author == self._name and self._is_for(chain, neighbour)
            if is_ours and position.stream and position > self._accepted.get(chain, Position()):
                self._ids.move_past(position.stream)
                is_likely = chain in self._accepted or len(self._overtakings) < _LOST_TOPICS
                if (topic := chain.topic) not in self._new_streams and is_likely:
                    pause_s = _AFTER_OVERTAKING.delay_s(self._overtakings[topic])
                    self._new_streams.set(topic, self._clock.now_s + pause_s)
                    self._overtakings[topic] += 1

    def _on_batch(self, link: int, neighbour: _LinkState, batch: Batch) -> None:
        chain = batch.chain
        if not self._policy.admits(batch, neighbour.name):
            # Acknowledge the batch although it is dropped, or the neighbour would stop sending.
            self._emit(Tell(link, wire.encode(Have([(chain, batch.end)]))))
            return
        neighbour.sent[chain] = max(batch.end, neighbour.sent.get(chain, batch.end))
        held = self._accepted.get(chain, Position())
        if batch.end <= held:
            self._acknowledge(link, [chain] if chain in self._synced else [])
            return
        if not batch.follows(held):
            raise BusError(f"events of {chain.author} came with a gap")
        neighbour.unsynced_bytes += len(batch.text)
        if neighbour.unsynced_bytes > 4 * _UNACKNOWLEDGED_BYTES:
            raise BusError("events came faster than they were acknowledged")
        self._accepted[chain] = batch.end
        self._unwritten.append(batch)
        self._emit(Heard(batch))

    def _find_lacks(self, neighbour: _LinkState) -> None:
        """List the chains to offer. An origin's own go first, since the others answer them."""
        chains = [chain for chain in self._synced if self._is_for(chain, neighbour)]
        neighbour.lacks = dict.fromkeys(sorted(chains, key=lambda c: c.author != c.topic.origin))

    def _is_for(self, chain: Chain, neighbour: _LinkState) -> bool:
        return chain.author != neighbour.name and self._policy.reaches(chain, neighbour.name)

    def _offer(self, link: int, neighbour: _LinkState, batch: Batch, before: Position) -> None:
        """Send a new batch from memory if it is the next that the neighbour needs.

        Otherwise `_catch_up` reads it from the log later.
        """
        sent = neighbour.sent.get(batch.chain, Position())
        if self._may_send(neighbour) and sent >= before and batch.follows(sent):
            self._send(link, neighbour, batch)
        else:
            neighbour.lacks[batch.chain] = None

    def _catch_up(self, link: int, neighbour: _LinkState) -> None:
        for chain in list(neighbour.lacks):
            sent = neighbour.sent.get(chain, Position())
            if sent >= self._synced[chain]:
                del neighbour.lacks[chain]
            elif self._may_send(neighbour):
                neighbour.is_reading = True
                self._emit(ReadBatches(link, chain, sent))

    def _may_send(self, neighbour: _LinkState) -> bool:
        has_room = neighbour.unacknowledged_bytes < _UNACKNOWLEDGED_BYTES
        return neighbour.greeted and has_room and not neighbour.is_reading

    def _send(self, link: int, neighbour: _LinkState, batch: Batch) -> None:
        neighbour.sent[batch.chain] = max(batch.end, neighbour.sent.get(batch.chain, batch.end))
        neighbour.unacknowledged.append((batch.chain, batch.end, len(batch.text)))
        neighbour.unacknowledged_bytes += len(batch.text)
        self._emit(Tell(link, wire.encode(Events(batch.text))))

    def _acknowledge(self, link: int, chains: list[Chain]) -> None:
        self._emit(Tell(link, wire.encode(Have([(c, self._synced[c]) for c in chains]))))


def _greeting(have: Have) -> bytes:
    """Encode as many positions as fit in one message.

    The neighbour sends a chain that is left out from its start, which is wasteful but harmless.
    """
    while len(message := wire.encode(have)) > CONTROL_LIMIT:
        have = Have(have.positions[: len(have.positions) * CONTROL_LIMIT // len(message) * 7 // 8])
    return message


def _split_into_batches(lines: bytes) -> Iterator[bytes]:
    """Yield whole lines, one batch at a time.

    A line that is too long for any message is dropped, because it would end every link that tried
    to carry it. Only an answer that quotes absurd input is so long.
    """
    begin = 0
    while begin < len(lines):
        end = lines.rfind(b"\n", begin, begin + BATCH_BYTES) + 1
        end = end or lines.find(b"\n", begin) + 1 or len(lines)
        if end - begin <= _LINE_BYTES:
            yield lines[begin:end]
        begin = end
