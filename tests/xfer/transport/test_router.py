"""The router, with real routes and queues, and links that only record what they are given."""

import pytest

from bus import wire
from bus.clock import Clock
from bus.link.session import PacketTaken
from tests.support import KEY, header, shipment
from tests.xfer.transport.support import queues_in
from xfer.base.actions import Passed, Rerouted
from xfer.config.model import Peer
from xfer.transport.links.link import Label
from xfer.transport.router import Router
from xfer.transport.routes import Advert, LiveRoute, Routes


class FakeLink:
    def __init__(self, link, peer, room=9):
        self.link, self.peer, self.room = link, peer, room
        self.labels, self.withdrawn, self.adverts = [], [], []

    def wants_packet(self, size, priority):
        return len(self.labels) < self.room

    def send_packet(self, label, data, priority, pace=None):
        self.labels.append(wire.decode(label, Label))
        return len(self.labels)

    def withdraw(self, serial):
        self.withdrawn.append(serial)

    def send_control(self, data, label):
        self.adverts.append(wire.decode(data, Advert))


class Hop:
    """The node `summit`, which reaches `archive` directly or through two relays."""

    def __init__(self, root):
        self.said, self.behind, clock = [], set(), Clock()
        self.routes = Routes("summit", clock)
        self.routes.configure(
            {
                "archive": Peer(KEY.public, via=("east", "west"), min_priority=3),
                "east": Peer(KEY.public),
                "west": Peer(KEY.public),
            }
        )
        self.queues = queues_in(root, clock, self.said.append, avoided=self.routes.avoided)
        self.router = Router(
            self.routes, self.queues, lambda n: n not in self.behind, self.said.append
        )

    def relay(self, number, name, room=9):
        self.router.live_link_up(link := FakeLink(number, name, room))
        advert = Advert(live={"archive": LiveRoute(0, [])})
        self.router.on_advert(link, memoryview(wire.encode(advert)))
        return link

    def queue(self, *numbers, priority=5, came_by=()):
        for number in numbers:
            first = header(sinks=("archive",), number=number)
            self.queues.add(first, ["archive"], memoryview(b"jar"), came_by=came_by)
            self.queues.reorder(shipment(number), priority)
        self.pump()

    def pump(self):
        for _ in range(9):
            self.router.pump()


@pytest.fixture
def hop(tmp_path):
    return Hop(tmp_path)


def test_links_share_the_packets_and_one_takes_over_those_of_a_link_that_fails(hop):
    east, west = hop.relay(1, "east", room=1), hop.relay(2, "west")
    hop.router.tick()
    hop.queue(1, 2, 3)
    assert (len(east.labels), len(west.labels)) == (1, 2)
    hop.router.link_down(east.link)
    hop.router.tick()
    hop.pump()
    assert west.labels[2] == east.labels[0] and hop.said == [Rerouted("archive")]


def test_no_packet_goes_before_the_bus_has_put_its_events_on_that_link(hop):
    east = hop.relay(1, "east")
    hop.behind.add(east.link)
    hop.queue(1)
    assert not east.labels
    hop.behind.clear()
    hop.pump()
    assert [(label.sinks, label.came_by) for label in east.labels] == [(("archive",), ("summit",))]


def test_a_packet_never_goes_back_to_a_relay_that_it_came_through(hop):
    east = hop.relay(1, "east")
    hop.queue(1, came_by=("ship", "east"))
    west = hop.relay(2, "west")
    hop.pump()
    assert not east.labels and west.labels[0].came_by == ("ship", "east", "summit")


def test_min_priority_and_adverts_are_for_a_live_link_and_not_for_a_disk(hop):
    hop.router.live_link_up(network := FakeLink(1, "archive"))
    hop.router.link_up(disk := FakeLink(-1, "archive"), loaded_us=7)
    hop.queue(1, priority=2)
    assert not network.labels and network.adverts and not disk.adverts
    hop.router.on_taken(PacketTaken(disk.link, 1, True))
    assert hop.said == [Passed(shipment(1), 0, "archive", "archive", loaded_us=7)]


@pytest.mark.parametrize(("came_by", "is_kept"), [((), False), (("ship",), True)])
def test_a_refused_packet_is_kept_only_if_it_cannot_be_made_again_here(hop, came_by, is_kept):
    east = hop.relay(1, "east")
    hop.queue(1, came_by=came_by)
    hop.router.on_taken(PacketTaken(east.link, 1, False))
    assert len(hop.queues) == is_kept


def test_a_released_packet_is_withdrawn_from_its_link(hop):
    east = hop.relay(1, "east")
    hop.queue(1, 2)
    hop.queues.release(shipment(2))
    hop.router.tick()
    assert east.withdrawn == [2]
