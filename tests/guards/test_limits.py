"""What is past a limit is refused by name. What is absurd but within them costs only its size."""

from contextlib import closing

import pytest
import zmq
from msgspec import structs

from bus import wire
from bus.broadcast import Events, Have
from bus.link.address import Address
from bus.link.messages import CONTROL, CONTROL_LIMIT, PACKET_LIMIT, Chunk
from bus.signed_streams import Chain, Position, Topic
from scenarios.proxy import DOWN, Proxy
from tests import forging, support
from tests.guards.mock import SITE, key_of
from tests.support import MIB, wait_until, write
from xfer.base.ranges import Ranges
from xfer.config.home import Home
from xfer.config.model import Peer
from xfer.formats.events import Asked, Dropped, Holds, Packed, Receipt, Released, Waiting
from xfer.formats.packet.jar import NESTING_LIMIT
from xfer.formats.packet.manifest import MANIFEST_LIMIT
from xfer.transport.links.link import HOP_LIMIT

EVERY = Ranges.parse("0-999999999999999")


@pytest.mark.parametrize(
    ("lane", "limit", "cause"),
    [
        (5, PACKET_LIMIT, "a packet is past the limit of 64 MiB"),
        (CONTROL, CONTROL_LIMIT, "a control message is past the limit of 4 MiB"),
    ],
)
def test_a_transfer_past_its_limit_is_refused_at_its_first_byte(node, lane, limit, cause):
    for size in (limit + 1, 1 << 63):
        guest = node.mock("guest")
        guest.dealer.send_multipart([wire.encode(Chunk(lane, size, 0, True, 1)), b"x"])
        assert guest.cut_off() == cause
    assert node.is_unharmed() and cause in node.logged()


def test_a_manifest_past_its_limit(node):
    guest = node.mock("guest")
    header = structs.replace(guest.plan(), inboxes=("x" * MANIFEST_LIMIT,))
    assert not guest.is_kept(guest.jar(header))
    assert node.is_unharmed() and "its manifest is past the limit of 4 MiB" in node.logged()


def nested(mock, depth, inherits=()):
    """A packet, inside a child packet, and so on. Each one names all that lie within it."""
    header = mock.plan()
    jar = mock.jar(header)
    for _ in range(depth):
        names = inherits or header.names
        header = mock.plan(inherits=names, onward_to=(SITE,), came_by=(mock.name,))
        jar = forging.jar(header, mock.key, [forging.entry(header, b"parent.jar", jar)])
    return jar


def test_nesting_past_its_limit(node):
    rogue = node.mock("rogue")
    assert not rogue.is_kept(nested(rogue, NESTING_LIMIT + 1))
    assert node.is_unharmed() and "past the limit of packets nested 8 deep" in node.logged()
    assert rogue.is_kept(nested(rogue, NESTING_LIMIT))
    rogue.until((node.inbox / "a").exists)


def test_a_route_past_its_limit(node):
    rogue, hops = node.mock("rogue"), tuple(f"hop{n}" for n in range(HOP_LIMIT - 1))
    packet = rogue.jar(rogue.plan(("mirror",)))
    assert not rogue.is_kept(packet, ("mirror",), hops)
    assert "past the limit of 16 hops" in rogue.hear(Dropped).reason
    rogue.offer(packet, ("mirror",), (*hops, "more"))
    assert "length <= 16 - at `$.came_by`" in rogue.cut_off()
    assert node.is_unharmed() and not list(node.home.path.glob("queue/*/*"))


def test_a_header_that_a_relay_could_not_use(node):
    rogue = node.mock("rogue")
    header = rogue.plan(("mirror",))
    for field, value in {
        "names": (header.shipment, "a/" * (MIB // 2)),  # Each prefix of a name is held.
        "priority": 10,  # The lane of control messages.
        "rank": 1 << 63,  # A child's plan must quote it.
        "packets": (1 << 40) + 1,
        "sinks": ("../outside",),
        "origin_key": "a" * MIB,
    }.items():
        assert not rogue.is_kept(rogue.jar(structs.replace(header, **{field: value})), ("mirror",))
        node.await_logged(f"at `$.{field}")
    assert node.is_unharmed()


def test_a_survey_cannot_pass_for_a_piece_of_a_packet(node):
    rogue = node.mock("rogue")
    header = structs.replace(rogue.plan(inherits=(support.shipment(),)), purpose="survey")
    beyond = forging.entry(header, b"parent.jar", size=5, offset=4)
    assert not rogue.is_kept(forging.jar(header, rogue.key, [beyond]))
    assert node.is_unharmed() and "its manifest contradicts itself" in node.logged()


def test_huge_counts_and_ranges_at_a_sink(node):
    guest = node.mock("guest")
    header = guest.plan(packets=1 << 40)
    topic, name = header.bus_topic(), header.shipment
    guest.say(topic, Asked(name, SITE, 1, EVERY))
    assert guest.hear(Holds).lacks == EVERY
    piece = forging.entry(header, b"huge", size=1 << 62)
    assert not guest.is_kept(forging.jar(header, guest.key, [piece]))
    assert "No space left on device" in guest.hear(Waiting).reason
    guest.say(topic, Packed(name, "", 1 << 62, 1 << 62), Released(name, EVERY))
    guest.settle()
    node.restart()
    assert node.is_unharmed()


def test_huge_counts_and_ranges_at_an_origin(guarded):
    node = guarded.start(watch_to=["rogue"])
    rogue = node.mock("rogue")
    header = rogue.receive().header
    name, digest = header.shipment, rogue.hear(Packed).digest
    rogue.say(
        header.bus_topic(),
        Holds(name, "rogue", 1 << 62, EVERY, EVERY, EVERY, unloaded=("site:" + "9" * 5000,)),
        f"rechecked shipment={name} good={EVERY} bad={EVERY}",
        f"refused shipment={name} index={1 << 62} path=a reason=none",
        Receipt(name, digest, b"\0", "", had=EVERY, refused=EVERY),
    )
    assert not rogue.hear(Released).delete
    assert node.is_unharmed() and node.original.exists()


def test_a_place_past_the_end_of_any_stream(node):
    guest = node.mock("guest")
    guest.settle()
    chain = Chain(Topic("guest", (SITE,)), SITE)
    stream = guest.until(lambda: [b.start.stream for b in guest.batches if b.chain == chain])[0]
    node.restart()
    (guest := node.mock("guest")).settle()
    guest.until(lambda: any(b.chain == chain and b.start.stream > stream for b in guest.batches))
    guest = node.mock("guest", have=Have([(chain, Position(stream, (1 << 64) - 1))]))
    assert "at `$.positions[0][1][1]`" in guest.cut_off()
    assert node.is_unharmed()


def test_a_message_that_would_swell_in_memory(node):
    guest, count = node.mock("guest"), CONTROL_LIMIT - 8
    guest.session.send_control(b"\xdd" + count.to_bytes(4) + (b"\x81\xa0" * 400 + b"\0") * 5000)
    assert "malformed message" in guest.cut_off()
    guest = node.mock("guest")
    batch = guest.author.batch(Topic("guest", ("a",) * MIB), "hello")
    guest.tell(Events(batch.text))
    assert "past the limit of 1,000 sinks" in guest.cut_off()
    assert node.is_unharmed()


def test_endless_topics(node):
    guest, sinks = node.mock("guest"), tuple(f"{n:063}" for n in range(500))
    for number in range(100):
        guest.say(Topic("guest", (*sinks, f"s{number}")), "hello")
    assert "past the limit" in guest.cut_off()
    assert node.is_unharmed() and len(list(node.home.log.glob("guest*"))) < 20


def test_many_connections_hold_no_more_than_a_few(node):
    mocks = []
    for _ in range(5):
        mocks.append(guest := node.mock("guest"))
        guest.dealer.send_multipart([wire.encode(Chunk(CONTROL, CONTROL_LIMIT, 0, True)), b"x"])
        assert guest.dealer.poll(30_000)
    assert node.is_unharmed() and "more than 3 connections" in node.logged()


def test_a_message_of_many_frames(node):
    guest = node.mock("guest")
    guest.dealer.send_multipart([wire.encode(Chunk(5, 1, 0, True, 1)), *[b""] * 20_000])
    assert guest.cut_off() == "a message has the wrong number of frames"
    assert node.is_unharmed()


def test_many_unfinished_files_do_not_use_up_a_sinks_descriptors(node):
    guest = node.mock("guest")
    for _ in range(400):
        header = guest.plan(packets=2)
        guest.say(header.bus_topic(), Asked(header.shipment, SITE, 1, EVERY))
    guest.settle()
    guest.until(lambda: len(guest.events(Holds)) + len(guest.events(Waiting)) == 400)
    assert not guest.events(Waiting) and node.is_unharmed()


@pytest.mark.parametrize(
    "plan", [{"priority": 99}, {"inherits": ("a/" * (MIB // 2),)}], ids=["priority", "names"]
)
def test_a_plan_that_a_relay_could_not_use_after_a_restart(node, plan):
    rogue = node.mock("rogue")
    header = rogue.plan(("mirror",), **plan)
    header = structs.replace(header, names=(header.shipment,), parent=None)
    assert not rogue.is_kept(rogue.jar(header), ("mirror",))
    node.restart()
    assert node.is_unharmed()


def test_a_label_that_the_next_hop_would_refuse(node):
    rogue = node.mock("rogue")
    rogue.offer(rogue.jar(rogue.plan(("mirror",))), ("mirror",), came_by=("x" * MIB,))
    assert "at `$.came_by[0]`" in rogue.cut_off()
    assert node.is_unharmed()


def test_endless_chains_in_have(node):
    guest = node.mock("guest")
    for turn in range(12):
        topic = Topic(f"o{turn}", tuple(f"s{n}" for n in range(900)))
        guest.tell(Have([(Chain(topic, f"a{n}"), Position()) for n in range(900)]))
        guest.settle()
    assert node.is_unharmed()


def test_a_piece_with_a_huge_number_does_not_hold_up_a_sink(small_disk, guarded):
    small_disk("inbox", 8 * MIB)  # Unlike ext4, it allows a file of exabytes.
    write(guarded.inbox / "there")
    node = guarded.start()
    guest = node.mock("guest")
    header = structs.replace(guest.plan(packets=1 << 40), packet=1 << 39)
    piece = forging.entry(header, b"huge", size=1 << 62, offset=1 << 61, holes="some")
    assert guest.is_kept(forging.jar(header, guest.key, [piece]))
    guest.settle()
    node.restart()
    (guest := node.mock("guest")).say(header.bus_topic(), Asked(header.shipment, SITE, 1, EVERY))
    assert guest.hear(Holds).packets == Ranges([1 << 39])
    assert node.is_unharmed()


def test_nesting_that_understates_its_depth(node):
    rogue = node.mock("rogue")
    rogue.is_kept(nested(rogue, NESTING_LIMIT + 1, inherits=(support.shipment(),)))
    node.await_logged("past the limit of packets nested 8 deep")
    assert node.is_unharmed()


def test_one_peer_cannot_take_all_the_room_for_rebuilding(node):
    def is_begun(mock):
        header = mock.plan(packets=2, inherits=(support.shipment(),))
        piece = forging.entry(header, b"parent.jar", size=PACKET_LIMIT)
        return mock.is_kept(forging.jar(header, mock.key, [piece]))

    rogue = node.mock("rogue")
    assert [is_begun(rogue) for _ in range(4)] == [True, True, False, False]
    assert is_begun(node.mock("mirror")) and node.is_unharmed()


def test_a_message_that_would_not_fit_in_memory(node):
    """The link is slowed, so that this holds however late a busy machine lets the node look."""
    guest = node.mock("guest", bytes_per_s=100e6)
    guest.dealer.send_multipart([bytes(MIB)] * 500, copy=False)
    assert guest.monitor.poll(30_000)
    assert node.is_unharmed() and "past the limit of 40 MiB in all its frames" in node.logged()


def test_a_sink_cannot_fill_the_memory_of_the_node_that_dials_it(net, tmp_path):
    sink, file = key_of("sink"), write(tmp_path / "a")
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger, router.curve_server, router.curve_secretkey = 0, True, sink.curve_secret()
        with closing(Proxy(router.bind_to_random_port("tcp://127.0.0.1"), 100e6)) as proxy:
            peer = Peer(sink.public, Address("127.0.0.1", proxy.port))
            Home(net.summit.home).remember("sink", peer)
            net.start(file, "--move", to="sink")
            router.send_multipart([router.recv_multipart()[0], *[bytes(MIB)] * 500], copy=False)
            wait_until(lambda: "in all its frames" in str(net.events("disconnected")))
            assert proxy.passed[DOWN] < 250 * MIB and file.exists()
