"""Map a topic to the name of its directory in the log, and back."""

import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from bus import signed_streams
from bus.names import is_node
from bus.signed_streams import Topic
from xfer.fs import durable

_LONGEST = 200
_KEPT_CHARS, _HASH_CHARS = 180, 16  # The two parts of a shortened name.
_SHORTENED = re.compile(f".{{{_KEPT_CHARS}}}~[0-9a-f]{{{_HASH_CHARS}}}")
_FULL_NAME = ".topic"  # Beside the records of lengths, if the directory's name is shortened.


def directory_name(topic: Topic) -> str:
    name = _full_name(topic)
    if len(name) > _LONGEST:
        return f"{name[:_KEPT_CHARS]}~{sha256(name.encode()).hexdigest()[:_HASH_CHARS]}"
    return name


def note_full_name(topic: Topic, records: Path) -> None:
    """Record what a shortened name stands for. The note is not synced, and may fail."""
    if (name := _full_name(topic)) != records.name and _noted_in(records) != topic:
        with suppress(OSError):
            records.mkdir(parents=True, exist_ok=True)
            durable.write_file(records / _FULL_NAME, f"{name}\n".encode(), synced=False)


def topic_of(directory: Path, records: Path) -> Topic | None:
    """The topic that a directory holds, or None if it holds none.

    If nothing tells what a shortened name stood for, the result is a stand-in that has the same
    directory, so that the damage there is reported. `is_identified` is false for a stand-in.
    """
    named = _parse(directory.name)
    if is_identified(named):
        return named
    if not _SHORTENED.fullmatch(directory.name):
        return None
    candidates = _candidates(directory, records)
    return next((each for each in candidates if directory_name(each) == directory.name), named)


def is_identified(topic: Topic) -> bool:
    return all(map(is_node, (topic.origin, *topic.sinks)))


def _candidates(directory: Path, records: Path) -> Iterator[Topic]:
    if noted := _noted_in(records):
        yield noted
    for file in directory.glob("*/*.log"):
        with suppress(OSError):
            yield from (batch.chain.topic for batch in signed_streams.salvage(file.read_bytes(), 0))


def _noted_in(records: Path) -> Topic | None:
    with suppress(OSError):
        return _parse((records / _FULL_NAME).read_text("latin-1").strip())
    return None


def _full_name(topic: Topic) -> str:
    return "+".join((topic.origin, *topic.sinks))


def _parse(name: str) -> Topic:
    origin, *sinks = name.split("+")
    return Topic(origin, tuple(sinks))
