"""How a send goes, and how it ended."""

from msgspec import Struct

from xfer.errors import XferError


class SinkProgress(Struct, frozen=True):
    sent_files: int  # Confirmed by its receipts.
    sent_bytes: int
    already_there: int
    wire_bytes: int
    given_up: bool
    done_bytes: int  # Sent, compared or found not to need either: for a progress bar.
    trouble: str


class Progress(Struct, frozen=True):
    files: int = 0  # Found so far. The scan runs only a little ahead of the transfer.
    bytes: int = 0
    deleted: int = 0
    skipped: int = 0
    sinks: dict[str, SinkProgress] = {}


class Result(Progress, frozen=True):
    seconds: float = 0.0
    interrupted: bool = False
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    would: tuple[str, ...] = ()  # What a dry run would do.

    @property
    def ok(self) -> bool:
        return not (self.problems or self.interrupted)


class SendFailed(XferError):
    """Something was not sent. All else was, and `result` names each problem."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        first, *others = self.result.problems
        return f"{first} (and {len(others):,} more)" if others else first


class Cancelled(SendFailed):
    def __str__(self) -> str:
        return "the send was cancelled. Nothing is lost, and sending again resumes."
