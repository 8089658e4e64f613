"""All that the API and the commands ask of a catalog, and all that a catalog asks of storage.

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

Row = list[Any]  # Of `Value`.
PAGE_ROWS = 1000


class File(Struct, frozen=True, array_like=True):
    segment: str
    name: str  # In its slot. One path component, and unique in its record.
    source: bytes  # Absolute. It is copied, and left as it is.


class Batch(Struct):
    """New records, by column. The values are already checked, and named as the series spells it."""

    series: str
    count: int
    keywords: dict[str, list[Any]] = {}  # One that is left out takes its default.
    links: dict[str, list[str | None]] = {}  # Record sets.
    files: list[list[File]] = []  # Of each record, or empty if none has any.

    def column(self, key: Keyword) -> list[Any]:
        return self.keywords.get(key.name) or [key.default] * self.count


class Query(Struct, frozen=True):
    """A row holds `keywords`, then `segments`, then `links`.

    `*recnum*` and `*sunum*` serve as keywords. A segment is a place such as
    `D7/S00000/image.fits`, a link is a record set such as `obs.dark[:#3]`, and either may be None.
    """

    records: str
    keywords: tuple[str, ...] = ()
    segments: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    n: int | None = None


class OpenUnit(Struct):
    sunum: int
    series: str
    open_for: str  # "reading" or "creation".
    used: int | None = None  # Slots.
    slots: int | None = None


class Transaction(Protocol):
    def create(self, series: Series) -> None: ...

    def names(self) -> list[str]: ...

    def describe(self, name: str) -> Series: ...

    def insert(self, batch: Batch) -> list[int]:
        """Returns the record numbers."""

    def select(self, query: Query) -> Iterator[list[Row]]:
        """Pages of rows. Other calls may be made between two pages, and do not change them."""

    def locate(self, places: list[str], fetch: bool) -> list[bytes | None]:
        """Their paths. With `fetch` the units are opened for reading, else None is offline."""

    def mark(self, token: str) -> bool:
        """Note that a piece of work is done once this commits. False if it was done before."""


class Source(Protocol):
    """A database, or a pipeline session."""

    def begin(self, write: bool) -> AbstractContextManager[Transaction]:
        """It commits at the end of the block, unless that raises."""

    def close(self) -> None: ...


class Files(Protocol):
    """The files of one transaction. `Database` makes one, from its connection, on first need."""

    def place(self, series: Series, files: list[list[File]]) -> list[tuple[int, int]]:
        """Copy each new record's files to a free slot. Returns each unit's number, and the slot."""

    def locate(self, places: list[str], fetch: bool) -> list[bytes | None]: ...

    def prepare(self) -> None:
        """Just before the commit: make the files durable. To raise is to roll back."""

    def finish(self, committed: bool | None) -> None:
        """After the transaction's end. None if the commit itself failed, and so is in doubt."""


def place_of(sunum: int, slot: int, name: str) -> str:
    return f"D{sunum}/S{slot:05}/{name}"


def add_file(files: list[File], segment: str, source: bytes) -> None:
    """It keeps its name, unless another file of the record has that."""
    name = os.path.basename(source).decode(errors="replace")
    while any(name.lower() == file.name.lower() for file in files):
        name = f"{segment}.{name}"
    files.append(File(segment, name, source))
