"""The messages of a link. Each is a msgpack header, and a `Chunk` has one frame of bytes after it.

A message that manages a link's connections starts with an empty frame, `MARK`. Those never reach
the session.
"""

from typing import Annotated

from msgspec import Meta, Struct

VERSION = 2  # Raise it with any change to what crosses a link. Other versions are refused.
CHUNK_BYTES = (2 << 20) + (64 << 10)  # A full packet with its headers fits in four chunks.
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
    # The transfers that a lost connection left unfinished: each one's label, and the bytes
    # received.
    partial: list[tuple[bytes, Count]] = []
    reason: str = ""


class Chunk(Struct, tag="chunk"):
    """A part of a packet or of a control message. `size` is that of the whole."""

    lane: Lane
    size: Count
    offset: Count
    wants_ack: bool
    # These two are set only in the first chunk of a transfer on this link.
    serial: Count = 0
    label: bytes = b""


class Ack(Struct, tag="ack"):
    """Says how many chunks have arrived. It also serves as the heartbeat."""

    chunks: Count


class Taken(Struct, tag="taken"):
    """A hop's acknowledgement of the nth packet on this link. It is never a receipt."""

    serial: Count
    kept: bool


class CreditRequest(Struct, tag="credit-request"):
    """Repays unused credit, and asks for enough for the next packet. A size of 0 asks for none."""

    size: Annotated[int, Meta(ge=0, le=PACKET_LIMIT)]
    repaid: Count


class CreditGrant(Struct, tag="credit-grant"):
    """Grants more credit. A size of 0 says that the request is queued, and that the queue moves."""

    # The size is bounded because grants add up, and the sum must fit in `CreditRequest.repaid`.
    size: Annotated[int, Meta(ge=0, le=2 * PACKET_LIMIT)]


class Bye(Struct, tag="goodbye"):
    """Ends the session. An empty reason means an orderly shutdown."""

    reason: str = ""
    final: bool = False  # Dialling again will not help until an operator acts.


class Join(Struct, tag="join"):
    """Sent under an invitation's key: asks that the sender's own key be remembered."""

    name: str
    key: bytes
    signature: bytes  # `key` signs the invitation's CURVE key, to prove that the sender owns it.


class Joined(Struct, tag="joined"):
    """The answer to `Join`. An empty refusal means success."""

    refusal: str = ""


class Slice(Struct, tag="slice"):
    """A part of a message, whose header comes with the last. A frame of its bytes may follow."""

    number: Count
    head: bytes | None


class SliceAck(Struct, tag="slice-ack"):
    """Says that a slice of this many bytes has arrived over this connection."""

    size: Count


class ExtrasRequest(Struct, tag="extras-request"):
    """The dialler gives up the extra connections that it has, and asks for this many new ones."""

    extras: Count


class ExtrasGrant(Struct, tag="extras-grant"):
    """Says how many extra connections the dialler may open, and the ticket that they must show."""

    extras: Count
    ticket: bytes


class Attach(Struct, tag="attach"):
    """The first message of an extra connection."""

    ticket: bytes


Message = Hello | Chunk | Ack | Taken | CreditRequest | CreditGrant | Bye
