"""The master of a pipeline session, which holds the one transaction and serves it to the modules.

The master commits only if every process of every module has ended successfully, and no module left
a transaction block unfinished after writing in it.
"""

import itertools
import os
import signal
import socket
import subprocess
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from xfer.base.errors import EXPECTED, UsageError, XferError, cause
from xfer.catalog.database.transaction import SqlTransaction
from xfer.catalog.interfaces import Query, Row, Transaction
from xfer.catalog.sessions import calls, module_supervisor
from xfer.catalog.sessions.calls import Call, CallReply, RowPage, SessionState
from xfer.catalog.sessions.client import MasterGone, own_session
from xfer.catalog.storage.direct_access import LocalSource
from xfer.catalog.storage.open_units import OpenUnits
from xfer.config.home import Home
from xfer.fs import linux
from xfer.runtime import child_python
from xfer.runtime.control import client

_WRITES = ("create", "insert", "mark")
_HALF_DONE = "a module gave up a transaction in which it had written"


def run(home: Home, commands: Sequence[str], tell: Callable[[str], None]) -> None:
    """Run the modules, and commit. This takes over the process's signal handlers and children."""
    if own_session():
        raise UsageError("this is a module of a pipeline session already. Sessions do not nest.")
    with closing(LocalSource(home, None, tell)) as local, local.begin(True) as transaction:
        master = _Master(local, transaction)
        for number in module_supervisor.STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, master.on_signal)
        master.run(commands)
        if not master.failure:
            # Sync before the last check for failure. Syncing may take long, and a signal that comes
            # meanwhile must still roll back.
            with local.plain_errors():
                master.units.prepare()
        if master.failure:
            raise XferError(f"{master.failure}. The session is rolled back.")


class _Master:
    def __init__(self, local: LocalSource, transaction: SqlTransaction) -> None:
        self._local, self._sql = local, transaction
        assert isinstance(transaction.files, OpenUnits)
        self.units = transaction.files
        self.failure = ""
        self._to_supervisor, self._supervisors_end = socket.socketpair()
        self._transaction_lock = threading.Lock()  # Serialises the use of the transaction.
        self._is_over = False
        self._unfinished: set[str] = set()  # Ids of the open blocks that have written.
        self._cursors: dict[int, tuple[list[Row], Iterator[list[Row]]]] = {}
        self._serials = itertools.count(1)

    def run(self, commands: Sequence[str]) -> None:
        with self._listening() as file:
            linux.adopt_orphans()  # If the supervisor is killed, we inherit its modules.
            fd = self._supervisors_end.fileno()
            arguments = fd, file, self.units.drafts, *commands
            joined = {calls.VARIABLE: str(file), "XFER_HOME": str(self._local.home.path)}
            command = child_python.command(module_supervisor.__name__, *arguments)
            with self._supervisors_end:
                process = subprocess.Popen(command, pass_fds=[fd], env=os.environ | joined)
            if report := self._to_supervisor.recv(64):
                number, code = map(int, report.split())
                how = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
                self.fail(f"module {number}, {commands[number - 1][:200]!r}, {how}")
            if process.wait():
                self.fail("the process that runs the modules was killed")
                module_supervisor.end_children(set())
        with self._transaction_lock:
            self._is_over = True
            self._cursors.clear()
        if self._unfinished:
            self.fail(_HALF_DONE)

    def fail(self, reason: str) -> None:
        """Record the first failure, and have the supervisor stop the modules."""
        self.failure = self.failure or reason
        with suppress(OSError):
            self._to_supervisor.shutdown(socket.SHUT_WR)

    def on_signal(self, number: int, _: object) -> None:
        self.fail(f"stopped by {signal.Signals(number).name}")

    @contextmanager
    def _listening(self) -> Iterator[Path]:
        file = self._local.home.path / "control" / f"{calls.PREFIX}{self.units.session[:16]}"
        listener = socket.socket(socket.AF_UNIX)
        with client.address(self._local.home.path), calls.address(file) as address:
            listener.bind(address)  # `client.address` has made the directory private.
        listener.listen(socket.SOMAXCONN)

        def accept() -> None:
            try:
                while True:
                    _in_background(self._serve, listener.accept()[0])
            except (OSError, RuntimeError) as error:
                self.fail(f"the master cannot serve one more module: {cause(error)}")

        _in_background(accept)
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            while True:
                data = calls.receive(connection)
                try:
                    call = msgspec.msgpack.decode(data, type=Call)
                    reply = CallReply(calls.raw(self._answer(call)))
                except EXPECTED as error:
                    reply = CallReply(error=cause(error), is_usage=isinstance(error, UsageError))
                except Exception as error:  # The transaction's state is unknown after a bug.
                    traceback.print_exc()
                    self.fail(f"the master failed: {error}")
                    return
                calls.send(connection, reply)

    def _answer(self, call: Call) -> object:
        """Run a call: the method `_on_VERB` if there is one, or else the transaction's method."""
        own = getattr(self, f"_on_{call.verb}", None)
        declared = own or getattr(Transaction, call.verb)
        arguments = _decoder(getattr(declared, "__func__", declared)).decode(call.arguments)
        if call.verb == "abort":
            return self._on_abort(*arguments)
        if call.verb == "locate":
            # Hold the units online even without `fetch`, since the module may use the paths later.
            with self._transaction():
                offline = self.units.open_for_reading(*arguments)
            self.units.recall(offline)  # Without the lock, so that other modules can go on.
        with self._transaction():
            if call.verb == "end":
                if call.block in self._unfinished and not arguments[0]:
                    self.fail(_HALF_DONE)
                self._unfinished.discard(call.block)
            result = (own or getattr(self._sql, call.verb))(*arguments)
            if call.verb in _WRITES and result is not False:
                self._unfinished.add(call.block)
            return result

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._transaction_lock, self._local.plain_errors():
            if self.failure or self._is_over:
                raise MasterGone
            yield

    def _on_join(self, digest: str) -> bool:
        if digest != calls.digest_of(self._local.where):
            raise UsageError(
                f"this module's session is on the catalog {self._local.name}, and it can use no "
                "other. Leave its home and XFER_CATALOG as the session sets them."
            )
        return True

    def _on_end(self, is_whole: bool) -> bool:
        return is_whole

    def _on_abort(self, reason: str) -> bool:
        self.fail(f"a module asked to abort{f': {reason[:500]}' if reason else ''}".rstrip("."))
        return True

    def _on_state(self) -> SessionState:
        return SessionState(os.getpid(), self.units.table())

    def _on_select(self, query: Query) -> RowPage:
        pages = self._sql.select(query)
        return self._page(next(pages, None), pages)

    def _on_page(self, cursor: int) -> RowPage:
        return self._page(*self._cursors.pop(cursor))

    def _on_forget(self, cursor: int) -> bool:
        return self._cursors.pop(cursor, None) is not None

    def _page(self, page: list[Row] | None, rest: Iterator[list[Row]]) -> RowPage:
        """Build a reply. It reads one page ahead, so that a short result takes only one call."""
        if page is None or (following := next(rest, None)) is None:
            return RowPage(page)
        self._cursors[cursor := next(self._serials)] = following, rest
        return RowPage(page, cursor)


@cache
def _decoder(method: Callable[..., object]) -> "msgspec.msgpack.Decoder[Any]":
    """Return a decoder for the method's arguments, made from its type hints."""
    kinds = tuple(kind for name, kind in get_type_hints(method).items() if name != "return")
    return msgspec.msgpack.Decoder(tuple[kinds])  # type: ignore[valid-type]


def _in_background(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()
