"""Define what the router needs of a link. A link carries packets, unread, to one peer.

Kind             The `Link`                                        Made by
network session  `bus.link.session.Session`                        `xfer.runtime.link_wiring`
split hop        `xfer.origin.inputs.split_hop_sender.Splitter`    `xfer.runtime.link_wiring`
carried disk     `carried_disk.DiskLink`                           `xfer.runtime.tasks.carry`
loopback         `loopback.Loopback`                               `xfer.runtime.node`

A new kind is a module in this package. `carried_disk.py` is the example to follow.

1. Its maker takes a number from `LinkManager.own_numbers`. It calls `Router.link_up`, or
   `Router.live_link_up` for a `LiveLink`, and later `Router.link_down`. A link whose packets
   are carried to the peer later also gives `loaded_us`.
2. The receiving end emits `Arrived` for each packet. A `LiveLink` also passes on route adverts, as
   `Router.on_advert` does for a session.
3. It carries the bus's events too, since the router offers it no packet before that packet's plan
   has gone. Its maker calls `link_up`, `on_message` and `link_down` of the `Broadcast`, and
   `Node._route` must be extended to hand it each `Tell`. Only split hops and the loopback carry no
   events.

A link may lose packets. Its `PacketTaken` only frees a place in a queue: the origin keeps its
originals, and sends again, until it has the sink's receipt.
"""

from typing import Annotated, Protocol

from msgspec import Meta, Struct

from bus.link.rates import Pace
from bus.names import NODE
from bus.signed_streams import Sinks

HOP_LIMIT = 16

# A relay that has restarted knows only how many hops a queued packet has made, and writes "?".
_Hop = Annotated[str, Meta(pattern=rf"\A(?:{NODE}|\?)\Z")]


class Label(Struct):
    """Goes with each packet. It changes at each hop, so the signed manifest cannot hold it."""

    packet: str
    sinks: Sinks
    came_by: Annotated[tuple[_Hop, ...], Meta(min_length=1, max_length=HOP_LIMIT)]


class Link(Protocol):
    """The sending end of a link. Its methods run on the cores' thread, and must not block."""

    link: int  # Its number, which no other link of this process has.
    peer: str

    def wants_packet(self, size: int, priority: int) -> bool:
        """Whether the link has room for such a packet now. The router asks before each packet."""

    def send_packet(self, label: bytes, data: memoryview, priority: int) -> int:
        """Start to send a packet with its encoded `Label`, and return a serial for it.

        The link later emits a `PacketTaken` with that serial, which says whether the packet was
        kept. If the link goes down first, the router queues the packet again.
        """

    def withdraw(self, serial: int) -> None:
        """Nobody needs that packet any more. The link may stop sending it."""


class LiveLink(Link, Protocol):
    """A link whose peer is listening now. Only these carry route adverts and obey rate limits."""

    def wants_paced(self, pace: Pace) -> bool:
        """Whether the link has room for a packet of the send that has this rate limit."""

    def send_packet(
        self, label: bytes, data: memoryview, priority: int, pace: Pace | None = None
    ) -> int: ...

    def send_control(self, data: bytes, label: bytes = b"") -> None:
        """Send a message ahead of all packets."""
