"""An SQLite file that only makes look-ups fast. If it is damaged, it is made anew.

Each has a twin in `log/.kept/` that stands for the pruned streams, and from which it is begun.
A twin cannot be rebuilt, so a change of its name or tables must convert the old one.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import chain, islice
from pathlib import Path

from xfer.base.errors import XferError, show
from xfer.fs import durable
from xfer.ledger.log.log_files import KEPT

_ROWS_AT_ONCE = 190  # Of five values. Before 3.32, SQLite takes 999 in one statement.
_OLDEST_SQLITE = (3, 24)  # The first that has ON CONFLICT DO UPDATE.


@cache
def check_library() -> None:
    """Refuse an SQLite that cannot run our statements, whose errors would look like damage."""
    problem = ""
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        problem = "is too old"
    else:
        with closing(sqlite3.Connection(":memory:")) as database:
            try:
                database.execute("SELECT * FROM json_each('[]')")
            except sqlite3.OperationalError:
                problem = "was built without JSON"
    if problem:
        raise XferError(
            f"this Python's SQLite {sqlite3.sqlite_version} {problem}. Install xfer with a Python "
            f"that has SQLite {'.'.join(map(str, _OLDEST_SQLITE))} or later, with JSON."
        )


def connect(
    file: Path | None, schema: str, synchronous: str, is_shared: bool = False
) -> sqlite3.Connection:
    """With no file, nothing is remembered past this process."""

    def attempt() -> sqlite3.Connection:
        database = sqlite3.connect(file or ":memory:", check_same_thread=False)
        if not is_shared:  # Only the process that holds the home's lock comes here.
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"PRAGMA synchronous = {synchronous}")
        database.executescript(schema)
        return database

    check_library()
    with explained(file):
        if file:
            file.parent.mkdir(exist_ok=True)
        try:
            return attempt()
        except sqlite3.DatabaseError as error:
            if file is None or _is_kept(file) or isinstance(error, sqlite3.OperationalError):
                raise
            for part in file.parent.glob(f"{file.name}*"):
                part.unlink()
            return attempt()


def copy(kept: Path, database: sqlite3.Connection, *tables: str) -> None:
    """Make the tables equal to the twin's, within the caller's transaction."""
    with explained(kept), closing(connect(kept, "", "FULL")) as twin:
        present = {name for (name,) in twin.execute("SELECT name FROM sqlite_master")}
        for table in (table for table in tables if table in present):
            rows = twin.execute(f"SELECT * FROM {table}")
            database.execute(f"DELETE FROM {table}")
            marks = ",".join("?" * len(rows.description))
            database.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)


def insert_many(
    database: sqlite3.Connection, statement: str, rows: Iterator[Sequence[object]], *first: object
) -> None:
    """`{}` stands for the rows. `executemany` would give up the interpreter lock for each."""
    while part := list(islice(rows, _ROWS_AT_ONCE)):
        marks = ",".join([f"({','.join('?' * len(part[0]))})"] * len(part))
        database.execute(statement.format(f"VALUES {marks}"), [*first, *chain.from_iterable(part)])


def sync_names(kept: Path) -> None:
    """SQLite syncs a file's content, but not the way to it."""
    durable.sync_path(kept.parent)
    durable.sync_path(kept.parent.parent)


@contextmanager
def explained(file: Path | None) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if "syntax error" in str(error):  # A newer SQLite may have written the file's triggers.
            raise XferError(
                f"SQLite {sqlite3.sqlite_version} cannot use {show(file or 'the index')}: {error}. "
                "Keep the file, and install xfer with a Python that has a newer SQLite."
            ) from None
        fix = "stop the node and delete it; it is then rebuilt"
        if file and _is_kept(file):
            fix = "restore it from a backup, or delete it to forget what the pruned log said"
        raise XferError(
            f"cannot use {show(file or 'the index')}: {error}. If it is damaged, {fix}."
        ) from None


def _is_kept(file: Path) -> bool:
    return file.parent.name == KEPT
