"""Read a home's log in time order, from either end, and follow it as it grows.

Only lines that a seal follows are events. Whatever comes after a file's last seal is torn, or is
still being written. A chain is one directory of the log, whose streams follow one another.
"""

import heapq
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby

from xfer.observe.log.word_index import files_under

Sift = Callable[[bytes], list[bytes]]  # Picks the wanted lines from a block of whole lines.
# A file, and a range of its bytes that starts after a seal or at 0, and may end anywhere.
Span = tuple[str, int, int]

# Small, because a block is in memory for each of what may be thousands of chains.
_BLOCK_BYTES = 32 << 10
_TIME_BYTES = 27  # Each line starts with its time, in this many bytes.
_TICK_S = 0.2
_SCAN_S = 5.0
# The pause between scans of the whole log, as a multiple of the CPU time of a scan.
_PAUSE_FACTOR = 100


class TimeOrderedLog:
    """Splits a log into what it held when this object was made, and what is added later."""

    def __init__(self, log: str) -> None:
        self._log = os.path.realpath(log)
        self._seen = {file: stamp for file in files_under(self._log) if (stamp := _stamp(file))}
        self._offsets: dict[str, int] = {}  # How far each file that has grown has been read.
        self._first = {file: size for file, (size, _) in self._seen.items()}

    def so_far(self) -> list[Span]:
        """Return all that the log held when this object was made."""
        return [(file, 0, size) for file, size in self._first.items()]

    def growth(self, stop: Callable[[], bool]) -> Iterator[list[Span]]:
        """Yield each range of bytes that is sealed later, exactly once.

        Periodic scans of the whole log find every change. File system events only find it sooner.
        """
        scan_at_s = 0.0
        for changed in _changed_paths(self._log):
            if stop():
                return
            if time.monotonic() >= scan_at_s:
                began_s, files = time.thread_time(), list(files_under(self._log))
                for pruned in self._seen.keys() - files:
                    for known in (self._seen, self._offsets, self._first):
                        known.pop(pruned, None)
                spans = self._grown(files)
                pause_s = _PAUSE_FACTOR * (time.thread_time() - began_s)
                pause_s = pause_s / 5 if changed is None else pause_s + _SCAN_S
                scan_at_s = time.monotonic() + pause_s
            else:
                # Check the file's whole chain, so that no stream is read before the one that it
                # follows.
                places = {os.path.dirname(h) if h.endswith(".log") else h for h in changed or ()}
                found = {f for place in filter(os.path.isdir, places) for f in files_under(place)}
                spans = self._grown(sorted(found))
            if spans:
                yield spans

    def _grown(self, files: list[str]) -> list[Span]:
        spans = []
        for file in files:
            if (stamp := _stamp(file)) and stamp != self._seen.get(file):
                self._seen[file] = stamp
                if (start := self._offsets.get(file)) is None:
                    start = _sealed_end(file, 0, self._first.get(file, 0))
                # Stop at NULs. A power loss can leave a hole, which is filled when the batch is
                # received again.
                whole = _read(file, start, stamp[0]).partition(b"\0")[0]
                self._offsets[file] = end = start + _sealed_length(whole)
                spans += [(file, start, end)] if end > start else []
        return spans


def in_time_order(spans: list[Span], sift: Sift, backwards: bool = False) -> Iterator[bytes]:
    """Merge the chains by time. Each keeps its own order, even if its node's clock went back."""

    def chain(own: list[Span]) -> Iterator[bytes]:
        for file, start, size in reversed(own) if backwards else own:
            end = _sealed_end(file, start, size)
            for block in (_backwards if backwards else _forwards)(file, start, end):
                yield from reversed(sift(block)) if backwards else sift(block)

    chains = [chain(list(own)) for _, own in groupby(spans, lambda s: os.path.dirname(s[0]))]
    if backwards:
        chains.reverse()  # Lines with equal times must be reversed too.
    return heapq.merge(*chains, key=lambda raw: raw[:_TIME_BYTES], reverse=backwards)


def _changed_paths(log: str) -> Iterator[Iterable[str] | None]:
    """Yield the changed paths several times a second, or None while events are unavailable."""
    from watchfiles import watch

    while True:
        # `watch` fails on a missing directory, a name that is not UTF-8, or too many watches.
        with suppress(OSError, RuntimeError, UnicodeError):
            for changes in watch(
                log,
                watch_filter=None,
                debounce=100,
                rust_timeout=int(1000 * _TICK_S),
                yield_on_timeout=True,
                force_polling=False,
            ):
                yield [path for _, path in changes if "/." not in path[len(log) :]]
        for _ in range(round(_SCAN_S / _TICK_S)):
            yield None
            time.sleep(_TICK_S)


def _stamp(file: str) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        status = os.stat(file)
        return status.st_size, status.st_mtime_ns
    return None


def _read(file: str, start: int, end: int) -> bytes:
    """Read a range, or nothing if the file is pruned.

    No file is kept open, because there may be more chains than descriptors.
    """
    with suppress(FileNotFoundError), open(file, "rb", 0) as opened:
        return os.pread(opened.fileno(), max(0, end - start), start)
    return b""


def _sealed_length(text: bytes) -> int:
    """Return the length of the text up to the end of its last `sealed` line."""
    end = text.rfind(b"\n") + 1
    while end:
        start = text.rfind(b"\n", 0, end - 1) + 1
        if text[start : start + 100].split(b" ", 3)[2:3] == [b"sealed"]:
            break
        end = start
    return end


def _sealed_end(file: str, start: int, end: int) -> int:
    for block in _backwards(file, start, end, 2 << 10):
        end -= len(block)
        if length := _sealed_length(block):
            return end + length
    return start


def _forwards(file: str, start: int, end: int, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
    while start < end and (text := _read(file, start, min(start + size, end))):
        if length := text.rfind(b"\n") + 1:
            yield text[:length]
            start += length
        elif len(text) < size:
            return
        else:
            size *= 2


def _backwards(file: str, start: int, end: int, size: int = _BLOCK_BYTES // 4) -> Iterator[bytes]:
    while start < end and (text := _read(file, at := max(start, end - size), end)):
        cut = 0 if at == start else text.find(b"\n") + 1 or len(text)
        if cut < len(text):
            yield text[cut:]
            end = at + cut
        else:
            size *= 2
