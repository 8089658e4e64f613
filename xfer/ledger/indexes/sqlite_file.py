"""The SQLite file under each index: opening, locking and migrating it, and explaining its errors.

A damaged file in `index/` is deleted and built again. A twin in `log/.kept/` holds what pruned
streams said and cannot be rebuilt, so it is never deleted, and its tables are a permanent format.
"""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar

from xfer.base.errors import XferError, show
from xfer.fs import durable
from xfer.ledger.log.log_files import KEPT

# Before version 3.32, SQLite takes at most 999 values in one statement.
_ROWS_AT_ONCE = 190  # Each has up to five values.
_KEYS_AT_ONCE = 500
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


class SqliteFile:
    """Owns one connection, which is opened on first use and which any thread may use.

    A subclass uses the connection only inside `_using` or `_transaction`. Both hold the lock, so
    nothing inside them may touch a user's file system, which can hang.
    """

    SCHEMA: ClassVar[str]  # Creates whichever tables of the present version are missing.
    VERSION: ClassVar[int]  # When you raise it, extend `_migrate` and docs/formats.md.
    FUNCTIONS: ClassVar[Mapping[str, Callable[..., Any]]] = {}  # For its statements to call.
    IS_SHARED: ClassVar[bool] = False  # Whether commands open the file while the node runs.
    IS_SYNCED: ClassVar[bool] = False  # Whether each commit is durable. A twin's always is.

    def __init__(self, file: Path | None) -> None:
        """With no file, nothing is remembered past this process."""
        self._file, self._lock = file, threading.RLock()
        self._is_twin = file is not None and file.parent.name == KEPT
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def ask(self, query: str, *values: object) -> list[Any]:
        """All the rows of a query."""
        with self._using() as db:
            return db.execute(query, values).fetchall()

    def is_outdated(self) -> bool:
        """Whether using the file would convert it, so that an earlier release could not."""
        if self._file and self._file.exists():
            with suppress(sqlite3.Error), closing(sqlite3.connect(self._file)) as db:
                return user_version(db) < self.VERSION
        return False

    def _migrate(self, db: sqlite3.Connection, version: int) -> None:
        """Convert the tables of that version to the next, within the caller's transaction."""
        raise NotImplementedError

    @property
    def _db(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = self._open()
        return self._connection

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained():
            yield self._db

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._using() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def _value(self, query: str, *values: object) -> Any:
        """The first column of a query's first row, or None. Call this inside `_using`."""
        row = self._db.execute(query, values).fetchone()
        return row[0] if row else None

    def _select_among(self, query: str, keys: Sequence[bytes | str]) -> list[Any]:
        """Run a query in which `{}` stands for any number of keys."""
        rows: list[Any] = []
        with self._using() as db:
            for start in range(0, len(keys), _KEYS_AT_ONCE):
                part = keys[start : start + _KEYS_AT_ONCE]
                rows += db.execute(query.format(",".join("?" * len(part))), part)
        return rows

    def _select_under(self, query: str, directory: bytes) -> Iterator[Any]:
        """Run a query for the sources below a directory. The lock is free while a row is yielded.

        The query's first column is `source`, and its last clause is WHERE.
        """
        query += f" AND source > ? AND source < ? ORDER BY source LIMIT {_KEYS_AT_ONCE}"
        after, above_all = directory + b"/", directory + b"0"  # "0" follows "/" in ASCII.
        while rows := self.ask(query, after, above_all):
            yield from rows
            after = rows[-1][0]

    def _copy_from(self, twin: "SqliteFile", tables: Sequence[str]) -> None:
        """Make these tables equal to the twin's, within the caller's transaction."""
        with closing(twin), twin._using() as source:
            for table in tables:
                rows = source.execute(f"SELECT * FROM {table}")
                self._db.execute(f"DELETE FROM {table}")
                marks = ",".join("?" * len(rows.description))
                self._db.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)

    def _sync_directories(self) -> None:
        """Make a twin's name durable. SQLite syncs only the content of its file."""
        assert self._file is not None
        durable.sync_path(self._file.parent)
        durable.sync_path(self._file.parent.parent)

    def _open(self) -> sqlite3.Connection:
        check_library()
        file = self._file
        if file:
            file.parent.mkdir(exist_ok=True)
        try:
            return self._connect()
        except sqlite3.DatabaseError as error:
            is_damaged = not isinstance(error, sqlite3.OperationalError)
            if file is None or self._is_twin or not is_damaged:
                raise
            for part in file.parent.glob(f"{file.name}*"):
                part.unlink()
            return self._connect()

    def _connect(self) -> sqlite3.Connection:
        wait_s = 60 if self.IS_SHARED else 5
        db = sqlite3.connect(self._file or ":memory:", timeout=wait_s, check_same_thread=False)
        try:
            if self._is_twin or not self.IS_SHARED:
                db.execute("PRAGMA locking_mode = EXCLUSIVE")
            db.execute("PRAGMA journal_mode = WAL")
            is_synced = self._is_twin or self.IS_SYNCED
            db.execute(f"PRAGMA synchronous = {'FULL' if is_synced else 'NORMAL'}")
            for name, function in self.FUNCTIONS.items():
                db.create_function(name, -1, function)
            if user_version(db) != self.VERSION:
                self._upgrade(db)
            db.executescript(self.SCHEMA)
        except BaseException:
            db.close()
            raise
        return db

    def _upgrade(self, db: sqlite3.Connection) -> None:
        """One transaction covers all the steps, so a kill leaves the old version or the new."""
        with db:
            db.execute("BEGIN IMMEDIATE")
            found = max(user_version(db), 1)  # Files of version 1 may carry no number.
            if found > self.VERSION:
                raise XferError(
                    f"{self._name()} was written by a later release of xfer: its schema has "
                    f"version {found}, and this release reads up to {self.VERSION}. "
                    "Keep the file, and upgrade xfer."
                )
            if db.execute("SELECT 1 FROM sqlite_master").fetchall():
                for version in range(found, self.VERSION):
                    self._migrate(db, version)
            db.execute(f"PRAGMA user_version = {self.VERSION}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            text = f"cannot use {self._name()}: {error}"
            if "syntax error" in str(error):  # A newer SQLite may have written the file's triggers.
                fix = "Keep the file, and install xfer with a Python that has a newer SQLite"
                raise XferError(f"SQLite {sqlite3.sqlite_version} {text}. {fix}.") from None
            fix = "stop the node and delete it; it is then rebuilt"
            if self._is_twin:
                fix = "restore it from a backup, or delete it to forget what the pruned log said"
            raise XferError(f"{text}. If it is damaged, {fix}.") from None

    def _name(self) -> str:
        return show(self._file or "the index")


def user_version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def insert_many(
    database: sqlite3.Connection, statement: str, rows: Iterator[Sequence[object]], *first: object
) -> None:
    """Run a statement in which `{}` stands for the rows, and `first` fills the `?` before that.

    `executemany` is slower, because it gives up the interpreter lock for each row.
    """
    while part := list(islice(rows, _ROWS_AT_ONCE)):
        marks = ",".join([f"({','.join('?' * len(part[0]))})"] * len(part))
        database.execute(statement.format(f"VALUES {marks}"), [*first, *chain.from_iterable(part)])
