"""What a send is asked to do, and the running account of how it goes."""

from msgspec import Struct

from xfer.errors import UsageError, XferError, show
from xfer.paths import check_path
from xfer.source.originals import Original


class Job(Struct, frozen=True, kw_only=True):
    paths: tuple[bytes, ...]
    sinks: tuple[str, ...] = ()  # Sorted.
    into: bytes = b""
    move: bool = False
    checksum: bool = False
    dry_run: bool = False
    algorithm: str = "xxh3"
    timeout_s: float = 60.0


def subdirectory(into: bytes) -> bytes:
    """`--into` as people type it: `./a//b/` is `a/b`."""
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
        if originals and originals[0].kind != "directory":
            self.files += len(originals)
            self.size += sum([original.status.st_size for original in originals])
        return self


class SinkTally(Struct):
    delivered: Amount
    already_there: Amount
    settled_bytes: int = 0  # Sent, compared or found not to need either: for a progress bar.
    wire_bytes: int = 0  # Of packets, their manifests included.
    trouble: str = ""
    given_up: bool = False


class Tally(Struct):
    sinks: dict[str, SinkTally]
    found: Amount
    deleted: Amount
    skipped: int = 0
    problems: int = 0
    is_done: bool = False

    @classmethod
    def of(cls, job: Job) -> "Tally":
        return cls({sink: SinkTally(Amount(), Amount()) for sink in job.sinks}, Amount(), Amount())
