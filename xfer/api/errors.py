"""What the API raises: always a kind of `XferError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from bus.errors import BusError
from xfer.api.results import FetchResult, Result
from xfer.base.errors import XferError, cause, show


class SendFailed(XferError):
    """Something was not sent. All else was, and `result` names each problem."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return _summary(*self.result.problems)


class Cancelled(SendFailed):
    def __str__(self) -> str:
        return "the send was cancelled. Nothing is lost, and sending again resumes."


class FetchFailed(XferError):
    """Something was not fetched. `result` names each problem."""

    def __init__(self, result: FetchResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return _summary(*self.result.problems)


def _summary(first: str, *others: str) -> str:
    return f"{first} (and {len(others):,} more)" if others else first


@contextmanager
def as_xfer_errors() -> Iterator[None]:
    """Around our own work only. What a caller's block or generator raises must stay as it is."""
    try:
        yield
    except (OSError, BusError) as error:
        file = getattr(error, "filename", None)
        where = f"{show(file)}: " if isinstance(file, str | bytes) else ""
        raise XferError(where + cause(error)) from error
