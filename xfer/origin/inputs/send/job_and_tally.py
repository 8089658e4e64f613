"""Define what a send is asked to do, and the tally of what it has done."""

from typing import Literal

from msgspec import Struct

from xfer.base.errors import UsageError, XferError, show
from xfer.config.model import ASSUME_CLOSED_S
from xfer.fs.paths import check_path
from xfer.origin.originals import Original, Root


class SendJob(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One send, as it is given to a node or stored in `jobs/`. An unknown field is refused."""

    paths: tuple[bytes, ...]
    sinks: tuple[str, ...] = ()  # Sorted.
    into: bytes = b""
    move: bool = False
    checksum: bool = False
    dry_run: bool = False
    algorithm: str = "xxh3"
    timeout_s: float = 60.0
    atomic: bool = False
    rules: tuple[bytes, ...] = ()  # As `include_exclude.py` reads them.
    listed: str = ""  # A file of `files_from_list.py`, with names under the only path.
    recursive: bool = False  # Whether listed directories are sent with all that they hold.
    rate: int = 0  # Bytes a second, or 0 for no limit.
    roots: tuple[Root, ...] = ()  # Sent besides `paths`, each to its own path in the inbox.
    assume_closed_s: float = ASSUME_CLOSED_S

    def on_unfinished(self) -> Literal["take", "report"]:
        """A copy harms no other program, so it takes their unfinished files, as `cp -r` would."""
        return "report" if self.move else "take"


def subdirectory(into: bytes) -> bytes:
    """Normalise and check the value of `--into`: `./a//b/` becomes `a/b`."""
    path = b"/".join(part for part in into.split(b"/") if part not in (b"", b"."))
    try:
        if path or into.startswith(b"/"):
            check_path(b"/" + path if into.startswith(b"/") else path)
    except XferError as error:
        raise UsageError(f"--into {show(into)}: {error}") from None
    return path


class Amount(Struct):
    """Counts files and symlinks, but not directories."""

    files: int = 0
    size: int = 0

    def add(self, originals: list[Original]) -> "Amount":
        sizes = [o.status.st_size for o in originals if o.kind != "directory"]
        self.files += len(sizes)
        self.size += sum(sizes)
        return self


class SinkTally(Struct):
    """What a send has achieved at one sink."""

    delivered: Amount
    already_there: Amount
    settled_bytes: int = 0  # Sent, compared or found not to need either: for a progress bar.
    wire_bytes: int = 0  # Of packets, their manifests included.
    trouble: str = ""
    given_up: bool = False


class SendTally(Struct):
    """What a send has achieved so far. The node reports it to the command that waits."""

    sinks: dict[str, SinkTally]
    found: Amount
    deleted: Amount
    skipped: int = 0
    deferred: int = 0  # Delivered, and kept for now because their writers cannot be seen.
    problems: int = 0
    is_done: bool = False

    @classmethod
    def of(cls, job: SendJob) -> "SendTally":
        return cls({sink: SinkTally(Amount(), Amount()) for sink in job.sinks}, Amount(), Amount())
