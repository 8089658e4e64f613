"""What waits for each sink. It holds handles; the stores hold the bytes.

A packet starts in memory, and goes to the spool's disk only if it has to wait. Its sender is
acknowledged when it has gone there or onward, so a full spool pushes back. It leaves its queue
when the next hop has taken it, or when one of its names is released.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct, structs

from bus.clock import Clock
from bus.link.rates import Pace
from bus.names import Holdings, owner
from bus.streams import Topic
from xfer.base.actions import Emit, Lost, Passed, Work, ignore
from xfer.base.errors import DamagedPacket, cause
from xfer.base.ranges import Ranges
from xfer.formats.events import Planned
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Header
from xfer.transport.spool.packet_stores import DirectoryStore, MemoryStore, PacketStore
from xfer.transport.spool.queued_packet import QueuedPacket, RouteClass, parse_name
from xfer.transport.spool.send_order import SendOrder
from xfer.transport.spool.startup_backlog import StartupBacklog

_LINGER_S = 0.5
_MOVING_LINGER_S = 5.0
_RETRY_S = 5.0
_STALLED_S = 60.0
_LONGEST_REST_S = 30.0
_RELOAD_SLICE = 200

PlanFor = Callable[[str, str], Planned | None]


class _Copy(Struct, eq=False):
    """One packet's bytes, shared by the queues of its sinks."""

    packets: list[QueuedPacket]
    done: Callable[[bool], None] | None = None
    spill_at_s: float = 0.0
    is_spilling: bool = False
    is_stored: bool = False


def _acknowledge(copy: _Copy) -> None:
    done, copy.done = copy.done, None
    if done:
        done(True)


class Queues:
    def __init__(self, disk: DirectoryStore, clock: Clock, emit: Emit) -> None:
        self._memory: PacketStore = MemoryStore()
        self._disk, self._clock, self._emit = disk, clock, emit
        self.limit_bytes: int | None = None
        self.avoided: Callable[[str, Sequence[str]], frozenset[str]] = lambda *_: frozenset()
        self.is_open: Callable[[RouteClass], bool] = lambda _: True
        # Whether it can go only by a split hop whose far end is out of reach for now.
        self.is_stalled: Callable[[RouteClass], bool] = lambda _: False
        self.is_signed: Callable[[Header], bool] = lambda _: True
        self.priority_of: Callable[[Header | Planned], int] = lambda planned: planned.priority
        self.pace_of: Callable[[Sequence[str]], Pace | None] = lambda _: None  # By names.
        self.asked_on: Callable[[str], Topic | None] = lambda _: None  # By shipment.
        self.send_order = SendOrder()
        self._holdings: Holdings[QueuedPacket] = Holdings()
        self._copies: dict[QueuedPacket, _Copy] = {}
        self._by_name: dict[tuple[str, str], QueuedPacket] = {}
        self._in_memory: dict[_Copy, None] = {}
        self._backlog = StartupBacklog({})
        self._evictable: dict[str, dict[QueuedPacket, None]] = {}  # By sink: others', on our disk.
        self._deferred: dict[QueuedPacket, float] = {}
        self._rests: list[
            tuple[float, QueuedPacket]
        ] = []  # A heap, which may list earlier times too.
        self._held_back: dict[str, set[str]] = {}  # By shipment: the sinks that lack room for it.
        self._stored_bytes = 0
        self.sizes: dict[tuple[str, str], tuple[int, int]] = {}  # By origin and sink.
        self._moved_at_s: dict[str, float] = {}
        self._full_until_s: dict[str, float] = {}
        self._serials = itertools.count()

    def __len__(self) -> int:
        return len(self._holdings)

    def __contains__(self, packet: QueuedPacket) -> bool:
        return packet in self._holdings

    def reload(self, plan_for: PlanFor) -> None:
        """At start-up: take up what an earlier process queued for others. Our own are made again.

        That goes on a slice at a time, so that a long queue does not delay what arrives meanwhile.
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
        rank, packets = (header.rank, next(self._serials)), []
        pace, asked_on = self.pace_of(header.names), self.asked_on(header.shipment)
        for sink in sinks:
            is_child = header.parent is not None and not came_by
            avoid = self.avoided(sink, came_by)
            route = RouteClass(sink, is_child, self.priority_of(header), avoid, pace, asked_on)
            where = (header.shipment, header.packet, is_hollow, route, came_by)
            packet = QueuedPacket(*where, len(data), rank)
            if (packet.name, sink) not in self._by_name:
                self._hold(packet, header.names)
                packets.append(packet)
        if not packets:
            (done or ignore)(True)
            return
        self._memory.put(packets[0].name, [packet.sink for packet in packets], data)
        copy = self._share(packets)
        copy.done, copy.spill_at_s = done, self._clock.now_s + _LINGER_S
        self._in_memory[copy] = None
        if done and not all(self.is_open(packet.route) for packet in packets):
            self._spill(copy)

    def tick(self) -> None:
        self.send_order.now_s = now_s = self._clock.now_s
        while self._rests and self._rests[0][0] <= now_s:
            due_s, packet = heapq.heappop(self._rests)
            if self._deferred.get(packet) == due_s:
                del self._deferred[packet]
                self.put_back(packet)
        for copy in list(self._in_memory):
            if copy.spill_at_s <= now_s and not (copy.is_spilling or self._leaves_soon(copy)):
                self._spill(copy)

    def is_settled(self) -> bool:
        return not (self._backlog or any(copy.done for copy in self._in_memory))

    def full_for(self) -> list[str]:
        return [sink for sink, until_s in self._full_until_s.items() if until_s > self._clock.now_s]

    def numbers(self, shipment: str, sink: str) -> Ranges:
        held = self._holdings.under(f"{shipment}/{sink}")
        numbers = [packet.number for packet in held if packet.shipment == shipment]
        return Ranges(numbers + self._backlog.numbers(shipment, sink))

    def take(
        self,
        first: QueuedPacket,
        is_served: Callable[[RouteClass], bool],
        then: Callable[[list[QueuedPacket], memoryview | None], None],
    ) -> None:
        """Load a packet for all its sinks that one link serves, so that it crosses that once.

        It stays held until it is `passed` or `put_back`.
        """
        copy = self._copies[first]
        packets = [p for p in copy.packets if p.is_waiting and (p is first or is_served(p.route))]
        for packet in packets:
            packet.is_waiting = False
        self.send_order.charge(first)
        if not copy.is_stored:
            then(packets, self._memory.get(first.name, first.sink))
            return

        def failed(error: Exception) -> None:
            for packet in [packet for packet in packets if packet in self]:
                self._on_damaged(packet.shipment, packet.sink, error)
                self.passed(packet, None)
            then(packets, None)

        def loaded(found: tuple[Header, memoryview]) -> None:
            if self.is_signed(found[0]):
                then(packets, found[1])
                return
            for packet in [packet for packet in packets if packet in self]:
                self.drop(packet, f"it is signed by a key that is no longer {packet.origin}'s")
            then(packets, None)

        load = partial(self._load, first.name, first.sink)
        self._emit(Work(self._disk.lane, load, loaded, failed))

    def put_back(self, packet: QueuedPacket) -> None:
        if packet in self:
            self._offer(packet)

    def passed(self, packet: QueuedPacket, via: str | None, loaded_us: int = 0) -> None:
        if packet in self:
            self._holdings.drop(packet)
            self._remove(packet)
            if via:
                self.send_order.accepted(packet)
                self._moved_at_s[packet.sink] = self._clock.now_s
            self._emit(Passed(packet.shipment, packet.number, packet.sink, via, loaded_us))

    def refused(self, packet: QueuedPacket) -> None:
        """The next hop cannot take it now. We keep it, and its shipment rests so that others go."""
        packet.refusals += 1
        due_s = self._clock.now_s + min(2.0 ** min(packet.refusals - 1, 9), _LONGEST_REST_S)
        for other in self._holdings.under(f"{packet.shipment}/{packet.sink}"):
            if other is packet or other.is_waiting:
                other.is_waiting, self._deferred[other] = False, due_s
                heapq.heappush(self._rests, (due_s, other))
        if not self._is_held_back(packet):
            self.send_order.refused(packet, self._clock.now_s)

    def hold_back(self, shipment: str, sink: str) -> None:
        """The sink has no room for it. Its packets stay here, and those of others go on."""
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
                    if self._deferred.pop(packet, None) is not None:
                        self._offer(packet)

    def drop(self, packet: QueuedPacket, reason: str) -> None:
        self._emit(Lost(packet.shipment, packet.sink, reason))
        self.passed(packet, None)

    def drop_all(self, sink: str, reason: str) -> None:
        """Of what we hold for others."""
        for packet in [p for p in self._copies if p.sink == sink and p.came_by]:
            self.drop(packet, reason)

    def reorder(self, shipment: str, priority: int) -> None:
        for packet in self._holdings.under(shipment):
            packet.route = structs.replace(packet.route, priority=priority)
            if packet.is_waiting:
                self.send_order.add(packet)

    def retry_now(self) -> None:
        self._rests = [(0.0, packet) for packet in self._deferred]
        self._deferred = dict.fromkeys(self._deferred, 0.0)
        heapq.heapify(self._rests)
        self.send_order.clear_all_refusals()

    def release(self, name: str) -> None:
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
            plan = plan_for(parts[0], sink)
            if again := self._by_name.get((name, sink)):
                if not (self._copies[again].is_stored or self._copies[again].is_spilling):
                    self._unlink(name, sink)
            elif plan and parts[3] and size is not None:
                came_by, asked_on = ("?",) * parts[3], self.asked_on(plan.shipment)
                route = RouteClass(sink, False, self.priority_of(plan), asked_on=asked_on)
                packet = QueuedPacket(
                    *parts[:3], route, came_by, size, (plan.rank, next(self._serials))
                )
                self._hold(packet, plan.inherits)
                packets.append(packet)
            else:
                lost = partial(self._on_damaged, parts[0], sink)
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
            packet.is_waiting, self._deferred[packet] = False, math.inf
        else:
            self.send_order.add(packet)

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
        """Our own are bounded, and nobody waits for them. The disk would slow a busy route."""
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
            for sink in sinks:  # Meanwhile it may have left, and even have come again.
                packet = self._by_name.get((first.name, sink))
                other = self._copies[packet] if packet and packet not in copy.packets else None
                if packet in copy.packets:
                    self._memory.remove(first.name, sink)
                elif not (other and (other.is_spilling or other.is_stored)):
                    self._unlink(first.name, sink)
            if copy.packets:
                self._on_stored(copy)

        if self.limit_bytes is not None and self._backlog:
            copy.spill_at_s = 0.0  # As soon as it is known how full the spool is.
            return
        if self.limit_bytes is not None and self._stored_bytes + first.size > self.limit_bytes:
            self._on_no_room(copy, "it has reached its size")
            return
        copy.is_spilling = True
        self._stored_bytes += first.size
        put = partial(self._disk.put, first.name, sinks, self._memory.get(first.name, first.sink))
        self._emit(Work(self._disk.lane, put, spilled, spilled))

    def _on_stored(self, copy: _Copy) -> None:
        copy.is_stored = True
        self._stored_bytes += copy.packets[0].size
        for packet in copy.packets if copy.packets[0].came_by else ():
            self._evictable.setdefault(packet.sink, {})[packet] = None
        self._leave_memory(copy)

    def _on_no_room(self, copy: _Copy, reason: str) -> None:
        """A packet that can move stays in memory. One that cannot must not hold up its link."""
        copy.spill_at_s = self._clock.now_s + _LINGER_S
        is_relayed = bool(copy.packets and copy.packets[0].came_by)
        if not is_relayed or self._evict_for(copy.packets[0]):
            return
        for packet in list(filter(self._cannot_move, copy.packets)):
            self._full_until_s[packet.sink] = self._clock.now_s + _RETRY_S
            self.drop(packet, f"{packet.sink} is out of reach, and the spool is full: {reason}")
        if all(self.is_stalled(packet.route) for packet in copy.packets):
            _acknowledge(copy)  # It is under way, and the split hop's window bounds its memory.

    def _cannot_move(self, packet: QueuedPacket) -> bool:
        is_stalled = packet.is_waiting and self.is_stalled(packet.route)
        return is_stalled or packet in self._deferred or not self.is_open(packet.route)

    def _evict_for(self, packet: QueuedPacket) -> bool:
        """Our copies are only caches, so those of a stalled sink give way to a livelier one."""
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
        self._deferred.pop(packet, None)
        del self._by_name[packet.name, packet.sink]
        self._count(packet, -1)
        self._memory.remove(packet.name, packet.sink)
        if copy.is_stored:
            self._evictable.get(packet.sink, {}).pop(packet, None)
            self._unlink(packet.name, packet.sink)
            self._stored_bytes -= 0 if copy.packets else packet.size
        if not copy.packets:
            self._leave_memory(copy)

    def _unlink(self, name: str, sink: str) -> None:
        self._emit(Work(self._disk.lane, partial(self._disk.remove, name, sink), failed=ignore))

    def _on_damaged(self, shipment: str, sink: str, error: Exception) -> None:
        self._emit(Lost(shipment, sink, f"a queued packet is damaged: {cause(error)}"))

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
            if is_worth_checking:  # Damage is worth knowing of, though the packet is made anew.
                self._load(name, sink)
        finally:
            self._disk.remove(name, sink)
