"""The interfaces between the catalog's API, its database and its storage.

Every argument and result of a `Transaction` is plain data that msgspec can encode, so that a
pipeline session can carry it over a socket. A call that raises `XferError` has changed no record,
and leaves the transaction usable.
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from msgspec import Struct

from xfer.catalog.language.model import Keyword, Series

Row = list[Any]  # Each cell is a `Value`.
PAGE_ROWS = 1000


class SegmentFile(Struct, frozen=True, array_like=True):
    """A file to store as one segment of a new record."""

    segment: str
    name: str  # The file's name in its slot: one path component, unique within the record.
    source: bytes  # The absolute path to copy from. That file is left as it is.


class RecordBatch(Struct):
    """New records, by column. The values are checked, and names are spelled as in the series."""

    series: str
    count: int
    keywords: dict[str, list[Any]] = {}  # A keyword that is left out takes its default.
    links: dict[str, list[str | None]] = {}  # Each target is a record set.
    files: list[list[SegmentFile]] = []  # A list for each record, or empty if no record has files.

    def column(self, key: Keyword) -> list[Any]:
        return self.keywords.get(key.name) or [key.default] * self.count


class Query(Struct, frozen=True):
    """What to read of a record set. Each row holds `keywords`, then `segments`, then `links`.

    `*recnum*` and `*sunum*` serve as keywords. A segment's cell is a place (a path within the
    storage) such as `D7/S00000/image.fits`. A link's cell is a record set such as `obs.dark[:#3]`.
    Either may be None.
    """

    records: str
    keywords: tuple[str, ...] = ()
    segments: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    # Keep only the first n records, or the last if n is negative.
    n: int | None = None


class OpenUnit(Struct):
    """A storage unit that a session has open. A sunum is a storage unit's number."""

    sunum: int
    series: str
    open_for: str  # "reading" or "creation".
    used: int | None = None  # How many of the slots are filled.
    slots: int | None = None


class Transaction(Protocol):
    """Everything that the API and the commands can ask of a catalog."""

    def create(self, series: Series) -> None: ...

    def names(self) -> list[str]: ...

    def describe(self, name: str) -> Series: ...

    def insert(self, batch: RecordBatch) -> list[int]:
        """Add the records, and return their record numbers."""

    def select(self, query: Query) -> Iterator[list[Row]]:
        """Return pages of rows. Calls that are made between two pages do not change the result."""

    def locate(self, places: list[str], fetch: bool) -> list[bytes | None]:
        """Return the path of each place, or None if its unit is offline.

        With `fetch`, the units are fetched back if necessary, and are held open for reading.
        """

    def mark(self, token: str) -> bool:
        """Record that a piece of work is done once this commits. Return False if it was already."""


class Source(Protocol):
    """Where transactions come from: a database, or the master of a pipeline session."""

    def begin(self, write: bool) -> AbstractContextManager[Transaction]:
        """Start a transaction, which commits at the end of the block unless the block raises."""

    def close(self) -> None: ...


class TransactionFiles(Protocol):
    """The storage side of one transaction. It touches no file until it is given work."""

    def place(self, series: Series, files: list[list[SegmentFile]]) -> list[tuple[int, int]]:
        """Copy each new record's files to a free slot. Return each record's sunum and slot."""

    def locate(self, places: list[str], fetch: bool) -> list[bytes | None]: ...

    def prepare(self) -> None:
        """Make the new files durable, just before the commit. An error rolls back."""

    def finish(self, committed: bool | None) -> None:
        """Clean up after the transaction. `committed` is None if the outcome is unknown.

        That happens when the COMMIT statement itself fails.
        """


def place_of(sunum: int, slot: int, name: str) -> str:
    """Return a file's place, which is its path relative to the storage's root."""
    return f"D{sunum}/S{slot:05}/{name}"


def add_file(files: list[SegmentFile], segment: str, source: bytes) -> None:
    """Append a file. Its name is prefixed with the segment's if another in the list has it."""
    name = os.path.basename(source).decode(errors="replace")
    while any(name.lower() == file.name.lower() for file in files):
        name = f"{segment}.{name}"
    files.append(SegmentFile(segment, name, source))
