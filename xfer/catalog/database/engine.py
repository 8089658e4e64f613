"""Connect to SQLite or PostgreSQL, run transactions, and turn their errors into `XferError`.

Readers never wait. SQLite allows one writer at a time, so a second writer tells the user, and
waits.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import sqlalchemy as sql

from xfer.api.errors import as_xfer_errors
from xfer.base.errors import UsageError, XferError, show
from xfer.catalog.database import schema
from xfer.catalog.database.transaction import SqlTransaction
from xfer.catalog.interfaces import TransactionFiles
from xfer.fs import durable
from xfer.ledger.indexes.sqlite_file import check_library

_SET_UP_LOCK = 0x78666572  # Any number that other users of the database are unlikely to choose.
# The pool has no limit, because each query that is still streaming holds a connection.
_POOL = {"max_overflow": -1, "hide_parameters": True}


class Database:
    """The connection pool of one catalog, whose tables are created on first use."""

    def __init__(self, where: str | Path, tell: Callable[[str], None]) -> None:
        """`where` is a PostgreSQL URL or an SQLite file. `tell` shows the operator a message."""
        self.tell = tell
        self._known: dict[str, schema.SeriesTable] = {}
        self._secrets: list[str] = []
        self.is_sqlite = isinstance(where, Path)
        self.engine = self._sqlite(where) if isinstance(where, Path) else self._postgresql(where)
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def transaction(
        self, write: bool, make_files: Callable[[sql.Connection], TransactionFiles]
    ) -> Iterator[SqlTransaction]:
        """Run a transaction, and commit its files together with its records.

        Errors from the block are not translated, since they may come from the caller's own
        database.
        """
        with self._begun(write) as connection:
            if write and self.is_sqlite:
                sql.event.listen(connection, "before_cursor_execute", self._require_intact)
            files = make_files(connection)
            transaction = SqlTransaction(
                connection, write, known=self._known, files=files, plain_errors=self.plain_errors
            )
            committed: bool | None = False
            try:
                yield transaction
                with self.plain_errors(), as_xfer_errors():
                    if write:
                        # If the caller swallowed an error, PostgreSQL's COMMIT would roll back
                        # silently. A statement fails in that state, so run one first.
                        connection.exec_driver_sql("SELECT 1").close()
                    files.prepare()
                    committed = None
                    connection.commit()
                    committed = True
            finally:
                if not committed:
                    with suppress(sql.exc.DBAPIError):
                        connection.rollback()
                files.finish(committed)

    @contextmanager
    def connect(self, write: bool) -> Iterator[sql.Connection]:
        """Yield a connection in a transaction, which is rolled back unless the caller commits."""
        with self.plain_errors(), self._begun(write) as connection:
            yield connection

    def _begun(self, write: bool) -> sql.Connection:
        with self.plain_errors(), ExitStack() as stack:
            connection = stack.enter_context(self.engine.connect())
            if self.is_sqlite and write:
                self._wait_for_writer(connection, "BEGIN IMMEDIATE")
            elif self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            stack.pop_all()
            return connection

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        """Turn the database's errors into `XferError`, without statement, values or password."""
        try:
            yield
        except (sql.exc.DBAPIError, self.engine.dialect.loaded_dbapi.Error) as error:
            text = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            for secret in self._secrets:
                text = text.replace(secret, "***")
            raise XferError(f"the catalog {self.name} failed: {text}") from None
        except sql.exc.PendingRollbackError:
            raise XferError(f"the connection to the catalog {self.name} was lost.") from None

    def _require_intact(self, connection: sql.Connection, *_: object) -> None:
        """Raise if SQLite has rolled back by itself, as it may on a full disk.

        Each further statement would otherwise be committed on its own.
        """
        if not connection.connection.in_transaction:
            raise XferError(f"the catalog {self.name} has rolled back. Is its disk full?")

    def _sqlite(self, file: Path) -> sql.Engine:
        check_library()
        self.name = show(file)
        durable.make_directories(file.parent, 0o700)

        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(
                file, timeout=30, isolation_level=None, check_same_thread=False
            )
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute("PRAGMA fullfsync = ON")
            return connection

        return sql.create_engine("sqlite://", creator=connect, poolclass=sql.QueuePool, **_POOL)

    def _postgresql(self, text: str) -> sql.Engine:
        try:
            url = sql.make_url(text).set(drivername="postgresql+psycopg")
            parts = f"{url.username} {url.password} {url.host} {url.database}".lower()
            if text.count("@") > bool(url.username) or "password=" in parts:
                raise ValueError  # Part of the password would be shown in the catalog's name.
        except (sql.exc.ArgumentError, ValueError):
            raise UsageError(
                "the catalog's URL cannot be read. Write it like "
                "postgresql://USER:PASSWORD@HOST/NAME, with any other @ as %40 and / as %2F."
            ) from None
        secrets = [url.password, *url.normalized_query.get("password", ())]
        self._secrets = [form for each in secrets if each for form in (each, quote(each, safe=""))]
        shown = sql.URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        self.name = shown.render_as_string()
        url = url.set(query={"connect_timeout": "10", **url.query, "client_encoding": "utf8"})
        return sql.create_engine(
            url,
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            use_native_hstore=False,
            **_POOL,
        )

    def _wait_for_writer(self, connection: sql.Connection, statement: str) -> None:
        """Run a statement that needs SQLite's write lock, and wait for as long as that takes."""
        # Wait in short tries, because Python handles signals only between them.
        connection.exec_driver_sql("PRAGMA busy_timeout = 500")
        has_told = False
        while True:
            try:
                connection.exec_driver_sql(statement).close()
                break
            except sql.exc.OperationalError as error:
                if getattr(error.orig, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_BUSY:
                    raise
            if not has_told:
                self.tell(f"another writer has the catalog {self.name}. Waiting for it to end.")
                has_told = True
        connection.exec_driver_sql("PRAGMA busy_timeout = 30000")

    def _set_up(self) -> None:
        with self.plain_errors(), self.engine.connect() as connection:
            if self._is_set_up(connection):
                return
            if self.is_sqlite:
                self._wait_for_writer(connection, "PRAGMA journal_mode = WAL")
                self._wait_for_writer(connection, "BEGIN IMMEDIATE")
            elif connection.exec_driver_sql("SHOW server_encoding").scalar() != "UTF8":
                raise XferError(f"{self.name} cannot hold all text. Make it with ENCODING 'UTF8'.")
            else:
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SET_UP_LOCK)))
            if not self._is_set_up(connection):
                schema.METADATA.create_all(connection)
                connection.execute(schema.VERSIONS.insert().values(version=schema.VERSION))
                connection.commit()

    def _is_set_up(self, connection: sql.Connection) -> bool:
        if not sql.inspect(connection).has_table(schema.VERSIONS.name):
            return False
        version = connection.execute(sql.select(schema.VERSIONS)).scalar()
        if version != schema.VERSION:
            raise XferError(
                f"the catalog {self.name} has schema version {version}, and this xfer knows only "
                f"{schema.VERSION}. Upgrade xfer."
            )
        return True
