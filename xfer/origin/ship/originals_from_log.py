"""Read a shipment's originals back from the log, so that memory need not hold them."""

import stat
from collections.abc import Callable
from functools import partial
from itertools import islice

from bus.keys import SecretKey
from bus.signed_streams import Chain, Position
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
    name = shipment.plan.shipment
    batches = log.after(Chain(shipment.topic, shipment.topic.origin), shipment.packed_at)
    lines = (e for batch in batches for e in events_in(batch, name.encode()) if isinstance(e, File))
    own = (line for line in lines if line.shipment == name)
    return list(islice(own, shipment.packed.files if shipment.packed else 0))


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
        return _LoggedPacker(shipment, partial(listed, log, shipment))
    if plan.packets > 1:
        original = _original(plan.source, plan.path, plan.status)
        original.known_digest = bytes.fromhex(plan.known_digest)
        return LargeFilePacker(original, plan.growing, digest)

    def load() -> Packer:
        originals = [reading.original for reading in readings(log, shipment)]
        return SmallFilePacker(originals, plan.growing, digest)

    return _LoggedPacker(shipment, load)


class _LoggedPacker(Packer):
    """Loads the real packer when a packet is wanted, and keeps it only until the last packet."""

    def __init__(self, shipment: OpenShipment, load: Callable[[], Packer]) -> None:
        assert shipment.packed is not None
        self._load, self._mean_bytes = load, shipment.packed.size // shipment.plan.packets
        self._packer: Packer | None = None

    def payload_bytes(self, number: int) -> int:
        packer = self._packer
        return packer.payload_bytes(number) if packer else self._mean_bytes

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        packer = self._packer or self._load()
        self._packer = packer if number < header.packets - 1 else None
        return packer.make(header, key, number, utc_us)


def _original(source: bytes, path: bytes, text: str) -> Original:
    status = status_from(text)
    return Original(source, path, KINDS[stat.S_IFMT(status.st_mode)], status, NOWHERE)
