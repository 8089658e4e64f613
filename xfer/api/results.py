"""How a send goes, and how a send or a fetch ended."""

from msgspec import Struct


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
    deferred: int = 0  # Delivered, and kept for now because their writers cannot be seen.


class Result(Progress, frozen=True):
    seconds: float = 0.0
    interrupted: bool = False
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    would: tuple[str, ...] = ()  # What a dry run would do.

    @property
    def ok(self) -> bool:
        return not (self.problems or self.interrupted)


class FetchResult(Struct, frozen=True):
    fetched: int
    already_here: int
    problems: tuple[str, ...] = ()
