"""Fill a staging directory from the originals, for a set that this node has sent to itself.

Each file is a reflink where the file system has them, and otherwise a copy. It is never a hard
link: the provider could open the original's name, and change what the inbox shows.
"""

import os

from xfer.base.errors import XferError, show
from xfer.formats.events import Planned
from xfer.formats.packet import pieces_digest
from xfer.formats.packet.digests import Algorithm
from xfer.formats.packet.jar import Packet
from xfer.formats.packet.manifest import Entry, Header
from xfer.fs import durable, linux
from xfer.sink.stores.directory import file_writer
from xfer.sink.stores.directory.inbox import Inbox
from xfer.sink.stores.directory.inherit_permissions import Place
from xfer.sink.stores.directory.set_staging import COMPARED, SetStaging, entries_in
from xfer.sink.stores.directory.staging import Staged, StagingSpoilt


class LocalCopyStaging(SetStaging):
    """Use this only for a plan that this node made, because the plan names the files to read."""

    def __init__(self, inbox: Inbox, dir_name: str, plan: Planned) -> None:
        super().__init__(inbox, dir_name, plan.set_bytes, path=plan.path)
        self._watch, self._notice = plan.watch.rpartition(b"#")[0], plan.lent

    def take(self, packet: Packet) -> bytes:
        """Only keep the manifest. The copying waits for the seal, which says nothing changed."""
        number, text = packet.header.packet, packet.manifest.text
        if packet.verify()[0]:
            self._keep(number, COMPARED, text)
        return pieces_digest.record_in_set(number, text)

    def finish(self, header: Header, text: bytes, digest: pieces_digest.PiecesDigest) -> Staged:
        entries, algorithm = entries_in(self._barrier.fd, header), header.digests()
        with self._tree() as tree:
            for index, entry in enumerate(entries):
                is_notice = entry is entries[-1]
                source = self._notice if is_notice else os.path.join(self._watch, entry.path)
                try:
                    there = tree.parent_of(entry.path, header)
                    file_writer.unlink_if_there(*there)  # An interrupted attempt may have left one.
                    with durable.opened(source, durable.READ) as fd:
                        self._copy(fd, entry, algorithm, there)
                except (StagingSpoilt, FileNotFoundError):
                    raise StagingSpoilt(f"{show(source)} changed while it was being sent") from None
                except (OSError, XferError) as error:
                    self._refuse(index, error)
        return super().finish(header, text, digest)

    def _copy(self, source: int, entry: Entry, algorithm: Algorithm, there: Place) -> None:
        if os.fstat(source).st_size != entry.size:
            raise StagingSpoilt
        with durable.opened(there[1], file_writer.CREATE, 0o600, there[0]) as fd:
            if entry.size and not linux.clone(source, fd):
                self._draw(0 if entry.holes else entry.size)
                file_writer.copy(source, fd, entry)
            _check_copy(fd, entry, algorithm)
            file_writer.set_metadata(fd, entry, self._inbox)
            self._barrier.add(fd)


def _check_copy(fd: int, entry: Entry, algorithm: Algorithm) -> None:
    """The copy is checked, and not the original, which may change at any time."""
    if os.fstat(fd).st_size != entry.size or algorithm.of_file(fd, 0, entry.size) != entry.digest:
        raise StagingSpoilt
