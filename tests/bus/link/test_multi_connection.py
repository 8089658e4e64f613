"""Real sockets on loopback. The clock is the test's, and so is the round trip that they see."""

import errno
import random
import time
from collections import deque

import pytest
import zmq

from bus import keys, wire
from bus.clock import Clock
from bus.link import multi_connection, socket_options
from bus.link.address import Address
from bus.link.dialler import Dial
from bus.link.messages import MARK, Attach, Bye, ExtrasRequest, Slice
from bus.link.multi_connection import LINK_EXTRAS
from bus.link.rates import Timetable
from bus.link.receive_credit import ReceiveBudget
from bus.link.session import Down, Neighbour, PacketArrived, Session, Transmit, Up
from bus.link.sockets import Sockets

KEYS = {name: keys.SecretKey(name.encode().ljust(32)) for name in ("hub", "a", "b")}
PACKET = memoryview(random.randbytes(4 << 20))


class End:
    def __init__(self, name, network):
        self.name, self.clock = name, network.clock
        self.sockets = Sockets(
            name=name, key=KEYS[name], clock=self.clock, handler=self, tcp_info=network
        )
        self.neighbours = {peer: Neighbour(peer, self.clock, ReceiveBudget()) for peer in KEYS}
        self.sessions, self.up, self.actions = {}, {}, deque()
        self.reasons, self.packets = [], 0

    def peer_with(self, curve_key):
        return next((n for n, k in KEYS.items() if keys.curve_public(k.public) == curve_key), None)

    def connected(self, link, peer):
        neighbour = self.neighbours[peer]
        self.sessions[link] = Session(
            link, name=self.name, peer=neighbour, clock=self.clock, emit=self.actions.append
        )

    def received(self, link, frames):
        self.sessions[link].on_frames(frames)

    def disconnected(self, link, reason):
        self.sessions[link].end(reason)

    def unreachable(self, peer, reason, final):
        assert peer in KEYS

    def turn(self):
        self.sockets.tick()
        self.sockets.read(self.sockets.wait((), 0.001))
        for session in self.sessions.values():
            session.flush()
        while self.actions:
            match self.actions.popleft():
                case Transmit(link, frames):
                    self.sockets.send(link, frames)
                case Up(link, peer):
                    self.up[peer] = self.sessions[link]
                case Down(link, peer, reason, mismatch=mismatch):
                    self.sockets.close(link, is_mismatched=bool(mismatch))
                    self.up.pop(peer, None)
                    self.reasons.append(reason)
                case PacketArrived(link, _, serial, _, data):
                    assert bytes(data) == PACKET.obj
                    self.packets += 1
                    self.sessions[link].take(serial, True)

    def limit(self, rate):
        self.neighbours["hub"].throttle.timetable = Timetable(((0, rate),))

    def links(self):
        return set(self.sockets._multi_connection._links.values())

    def extras(self):
        return sum(len(link.extras) for link in self.links())


class Network:
    def __init__(self):
        self.clock, self.round_trip_s = Clock(), 0.1
        self.hub = End("hub", self)
        self.address = self.hub.sockets.listen(Address("127.0.0.1", 0), self.hub)
        self.ends = [self.hub]

    def least_round_trip_s(self, connection):
        return self.round_trip_s

    def bytes_received(self, connection):
        return 0

    def dial(self, name):
        self.ends.append(end := End(name, self))
        end.sockets.dial([Dial("hub", KEYS["hub"].public, self.address, {})])
        self.until(lambda: end.up and name in self.hub.up)
        return end

    def until(self, condition, step_s=0.0):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            self.clock.now_s += step_s
            for end in self.ends:
                end.turn()

    def send(self, near, far):
        """One packet, in a tenth of a second."""
        before = far.packets
        near.up[far.name].send_packet(b"packet", PACKET, 5)
        self.until(lambda: far.packets > before)
        self.clock.now_s += 0.11
        for end in self.ends:
            end.turn()

    def dial_with_extras(self, name="a"):
        self.send(end := self.dial(name), self.hub)
        self.until(lambda: end.extras() == LINK_EXTRAS == self.hub.extras())
        return end

    def answer_to(self, name, frames):
        """On a connection of its own."""
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.curve_serverkey = 0, keys.curve_public(KEYS["hub"].public)
            dealer.curve_publickey = keys.curve_public(KEYS[name].public)
            dealer.curve_secretkey = KEYS[name].curve_secret()
            dealer.connect(f"tcp://{self.address}")
            dealer.send_multipart(frames)
            self.until(lambda: dealer.poll(0))
            return wire.decode(dealer.recv(), Bye)


@pytest.fixture
def network():
    yield (network := Network())
    for end in network.ends:
        end.sockets.shut_down()


def bytes_given_to_extras(link):
    """Counts unacknowledged bytes too, as a packet can arrive before any acknowledgement does."""
    loads = [link.striper._loads[extra] for extra in link.extras]
    return sum(load.capacity + load.in_flight for load in loads)


@pytest.mark.parametrize("is_pulled", [False, True])
def test_a_long_fat_link_gains_connections_while_data_flows_either_way(network, is_pulled):
    hub, a = network.hub, network.dial("a")
    near, far = (hub, a) if is_pulled else (a, hub)
    for _ in range(2):
        network.send(near, far)
        network.until(lambda: a.extras() == hub.extras() == LINK_EXTRAS)
        (link,) = near.links()
        before = bytes_given_to_extras(link)
        network.send(near, far)
        assert bytes_given_to_extras(link) > before
        network.until(lambda: not any(each.granted for each in a.links()), step_s=0.1)
        network.until(lambda: a.extras() == hub.extras() == 0)
        network.clock.now_s += 10
        a.turn()
    assert not a.reasons + hub.reasons


@pytest.mark.parametrize(("round_trip_s", "has_extras"), [(0.6, True), (0.1, False)])
def test_a_steady_flow_gains_connections_by_its_bytes_a_round_trip(
    network, round_trip_s, has_extras
):
    network.round_trip_s = round_trip_s
    a = network.dial("a")
    a.limit(2 << 20)
    a.up["hub"].send_packet(b"", PACKET, 5)
    count = network.hub.neighbours["a"]
    for part in range(1, 41):  # A twentieth of a second each.
        network.clock.now_s += 0.05
        network.until(lambda part=part: count.received_bytes >= part * 100_000)
    assert any(link.granted for link in a.links()) == has_extras


def test_a_short_link_stays_one_connection(network):
    network.round_trip_s = 0.001
    a = network.dial("a")
    for _ in range(2):
        network.send(a, network.hub)
    assert not any(link.is_sliced for end in network.ends for link in end.links())


def test_losing_an_extra_ends_the_link_and_the_packet_resumes(network):
    hub, a = network.hub, network.dial_with_extras()
    count, before = a.neighbours["hub"], a.neighbours["hub"].sent_bytes
    a.limit(4 << 20)
    a.up["hub"].send_packet(b"cut", PACKET, 5)
    network.until(lambda: count.sent_bytes - before > 1 << 20, step_s=0.01)
    extra, _ = next(iter(a.sockets._multi_connection.diallers.values()))
    with socket_options.borrowed(extra._fd) as connection:
        connection.shutdown(2)
    network.until(lambda: a.reasons and hub.reasons)
    assert a.reasons == hub.reasons == ["the connection was lost"]
    assert a.extras() == hub.extras() == 0

    a.limit(None)
    network.clock.now_s += 1
    network.until(lambda: a.up and hub.up)
    before = hub.neighbours["a"].received_bytes
    a.up["hub"].send_packet(b"cut", PACKET, 5)
    network.until(lambda: hub.packets == 2)
    assert hub.neighbours["a"].received_bytes - before < 3 << 20


def test_an_extra_needs_the_links_key_its_ticket_and_a_place(network):
    hub, _ = network.hub, network.dial_with_extras()
    network.dial("b")
    (link,) = (link for link in hub.links() if link.granted)
    attach = [MARK, wire.encode(Attach(link.ticket))]
    assert network.answer_to("a", attach)
    link.granted += 1
    assert network.answer_to("b", attach)
    assert network.answer_to("a", [MARK, wire.encode(Attach(bytes(16)))])
    assert network.answer_to("a", [MARK, wire.encode(Slice(0, b""))])
    assert hub.extras() == LINK_EXTRAS and not hub.reasons


def test_extras_go_with_their_link_and_the_reason_is_heard(network):
    hub, a = network.hub, network.dial_with_extras()
    hub.up["a"].send_packet(b"", PACKET, 5)
    hub.up["a"].close("its key is no longer known here")
    network.until(lambda: a.reasons)
    assert a.reasons == hub.reasons == ["its key is no longer known here"]
    assert not hub.sockets._listener._connections and not a.sockets._multi_connection.diallers


def test_all_links_together_have_a_bounded_number_of_extras(network, monkeypatch):
    network.dial_with_extras()
    hub, b = network.hub, network.dial("b")
    monkeypatch.setattr(multi_connection, "NODE_EXTRAS", LINK_EXTRAS + 1)
    network.send(b, hub)
    network.until(lambda: b.extras() and hub.extras() > LINK_EXTRAS)
    assert [link.granted for link in b.links()] == [1]


@pytest.mark.parametrize("sockets_left", [0, 1])
def test_a_link_does_without_the_extras_that_it_has_no_descriptors_for(
    network, monkeypatch, sockets_left
):
    hub, a, make, made = network.hub, network.dial("a"), zmq.Context.socket, []

    def scarce(context, kind):
        if context is not a.sockets._local.context:
            return make(context, kind)
        if len(made) == sockets_left:
            raise zmq.ZMQError(errno.EMFILE)
        made.append(make(context, kind))
        return made[-1]

    monkeypatch.setattr(zmq.Context, "socket", scarce)
    network.send(a, hub)
    (link,) = a.links()
    network.until(lambda: link.ticket and not a.sockets._multi_connection.diallers)
    network.send(a, hub)
    assert [socket.closed for socket in made] == [True] * sockets_left
    assert not a.extras() and not a.reasons


def test_a_bad_message_ends_the_link_though_its_connection_was_just_given_up(network):
    hub, _ = network.hub, network.dial_with_extras()
    (link,) = hub.links()
    extra, due = link.extras[0], link.striper._due
    for number, message in ((due + 1, b"junk"), (due, wire.encode(ExtrasRequest(0)))):
        hub.sockets._multi_connection.received(
            extra, [MARK, wire.encode(Slice(number, MARK)), message]
        )
    assert not hub.links()
