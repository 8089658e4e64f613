"""Keep an unexpected error in one shipment's work from ending the node."""

import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from xfer.actions import Action, Emit, Work
from xfer.errors import EXPECTED, XferError, bare

T = TypeVar("T")


class Unexpected(XferError):
    """An error that no code foresaw. Its message says where it was raised."""


def as_expected(error: Exception) -> Exception:
    """The error in a form that may be kept, logged and shown."""
    if isinstance(error, EXPECTED):
        return bare(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return Unexpected(f"unexpected {type(error).__name__} at {where}: {error}")


def containing(emit: Emit) -> Emit:
    """Through the result, any error of a worker goes to that work's `failed`."""

    def emit_contained(action: Action) -> None:
        if isinstance(action, Work) and action.failed:
            action.call = partial(_call, action.call)
        emit(action)

    return emit_contained


def _call(call: Callable[[], T]) -> T:
    try:
        return call()
    except Exception as error:
        raise as_expected(error) from None
