"""What an audit or a fetch is asked to do, and how far it has got."""

import os
from collections.abc import Iterable

from msgspec import Struct, field

from xfer.base.errors import UsageError, show
from xfer.base.one_off_node_needs import RequestRequirements
from xfer.config.model import check_name
from xfer.origin.inputs.send.job_and_tally import Amount

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def _working_directory() -> bytes:
    """A deleted working directory holds no original that a relative pattern could name."""
    try:
        return os.getcwdb()
    except FileNotFoundError:
        return b"/"


class RepairJob(Struct, frozen=True, kw_only=True):
    """What an audit and a fetch are both given."""

    sink: str
    patterns: tuple[bytes, ...] = ()  # Files, directories and globs, by the path at either end.
    cwd: bytes = field(default_factory=_working_directory)  # That of the command.
    timeout_s: float = 60.0

    def needs(self) -> RequestRequirements:
        return RequestRequirements(network=True)


class AuditJob(RepairJob, frozen=True, tag="audit"):
    """A request to audit a sink."""

    repair: bool = False
    like: tuple[str, ...] = ()  # The sink should also hold all that these sinks hold.
    accept: bool = False


class FetchJob(RepairJob, frozen=True, tag="fetch"):
    """A request to fetch files back from a sink."""

    into: bytes = b"."
    origin: str = ""  # Set if another node sent the files.


class KnownFile(Struct, frozen=True, array_like=True):
    """A file that the caller describes from its own records, rather than from the log."""

    path: bytes  # In the inbox.
    name: bytes  # Under `into`.
    size: int
    mode: int
    mtime_ns: int
    sha256: bytes


class FetchKnownJob(FetchJob, frozen=True, tag="fetch-known"):
    """A fetch that does not read the log, and so works after `keep_log` has passed."""

    files: tuple[KnownFile, ...] = ()


class RepairTally(Struct):
    """The progress of an audit or a fetch, for its command to show."""

    files: Amount = field(default_factory=Amount)  # All that have been dealt with.
    found: dict[str, int] = {}  # How many of them were sound, damaged, fetched, and so on.
    read_bytes: int = 0  # Includes the files that are still being read.
    problems: int = 0
    covers_since: str = ""  # If the log was pruned, the time from which it is complete.
    trouble: str = ""
    is_partial: bool = False  # The operation was cut short, so the counts leave some files out.
    is_done: bool = False

    def add(self, state: str, size: int) -> None:
        self.found[state] = self.found.get(state, 0) + 1
        self.files.files += 1
        self.files.size += size


def audit_job(
    sink: str,
    patterns: Iterable[AnyPath] = (),
    repair: bool = False,
    like: Iterable[str] = (),
    accept: bool = False,
    timeout_s: float = 60.0,
) -> AuditJob:
    typed = _typed(patterns, timeout_s)
    if accept and typed:
        raise UsageError("--accept is for an audit of everything. Leave out the paths.")
    sink, like = sink.strip(), tuple(like)
    return AuditJob(
        sink=sink, patterns=typed, timeout_s=timeout_s, repair=repair, like=like, accept=accept
    )


def fetch_job(
    patterns: Iterable[AnyPath], sink: str, into: AnyPath, origin: str, timeout_s: float
) -> FetchJob:
    if not (typed := _typed(patterns, timeout_s)):
        raise UsageError("name at least one file, directory or glob to fetch.")
    directory = os.path.realpath(os.fsencode(into))
    if os.path.exists(directory) and not os.path.isdir(directory):
        raise UsageError(f"{show(directory)} is not a directory. Choose another --into.")
    sink, origin = sink.strip(), origin and check_name(origin)
    return FetchJob(sink=sink, patterns=typed, timeout_s=timeout_s, into=directory, origin=origin)


def _typed(patterns: Iterable[AnyPath], timeout_s: float) -> tuple[bytes, ...]:
    typed = tuple(map(os.fsencode, patterns))
    if not timeout_s > 0:
        raise UsageError("the timeout must be longer than 0s.")
    if not all(text and b"\0" not in text for text in typed):
        raise UsageError("a path that is empty, or holds a NUL, names no file.")
    return typed
