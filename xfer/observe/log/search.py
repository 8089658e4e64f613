"""Search log files, wherever they were copied to. Signatures are not checked.

Logs are long, so their bytes are searched and only the lines found are parsed.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from bus import lines
from bus.errors import BusError
from bus.names import ID, NODE, owner
from xfer.base.errors import XferError, show
from xfer.formats import event_lines
from xfer.formats import events as ev
from xfer.fs import linux
from xfer.observe.log.word_index import END, WordIndex, files_under, values_of

_BLOCK_BYTES = 60 << 10  # With more, the allocator takes fresh pages each time: thrice as slow.
_LONGEST_LINE_BYTES = 8 << 20
_FEW_NEEDLES = 8
_is_of_traffic = re.compile(rf"/{NODE}(\+{NODE})+/{NODE}/{ID}\.log\Z").search
_SEAL = re.compile(rb"^\S+ \S+ sealed format=\d+ topic=(\S+) stream=(\S+) ", re.MULTILINE)


class LoggedEvent(Struct, eq=False):
    time: str
    node: str
    event: ev.Event
    file: str = ""  # Where it was read.


class SearchTerm(Struct, frozen=True):
    text: bytes
    words: tuple[bytes, ...]  # What the index lists for any stream that holds the text.

    @classmethod
    def of_verb(cls, kind: type[ev.Event]) -> "SearchTerm":
        verb = kind.__name__.lower().encode()
        return cls(b" %s " % verb, (verb,))

    @classmethod
    def of_id(cls, text: str) -> "SearchTerm":
        """A shipment's name or id, or a digest."""
        return cls(text.encode(), (text[-END:].encode(),))

    @classmethod
    def of_path(cls, part: bytes, before: bytes = b"") -> "SearchTerm":
        text = lines.quote(part).encode()
        text = text[1:-1] if text.startswith(b'"') else text
        return cls(before + text, tuple(text.split(b"/")))

    @classmethod
    def of_value(cls, key: str, path: bytes) -> "SearchTerm":
        return cls(f" {key}={lines.quote(path)}".encode(), cls.of_path(path).words)


class _Head(Struct):
    topic: bytes
    stream: bytes
    restated: LoggedEvent | None


class SearchableLog:
    """The copied logs in these places if there are any, and else the home's."""

    def __init__(self, home: Path | None, places: Sequence[Path] = ()) -> None:
        self._words = WordIndex(home) if home and not places else None
        self._files = list(files_under(str(home / "log"))) if home and not places else []
        self._heads: dict[str, _Head | None] = {}
        for place in places:
            if not place.exists():
                raise XferError(f"{show(place)}: No such file or directory; check the path")
            if place.is_dir() or place.is_file():
                self._files += files_under(str(place)) if place.is_dir() else [str(place)]

    def steps(
        self,
        needles: Collection[SearchTerm],
        accepts: Callable[[bytes], object] = bool,
        key: str = "",
    ) -> Iterator[LoggedEvent]:
        """Of the lines that hold any needle. One that is in several files comes from each.

        If each needle is the whole value of one key, naming that makes many needles cheap.
        """
        return self._steps(self._files, needles, accepts, key)

    def notes(self, kinds: Iterable[type[ev.Event]]) -> Iterator[LoggedEvent]:
        """Of what nodes note for themselves."""
        files = [file for file in self._files if not _is_of_traffic(file)]
        return self._steps(files, list(map(SearchTerm.of_verb, kinds)), bool, "")

    def closing(self, last: LoggedEvent, shipment_id: str) -> LoggedEvent | None:
        """The restatement that closed a shipment, given its origin's last word of it."""
        own, directory = self._head(last.file), os.path.dirname(last.file)
        for file in self._files if own else ():
            head = self._head(file) if file.startswith(directory) else None
            if own and head and head.topic == own.topic and head.stream > own.stream:
                said = head.restated and head.restated.event
                if isinstance(said, ev.Restated) and shipment_id not in said.open:
                    return head.restated
        return None

    def _head(self, file: str) -> _Head | None:
        """Only a seal tells a line's topic, and only a stream's own file has one topic."""
        if file not in self._heads:
            self._heads[file], restated = None, None
            for block in _blocks(file, 16 << 10):
                seal = _SEAL.search(block)
                for raw in _lines_with(block[: seal.start()] if seal else block, [b" restated"]):
                    step = step_of(raw, file)
                    restated = step if step and isinstance(step.event, ev.Restated) else restated
                if seal:
                    if os.fsdecode(seal[2]) in os.path.basename(file):
                        is_origins = restated and seal[1].startswith(f"{restated.node}:".encode())
                        self._heads[file] = _Head(
                            seal[1], seal[2], restated if is_origins else None
                        )
                    break
        return self._heads[file]

    def _steps(
        self,
        files: list[str],
        needles: Collection[SearchTerm],
        accepts: Callable[[bytes], object],
        key: str,
    ) -> Iterator[LoggedEvent]:
        every, values_in = [needle.text for needle in needles], values_of(key)
        for file in files if needles else ():
            texts = every
            if listed := self._words and self._words.of(file):
                texts = [
                    needle.text
                    for needle in needles
                    if all(linux.contains(listed, word) for word in reversed(needle.words))
                ]
            for block in _blocks(file, _BLOCK_BYTES) if texts else ():
                present = texts
                if key and len(texts) > _FEW_NEEDLES:
                    values, prefix = set(values_in(block)), f" {key}=".encode()
                    present = [text for text in texts if text.removeprefix(prefix) in values]
                for raw in filter(accepts, _lines_with(block, present)):
                    if step := step_of(raw, file):
                        yield step


def step_of(raw: bytes, file: str = "") -> LoggedEvent | None:
    """None unless it is an event that this version knows, and that its author may say."""
    with suppress(BusError):
        line = lines.parse(raw.decode("utf-8-sig", "replace").strip())
        event = event_lines.from_line(line)
        is_forged = isinstance(event, ev.OfOrigin) and owner(event.shipment) != line.node
        if event is not None and not is_forged:
            return LoggedEvent(line.time, line.node, event, file)
    return None


def _lines_with(block: bytes, texts: list[bytes]) -> list[bytes]:
    found = {}
    for text in texts:
        at = block.find(text) if linux.contains(block, text) else -1
        while at >= 0:
            start, end = block.rfind(b"\n", 0, at) + 1, block.find(b"\n", at) + 1 or len(block)
            found[start], at = block[start:end], block.find(text, end)
    return [found[start] for start in sorted(found)]


def _blocks(file: str, size: int) -> Iterator[bytes]:
    """Of whole lines. A running node may prune a file after it has been listed."""
    with suppress(FileNotFoundError), open(file, "rb", 0) as opened:
        rest = b""
        while part := opened.read(size):
            text = rest + part.replace(b"\r", b"\n")
            end = text.rfind(b"\n") + 1
            yield text[:end]
            rest = text[end:] if len(text) - end < _LONGEST_LINE_BYTES else b""
        yield rest
