"""Collect the packets of one large file or set, in any order and through interruptions."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Protocol

from xfer.base.actions import Arrived, Emit, Post, Work
from xfer.base.lanes import Lane
from xfer.base.ranges import Ranges
from xfer.formats.events import Rechecked
from xfer.formats.packet import pieces_digest
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Header
from xfer.formats.shipment_kinds import AtomicSet
from xfer.ledger.fold import OpenShipment
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.stores.directory.compare import Differs, LargeFileComparison
from xfer.sink.stores.directory.inbox import Inbox
from xfer.sink.stores.directory.large_file_staging import LargeFileStaging
from xfer.sink.stores.directory.local_copy_staging import LocalCopyStaging
from xfer.sink.stores.directory.set_staging import SetStaging, Unmatched
from xfer.sink.stores.directory.staging import Staged

_RECHECK_PIECES = 32


class CollectorOwner(Protocol):
    def is_own(self, shipment: OpenShipment) -> bool: ...

    def on_collected(self, collector: "PacketCollector", staged: Staged, last: Arrived) -> None: ...

    def on_failure(self, shipment: OpenShipment, via: str, error: Exception) -> None: ...


class PacketCollector:
    def __init__(
        self,
        owner: CollectorOwner,
        inbox: Inbox,
        shipment: OpenShipment,
        dir_name: str,
        compares: PathOwnersIndex | None,
        emit: Emit,
    ) -> None:
        """If the shipment is to be compared, `compares` says whose files lie in the inbox."""
        self._owner, self._inbox, self._emit = owner, inbox, emit
        self.shipment, self.dir_name = shipment, dir_name
        self.is_cancelled = False
        self.idle_s = 0.0
        self._compares = compares
        self._file: LargeFileStaging | SetStaging | LargeFileComparison | None = None
        if compares and not isinstance(shipment.kind, AtomicSet):
            self._file = LargeFileComparison(inbox, compares)
        self._when_open: list[Callable[[], None]] = []
        self._undo_if_unopened: list[Callable[[], None]] = []
        self._held = Ranges()
        self._unchecked = Ranges()
        self._writing: set[int] = set()
        self._digest = pieces_digest.PiecesDigest()
        self._last: tuple[Header, bytes, Arrived] | None = None
        self._is_finishing = False

    def on_packet(self, packet: Packet, arrived: Arrived) -> None:
        number, self.idle_s = packet.header.packet, 0.0
        if self._file is None:
            self._open(partial(self.on_packet, packet, arrived), partial(arrived.done, False))
        elif self.is_cancelled or number in self._held or number in self._writing:
            arrived.done(not self.is_cancelled)
        else:
            self._writing.add(number)
            taken = partial(self._on_taken, packet, arrived)
            # One at a time, and so behind any that an earlier collector of this stage began.
            lane: Lane = "staging" if packet.header.piece_of()[1] == 1 else "write"
            self._emit(Work(lane, partial(self._file.take, packet), taken, taken))

    def tell_held(self, tell: Callable[[Ranges], None]) -> None:
        if self._file is None:
            self._open(partial(self.tell_held, tell), lambda: None)
        else:
            tell(self._held | Ranges(self._writing))

    def is_at_work(self) -> bool:
        return bool(self._when_open or self._writing or self._unchecked or self._is_finishing)

    def idleness(self) -> tuple[bool, float]:
        """One that holds no piece costs nothing to open again."""
        return not self._held, self.idle_s

    def _open(self, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        self._when_open.append(then)
        self._undo_if_unopened.append(otherwise)
        if len(self._when_open) > 1:
            return

        def load() -> tuple[LargeFileStaging | SetStaging, Ranges]:
            plan, kind, inbox = self.shipment.plan, self.shipment.kind, self._inbox
            file: LargeFileStaging | SetStaging
            if not isinstance(kind, AtomicSet):
                file = LargeFileStaging(inbox, self.dir_name, plan.path)
            elif kind.is_local_copy and self._owner.is_own(self.shipment):
                return LocalCopyStaging(inbox, self.dir_name, plan), Ranges()
            else:
                size = plan.needs_bytes if self._compares else kind.size
                file = SetStaging(inbox, self.dir_name, size, self._compares, path=plan.path)
            return file, file.journalled(plan.packets)

        def loaded(result: tuple[LargeFileStaging | SetStaging, Ranges] | Exception) -> None:
            waiting, undo = self._when_open, self._undo_if_unopened
            self._when_open, self._undo_if_unopened = [], []
            if isinstance(result, Exception):
                self._fail("", result)
                waiting = undo
            else:
                self._file, self._held = result
                self._unchecked = self._held.copy()
                self._recheck()
            for call in waiting:
                call()

        self._emit(Work("staging", load, loaded, loaded))

    def _recheck(self) -> None:
        """A slice at a time, each reported, so that the origin sees progress."""
        if (
            self.is_cancelled
            or not self._unchecked
            or not isinstance(self._file, LargeFileStaging | SetStaging)
        ):
            self._finish_if_whole()
            return
        numbers, plan = Ranges(islice(self._unchecked, _RECHECK_PIECES)), self.shipment.plan

        def rechecked(good: dict[int, bytes]) -> None:
            for number, record in good.items():
                self._digest.add(number, record)
            self.idle_s = 0.0
            bad = numbers - Ranges(good)
            self._held -= bad
            self._unchecked -= numbers
            self._emit(Post(self.shipment.topic, [Rechecked(plan.shipment, Ranges(good), bad)]))
            self._recheck()

        recheck = partial(self._file.recheck, numbers, ALGORITHMS[plan.algorithm])
        self._emit(Work("write", recheck, rechecked, lambda _: rechecked({})))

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
        if self.is_cancelled or self._is_finishing or not (is_whole and self._last and self._file):
            return
        self._is_finishing = True
        header, manifest, arrived = self._last

        def failed(error: Exception) -> None:
            self._is_finishing = False
            if not isinstance(error, Unmatched):
                self._held.discard(header.packet)  # So it comes again, and we try again.
                self._last = None
            self._fail("", error)

        finish = partial(self._file.finish, header, manifest, self._digest)
        finished = partial(self._owner.on_collected, self, last=arrived)
        self._emit(Work("write", finish, finished, failed))

    def _fail(self, via: str, error: Exception) -> None:
        if self.is_cancelled:
            return
        if isinstance(error, Unmatched):
            self._held -= error.packets
            wanted = Rechecked(self.shipment.plan.shipment, bad=error.packets)
            self._emit(Post(self.shipment.topic, [wanted]))
        else:
            self._owner.on_failure(self.shipment, via, error)
