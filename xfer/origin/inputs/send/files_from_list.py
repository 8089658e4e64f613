"""Read the names of `--files-from`, and store them in the home for the send's job.

There may be millions, so a job holds only the name of their file, `jobs/*.list`. That is a run of
msgpack strings, sorted and without repeats. A NUL stands for each slash, so that what lies in a
directory sorts straight after it. A NUL at the end asks for a directory's contents.
"""

import codecs
import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import IO

import msgpack

from xfer.base.errors import UsageError, XferError, show
from xfer.base.external_sort import ExternalSorter
from xfer.config.home import lock_in_home
from xfer.fs import durable
from xfer.fs.paths import PATH_LIMIT

_READ_BYTES = 1 << 16


def entries_in(file: IO[bytes], name: str, from0: bool) -> Iterator[bytes]:
    """The lines of a file of names or of patterns, except blank ones and comments."""
    ends, blank = (re.compile(rb"\0"), b"") if from0 else (re.compile(rb"[\r\n]"), b" \t")
    rest, part = b"", file.read(_READ_BYTES).removeprefix(codecs.BOM_UTF8)
    while part or rest:
        if not from0 and b"\0" in part:
            raise UsageError(f"{show(name)} holds NUL bytes. Give --from0, or save it as UTF-8.")
        *entries, rest = ends.split(rest + part) if part else (rest, b"")
        if len(rest) > PATH_LIMIT:
            raise UsageError(f"{show(name)} has an entry past the limit of {PATH_LIMIT:,} bytes.")
        yield from (entry for entry in entries if entry.strip(blank) and entry[0] not in b"#;")
        part = part and file.read(_READ_BYTES)


def patterns_in(file: IO[bytes], name: str, from0: bool) -> Iterator[bytes]:
    """The patterns in a file. One with a trailing space is refused: it would silently not match."""
    for pattern in entries_in(file, name, from0):
        if not from0 and pattern.endswith((b" ", b"\t")):
            raise UsageError(
                f"the pattern {show(pattern)} in {show(name)} ends in a space. "
                "Remove that, or write it as [ ]."
            )
        yield pattern


@contextmanager
def kept(home: Path, names: Iterable[bytes]) -> Iterator[str]:
    """Store the names, and yield their file's name. It is then removed, unless a job needs it."""
    directory = home / "jobs"
    durable.make_directories(home, 0o700)
    durable.make_directories(directory, 0o700)
    try:
        with _new_list(home) as file:
            file.writelines(map(msgpack.Packer().pack, _sorted(map(_key, names), directory)))
            file.flush()
            durable.sync(file.fileno())
            yield os.path.basename(file.name)
    finally:
        sweep(home)


@contextmanager
def _new_list(home: Path) -> Iterator[IO[bytes]]:
    """An empty file, which is locked so that no sweep takes it."""
    while True:
        path = home / "jobs" / f"{os.urandom(8).hex()}.list"
        with path.open("xb") as file:
            try:
                lock_in_home(home, file.fileno(), fcntl.LOCK_EX)
            except XferError:
                path.unlink()
                raise
            if path.exists():  # A sweep may have come between making it and locking it.
                yield file
                return


def read(home: bytes, name: str) -> Iterator[bytes]:
    with open(os.path.join(home, b"jobs", os.fsencode(name)), "rb") as file:
        yield from msgpack.Unpacker(file, read_size=_READ_BYTES)


def sweep(home: Path) -> None:
    """Remove the lists that no command holds and no job needs."""
    with suppress(OSError):
        for path in (home / "jobs").glob("*.list"):
            with suppress(OSError), path.open("rb+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                jobs = path.parent.glob("*.job")
                if not any(path.name.encode() in job.read_bytes() for job in jobs):
                    path.unlink()


def _key(name: bytes) -> bytes:
    path = os.path.normpath(name.lstrip(b"/"))
    if not name or b"\0" in name or (path + b"/").startswith(b"../"):
        raise UsageError(f"the listed name {show(name)} is not inside the directory to send.")
    if path == b".":
        return b""
    return path.replace(b"/", b"\0") + b"\0" * name.endswith((b"/", b"/."))


def _sorted(keys: Iterator[bytes], directory: Path) -> Iterator[bytes]:
    sorter = ExternalSorter(directory)
    for key in keys:
        sorter.add(key)
        sorter.spill()
    return (key for key, _ in groupby(sorter))
