"""Stage a set that this node has sent to itself, from hard links to its originals.

The usual commit, receipt and deletion then make up a rename. The originals keep their names until
the release, so a stage may be thrown away at any time. What cannot be linked is copied.
"""

import os
import stat
from contextlib import suppress

from msgspec import structs

from xfer import durable, filesystems, linux
from xfer.errors import XferError, show
from xfer.events import Planned
from xfer.packet import pieces
from xfer.packet.digests import Algorithm
from xfer.packet.jar import PAYLOAD_BYTES, Packet
from xfer.packet.manifest import Entry, Header
from xfer.sink import writing
from xfer.sink.gathering import COMPARED, Gathering, entries_in
from xfer.sink.inbox import Inbox
from xfer.sink.staging import Spoilt, Staged


class Borrowing(Gathering):
    """Only for a plan of this node's own: it says what to read."""

    def __init__(self, inbox: Inbox, stage: str, plan: Planned) -> None:
        super().__init__(inbox, stage, 0, compares=False)
        self._watch, self._notice = plan.watch.rpartition(b"#")[0], plan.lent

    def take(self, packet: Packet) -> bytes:
        """Links wait for the seal, since each moves a ctime that the origin checks until then."""
        number, text = packet.header.packet, packet.manifest.text
        if packet.verify()[0]:
            self._keep(number, COMPARED, text)
        return pieces.record_in_set(number, text)

    def finish(self, header: Header, text: bytes, digest: pieces.PiecesDigest) -> Staged:
        entries, algorithm = entries_in(self._barrier.fd, header), header.digests()
        with self._tree() as tree:
            for index, entry in enumerate(entries):
                is_notice = entry is entries[-1]
                source = self._notice if is_notice else os.path.join(self._watch, entry.path)
                try:
                    there = tree.parent_of(entry.path, header)
                    with suppress(FileNotFoundError):  # From an attempt that was cut short.
                        os.unlink(there[1], dir_fd=there[0])
                    with durable.opened(source, durable.READ) as fd:
                        if not is_notice and _link(fd, source, entry, *there):
                            _check_link(fd, entry, algorithm, *there)
                            linux.stop_watching(fd)
                            self._barrier.add(fd)
                        else:
                            self._copy(fd, entry, algorithm, *there)
                except (Spoilt, FileNotFoundError):
                    raise Spoilt(f"{show(source)} changed while it was being sent") from None
                except (OSError, XferError) as error:
                    self._refuse(index, error)
        return super().finish(header, text, digest)

    def _copy(
        self, source: int, entry: Entry, algorithm: Algorithm, directory: int, name: bytes
    ) -> None:
        self._draw(0 if entry.holes else entry.size)
        whole = algorithm.new()
        with durable.opened(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, directory) as fd:
            for offset in range(0, entry.size, PAYLOAD_BYTES):
                part = memoryview(os.pread(source, min(PAYLOAD_BYTES, entry.size - offset), offset))
                whole.update(part)
                piece = structs.replace(entry, offset=offset, length=len(part))
                writing.write_payload(fd, piece, part)
            if whole.digest() != entry.digest:
                raise Spoilt
            os.ftruncate(fd, entry.size)
            writing.set_metadata(fd, entry)
            self._barrier.add(fd)


def _link(fd: int, source: bytes, entry: Entry, directory: int, name: bytes) -> bool:
    """Not if the delivered file could then be written to under another name for long."""
    status = os.fstat(fd)
    if (
        (status.st_nlink, status.st_mode) == (1, stat.S_IFREG | entry.mode)
        and os.access(os.path.dirname(source), os.W_OK)
        and filesystems.watch_for_writers(fd)
    ):
        with suppress(OSError):
            os.link(source, name, dst_dir_fd=directory, follow_symlinks=False)
            return True
    return False


def _check_link(fd: int, entry: Entry, algorithm: Algorithm, directory: int, name: bytes) -> None:
    digest, status = algorithm.of_file(fd, 0, entry.size), os.lstat(name, dir_fd=directory)
    is_same = (digest, status.st_size, status.st_mtime_ns) == (
        entry.digest,
        entry.size,
        entry.mtime_ns,
    )
    if not (is_same and os.path.samestat(status, os.fstat(fd))) or linux.writer_came(fd):
        raise Spoilt
