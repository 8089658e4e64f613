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


EXPECTED = (OSError, XferError, BusError)


def bare(error: E) -> E:
    """For an error that is kept. Its frames would keep buffers and deleted files in being."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def cause(error: BaseException) -> str:
    """In the operating system's words, if it has any."""
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def show(path: bytes | str | os.PathLike[str]) -> str:
    """A path as it stands in messages: quoted as in the log, so that it stays text."""
    return quote(os.fsencode(path))
