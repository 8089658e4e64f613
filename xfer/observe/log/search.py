"""Search log files, in a home or wherever they were copied to. Signatures are not checked.

Logs are long, so their bytes are searched, and only the lines that are found are parsed.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from bus import log_lines
from bus.errors import BusError
from bus.names import ID, NODE, owner
from xfer.base.errors import XferError, show
from xfer.formats import event_lines
from xfer.formats import events as ev
from xfer.fs import linux
from xfer.observe.log.word_index import ID_END_CHARS, WordIndex, files_under, values_of

# Larger blocks make the allocator map fresh pages for each, which is three times as slow.
_BLOCK_BYTES = 60 << 10
_LONGEST_LINE_BYTES = 8 << 20
_FEW_TERMS = 8
_is_about_shipments = re.compile(rf"/{NODE}(\+{NODE})+/{NODE}/{ID}\.log\Z").search
_SEAL = re.compile(rb"^\S+ \S+ sealed format=\d+ topic=(\S+) stream=(\S+) ", re.MULTILINE)


class LoggedEvent(Struct, eq=False):
    """An event, with the time and the node that logged it."""

    time: str
    node: str
    event: ev.Event
    file: str = ""  # The log file that it was read from.


class SearchTerm(Struct, frozen=True):
    """Bytes to search the log for."""

    text: bytes
    # The word index lists all of these for any stream that holds the text.
    words: tuple[bytes, ...]

    @classmethod
    def of_verb(cls, kind: type[ev.Event]) -> "SearchTerm":
        verb = kind.__name__.lower().encode()
        return cls(b" %s " % verb, (verb,))

    @classmethod
    def of_id(cls, text: str) -> "SearchTerm":
        """Make a term for a shipment's name or id, or for a digest."""
        return cls(text.encode(), (text[-ID_END_CHARS:].encode(),))

    @classmethod
    def of_path(cls, part: bytes, before: bytes = b"") -> "SearchTerm":
        text = log_lines.quote(part).encode()
        text = text[1:-1] if text.startswith(b'"') else text
        return cls(before + text, tuple(text.split(b"/")))

    @classmethod
    def of_value(cls, key: str, path: bytes) -> "SearchTerm":
        return cls(f" {key}={log_lines.quote(path)}".encode(), cls.of_path(path).words)

    def is_listed_in(self, word_list: bytes) -> bool:
        return all(linux.contains(word_list, word) for word in reversed(self.words))


class _Head(Struct):
    """A stream's topic and id, and the origin's `restated` event if its first batch has one."""

    topic: bytes
    stream: bytes
    restated: LoggedEvent | None


class SearchableLog:
    """The log files to search: the copies in `places` if any are given, or else the home's log."""

    def __init__(self, home: Path | None, places: Sequence[Path] = ()) -> None:
        self._words = WordIndex(home) if home and not places else None
        self._files = list(files_under(str(home / "log"))) if home and not places else []
        self._heads: dict[str, _Head | None] = {}
        for place in places:
            if not place.exists():
                raise XferError(f"{show(place)}: No such file or directory; check the path")
            if place.is_dir() or place.is_file():
                self._files += files_under(str(place)) if place.is_dir() else [str(place)]

    def find(
        self,
        terms: Collection[SearchTerm],
        accepts: Callable[[bytes], object] = bool,
        key: str = "",
        files: list[str] | None = None,
    ) -> Iterator[LoggedEvent]:
        """Yield the events of the lines that hold any of the terms, and that `accepts` passes.

        A line that is in several files is yielded once for each. If every term is the whole value
        of one key, pass that `key`, which makes a search for many terms cheap. `files`
        limits the search to some of the log's files.
        """
        every, values_in = [term.text for term in terms], values_of(key)
        if not terms:
            return
        for file in self._files if files is None else files:
            texts = every
            if listed := self._words and self._words.of(file):
                texts = [term.text for term in terms if term.is_listed_in(listed)]
            if not texts:
                continue
            for block in _blocks(file, _BLOCK_BYTES):
                present = texts
                if key and len(texts) > _FEW_TERMS:
                    values, prefix = set(values_in(block)), f" {key}=".encode()
                    present = [text for text in texts if text.removeprefix(prefix) in values]
                for raw in filter(accepts, _lines_with(block, present)):
                    if logged := parse_event(raw, file):
                        yield logged

    def find_own(self, kinds: Iterable[type[ev.Event]]) -> Iterator[LoggedEvent]:
        """Yield events of these kinds from nodes' own streams, skipping those about shipments."""
        files = [file for file in self._files if not _is_about_shipments(file)]
        return self.find(list(map(SearchTerm.of_verb, kinds)), files=files)

    def closing(self, last: LoggedEvent, shipment_id: str) -> LoggedEvent | None:
        """Find the `restated` event that closed a shipment, given its origin's last event."""
        own, directory = self._head(last.file), os.path.dirname(last.file)
        if own is None:
            return None
        for file in self._files:
            head = self._head(file) if file.startswith(directory) else None
            if head and head.topic == own.topic and head.stream > own.stream:
                said = head.restated and head.restated.event
                if isinstance(said, ev.Restated) and shipment_id not in said.open:
                    return head.restated
        return None

    def _head(self, file: str) -> _Head | None:
        """Read a stream's first batch. Return None unless the file holds just that one stream.

        Only a seal names a topic, so the topic of a line is known only in such a file.
        """
        if file not in self._heads:
            self._heads[file], restated = None, None
            for block in _blocks(file, 16 << 10):
                seal = _SEAL.search(block)
                for raw in _lines_with(block[: seal.start()] if seal else block, [b" restated"]):
                    logged = parse_event(raw, file)
                    if logged and isinstance(logged.event, ev.Restated):
                        restated = logged
                if seal:
                    if os.fsdecode(seal[2]) in os.path.basename(file):
                        is_origins = restated and seal[1].startswith(f"{restated.node}:".encode())
                        restated = restated if is_origins else None
                        self._heads[file] = _Head(seal[1], seal[2], restated)
                    break
        return self._heads[file]


def parse_event(raw: bytes, file: str = "") -> LoggedEvent | None:
    """Parse a line. Return None if it is no known event, or if its node may not log that event."""
    with suppress(BusError):
        line = log_lines.parse(raw.decode("utf-8-sig", "replace").strip())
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
    """Read a file in blocks of whole lines. A file that a running node has pruned is empty."""
    with suppress(FileNotFoundError), open(file, "rb", 0) as opened:
        rest = b""
        while part := opened.read(size):
            text = rest + part.replace(b"\r", b"\n")
            end = text.rfind(b"\n") + 1
            yield text[:end]
            rest = text[end:] if len(text) - end < _LONGEST_LINE_BYTES else b""
        yield rest
