"""Failures that an operator can act on. Our own bugs keep their tracebacks."""

import os
from typing import TypeVar

from bus.errors import BusError
from bus.lines import quote

E = TypeVar("E", bound=BaseException)


class XferError(Exception):
    """The message gives the cause, then the next step."""


class UsageError(XferError):
    """What was asked for cannot be right, whatever the state of disks and links."""


class BadConfig(UsageError):
    def __init__(self, mistakes: list[str]) -> None:
        super().__init__(mistakes[0])
        self.mistakes = mistakes


class DamagedPacket(XferError):
    """Bytes that are not a whole, signed packet."""


class Unexpected(XferError):
    """Stands for a bug of ours in a piece of work that can fail alone. It says where the bug is."""

    def __init__(self, error: Exception) -> None:
        from traceback import walk_tb

        places = [
            f"{frame.f_globals.get('__name__')}:{line}"
            for frame, line in walk_tb(error.__traceback__)
        ]
        self.place = " < ".join(reversed(places[-3:]))
        text = f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ")
        super().__init__(f"unexpected {text} (a bug in xfer, at {self.place})")


class Fatal(BaseException):
    """The node's state can no longer be trusted, so no handler may keep the node running."""


EXPECTED = (OSError, XferError, BusError)


def as_expected(error: Exception) -> Exception:
    return error if isinstance(error, EXPECTED) else Unexpected(error)


def bare(error: E) -> E:
    """For an error that is kept. Its frames would keep buffers and deleted files in being."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def cause(error: BaseException) -> str:
    """In the operating system's words, if it has any."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def explain(error: BaseException) -> str:
    """The cause, after the file's name if the error has one."""
    file = getattr(error, "filename", None)
    return f"{show(file)}: {cause(error)}" if isinstance(file, str | bytes) else cause(error)


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def show(path: bytes | str | os.PathLike[str]) -> str:
    """A path as it stands in messages: quoted as in the log, so that it stays text."""
    return quote(os.fsencode(path))
