"""Read notices that are plain lists of names, or checksum lists from GNU, BSD or OpenSSL."""

import re
from collections.abc import Iterator

from xfer.base.errors import excerpt
from xfer.formats.notices import checksum_kinds
from xfer.formats.notices.model import BadNotice, Checksum, ListedFile
from xfer.formats.notices.name_rules import FileListBuilder
from xfer.fs.paths import PATH_LIMIT

_LINE_LIMIT = 4 * PATH_LIMIT  # Room for a path with escapes, and a checksum.
_LINE = re.compile(rb"\S[^\r\n]*")
_GNU = re.compile(rb"(\\?)([0-9a-fA-F]{32,128}+)(?:[ \t]\*|[ \t]++)(.+)").fullmatch
_TAGGED = re.compile(rb"(\\?)([A-Za-z][\w/-]{1,15}) *+\((.+)\) *+= *+([\w+/=]{16,}+)").fullmatch
_ESCAPES = {b"\\\\": b"\\", b"\\n": b"\n", b"\\r": b"\r"}


def lines(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and the trimmed text of each line that is neither blank nor a comment."""
    for match in _LINE.finditer(text):
        if match[0].startswith(b"#"):
            continue
        line = match[0].rstrip()
        if len(line) > _LINE_LIMIT:
            raise BadNotice(f"{line_at(text, match.start())} is past {_LINE_LIMIT:,} bytes")
        yield match.start(), line


def line_at(text: bytes, offset: int) -> str:
    """Return "line N" for the offset. A line may end in LF, CR or CRLF."""
    lf, cr, crlf = (text.count(end, 0, offset) for end in (b"\n", b"\r", b"\r\n"))
    return f"line {lf + cr - crlf + 1}"


def is_cut(text: bytes) -> bool:
    """Whether the last line has no line end, which suggests that it is still being written."""
    return not text.rstrip(b" \t").endswith((b"\n", b"\r"))


def has_checksums(text: bytes) -> bool:
    _, first = next(lines(text), (0, b""))
    return bool(_GNU(first) or _TAGGED(first))


def parse(name: bytes, text: bytes, with_checksums: bool) -> list[ListedFile]:
    listing = FileListBuilder(name)
    for offset, line in lines(text):
        try:
            entry = _entry(line)
            if (entry is not None) != with_checksums:
                has = "no" if with_checksums else "a"
                raise BadNotice(f"{excerpt(line)} has {has} checksum, unlike the first entry")
            if entry:
                listing.add(entry[0], None, entry[1])
            else:
                listing.add(line)
        except BadNotice as refusal:
            raise BadNotice(f"{line_at(text, offset)}: {refusal}", is_cut(text)) from None
    return listing.files()


def _entry(line: bytes) -> tuple[bytes, Checksum] | None:
    if match := _GNU(line):
        escaped, digits, name = match.groups()
        if not (algorithm := checksum_kinds.BY_LENGTH.get(len(digits))):
            raise BadNotice(f"no known checksum has {len(digits)} hex digits")
        if algorithm == "sha512":
            algorithm = checksum_kinds.UNNAMED_512
        checksum = algorithm, digits.decode().lower()
    elif match := _TAGGED(line):
        escaped, tag, name, digits = match.groups()
        checksum = stated(tag.decode(), digits)
    else:
        return None
    return re.sub(rb"\\.?", _unescaped, name) if escaped else name, checksum


def stated(tag: str, digits: bytes) -> Checksum:
    algorithm = checksum_kinds.named(tag)
    if algorithm not in checksum_kinds.HEX_LENGTH:
        raise BadNotice(f"{excerpt(tag)} is not a known kind of checksum")
    value = checksum_kinds.canonical(algorithm, digits.decode("latin-1"))
    if value is None:
        length = checksum_kinds.HEX_LENGTH[algorithm]
        raise BadNotice(f"{excerpt(digits)} is not the {length} hex digits of {algorithm}")
    return algorithm, value


def _unescaped(match: re.Match[bytes]) -> bytes:
    if match[0] not in _ESCAPES:
        raise BadNotice("a backslash in the name starts no known escape")
    return _ESCAPES[match[0]]
