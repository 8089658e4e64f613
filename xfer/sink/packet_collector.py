"""Collect the packets of one large file or set, in any order and through interruptions."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Protocol

from xfer.base.actions import Arrived, Post, Work
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import EXPECTED, bare
from xfer.base.ranges import Ranges
from xfer.formats.events import Rechecked
from xfer.formats.packet import pieces_digest
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Header
from xfer.formats.shipment_kinds import AtomicSet
from xfer.ledger.fold import OpenShipment
from xfer.sink.context import SinkContext
from xfer.sink.stores.directory.compare import Differs, LargeFileComparison
from xfer.sink.stores.directory.large_file_staging import LargeFileStaging
from xfer.sink.stores.directory.local_copy_staging import LocalCopyStaging
from xfer.sink.stores.directory.set_staging import SetStaging, Unmatched
from xfer.sink.stores.directory.staging import Staged, directory_for

_RECHECK_PIECES = 32

_Staging = LargeFileStaging | SetStaging


class CollectorOwner(Protocol):
    def on_collected(self, collector: "PacketCollector", staged: Staged, last: Arrived) -> None: ...

    def on_failure(self, shipment: OpenShipment, via: str, error: Exception) -> None: ...


class PacketCollector:
    """Owns one staging directory while a shipment arrives, and knows which packets lie in it."""

    def __init__(
        self, owner: CollectorOwner, context: SinkContext, shipment: OpenShipment, compares: bool
    ) -> None:
        """With `compares`, the shipment is compared with the files that the inbox has already."""
        self._owner, self._inbox = owner, context.inbox
        self._is_own = shipment.topic.origin == context.name
        self._compares = context.owners if compares else None
        self._clock, self._emit, self._runner = context.clock, context.emit, Runner(context.emit)
        self.shipment, self.dir_name = shipment, directory_for(shipment.plan)
        self.is_closed, self.used_at_s = False, self._clock.now_s
        self._target: _Staging | LargeFileComparison | None = None  # None until it is open.
        if compares and not isinstance(shipment.kind, AtomicSet):
            self._target = LargeFileComparison(context.inbox, context.owners)
        # What to call once the staging directory is open, and what if it cannot be opened.
        self._waiting: list[tuple[Callable[[], None], Callable[[], None]]] = []
        self._held = Ranges()
        self._unchecked = Ranges()  # Held from an earlier attempt, and not yet read back.
        self._writing: set[int] = set()
        self._digest = pieces_digest.PiecesDigest()
        self._last: tuple[Header, bytes, Arrived] | None = None
        self._is_finishing = False

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        number, self.used_at_s = packet.header.packet, self._clock.now_s
        if self.is_closed or number in self._held or number in self._writing:
            arrived.done(not self.is_closed)
        elif self._target is None:
            self._when_open(partial(self.on_packet, packet, arrived), partial(arrived.done, False))
        else:
            self._writing.add(number)
            taken = partial(self._on_taken, packet, arrived)
            # Pieces may overlap in time. Packets of whole files are written one at a time, and so
            # after any that an earlier collector began in this directory.
            lane = self._inbox.lane("staging" if packet.header.piece_of()[1] == 1 else "write")
            self._emit(Work(lane, partial(self._target.take, packet), taken, taken))

    def tell_held(self, tell: Callable[[Ranges], None]) -> None:
        """Make the call with the packets that need not come again, once those are known."""
        if self._target is None and not self.is_closed:
            self._when_open(partial(self.tell_held, tell), lambda: None)
        else:
            tell(self._held | Ranges(self._writing))

    def is_at_work(self) -> bool:
        return bool(self._waiting or self._writing or self._unchecked or self._is_finishing)

    def worth_keeping(self) -> tuple[bool, float]:
        """A sort key. A collector that holds no piece costs nothing to open again."""
        return bool(self._held), self.used_at_s

    def close(self) -> None:
        """A worker drops the open files, because closing one blocks if its mount hangs."""
        self.is_closed, last_reference, self._target = True, [self._target], None
        self._emit(Work(self._inbox.lane("staging"), last_reference.clear))

    def _when_open(self, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        self._waiting.append((then, otherwise))
        if len(self._waiting) == 1:
            # Not from a coroutine, which would start later: the lane must run this before a
            # discard of the directory that is ordered next.
            opening = self._runner.work(self._inbox.lane("staging"), self._open_directory)
            self._runner.spawn(self._resume(opening))

    def _open_directory(self) -> tuple[_Staging, Ranges]:
        """In a worker. Also returns the packets that an earlier attempt says it has staged."""
        plan, kind, inbox = self.shipment.plan, self.shipment.kind, self._inbox
        target: _Staging
        if not isinstance(kind, AtomicSet):
            target = LargeFileStaging(inbox, self.dir_name, plan.path)
        elif kind.is_local_copy and self._is_own:
            return LocalCopyStaging(inbox, self.dir_name, plan), Ranges()
        else:
            size = plan.needs_bytes if self._compares else kind.size
            target = SetStaging(inbox, self.dir_name, size, self._compares, path=plan.path)
        return target, target.journalled(plan.packets)

    async def _resume(self, opening: Future[tuple[_Staging, Ranges]]) -> None:
        """Serve those who wait for the directory, and read back what was staged in it before."""
        try:
            target, self._held = await opening
        except EXPECTED as error:
            waiting, self._waiting = self._waiting, []
            self._fail("", bare(error))
            for _, otherwise in waiting:
                otherwise()
            return
        self._target, self._unchecked = target, self._held.copy()
        waiting, self._waiting = self._waiting, []
        for then, _ in waiting:
            then()
        while self._unchecked and not self.is_closed:
            await self._recheck(target, Ranges(islice(self._unchecked, _RECHECK_PIECES)))
        self._finish_if_whole()

    async def _recheck(self, target: _Staging, numbers: Ranges) -> None:
        """Each few pieces are reported, so that the origin sees progress."""
        plan = self.shipment.plan
        recheck = partial(target.recheck, numbers, ALGORITHMS[plan.algorithm])
        try:
            good = await self._runner.work(self._inbox.lane("write"), recheck)
        except EXPECTED:
            good = {}
        for number, record in good.items():
            self._digest.add(number, record)
        bad, self.used_at_s = numbers - Ranges(good), self._clock.now_s
        self._held -= bad
        self._unchecked -= numbers
        self._emit(Post(self.shipment.topic, [Rechecked(plan.shipment, Ranges(good), bad)]))

    def _on_taken(self, packet: Packet, arrived: Arrived, record: bytes | Exception) -> None:
        header = packet.header
        self._writing.remove(header.packet)
        if isinstance(record, Exception):
            self._fail(arrived.via, record)
            arrived.done(isinstance(record, Differs | Unmatched))
            return
        arrived.done(True)
        self._held.add(header.packet)
        self._digest.add(header.packet, record)
        if header.packet == header.packets - 1:
            self._last = (header, packet.manifest.text, arrived.without_data())
        self._finish_if_whole()

    def _finish_if_whole(self) -> None:
        is_whole = self._digest.count == self.shipment.plan.packets == len(self._held)
        if self.is_closed or self._is_finishing or not (is_whole and self._last and self._target):
            return
        self._is_finishing = True
        header, manifest, arrived = self._last

        def failed(error: Exception) -> None:
            self._is_finishing = False
            if not isinstance(error, Unmatched):
                # The origin then sends the last packet again, which starts another try.
                self._held.discard(header.packet)
                self._last = None
            self._fail("", error)

        finish = partial(self._target.finish, header, manifest, self._digest)
        finished = partial(self._owner.on_collected, self, last=arrived)
        self._emit(Work(self._inbox.lane("write"), finish, finished, failed))

    def _fail(self, via: str, error: Exception) -> None:
        if self.is_closed:
            return
        if isinstance(error, Unmatched):
            self._held -= error.packets
            wanted = Rechecked(self.shipment.plan.shipment, bad=error.packets)
            self._emit(Post(self.shipment.topic, [wanted]))
        else:
            self._owner.on_failure(self.shipment, via, error)
