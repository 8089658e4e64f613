"""Build the events that let a reader do without the earlier streams of a chain.

A reader may miss streams: they were pruned, or their author lost them to a restored backup or a
wiped disk. So each stream opens by restating what still holds from the earlier ones. And a node
that is asked about a shipment which it does not have open says so.
"""

from bus.signed_streams import Chain, Position, Topic
from xfer.formats.events import Asked, Carried, Event, Planned, Restated, Unknown, Unloaded, Waiting
from xfer.ledger import open_shipment_limits
from xfer.ledger.fold import Fact, Ledger

_MOST_OPEN = 10_000  # A line of 240 kB. With more open, a later stream restates them.


def preface(ledger: Ledger, topic: Topic, is_complete: bool = True) -> list[Event]:
    """The events that open a new stream of this node's.

    The ledger must have folded all that this node has written on the topic. If damage has prevented
    that, `is_complete` is false, and the preface does not say which shipments are open.
    """
    carriers, ids = ledger.carriers.get(topic, {}), ledger.open_ids.get(topic, {})
    said: list[Event] = [Carried(name, onward=not came) for name, came in carriers.items()]
    if topic == Topic(ledger.node):
        said += [Unloaded(peer, loaded_us) for peer, loaded_us in ledger.loads.items()]
        said += ledger.decisions.standing()
    elif topic.origin == ledger.node and is_complete and len(ids) <= _MOST_OPEN:
        said.append(Restated(tuple(ids), ledger.highest.get(topic, "")))
    own = ledger.positions.get(Chain(topic, ledger.node), Position())
    return [*said, *ledger.restored_sinks.restated(ledger.node, topic, own)]


def replies(ledger: Ledger, fact: Fact) -> list[Event]:
    """The answer to a plan or a question whose shipment this node does not have open."""
    event, is_ours = fact.event, fact.topic.origin == ledger.node
    if isinstance(event, Planned | Asked) and not (fact.shipment or is_ours):
        if not ledger.has_no_room_for(event.shipment):
            return [Unknown(event.shipment, ledger.highest.get(fact.topic, ""))]
        # The origin's quota is spent, and `unknown` would make it plan the shipment again at once.
        # Only a sink answers here. A relay answers when a packet comes.
        if ledger.node in (event.to if isinstance(event, Planned) else (event.sink,)):
            reason = open_shipment_limits.REASON.format(fact.topic.origin, ledger.node)
            return [Waiting(event.shipment, reason)]
    return []
