"""The errors that an operator can act on, and helpers to word them. Bugs keep their tracebacks."""

import os
from typing import TypeVar

from bus.errors import BusError
from bus.log_lines import quote

E = TypeVar("E", bound=BaseException)


class XferError(Exception):
    """A failure that an operator can act on. Its message gives the cause, then the next step."""


class UsageError(XferError):
    """The request itself is wrong, so it would fail whatever the state of disks and links."""


class BadConfig(UsageError):
    """`xfer.toml` has mistakes. `mistakes` has one message for each."""

    def __init__(self, mistakes: list[str]) -> None:
        super().__init__(mistakes[0])
        self.mistakes = mistakes


class DamagedPacket(XferError):
    """The bytes are not a whole, correctly signed packet."""


class Unexpected(XferError):
    """Wraps a bug in xfer, so that only one piece of work fails. It says where the bug is."""

    def __init__(self, error: Exception) -> None:
        from traceback import walk_tb

        frames = walk_tb(error.__traceback__)
        places = [f"{frame.f_globals.get('__name__')}:{line}" for frame, line in frames]
        self.place = " < ".join(reversed(places[-3:]))
        text = f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ")
        super().__init__(f"unexpected {text} (a bug in xfer, at {self.place})")


class Fatal(BaseException):
    """The node's state can no longer be trusted, so no handler may keep the node running."""


EXPECTED = (OSError, XferError, BusError)


def as_expected(error: Exception) -> Exception:
    return error if isinstance(error, EXPECTED) else Unexpected(error)


def bare(error: E) -> E:
    """Strip the traceback from an error that will be stored.

    Its frames would otherwise keep buffers allocated and deleted files open.
    """
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def cause(error: BaseException) -> str:
    """Return the operating system's message for the error, or else the error's own text."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def explain(error: BaseException) -> str:
    """Return the error's cause, preceded by the file's name if the error has one."""
    file = getattr(error, "filename", None)
    return f"{show(file)}: {cause(error)}" if isinstance(file, str | bytes) else cause(error)


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def show(path: bytes | str | os.PathLike[str]) -> str:
    """Format a path for a message. It is quoted as in the log, so any bytes are printable."""
    return quote(os.fsencode(path))


def excerpt(text: bytes | str) -> str:
    """Quote the start of some untrusted text, for use in a message."""
    raw = text[:200].encode() if isinstance(text, str) else text[:200]
    return show(raw) + "..." * (len(text) > 200)
