"""What crosses a link: a msgpack header, and after a `Chunk` one frame of bytes.

What concerns a link's connections, and not its session, has an empty frame before its header.
"""

from typing import Annotated

from msgspec import Meta, Struct

VERSION = 2  # Raise it with any change to what crosses a link. Other versions are refused.
CHUNK_BYTES = (2 << 20) + (64 << 10)  # A full packet with its headers is four of these.
CONTROL_LIMIT = 4 << 20
PACKET_LIMIT = 64 << 20
JOIN_PURPOSE = b"xfer join"
MARK = b""

Frames = list[bytes | memoryview]
Count = Annotated[int, Meta(ge=0)]
# Between any two chunks, the higher lane overtakes the lower. A packet's lane is its priority.
Lane = Annotated[int, Meta(ge=0, le=10)]
CONTROL = 10


class Versioned(Struct):
    """The one field that the `Hello` of every link version has. It is read before the rest."""

    version: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None


class Hello(Struct, tag="bye"):
    """The first message of each end.

    Link version 1 reads this tag as a goodbye, and shows `reason` to its operator. It would call
    any other shape malformed, and a greeting of its own shape would make it drop its queued sends.
    """

    version: int
    name: str
    link_bytes: Count  # The most bytes of packets that the speaker holds for one link at a time.
    partial: list[tuple[bytes, Count]] = []  # Labels of what a cut left unfinished, and how far.
    reason: str = ""


class Chunk(Struct, tag="chunk"):
    lane: Lane
    size: Count
    offset: Count
    wants_ack: bool
    # With the first chunk on this connection.
    serial: Count = 0
    label: bytes = b""


class Ack(Struct, tag="ack"):
    """How many chunks have arrived. Also the heartbeat."""

    chunks: Count


class Taken(Struct, tag="taken"):
    """A hop's acknowledgement of the nth packet on this link. It is never a receipt."""

    serial: Count
    kept: bool


class CreditRequest(Struct, tag="credit-request"):
    """Gives back unused credit, and asks for enough for the next packet, if there is one."""

    size: Annotated[int, Meta(ge=0, le=PACKET_LIMIT)]
    repaid: Count


class CreditGrant(Struct, tag="credit-grant"):
    """More credit. None says that the hearer is in line for it, and that the line is moving."""

    size: Annotated[int, Meta(ge=0, le=2 * PACKET_LIMIT)]  # Credit adds up, and is quoted back.


class Bye(Struct, tag="goodbye"):
    reason: str = ""
    final: bool = False  # Dialling again will not help.


class Join(Struct, tag="join"):
    """Sent under an invitation's key: asks that the sender's own key be remembered."""

    name: str
    key: bytes
    signature: bytes  # Of the invitation's CURVE key, to prove that `key` is the sender's.


class Joined(Struct, tag="joined"):
    refusal: str = ""


class Slice(Struct, tag="slice"):
    """A part of a message, whose header comes with the last. A frame of its bytes may follow."""

    number: Count
    head: bytes | None


class SliceAck(Struct, tag="slice-ack"):
    """A slice of so many bytes has come over this connection."""

    size: Count


class ExtrasRequest(Struct, tag="extras-request"):
    """The dialler gives up the extra connections that it has, and asks for so many."""

    extras: Count


class ExtrasGrant(Struct, tag="extras-grant"):
    extras: Count
    ticket: bytes


class Attach(Struct, tag="attach"):
    """The first message of an extra connection."""

    ticket: bytes


Message = Hello | Chunk | Ack | Taken | CreditRequest | CreditGrant | Bye
