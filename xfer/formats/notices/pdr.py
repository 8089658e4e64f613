"""Read NASA's Product Delivery Record (PDR), and compose its replies.

An invalid PDR gets a PDR Discrepancy (PDRD). Any other gets a Production Acceptance Notification
(PAN).
"""

import re
import time
from collections.abc import Sequence

from msgspec import Struct

from xfer.base.errors import excerpt
from xfer.formats.notices import checksum_kinds, pvl
from xfer.formats.notices.model import BadNotice, Checksum, FileCheck, ListedFile, NoticeReply
from xfer.formats.notices.name_rules import FileListBuilder, path_of
from xfer.formats.notices.plain_lists import line_at

# Each archive has its own list of file types. These are the usual ones.
_FILE_TYPES = (
    b"SCIENCE HDF HDF-EOS METADATA BROWSE BROWSE_METADATA QA QA_METADATA PRODHIST ANCILLARY "
    b"LINKAGE TGZ"
)
_is_file_type = frozenset(_FILE_TYPES.split()).__contains__
_KEYS = frozenset(
    b"ORIGINATING_SYSTEM TOTAL_FILE_COUNT DATA_TYPE DIRECTORY_ID FILE_ID FILE_TYPE "
    b"FILE_SIZE FILE_CKSUM_TYPE FILE_CKSUM_VALUE".split()
)
_MARK = re.compile(rb"\b(?:MESSAGE_TYPE|ORIGINATING_SYSTEM|TOTAL_FILE_COUNT|OBJECT)[ \t]*+=", re.I)
_REPLY = re.compile(rb"\s*+MESSAGE_TYPE\s*+=\W*+(SHORT|LONG)(PAN|PDRD)", re.I)
_DEEPEST = 32
_DISPOSITIONS = {
    "missing": "ALL FILE GROUPS/FILES NOT FOUND",
    "size": "POST-TRANSFER FILE SIZE CHECK FAILURE",
    "checksum": "CHECKSUM VERIFICATION FAILURE",
}
_Fields = dict[bytes, bytes]


class _Group(Struct):
    fields: _Fields
    specs: list[_Fields]


class _Invalid(BadNotice):
    def __init__(self, disposition: str, cause: str, is_unfinished: bool = False) -> None:
        super().__init__(f"{disposition}: {cause}", is_unfinished)
        self.disposition = disposition
        self.groups: list[tuple[bytes, str]] = []  # Each file group's data type and disposition.


class _IsReply(BadNotice):
    """The file is a PAN or a PDRD, and so gets no reply itself."""


def is_pdr(name: bytes, text: bytes) -> bool:
    has_pdr_keys = pvl.starts_with_statement(text) and _MARK.search(text)
    return name.lower().endswith(b".pdr") or bool(has_pdr_keys)


def parse(name: bytes, text: bytes) -> list[ListedFile]:
    if _REPLY.match(text):
        raise _IsReply("it is the reply to a PDR, not a notice")
    try:
        top, groups = _objects(text)
    except BadNotice as refusal:
        raise _Invalid("INVALID PVL STATEMENT", str(refusal), refusal.is_unfinished) from None
    count, stated = sum(len(group.specs) for group in groups), _number(top, b"TOTAL_FILE_COUNT")
    if not count or count != stated:
        words = f"{_describe(top, b'TOTAL_FILE_COUNT')}, and it lists {count:,}"
        raise _Invalid("INVALID FILE COUNT", words, not count or count < (stated or 0))
    if not top.get(b"ORIGINATING_SYSTEM"):
        raise _Invalid("INVALID PVL STATEMENT", _describe(top, b"ORIGINATING_SYSTEM"))
    listing = FileListBuilder(name, _reply_name(name, b"PAN"), _reply_name(name, b"PDRD"))
    first, results = None, []
    for group in groups:
        disposition = "SUCCESSFUL"
        try:
            _add_files(group, listing)
        except _Invalid as invalid:
            first, disposition = first or invalid, invalid.disposition
        results.append((group.fields.get(b"DATA_TYPE", b""), disposition))
    if first:
        first.groups = results
        raise first
    return listing.files()


def _objects(text: bytes) -> tuple[_Fields, list[_Group]]:
    top: _Fields = {}
    groups: list[_Group] = []
    fields = top
    outer: list[tuple[bytes, _Fields]] = []  # Each open object's name, and the fields around it.
    for offset, key, value in pvl.statements(text):
        wrong = ""
        if key in _KEYS:
            if fields.setdefault(key, value) != value:
                wrong = f"{key.decode()} is given twice"
        elif key in (b"OBJECT", b"BEGIN_OBJECT"):
            outer.append((value.upper(), fields))
            fields, place = {}, [name for name, _ in outer]
            if place == [b"FILE_GROUP"]:
                groups.append(_Group(fields, []))
            elif place == [b"FILE_GROUP", b"FILE_SPEC"]:
                groups[-1].specs.append(fields)
            elif place[-1] in (b"FILE_GROUP", b"FILE_SPEC") or len(place) > _DEEPEST:
                wrong = f"the object {excerpt(value)} is out of place"
        elif key == b"END_OBJECT":
            if outer and value.upper() in (b"", outer[-1][0]):
                fields = outer.pop()[1]
            else:
                wrong = "END_OBJECT does not match the last OBJECT"
        if wrong:
            raise BadNotice(f"{line_at(text, offset)}: {wrong}")
    if outer:
        raise BadNotice(f"the object {excerpt(outer[-1][0])} has no end", is_unfinished=True)
    return top, groups


def _add_files(group: _Group, listing: FileListBuilder) -> None:
    if not group.fields.get(b"DATA_TYPE"):
        raise _Invalid("INVALID DATA TYPE", "a FILE_GROUP has no DATA_TYPE")
    for spec in group.specs:
        if not spec.get(b"FILE_ID"):
            raise _Invalid("INVALID FILE ID", "a FILE_SPEC has no FILE_ID")
        if not spec.get(b"DIRECTORY_ID"):
            raise _wrong("INVALID DIRECTORY", spec, b"DIRECTORY_ID")
        if (size := _number(spec, b"FILE_SIZE")) is None:
            raise _wrong("INVALID FILE SIZE", spec, b"FILE_SIZE")
        if not _is_file_type(spec.get(b"FILE_TYPE", b"").upper()):
            raise _wrong("INVALID FILE TYPE", spec, b"FILE_TYPE", f"; use {_FILE_TYPES.decode()}")
        checksums = _checksums(spec)
        try:
            listing.add(spec[b"FILE_ID"], size, *checksums)
        except BadNotice as refusal:
            raise _Invalid("INVALID FILE ID", str(refusal)) from None


def _checksums(spec: _Fields) -> list[Checksum]:
    kind, stated = spec.get(b"FILE_CKSUM_TYPE"), spec.get(b"FILE_CKSUM_VALUE")
    if not kind and not stated:
        return []
    if not kind or not stated:
        key = b"FILE_CKSUM_VALUE" if kind else b"FILE_CKSUM_TYPE"
        raise _wrong(f"MISSING {key.decode()} PARAMETER", spec, key)
    if not (algorithm := checksum_kinds.named(kind.decode("latin-1"))):
        raise _wrong("UNSUPPORTED CHECKSUM TYPE", spec, b"FILE_CKSUM_TYPE")
    if not (value := checksum_kinds.canonical(algorithm, stated.decode("latin-1"))):
        digits = checksum_kinds.HEX_LENGTH.get(algorithm)  # Only cksum is not in hex.
        form = f"{digits} hex digits" if digits else "32-bit decimal"
        raise _wrong("INVALID FILE_CKSUM_VALUE", spec, b"FILE_CKSUM_VALUE", f", not {form}")
    return [(algorithm, value)]


def _number(fields: _Fields, key: bytes) -> int | None:
    digits = fields.get(key, b"")
    return int(digits) if digits.isdigit() and len(digits) <= 20 else None


def _describe(fields: _Fields, key: bytes) -> str:
    return f"{key.decode()} is {excerpt(fields[key]) if key in fields else 'missing'}"


def _wrong(disposition: str, spec: _Fields, key: bytes, more: str = "") -> _Invalid:
    return _Invalid(disposition, f"for {excerpt(spec[b'FILE_ID'])}, {_describe(spec, key)}{more}")


def discrepancy(name: bytes, refusal: BadNotice) -> NoticeReply | None:
    """Return the PDRD for a refused PDR, or None if that was itself a reply."""
    if isinstance(refusal, _IsReply):
        return None
    if not isinstance(refusal, _Invalid):
        refusal = _Invalid("INVALID PVL STATEMENT", "")
    lines = ["MESSAGE_TYPE = SHORTPDRD", f'DISPOSITION = "{refusal.disposition}"']
    if refusal.groups:
        lines = ["MESSAGE_TYPE = LONGPDRD", f"NO_FILE_GRPS = {len(refusal.groups)}"]
    for data_type, disposition in refusal.groups:
        lines += [f"DATA_TYPE = {pvl.written(data_type)}", f'DISPOSITION = "{disposition}"']
    return _reply(name, b"PDRD", lines)


def acceptance(
    name: bytes, text: bytes, checks: Sequence[FileCheck], failure: str, now_s: float
) -> NoticeReply:
    """Return the PAN for a valid PDR.

    No file is marked `SUCCESSFUL` unless all are. After any fault xfer takes none of the files, and
    the provider would delete one that was so marked.
    """
    stamp = time.strftime("TIME_STAMP = %Y-%m-%dT%H:%M:%SZ", time.gmtime(now_s))
    kinds = {each.file.path: each.fault.kind for each in checks if each.fault}
    specs = [spec for group in _objects(text)[1] for spec in group.specs] if kinds else []
    results = [_disposition(kinds.get(path_of(spec[b"FILE_ID"]))) for spec in specs]
    if len(set(results)) <= 1:
        result = pvl.quoted(results[0] if results else failure or "SUCCESSFUL")
        return _reply(name, b"PAN", ["MESSAGE_TYPE = SHORTPAN", f"DISPOSITION = {result}", stamp])
    lines = ["MESSAGE_TYPE = LONGPAN", f"NO_OF_FILES = {len(specs)}"]
    for spec, result in zip(specs, results, strict=True):
        lines.append(f"FILE_DIRECTORY = {pvl.written(spec[b'DIRECTORY_ID'])}")
        lines.append(f"FILE_NAME = {pvl.written(spec[b'FILE_ID'])}")
        lines += [f'DISPOSITION = "{result}"', stamp]
    return _reply(name, b"PAN", lines)


def _disposition(fault: str | None) -> str:
    return _DISPOSITIONS.get(fault, "FILE I/O ERROR") if fault else "ASSOCIATED FILE FAILURE"


def _reply(name: bytes, extension: bytes, lines: list[str]) -> NoticeReply:
    text = "".join(f"{line};\n" for line in lines)
    return NoticeReply(_reply_name(name, extension), text.encode())


def _reply_name(name: bytes, extension: bytes) -> bytes:
    stem = name[:-4] if name.lower().endswith(b".pdr") else name
    return stem + b"." + (extension.lower() if name.endswith(b".pdr") else extension)
