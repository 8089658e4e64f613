"""Read back from an inbox the files that a question names. This runs in a worker.

Only the files that the origin delivered are read, and any other path counts as missing. Bytes are
served only from a file whose whole content has the digest that the question gives.
"""

import errno
import os
import stat
from collections.abc import Generator, Iterator
from typing import NamedTuple

from bus import buffers
from bus.names import id_of, owner
from xfer.base.errors import XferError
from xfer.base.ranges import Ranges
from xfer.formats.events import FAULTS, Checked
from xfer.formats.packet.digests import Algorithm
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.formats.packet.manifest import Entry, Header
from xfer.fs import durable, linux
from xfer.fs.paths import KINDS, Fingerprint, fingerprint
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.stores.directory.inbox import Inbox, InboxTree

VERSION = b"user.version"  # The attribute of an entry that says how the origin ranks it.
Part = tuple[memoryview, linux.Attributes]
Verified = dict[tuple[int, Fingerprint, bytes], None]  # Large files, so that each is read once.

_STRIDE = 1 << 20
_STEP_BYTES = 32 << 20
_FILE_COST = 128 << 10  # The effort of opening a file, as a number of bytes read.
_MOST_VERIFIED = 256
_ATTRIBUTE_BYTES = 2 << 20  # What an answer's manifest has room for.
_FAULT_OF = {errno.ENOENT: "missing", errno.ENOTDIR: "missing", errno.EIO: "damaged"}


class InboxAccess(NamedTuple):
    """The inbox that has an origin's files, and the index that tells which of them are its own."""

    inbox: Inbox
    owners: PathOwnersIndex
    is_guest: bool  # The origin was only invited, and has no [[inbox]] of its own.


class ReadBack:
    """Works out the answer to one question: each file's fault, and for a fetch its bytes."""

    def __init__(
        self, access: InboxAccess, origin: str, header: Header, verified: Verified
    ) -> None:
        self._inbox, self._owners, self._is_guest = access
        self._origin, self._header, self._verified = origin, header, verified
        self._serves = header.asks == "fetch"
        self._faults = {fault: Ranges() for fault in FAULTS}
        self._attribute_bytes = self._paused_at = 0
        self.parts: dict[int, Part] = {}
        self.read_bytes = self.effort = 0

    def result(self) -> Checked:
        return Checked(self._header.shipment, "", *self._faults.values())

    def steps(self, entries: list[Entry]) -> Generator[bool, None, None]:
        """Check each entry, and yield now and then so that other questions get a turn."""
        is_sound = all(e.offset + e.length <= e.size and e.digest for e in entries)
        if not is_sound or (self._serves and sum(e.length for e in entries) > PAYLOAD_BYTES):
            raise XferError("the question is malformed, or asks for more than a packet holds")
        with self._inbox.opened() as opened, InboxTree(self._inbox, opened) as tree:
            for index, entry in enumerate(entries):
                earlier = self._owners.shipment_of(opened.marker, entry.path)
                is_own = earlier is not None and owner(earlier) == self._origin
                fault = "missing"
                is_guests = is_own and self._is_guest
                if is_guests and self._serves and self._shares(opened.marker, entry):
                    fault = "unreadable"  # The guest has shown only a digest, which may be public.
                elif is_own or (not self._serves and self._shares(opened.marker, entry)):
                    try:
                        fault = yield from self._check(tree, index, entry)
                    except XferError:
                        fault = "missing"
                    except OSError as error:
                        fault = _FAULT_OF.get(error.errno or 0, "unreadable")
                version = dict(entry.attributes).get(VERSION, b"").decode("latin-1")
                if fault == "damaged" and is_own and earlier and id_of(earlier) > version:
                    fault = "newer"
                if fault:
                    self._faults[fault].add(index)
                yield from self._spend(_FILE_COST)

    def _shares(self, marker: str, entry: Entry) -> bool:
        return self._owners.is_shared_with(marker, entry.path, self._origin)

    def _check(self, tree: InboxTree, index: int, entry: Entry) -> Generator[bool, None, str]:
        directory, name = tree.parent_of(entry.path)
        status, algorithm = os.lstat(name, dir_fd=directory), self._header.digests()
        if (KINDS.get(stat.S_IFMT(status.st_mode)), status.st_size) != (entry.kind, entry.size):
            return "damaged"
        if entry.kind == "symlink":
            text = os.readlink(name, dir_fd=directory)
            is_same = algorithm.of(text) == entry.digest
            return self._keep(index, (memoryview(text), ())) if is_same else "damaged"
        with durable.opened(name, durable.READ, dir_fd=directory) as fd:
            seen = (status.st_dev, fingerprint(status), entry.digest)
            is_whole = self._serves and entry.length == entry.size
            if not (is_whole or (self._serves and seen in self._verified)):
                if (yield from self._digest(fd, entry.size, algorithm)) != entry.digest:
                    return "damaged"
                if not self._serves:
                    return ""
                self._verified[seen] = None
                if len(self._verified) > _MOST_VERIFIED:
                    del self._verified[next(iter(self._verified))]
            payload = buffers.take(entry.length)
            is_same = durable.read_at(fd, payload, entry.offset)
            is_same &= fingerprint(os.fstat(fd)) == seen[1]
            if not is_same or (is_whole and algorithm.of(payload) != entry.digest):
                return "damaged"
            return self._keep(index, (payload, linux.read_attributes(fd)))

    def _digest(self, fd: int, size: int, algorithm: Algorithm) -> Generator[bool, None, bytes]:
        """The digest of what is on the disk.

        The file's cached pages are dropped, because they could hide damage and would crowd out more
        useful pages.
        """
        hasher, buffer = algorithm.new(), buffers.take(min(size, _STRIDE))
        linux.drop_clean_pages(fd)
        for offset in range(0, size, _STRIDE):
            part = buffer[: size - offset]
            if not durable.read_at(fd, part, offset):
                return b""
            hasher.update(part)
            self.read_bytes += len(part)
            for pause in self._spend(len(part)):
                linux.drop_clean_pages(fd)
                yield pause
        if not self._serves:
            linux.drop_clean_pages(fd)
        return hasher.digest()

    def _keep(self, index: int, part: Part) -> str:
        if self._serves:
            self._attribute_bytes += sum(len(key) + len(value) + 8 for key, value in part[1])
            if self._attribute_bytes > _ATTRIBUTE_BYTES:
                return "unreadable"
            self.parts[index] = part
        return ""

    def _spend(self, effort: int) -> Iterator[bool]:
        self.effort += effort
        if self.effort >= self._paused_at + _STEP_BYTES:
            self._paused_at = self.effort
            yield True
