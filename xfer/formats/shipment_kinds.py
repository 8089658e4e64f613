"""The kinds of shipment, as types. The ledger parses each plan once, into `OpenShipment.kind`.

A `planned` line has no key for its kind, which follows from the optional keys that it has. A survey
is none of these kinds, because it has no plan: only its packet's header marks it.
"""

from msgspec import Struct

from xfer.base.ranges import Ranges
from xfer.formats.events import Planned


class Delivery(Struct, frozen=True):
    """Small files in one packet, or one large file in many. A sink may refuse single files."""


class AtomicSet(Struct, frozen=True):
    """Files that a sink delivers all together, or not at all."""

    files: int
    size: int  # The bytes that a sink reserves for it.
    has_notice: bool  # Its last file is a notice, which is delivered last and is never freed.
    is_local_copy: bool  # The origin is also a sink, and copies the originals into its inbox.


class Child(Struct, frozen=True):
    """The pieces of one packet of another shipment, on their way across a split hop."""

    ancestors: tuple[str, ...]  # The parent shipment first. A release of any also ends the child.
    onward_to: tuple[str, ...]  # The sinks that the rebuilt packet is for.
    came_by: tuple[str, ...]  # The nodes that the packet had passed when it was split.


class Query(Struct, frozen=True):
    """Asks a sink to read delivered files back, for an audit or for a fetch."""

    is_fetch: bool  # The sink is also to send the bytes, in a `Reply`.


class Reply(Struct, frozen=True):
    """Carries the bytes that a fetch asked for, from the sink to the node that asked."""

    query: str  # The name of the query's shipment.


ShipmentKind = Delivery | AtomicSet | Child | Query | Reply

FETCH = Query(is_fetch=True)
_DELIVERY = Delivery()


def kind_of(plan: Planned) -> ShipmentKind:
    """`Planned` explains the keys. If a faulty origin sets several kinds', the first here wins."""
    if plan.answers:
        return Reply(plan.answers)
    if plan.asks:
        return Query(plan.asks == "fetch")
    if plan.inherits:
        return Child(plan.inherits, plan.onward_to, plan.came_by)
    if plan.set_files:
        return AtomicSet(plan.set_files, plan.set_bytes, plan.notice, is_local_copy=bool(plan.lent))
    return _DELIVERY


def notice_of(kind: ShipmentKind) -> Ranges:
    """The index of the shipment's notice, or no index if it has none."""
    return Ranges([kind.files - 1] if isinstance(kind, AtomicSet) and kind.has_notice else [])
