"""Read and write the files on a carried disk. Each direction has a directory, `xfer-FROM+TO/`.

That holds packets, a label for each, events, and a note called `load`. The packets, the events and
the note are signed by their authors, and are checked as if they had come over the network.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from msgspec import Struct

from bus import buffers, keys, wire
from bus.broadcast import Have
from bus.errors import BusError
from bus.link.messages import CONTROL_LIMIT, PACKET_LIMIT
from xfer.base.errors import DamagedPacket
from xfer.base.worker_lanes import Lane
from xfer.formats.packet.jar import Packet
from xfer.fs import durable
from xfer.ledger.log import log_files
from xfer.transport.links.link import Label

_PURPOSE = b"xfer load"
_EVENTS_MARGIN_BYTES = 4 << 20


class DiskLoad(Struct):
    """The note that ends a load: when it was made, and which events the loader held by then."""

    loaded_us: int
    to: str
    have: Have


class _Signed(Struct):
    load: bytes
    signature: bytes


class DiskDirectory:
    """The directory for one direction. All its methods block, so they run in `lane`."""

    def __init__(self, disk: Path, sender: str, receiver: str) -> None:
        self.path = disk / f"xfer-{sender}+{receiver}"
        # Both directions share the lane, so a new visit waits for the writes of an abandoned one.
        self.lane: Lane = ("carry", disk)
        self.note = self.path / "load"

    def event_files(self) -> list[Path]:
        return sorted(self.path.glob("[!.]*.log"))

    def events(self) -> Iterator[bytes]:
        for file in self.event_files():
            yield from (batch.text for batch in log_files.batches_in(file))

    def jars(self) -> list[Path]:
        return sorted(self.path.glob("[!.]*.jar"))

    def add_events(self, load: int, offset: int, text: bytes) -> None:
        durable.make_directories(self.path)
        with durable.opened(self.path / f"events-{load}.log", os.O_WRONLY | os.O_CREAT) as fd:
            durable.write_at(fd, text, offset)
            durable.sync(fd)

    def add_packet(self, label: bytes, data: memoryview) -> bool:
        """Return False if the disk is full. Some room is always left for events."""
        durable.make_directories(self.path)
        disk = os.statvfs(self.path)
        if disk.f_bavail * disk.f_frsize < len(data) + _EVENTS_MARGIN_BYTES:
            return False
        name = f"{wire.decode(label, Label).packet}.{sha256(label).hexdigest()[:6]}"
        durable.write_file(self.path / f"{name}.label", label)
        durable.write_file(self.path / f"{name}.jar", data)
        return True

    def finish(self, load: DiskLoad, key: keys.SecretKey, older_events: list[Path]) -> None:
        """Sign the note, and delete the events of earlier loads.

        The new events replace those, since they begin where the peer last said that it was.
        """
        durable.make_directories(self.path)
        text = wire.encode(load)
        signed = _Signed(text, key.sign(_PURPOSE, sha256(text).digest()))
        durable.write_file(self.note, wire.encode(signed))
        self.remove([*older_events, *self.path.glob(".*.draft")])

    def remove(self, files: list[Path]) -> None:
        for file in files:
            file.unlink(missing_ok=True)
            if file.suffix == ".jar":
                file.with_suffix(".label").unlink(missing_ok=True)
        if files:
            durable.sync_path(self.path)


def read_load(file: Path, its_keys: tuple[bytes, ...], to: str) -> DiskLoad | None:
    """Return None unless the note is whole, signed with one of those keys, and meant for `to`."""
    with suppress(OSError, BusError), file.open("rb") as opened:
        signed: _Signed = wire.decode(opened.read(CONTROL_LIMIT), _Signed)
        digest = sha256(signed.load).digest()
        if any(keys.verify(key, _PURPOSE, digest, signed.signature) for key in its_keys):
            load: DiskLoad = wire.decode(signed.load, DiskLoad)
            return load if load.to == to else None
    return None


def read_packet(jar: Path) -> tuple[Label, memoryview]:
    """Read a packet and its label. Raises unless the packet is sound."""
    with jar.with_suffix(".label").open("rb") as opened:
        label: Label = wire.decode(opened.read(CONTROL_LIMIT), Label)
    with durable.opened(jar, durable.READ) as fd:
        data = buffers.take(min(os.fstat(fd).st_size, PACKET_LIMIT + 1))
        if not durable.read_at(fd, data, 0):
            raise DamagedPacket("it is cut short")
    Packet(data).verify()
    return label, data
