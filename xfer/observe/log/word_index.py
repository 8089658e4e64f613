"""An index of the words in each finished stream, so that a search can skip most streams.

`index/words/` holds a plain list for each stream: its verbs, the components of its paths, and the
ends of its ids and digests. A list's name includes the stream's size and mtime, so an outdated list
is never used. A stream that has no list is read in full.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from xfer.fs import durable

ID_END_CHARS = 10  # An id or a digest is indexed by this many of its last characters.
_LAST_LINE = b"\n/\n"  # Marks a list as complete. No word holds a slash.
_LEAST_BYTES = 64 << 10  # A smaller stream is as quick to read as its list.
# The newest stream of a chain counts as finished once it has not changed for this long.
_QUIET_S = 600.0
_PAUSE_S = 60.0
_PAUSE_FACTOR = 50  # The indexer pauses for this multiple of the CPU time that it has used.


def values_of(key: str) -> Callable[[bytes], list[bytes]]:
    """Return a function that finds the key's values in log text, quoted as they are there.

    The pattern only looks ahead at a value, so a file name that looks like a key hides no real key.
    """
    return re.compile(rb' %s=(?=("(?>[^"\\\n]|\\.)*+"|\S+))' % key.encode()).findall


def files_under(directory: str) -> Iterator[str]:
    """Yield the log files in order of name. A running node may prune them meanwhile."""
    with suppress(FileNotFoundError):
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if entry.is_dir(follow_symlinks=False):
                yield from files_under(entry.path)
            elif entry.name.endswith(".log") and entry.is_file():
                yield entry.path


class WordIndex:
    """The word lists of one home, as they stood when this object was made."""

    def __init__(self, home: Path) -> None:
        self._log, self._directory = str(home / "log"), home / "index/words"
        self._names: set[str] = set()
        with suppress(OSError):
            self._names = set(os.listdir(self._directory))
        self._streams = {name.partition("+")[0] for name in self._names}

    def of(self, file: str) -> bytes | None:
        """Return the word list of a stream's file, or None if it has no valid list."""
        if os.path.basename(file) in self._streams:
            with suppress(OSError):
                with open(f"{self._directory}/{_name(file, os.stat(file))}", "rb", 0) as opened:
                    listed = opened.read()
                return listed if listed.endswith(_LAST_LINE) else None
        return None

    def refresh(self) -> Iterator[None]:
        """Write the missing lists and delete the outdated ones, yielding after each write.

        Only the process that holds the home's lock may call this.
        """
        files, stale = list(files_under(self._log)), set(self._names)
        for file, following in zip(files, [*files[1:], ""], strict=False):
            with suppress(FileNotFoundError):
                status = os.stat(file)
                stale.discard(name := _name(file, status))
                is_newest = os.path.dirname(file) != os.path.dirname(following)
                is_growing = is_newest and time.time() < status.st_mtime + _QUIET_S
                if status.st_size >= _LEAST_BYTES and not is_growing and name not in self._names:
                    self._write(file, name)
                    yield
        for name in stale:
            (self._directory / name).unlink(missing_ok=True)

    def _write(self, file: str, name: str) -> None:
        words: set[bytes] = set()
        with open(file, "rb") as opened:
            # Read in small parts, because a regular expression holds the GIL while it runs.
            while part := b"".join(opened.readlines(128 << 10)):
                words.update(_words_in(part))
            if _name(file, os.fstat(opened.fileno())) != name:
                return
        self._directory.parent.mkdir(exist_ok=True)
        self._directory.mkdir(exist_ok=True)
        durable.write_file(self._directory / name, b"\n".join(words) + _LAST_LINE)


def start_indexer(home: Path) -> None:
    """Start a thread that keeps the index up to date, using at most a fiftieth of a core."""

    def run() -> None:
        while True:
            time.sleep(_PAUSE_S)
            began_s = time.thread_time()
            with suppress(OSError):  # A full disk only makes traces slower.
                for _ in WordIndex(home).refresh():
                    time.sleep(_PAUSE_FACTOR * (time.thread_time() - began_s))
                    began_s = time.thread_time()
            # Most rounds find nothing to do, so pause for much longer after listing the log.
            time.sleep(20 * _PAUSE_FACTOR * (time.thread_time() - began_s))

    threading.Thread(target=run, name="words", daemon=True).start()


def _name(file: str, status: os.stat_result) -> str:
    directory, stream = os.path.split(file)
    return f"{stream}+{os.path.basename(directory)}+{status.st_size}+{status.st_mtime_ns}"


def _words_in(text: bytes) -> list[bytes]:
    paths = [value for key in ("path", "source", "inbox") for value in values_of(key)(text)]
    ids = re.findall(rb"shipment=(\S+)", text) + re.findall(rb"digest=(\S+)", text)
    verbs = re.findall(rb"\n\S+ \S+ (\w+)", b"\n" + text)
    return [*b"/".join(paths).split(b"/"), *(value[-ID_END_CHARS:] for value in ids), *verbs]
