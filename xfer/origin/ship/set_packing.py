"""Pack an atomic set: any originals as one shipment, which a sink takes whole or not at all.

Its packets are those that its originals would get by themselves, numbered in one run, and then a
seal. The seal covers all before it, and is made only if no original has changed by then.
"""

import os
from bisect import bisect_right
from collections.abc import Sequence
from hashlib import sha256

from msgspec import Struct, structs

from bus.keys import SecretKey
from xfer.base.errors import XferError
from xfer.base.ranges import Ranges
from xfer.formats.events import Failed, Listed, Planned
from xfer.formats.packet import pieces_digest
from xfer.formats.packet.jar import PacketWriter
from xfer.formats.packet.manifest import SET_LIMIT, SET_NAME_BYTES, Header
from xfer.formats.shipment_kinds import AtomicSet, kind_of
from xfer.fs import durable
from xfer.fs.paths import fingerprint, fingerprint_ignoring_ctime, status_text
from xfer.origin.originals import Original, advice
from xfer.origin.ship import packing
from xfer.origin.ship.packing import BuiltPacket, Contents, HasChanged, ShipmentSettings

# Never change these. After a restart or an upgrade, a watch's set is cut into packets again from
# its `listed` lines, and must come out the same.
_PART_FILES, _PART_NAME_BYTES = 1000, 192 << 10


class FaultySet(XferError):
    """A set cannot be sent, because of the originals that `failures` names."""

    def __init__(self, failures: list[Failed]) -> None:
        super().__init__("a file of its atomic set has changed, or cannot be read")
        self.failures = failures


class PacketGroup(Struct):
    """Originals that share packets with no others, because the sinks need the same of them."""

    originals: list[Original]
    lacked_by: tuple[str, ...] = ()  # These get their payload, even if they compare the rest.


def check_size(files: int, name_bytes: int) -> None:
    if files > SET_LIMIT or name_bytes > SET_NAME_BYTES:
        limits = f"{SET_LIMIT:,} files and directories, with {SET_NAME_BYTES >> 20} MiB of paths"
        raise XferError(f"an atomic set holds at most {limits}. Send it as several")


def make(
    settings: ShipmentSettings,
    groups: Sequence[PacketGroup],
    sinks: tuple[str, ...],
    compare: tuple[str, ...] = (),
    notice: bool = False,
) -> tuple[Planned, "SetPacker"]:
    """The plan and packer of a set. It may open the files, unless `has_holes` has been called.

    With `notice`, the last original appears last in the inbox, and is never freed. A directory
    must follow all that it holds. A watch's set must be a single group.
    """
    originals = [original for group in groups for original in group.originals]
    check_size(len(originals), sum([len(original.path) for original in originals]))
    packer = SetPacker(groups)
    listing = sha256(repr(packer.starts).encode())
    for original in originals:
        original.has_holes()  # The plan's reservation depends on it.
        listing.update(b"%b\0%d:%d:%d:%d\0" % (original.path, *fingerprint(original.status)))
    plan = structs.replace(
        packing.with_first_file(settings.plan(originals, sinks, compare), originals[0]),
        packets=packer.starts[-1] + 1,
        set_files=len(originals),
        set_bytes=space_for(originals),
        needs_bytes=max((space_for(_lacked(groups, sink)) for sink in compare), default=0),
        notice=notice,
        listing=listing.hexdigest(),
        needs={sink: needed for sink in compare if (needed := packer.lacked_by(sink))},
    )
    return plan, packer


def listed(plan: Planned, packer: packing.Packer) -> list[Listed]:
    """The events to log with the plan of a watch's set, so that the set outlives the process."""
    originals = packer.originals() if plan.watch and isinstance(kind_of(plan), AtomicSet) else []
    return [Listed(plan.shipment, o.path, o.source, status_text(o.status)) for o in originals]


def faults_in(
    originals: Sequence[Original], notice: Original | None = None, opens: bool = True
) -> list[Failed]:
    """A failure for each original that has changed or, with `opens`, cannot be opened."""
    failures = []
    for original in originals:
        try:
            # A notice is never freed, and may have been renamed, so its ctime is ignored.
            version_of = fingerprint_ignoring_ctime if original is notice else fingerprint
            has_changed = version_of(original.status) != version_of(os.lstat(original.source))
            # A directory may change, since the files that it gains are no part of the set.
            if has_changed and original.kind != "directory":
                failures.append(original.changed())
            elif opens and original.kind != "symlink":
                os.close(os.open(original.source, durable.READ))
        except OSError as error:
            failures.append(original.failed(advice(error)))
    return failures


class _Part(Struct):
    """Originals that would be one shipment by themselves. `first` is their index in the set."""

    first: int
    originals: list[Original]
    packer: packing.Packer
    lacked_by: tuple[str, ...]


class SetPacker:
    """Packs a set. It leaves no original out, but raises FaultySet, which names all at fault."""

    def __init__(self, groups: Sequence[PacketGroup], digest: str | None = None) -> None:
        self._originals: list[Original] = []
        self._parts: list[_Part] = []
        self.starts = [0]  # The first packet of each part, and the seal.
        for group in groups:
            parts = packing.in_bounded_shipments(group.originals, _PART_FILES, _PART_NAME_BYTES)
            for together in parts:
                packer = packing.packer(together)
                self._parts.append(_Part(len(self._originals), together, packer, group.lacked_by))
                self._originals += together
                self.starts.append(self.starts[-1] + packing.packets_of(together))
        self._digest = digest
        self._pieces = pieces_digest.PiecesDigest()
        self._read: list[Contents] = []
        self._failures: list[Failed] = []

    def originals(self) -> list[Original]:
        return self._originals

    def lacked_by(self, sink: str) -> Ranges:
        """The packets whose payload the sink needs."""
        spans = zip(self._parts, self.starts, self.starts[1:], strict=False)
        return Ranges(n for part, *span in spans if sink in part.lacked_by for n in range(*span))

    def payload_bytes(self, number: int) -> int:
        if number == self.starts[-1]:
            return 0
        at = bisect_right(self.starts, number) - 1
        return self._parts[at].packer.payload_bytes(number - self.starts[at])

    def make(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        if self._failures:  # More packets were asked for before the first failure was known.
            raise FaultySet(self._failures)
        try:
            while self._pieces.count < number:  # No sink needs these, but the seal does.
                self._make_part(header, key, self._pieces.count, utc_us)
            if number < self.starts[-1]:
                return self._make_part(header, key, number, utc_us)
            return self._seal(header, key, number)
        except FaultySet as error:
            found = [*faults_in(self._originals, self._notice(header)), *error.failures]
            self._failures = list({failure.source: failure for failure in found}.values())
            raise FaultySet(self._failures) from None

    def _make_part(self, header: Header, key: SecretKey, number: int, utc_us: int) -> BuiltPacket:
        at = bisect_right(self.starts, number) - 1
        part, start = self._parts[at], self.starts[at]
        count = self.starts[at + 1] - start
        header = structs.replace(header, packet=start, first=part.first, pieces=count)
        try:
            made = part.packer.make(header, key, number - start, utc_us)
        except (OSError, XferError) as error:
            found = faults_in(part.originals, self._notice(header))
            raise FaultySet(found or [o.failed(advice(error)) for o in part.originals]) from None
        if contents := made.contents:
            _check_whole(contents)
            pairs = zip(contents.readings, part.originals, strict=True)
            read_anew = [original for read, original in pairs if read.original is not original]
            self._check(read_anew, header)
            if self._digest is None:
                self._read.append(contents)
            made.contents = None
        self._pieces.add(number, pieces_digest.record_in_set(number, made.manifest.text))
        return made

    def _seal(self, header: Header, key: SecretKey, number: int) -> BuiltPacket:
        self._check(self._originals, header)
        first, digest = header.set_files, self._pieces.hexdigest()
        header = structs.replace(header, packet=number, first=first, pieces_digest=digest)
        signed, jar = PacketWriter(header, 0, 0, 0).finish(header, key)
        made = BuiltPacket(header, signed, jar, is_hole=True)
        if self._digest is None:
            self._digest, read, self._read = signed.digest.hex(), self._read, []
            readings = [reading for contents in read for reading in contents.readings]
            size, lines = sum(c.size for c in read), "".join(c.lines for c in read)
            made.contents = Contents(self._digest, len(readings), size, readings, lines)
        elif signed.digest.hex() != self._digest:  # No file's times show which has changed.
            raise HasChanged
        return made

    def _check(self, originals: list[Original], header: Header) -> None:
        if failures := faults_in(originals, self._notice(header), opens=False):
            raise FaultySet(failures)

    def _notice(self, header: Header) -> Original | None:
        return self._originals[-1] if header.notice else None


def _lacked(groups: Sequence[PacketGroup], sink: str) -> list[Original]:
    return [original for group in groups if sink in group.lacked_by for original in group.originals]


def space_for(originals: list[Original]) -> int:
    """The bytes that a sink should reserve for the originals. Sparse files count as none."""
    return sum([o.size for o in originals if o.kind == "file" and not o.may_have_holes()])


def _check_whole(contents: Contents) -> None:
    failures = contents.failed + [original.changed() for original in contents.changed]
    failures += [o.failed("its attributes do not fit a manifest") for o in contents.spare]
    if failures:
        raise FaultySet(failures)
