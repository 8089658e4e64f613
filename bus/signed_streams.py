"""Signed streams of event lines.

An author's events on one topic form a chain of numbered streams. It opens a new stream at each
start, so a stream cannot fork. A stream is a run of batches, each ending in a `sealed` line that
signs it. Every node holds the same bytes, so a place in a chain is a stream and a byte offset.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Annotated

from msgspec import Meta, Struct

from bus import keys
from bus.errors import BusError
from bus.log_lines import TIME, UNSAFE
from bus.names import ID, NODE

FORMAT = 1
SINK_LIMIT = 1000
_PURPOSE = b"xfer events"
_SEAL = re.compile(
    rf"\n(?P<signed>{TIME} (?P<author>{NODE}) sealed format={FORMAT}"
    rf" topic=(?P<origin>{NODE}):(?P<sinks>(?:{NODE}(?>,{NODE})*+)?)"
    rf" stream=(?P<stream>{ID}) offset=(?P<offset>\d{{1,15}}) key=(?P<key>[a-z2-7]{{52}}))"
    r" signature=(?P<signature>[0-9a-f]{128})\n".encode()
)
_CONTROLS = bytes([*range(0x0A), *range(0x0B, 0x20), 0x7F])

Node = Annotated[str, Meta(pattern=rf"\A{NODE}\Z")]
Sinks = Annotated[tuple[Node, ...], Meta(max_length=SINK_LIMIT)]


class Topic(Struct, frozen=True, order=True, array_like=True):
    """The audience of some events: an origin, and its sinks and monitors in sorted order."""

    origin: Node
    sinks: Sinks = ()

    def __str__(self) -> str:
        return f"{self.origin}:{','.join(self.sinks)}"


class Chain(Struct, frozen=True, order=True, array_like=True):
    """All the events of one author on one topic."""

    topic: Topic
    author: Node


class Position(Struct, frozen=True, order=True, array_like=True):
    """A place in a chain. The default lies before every stream."""

    stream: Annotated[str, Meta(pattern=rf"\A({ID})?\Z")] = ""
    offset: Annotated[int, Meta(ge=0, lt=1 << 60)] = 0


class Batch(Struct, frozen=True):
    """Event lines that one signature covers, with their place in a chain."""

    chain: Chain
    start: Position
    key: bytes
    text: bytes  # The event lines, then the seal.

    @property
    def end(self) -> Position:
        return Position(self.start.stream, self.start.offset + len(self.text))

    def follows(self, position: Position) -> bool:
        opens_later_stream = self.start.offset == 0 and self.start.stream > position.stream
        return self.start == position or opens_later_stream

    def lines(self) -> list[bytes]:
        return self.text.split(b"\n")[:-2]


def seal(chain: Chain, start: Position, lines: bytes, time: str, key: keys.SecretKey) -> Batch:
    """Sign the lines, by ending them with a `sealed` line. This signs every event and receipt."""
    sealed = (
        f"{time} {chain.author} sealed format={FORMAT} topic={chain.topic}"
        f" stream={start.stream} offset={start.offset} key={keys.to_text(key.public)}"
    )
    signed = lines + sealed.encode()
    signature = key.sign(_PURPOSE, sha256(signed).digest()).hex()
    return Batch(chain, start, key=key.public, text=signed + f" signature={signature}\n".encode())


def batches(text: bytes) -> Iterator[Batch]:
    """Yield each batch whose signature fits the key in its seal, or raise BusError.

    The caller must check that the key belongs to the author.
    """
    begin = 0
    while begin < len(text):
        found = _SEAL.search(text, begin)
        if not found:
            raise BusError("events are not sealed")
        field = {name: value.decode() for name, value in found.groupdict().items()}
        if field["sinks"].count(",") >= SINK_LIMIT:
            raise BusError(f"a topic is past the limit of {SINK_LIMIT:,} sinks")
        key = keys.from_text(field["key"])
        digest = sha256(text[begin : found.end("signed")]).digest()
        if not keys.verify(key, _PURPOSE, digest, bytes.fromhex(field["signature"])):
            raise BusError(f"events in the name of {field['author']} have a bad signature")
        _check_lines(text[begin : found.start()], field["author"])
        topic = Topic(field["origin"], tuple(filter(None, field["sinks"].split(","))))
        start = Position(field["stream"], int(field["offset"]))
        yield Batch(Chain(topic, field["author"]), start, key=key, text=text[begin : found.end()])
        begin = found.end()


def salvage(text: bytes, offset: int) -> Iterator[Batch]:
    """Yield the sound batches in a damaged part of a stream, which begins at that offset.

    Each seal says where its own batch starts, so none depends on the one before it.
    """
    previous_end = 0
    for found in _SEAL.finditer(text):
        begin = int(found["offset"]) - offset
        if previous_end <= begin < found.start():
            with suppress(BusError):
                yield next(batches(text[begin : found.end()]))
                previous_end = found.end()


def sealed_length(text: bytes) -> int:
    """The length of the text up to the end of its last seal."""
    return max((found.end() for found in _SEAL.finditer(text)), default=0)


def _check_lines(lines: bytes, author: str) -> None:
    """Logs are read with `cat` and `grep`, so each line must be safe and bear the right name."""
    if re.search(rf"\n(?!{TIME} {re.escape(author)} )".encode(), b"\n" + lines):
        raise BusError(f"{author} signed a line that does not bear its name")
    unsafe = len(lines.translate(None, _CONTROLS)) != len(lines)
    if unsafe or not lines.isascii():
        text = lines.decode(errors="surrogateescape").replace("\n", "")
        if re.search(f"[{UNSAFE}]", text):
            raise BusError(f"{author} signed a line with control characters")
