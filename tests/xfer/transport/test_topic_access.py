"""Whose events and packets a node believes."""

import pytest
from msgspec import structs

from bus import keys, signed_streams
from bus.clock import Clock
from bus.errors import BusError
from bus.keys import SecretKey
from bus.signed_streams import Chain, Position, Topic
from tests.support import KEY, TOPIC, header
from tests.xfer.transport.support import queues_in
from xfer.base.actions import Arrived, ignore
from xfer.config.model import Peer
from xfer.formats.packet.jar import Manifest
from xfer.formats.packet.manifest import write_header
from xfer.ledger.fold import Ledger
from xfer.transport.relay import Relay
from xfer.transport.routes import Routes
from xfer.transport.topic_access import TopicAccess

ARCHIVE, SHIP, GUEST = SecretKey(b"a" * 32), SecretKey(b"s" * 32), SecretKey(b"g" * 32)
PEERS = {
    "summit": Peer(KEY.public),
    "ship": Peer(SHIP.public),
    "guest": Peer(GUEST.public, is_configured=False, is_admitted=True),
}


@pytest.fixture
def routes():
    routes = Routes("archive", Clock())
    routes.configure(PEERS)
    return routes


@pytest.fixture
def topic_access(routes):
    return TopicAccess(Ledger("archive"), ARCHIVE.public, routes, ignore)


@pytest.fixture
def arrive(routes, topic_access, tmp_path):
    """Returns a function that tells whether a packet signed with that key is delivered."""
    delivered, clock = [], Clock()
    queues = queues_in(tmp_path, clock, ignore)
    relay = Relay(
        Ledger("archive"),
        routes,
        topic_access,
        queues,
        lambda *got: delivered.append(got),
        clock,
        ignore,
    )

    def is_delivered(header, key, came_by, sinks):
        claimed = structs.replace(header, origin_key=keys.to_text(key.public))
        packet = Manifest(write_header(claimed), key).hollow()
        relay.on_arrived(Arrived(packet, came_by, sinks, ignore))
        return bool(delivered)

    return is_delivered


def batch(author, key, topic=TOPIC):
    start = Position("00000000000001-00000000")
    return signed_streams.seal(Chain(topic, author), start, b"", "2027-01-01T00:00:00.000000Z", key)


@pytest.mark.parametrize(
    ("events", "neighbour"),
    [
        (batch("summit", SHIP), "ship"),  # In the origin's name, with another key.
        (batch("ship", SHIP), "ship"),  # Its own words, in a topic where it has no part.
        (batch("summit", KEY), "guest"),  # One that was only invited relays nothing.
    ],
)
def test_a_neighbour_cannot_talk_its_way_into_a_topic(topic_access, events, neighbour):
    assert not topic_access.admits(events, neighbour)
    assert not topic_access.reaches(Chain(TOPIC, "archive"), neighbour)
    assert topic_access.admits(batch("summit", KEY), "summit")


def test_events_in_our_own_name_cut_the_link(topic_access):
    with pytest.raises(BusError):
        topic_access.admits(batch("archive", KEY), "summit")


def test_an_invited_senders_topic_reaches_nobody_that_it_names(topic_access):
    assert not topic_access.reaches(Chain(Topic("guest", ("archive", "ship")), "guest"), "ship")


@pytest.mark.parametrize(
    ("key", "via", "sinks", "is_delivered"),
    [
        (KEY, "summit", ("archive",), True),
        (KEY, "ship", ("archive",), True),
        (SHIP, "ship", ("archive",), False),
        (KEY, "guest", ("archive",), False),
        (KEY, "summit", ("archive", "ship"), False),
    ],
)
def test_a_packet_must_bear_its_origins_key_and_go_where_it_says(
    arrive, key, via, sinks, is_delivered
):
    assert arrive(header(), key, (via,), sinks) == is_delivered


def test_a_packet_in_our_own_name_must_bear_our_key(arrive):
    assert not arrive(header(origin="archive"), SHIP, ("archive", "ship"), ("archive",))


def test_the_way_that_a_topic_came_outlasts_a_change_of_routes(routes, topic_access):
    """`ship` is at first also on the way onward, as in a loop that is then mended."""
    topic = Topic("unlisted", ("summit",))
    routes.configure(PEERS | {"summit": Peer(KEY.public, via=("ship",))})
    assert topic_access.admits(batch("unlisted", GUEST, topic), "ship")
    routes.configure(PEERS)
    assert topic_access.reaches(Chain(topic, "summit"), "ship")


def test_a_sink_that_repeats_an_origins_events_cannot_give_it_a_new_key(topic_access):
    topic = Topic("unlisted", ("summit",))
    for neighbour in ("ship", "summit"):
        assert topic_access.admits(batch("unlisted", GUEST, topic), neighbour)
    assert not topic_access.admits(batch("unlisted", KEY, topic), "summit")


def test_a_guest_that_bears_a_members_name_hears_only_its_own_topics_and_ours(topic_access):
    for origin, hears in {"summit": False, "guest": True, "archive": True}.items():
        assert (
            topic_access.reaches(Chain(Topic(origin, ("archive", "guest")), origin), "guest")
            == hears
        )


def unsigned(topic, author, key=GUEST):
    return signed_streams.Batch(Chain(topic, author), Position(), key.public, b"")


def large_topics(origin):
    sinks = tuple(f"{number:063}" for number in range(990))
    return [Topic(origin, ("archive", f"s{number}", *sinks)) for number in range(150)]


def test_an_origin_with_endless_topics_costs_a_relay_neither_its_link_nor_other_origins(
    topic_access,
):
    for author, key in [("rogue", GUEST), ("ship", SHIP)]:
        admitted = [
            topic_access.admits(unsigned(t, author, key), "ship") for t in large_topics("rogue")
        ]
        assert admitted[0] and not admitted[-1]
    assert topic_access.admits(unsigned(large_topics("honest")[0], "honest"), "ship")
    with pytest.raises(BusError, match="past the limit"):
        for topic in large_topics("ship"):
            topic_access.admits(unsigned(topic, "ship", SHIP), "ship")


def test_a_neighbour_gains_little_by_making_up_origins(topic_access):
    sinks = large_topics("any")[0].sinks
    made_up = [unsigned(Topic(f"o{number}", sinks), f"o{number}") for number in range(600)]
    assert 500 < sum(topic_access.admits(each, "ship") for each in made_up) < 550


def test_ten_topics_of_two_hundred_sinks_are_within_the_limit(topic_access):
    for number in range(10):
        topic = Topic("far", tuple(f"observatory-{number}-{sink}" for sink in range(200)))
        for author in ("far", *topic.sinks):
            assert topic_access.admits(unsigned(topic, author), "ship")
