"""A large file being put together from its pieces, on disk.

Beside the file lies a journal of the pieces written. Neither is synced until the end, so after
an interruption the journal is only a hint, and each piece that it lists is read back.
"""

import os
import stat
import threading
from contextlib import suppress

from bus.link.messages import PACKET_LIMIT
from xfer.base.errors import DamagedPacket
from xfer.base.ranges import Ranges
from xfer.formats.packet import digests, manifest, pieces_digest
from xfer.formats.packet.digests import Algorithm
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Entry, Header
from xfer.formats.packet.pieces_digest import RECORD
from xfer.fs import durable, linux
from xfer.sink.stores.directory import file_writer, staging
from xfer.sink.stores.directory.inbox import Inbox
from xfer.sink.stores.directory.staging import Staged, StagingSpoilt

_DATA = staging.staged_name(0)
_JOURNAL = b"pieces"
_LEAST_PIECE_BYTES = 1 << 20  # Keeps the journal small.


class LargeFileStaging:
    """Opens or makes a large file's staging directory. Several workers may write at once."""

    def __init__(self, inbox: Inbox, dir_name: str, path: bytes = b"") -> None:
        self._inbox, self._dir_name = inbox, dir_name
        self._reserving = threading.Lock()
        self._size: int | None = None
        self._barrier = staging.open_directory(inbox, dir_name, path)
        staging.clear_strays(self._barrier.fd, _is_expected)
        # The file may have got its final mode just before a crash.
        with suppress(FileNotFoundError):
            os.chmod(_DATA, 0o600, dir_fd=self._barrier.fd)
        # The file is open from before the first write, so that its fsync reports every failure.
        self._data = durable.Descriptor(self._open(_DATA))
        # A failed write-back may have been reported to an earlier process only, and left its pages
        # looking clean. Dropping them makes the read-back see the disk.
        linux.drop_clean_pages(self._data.fd)
        self._is_new, self._begun = not os.fstat(self._data.fd).st_size, Ranges()
        self._journal = durable.Descriptor(self._open(_JOURNAL))

    def journalled(self, packets: int) -> Ranges:
        """The pieces that the journal lists, but for the last, whose manifest `finish` needs."""
        held, number = Ranges(), 0
        while True:
            number = self._next_written(number)
            part = os.pread(self._journal.fd, RECORD.size * 256, number * RECORD.size)
            if len(part) < RECORD.size:
                break
            for _, length, _ in RECORD.iter_unpack(part[: len(part) - len(part) % RECORD.size]):
                if length:
                    held.add(number)
                number += 1
        return held & Ranges.below(packets - 1)

    def recheck(self, numbers: Ranges, algorithm: Algorithm) -> dict[int, bytes]:
        """The records of those pieces whose bytes still match their digest."""
        good = {}
        for number in numbers:
            record = os.pread(self._journal.fd, RECORD.size, number * RECORD.size)
            offset, length, _ = RECORD.unpack(record.ljust(RECORD.size, b"\0"))
            if length <= PACKET_LIMIT and offset + length <= os.fstat(self._data.fd).st_size:
                digest = algorithm.of_file(self._data.fd, offset, length)
                if digest and RECORD.pack(offset, length, digest) == record:
                    good[number] = record
        return good

    def take(self, packet: Packet) -> bytes:
        """Verify and write one piece, and return its record for the digest of all pieces."""
        (entry,), payloads = packet.verify()
        check_piece(packet.header, entry, payloads)
        with self._reserving:
            if self._size is None:
                self._reserve(entry)
            is_unwritten = self._is_new and packet.header.packet not in self._begun
            self._begun.add(packet.header.packet)
        if entry.size != self._size:
            raise DamagedPacket("its pieces disagree on the size of the file")
        # A descriptor of its own, because O_DIRECT is switched on and off for it.
        with durable.opened(_DATA, os.O_RDWR, dir_fd=self._barrier.fd) as fd:
            file_writer.write_piece(fd, entry, payloads, is_unwritten)
        at = packet.header.packet * RECORD.size
        durable.write_at(self._journal.fd, pieces_digest.record(entry), at)
        return pieces_digest.record(entry)

    def finish(self, header: Header, text: bytes, digest: pieces_digest.PiecesDigest) -> Staged:
        """Call with the last packet's parts, once every piece is in."""
        entry = last_entry(header, text, digest)
        file_writer.set_metadata(self._data.fd, entry, self._inbox)
        self._barrier.add(self._data.fd)
        self._barrier.add(self._barrier.fd)
        return Staged(self._dir_name, header, text, [entry], self._barrier)

    def _next_written(self, number: int) -> int:
        """Skip holes. One piece with a high number makes a journal that is terabytes of hole."""
        with suppress(OSError):
            return os.lseek(self._journal.fd, number * RECORD.size, os.SEEK_DATA) // RECORD.size
        return number

    def _reserve(self, entry: Entry) -> None:
        """Claim the space for the whole file at once, so two half files cannot fill the disk."""
        status = os.fstat(self._data.fd)
        if not entry.holes:
            with self._inbox.opened() as opened:
                self._inbox.check_room(opened.staging, entry.size - status.st_blocks * 512)
            file_writer.reserve(self._data.fd, entry.size)
        os.ftruncate(self._data.fd, entry.size)
        self._size = entry.size

    def _open(self, name: bytes) -> int:
        return os.open(name, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=self._barrier.fd)


def _is_expected(name: str, mode: int) -> bool:
    return os.fsencode(name) in (_DATA, _JOURNAL) and stat.S_ISREG(mode)


def reserved_bytes(staging_fd: int, dir_name: str) -> int:
    """The space that the large file in this staging directory holds already."""
    with suppress(OSError):
        return os.lstat(os.path.join(dir_name.encode(), _DATA), dir_fd=staging_fd).st_blocks * 512
    return 0


def check_piece(header: Header, entry: Entry, payloads: list[memoryview]) -> None:
    if not payloads and not (
        entry.length <= PACKET_LIMIT
        and entry.digest == digests.of_zeros(header.digests(), entry.length)
    ):
        raise DamagedPacket("it has no payload")
    if entry.offset < header.piece_of()[0] * _LEAST_PIECE_BYTES:
        raise DamagedPacket("its pieces are smaller than 1 MiB")


def last_entry(header: Header, text: bytes, digest: pieces_digest.PiecesDigest) -> Entry:
    """The entry of a large file's last packet. Raises unless the pieces make up that file."""
    (entry,) = manifest.read_entries(text, header)
    if not digest.matches(entry.size, header.pieces_digest):
        raise StagingSpoilt("the staged pieces are not those that the origin read")
    return entry
