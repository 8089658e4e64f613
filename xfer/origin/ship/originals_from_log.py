"""Read a shipment's originals back from the log, so that memory need not hold them."""

import stat
from collections.abc import Iterator
from itertools import islice

from bus.keys import SecretKey
from bus.streams import Chain, Position
from xfer.base.errors import XferError
from xfer.formats.events import File, Listed
from xfer.formats.packet.manifest import Header
from xfer.formats.shipment_kinds import AtomicSet
from xfer.fs.paths import KINDS, status_from
from xfer.ledger.fold import OpenShipment, events_in
from xfer.ledger.log.log_files import LogFiles
from xfer.origin.originals import Original, Place, Reading, Root
from xfer.origin.ship.packing import BuiltPacket, LargeFilePacker, Packer, SmallFilePacker
from xfer.origin.ship.set_packing import PacketGroup, SetPacker

NOWHERE = Place(Root(b"", b""), 0o777, frozenset())
_LOST = "the log has lost some of its files' lines, so they are sent anew"


def files(log: LogFiles, shipment: OpenShipment) -> list[File]:
    """The shipment's `file` events, or as many of them as the log still has."""

    def logged() -> Iterator[File]:
        name = shipment.plan.shipment
        for batch in log.after(Chain(shipment.topic, shipment.topic.origin), shipment.packed_at):
            for event in events_in(batch, name.encode()):
                if isinstance(event, File) and event.shipment == name:
                    yield event

    return list(islice(logged(), shipment.packed.files if shipment.packed else 0))


def readings(log: LogFiles, shipment: OpenShipment) -> list[Reading]:
    found = files(log, shipment)
    if not shipment.packed or [file.index for file in found] != [*range(shipment.packed.files)]:
        raise XferError(_LOST)
    return [Reading(_original(f.source, f.path, f.status), bytes.fromhex(f.digest)) for f in found]


def listed(log: LogFiles, shipment: OpenShipment) -> SetPacker:
    """The packer of a watch's atomic set, from its `listed` lines."""
    plan, origin = shipment.plan, shipment.topic.origin
    batches = log.after(Chain(shipment.topic, origin), Position(shipment.since[origin]))
    wanted = b" listed shipment=%b " % plan.shipment.encode()
    lines = (e for batch in batches for e in events_in(batch, wanted) if isinstance(e, Listed))
    own = islice((line for line in lines if line.shipment == plan.shipment), plan.set_files)
    originals = [_original(line.source, line.path, line.status) for line in own]
    if len(originals) != plan.set_files:
        raise XferError(_LOST)
    return SetPacker([PacketGroup(originals)], shipment.packed.digest if shipment.packed else None)


def packer(log: LogFiles, shipment: OpenShipment) -> Packer:
    """A packer for a logged shipment. Unless that is one large file, it must have been packed."""
    plan, digest = shipment.plan, shipment.packed.digest if shipment.packed else None
    if isinstance(shipment.kind, AtomicSet):
        return _LoggedSet(log, shipment)
    if plan.packets > 1:
        original = _original(plan.source, plan.path, plan.status)
        original.known_digest = bytes.fromhex(plan.known_digest)
        return LargeFilePacker(original, plan.growing, digest)
    return _LoggedSmallFiles(log, shipment)


class _LoggedSmallFiles(Packer):
    """Packs small files again, reading their list from the log each time."""

    def __init__(self, log: LogFiles, shipment: OpenShipment) -> None:
        assert shipment.packed is not None
        self._log, self._shipment, self._packed = log, shipment, shipment.packed

    def payload_bytes(self, number: int) -> int:
        return self._packed.size

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        originals = [reading.original for reading in readings(self._log, self._shipment)]
        real = SmallFilePacker(originals, self._shipment.plan.growing, self._packed.digest)
        return real.make(header, key, number, utc_us)


class _LoggedSet(Packer):
    """Packs a set again, keeping its originals in memory only until it has made the seal."""

    def __init__(self, log: LogFiles, shipment: OpenShipment) -> None:
        assert shipment.packed is not None
        self._log, self._shipment = log, shipment
        self._mean_bytes = shipment.packed.size // shipment.plan.packets
        self._packer: SetPacker | None = None

    def payload_bytes(self, number: int) -> int:
        packer = self._packer
        return packer.payload_bytes(number) if packer else self._mean_bytes

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        self._packer = self._packer or listed(self._log, self._shipment)
        made = self._packer.make(header, key, number, utc_us)
        if made.header.is_seal():
            self._packer = None
        return made


def _original(source: bytes, path: bytes, text: str) -> Original:
    status = status_from(text)
    return Original(source, path, KINDS[stat.S_IFMT(status.st_mode)], status, NOWHERE)
