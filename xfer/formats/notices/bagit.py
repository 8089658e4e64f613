"""Read a BagIt bag (RFC 8493) as a notice: `bagit.txt` stands for all the bag's other files."""

import codecs
import os
import re
from collections import defaultdict
from contextlib import suppress

from xfer.base.errors import cause, excerpt, show
from xfer.formats.notices import checksum_kinds, model, plain_lists
from xfer.formats.notices.model import LIMIT, BadNotice, Checksum, FileCheck, FileFault, ListedFile
from xfer.formats.notices.name_rules import path_of
from xfer.formats.notices.safe_open import entered, text_of
from xfer.fs import unfinished_names

DECLARATION = b"bagit.txt"
_INFO = b"bag-info.txt"
_RENAMED = {DECLARATION + suffix for suffix in (b"", *model.SUFFIXES)}
_MANIFEST = re.compile(rb"(tag)?manifest-([\w-]+)\.txt").fullmatch
_ENTRY = re.compile(rb"(\S++)[ \t]++\*?(.+)").fullmatch
# The encodings that a bag may declare. Python has other codecs, but some are not text encodings,
# and some take more than linear time.
_ENCODING = re.compile(rb"utf-?(8|(16|32)(-?[bl]e)?)|(us-)?ascii|iso-8859-[1-9]|windows-125[0-8]")


def parse(directory: bytes, text: bytes) -> tuple[list[ListedFile], list[FileCheck]]:
    """Return the bag's files, and the faults that checking each file alone would not find."""
    bag = _Bag(directory, text)
    return bag.files(), bag.flaws


def is_manifest(name: bytes) -> bool:
    return name.startswith(b"manifest-") and _MANIFEST(name) is not None


class _Bag:
    """Reads a bag's directory and manifests. `flaws` collects the faults of the bag as a whole."""

    def __init__(self, directory: bytes, text: bytes) -> None:
        self._directory = directory
        self._is_draft, self._encoding = _declared(text)
        self._sizes = _walk(directory)
        self._payload: list[bytes] = []
        self._checksums: dict[bytes, list[Checksum]] = defaultdict(list)
        self._bytes_left = LIMIT
        self.flaws: list[FileCheck] = []
        self._read_manifests()
        self._compare_oxum()
        for algorithm, value in self._checksums.pop(DECLARATION, []):
            if checksum_kinds.of_text(text, algorithm) != value:
                words = f"its {algorithm} checksum is not as the tag manifest states"
                self._flaw(DECLARATION, FileFault("checksum", words))

    def files(self) -> list[ListedFile]:
        paths = sorted({*self._sizes, *self._checksums} - _RENAMED)
        return [ListedFile(path, None, tuple(self._checksums.get(path, ()))) for path in paths]

    def _flaw(self, path: bytes, fault: FileFault) -> None:
        self.flaws.append(FileCheck(ListedFile(path), None, fault))

    def _read_manifests(self) -> None:
        listed: dict[bytes, set[bytes]] = {}
        algorithms = set()
        for match in filter(None, map(_MANIFEST, sorted(self._sizes))):
            name, is_tag, algorithm = match[0], bool(match[1]), match[2].decode()
            if (is_tag, checksum_kinds.named(algorithm)) in algorithms:
                raise BadNotice(f"{show(name)}: another manifest has the same algorithm")
            algorithms.add((is_tag, checksum_kinds.named(algorithm)))
            paths = self._read_manifest(name, is_tag, algorithm)
            if not is_tag:
                listed[name] = paths
        if not listed:
            fault = FileFault("missing", "the bag has none", may_yet_come=True)
            self._flaw(b"manifest-*.txt", fault)
        elif not any(listed.values()):
            raise BadNotice("the bag's manifests list no file", is_unfinished=True)
        # Another program's unfinished file is part of the bag only if a manifest lists it.
        for path in self._sizes.keys() - self._checksums.keys():
            if unfinished_names.by_path(path):
                del self._sizes[path]
        self._payload = [path for path in self._sizes if path.startswith(b"data/")]
        for path in self._payload:
            lacking = [name for name, paths in listed.items() if path not in paths]
            # Before BagIt 1.0, a file needed to be listed in only one of the manifests.
            if lacking and not (self._is_draft and len(lacking) < len(listed)):
                words = f"it is not listed in {show(lacking[0])}"
                self._flaw(path, FileFault("unlisted", words, may_yet_come=True))

    def _read_manifest(self, name: bytes, is_tag: bool, algorithm: str) -> set[bytes]:
        text, paths = self._text(name), set()
        for offset, line in plain_lists.lines(text):
            try:
                if not (entry := _ENTRY(line)):
                    raise BadNotice(f"{excerpt(line)} is not a checksum and a path")
                path = path_of(self._decoded(entry[2]))
                if path in paths:
                    raise BadNotice(f"it lists {excerpt(path)} twice")
                if path.startswith(b"data/") == is_tag or path in _RENAMED - {DECLARATION}:
                    raise BadNotice(f"{excerpt(path)} is no {'tag' if is_tag else 'payload'} file")
                paths.add(path)
                self._checksums[path].append(plain_lists.stated(algorithm, entry[1]))
            except BadNotice as refusal:
                words = f"{show(name)}, {plain_lists.line_at(text, offset)}: {refusal}"
                raise BadNotice(words, plain_lists.is_cut(text)) from None
        return paths

    def _decoded(self, name: bytes) -> bytes:
        """Undo a path's escapes. Before BagIt 1.0, tools escaped line ends but not the % sign."""
        escape = rb"%(0[AaDd])" if self._is_draft else rb"%(0[AaDd]|25)"
        return re.sub(escape, lambda match: bytes([int(match[1], 16)]), name)

    def _compare_oxum(self) -> None:
        stated = _value(self._text(_INFO), b"Payload-Oxum") if _INFO in self._sizes else None
        if stated is None:
            return
        if not (match := re.fullmatch(rb"(\d{1,20})\.(\d{1,20})", stated)):
            raise BadNotice(f"bag-info.txt: the Payload-Oxum {excerpt(stated)} is not BYTES.FILES")
        size, count = sum(self._sizes[path] for path in self._payload), len(self._payload)
        if (size, count) != (int(match[1]), int(match[2])):
            words = f"its Payload-Oxum is {stated.decode()}, but data/ comes to {size}.{count}"
            may_yet_come = size < int(match[1]) or count != int(match[2])
            self._flaw(_INFO, FileFault("size", words, may_yet_come))

    def _text(self, name: bytes) -> bytes:
        """Read a tag file, and return its text as UTF-8."""
        path = os.path.join(self._directory, name)
        try:
            status = os.lstat(path)
            self._bytes_left -= status.st_size
            if self._bytes_left < 0:
                raise BadNotice(f"the bag's manifests are past the limit of {LIMIT >> 20} MiB")
            raw = text_of(path, status)
            # Add a checksum of what was read, so that the check fails if the file changes before it
            # is shipped.
            self._checksums[name].append(("sha256", checksum_kinds.of_text(raw, "sha256")))
            return raw.decode(self._encoding).removeprefix("\ufeff").encode()
        except UnicodeError:
            raise BadNotice(f"{show(name)} is not in {self._encoding}, as bagit.txt says") from None
        except (OSError, BadNotice) as error:
            raise BadNotice(f"{show(name)}: {cause(error)}") from None


def _declared(text: bytes) -> tuple[bool, str]:
    """Return whether the BagIt version is before 1.0, and the encoding of the other tag files."""
    if text.startswith(codecs.BOM_UTF8):
        raise BadNotice("BagIt forbids a byte-order mark in bagit.txt; save it without one")
    version, encoding = _value(text, b"BagIt-Version"), _value(text, b"Tag-File-Character-Encoding")
    if not version or not encoding:
        raise BadNotice("it must give BagIt-Version and Tag-File-Character-Encoding", True)
    if not re.fullmatch(rb"[01]\.\d+", version):
        raise BadNotice(f"the BagIt-Version {excerpt(version)} is not known")
    if _ENCODING.fullmatch(encoding.lower()):
        with suppress(LookupError):
            return version.startswith(b"0"), codecs.lookup(encoding.decode()).name
    raise BadNotice(f"the encoding {excerpt(encoding)} is not known", plain_lists.is_cut(text))


def _value(text: bytes, label: bytes) -> bytes | None:
    match = re.search(rb"(?i)(?<![^\r\n])[ \t]*+%b[ \t]*+:([^\r\n]*)" % label, text)
    return match[1].strip() if match else None


def _walk(directory: bytes) -> dict[bytes, int]:
    """Return the size of everything in the bag but directories, by relative path."""
    sizes, ahead = {}, [b""]
    while ahead:
        above = ahead.pop()
        try:
            with entered(directory, above) as fd, os.scandir(fd) as entries:
                for entry in entries:
                    path = path_of(above + os.fsencode(entry.name))
                    if entry.is_dir(follow_symlinks=False):
                        ahead.append(path + b"/")
                    else:
                        with suppress(FileNotFoundError):  # A writer's temporary file may vanish.
                            sizes[path] = entry.stat(follow_symlinks=False).st_size
        except OSError as error:
            raise BadNotice(f"{show(above or b'.')} cannot be read: {cause(error)}") from None
    return sizes
