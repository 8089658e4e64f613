"""A record of how much of each stream this node has synced: `log/.lengths/TOPIC/AUTHOR`.

A stream cannot show by itself that its end, or all of it, has gone. The record is written after
the stream is synced and is not synced itself, so it may claim too little but never too much.
Each stream has one line of fixed width, which is rewritten in place. A line whose checksum is
wrong is ignored.
"""

import os
import threading
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xfer import durable

_LINE_BYTES = 72
_FREE_LINE = b" " * (_LINE_BYTES - 1) + b"\n"


class Length(NamedTuple):
    size: int = 0
    ctime_ns: int = 0  # The file's ctime when it was last known to be sound, or 0 if it is not.


class Lengths:
    """The record of one chain. Any thread may use it."""

    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, threading.Lock()
        self._lengths: dict[str, Length] = {}
        self._lines: dict[str, int] = {}
        self._free_lines: list[int] = []
        self._last_pruned = ""
        text = b""
        with suppress(FileNotFoundError, NotADirectoryError):
            text = file.read_bytes()
        for number in range(len(text) // _LINE_BYTES):
            line = text[number * _LINE_BYTES : (number + 1) * _LINE_BYTES]
            body, _, checksum = line.rpartition(b" ")
            fields = body.decode().split() if body and checksum == _checksum(body) else []
            if fields and fields[0] not in self._lines:
                self._lengths[fields[0]] = Length(int(fields[1]), int(fields[2]))
                self._lines[fields[0]] = number
            else:
                self._free_lines.append(number)

    def of(self, stream: str) -> Length:
        return self._lengths.get(stream, Length())

    def streams(self) -> list[str]:
        with self._lock:
            return list(self._lengths)

    def replace(self, stream: str, old: Length, new: Length) -> None:
        """If another thread has changed the line since `old` was read, it is marked unverified."""
        with self._lock:
            if (current := self.of(stream)) != old:
                new = Length(max(current.size, new.size))
            if new == current or stream <= self._last_pruned:
                return
            if stream not in self._lines:
                self._lines[stream] = (self._free_lines or [len(self._lines)]).pop()
            self._lengths[stream] = new
            body = f"{stream} {new.size} {new.ctime_ns}".encode().ljust(_LINE_BYTES - 10)
            with suppress(OSError):  # A full disk only leaves the record behind the log.
                if not self._file.exists():
                    self._file.parent.mkdir(parents=True, exist_ok=True)
                with durable.opened(self._file, os.O_WRONLY | os.O_CREAT) as fd:
                    line = body + b" " + _checksum(body)
                    durable.write_at(fd, line, self._lines[stream] * _LINE_BYTES)

    def forget(self, streams: list[str]) -> None:
        """This is synced, so that a stream that is pruned afterwards never counts as missing."""
        with self._lock:
            known = [stream for stream in streams if stream in self._lines]
            with suppress(FileNotFoundError), durable.opened(self._file, os.O_WRONLY) as fd:
                for stream in known:
                    durable.write_at(fd, _FREE_LINE, self._lines[stream] * _LINE_BYTES)
                durable.sync(fd)
            self._last_pruned = max([self._last_pruned, *streams])
            for stream in known:
                self._free_lines.append(self._lines.pop(stream))
                del self._lengths[stream]


def _checksum(body: bytes) -> bytes:
    return b"%08x\n" % zlib.crc32(body)
