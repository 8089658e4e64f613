from bus.clock import Clock
from bus.signed_streams import Topic
from tests.support import KEY, shipment
from tests.xfer.transport.support import queues_in
from xfer.base.actions import Passed
from xfer.base.ranges import Ranges
from xfer.config.model import Peer
from xfer.formats.events import Asked, Planned
from xfer.ledger.fold import Fact, Ledger, OpenShipment
from xfer.transport.relay import Relay
from xfer.transport.routes import Routes


def test_a_disk_for_one_sink_vouches_for_no_packet_of_another(tmp_path):
    topic, clock, said = Topic("summit", ("near", "ship")), Clock(), []
    known = OpenShipment(topic, Planned(shipment(), topic.sinks, "xxh3"))
    routes = Routes("base", clock)
    routes.configure(dict.fromkeys(topic.sinks, Peer(KEY.public)))
    queues = queues_in(tmp_path, clock, said.append)
    ledger = Ledger("base", shipments={shipment(): known})
    relay = Relay(ledger, routes, None, queues, None, clock, said.append)
    relay.on_passed(Passed(shipment(), 0, "ship", "ship", loaded_us=7))
    relay.on_passed(Passed(shipment(), 0, "near", "near"))
    for sink in topic.sinks:
        relay.on_fact(Fact(topic, "summit", Asked(shipment(), sink, 1, Ranges([0])), known))
    assert [post.events[0].loaded_us for post in said] == [0, 7]
