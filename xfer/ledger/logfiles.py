"""The log on disk: `log/TOPIC/AUTHOR/STREAM.log`.

No file is ever cut off. Readers stop at the first batch that is torn or damaged, and a writer
puts each batch at its own offset, so writing it again mends the file.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import groupby
from pathlib import Path

from bus import streams
from bus.errors import BusError
from bus.streams import Batch, Chain, Position
from xfer import durable, linux

KEPT = ".kept"
_RESERVE_BYTES = 2 << 20


class LogFiles:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._reserve = root / ".reserve"
        self.kept = root / KEPT  # What pruned streams said of each path.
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
        """Each topic's origin comes before its other authors, whose events answer its own."""
        found = list(known)
        for directory in set(self._root.glob("*/*/")) - set(map(self._directory, found)):
            batches = (next(batches_in(file), None) for file in _streams_in(directory)[::-1])
            if first := next(filter(None, batches), None):
                found.append(first.chain)
        return sorted(set(found), key=lambda c: (c.topic, c.author != c.topic.origin, c.author))

    def holds(self, chain: Chain, position: Position) -> bool:
        file = self._file(chain, position.stream)
        return file.exists() and file.stat().st_size >= position.offset

    def after(self, chain: Chain, position: Position) -> Iterator[Batch]:
        """The sound batches that follow the position."""
        for file in self._streams_from(chain, position.stream):
            end = position if file.stem == position.stream else Position(file.stem)
            with suppress(FileNotFoundError):  # Pruned meanwhile.
                for batch in batches_in(file, end.offset):
                    if (batch.chain, batch.start) != (chain, end):
                        break
                    yield batch
                    end = batch.end

    def files(self, chain: Chain) -> list[Path]:
        return _streams_in(self._directory(chain))

    def _write(self, batches: list[Batch]) -> None:
        in_order = sorted(batches, key=lambda batch: (batch.chain, batch.start))
        for (chain, stream), group in groupby(in_order, lambda b: (b.chain, b.start.stream)):
            run = list(group)
            file, offset = self._file(chain, stream), run[0].start.offset
            if offset == 0:
                self._make_directory(chain)
            with durable.opened(file, os.O_WRONLY | os.O_CREAT) as fd:
                durable.write_at(fd, b"".join(batch.text for batch in run), offset)
                durable.sync(fd)
            if offset == 0:
                durable.sync_path(file.parent)

    def _make_directory(self, chain: Chain) -> None:
        """One that is there may have been made just before a kill or a failed sync."""
        directory = self._directory(chain)
        if chain not in self.rooted or not directory.is_dir():
            directory.mkdir(parents=True, exist_ok=True)
            for parent in (directory.parent, self._root, self._root.parent):
                durable.sync_path(parent)
            self.rooted.add(chain)

    def _streams_from(self, chain: Chain, first: str) -> Iterator[Path]:
        """Most readers stop in the first, and need no listing."""
        if first and self._file(chain, first).exists():
            yield self._file(chain, first)
        yield from _streams_in(self._directory(chain), after=f"{first}.log" if first else "")

    def _directory(self, chain: Chain) -> Path:
        topic = "+".join((chain.topic.origin, *chain.topic.sinks))
        if len(topic) > 200:
            topic = f"{topic[:180]}~{sha256(topic.encode()).hexdigest()[:16]}"
        return self._root / topic / chain.author

    def _file(self, chain: Chain, stream: str) -> Path:
        return self._directory(chain) / f"{stream}.log"


def _streams_in(directory: Path, after: str = "") -> list[Path]:
    names = os.listdir(directory) if directory.is_dir() else []
    return [directory / name for name in sorted(n for n in names if n > after and n[-4:] == ".log")]


def batches_in(file: Path, offset: int = 0) -> Iterator[Batch]:
    with file.open("rb") as opened:
        opened.seek(offset)
        text, size = b"", 16 << 10
        with suppress(BusError):
            while part := opened.read(size):
                text, size = text + part, min(2 * size, 1 << 20)
                end = streams.sealed_length(text)
                yield from streams.batches(text[:end])
                text = text[end:]
