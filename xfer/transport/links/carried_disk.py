"""One visit of a carried disk: unload what is for this node, then load what waits.

To the bus and the router the disk is a link. It acknowledges nothing for good: the bus goes by
what the far end last signed, and the origin by receipts. So a lost disk loses nothing.
"""

import itertools
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from bus import streams, wire
from bus.broadcast import Broadcast, Events, Have
from bus.errors import BusError
from bus.link.session import PacketTaken
from bus.streams import Topic
from xfer.base.actions import Arrived, Post, Report, Work
from xfer.base.errors import DamagedPacket, cause, show
from xfer.config.home import Home
from xfer.formats.events import Unloaded
from xfer.formats.packet.jar import Packet
from xfer.fs import durable
from xfer.transport.links import carried_disk_format
from xfer.transport.links.carried_disk_format import DiskDirectory, DiskLoad
from xfer.transport.links.link import Label
from xfer.transport.router import Router

_AT_ONCE = 4


class DiskVisitTally(Struct):
    peer: str
    unloaded: int = 0
    unloaded_bytes: int = 0
    loaded: int = 0
    loaded_bytes: int = 0
    is_full: bool = False
    send_has_more: bool = False  # That it has yet to scan, or to hear about from the far end.
    problems: int = 0
    is_synced: bool = False
    is_done: bool = False


class DiskHost(Protocol):
    """What a visit needs of its node."""

    bus: Broadcast
    router: Router
    emit: Callable[[Any], None]

    def when_ready(self, then: Callable[[], None]) -> None: ...

    def hold_questions(self, is_holding: bool) -> None: ...

    def is_digested(self) -> bool: ...

    def is_awaited(self, packet: str) -> bool: ...

    def has_more_for(self, peer: str) -> bool: ...

    def holds_back_for(self, peer: str) -> bool: ...

    def log_progress(self) -> None: ...


class DiskVisit:
    def __init__(
        self,
        link: int,
        host: DiskHost,
        home: Home,
        peer: str,
        keys: tuple[bytes, ...],
        directory: Path,
        utc_us: int,
        report: Callable[[Report], None],
    ) -> None:
        self.link, self.peer, self.tally = link, peer, DiskVisitTally(peer)
        self._host, self._home, self._keys, self._report = host, home, keys, report
        self._in, self._out = (
            DiskDirectory(directory, peer, home.name),
            DiskDirectory(directory, home.name, peer),
        )
        self._remembered = home.path / "disks" / f"{peer}.load"
        self._loaded_us = utc_us
        self._serials = itertools.count(1)
        self._events_bytes = self._working = 0
        self._is_loading = False
        self._script = self._visit()

    def pump(self) -> None:
        if not self.tally.is_done:
            next(self._script, None)

    def abandon(self) -> None:
        if not self.tally.is_done:
            self._script.close()
            self._end()

    def wants_packet(self, size: int, priority: int) -> bool:
        return self._is_loading and self._working < 2 and not self.tally.is_full

    def send_packet(self, label: bytes, data: memoryview, priority: int) -> int:
        serial = next(self._serials)

        def written(fits: bool) -> None:
            self.tally.is_full |= not fits
            if fits:
                self.tally.loaded += 1
                self.tally.loaded_bytes += len(data)
                self._host.emit(PacketTaken(self.link, serial, True))

        self._work(partial(self._out.add_packet, label, data), written)
        return serial

    def withdraw(self, serial: int) -> None:
        """It is written by now."""

    def send_control(self, message: bytes) -> None:
        told = wire.decode(message, Have | Events)
        if isinstance(told, Events):
            offset, self._events_bytes = self._events_bytes, self._events_bytes + len(told.text)
            have = Have([(batch.chain, batch.end) for batch in streams.batches(told.text)])
            add = partial(self._out.add_events, self._loaded_us, offset, told.text)
            self._work(add, lambda _: self._host.bus.on_message(self.link, wire.encode(have)))

    def _visit(self) -> Generator[None, None, None]:
        """Goes on each time that the node is pumped."""
        host, bus = self._host, self._host.bus
        ready: list[None] = []  # An answer that came sooner would be missed for a round trip.
        host.when_ready(lambda: ready.append(None))
        yield from self._until(lambda: bool(ready))
        older_events, loads = yield from self._result(self._survey)
        host.hold_questions(True)  # Their answer is on this very disk.
        bus.link_up(self.link, self.peer)
        newest = loads[0] or loads[1]  # Not by time: a restored node may now hold less.
        bus.on_message(self.link, wire.encode(newest.have if newest else Have([])))
        yield from self._unload_events()
        yield from self._unload_packets()
        if loads[0]:
            host.emit(Post(Topic(self._home.name), [Unloaded(self.peer, loads[0].loaded_us)]))
            yield
        yield from self._until(bus.is_synced)
        host.hold_questions(False)
        yield
        yield from self._until(host.is_digested)  # To answer, a sink may have to read its stage.
        host.router.link_up(self, loaded_us=self._loaded_us)
        self._is_loading = True
        yield
        yield from self._until(self._is_loaded)
        self._is_loading, self.tally.send_has_more = False, host.holds_back_for(self.peer)
        yield from self._until(lambda: not self._working)
        yield
        host.log_progress()
        yield
        yield from self._until(lambda: bus.is_synced() and bus.is_acknowledged(self.link))
        load = DiskLoad(self._loaded_us, self.peer, bus.have_for(self.peer))
        bus.link_down(self.link)
        yield from self._result(partial(self._out.finish, load, self._home.key, older_events))
        self.tally.is_synced = True
        self._end()

    def _survey(self) -> tuple[list[Path], list[DiskLoad | None]]:
        """In a worker. The far end's last note is kept, for disks that come back blank."""
        files = (self._in.note, self._remembered)
        new, old = (
            carried_disk_format.read_load(file, self._keys, self._home.name) for file in files
        )
        if new:
            durable.make_directories(self._remembered.parent)
            durable.write_file(self._remembered, self._in.note.read_bytes())
        return self._out.event_files(), [new, old]

    def _unload_events(self) -> Iterator[None]:
        texts = self._in.events()
        while part := (yield from self._result(lambda: list(itertools.islice(texts, 16)))):
            for text in part:
                try:
                    self._host.bus.on_message(self.link, wire.encode(Events(text)))
                except BusError:
                    continue  # What we lack before them comes once the far end has our note.
            yield from self._until(self._host.bus.is_synced)

    def _unload_packets(self) -> Iterator[None]:
        finished: list[Path] = []
        arriving: set[Path] = set()

        def done(jar: Path, name: str, size: int, kept: bool) -> None:
            arriving.remove(jar)
            self.tally.unloaded += kept
            self.tally.unloaded_bytes += size * kept
            if kept or not self._host.is_awaited(name):
                finished.append(jar)
            else:
                self._problem(f"{show(jar)} was not taken, and stays on the disk; see `xfer log`")

        for jar in (yield from self._result(self._in.jars)):
            yield from self._until(lambda: len(arriving) < _AT_ONCE)
            read = yield from self._result(partial(_read, jar))
            if isinstance(read, str):
                self._problem(
                    f"{show(jar)}: damaged packet: {read}. Its origin will send it again."
                )
                finished.append(jar)
                continue
            label, data = read
            arriving.add(jar)
            then = partial(done, jar, label.packet, len(data))
            self._host.emit(Arrived(data, (*label.came_by[:-1], self.peer), label.sinks, then))
        yield from self._until(lambda: not arriving and self._host.is_digested())
        yield from self._result(lambda: self._in.remove(finished + self._in.event_files()))

    def _is_loaded(self) -> bool:
        host = self._host
        has_more = host.router.has_waiting_for(self.link) or host.has_more_for(self.peer)
        return self.tally.is_full or (host.bus.is_synced() and not (has_more or self._working))

    def _until(self, condition: Callable[[], bool]) -> Iterator[None]:
        while not condition():
            yield

    def _result(self, call: Callable[[], Any]) -> Generator[None, None, Any]:
        results: list[Any] = []
        self._work(call, results.append)
        yield from self._until(lambda: bool(results))
        return results[0]

    def _work(self, call: Callable[[], Any], then: Callable[[Any], None]) -> None:
        def worked(result: Any) -> None:
            self._working -= 1
            then(result)

        def failed(error: Exception) -> None:
            if not self.tally.is_done:
                self._problem(f"cannot use {show(self._out.path.parent)}: {cause(error)}")
                self.abandon()

        self._working += 1
        self._host.emit(Work("carry", call, worked, failed))

    def _problem(self, text: str) -> None:
        self.tally.problems += 1
        self._report(Report("problem", text))

    def _end(self) -> None:
        self._host.hold_questions(False)
        self._host.bus.link_down(self.link)
        self._host.router.link_down(self.link)
        self._is_loading, self.tally.is_done = False, True


def _read(jar: Path) -> tuple[Label, memoryview] | str:
    try:
        label, data = carried_disk_format.read_packet(jar)
        Packet(data).verify()
    except (DamagedPacket, BusError, FileNotFoundError) as error:
        return cause(error)
    return label, data
