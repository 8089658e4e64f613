"""Make stdout and stderr safe to use when they are closed, full, stalled or non-blocking.

A message that cannot be written to stderr is dropped, and the work continues. A failed write to
stdout raises `OutputLost`, and the command's exit status is then never 0.
"""

import io
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_PATIENCE_S = 1.0


class OutputLost(OSError):
    """A write to stdout failed. This has no errno, because click exits when it sees EPIPE."""


class _Output(io.FileIO):
    def __init__(self, fd: int, raises: bool) -> None:
        super().__init__(fd, "w", closefd=False)
        self._raises = raises
        self.failure: OSError | None = None

    def write(self, data: "ReadableBuffer") -> int:
        """Write all the data, because the text stream that calls this ignores a short count."""
        rest = whole = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.fileno(), rest) :]
            except BlockingIOError:  # Another process has made the descriptor non-blocking.
                import select

                select.select([], [self], [])
            except OSError as error:
                self.failure = error
                if self._raises:
                    raise OutputLost(error.strerror) from None
                break
        return whole.nbytes


class StandardStreams:
    """Replaces `sys.stdout` and `sys.stderr` for the rest of the process."""

    def __init__(self) -> None:
        if None in (sys.stdin, sys.stdout, sys.stderr):
            from xfer.runtime.child_python import open_closed_streams

            open_closed_streams()
        self._stdout = _Output(1, raises=True)
        sys.stdout = _text_stream(self._stdout, sys.stdout)
        sys.stderr = _text_stream(_Output(2, raises=False), sys.stderr)

    def finish(self) -> OSError | None:
        """Flush both streams, and return the error if some of stdout was lost."""
        with suppress(OutputLost):
            sys.stdout.flush()
        sys.stderr.flush()
        return self._stdout.failure


class StderrProbe:
    """Tells whether stderr can take a message, so that a stalled reader cannot stall a node."""

    def __init__(self) -> None:
        self._patience_s = _PATIENCE_S

    def has_room(self) -> bool:
        """Whether stderr is writable. Wait a moment for it, unless the last wait timed out."""
        import select

        has_room = bool(select.select([], [2], [], self._patience_s)[1])
        self._patience_s = _PATIENCE_S if has_room else 0.0
        return has_room


def _text_stream(output: _Output, original: TextIO) -> TextIO:
    # A `BufferedWriter` in between would repeat a line if Ctrl-C came just after it was written.
    return io.TextIOWrapper(output, original.encoding, "backslashreplace", line_buffering=True)
