"""Send a sink the files that it has lost, from the original or else from another sink.

Bytes from another sink pass through memory, a few packets at a time, and are never a file here.
They go on as an ordinary shipment, which gets its last packet only if it has the logged digest, and
which ranks as the version that it restores.
"""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct, structs

from bus.keys import SecretKey
from xfer.base.coroutine_runner import Future
from xfer.base.errors import EXPECTED, UsageError, XferError, cause, show
from xfer.base.units import format_duration
from xfer.base.worker_lanes import Lane
from xfer.formats.events import REFUSED
from xfer.formats.packet.digests import ALGORITHMS
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.formats.packet.manifest import Header
from xfer.fs import durable, linux
from xfer.ledger.indexes.shipped_files import ShippedFile
from xfer.origin.originals import Original, Place, Reader, Root
from xfer.origin.ship import packing
from xfer.origin.ship.packing import BuiltPacket, HasChanged, Packer, ShipmentSettings
from xfer.origin.ship.shipment import Order, Release
from xfer.repair.operation import WINDOW, Operation
from xfer.repair.order_future import OrderFuture
from xfer.repair.query_client import FAULT_TEXTS, Answer, Unanswered, piece, pieces_in, whole
from xfer.repair.read_back import Part

Outcomes = dict[bytes, tuple[bool, str]]  # By path: whether it was repaired, and how or why not.
_Attempts = dict[bytes, tuple[bool, str] | str]  # A bare reason: try the next source.

_ORIGINAL = "the original"
_NOT_AS_LOGGED = "it does not have the logged digest"


class _RepairPacker(Struct):
    """Turns `HasChanged` into a plain error.

    Otherwise a failed repair would log `changed`, and a watch would ship the file again.
    """

    packer: Packer

    def originals(self) -> list[Original]:
        return self.packer.originals()

    def payload_bytes(self, number: int) -> int:
        return self.packer.payload_bytes(number)

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        try:
            return self.packer.make(header, key, number, utc_us)
        except HasChanged:
            raise XferError(_NOT_AS_LOGGED) from None


class _PieceFetcher:
    """Fetches a large file's pieces from another sink, a few ahead of the shipper."""

    def __init__(self, count: int, ask: Callable[[int], Future[Answer]]) -> None:
        self._count, self._ask = count, ask
        self._asked: dict[int, Future[Answer]] = {}
        self._at_hand: dict[int, Part] = {}  # By offset.
        self.error: Exception | None = None

    def read(self, payload: memoryview, offset: int) -> linux.Attributes:
        if offset not in self._at_hand:
            raise XferError("the sink that it comes from has not served it")
        return _copy(self._at_hand.pop(offset), payload, offset)

    def is_at_hand(self, number: int, on_arrival: Callable[[], None]) -> bool:
        """Whether packet `number` can be made. If not, `on_arrival` is called once it can."""
        ahead = range(number, min(number + WINDOW, self._count))
        self._asked = {n: self._asked.get(n) or self._ask(n) for n in ahead}
        if not self._asked[number].is_done():
            self._asked[number].on_done = on_arrival
            return False
        try:
            (part,) = self._asked.pop(number).result()
            if not isinstance(part, tuple):
                raise XferError(FAULT_TEXTS[part or "missing"])
            self._at_hand[number * PAYLOAD_BYTES] = part
        except XferError as error:
            self.error = error  # Then the packet cannot be made, which ends the shipment.
        return True


class Repairer:
    """Runs the repairs of one audit, and gives up those that make no progress."""

    def __init__(self, operation: Operation[Any]) -> None:
        self._operation, self._context = operation, operation.context
        self._sink, self._shipper = operation.job.sink, operation.context.origin.shipper
        self._lane: Lane = ("read", self)  # Its own, since an original's mount may hang.
        self._unreachable: dict[str, str] = {}  # Why each of these sinks is not asked again.
        # Each order's `progress_reports` at the last tick.
        self._under_way: dict[OrderFuture, int] = {}
        self._moved_at_s = 0.0

    async def repair(self, files: list[ShippedFile]) -> Outcomes:
        """Repair one large file, or a packet's worth of small ones, trying each source in turn."""
        outcomes: Outcomes = {}
        reasons: dict[bytes, list[str]] = {file.path: [] for file in files}
        donors = {holder for file in files for holder in file.holders.confirmed} - {self._sink}
        attempt = self._repair_large if files[0].size > PAYLOAD_BYTES else self._repair_small
        for source in (_ORIGINAL, *sorted(donors)):
            held = (file for file in files if source in (_ORIGINAL, *file.holders.confirmed))
            left = [file for file in held if file.path not in outcomes]
            results: _Attempts = {}
            if left and self._can_ask(source):
                try:
                    results = await attempt(left, source)
                except Unanswered as error:
                    self._unreachable[source] = cause(error)
            for file in left:
                result = results.get(file.path) or self._unreachable[source]
                if isinstance(result, str):
                    reasons[file.path].append(result)
                else:
                    outcomes[file.path] = result
        return {p: (False, f"not repaired: {'; '.join(r)}") for p, r in reasons.items()} | outcomes

    def tick(self) -> None:
        now_s, operation = self._context.clock.now_s, self._operation
        is_fetching = any(q.is_fetch for q in self._context.asker.of(operation))
        progress = {waiter: waiter.progress_reports for waiter in self._under_way}
        if is_fetching or progress != self._under_way or not progress:
            self._under_way, self._moved_at_s = progress, now_s
        trouble = next((waiter.trouble for waiter in progress if waiter.trouble), "")
        operation.tally.trouble = operation.tally.trouble or trouble
        if now_s >= self._moved_at_s + operation.job.timeout_s:
            on_the_way, _ = self._context.origin.troubles.get(self._sink, ("", False))
            reason = trouble or on_the_way or "it does not answer"
            waited = format_duration(operation.job.timeout_s)
            for waiter in progress:
                waiter.over.fail(XferError(f"{self._sink}: no progress for {waited}: {reason}"))

    def _can_ask(self, source: str) -> bool:
        try:
            if source != _ORIGINAL:
                self._context.reach(source)
        except UsageError:
            self._unreachable[source] = f"{source} is retired, or no longer a peer"
        return source not in self._unreachable

    async def _repair_small(self, files: list[ShippedFile], source: str) -> _Attempts:
        runner = self._operation.runner
        if source == _ORIGINAL:
            parts = await runner.work(self._lane, lambda: list(map(_read_whole, files)))
        else:
            parts = await self._operation.ask(source, "fetch", whole(files))
        results: _Attempts = {}
        alike: dict[str, list[tuple[ShippedFile, Reader]]] = {}
        for file, part in zip(files, parts, strict=True):
            if isinstance(part, tuple):
                alike.setdefault(file.version, []).append((file, partial(_copy, part)))
            else:
                results[file.path] = _why_not(source, part or "missing")
        orders = [(group, runner.spawn(self._ship(group))) for group in alike.values()]
        for group, shipping in orders:
            waiter = await shipping
            results |= {file.path: _outcome(file, waiter, source) for file, _ in group}
        return results

    async def _repair_large(self, files: list[ShippedFile], source: str) -> _Attempts:
        (file,), operation = files, self._operation
        if source == _ORIGINAL:
            place = await operation.runner.work(self._lane, partial(_place_of, file))
            if place is None:
                return {file.path: _why_not(source, "missing")}
            waiter = await self._ship([(file, partial(_read_at, place))])
        else:
            fetch = partial(operation.ask, source, "fetch")
            fetcher = _PieceFetcher(pieces_in(file), lambda number: fetch(piece(file, number)))
            waiter = await self._ship([(file, fetcher.read)], fetcher)
            if isinstance(fetcher.error, Unanswered):
                raise fetcher.error
            if fetcher.error:
                return {file.path: f"{source} {fetcher.error}"}
        failure = waiter.failures.get(file.path)
        if failure and failure.code != REFUSED:
            return {file.path: _why_not(source, "damaged")}
        return {file.path: _outcome(file, waiter, source)}

    async def _ship(
        self, files: list[tuple[ShippedFile, Reader]], fetcher: _PieceFetcher | None = None
    ) -> OrderFuture:
        """Ship files that share a version, and wait until the shipment is over."""
        first, waiter, topic = files[0][0], OrderFuture(), self._operation.topic
        old = first.shipped.plan
        place = Place(Root(b"", b""), int(old.directory_mode, 8), frozenset(old.inboxes))
        originals = [
            Original(f.source, f.path, f.kind, f.status, place, f.digest, reader=reader)
            for f, reader in files
        ]
        now_us = self._context.clock.utc_us
        settings = ShipmentSettings(topic, old.algorithm, old.into_depth, rank=now_us)
        plan = settings.plan(originals, (self._sink,))
        # A plan with no source is cancelled after a crash, and no send resumes it.
        plan = structs.replace(plan, restores=first.version, source=b"")

        def open_gate() -> None:
            self._shipper.set_gate(order, self._sink, is_closed=False)

        order = Order(
            client=waiter,
            observer=waiter,
            topic=topic,
            plan=plan,
            packer=_RepairPacker(packing.packer(originals)),
            release=Release(),
            files=len(originals),
            lane=self._lane,
            is_at_hand=partial(fetcher.is_at_hand, on_arrival=open_gate) if fetcher else None,
        )
        self._under_way[waiter] = -1
        self._shipper.ship(order)
        try:
            await waiter.over
        finally:
            del self._under_way[waiter]
            self._shipper.cancel(order, "the repair was given up")
        return waiter


def _outcome(file: ShippedFile, waiter: OrderFuture, source: str) -> tuple[bool, str]:
    if file.path not in waiter.confirmed:
        failure = waiter.failures.get(file.path)
        return False, f"not repaired: {failure.reason if failure else 'it was cancelled'}"
    how, aside = f"repaired from {source}", waiter.displacements.get(file.path)
    if aside and aside.late:
        return True, f"a newer version has come, so this one is kept as {show(aside.kept_as)}"
    return True, f"{how}; what was there is kept as {show(aside.kept_as)}" if aside else how


def _why_not(source: str, fault: str) -> str:
    if source == _ORIGINAL:
        return "the original is gone or changed"
    return f"{source} {FAULT_TEXTS[fault]}"


def _copy(part: Part, payload: memoryview, offset: int) -> linux.Attributes:
    payload[:] = part[0]
    return part[1]


def _places(file: ShippedFile) -> list[bytes]:
    moved_to = file.shipped.moved_to
    return [file.source, *([os.path.join(moved_to, file.path)] if moved_to else [])]


def _place_of(file: ShippedFile) -> bytes | None:
    """The path at which a large original may still be. A grown file may still begin the same."""
    for place in _places(file):
        with suppress(OSError):
            status = os.lstat(place)
            has_grown = file.shipped.plan.growing and status.st_size > file.size
            if stat.S_ISREG(status.st_mode) and (status.st_size == file.size or has_grown):
                return place
    return None


def _read_at(place: bytes, payload: memoryview, offset: int) -> linux.Attributes:
    with durable.opened(place, durable.READ) as fd:
        if not durable.read_at(fd, payload, offset):
            raise HasChanged
        return linux.read_attributes(fd)


def _read_whole(file: ShippedFile) -> str | Part | None:
    for place in _places(file):
        with suppress(*EXPECTED):
            if file.kind == "symlink":
                part: Part = (memoryview(os.readlink(place)), ())
            else:
                payload = memoryview(bytearray(file.size))
                part = (payload, _read_at(place, payload, 0))
            if ALGORITHMS[file.shipped.plan.algorithm].of(part[0]) == file.digest:
                return part
    return "missing"
