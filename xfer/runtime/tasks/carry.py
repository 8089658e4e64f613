"""Serve a carried disk: unload what it brings for this node, then load what waits for its peer."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from bus import wire
from bus.broadcast import Events, Have
from bus.errors import BusError
from xfer.base.actions import Arrived, OnReport, Report
from xfer.base.coroutine_runner import Future, Runner
from xfer.base.errors import EXPECTED, DamagedPacket, cause, show
from xfer.formats.events import Asked, Unloaded
from xfer.fs import durable
from xfer.ledger.fold import Fact
from xfer.ledger.log.damaged_ranges import LogDamaged
from xfer.runtime.node import Node
from xfer.transport.links.carried_disk import DiskLink, DiskVisitTally
from xfer.transport.links.carried_disk_format import DiskDirectory, DiskLoad, read_load, read_packet
from xfer.transport.spool.queued_packet import parse_name

T = TypeVar("T")

_PACKETS_AT_ONCE = 4
_BATCHES_AT_ONCE = 16


class DiskVisit:
    """Owns one visit of a disk, from the first read until the disk is safe to unplug."""

    def __init__(self, node: Node, disk: Path, peer: str, report: OnReport) -> None:
        if node.ledger_store.is_held():
            raise LogDamaged(node.log_mender.gaps())
        self._node, self._peer, self._report = node, peer, report
        self._home, self._ledger = node.home, node.ledger_store.ledger
        self._keys, self.tally = node.routes.peers[peer].keys, DiskVisitTally(peer)
        self._incoming = DiskDirectory(disk, peer, node.home.name)
        # This load must count as later than all that are on their way, whatever the clock has done.
        earlier_us = [s.loaded_us for k in self._ledger.shipments.values() for s in k.sent.values()]
        self.disk = DiskLink(
            link=next(node.links.own_numbers),
            directory=DiskDirectory(disk, node.home.name, peer),
            loaded_us=max(node.clock.utc_us, max(earlier_us, default=0) + 1),
            tally=self.tally,
            tell_bus=self._tell_bus,
            on_failed=self._fail,
            emit=node.emit,
        )
        self._held_questions: list[Fact] | None = None
        self._awaited: tuple[Callable[[], bool], Future[None]] | None = None
        node.begin_visit(self)
        node.origin.watches.hint(None)
        self._runner = Runner(node.emit)
        self._visiting = self._runner.spawn(self._visit())
        self._visiting.on_done = self._on_ended

    def pump(self) -> None:
        if self._awaited and self._awaited[0]():
            (_, future), self._awaited = self._awaited, None
            future.give(None)

    def holds_back(self, fact: Fact) -> bool:
        """Keep questions until the disk is unloaded, or the answers would deny what is on it."""
        if self._held_questions is not None and isinstance(fact.event, Asked):
            self._held_questions.append(fact)
            return True
        return False

    def abandon(self) -> None:
        if not self.tally.is_done:
            self.tally.is_done = True
            self._runner.stop()
            self._release_questions()
            self._node.bus.link_down(self.disk.link)
            self._node.router.link_down(self.disk.link)
            self._node.end_visit()

    async def _visit(self) -> None:
        node, bus, disk = self._node, self._node.bus, self.disk
        # An answer that the origin is not ready for is lost, and costs the disk a round trip.
        ready: Future[None] = Future()
        node.origin.when_recovered(partial(ready.give, None))
        await ready
        new_load, last_load = await self._on_disk(self._read_loads)
        older_events = await self._on_disk(disk.directory.event_files)

        self._held_questions = []
        bus.link_up(disk.link, self._peer)
        load = new_load or last_load  # Their times do not count: a restored peer may hold less.
        self._tell_bus(wire.encode(load.have if load else Have([])))
        await self._unload_events()
        await self._unload_packets()
        if new_load:
            node.note(Unloaded(self._peer, new_load.loaded_us))
        await self._until(bus.is_synced)
        self._release_questions()
        await self._until(self._is_settled)  # To answer, a sink may read its staged files.

        await self._load_packets()
        node.log_progress()
        await self._until(lambda: bus.is_synced() and bus.is_acknowledged(disk.link))
        load = DiskLoad(disk.loaded_us, self._peer, bus.have_for(self._peer))
        bus.link_down(disk.link)
        await self._on_disk(partial(disk.directory.finish, load, self._home.key, older_events))
        self.tally.is_synced = True

    def _read_loads(self) -> tuple[DiskLoad | None, DiskLoad | None]:
        """Read the peer's note on the disk, and our copy of its last, in case the disk is blank."""
        note, copy = self._incoming.note, self._home.path / "disks" / f"{self._peer}.load"
        new, last = (read_load(file, self._keys, self._home.name) for file in (note, copy))
        if new:
            durable.make_directories(copy.parent)
            durable.write_file(copy, note.read_bytes())
        return new, last

    async def _unload_events(self) -> None:
        texts = self._incoming.events()
        while part := await self._on_disk(lambda: list(itertools.islice(texts, _BATCHES_AT_ONCE))):
            for text in part:
                # If earlier events are missing, our note makes the peer resend those and these.
                with suppress(BusError):
                    self._tell_bus(wire.encode(Events(text)))
            await self._until(self._node.bus.is_synced)

    async def _unload_packets(self) -> None:
        finished: list[Path] = []
        arriving: set[Path] = set()

        def done(jar: Path, name: str, size: int, kept: bool) -> None:
            arriving.remove(jar)
            self.tally.unloaded += kept
            self.tally.unloaded_bytes += size * kept
            parts = parse_name(name)
            if not kept and parts and parts.shipment in self._ledger.shipments:
                self._problem(f"{show(jar)} was not taken, and stays on the disk; see `xfer log`")
            else:
                finished.append(jar)

        for jar in await self._on_disk(self._incoming.jars):
            await self._until(lambda: len(arriving) < _PACKETS_AT_ONCE)
            try:
                label, data = await self._on_disk(partial(read_packet, jar))
            except (DamagedPacket, BusError, FileNotFoundError) as error:
                text = f"damaged packet: {cause(error)}. Its origin will send it again."
                self._problem(f"{show(jar)}: {text}")
                finished.append(jar)
                continue
            arriving.add(jar)
            then = partial(done, jar, label.packet, len(data))
            self._node.emit(Arrived(data, (*label.came_by[:-1], self._peer), label.sinks, then))
        await self._until(lambda: not arriving and self._is_settled())
        await self._on_disk(lambda: self._incoming.remove(finished + self._incoming.event_files()))

    async def _load_packets(self) -> None:
        node, disk = self._node, self.disk

        def is_loaded() -> bool:
            sinks = node.routes.served_by(self._peer)
            has_more = node.router.has_waiting_for(disk.link) or node.origin.has_more_for(sinks)
            return self.tally.is_full or (node.bus.is_synced() and not (has_more or disk.writes))

        node.router.link_up(disk, loaded_us=disk.loaded_us)
        await self._until(is_loaded)
        disk.takes_packets, sinks = False, node.routes.served_by(self._peer)
        held_back = (send.holds_back_for(sink) for sink in sinks for send in node.origin.sends)
        self.tally.send_has_more = any(held_back)
        await self._until(lambda: not disk.writes)

    def _is_settled(self) -> bool:
        """Whether every packet that has arrived is delivered or queued, and logged."""
        node = self._node
        is_delivered = node.sinks is None or node.sinks.is_idle()
        return is_delivered and node.queues.is_settled() and node.bus.is_synced()

    def _release_questions(self) -> None:
        held, self._held_questions = self._held_questions, None
        if held is not None:
            for fact in held:
                self._node.on_fact(fact)
            self._node.topic_access.announce()

    def _until(self, condition: Callable[[], bool]) -> Future[None]:
        """Wait until the cores have handled all their actions, and the condition holds."""
        self._awaited = condition, Future()
        return self._awaited[1]

    def _on_disk(self, call: Callable[[], T]) -> Future[T]:
        return self._runner.work(self._incoming.lane, call)

    def _tell_bus(self, message: bytes) -> None:
        self._node.bus.on_message(self.disk.link, message)

    def _on_ended(self) -> None:
        try:
            self._visiting.result()
        except EXPECTED as error:
            self._fail(error)
        self.abandon()

    def _fail(self, error: Exception) -> None:
        if not self.tally.is_done:
            self._problem(f"cannot use {show(self._incoming.path.parent)}: {cause(error)}")
            self.abandon()

    def _problem(self, text: str) -> None:
        self.tally.problems += 1
        self._report(Report("problem", text))
