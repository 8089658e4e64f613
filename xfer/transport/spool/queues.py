"""Queue packets for each sink. Each queue holds handles, and all share one copy of the bytes.

A packet starts in memory, and is spilled to the spool's disk only if it has to wait. The hop that
sent it is acknowledged once the packet is on that disk or has gone onward, so a full spool slows
its senders. A packet leaves its queue when the next hop has taken it, or when its shipment or one
of that shipment's parents is released.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct, structs

from bus.backoff import Backoff
from bus.clock import Clock
from bus.link.rates import Pace
from bus.names import Holdings, owner
from bus.signed_streams import Topic
from bus.timers import Timers
from xfer.base.actions import Emit, Lost, Passed, Work, ignore
from xfer.base.errors import DamagedPacket, cause
from xfer.base.ranges import Ranges
from xfer.formats.events import Planned
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Header
from xfer.transport.spool.packet_store import PacketStore
from xfer.transport.spool.queued_packet import QueuedPacket, RouteClass, parse_name
from xfer.transport.spool.send_order import IsServed, SendOrder
from xfer.transport.spool.startup_backlog import StartupBacklog

_LINGER_S = 0.5  # How long a packet may wait in memory before it is spilled.
_MOVING_LINGER_S = 5.0  # How much longer our own packet may, while its queue is moving.
_FULL_FOR_S = 5.0  # How long after a drop the neighbours are told that a sink's queue is full.
_STALLED_S = 60.0
_AFTER_REFUSAL = Backoff(first_s=1.0, longest_s=30.0)
_RELOAD_SLICE = 200

# Given a shipment and a sink, returns the shipment's plan if the sink still needs it.
PlanFor = Callable[[str, str], Planned | None]
OnLoaded = Callable[[list[QueuedPacket], memoryview | None], None]


class QueuePolicy(Struct, frozen=True, kw_only=True):
    """The questions that the queues put to the rest of the node."""

    # Whether the packet is signed by a key that is still its origin's.
    is_signed: Callable[[Header], bool]
    # The shipment's priority, which an operator may have changed since it was planned.
    priority_of: Callable[[Header | Planned], int]
    # The rate limit of the send that planned any of these shipments, if it has one.
    pace_of: Callable[[Sequence[str]], Pace | None]
    # If the shipment answers a fetch, the topic on which that was asked.
    asked_on: Callable[[str], Topic | None]
    # Of the next hops toward a sink, those that a packet has already come through.
    avoided: Callable[[str, Sequence[str]], frozenset[str]]
    # Whether such packets have any way out now.
    is_open: Callable[[RouteClass], bool]
    # Whether their only ways out are split hops whose far ends are out of reach.
    is_stalled: Callable[[RouteClass], bool]


class _Copy(Struct, eq=False):
    """One packet's bytes, shared by the queues of its sinks."""

    packets: list[QueuedPacket]
    done: Callable[[bool], None] | None = None  # Acknowledges the packet to the hop that sent it.
    spill_at_s: float = 0.0
    is_spilling: bool = False
    is_stored: bool = False


def _acknowledge(copy: _Copy) -> None:
    done, copy.done = copy.done, None
    if done:
        done(True)


def _damage(error: Exception) -> str:
    return f"a queued packet is damaged: {cause(error)}"


class Queues:
    """Owns every packet that waits at this node, and decides which of them go to disk."""

    def __init__(self, disk: PacketStore, policy: QueuePolicy, clock: Clock, emit: Emit) -> None:
        self._disk, self._policy, self._clock, self._emit = disk, policy, clock, emit
        self.limit_bytes: int | None = None  # The configured size of the spool.
        self.send_order = SendOrder(clock)
        self._holdings: Holdings[QueuedPacket] = Holdings()
        self._copies: dict[QueuedPacket, _Copy] = {}
        self._by_name: dict[tuple[str, str], QueuedPacket] = {}
        self._in_memory: dict[_Copy, memoryview] = {}  # The bytes that are not yet on disk.
        self._backlog = StartupBacklog({})
        # For each sink, the packets of other origins that lie on our disk.
        self._evictable: dict[str, dict[QueuedPacket, None]] = {}
        # Packets that were refused, until their next attempt. Those that are held back have none.
        self._deferred: Timers[QueuedPacket] = Timers()
        self._held_back: dict[str, set[str]] = {}  # By shipment: the sinks that lack room for it.
        self._stored_bytes = 0
        # The number of packets and their bytes, by origin and sink.
        self.sizes: dict[tuple[str, str], tuple[int, int]] = {}
        self._moved_at_s: dict[str, float] = {}
        self.full_sinks: Timers[str] = Timers()  # Those for which a packet has just been dropped.
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._holdings)

    def __contains__(self, packet: QueuedPacket) -> bool:
        return packet in self._holdings

    def reload(self, plan_for: PlanFor) -> None:
        """Restore the packets that an earlier process queued for other origins.

        Our own packets are deleted, because they are made again. The work is done a slice at a
        time, so that a long queue does not delay the packets that arrive meanwhile.
        """
        self._backlog = StartupBacklog(self._disk.held())
        self._reload_slice(plan_for)

    def add(
        self,
        header: Header,
        sinks: Sequence[str],
        data: memoryview,
        is_hollow: bool = False,
        came_by: tuple[str, ...] = (),
        done: Callable[[bool], None] | None = None,
    ) -> None:
        """Queue a packet for the sinks. `done` acknowledges it to the hop that sent it."""
        policy, rank, packets = self._policy, (header.rank, next(self._serials)), []
        pace, asked_on = policy.pace_of(header.names), policy.asked_on(header.shipment)
        priority, is_child = policy.priority_of(header), header.parent is not None and not came_by
        for sink in sinks:
            avoid = policy.avoided(sink, came_by)
            route = RouteClass(sink, is_child, priority, avoid=avoid, pace=pace, asked_on=asked_on)
            packet = QueuedPacket(
                header.shipment, header.packet, is_hollow, route, came_by, size=len(data), rank=rank
            )
            if (packet.name, sink) not in self._by_name:
                self._hold(packet, header.names)
                packets.append(packet)
        if not packets:
            (done or ignore)(True)
            return
        copy = self._share(packets)
        copy.done, copy.spill_at_s = done, self._clock.now_s + _LINGER_S
        self._in_memory[copy] = data
        if done and not all(self._policy.is_open(packet.route) for packet in packets):
            self._spill(copy)

    def tick(self) -> None:
        now_s = self._clock.now_s
        self.full_sinks.take_due(now_s)
        self.put_back(*self._deferred.take_due(now_s))
        for copy in list(self._in_memory):
            if copy.spill_at_s <= now_s and not (copy.is_spilling or self._leaves_soon(copy)):
                self._spill(copy)

    def is_settled(self) -> bool:
        """Whether the reload is over, and every packet that has arrived is acknowledged."""
        return not (self._backlog or any(copy.done for copy in self._in_memory))

    def numbers(self, shipment: str, sink: str) -> Ranges:
        """The numbers of the shipment's packets that are queued for the sink."""
        held = self._holdings.under(f"{shipment}/{sink}")
        numbers = [packet.number for packet in held if packet.shipment == shipment]
        return Ranges(numbers + self._backlog.numbers(shipment, sink))

    def take(self, first: QueuedPacket, is_served: IsServed, then: OnLoaded) -> None:
        """Load a packet for all its sinks that one link serves, so that it crosses the link once.

        `then` gets the handles and the bytes, or None if the packet had to be dropped. The packet
        stays here, offered to no other link, until it is `passed`, `refused` or `put_back`.
        """
        copy = self._copies[first]
        packets = [p for p in copy.packets if p.is_waiting and (p is first or is_served(p.route))]
        for packet in packets:
            packet.is_waiting = False
        self.send_order.charge(first)
        if not copy.is_stored:
            then(packets, self._in_memory[copy])
            return

        def drop_taken(reason: str) -> None:
            for packet in [packet for packet in packets if packet in self]:
                self.drop(packet, reason)
            then(packets, None)

        def loaded(found: tuple[Header, memoryview]) -> None:
            if self._policy.is_signed(found[0]):
                then(packets, found[1])
            else:
                drop_taken(f"it is signed by a key that is no longer {first.origin}'s")

        load = partial(self._load, first.name, first.sink)
        self._emit(Work(self._disk.lane, load, loaded, lambda error: drop_taken(_damage(error))))

    def put_back(self, *packets: QueuedPacket) -> None:
        for packet in packets:
            if packet in self:
                self._offer(packet)

    def passed(self, packet: QueuedPacket, via: str | None, loaded_us: int = 0) -> None:
        """Remove a packet that the hop `via` has kept, or that is lost if `via` is None."""
        if packet in self:
            self._holdings.drop(packet)
            self._remove(packet)
            if via:
                self.send_order.clear_refusals(packet.sink, packet.origin)
                self._moved_at_s[packet.sink] = self._clock.now_s
            self._emit(Passed(packet.shipment, packet.number, packet.sink, via, loaded_us))

    def refused(self, packet: QueuedPacket) -> None:
        """The next hop cannot take the packet now. Defer its shipment, so that others can go."""
        packet.refusals += 1
        due_s = self._clock.now_s + _AFTER_REFUSAL.delay_s(packet.refusals)
        for other in self._holdings.under(f"{packet.shipment}/{packet.sink}"):
            if other is packet or other.is_waiting:
                self._defer(other, due_s)
        if not self._is_held_back(packet):
            self.send_order.refused(packet)

    def hold_back(self, shipment: str, sink: str) -> None:
        """The sink has no room for the shipment. Keep its packets here, while others go on."""
        self._held_back.setdefault(shipment, set()).add(sink)
        self.send_order.clear_refusals(sink, owner(shipment))
        for packet in self._holdings.under(f"{shipment}/{sink}"):
            if packet.is_waiting:
                self._offer(packet)

    def end_hold(self, sink: str, shipment: str | None = None) -> None:
        """Undo `hold_back`, for one shipment or for all."""
        for name in [shipment] if shipment else self._held_back:
            if sink in self._held_back.get(name, ()):
                self._held_back[name].remove(sink)
                for packet in self._holdings.under(f"{name}/{sink}"):
                    if packet in self._deferred:
                        self._deferred.cancel(packet)
                        self._offer(packet)

    def drop(self, packet: QueuedPacket, reason: str) -> None:
        self._emit(Lost(packet.shipment, packet.sink, reason))
        self.passed(packet, None)

    def drop_all(self, sink: str, reason: str) -> None:
        """Drop the packets for this sink that came from other origins."""
        for packet in [p for p in self._copies if p.sink == sink and p.came_by]:
            self.drop(packet, reason)

    def reorder(self, shipment: str, priority: int) -> None:
        for packet in self._holdings.under(shipment):
            packet.route = structs.replace(packet.route, priority=priority)
            if packet.is_waiting:
                self.send_order.add(packet)

    def retry_now(self) -> None:
        """Make every deferred packet due at the next tick."""
        for packet in list(self._deferred):
            self._deferred.set(packet, 0.0)
        self.send_order.clear_all_refusals()

    def release(self, name: str) -> None:
        """Remove all that is queued under a name: `SHIPMENT`, or `SHIPMENT/SINK` for one sink."""
        self._held_back.pop(name, None)
        for packet in self._holdings.release(name):
            self._remove(packet)

    def _reload_slice(self, plan_for: PlanFor) -> None:
        def measured(sizes: list[int | None]) -> None:
            self._backlog.remove(names)
            for (name, sinks), size in zip(names.items(), sizes, strict=True):
                self._restore(name, sinks, size, plan_for)
            self._reload_slice(plan_for)

        def measure() -> list[int | None]:
            return [self._disk.size(name, sinks[0]) for name, sinks in names.items()]

        if names := self._backlog.first(_RELOAD_SLICE):
            self._emit(Work(self._disk.lane, measure, measured))

    def _restore(self, name: str, sinks: list[str], size: int | None, plan_for: PlanFor) -> None:
        parts, packets = parse_name(name), []
        if parts is None:
            return
        for sink in sinks:
            plan = plan_for(parts.shipment, sink)
            if again := self._by_name.get((name, sink)):  # It has arrived again since the start.
                if not (self._copies[again].is_stored or self._copies[again].is_spilling):
                    self._unlink(name, sink)
            elif plan and parts.hops and size is not None:
                asked_on = self._policy.asked_on(plan.shipment)
                route = RouteClass(sink, False, self._policy.priority_of(plan), asked_on=asked_on)
                packet = QueuedPacket(
                    parts.shipment,
                    parts.number,
                    parts.is_hollow,
                    route=route,
                    came_by=("?",) * parts.hops,  # The file's name holds only their number.
                    size=size,
                    rank=(plan.rank, next(self._serials)),
                )
                self._hold(packet, plan.inherits)
                packets.append(packet)
            else:
                lost = partial(self._on_damaged, parts.shipment, sink)
                discard = partial(self._discard, name, sink, bool(plan and size is not None))
                self._emit(Work(self._disk.lane, discard, failed=lost))
        if packets:
            self._on_stored(self._share(packets))

    def _hold(self, packet: QueuedPacket, names: Sequence[str]) -> None:
        self._holdings.hold(packet, [f"{packet.shipment}/{packet.sink}", *names])
        self._by_name[packet.name, packet.sink] = packet
        self._count(packet, 1)
        self._moved_at_s.setdefault(packet.sink, self._clock.now_s)
        self._offer(packet)

    def _offer(self, packet: QueuedPacket) -> None:
        if self._is_held_back(packet):
            self._defer(packet, math.inf)
        else:
            self.send_order.add(packet)

    def _defer(self, packet: QueuedPacket, due_s: float) -> None:
        packet.is_waiting = False
        self._deferred.set(packet, due_s)

    def _is_held_back(self, packet: QueuedPacket) -> bool:
        return packet.sink in self._held_back.get(packet.shipment, ())

    def _count(self, packet: QueuedPacket, change: int) -> None:
        key = packet.origin, packet.sink
        packets, size = self.sizes.pop(key, (0, 0))
        if packets + change:
            self.sizes[key] = packets + change, size + change * packet.size

    def _share(self, packets: list[QueuedPacket]) -> _Copy:
        copy = _Copy(packets)
        self._copies |= dict.fromkeys(packets, copy)
        return copy

    def _leaves_soon(self, copy: _Copy) -> bool:
        """Whether one of our own packets may stay in memory, because its queues are moving.

        The shipper bounds their memory and no hop waits for them, so spilling would only be slower.
        """
        now_s = self._clock.now_s
        is_moving = all(now_s - self._moved_at_s[p.sink] < _LINGER_S for p in copy.packets)
        return is_moving and not copy.done and now_s - copy.spill_at_s < _MOVING_LINGER_S

    def _spill(self, copy: _Copy) -> None:
        first, sinks = copy.packets[0], [packet.sink for packet in copy.packets]

        def spilled(error: Exception | None) -> None:
            copy.is_spilling = False
            self._stored_bytes -= first.size
            if error:
                self._on_no_room(copy, cause(error))
                return
            # During the write the packet may have left its queue, and even have arrived again.
            for sink in sinks:
                packet = self._by_name.get((first.name, sink))
                holder = self._copies[packet] if packet else None
                if not (holder and (holder is copy or holder.is_spilling or holder.is_stored)):
                    self._unlink(first.name, sink)
            if copy.packets:
                self._on_stored(copy)

        if self.limit_bytes is not None and self._backlog:
            copy.spill_at_s = 0.0  # Try at each tick, until the reload has measured the spool.
            return
        if self.limit_bytes is not None and self._stored_bytes + first.size > self.limit_bytes:
            self._on_no_room(copy, "it has reached its size")
            return
        copy.is_spilling = True
        self._stored_bytes += first.size
        put = partial(self._disk.put, first.name, sinks, self._in_memory[copy])
        self._emit(Work(self._disk.lane, put, spilled, spilled))

    def _on_stored(self, copy: _Copy) -> None:
        copy.is_stored = True
        self._stored_bytes += copy.packets[0].size
        if copy.packets[0].came_by:
            for packet in copy.packets:
                self._evictable.setdefault(packet.sink, {})[packet] = None
        self._leave_memory(copy)

    def _on_no_room(self, copy: _Copy, reason: str) -> None:
        """A packet could not be spilled. It stays in memory if it is our own, or can move on.

        A relayed packet that cannot move is dropped, or it would block the link that brought it.
        """
        copy.spill_at_s = self._clock.now_s + _LINGER_S
        is_relayed = bool(copy.packets and copy.packets[0].came_by)
        if not is_relayed or self._evict_for(copy.packets[0]):
            return
        for packet in list(filter(self._cannot_move, copy.packets)):
            self.full_sinks.set(packet.sink, self._clock.now_s + _FULL_FOR_S)
            self.drop(packet, f"{packet.sink} is out of reach, and the spool is full: {reason}")
        if all(self._policy.is_stalled(packet.route) for packet in copy.packets):
            # A split hop has taken the packet, and that hop's window bounds the memory it uses.
            _acknowledge(copy)

    def _cannot_move(self, packet: QueuedPacket) -> bool:
        is_stalled = packet.is_waiting and self._policy.is_stalled(packet.route)
        return is_stalled or packet in self._deferred or not self._policy.is_open(packet.route)

    def _evict_for(self, packet: QueuedPacket) -> bool:
        """Make room by dropping packets of sinks that stalled long before this packet's sink.

        That loses nothing, because their origins can make them again.
        """
        before_s, freed = self._moved_at_s[packet.sink] - _STALLED_S, 0
        stalled = [q for sink, q in self._evictable.items() if self._moved_at_s[sink] < before_s]
        evicted = []
        for old in (old for queue in stalled for old in reversed(queue)):
            if not (old.is_waiting or old in self._deferred):
                continue
            evicted.append(old)
            if (freed := freed + old.size) >= 4 * packet.size:
                break
        for old in evicted:
            self.drop(old, f"evicted from a full spool, since {old.sink} has stalled")
        return freed > 0

    def _leave_memory(self, copy: _Copy) -> None:
        self._in_memory.pop(copy, None)
        _acknowledge(copy)

    def _remove(self, packet: QueuedPacket) -> None:
        copy = self._copies.pop(packet)
        copy.packets.remove(packet)
        packet.is_waiting = False
        self._deferred.cancel(packet)
        del self._by_name[packet.name, packet.sink]
        self._count(packet, -1)
        if copy.is_stored:
            self._evictable.get(packet.sink, {}).pop(packet, None)
            self._unlink(packet.name, packet.sink)
            self._stored_bytes -= 0 if copy.packets else packet.size
        if not copy.packets:
            self._leave_memory(copy)

    def _unlink(self, name: str, sink: str) -> None:
        self._emit(Work(self._disk.lane, partial(self._disk.remove, name, sink), failed=ignore))

    def _on_damaged(self, shipment: str, sink: str, error: Exception) -> None:
        self._emit(Lost(shipment, sink, _damage(error)))

    def _load(self, name: str, sink: str) -> tuple[Header, memoryview]:
        data = self._disk.get(name, sink)
        try:
            packet = Packet(data)
            packet.verify()
        except DamagedPacket:
            self._disk.set_aside(name, sink)
            raise
        return packet.header, data

    def _discard(self, name: str, sink: str, is_worth_checking: bool) -> None:
        try:
            if is_worth_checking:  # The packet is made again, but a failing disk must be logged.
                self._load(name, sink)
        finally:
            self._disk.remove(name, sink)
