"""The handle of a queued packet, and its name in a store."""

import re

from msgspec import Struct

from bus.link.rates import Pace
from bus.names import ID, NODE, owner
from bus.streams import Topic

_NAME = re.compile(rf"({NODE})\.({ID})\.(\d+)(\.hollow)?(?:\.hop(\d+))?")


class RouteClass(Struct, frozen=True):
    """Packets that may all take the same ways out."""

    sink: str
    is_child: bool  # They are our own child packets, and need no splitting for this sink.
    priority: int
    avoid: frozenset[str] = frozenset()  # Next hops that they have come through.
    pace: Pace | None = None  # The limit of the send that they belong to.
    asked_on: Topic | None = None  # Of the fetch that they answer.


class QueuedPacket(Struct, eq=False):
    shipment: str
    number: int
    is_hollow: bool
    route: RouteClass
    came_by: tuple[str, ...]
    size: int
    rank: tuple[int, int]  # Within a priority, the lowest goes first.
    is_waiting: bool = False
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


def parse_name(name: str) -> tuple[str, int, bool, int] | None:
    """The shipment, the packet's number, whether it is hollow, and its hops so far."""
    match = _NAME.fullmatch(name)
    if not match:
        return None
    return f"{match[1]}/{match[2]}", int(match[3]), bool(match[4]), min(int(match[5] or 0), 99)
