"""Describe a damaged part of the log, and keep the list of losses that an operator accepted."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from bus.signed_streams import Chain, Position
from xfer.base.errors import XferError, show
from xfer.fs import durable

ADVICE = (
    "A running node mends it from a neighbour that holds the same stream, or you can copy the file "
    "from there. If no node has it, run `xfer log --accept-loss`"
)
_LOST = ".lost"
_LOST_LINE = r"(?m)^(\S+) (\d{1,18}) (\d{1,18})$"


class Gap(Struct, frozen=True):
    """Bytes of one stream that were once synced here, and are now missing or wrong."""

    chain: Chain
    start: Position
    end: Position
    file: str  # Relative to the log's directory.
    cause: str = ""  # If the file cannot be read.

    def describe(self) -> str:
        if self.cause:
            return f"{show(f'log/{self.file}')} cannot be read: {self.cause}"
        size = self.end.offset - self.start.offset
        where = f"{size:,} bytes from offset {self.start.offset:,}"
        return f"{show(f'log/{self.file}')} has lost {where}"


def describe(gaps: Sequence[Gap]) -> str:
    if not gaps:
        return ""
    more = f" (the first of {len(gaps):,} damaged parts)" if len(gaps) > 1 else ""
    return gaps[0].describe() + more


class LogDamaged(XferError):
    """A reader has met gaps that are neither mended nor accepted as lost."""

    def __init__(self, gaps: Sequence[Gap]) -> None:
        super().__init__(f"the log is damaged: {describe(gaps)}. {ADVICE}.")
        self.gaps = gaps


class AwaitsMending(LogDamaged):
    """`LogDamaged` for a peer. It names no file, which could reveal another origin's topic."""

    def __init__(self) -> None:
        super().__init__([])
        self.args = ("its log is damaged, and must be mended first. Run `xfer status` there",)


class AcceptedLosses:
    """The gaps that an operator has accepted, as `log/.lost` lists them. Readers skip those."""

    def __init__(self, log: Path) -> None:
        self._file, self._text = log / _LOST, ""
        with suppress(FileNotFoundError):
            self._text = self._file.read_bytes().decode(errors="replace")
        self._spans: dict[str, list[tuple[int, int]]] = {}
        for file, start, end in re.findall(_LOST_LINE, self._text):
            self._spans.setdefault(file, []).append((int(start), int(end)))

    def __contains__(self, gap: Gap) -> bool:
        spans = self._spans.get(gap.file, ())
        return any(start <= gap.start.offset and gap.end.offset <= end for start, end in spans)

    def add(self, gaps: Sequence[Gap]) -> None:
        lines = [f"{gap.file} {gap.start.offset} {gap.end.offset}" for gap in gaps]
        durable.write_file(self._file, "\n".join([*self._text.splitlines(), *lines, ""]).encode())
