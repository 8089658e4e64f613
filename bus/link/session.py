"""The protocol of one link, with no socket: greeting, chunks, credit and heartbeats.

A session lasts as long as its connection, so no stale message can reach the next one. A mistake by
the peer ends the session, and affects nothing else.
"""

from collections import deque
from collections.abc import Callable, Iterable
from hashlib import sha256

from msgspec import Struct

from bus import buffers, wire
from bus.clock import Clock
from bus.errors import BusError
from bus.link import messages, version_mismatch
from bus.link.messages import CONTROL, Ack, Bye, Chunk, Frames, Hello, Taken
from bus.link.rates import Pace, Throttle
from bus.link.receive_credit import LINK_BYTES, NODE_BYTES, ReceiveBudget, SenderCredit, cost
from bus.link.version_mismatch import Mismatch
from bus.link.window import Window

SILENCE_S = 15.0
LULL_S = 0.01
_HEARTBEAT_S = 1.0
_CHUNKS_IN_FLIGHT = 256
_RESUMABLE_FROM = 16 << 10
_PARTIALS_KEPT = 3
# The lowest lanes are for paced packets. Each gets a lane of its own, so others can overtake it.
_PACED_LANES = 5
# The broadcast queues well under half of this for a peer that reads.
_UNSENT_CONTROL_BYTES = 32 << 20
_TRANSFER_BYTES = 512  # What a waiting message costs besides its data.
_PARTIAL_BYTES = NODE_BYTES // 2
_PARTIAL_IDLE_S = 300.0


class Transmit(Struct):
    """Send these frames over the link's connection."""

    link: int
    frames: Frames


class Up(Struct):
    """The peer has greeted us, so the link can be used."""

    link: int
    peer: str


class Down(Struct):
    """The session is over, so close its connection. An empty reason means an orderly end."""

    link: int
    peer: str
    reason: str
    final: bool
    mismatch: Mismatch | None = None  # Set if the peer speaks another link version.


class ControlArrived(Struct):
    """A whole control message has arrived."""

    link: int
    label: bytes
    data: memoryview


class PacketArrived(Struct):
    """A whole packet has arrived. It holds credit until `Session.take` is called for it."""

    link: int
    peer: str
    serial: int
    label: bytes
    data: memoryview


class PacketTaken(Struct):
    """The peer has dealt with a packet that we sent, and has either kept or dropped it."""

    link: int
    serial: int
    kept: bool


class LinkProgress(Struct):
    """Part of a long transfer has reached the peer, or our request for credit is moving up."""

    peer: str
    packet_bytes: int


Action = Transmit | Up | Down | ControlArrived | PacketArrived | PacketTaken | LinkProgress


class _Transfer(Struct):
    label: bytes
    data: memoryview
    offset: int = 0
    serial: int = 0
    has_begun: bool = False
    moved_at_s: float = 0.0


class _InFlight(Struct):
    sent_at_s: float
    size: int
    lane: int
    is_all: bool


class Neighbour:
    """Owns what outlasts the sessions with one peer: its rate limit, counters and partial data."""

    def __init__(self, name: str, clock: Clock, budget: ReceiveBudget) -> None:
        self.name, self.throttle, self.budget = name, Throttle(clock), budget
        # Unfinished transfers by label, so that a lost connection loses only what was in flight.
        self.partial: dict[bytes, _Transfer] = {}
        self.heard_at_s = clock.now_s
        self.sent_bytes = self.received_bytes = 0  # These count packets only.
        # This is kept until the peer greets us in our own link version.
        self.mismatch: Mismatch | None = None


def trim_partials(gone: Iterable[Neighbour], now_s: float) -> None:
    """Bound the unfinished transfers that are kept for peers with no link.

    Those that have been idle for long are dropped first, and then those with the fewest bytes.
    """

    def rank(transfer: _Transfer) -> tuple[float, int]:
        return max(now_s - transfer.moved_at_s, _PARTIAL_IDLE_S), -transfer.offset

    kept, spent = [(n.partial, transfer) for n in gone for transfer in n.partial.values()], 0
    for partial, transfer in sorted(kept, key=lambda pair: rank(pair[1])):
        spent += len(transfer.data)
        if spent > _PARTIAL_BYTES:
            del partial[transfer.label]


class Session:
    """Owns one link's state in both directions. It is given frames, and emits actions."""

    def __init__(
        self, link: int, *, name: str, peer: Neighbour, clock: Clock, emit: Callable[[Action], None]
    ) -> None:
        self.link, self.peer, self._neighbour = link, peer.name, peer
        self._name, self._clock, self._emit = name, clock, emit
        self._is_over = False
        self._heard_at_s = self._spoke_at_s = self._chunk_at_s = clock.now_s
        self._is_greeted = False
        self._peer_link_bytes = 0
        self._review_at_s = clock.now_s + _HEARTBEAT_S

        self._window = Window()
        # This has only the lanes with something to send.
        self._lanes: dict[int, deque[_Transfer]] = {}
        self._paced: dict[int, Pace] = {}  # By lane.
        self._unsent_control_bytes = 0
        self._peer_partial: dict[bytes, int] = {}
        self._in_flight: deque[_InFlight] = deque()
        self._chunks_acknowledged = 0
        self._packets_sent = 0
        self._untaken_there: dict[int, int] = {}
        self._credit = SenderCredit(clock, self._say)

        self._arriving: dict[int, _Transfer] = {}
        self._chunks_received = 0
        self._owes_ack = False
        self._untaken_here: dict[int, int] = {}
        self._onward: set[int] = set()
        self._budget, self._account = peer.budget, peer.budget.join(peer.name, self._grant)
        self._used_credit_at_s = clock.now_s

        partial = [(label, transfer.offset) for label, transfer in peer.partial.items()]
        hello = Hello(messages.VERSION, name, link_bytes=LINK_BYTES, partial=partial)
        if peer.mismatch is None or peer.mismatch.needs_explaining(clock.now_s):
            hello.reason = ". ".join(version_mismatch.explain(name, peer.name, peer_version=1))
        self._say(hello)

    def send_control(self, data: bytes, label: bytes = b"") -> None:
        if len(data) >= _RESUMABLE_FROM:
            label += b"/" + sha256(data).digest()
        self._enqueue(CONTROL, _Transfer(label, memoryview(data)))
        self._unsent_control_bytes += len(data) + _TRANSFER_BYTES

    def wants_packet(self, size: int, priority: int) -> bool:
        """Whether to hand over such a packet now. Choosing late lets an urgent packet go first."""
        lanes = self._lanes.keys() - self._paced.keys()
        if not self._is_greeted or any(priority <= lane < CONTROL for lane in lanes):
            return False
        is_shut = self._neighbour.throttle.rate() == 0
        return not is_shut and _fits(size, self._untaken_there, self._peer_link_bytes)

    def wants_paced(self, pace: Pace) -> bool:
        """Whether a lane is free for a packet with that pace. Each pace sends one at a time."""
        return pace not in self._paced.values() and self._free_lane() < _PACED_LANES

    def is_busy(self) -> bool:
        """Whether packets are streaming in either direction."""
        is_recent = self._clock.now_s - self._chunk_at_s < LULL_S
        return is_recent and (len(self._untaken_there) > 1 or len(self._untaken_here) > 1)

    def send_packet(
        self, label: bytes, data: memoryview, priority: int, pace: Pace | None = None
    ) -> int:
        """Queue a packet, and return its serial number.

        The same label must always mean the same bytes, because a transfer resumes by its label.
        """
        self._packets_sent += 1
        self._untaken_there[self._packets_sent] = len(data)
        lane = self._free_lane() if pace else priority
        while lane in self._paced:
            lane += 1
        if pace:
            self._paced[lane] = pace
        self._enqueue(lane, _Transfer(label, data, serial=self._packets_sent))
        self._send_chunks()
        return self._packets_sent

    def withdraw(self, serial: int) -> None:
        """Note that a packet is no longer needed. It is still sent, since the peer expects it."""
        # No paced lane is free, so lift the packet's pace, or it could hold its lane for hours.
        if self._free_lane() == _PACED_LANES:
            paced = self._paced.items()
            self._paced = {n: pace for n, pace in paced if self._lanes[n][0].serial != serial}

    def pass_on(self, serial: int) -> None:
        """Note that a received packet is for another node, so it may wait for another link."""
        if not self._is_over:
            self._onward.add(serial)
            self._budget.pass_on(self._account, self._untaken_here[serial])

    def take(self, serial: int, kept: bool) -> None:
        """Acknowledge a received packet, and free the credit that it holds."""
        size = self._untaken_here.pop(serial)
        if not self._is_over:
            self._budget.take(self._account, size, serial in self._onward)
        self._onward.discard(serial)
        self._say(Taken(serial, kept))

    def close(self, reason: str = "", final: bool = False) -> None:
        """Say goodbye to the peer, and end the session."""
        self._say(Bye(reason, final))
        self.end(reason, final)

    def end(self, reason: str, final: bool = False, mismatch: Mismatch | None = None) -> None:
        """End the session without telling the peer."""
        if not self._is_over:
            self._is_over = True
            self._budget.leave(self._account)
            self._emit(Down(self.link, self.peer, reason, final=final, mismatch=mismatch))

    def flush(self) -> None:
        """Send what is due, and check the timeouts. Call this at each turn of the event loop."""
        now_s = self._clock.now_s
        if now_s - self._heard_at_s > SILENCE_S:
            self.close(f"the link was silent for {SILENCE_S:.0f} s")
        if now_s >= self._review_at_s:
            self._review_at_s = now_s + _HEARTBEAT_S
            self._review_credit()
        if self._owes_ack or now_s - self._spoke_at_s >= _HEARTBEAT_S:
            self._owes_ack = False
            self._say(Ack(self._chunks_received))
        if self._lanes:
            self._send_chunks()
        if self._unsent_control_bytes > _UNSENT_CONTROL_BYTES:
            self.close("it asks for answers faster than it reads them")

    def on_frames(self, frames: Frames) -> None:
        if self._is_over:
            return
        self._heard_at_s = self._neighbour.heard_at_s = self._clock.now_s
        try:
            if not self._is_greeted:
                version = wire.decode(frames[0], messages.Versioned).version
                if version not in (None, messages.VERSION):
                    self._refuse(version)
                    return
            self._on_message(wire.decode(frames[0], messages.Message), frames[1:])
        except BusError as error:
            self.close(str(error))

    def _refuse(self, version: int) -> None:
        """End the session for its version. The peer needs no goodbye, as our `Hello` says the same.

        The end is not final, because sends must keep waiting for the upgrade.
        """
        mismatch = Mismatch.after(self._neighbour.mismatch, version, self._clock.now_s)
        self._neighbour.mismatch = mismatch
        reason = ". ".join(version_mismatch.explain(self._name, self.peer, version))
        self.end(reason, mismatch=mismatch)

    def _on_message(self, message: messages.Message, rest: Frames) -> None:
        if len(rest) != isinstance(message, Chunk):
            raise BusError("a message has the wrong number of frames")
        match message:
            case Bye(reason, final):
                self.end(reason, final)
            case Hello() if not self._is_greeted:
                self._on_hello(message)
            case _ if not self._is_greeted:
                # This message is left over from a session that we ended. There may be hundreds of
                # them, so give no reason, which would be logged.
                self._say(Bye("the connection was lost"))
                self.end("")
            case Hello():  # The peer has forgotten this session, and begun another.
                self.close("the connection was lost")
            case Chunk():
                self._on_chunk(message, memoryview(rest[0]))
            case Ack(chunks):
                self._on_ack(chunks)
            case Taken(serial, kept) if serial in self._untaken_there:
                del self._untaken_there[serial]
                self._emit(PacketTaken(self.link, serial, kept))
            case messages.CreditRequest():
                self._budget.on_request(self._account, message)
            case messages.CreditGrant(0):
                self._emit(LinkProgress(self.peer, 0))
            case messages.CreditGrant(size):
                self._credit.on_grant(size)
            case _:
                raise BusError("a message came out of turn")

    def _on_hello(self, hello: Hello) -> None:
        self._neighbour.mismatch = None
        if hello.name != self.peer:
            renamed = f"the key of {self.peer} now goes by the name {hello.name[:63]}"
            self.close(f"{renamed}; give it its old name back in its xfer.toml", True)
        else:
            self._is_greeted = True
            self._peer_link_bytes, self._peer_partial = hello.link_bytes, dict(hello.partial)
            self._emit(Up(self.link, self.peer))

    def _grant(self, size: int) -> None:
        self._used_credit_at_s = self._clock.now_s
        self._say(messages.CreditGrant(size))

    def _review_credit(self) -> None:
        account, budget, now_s = self._account, self._budget, self._clock.now_s
        if self._is_over:
            return
        self._credit.repay_if_idle()
        budget.review(now_s)
        if budget.is_waiting(account) and now_s - budget.moved_at_s < SILENCE_S:
            self._say(messages.CreditGrant(0))
        is_begun = any(lane != CONTROL for lane in self._arriving)
        is_stalled = now_s - self._used_credit_at_s > SILENCE_S
        if is_stalled and (is_begun or account.credit > cost(0)) and budget.is_wanted_from(account):
            self.close(f"credit that other links wait for went unused for {SILENCE_S:.0f} s")

    def _on_chunk(self, chunk: Chunk, data: memoryview) -> None:
        self._chunks_received += 1
        self._chunk_at_s = now_s = self._clock.now_s
        if chunk.lane != CONTROL:
            self._budget.moved_at_s = self._used_credit_at_s = now_s
            self._neighbour.received_bytes += len(data)
            self._account.moved += len(data)
        self._owes_ack |= chunk.wants_ack
        transfer = self._arriving.get(chunk.lane) or self._begin(chunk, data)
        end = chunk.offset + len(data)
        if (chunk.offset, chunk.size) != (transfer.offset, len(transfer.data)) or end > chunk.size:
            raise BusError("a chunk does not continue the one before")
        if transfer.data is not data:
            transfer.data[chunk.offset : end] = data
        transfer.offset, transfer.moved_at_s = end, now_s
        if end < chunk.size:
            return
        del self._arriving[chunk.lane]
        self._neighbour.partial.pop(transfer.label, None)
        label, data = transfer.label, transfer.data
        if chunk.lane == CONTROL:
            self._emit(ControlArrived(self.link, label.partition(b"/")[0], data))
        else:
            self._budget.finish(self._account, chunk.size)
            self._emit(PacketArrived(self.link, self.peer, transfer.serial, label=label, data=data))

    def _begin(self, chunk: Chunk, data: memoryview) -> _Transfer:
        is_control, partial = chunk.lane == CONTROL, self._neighbour.partial
        limit = messages.CONTROL_LIMIT if is_control else messages.PACKET_LIMIT
        if chunk.size > limit:
            what = "control message" if is_control else "packet"
            raise BusError(f"a {what} is past the limit of {limit >> 20} MiB")
        if not is_control:
            is_new = chunk.serial not in self._untaken_here
            fits = is_new and _fits(chunk.size, self._untaken_here, LINK_BYTES)
            if not (fits and self._budget.begin(self._account, chunk.size)):
                raise BusError("a packet came with no credit granted for it")
            self._untaken_here[chunk.serial] = chunk.size
        buffer = data if len(data) == chunk.size else buffers.take(chunk.size)
        transfer = self._arriving[chunk.lane] = _Transfer(chunk.label, buffer, serial=chunk.serial)
        earlier = partial.pop(chunk.label, None)
        if earlier and len(earlier.data) == chunk.size and 0 < chunk.offset <= earlier.offset:
            # Copy the bytes, since the session that lost its connection may still be using its
            # buffer.
            if buffer is not data:
                buffer[: chunk.offset] = earlier.data[: chunk.offset]
            transfer.offset = chunk.offset
        if chunk.size >= _RESUMABLE_FROM and len(chunk.label) < 4096:
            partial[chunk.label] = transfer
            if len(partial) > _PARTIALS_KEPT:
                del partial[next(iter(partial))]
        return transfer

    def _on_ack(self, chunks: int) -> None:
        count = chunks - self._chunks_acknowledged
        if not 0 <= count <= len(self._in_flight):
            raise BusError("chunks were acknowledged that were never sent")
        self._chunks_acknowledged = chunks
        arrived = [self._in_flight.popleft() for _ in range(count)]
        if arrived:
            round_trip_s = self._clock.now_s - arrived[-1].sent_at_s
            self._window.acknowledged(sum(chunk.size for chunk in arrived), round_trip_s)
        if any(chunk.lane != CONTROL or not chunk.is_all for chunk in arrived):
            self._chunk_at_s = self._clock.now_s
            size = sum(chunk.size for chunk in arrived if chunk.lane != CONTROL)
            self._neighbour.sent_bytes += size
            self._emit(LinkProgress(self.peer, size))

    def _enqueue(self, lane: int, transfer: _Transfer) -> None:
        held = self._peer_partial.pop(transfer.label, 0)
        transfer.offset = held if held < len(transfer.data) else 0
        self._lanes.setdefault(lane, deque()).append(transfer)

    def _send_chunks(self) -> None:
        throttle = self._neighbour.throttle
        while self._lanes and self._window.is_open() and len(self._in_flight) < _CHUNKS_IN_FLIGHT:
            lane, allowed = self._next_lane(), throttle.allowance(self._window.chunk_bytes())
            if lane is None or not allowed:
                return
            if pace := self._paced.get(lane):
                allowed = pace.toward(self.peer).allowance(allowed)
            transfer = self._lanes[lane][0]
            size, offset = len(transfer.data), transfer.offset
            data = transfer.data[offset : offset + allowed]
            wants_ack = self._window.sent(len(data)) or offset + len(data) == size
            chunk = Chunk(lane, size, offset, wants_ack=wants_ack)
            if not transfer.has_begun:
                chunk.serial, chunk.label = transfer.serial, transfer.label
            self._say(chunk, data)
            throttle.spend(len(data))
            if pace:
                pace.toward(self.peer).spend(len(data))
            if lane != CONTROL:
                self._credit.used_at_s = self._clock.now_s
                if not transfer.has_begun:
                    self._credit.spend(size)
            sent = _InFlight(self._clock.now_s, len(data), lane, is_all=len(data) == size)
            self._in_flight.append(sent)
            transfer.offset, transfer.has_begun = offset + len(data), True
            if transfer.offset == size:
                self._lanes[lane].popleft()
                if lane == CONTROL:
                    self._unsent_control_bytes -= size + _TRANSFER_BYTES
                if not self._lanes[lane]:
                    del self._lanes[lane]
                    self._paced.pop(lane, None)

    def _free_lane(self) -> int:
        return min(set(range(_PACED_LANES + 1)) - self._lanes.keys(), default=_PACED_LANES)

    def _next_lane(self) -> int | None:
        """The highest lane that can send now. One that waits for credit does not block the rest."""
        if CONTROL in self._lanes:
            return CONTROL
        if self._neighbour.throttle.rate() == 0:
            return None
        for lane in sorted(self._lanes, reverse=True):
            if lane in self._paced and not self._paced[lane].toward(self.peer).allowance(1):
                continue
            first = self._lanes[lane][0]
            if first.has_begun or self._credit.covers(len(first.data)):
                return lane
        return None

    def _say(self, message: messages.Message, *data: memoryview) -> None:
        if not self._is_over:
            self._spoke_at_s = self._clock.now_s
            self._emit(Transmit(self.link, [wire.encode(message), *data]))


def _fits(size: int, untaken: dict[int, int], limit: int) -> bool:
    """Whether another packet stays within a link's limit. The first always does, however large."""
    return not untaken or sum(map(cost, (size, *untaken.values()))) <= limit
