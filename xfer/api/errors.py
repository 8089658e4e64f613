"""The errors that the API raises. Each is a subclass of `XferError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from bus.errors import BusError
from xfer.api.results import FetchResult, Result
from xfer.base.errors import XferError, explain


class SendFailed(XferError):
    """Some files were not sent. The others were, and `result.problems` lists what went wrong."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return _summary(*self.result.problems)


class Cancelled(SendFailed):
    """The send was cancelled before it finished. Sending the same paths again resumes it."""

    def __str__(self) -> str:
        return "the send was cancelled. Nothing is lost, and sending again resumes."


class FetchFailed(XferError):
    """Some files were not fetched. `result.problems` lists what went wrong."""

    def __init__(self, result: FetchResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return _summary(*self.result.problems)


def _summary(first: str, *others: str) -> str:
    return f"{first} (and {len(others):,} more)" if others else first


@contextmanager
def as_xfer_errors() -> Iterator[None]:
    """Turn OSError and BusError into XferError.

    Wrap only xfer's own code in this. An error from the caller's code must reach the caller as it
    is.
    """
    try:
        yield
    except (OSError, BusError) as error:
        raise XferError(explain(error)) from error
