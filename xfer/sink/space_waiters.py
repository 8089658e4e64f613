"""Watch an inbox's free space for the shipments that do not fit.

The sink says `waiting` with the bytes that a shipment needs, and its origin and relays then hold
its packets back. Once there is room, the sink says `fits`.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from bus.timers import Timers
from xfer.base.actions import Post, Work
from xfer.formats.events import Fits, Planned
from xfer.formats.shipment_kinds import AtomicSet
from xfer.fs import durable
from xfer.fs.paths import has_few_blocks, status_from
from xfer.ledger.fold import OpenShipment
from xfer.sink.context import SinkContext
from xfer.sink.stores.directory import file_writer, large_file_staging, set_staging
from xfer.sink.stores.directory.inbox import Inbox, NoRoom, OpenInbox
from xfer.sink.stores.directory.staging import directory_for

_CHECK_EVERY_S = 1.0
_PROMISE_S = 30.0  # For this long after `fits`, that room is offered to no other shipment.
_TRIAL = b"trial"


class _Need(Struct):
    shipment: OpenShipment
    size: int
    is_past_quota: bool  # The disk showed room and refused it, so only a trial can tell.


class SpaceWaiters:
    """Owns the shipments that wait for room in one inbox, and the room promised to them."""

    def __init__(self, context: SinkContext) -> None:
        self._inbox, self._is_awaited = context.inbox, context.awaited
        self._clock, self._emit = context.clock, context.emit
        self._needs: dict[str, _Need] = {}
        self._promised_bytes: dict[str, int] = {}
        self._promise_ends: Timers[str] = Timers()
        self._check_at_s = 0.0  # Infinite while a worker is checking.

    def check(self, plan: Planned, size: int, then: Callable[[Exception | None], None]) -> None:
        """Find out whether that size fits, less what is staged already. `then` gets why not."""
        need, dir_name = self._needs.get(plan.shipment), directory_for(plan)

        def check_room() -> None:
            with self._inbox.opened() as opened:
                needed = size - large_file_staging.reserved_bytes(opened.staging, dir_name)
                if needed > 0 and not set_staging.has_claimed(opened.staging, dir_name):
                    self._inbox.check_room(opened.staging, needed)
                    if need and need.is_past_quota:
                        _try_reserving(opened, needed)

        # The lane also keeps two trial reservations from using the same file at once.
        self._emit(Work(self._inbox.lane("staging"), check_room, then, then))

    def add(self, shipment: OpenShipment, error: NoRoom) -> None:
        name = shipment.plan.shipment
        self._promised_bytes.pop(name, None)
        self._needs[name] = _Need(shipment, error.size, error.is_past_quota)

    def discard(self, name: str) -> None:
        self._needs.pop(name, None)

    def watching(self, name: str, done: Callable[[bool], None]) -> Callable[[bool], None]:
        """Wraps a packet's `done`. A packet that is kept shows that its shipment has room."""

        def watched(is_kept: bool) -> None:
            if is_kept:
                self._promised_bytes.pop(name, None)
                self._say_fits(name)
            done(is_kept)

        return watched if name in self._needs or name in self._promised_bytes else done

    def tick(self) -> None:
        if self._clock.now_s < self._check_at_s:
            return
        for name in self._promise_ends.take_due(self._clock.now_s):
            self._promised_bytes.pop(name, None)
        self._needs = {name: n for name, n in self._needs.items() if self._is_awaited(name)}
        self._check_at_s = math.inf if self._needs else self._clock.now_s + _CHECK_EVERY_S
        if self._needs:
            needs = sorted(self._needs.values(), key=lambda need: -need.shipment.priority())
            work = partial(_those_that_fit, self._inbox, needs, sum(self._promised_bytes.values()))
            lane = self._inbox.lane("staging")
            self._emit(Work(lane, work, self._on_checked, lambda _: self._on_checked([])))

    def _on_checked(self, fitting: list[_Need]) -> None:
        self._check_at_s = self._clock.now_s + _CHECK_EVERY_S
        for need in fitting:
            name = need.shipment.plan.shipment
            self._promised_bytes[name] = need.size
            self._promise_ends.set(name, self._clock.now_s + _PROMISE_S)
            self._say_fits(name)

    def _say_fits(self, name: str) -> None:
        if need := self._needs.pop(name, None):
            self._emit(Post(need.shipment.topic, [Fits(name)]))


def stated_size(shipment: OpenShipment) -> int:
    """The bytes that a sink will reserve. It is 0 unless the plan is of a large file or a set."""
    if isinstance(shipment.kind, AtomicSet):
        return shipment.kind.size
    with suppress(ValueError, OverflowError):
        status = status_from(shipment.plan.status)
        return 0 if has_few_blocks(status) else status.st_size
    return 0


def _those_that_fit(inbox: Inbox, needs: list[_Need], promised: int) -> list[_Need]:
    fitting, refused_size = [], None
    with inbox.opened() as opened:
        room = inbox.room(opened.staging)
        for need in needs:
            size = promised + need.size
            if (room is not None and size > room) or (refused_size and size >= refused_size):
                continue
            try:
                if need.is_past_quota:
                    _try_reserving(opened, size)
            except NoRoom:
                refused_size = size
                continue
            fitting.append(need)
            promised = size
    return fitting


def _try_reserving(opened: OpenInbox, size: int) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
    with durable.opened(_TRIAL, flags, 0o600, opened.staging) as fd:
        os.unlink(_TRIAL, dir_fd=opened.staging)
        file_writer.reserve(fd, size)
