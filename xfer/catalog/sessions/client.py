"""A module's end of a pipeline session: a `Source` that makes calls to the master.

A module that has lost its master fails. It never opens the database itself.
"""

import os
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from xfer.base.errors import UsageError, XferError
from xfer.catalog.interfaces import Query, RecordBatch, Row, Transaction
from xfer.catalog.language.model import Series
from xfer.catalog.sessions import calls
from xfer.catalog.sessions.calls import Call, CallReply, RowPage, SessionState

T = TypeVar("T")


class MasterGone(XferError):
    """The session has ended or failed, so its master takes no more calls."""

    def __init__(self) -> None:
        super().__init__(
            "this program's pipeline session is over, so it cannot use the catalog. "
            "Run the session again."
        )


def join(file: Path, where: str | Path) -> "MasterConnection":
    """Connect to the master, which refuses unless its catalog is the one at `where`."""
    master = MasterConnection(file)
    master.call("join", bool, calls.digest_of(where))
    return master


def own_session() -> Path | None:
    """Return the socket of the session that this program is a module of, if any."""
    return Path(text) if (text := os.environ.get(calls.VARIABLE)) else None


def abort(reason: str = "") -> None:
    """Roll back the pipeline session that this program is a module of, which ends the program."""
    if not (file := own_session()):
        raise UsageError("only a module of `xfer session` can abort it.")
    with closing(MasterConnection(file)) as master:
        master.call("abort", bool, reason)


def states(home: Path) -> Iterator[SessionState]:
    """Yield the state of this program's session, or else of every session in the home."""
    own = own_session()
    for file in [own] if own else sorted((home / "control").glob(f"{calls.PREFIX}*")):
        with closing(MasterConnection(file)) as master, suppress(*() if own else (MasterGone,)):
            yield master.call("state", SessionState)


class MasterConnection:
    """A pool of sockets to the master. Any thread may use it, and so may a forked child."""

    def __init__(self, file: Path) -> None:
        self._file = file
        # Idle sockets by process id, so that a forked child never uses its parent's.
        self._idle: defaultdict[int, list[socket.socket]] = defaultdict(list)
        self.known: dict[str, Series] = {}

    @contextmanager
    def begin(self, write: bool) -> Iterator[Transaction]:
        """Run a block of calls within the session's one transaction.

        Other modules' writes are interleaved with the block's, so it cannot be rolled back alone. A
        block that raises after it has written therefore fails the whole session.
        """
        block = os.urandom(8).hex() if write else ""
        try:
            yield _RemoteTransaction(self, block)
        except BaseException:
            if block:
                with suppress(XferError):
                    self.call("end", bool, False, block=block)
            raise
        if block:
            self.call("end", bool, True, block=block)

    def close(self) -> None:
        for connection in self._idle.pop(os.getpid(), ()):
            connection.close()

    def call(self, verb: str, result: type[T], *arguments: object, block: str = "") -> T:
        try:
            call = Call(verb, calls.raw(arguments), block)
        except (UnicodeError, OverflowError):
            raise UsageError("a text is not valid UTF-8, or a number is too large.") from None
        try:
            with self._connection() as connection:
                calls.send(connection, call)
                reply = msgspec.msgpack.decode(calls.receive(connection), type=CallReply)
        except (ConnectionError, FileNotFoundError):
            raise MasterGone from None
        if reply.error:
            raise (UsageError if reply.is_usage else XferError)(reply.error)
        return msgspec.msgpack.decode(reply.result, type=result)

    @contextmanager
    def _connection(self) -> Iterator[socket.socket]:
        idle = self._idle[os.getpid()]
        try:
            connection, is_new = idle.pop(), False
        except IndexError:
            connection, is_new = socket.socket(socket.AF_UNIX), True
        try:
            if is_new:
                # Override any default timeout that the program has set.
                connection.settimeout(None)
                with calls.address(self._file) as address:
                    connection.connect(address)
            yield connection
        except BaseException:  # A reply may still be on its way, so the socket cannot be reused.
            connection.close()
            raise
        idle.append(connection)


class _RemoteTransaction:
    """A `Transaction` that forwards each call to the master."""

    def __init__(self, master: MasterConnection, block: str) -> None:
        self._master, self._block = master, block

    def create(self, series: Series) -> None:
        self._call("create", type(None), series)

    def names(self) -> list[str]:
        return self._call("names", list[str])

    def describe(self, name: str) -> Series:
        if name not in self._master.known:
            self._master.known[name] = self._call("describe", Series, name)
        return self._master.known[name]

    def insert(self, batch: RecordBatch) -> list[int]:
        return self._call("insert", list[int], batch)

    def select(self, query: Query) -> Iterator[list[Row]]:
        return self._pages(self._call("select", RowPage, query))

    def locate(self, places: list[str], fetch: bool) -> list[bytes | None]:
        return self._call("locate", list[bytes | None], places, fetch)

    def mark(self, token: str) -> bool:
        return self._call("mark", bool, token)

    def _pages(self, page: RowPage) -> Iterator[list[Row]]:
        try:
            while page.rows is not None:
                yield page.rows
                page = self._call("page", RowPage, page.cursor) if page.cursor else RowPage()
        finally:
            if page.cursor:
                with suppress(XferError):
                    self._call("forget", bool, page.cursor)

    def _call(self, verb: str, result: type[T], *arguments: object) -> T:
        return self._master.call(verb, result, *arguments, block=self._block)
