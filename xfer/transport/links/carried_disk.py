"""Write packets and events to a carried disk, which the router and the bus take for a link.

A write to the disk acknowledges nothing for good. The bus goes by what the far end last signed, and
the origin by receipts, so a lost disk loses nothing. `xfer.runtime.tasks.carry` gives the order of
the steps in one visit, and `carried_disk_format.py` the files.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct

from bus import signed_streams, wire
from bus.broadcast import Events, Have
from bus.link.session import PacketTaken
from xfer.base.actions import Work
from xfer.transport.links.carried_disk_format import DiskDirectory

_WRITES_AT_ONCE = 2


class DiskVisitTally(Struct):
    """The progress of one visit of a disk, which `xfer carry` prints."""

    peer: str
    unloaded: int = 0
    unloaded_bytes: int = 0
    loaded: int = 0
    loaded_bytes: int = 0
    is_full: bool = False
    send_has_more: bool = False  # A send has files yet to scan, or to ask the sink about.
    problems: int = 0
    is_synced: bool = False  # The disk is safe to unplug.
    is_done: bool = False


class DiskLink:
    """Owns the writes of one load of a disk."""

    def __init__(
        self,
        *,
        link: int,
        directory: DiskDirectory,
        loaded_us: int,
        tally: DiskVisitTally,
        tell_bus: Callable[[bytes], None],
        on_failed: Callable[[Exception], None],
        emit: Callable[[PacketTaken | Work[Any]], None],
    ) -> None:
        self.link, self.peer = link, tally.peer
        self.directory, self.loaded_us = directory, loaded_us
        self._tally, self._tell_bus, self._on_failed, self._emit = tally, tell_bus, on_failed, emit
        self._serials = itertools.count(1)
        self._events_bytes = 0
        self.writes = 0  # The number under way.
        self.takes_packets = True

    def wants_packet(self, size: int, priority: int) -> bool:
        return self.takes_packets and self.writes < _WRITES_AT_ONCE and not self._tally.is_full

    def send_packet(self, label: bytes, data: memoryview, priority: int) -> int:
        serial = next(self._serials)

        def written(fits: bool) -> None:
            self._tally.is_full |= not fits
            if fits:
                self._tally.loaded += 1
                self._tally.loaded_bytes += len(data)
                self._emit(PacketTaken(self.link, serial, True))

        self._write(partial(self.directory.add_packet, label, data), written)
        return serial

    def withdraw(self, serial: int) -> None:
        """Nothing is saved by stopping, because the write has already been handed to a worker."""

    def send_control(self, message: bytes) -> None:
        """Write the bus's events, and then acknowledge them as a peer would."""
        told = wire.decode(message, Have | Events)
        if isinstance(told, Events):
            offset, self._events_bytes = self._events_bytes, self._events_bytes + len(told.text)
            have = Have([(batch.chain, batch.end) for batch in signed_streams.batches(told.text)])
            add = partial(self.directory.add_events, self.loaded_us, offset, told.text)
            self._write(add, lambda _: self._tell_bus(wire.encode(have)))

    def _write(self, call: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def written(result: Any) -> None:
            self.writes -= 1
            then(result)

        self.writes += 1
        self._emit(Work(self.directory.lane, call, written, self._on_failed))
