"""Define the handle of a queued packet, and the name under which the store keeps its bytes."""

import re

from msgspec import Struct

from bus.link.rates import Pace
from bus.names import ID, NODE, owner
from bus.signed_streams import Topic

_NAME = rf"({NODE})\.({ID})\.(\d+)(\.hollow)?(?:\.hop(\d+))?"


class RouteClass(Struct, frozen=True):
    """All that decides where a packet may go next. Packets of one class are routed alike."""

    sink: str
    is_child: bool  # The packet is a piece that we cut for a split hop, and is not cut again.
    priority: int
    avoid: frozenset[str] = frozenset()  # Next hops that the packet has already come through.
    pace: Pace | None = None  # The rate limit of the packet's send.
    asked_on: Topic | None = None  # The topic of the fetch that the packet answers.


class QueuedPacket(Struct, eq=False):
    """One packet in the queue of one sink."""

    shipment: str
    number: int
    is_hollow: bool  # It has a manifest and no payload.
    route: RouteClass
    came_by: tuple[str, ...]  # From its origin to our neighbour. Empty if it is our own.
    size: int
    rank: tuple[int, int]  # Within a priority, the lowest goes first.
    is_waiting: bool = False  # A link may take it: it is neither on its way nor deferred.
    refusals: int = 0

    @property
    def name(self) -> str:
        form = ".hollow" if self.is_hollow else ""
        hops = f".hop{len(self.came_by)}" if self.came_by else ""
        return f"{self.shipment.replace('/', '.')}.{self.number:06d}{form}{hops}"

    @property
    def sink(self) -> str:
        return self.route.sink

    @property
    def priority(self) -> int:
        return self.route.priority

    @property
    def origin(self) -> str:
        return owner(self.shipment)

    def __lt__(self, other: "QueuedPacket") -> bool:
        return self.rank < other.rank


class NameParts(Struct, frozen=True):
    """What the name of a stored packet tells about it."""

    shipment: str
    number: int
    is_hollow: bool
    hops: int


def parse_name(name: str) -> NameParts | None:
    """The reverse of `QueuedPacket.name`."""
    match = re.fullmatch(_NAME, name)
    if not match:
        return None
    hops = min(int(match[5] or 0), 99)
    return NameParts(f"{match[1]}/{match[2]}", int(match[3]), bool(match[4]), hops)
