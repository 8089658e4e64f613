"""Read event lines from log files, wherever they were copied to. Signatures are not checked."""

import heapq
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from bus import lines
from bus.errors import BusError
from bus.lines import Line
from xfer.errors import XferError, show


def log_files(places: Iterable[Path]) -> list[Path]:
    files = []
    for place in places:
        if not place.exists():
            raise XferError(f"{show(place)}: No such file or directory; check the path")
        files += sorted(place.rglob("*.log")) if place.is_dir() else [place]
    return [file for file in files if file.is_file()]


def lines_with(files: Iterable[Path], needles: Iterable[str]) -> Iterator[Line]:
    """The lines that hold any of the texts. Only those are parsed, since logs are long."""
    pattern = re.compile("|".join(map(re.escape, needles)) or r"(?!)")
    for file in files:
        with _unless_pruned(), file.open(encoding="utf-8-sig", errors="replace") as opened:
            while text := opened.read(4 << 20) + opened.readline():
                end = 0
                while match := pattern.search(text, end):
                    start = text.rfind("\n", 0, match.start()) + 1
                    end = text.find("\n", match.end()) + 1 or len(text)
                    with suppress(BusError):
                        yield lines.parse(text[start:end].strip())


def in_time_order(log: Path) -> Iterator[str]:
    """Every event of a home's log, each author's in its own order. Seals are left out."""
    chains = groupby(log_files([log]) if log.exists() else [], lambda file: file.parent)
    return heapq.merge(*[_events(list(files)) for _, files in chains], key=lambda text: text[:27])


def _unless_pruned() -> suppress:
    """A running node may delete a file after it has been listed."""
    return suppress(FileNotFoundError)


def _events(files: list[Path]) -> Iterator[str]:
    for file in files:
        offset = 0
        while True:  # Opened anew for each part, since a node may hold thousands of chains.
            part: list[bytes] = []
            with _unless_pruned(), file.open("rb") as opened:
                opened.seek(offset)
                part = opened.readlines(64 << 10)
                offset = opened.tell()
            if not part:
                break
            for raw in part:
                if raw.endswith(b"\n") and raw.split(b" ", 3)[2:3] not in ([b"sealed"], []):
                    yield lines.harmless(raw.decode(errors="surrogateescape").rstrip("\r\n"))
