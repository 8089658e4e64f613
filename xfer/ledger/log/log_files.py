"""Read and write the log's files, `log/TOPIC/AUTHOR/STREAM.log`.

No file is ever truncated, and each batch is written at its own offset, so writing a batch again
mends the file. A crash may leave a torn end, which was never synced and which readers ignore. Any
other part that is missing or wrong is a gap, and every reader is told when it meets one.
"""

import errno
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path

from bus import signed_streams
from bus.errors import BusError
from bus.names import is_id, is_node
from bus.signed_streams import Batch, Chain, Position, Topic
from xfer.base.errors import XferError, cause
from xfer.fs import durable, linux
from xfer.ledger.log import topic_directories
from xfer.ledger.log.damaged_ranges import AcceptedLosses, Gap, LogDamaged
from xfer.ledger.log.synced_lengths import SyncedLength, SyncedLengths

KEPT = ".kept"
_LENGTHS = ".lengths"
_RESERVE_BYTES = 2 << 20
# A whole seal, even with one byte wrong: its beginning or its end is then still intact.
_WHOLE_SEAL = rb'(?ms)^\S+ \S+ sealed [^\n]*\n|^[^"\n]* signature=[0-9a-f]{128}.'
_UNWRITTEN = rb"\A\0|\0\0"  # A power loss leaves zeros where pages were not written.


class LogFiles:
    """Owns a log's directory and the records of its synced lengths. Any thread may read."""

    def __init__(self, root: Path, is_writable: bool = True) -> None:
        self._root, self._is_writable = root, is_writable
        self._lengths: dict[Chain, SyncedLengths] = {}
        self.synced_at_start: dict[Chain, Position] = {}
        self.has_suspects = False  # Whether a reader has met a gap since this was last cleared.
        self._reserve = root / ".reserve"
        self.kept = root / KEPT  # What pruned streams said of each path.
        # Held while an index reads the log or opens its twin, and while streams are deleted, so
        # that no stream vanishes unread. Take it before an index's own lock.
        self.index_lock = threading.RLock()
        self.rooted: set[Chain] = set()  # Those whose directories are known to be durable.

    def reserve_space(self) -> None:
        """Set space aside, so that releases can be logged on a disk that has filled."""
        with suppress(OSError):
            self._root.mkdir(exist_ok=True)
            with durable.opened(self._reserve, os.O_WRONLY | os.O_CREAT) as fd:
                disk = os.fstatvfs(fd)
                if disk.f_bavail * disk.f_frsize > 8 * _RESERVE_BYTES:
                    linux.reserve(fd, _RESERVE_BYTES)

    def append(self, batches: list[Batch]) -> None:
        try:
            self._write(batches)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._reserve.exists():
                raise
            self._reserve.unlink()
            self._write(batches)

    def chains(self, known: Iterable[Chain] = ()) -> list[Chain]:
        """Every chain. A topic's origin comes first, since the other authors answer its events."""
        found = list(known)
        directories = {d for d in self._root.glob("*/*/") if not d.parent.name.startswith(".")}
        for record in (self._root / _LENGTHS).glob("*/*"):
            directories.add(self._root / record.parent.name / record.name)
        found += filter(None, map(self._chain_in, directories - set(map(self._directory, found))))
        return sorted(set(found), key=lambda c: (c.topic, c.author != c.topic.origin, c.author))

    def streams(self, chain: Chain, after: str = "") -> list[str]:
        """The names of the chain's streams, including any that are recorded but missing."""
        names = {file.stem for file in self.files(chain)}.union(self.recorded(chain).streams())
        return sorted(name for name in names if name > after and is_id(name))

    def files(self, chain: Chain) -> list[Path]:
        directory = self._directory(chain)
        names = os.listdir(directory) if directory.is_dir() else []
        return [directory / name for name in sorted(names) if name.endswith(".log")]

    def size(self, chain: Chain, stream: str) -> int:
        with suppress(FileNotFoundError):
            return self._file(chain, stream).stat().st_size
        return 0

    def recorded(self, chain: Chain) -> SyncedLengths:
        if chain not in self._lengths:
            self._lengths.setdefault(chain, self._read_lengths(chain))
        return self._lengths[chain]

    def holds(self, chain: Chain, position: Position) -> bool:
        """Whether the log has reached that position, even if it has been damaged since."""
        stream = position.stream
        size = max(self.size(chain, stream), self.recorded(chain).of(stream).size)
        return size >= max(position.offset, 1)

    def after(
        self, chain: Chain, position: Position, on_loss: Callable[[Gap], None] | None = None
    ) -> Iterator[Batch]:
        """The batches that follow the position. Raises at a gap whose loss is not accepted."""
        for part in self.parts_after(chain, position):
            if isinstance(part, Batch):
                yield part
            elif self.unaccepted([part]):
                raise LogDamaged([part])
            elif on_loss:
                on_loss(part)

    def parts_after(self, chain: Chain, position: Position) -> Iterator[Batch | Gap]:
        """The batches and the gaps that follow the position."""
        for start in self._starts_from(chain, position):
            for part in self._parts_of(chain, start):
                if isinstance(part, Gap):
                    self._suspect(part)
                yield part

    def unaccepted(self, gaps: list[Gap]) -> list[Gap]:
        if not gaps:
            return []
        losses = AcceptedLosses(self._root)
        return [gap for gap in gaps if gap not in losses]

    def is_unchanged(self, chain: Chain, stream: str) -> bool:
        """Whether the file's status is as it was when the stream was last known to be sound."""
        known = self.recorded(chain).of(stream)
        with suppress(OSError):
            status = self._file(chain, stream).stat()
            return status.st_ctime_ns == known.ctime_ns and status.st_size >= known.size
        return False

    def verify(self, chain: Chain, stream: str) -> list[Gap]:
        """Read a whole stream, and record what was found."""
        lengths, gaps, ctime_ns = self.recorded(chain), [], 0
        known = lengths.of(stream)
        size = known.size
        try:
            with suppress(FileNotFoundError):
                ctime_ns = self._file(chain, stream).stat().st_ctime_ns
            for part in self._parts_of(chain, Position(stream)):
                size = max(size, part.end.offset)
                if isinstance(part, Gap):
                    gaps.append(part)
        except OSError as error:
            end = max(size, self.size(chain, stream))
            gaps = [self._gap(chain, Position(stream), end, cause(error))]
        # A stream's newest bytes may be visible before they are synced, so only `append` raises a
        # recorded length. A stream that has none gets what was synced of it at the start.
        synced = self.synced_at_start.get(chain, Position())
        size = known.size or min(Position(stream, size), synced).offset
        if self._is_writable and size and (known.size or stream <= synced.stream):
            self._record(chain, stream, known, SyncedLength(size, 0 if gaps else ctime_ns))
        return gaps

    def mend(
        self, gap: Gap, copies: list[Batch], keys: tuple[bytes, ...], needs_key: bool = False
    ) -> None:
        """Write those of a neighbour's batches that fit the gap and have their author's key.

        The key must be one of `keys`, or that of the stream's sound batches, which may be an older
        one. If no key is known, any is accepted, unless `needs_key` is set.
        """
        with suppress(OSError):
            parts = self._parts_of(gap.chain, Position(gap.start.stream))
            keys += next(((part.key,) for part in parts if isinstance(part, Batch)), ())
        if needs_key and not keys:
            raise XferError(f"the key of {gap.chain.author} is not known here")
        fitting, end = [], gap.start
        for batch in takewhile(lambda batch: batch.start < gap.end, copies):
            if (batch.chain, batch.start) != (gap.chain, end) or (keys and batch.key not in keys):
                break
            fitting.append(batch)
            end = batch.end
        self.append(fitting)

    def remove(self, chain: Chain, files: list[Path]) -> None:
        with self.index_lock:
            self.recorded(chain).forget([file.stem for file in files])
            for file in files:
                file.unlink()

    def _parts_of(self, chain: Chain, start: Position) -> Iterator[Batch | Gap]:
        """The batches and gaps in the rest of one stream, without a torn end."""
        file, end, rest = self._file(chain, start.stream), start, b""
        synced = self.recorded(chain).of(start.stream).size
        try:
            for batch in batches_in(file, start.offset):
                if (batch.chain, batch.start) != (chain, end):
                    break
                yield batch
                end = batch.end
            if file.stat().st_size > end.offset:
                with file.open("rb") as opened:
                    opened.seek(end.offset)
                    rest = opened.read()
        except FileNotFoundError:
            if synced:  # The node may have pruned the stream meanwhile, so look again.
                lengths = self.recorded(chain) if self._is_writable else self._read_lengths(chain)
                synced = lengths.of(start.stream).size
        if rest:
            synced = max(synced, end.offset + _whole_length(rest))
        for batch in signed_streams.salvage(rest, end.offset):
            if (batch.chain, batch.start.stream) != (chain, start.stream):
                continue
            if batch.start != end:
                if batch.start.offset > synced:
                    break
                yield self._gap(chain, end, batch.start.offset)
            yield batch
            end = batch.end
        if end.offset < synced:
            yield self._gap(chain, end, synced)

    def _gap(self, chain: Chain, start: Position, end_offset: int, why: str = "") -> Gap:
        file = str(self._file(chain, start.stream).relative_to(self._root))
        return Gap(chain, start, Position(start.stream, end_offset), file, why)

    def _suspect(self, gap: Gap) -> None:
        """Have the stream verified, although its file may look unchanged."""
        lengths, stream = self.recorded(gap.chain), gap.start.stream
        if self._is_writable and (known := lengths.of(stream)).ctime_ns:
            lengths.replace(stream, known, SyncedLength(known.size))
            self.has_suspects = True

    def _read_lengths(self, chain: Chain) -> SyncedLengths:
        return SyncedLengths(self._records(chain.topic) / chain.author, partial(self.size, chain))

    def _record(self, chain: Chain, stream: str, old: SyncedLength, new: SyncedLength) -> None:
        if not old.size:
            topic_directories.note_full_name(chain.topic, self._records(chain.topic))
        self.recorded(chain).replace(stream, old, new)

    def _records(self, topic: Topic) -> Path:
        return self._root / _LENGTHS / topic_directories.directory_name(topic)

    def _chain_in(self, directory: Path) -> Chain | None:
        if not is_node(directory.name):
            return None
        records = self._root / _LENGTHS / directory.parent.name
        topic = topic_directories.topic_of(directory.parent, records)
        return Chain(topic, directory.name) if topic else None

    def _write(self, batches: list[Batch]) -> None:
        in_order = sorted(batches, key=lambda batch: (batch.chain, batch.start))
        for (chain, stream), group in groupby(in_order, lambda b: (b.chain, b.start.stream)):
            run, lengths = list(group), self.recorded(chain)
            file, offset, known = self._file(chain, stream), run[0].start.offset, lengths.of(stream)
            was_sound = self.is_unchanged(chain, stream) if known.size else offset == 0
            may_be_new = offset == 0 or not was_sound  # The file may have been lost.
            if may_be_new:
                self._make_directory(chain)
            with durable.opened(file, os.O_WRONLY | os.O_CREAT) as fd:
                durable.write_at(fd, b"".join(batch.text for batch in run), offset)
                ctime_ns = os.fstat(fd).st_ctime_ns if was_sound else 0
                durable.sync(fd)
            if may_be_new:
                durable.sync_path(file.parent)
            size = max(known.size, run[-1].end.offset)
            self._record(chain, stream, known, SyncedLength(size, ctime_ns))

    def _make_directory(self, chain: Chain) -> None:
        """A directory that exists may still need a sync, if a kill or a failed sync came first."""
        directory = self._directory(chain)
        if chain not in self.rooted or not directory.is_dir():
            directory.mkdir(parents=True, exist_ok=True)
            for parent in (directory.parent, self._root, self._root.parent):
                durable.sync_path(parent)
            self.rooted.add(chain)

    def _starts_from(self, chain: Chain, first: Position) -> Iterator[Position]:
        """Most readers stop in the first stream, and need no listing."""
        if first.stream:
            yield first
        yield from map(Position, self.streams(chain, after=first.stream))

    def _directory(self, chain: Chain) -> Path:
        return self._root / topic_directories.directory_name(chain.topic) / chain.author

    def _file(self, chain: Chain, stream: str) -> Path:
        return self._directory(chain) / f"{stream}.log"


def _whole_length(text: bytes) -> int:
    """How much of the text cannot be a torn write, because it is followed by a whole seal."""
    written = re.split(_UNWRITTEN, text, maxsplit=1)[0]
    return max((found.end() for found in re.finditer(_WHOLE_SEAL, written)), default=0)


def batches_in(file: Path, offset: int = 0) -> Iterator[Batch]:
    with file.open("rb") as opened:
        opened.seek(offset)
        text, size = b"", 16 << 10
        with suppress(BusError):
            while part := opened.read(size):
                text, size = text + part, min(2 * size, 1 << 20)
                end = signed_streams.sealed_length(text)
                yield from signed_streams.batches(text[:end])
                text = text[end:]
