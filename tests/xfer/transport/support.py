"""Queues that stand alone, for tests of the parts that use them."""

from msgspec import structs

from xfer.transport.spool.packet_store import PacketStore
from xfer.transport.spool.queues import QueuePolicy, Queues

_LENIENT = QueuePolicy(
    is_signed=lambda _: True,
    priority_of=lambda planned: planned.priority,
    pace_of=lambda _: None,
    asked_on=lambda _: None,
    avoided=lambda *_: frozenset(),
    is_open=lambda _: True,
    is_stalled=lambda _: False,
)


def queues_in(root, clock, emit, **policy):
    return Queues(PacketStore(root, lambda _: 0), structs.replace(_LENIENT, **policy), clock, emit)
