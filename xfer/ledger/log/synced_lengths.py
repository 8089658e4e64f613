"""Record how much of each stream this node has synced: `log/.lengths/TOPIC/AUTHOR`.

A stream cannot show by itself that its end, or all of it, has gone. The record is written after
the stream is synced and is not synced itself, so it may claim too little but never too much.
Each stream has one line of fixed width, which is rewritten in place. A line whose checksum is
wrong is ignored.

A backup of a running node may hold a record that is newer than its streams. So the first line
stamps the record with its own inode number and ctime, neither of which a copy keeps. In a copy, a
stream that is shorter than recorded counts as an older state of the log, and its line is dropped.
"""

import os
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xfer.fs import durable, filesystems

_LINE_BYTES = 72
_FREE_LINE = b" " * (_LINE_BYTES - 1) + b"\n"
_STAMP = "stamp"
_STAMP_SLACK_NS = 500_000_000  # Writing the stamp changes the ctime once more.


class SyncedLength(NamedTuple):
    """How much of one stream is synced."""

    size: int = 0
    ctime_ns: int = 0  # The file's ctime when it was last known to be sound, or 0 if it is not.


class SyncedLengths:
    """The record of one chain. Any thread may use it."""

    def __init__(self, file: Path, size_of: Callable[[str], int]) -> None:
        """`size_of` gives the present size of a stream's file."""
        self._file, self._lock = file, threading.Lock()
        self._lengths: dict[str, SyncedLength] = {}
        self._lines: dict[str, int] = {}
        self._free_lines: list[int] = []
        self._last_pruned = ""
        lines, self._is_copy = [], False
        with suppress(FileNotFoundError, NotADirectoryError), file.open("rb") as opened:
            text = opened.read()
            starts = range(0, len(text) - _LINE_BYTES + 1, _LINE_BYTES)
            lines = [_parse(text[start : start + _LINE_BYTES]) for start in starts]
            self._is_copy = bool(lines) and not _is_original(opened.fileno(), lines[0])
        for number, line in enumerate(lines[1:], 1):
            stream, size, ctime_ns = line or ("", 0, 0)
            if not stream or stream in self._lines or (self._is_copy and size_of(stream) < size):
                self._free_lines.append(number)
            else:
                self._lengths[stream], self._lines[stream] = SyncedLength(size, ctime_ns), number

    def of(self, stream: str) -> SyncedLength:
        return self._lengths.get(stream, SyncedLength())

    def streams(self) -> list[str]:
        with self._lock:
            return list(self._lengths)

    def replace(self, stream: str, old: SyncedLength, new: SyncedLength) -> None:
        """If another thread has changed the line since `old` was read, it is marked unverified."""
        with self._lock:
            if (current := self.of(stream)) != old:
                new = SyncedLength(max(current.size, new.size))
            if (new == current and not self._is_copy) or stream <= self._last_pruned:
                return
            if stream not in self._lines:
                self._lines[stream] = (self._free_lines or [len(self._lines) + 1]).pop()
            self._lengths[stream] = new
            with suppress(OSError):  # A full disk only leaves the record behind the log.
                if not self._file.exists():
                    self._file.parent.mkdir(parents=True, exist_ok=True)
                with durable.opened(self._file, os.O_WRONLY | os.O_CREAT) as fd:
                    durable.write_at(fd, _line(stream, *new), self._lines[stream] * _LINE_BYTES)
                    self._stamp(fd)

    def forget(self, streams: list[str]) -> None:
        """Drop these streams' lines durably, so that a pruned stream never counts as missing."""
        with self._lock:
            known = [stream for stream in streams if stream in self._lines]
            with suppress(FileNotFoundError), durable.opened(self._file, os.O_WRONLY) as fd:
                for stream in known:
                    durable.write_at(fd, _FREE_LINE, self._lines[stream] * _LINE_BYTES)
                if known:
                    self._stamp(fd)
                durable.sync(fd)
            self._last_pruned = max([self._last_pruned, *streams])
            for stream in known:
                self._free_lines.append(self._lines.pop(stream))
                del self._lengths[stream]

    def _stamp(self, fd: int) -> None:
        """Call this after each write. A copy's dropped lines are erased before it is stamped."""
        if self._is_copy:
            for number in self._free_lines:
                durable.write_at(fd, _FREE_LINE, number * _LINE_BYTES)
            durable.sync(fd)
            durable.write_at(fd, _FREE_LINE, 0)  # The sync may have taken longer than the slack.
            self._is_copy = False
        status = os.fstat(fd)
        durable.write_at(fd, _line(_STAMP, status.st_ino, status.st_ctime_ns), 0)


def _is_original(fd: int, stamp: tuple[str, int, int] | None) -> bool:
    """Whether the record is no copy. A restore in place may keep the inode, but not the ctime."""
    if stamp is None or stamp[0] != _STAMP:
        return False
    status, (_, inode, ctime_ns) = os.fstat(fd), stamp
    if abs(status.st_ctime_ns - ctime_ns) > _STAMP_SLACK_NS:
        return False
    # FUSE and network file systems may number their inodes anew at each mount.
    return status.st_ino == inode or filesystems.of(fd).is_shared


def _line(name: str, first: int, second: int) -> bytes:
    body = f"{name} {first} {second}".encode().ljust(_LINE_BYTES - 10)
    return body + b" " + _checksum(body)


def _parse(line: bytes) -> tuple[str, int, int] | None:
    body, _, checksum = line.rpartition(b" ")
    if not body or checksum != _checksum(body):
        return None
    name, first, second = body.decode().split()
    return name, int(first), int(second)


def _checksum(body: bytes) -> bytes:
    return b"%08x\n" % zlib.crc32(body)
