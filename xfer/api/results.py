"""The progress and the results that the API returns."""

from msgspec import Struct


class SinkProgress(Struct, frozen=True):
    """How far a send has got with one sink."""

    sent_files: int  # Files that the sink's receipts have confirmed.
    sent_bytes: int
    already_there: int  # Files that the sink held before this send.
    wire_bytes: int
    given_up: bool
    done_bytes: int  # For a progress bar: bytes that were sent, compared, or needed neither.
    trouble: str  # What is holding this sink up, if anything.


class Progress(Struct, frozen=True):
    """How far a send has got. `sinks` has each sink's progress, by name."""

    files: int = 0  # Found so far. The scan runs only a little ahead of the transfer.
    bytes: int = 0
    deleted: int = 0
    skipped: int = 0
    sinks: dict[str, SinkProgress] = {}
    # Files that were delivered but not yet deleted, because their writers cannot be seen.
    deferred: int = 0


class Result(Progress, frozen=True):
    """The final progress of a send, and how the send ended."""

    seconds: float = 0.0
    interrupted: bool = False
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    would: tuple[str, ...] = ()  # For a dry run, the actions that a real run would take.

    @property
    def ok(self) -> bool:
        return not (self.problems or self.interrupted)


class FetchResult(Struct, frozen=True):
    """How many files a fetch brought back, how many were here already, and what went wrong."""

    fetched: int
    already_here: int
    problems: tuple[str, ...] = ()
