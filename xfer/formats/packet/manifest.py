"""Write and parse `META-INF/MANIFEST.MF`, which describes a packet and each of its entries.

A packet that is built again has the same manifest, byte for byte. Parsing raises DamagedPacket.
docs/formats.md lists the attributes.
"""

import re
from binascii import a2b_base64, b2a_base64
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, structs

from bus import keys
from bus.log_lines import UNSAFE
from bus.names import ID, NODE, owner
from bus.signed_streams import Node, Sinks, Topic
from xfer.base.errors import DamagedPacket, show
from xfer.formats.events import Planned
from xfer.formats.packet.digests import ALGORITHMS, Algorithm
from xfer.fs.linux import Attributes
from xfer.fs.paths import KINDS, Kind

# An atomic set's packets have their own format number, which stored packets carry.
FORMAT, SET_FORMAT = 1, 2
SET_LIMIT = 250_000  # The most entries in an atomic set. Both ends hold them all in memory.
SET_NAME_BYTES = 24 << 20
MANIFEST_LIMIT = 4 << 20
LARGEST_FILE = (1 << 63) - 1

Holes = Literal["", "some", "only"]
Shipment = Annotated[str, Meta(pattern=rf"\A{NODE}/{ID}\Z")]
Hex = Annotated[str, Meta(pattern=r"\A[0-9a-f]*\Z")]

# A manifest line has at most 72 bytes with its CRLF. Continuations begin with a space.
_FIRST_BYTES = 70
_PERCENT = ord("%")  # Searching bytes for a number is far faster than for b"%".
_KINDS = {kind.encode(): kind for kind in KINDS.values()}
_HOLES: dict[bytes, Holes] = {b"": "", b"some": "some", b"only": "only"}
_LISTS = ("sinks", "topic", "names", "inboxes")
_SECTION = (
    rb"Name: ([^\r]+)\r\nKind: (file|directory|symlink)\r\nSize: (\d{1,19})\r\n"
    rb"Mode: ([0-7]{1,4})\r\nMtime-Ns: (-?\d{1,27})\r\n"
    rb"(?:Offset: (\d{1,19})\r\nLength: (\d{1,9})\r\n)?(?:Holes: (some|only)\r\n)?"
    rb"(?:Attributes: ([^\r\n]+)\r\n)?(?:%b-Digest: ([\w+/=]{24,44})\r\n)?\r\n"
    rb"|(?s:.+)"  # Anything else matches here with all that follows it, and has no name.
)
_is_plain = re.compile(rb"(?!(?i:META-INF)(?:/|\Z))[ -$&-\[\]-~]*").fullmatch


class Header(Struct, frozen=True, kw_only=True):
    """The main section of a manifest: which packet of which shipment this is."""

    shipment: Shipment
    origin: Node
    origin_key: Annotated[str, Meta(pattern=r"\A[a-z2-7]{52}\Z")]
    sinks: Sinks
    topic: Sinks  # All the sinks of the shipment's topic, of which `sinks` may be only some.
    names: tuple[Shipment, ...]  # Releasing any of these shipments frees the packet.
    priority: Annotated[int, Meta(ge=0, le=9)]
    rank: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] = 0
    packet: Annotated[int, Meta(ge=0)]
    packets: Annotated[int, Meta(ge=1, le=1 << 40)]
    algorithm: str
    purpose: Literal["delivery", "survey"] = "delivery"
    parent: Shipment | None = None  # The shipment whose packet this one carries.
    # The mode of the directories that the sink must create, except for the first `into_depth`
    # levels.
    directory_mode: Annotated[str, Meta(pattern=r"\A[0-7]{3}\Z")] = "777"
    into_depth: Annotated[int, Meta(ge=0)] = 0
    inboxes: tuple[str, ...] = ()  # The ids of the inboxes that the originals lie in.
    looks: str = ""  # A plain survey's files, as JSON, in place of entries.
    # "audit" or "fetch", in a survey that has a plan.
    asks: Annotated[str, Meta(pattern=r"\A[a-z]{0,20}\Z")] = ""
    # In a repair, the id of the shipment whose version it restores. The sink ranks it by that.
    restores: Annotated[str, Meta(pattern=rf"\A({ID})?\Z")] = ""
    # These two are set only in the last packet of a file that is sent in pieces. A set's seal has
    # `pieces_digest` too.
    file_digest: Hex = ""
    pieces_digest: Hex = ""
    # The rest are set only in an atomic set.
    set_files: Annotated[int, Meta(ge=0, le=SET_LIMIT)] = 0
    notice: bool = False  # The set's last entry is a notice, which must be published last.
    first: Annotated[int, Meta(ge=0)] = 0  # The index in the set of this packet's first entry.
    piece: Annotated[int, Meta(ge=0)] = 0
    pieces: Annotated[int, Meta(ge=1, le=1 << 40)] = 1

    def piece_of(self) -> tuple[int, int]:
        """Return which piece of a large file this is, and of how many. Whole files: 0 of 1."""
        return (self.piece, self.pieces) if self.set_files else (self.packet, self.packets)

    def at_piece(self, number: int) -> "Header":
        """Given the header of a large file's first piece, return that of piece `number`."""
        piece = number if self.set_files else 0
        return structs.replace(self, packet=self.packet + number, piece=piece)

    def is_seal(self) -> bool:
        """Whether this is the seal of an atomic set: its last packet, which has no entries."""
        return self.set_files > 0 and self.packet == self.packets - 1

    def mode_at(self, depth: int) -> int:
        """Return the mode for a directory that the sink creates. Depth 1 is just in the inbox."""
        return 0o777 if depth <= self.into_depth else int(self.directory_mode, 8) | 0o700

    def bus_topic(self) -> Topic:
        return Topic(self.origin, self.topic)

    def digests(self) -> Algorithm:
        return ALGORITHMS[self.algorithm]


# The defaults that `write_header` leaves out. Fields are left out by value, so that a header
# rebuilt from the log is written exactly as the first one was.
_DEFAULTS = {field.name: field.default for field in structs.fields(Header) if not field.required}
del _DEFAULTS["directory_mode"]  # This one is always written.


class Entry(Struct, gc=False):
    """One file, directory or symlink in a packet, or one piece of a large file."""

    name: bytes  # The name in the jar, which `entry_name` derives from the path.
    path: bytes
    kind: Kind
    size: int  # The size of the whole file. `offset` and `length` give the part in this packet.
    mode: int
    mtime_ns: int
    offset: int
    length: int
    digest: bytes = b""
    holes: Holes = ""
    attributes: Attributes = ()


def header_of(plan: Planned, topic: Topic, key: bytes) -> Header:
    """Return the header of a shipment's first packet.

    It is derived only from what the log holds, so that the packet can be built again.
    """
    return Header(
        shipment=plan.shipment,
        origin=topic.origin,
        origin_key=keys.to_text(key),
        sinks=plan.to,
        topic=topic.sinks,
        names=(plan.shipment, *plan.inherits),
        priority=plan.priority,
        rank=plan.rank,
        packet=0,
        packets=plan.packets,
        algorithm=plan.algorithm,
        parent=plan.inherits[0] if plan.inherits else None,
        directory_mode=plan.directory_mode,
        into_depth=plan.into_depth,
        inboxes=plan.inboxes,
        asks=plan.asks,
        restores=plan.restores,
        set_files=plan.set_files,
        notice=plan.notice,
    )


def entry_name(header: Header, path: bytes, kind: Kind) -> bytes:
    """Return the name in the jar: valid UTF-8 that cannot break the manifest or be in META-INF."""
    name = path if _is_plain(path) else _percent_encode(path)
    if kind == "directory":
        return name + b"/"
    return name + _piece_suffix(header) if header.packets > 1 else name


def write_header(header: Header) -> bytes:
    lines = ["Manifest-Version: 1.0", f"Xfer-Format: {_format_of(header)}"]
    for key, value in structs.asdict(header).items():
        if key in _DEFAULTS and value == _DEFAULTS[key]:
            continue
        text = " ".join(value) if key in _LISTS else value
        lines.append(f"Xfer-{key.replace('_', '-').title()}: {text}")
    return b"".join(_wrap(line.encode()) for line in lines) + b"\r\n"


def write_entry(entry: Entry, digest_name: bytes) -> bytes:
    name = _wrap(b"Name: " + entry.name)
    values = name, entry.kind.encode(), entry.size, entry.mode, entry.mtime_ns
    text = b"%bKind: %b\r\nSize: %d\r\nMode: %o\r\nMtime-Ns: %d\r\n" % values
    if entry.length != entry.size:
        text += b"Offset: %d\r\nLength: %d\r\n" % (entry.offset, entry.length)
    if entry.holes:
        text += b"Holes: %b\r\n" % entry.holes.encode()
    if entry.attributes:
        pairs = (b"%b:%b" % (_base64(key), _base64(value)) for key, value in entry.attributes)
        text += _wrap(b"Attributes: " + b" ".join(pairs))
    if entry.digest:
        return b"%b%b-Digest: %b\r\n\r\n" % (text, digest_name, _base64(entry.digest))
    return text + b"\r\n"


def read_header(manifest: bytes) -> Header:
    main = _unwrap(manifest[: max(0, manifest.find(b"\r\n\r\n"))])
    pairs = (line.partition(": ") for line in main.decode(errors="replace").split("\r\n"))
    fields = {key[5:].lower().replace("-", "_"): v for key, _, v in pairs if key[:5] == "Xfer-"}
    if "format" not in fields:
        raise DamagedPacket("it is a jar, but xfer did not make it")
    if fields["format"] not in (str(FORMAT), str(SET_FORMAT)):
        raise DamagedPacket(f"it has format {fields['format'][:9]!r}, which needs a newer xfer")
    lists = {key: fields.get(key, "").split() for key in _LISTS}
    try:
        header = msgspec.convert(fields | lists, Header, strict=False)
    except msgspec.ValidationError as error:
        raise DamagedPacket(f"its manifest is malformed ({error})") from None
    is_own = owner(header.shipment) == header.origin
    is_sound = is_own and header.packet < header.packets and header.algorithm in ALGORITHMS
    is_sound &= fields["format"] == str(_format_of(header))
    if header.set_files:
        is_sound &= header.piece < header.pieces < header.packets and not header.parent
    else:
        is_sound &= (header.notice, header.first, header.piece, header.pieces) == (False, 0, 0, 1)
    if not is_sound or (header.purpose == "survey" and (header.parent or header.packets > 1)):
        raise DamagedPacket("its manifest contradicts itself")
    return header


def read_entries(manifest: bytes, header: Header) -> list[Entry]:
    sections = _unwrap(sections_of(manifest))
    suffix = _piece_suffix(header)
    rows = re.findall(_SECTION % header.digests().jar_name.encode(), sections)
    try:
        if rows and not rows[-1][0]:
            raise ValueError(f"entry {len(rows) - 1} cannot be read")
        entries = [
            Entry(
                name,
                name.removesuffix(b"/" if kind == b"directory" else suffix),
                _KINDS[kind],
                int(size),
                int(mode, 8),
                int(mtime),
                int(offset) if offset else 0,
                int(length or size),
                a2b_base64(digest) if digest else b"",
                _HOLES[holes],
                _read_attributes(pairs) if pairs else (),
            )
            for name, kind, size, mode, mtime, offset, length, holes, pairs, digest in rows
        ]
        if _PERCENT in sections:
            from urllib.parse import unquote_to_bytes  # Late, because few paths need it.

            for entry in entries:  # `_check_entries` refuses any spelling but xfer's own.
                entry.path = unquote_to_bytes(entry.path)
    except ValueError as error:
        raise DamagedPacket(f"its manifest is malformed ({error})") from None
    _check_entries(entries, header)
    return entries


def sections_of(manifest: bytes) -> bytes:
    return manifest[manifest.find(b"\r\n\r\n") + 4 :]


def _format_of(header: Header) -> int:
    return SET_FORMAT if header.set_files else FORMAT


def _check_entries(entries: list[Entry], header: Header) -> None:
    for entry in entries:  # Other tools use the name and xfer uses the path, so the two must agree.
        if entry.name != entry_name(header, entry.path, entry.kind):
            name = show(entry.name[:80])
            raise DamagedPacket(f"the name {name} is not written as xfer writes it")
    if header.purpose == "survey":
        return
    if not len({e.path for e in entries}) == len({e.name for e in entries}) == len(entries):
        raise DamagedPacket("its manifest names a path twice")
    count = header.piece_of()[1]
    if count == 1:
        sound = all(e.length == e.size and not e.offset and e.digest for e in entries)
    else:
        sound = len(entries) == 1 and count <= entries[0].size <= LARGEST_FILE
        sound &= all(e.kind == "file" and e.digest for e in entries)
        sound &= all(0 < e.length <= e.size - e.offset for e in entries)
    if header.set_files:
        sound &= header.is_seal() != bool(entries)
        sound &= header.first + len(entries) <= header.set_files
    if not sound:
        raise DamagedPacket("its manifest contradicts itself")


def _read_attributes(text: bytes) -> Attributes:
    pairs = (pair.split(b":") for pair in text.split(b" "))
    attributes = tuple((a2b_base64(key), a2b_base64(value)) for key, value in pairs)
    if not all(key.startswith(b"user.") and b"\0" not in key for key, _ in attributes):
        raise ValueError("only user.* attributes are carried")
    return attributes


def _piece_suffix(header: Header) -> bytes:
    """Return `.piece-N`, zero-padded so that `cat NAME.piece-*` joins the pieces in order."""
    number, count = header.piece_of()
    return b".piece-%0*d" % (len(str(count - 1)), number) if count > 1 else b""


def _percent_encode(path: bytes) -> bytes:
    def encode(match: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="surrogateescape"))

    unsafe = rf"[{UNSAFE}%\\]|\A(?=(?i:META-INF)(?:/|\Z))."
    return re.sub(unsafe, encode, path.decode(errors="surrogateescape")).encode()


def _base64(raw: bytes) -> bytes:
    return b2a_base64(raw, newline=False)


def _unwrap(text: bytes) -> bytes:
    return b"".join(text.split(b"\r\n "))  # Twice as fast as `replace`.


def _wrap(line: bytes) -> bytes:
    """Wrap a line to 72 bytes including each CRLF, without splitting a UTF-8 character."""
    if len(line) < 2 * _FIRST_BYTES and line.isascii():  # Most names take one line or two.
        rest = line[_FIRST_BYTES:]
        return b"%b\r\n %b\r\n" % (line[:_FIRST_BYTES], rest) if rest else line + b"\r\n"
    parts, start, end = [], 0, _FIRST_BYTES
    while end < len(line):
        while line[end] & 0xC0 == 0x80:
            end -= 1
        parts.append(line[start:end])
        start, end = end, end + _FIRST_BYTES - 1
    parts.append(line[start:] + b"\r\n")
    return b"\r\n ".join(parts)
