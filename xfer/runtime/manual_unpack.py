"""Read packets for `xfer inspect` and `xfer unpack`, without a node, with a sink's code."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from bus import buffers
from bus.link.messages import PACKET_LIMIT
from bus.names import id_of
from xfer.base.actions import OnReport, Report
from xfer.base.errors import DamagedPacket, XferError, cause, show
from xfer.base.ranges import Ranges
from xfer.formats.events import Displaced, Receipt, Refused
from xfer.formats.packet import jar, pieces_digest
from xfer.formats.packet.jar import NESTING_LIMIT, Packet
from xfer.formats.packet.manifest import Entry, Header
from xfer.fs import durable, walk_by_path
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.stores.directory import commit, staging
from xfer.sink.stores.directory.inbox import Inbox
from xfer.sink.stores.directory.large_file_staging import LargeFileStaging
from xfer.sink.stores.directory.set_staging import SetStaging
from xfer.sink.stores.directory.staging import Staged

KeyOf = Callable[[str], list[str] | None]  # Gives a node's keys, or None if it is unknown here.


class Inspected(Struct):
    """A verified packet, with the packets inside it by the index of their entries."""

    header: Header
    is_hollow: bool
    is_origin_known: bool
    entries: list[Entry]
    nested: dict[int, "Inspected"]


def packet_files(places: Sequence[Path]) -> list[Path]:
    files = []
    for place in places:
        found = _jars_under(place) if place.is_dir() else [place]
        if not found:
            raise XferError(f"{show(place)} holds no .jar file; check the path")
        files += found
    return files


def _jars_under(directory: Path) -> list[Path]:
    """A directory that cannot be read, such as a disk's `lost+found`, is skipped."""
    entries = walk_by_path.walk(directory, enters=lambda entry: os.access(entry, os.R_OK | os.X_OK))
    return sorted(Path(entry) for entry in entries if entry.name.endswith(".jar"))


def problem_with(file: Path, error: Exception) -> Report:
    if isinstance(error, DamagedPacket):
        return Report("problem", f"{show(file)}: damaged packet: {error}. Get another copy.")
    return Report("problem", f"{show(file)}: {cause(error)}")


def read_packet(file: Path, key_of: KeyOf) -> Packet:
    with durable.opened(file, os.O_RDONLY | os.O_NONBLOCK) as fd:
        size = os.fstat(fd).st_size
        if size > PACKET_LIMIT:
            raise DamagedPacket(f"it is past the limit of {PACKET_LIMIT >> 20} MiB for a packet")
        data = buffers.take(size)
        if not durable.read_at(fd, data, 0):
            raise DamagedPacket("it is cut short")
    return _opened(data, key_of)


def inspect(packet: Packet, key_of: KeyOf, depth: int = 0) -> Inspected:
    """Verify the packet, and every whole packet inside it."""
    entries, payloads = packet.verify(crcs=True)
    nested = {}
    for index, payload in enumerate(payloads if packet.header.piece_of()[1] == 1 else ()):
        if jar.looks_like_packet(payload):
            if depth == NESTING_LIMIT:
                raise XferError(f"it is past the limit of packets nested {NESTING_LIMIT} deep")
            try:
                nested[index] = inspect(_opened(payload, key_of), key_of, depth + 1)
            except DamagedPacket as error:
                raise DamagedPacket(f"in {show(entries[index].path)}, {error}") from None
    is_known = key_of(packet.header.origin) is not None
    return Inspected(packet.header, packet.is_hollow, is_known, entries, nested)


class ManualUnpacker:
    """Delivers the jars of one `xfer unpack`, using the target directory as an inbox."""

    def __init__(self, into: Path, key_of: KeyOf, on_report: OnReport) -> None:
        self._inbox = Inbox(into, f"unpack-{os.urandom(4).hex()}")
        self._key_of, self._on_report = key_of, on_report
        self._owners = PathOwnersIndex(None)
        self.files = 0

    def run(self, files: Sequence[Path]) -> None:
        marks = self._inbox.staging.parent
        was_inbox = marks.exists()
        try:
            self._inbox.create()
            self._unpack(files)
        except OSError as error:
            raise XferError(f"cannot write to {show(self._inbox.path)}: {cause(error)}") from None
        finally:
            walk_by_path.discard(self._inbox.staging)
            if not was_inbox and not list(marks.glob("*.staging")):
                walk_by_path.discard(marks)

    def _unpack(self, files: Sequence[Path]) -> None:
        shipments: dict[str, dict[int, Path]] = defaultdict(dict)
        for file in files:
            try:
                header = read_packet(file, self._key_of).header
                shipments[header.shipment][header.packet] = file
            except (OSError, XferError) as error:
                self._on_report(problem_with(file, error))
        for shipment in sorted(shipments, key=id_of):
            if staged := self._stage(shipments[shipment]):
                self._commit(staged)

    def _stage(self, files: dict[int, Path]) -> Staged | None:
        digest = pieces_digest.PiecesDigest()
        assembly: LargeFileStaging | SetStaging | None = None
        try:
            for _, file in sorted(files.items()):
                packet = read_packet(file, self._key_of)
                header = packet.header
                if assembly and isinstance(assembly, SetStaging) != bool(header.set_files):
                    raise DamagedPacket("it does not belong with the other packets of its shipment")
                if missing := Ranges.below(header.packets) - Ranges(files):
                    whole = "set" if header.set_files else "file"
                    raise XferError(f"packets {missing} of its {whole} are missing; give them all")
                if packet.is_hollow and not (header.packets > 1 and packet.may_be_hole()):
                    raise XferError("it is a hollow packet, and carries no payload")
                if header.packets == 1:
                    return staging.write_small_files(self._inbox, packet)
                assembly = assembly or self._assembly_for(header)
                digest.add(header.packet, assembly.take(packet))
            return assembly.finish(header, packet.manifest.text, digest) if assembly else None
        except XferError as error:
            self._on_report(problem_with(file, error))
            return None

    def _assembly_for(self, header: Header) -> LargeFileStaging | SetStaging:
        dir_name = staging.directory_name(header.shipment)
        if header.set_files:
            return SetStaging(self._inbox, dir_name, 0)
        return LargeFileStaging(self._inbox, dir_name)

    def _commit(self, staged: Staged) -> None:
        committed = commit.commit(self._inbox, self._owners, [staged])
        commit.tidy(self._inbox, committed.intent, [staged.dir_name])
        for _, error in committed.unfinished:
            raise error
        refused = Ranges()
        for event in committed.shipments[0][1]:
            if isinstance(event, Receipt):
                refused = event.refused
            elif isinstance(event, Refused):
                self._on_report(Report("problem", f"{show(event.path)}: {event.reason}"))
            elif isinstance(event, Displaced):
                text = f"{show(event.path)}: the older version is kept as {show(event.kept_as)}"
                self._on_report(Report("note", text))
        kinds = (entry.kind for index, entry in enumerate(staged.entries) if index not in refused)
        self.files += sum(kind != "directory" for kind in kinds)


def _opened(data: memoryview, key_of: KeyOf) -> Packet:
    packet = Packet(data)
    origin = packet.header.origin
    if (known := key_of(origin)) and packet.header.origin_key not in known:
        raise XferError(f"it claims to be from {origin}, but is signed by another key; ask there")
    return packet
