"""Read a Cloud Notification Message (CNM), and compose its response."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

from msgspec import DecodeError, Meta, Raw, Struct, ValidationError, json

from bus.log_lines import harmless, timestamp
from xfer.base.errors import excerpt, show
from xfer.formats.notices import checksum_kinds
from xfer.formats.notices.model import BadNotice, Checksum, FileCheck, ListedFile, NoticeReply
from xfer.formats.notices.name_rules import FileListBuilder

T = TypeVar("T")
RESPONSE = b".response.json"
_START = re.compile(rb'\s*+\{\s*+(?:["}]|\Z)')
_MOST_NAMED = 20  # A response names at most this many faulty files.


class _File(Struct, rename="camel", gc=False):
    type: Literal["data", "browse", "metadata", "ancillary", "linkage", "qa"]
    name: str
    uri: str
    size: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
    checksum: str | None = None
    checksum_type: str | None = None


class _Group(Struct):
    id: str
    files: list[_File]


class _Product(Struct):
    name: str
    files: list[_File] | None = None
    filegroups: list[_Group] | None = None


class _Collection(Struct):
    name: str
    version: str


class _Message(Struct, rename="camel"):
    version: Annotated[str, Meta(pattern=r"^1\.")]
    identifier: str
    collection: str | _Collection
    submission_time: str
    product: _Product


class _Envelope(Struct):
    """The fields that a response repeats. They are read leniently, even from an invalid CNM."""

    version: Raw = Raw()
    provider: Raw = Raw()
    collection: Raw = Raw()
    identifier: Raw = Raw()
    submissionTime: Raw = Raw()
    response: Raw = Raw()


def is_cnm(name: bytes, text: bytes) -> bool:
    return name.lower().endswith(b".json") or bool(_START.match(text))


def is_foreign(text: bytes) -> bool:
    """Whether the text is valid JSON with no sign of being a CNM, such as a STAC item."""
    try:
        value = json.decode(text, type=dict[str, Raw] | list[Raw])
    except (DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return isinstance(value, list) or value.keys().isdisjoint(("product", "submissionTime"))


def parse(name: bytes, text: bytes) -> list[ListedFile]:
    if _decoded(text, _Envelope).response:
        raise BadNotice("it is the response to a CNM, not a notice")
    product = _decoded(text, _Message).product
    if (product.files is None) == (product.filegroups is None):
        raise BadNotice("its product must have either files or filegroups")
    listing = FileListBuilder(name, _response_name(name))
    for file in product.files or (f for group in product.filegroups or () for f in group.files):
        listing.add(file.name.strip(" ").encode(), file.size, *_checksums(file))
    return listing.files()


def _decoded(text: bytes | Raw, shape: type[T]) -> T:
    try:
        return json.decode(text, type=shape, strict=False)  # A size may be 3.0 or "3".
    except ValidationError as error:
        raise BadNotice(f"it is not a valid CNM: {harmless(str(error)[:300])}") from None
    except DecodeError as error:
        raise BadNotice(f"it is not a valid CNM: {error}", "truncated" in str(error)) from None
    except UnicodeDecodeError:
        raise BadNotice("it is not UTF-8; save it as that") from None
    except RecursionError:
        raise BadNotice("its JSON is nested too deeply") from None


def _checksums(file: _File) -> list[Checksum]:
    """Return the file's stated checksum, if any. A malformed value fails later, in the check."""
    value, kind = (file.checksum or "").strip().lower(), file.checksum_type or "md5"
    if not value:
        return []
    is_family = kind.upper() in ("SHA2", "SHA-2")
    algorithm = checksum_kinds.named(kind) if not is_family else "sha256"
    if is_family and len(value) in (56, 96, 128):
        algorithm = checksum_kinds.BY_LENGTH[len(value)]
    if algorithm is None:
        raise BadNotice(f"for {excerpt(file.name)}, {excerpt(kind)} is not a known checksumType")
    return [(algorithm, value)]


def response(
    name: bytes, text: bytes, outcome: dict[str, str], received_s: float, now_s: float
) -> NoticeReply | None:
    envelope = _Envelope()
    with suppress(BadNotice):
        envelope = _decoded(text, _Envelope)
    if envelope.response:
        return None  # Never answer a response, or two receivers might answer each other for ever.
    message: dict[str, object] = {}
    for key in envelope.__struct_fields__:
        for shape in (str, _Collection) if key == "collection" else (str,):
            with suppress(BadNotice):
                message[key] = _decoded(getattr(envelope, key), shape)
    message["receivedTime"] = timestamp(round(received_s * 1e6))
    message["processCompleteTime"] = timestamp(round(now_s * 1e6))
    message["response"] = outcome
    return NoticeReply(_response_name(name), json.format(json.encode(message)) + b"\n")


def outcome(refusal: BadNotice | None, checks: Sequence[FileCheck], failure: str) -> dict[str, str]:
    faults = [(each.file.path, each.fault) for each in checks if each.fault]
    if refusal:
        code, words = "VALIDATION_ERROR", str(refusal)
    elif faults:
        is_absent = any(fault.kind in ("missing", "unreadable") for _, fault in faults)
        code = "TRANSFER_ERROR" if is_absent else "VALIDATION_ERROR"
        words = "; ".join(f"{show(path)}: {fault.cause}" for path, fault in faults[:_MOST_NAMED])
        if len(faults) > _MOST_NAMED:
            words += f"; and {len(faults) - _MOST_NAMED:,} more"
    elif failure:
        code, words = "PROCESSING_ERROR", harmless(failure)
    else:
        return {"status": "SUCCESS"}
    return {"status": "FAILURE", "errorCode": code, "errorMessage": words}


def _response_name(name: bytes) -> bytes:
    return name.removesuffix(b".json") + RESPONSE
