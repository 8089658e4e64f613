"""Collect the pieces of one large file, in any order and over any number of interruptions."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Protocol

from xfer.actions import Arrived, Emit, Post, Work
from xfer.errors import XferError
from xfer.events import Asked, Rechecked
from xfer.ledger.fold import OpenShipment
from xfer.packet import pieces
from xfer.packet.digests import ALGORITHMS
from xfer.packet.jar import Packet
from xfer.packet.manifest import Entry, Header
from xfer.ranges import Ranges
from xfer.sink.assembly import Assembly
from xfer.sink.comparing import Comparison, Differs
from xfer.sink.inbox import Inbox
from xfer.sink.staging import Staged

_RECHECK_PIECES = 32


class Spoilt(XferError):
    """What was staged cannot be trusted, and the file must come again from its start."""


class Owner(Protocol):
    def on_collected(self, collector: "Collector", staged: Staged, last: Arrived) -> None: ...

    def on_failure(self, shipment: OpenShipment, via: str, error: Exception) -> None: ...


class Collector:
    def __init__(
        self,
        owner: Owner,
        inbox: Inbox,
        shipment: OpenShipment,
        stage: str,
        is_comparison: bool,
        emit: Emit,
    ) -> None:
        self._owner, self._inbox, self._emit = owner, inbox, emit
        self.shipment, self.stage = shipment, stage
        self.is_cancelled = False
        self.idle_s = 0.0
        self._file: Assembly | Comparison | None = Comparison(inbox) if is_comparison else None
        self._when_open: list[Callable[[], None]] = []
        self._undo_if_unopened: list[Callable[[], None]] = []
        self._held = Ranges()
        self._unchecked = Ranges()
        self._writing: set[int] = set()
        self._digest = pieces.PiecesDigest()
        self._last: tuple[Header, bytes, Entry, Arrived] | None = None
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
            self._emit(Work("write", partial(self._file.take, packet), taken, taken))

    def on_asked(self, asked: Asked, unloaded: tuple[str, ...]) -> None:
        if self._file is None:
            self._open(partial(self.on_asked, asked, unloaded), lambda: None)
        else:
            held = self._held | Ranges(self._writing)
            self._emit(Post(self.shipment.topic, [asked.answer(held, unloaded)]))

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

        def load() -> tuple[Assembly, Ranges]:
            assembly = Assembly(self._inbox, self.stage)
            return assembly, assembly.journalled(self.shipment.plan.packets)

        def loaded(result: tuple[Assembly, Ranges] | Exception) -> None:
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

        self._emit(Work("stage", load, loaded, loaded))

    def _recheck(self) -> None:
        """A slice at a time, each reported, so that the origin sees progress."""
        if self.is_cancelled or not self._unchecked or not isinstance(self._file, Assembly):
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

    def _on_taken(self, packet: Packet, arrived: Arrived, entry: Entry | Exception) -> None:
        header = packet.header
        self._writing.remove(header.packet)
        if isinstance(entry, Exception):
            self._fail(arrived.via, entry)
            arrived.done(isinstance(entry, Differs))
            return
        arrived.done(True)
        self._held.add(header.packet)
        self._digest.add(header.packet, pieces.record(entry))
        if header.packet == header.packets - 1:
            self._last = (header, packet.manifest.text, entry, arrived.without_data())
        self._finish_if_whole()

    def _finish_if_whole(self) -> None:
        is_whole = self._digest.count == self.shipment.plan.packets
        if self.is_cancelled or self._is_finishing or not (is_whole and self._last and self._file):
            return
        self._is_finishing = True
        header, manifest, entry, arrived = self._last
        if not self._digest.make_up(entry.size, header.pieces_digest):
            self._fail("", Spoilt("the staged pieces are not those that the origin read"))
            return

        def failed(error: Exception) -> None:
            self._is_finishing = False
            self._held.discard(header.packet)  # So the last piece comes again, and we try again.
            self._last = None
            self._fail("", error)

        finish = partial(self._file.finish, header, manifest, entry)
        finished = partial(self._owner.on_collected, self, last=arrived)
        self._emit(Work("write", finish, finished, failed))

    def _fail(self, via: str, error: Exception) -> None:
        if not self.is_cancelled:
            self._owner.on_failure(self.shipment, via, error)
