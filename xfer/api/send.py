"""`xfer.send` and the `Transfer` that it returns.

Each send has one thread in the calling program. The node that does the work is another process.
"""

import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

from xfer.api import arguments
from xfer.api.arguments import AnyPath, AnyPaths, AnyTexts
from xfer.api.node_lease import NodeLease

if TYPE_CHECKING:
    from xfer.api.prepared_send import PreparedSend
    from xfer.api.results import Progress, Result
    from xfer.base.actions import OnReport
    from xfer.config.home import Home
    from xfer.origin.inputs.send.job_and_tally import SendTally
    from xfer.runtime.control.requests import SendRequest

_PROGRESS_EVERY_S = 0.1


class Options(TypedDict, total=False):
    """The options of `xfer.send`, named as in `xfer send`. docs/python.md has the differences."""

    move: bool
    assume_closed_after: float
    into: AnyPath
    atomic: bool
    checksum: bool
    dry_run: bool
    timeout: float
    digest: str
    rules: AnyTexts
    exclude: AnyTexts
    files_from: Iterable[AnyPath] | None
    recursive: bool
    bwlimit: str | float
    rsh: str
    xfer_path: str


def send(
    paths: AnyPaths, to: AnyTexts, *, home: AnyPath | None = None, **options: Unpack[Options]
) -> "Transfer":
    """Start to send files and directories, as `xfer send` does, and return without waiting.

    `paths` and `to` each take one value or several. A sink is an invitation, an ssh URL or a peer's
    name. Raises `UsageError` for a wrong argument. The send ends with the program, so call `wait`
    on the result, or use it in a `with` block.
    """
    path = arguments.home_path(home)
    with ExitStack() as stack:
        # Take the lease first, so that the node starts while the imports below load.
        lease = stack.enter_context(closing(NodeLease(path)))
        from xfer.api.errors import as_xfer_errors
        from xfer.api.prepared_send import PreparedSend

        with as_xfer_errors():
            prepared = stack.enter_context(closing(PreparedSend(paths, to, path, **options)))
        transfer = Transfer(prepared, _Driver(path, lease))
        stack.pop_all()
    return transfer


class Transfer:
    """A send in progress. Any thread may use it.

    As a context manager, it waits for the send at the end of the block, or cancels the send if the
    block raises.
    """

    def __init__(self, send: "PreparedSend", driver: "_Driver") -> None:
        from xfer.api.results import Progress

        self.progress = Progress()  # The latest progress, replaced several times a second.
        self._driver = driver
        self._outcome: Result | BaseException | None = None
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(send,), name="xfer", daemon=True)
        self._thread.start()

    def done(self) -> bool:
        """Whether the send has ended, successfully or not."""
        return self._is_over.is_set()

    def wait(
        self,
        timeout: float | None = None,
        on_progress: Callable[["Progress"], object] | None = None,
    ) -> "Result":
        """Return the result once every receipt is in.

        Raises `SendFailed` if anything was not sent, `Cancelled` after `cancel`, or another
        `XferError`. After `timeout` seconds it raises `TimeoutError`, and the send continues.
        `on_progress` is called in the waiting thread, ten times a second and at the end.
        """
        from xfer.api.errors import Cancelled, SendFailed

        deadline_s = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self._is_over.wait(min(deadline_s - time.monotonic(), _PROGRESS_EVERY_S)):
            if on_progress:
                on_progress(self.progress)
            if time.monotonic() >= deadline_s:
                raise TimeoutError(f"the send is not done after {timeout} s, and goes on")
        self._thread.join()
        assert self._outcome is not None
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        if on_progress:
            on_progress(self.progress)
        if not self._outcome.ok:
            raise (Cancelled if self._outcome.interrupted else SendFailed)(self._outcome)
        return self._outcome

    def cancel(self) -> None:
        """Stop the send if it is still running, and wait for it to end. Sending again resumes."""
        self._driver.cancel()
        self._thread.join()

    def __enter__(self) -> "Transfer":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None and not self._driver.is_cancelled():
                self.wait()
        finally:
            self.cancel()

    def _run(self, send: "PreparedSend") -> None:
        from xfer.api.errors import as_xfer_errors

        try:
            with closing(self._driver.lease), as_xfer_errors():
                self._outcome = self.progress = send.run(self._driver, lambda _: None, self._note)
        except BaseException as error:
            self._outcome = error
        self._is_over.set()

    def _note(self, progress: "Progress") -> None:
        self.progress = progress


class _Driver:
    """The API's SendDriver, which reaches the node through a NodeLease."""

    def __init__(self, home: Path, lease: NodeLease) -> None:
        self._home, self.lease = home, lease
        self._cancelled = threading.Event()
        self._connection: socket.socket | None = None
        self._lock = threading.Lock()

    def home(self) -> "Home":
        from xfer.config.home import Home

        return Home(self._home)

    def perform(
        self, request: "SendRequest", on_report: "OnReport", on_tally: Callable[["SendTally"], None]
    ) -> tuple["SendTally | None", bool]:
        from xfer.base.errors import EXPECTED
        from xfer.origin.inputs.send.job_and_tally import SendTally
        from xfer.runtime.control import client

        last = None

        def note(tally: SendTally) -> None:
            nonlocal last
            on_tally(last := tally)

        while not (connection := self.lease.connect()):
            if self._cancelled.wait(0.05):
                return None, True
        # `follow` closes its socket. `cancel` uses this duplicate, so that it cannot shut down an
        # unrelated socket that has reused the descriptor's number.
        self._connection = connection.dup()
        try:
            if not self.is_cancelled():
                return client.follow(connection, request, SendTally, on_report, note), False
        except EXPECTED:
            if not self.is_cancelled():
                raise
        finally:
            connection.close()
            with self._lock:
                self._connection.close()
        return last, True

    def cancel(self) -> None:
        """Shut down the connection, which makes the node abandon the send."""
        self._cancelled.set()
        with self._lock, suppress(OSError):
            if self._connection:
                self._connection.shutdown(socket.SHUT_RDWR)

    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()
