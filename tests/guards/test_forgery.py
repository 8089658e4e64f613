"""No peer speaks for another, and nothing said once counts twice."""

import pytest
from msgspec import structs

from bus import keys
from bus.broadcast import Have
from bus.signed_streams import Chain, Position, Topic
from tests import forging
from tests.guards.mock import SITE, author
from tests.support import write
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Holds, Packed, Planned, Receipt, Released


def receipt_for(mock):
    """Take the next packet, and return its topic and the receipt that its sink would give."""
    header = mock.receive().header
    digest = mock.hear(Packed, header.shipment).digest
    return header.bus_topic(), Receipt(header.shipment, digest, b"/in", "marker")


def is_open(node, mock):
    mock.settle()
    return node.original.exists() and " released " not in node.logged()


def test_a_relay_cannot_forge_or_replay_its_sinks_receipt(guarded):
    node = guarded.start(watch_to=["far"])
    relay, far = node.mock("rogue"), author("far")
    topic, receipt = receipt_for(relay)  # It has acknowledged the packet too.
    relay.say(topic, receipt)
    relay.pass_on(author("far", signed_by="rogue").batch(topic, receipt))
    relay.pass_on(far.batch(Topic(SITE, ("far", "rogue")), receipt))
    assert is_open(node, relay)
    assert "events in the name of far are signed by another key" in node.logged()
    relay.pass_on(true := far.batch(topic, receipt))
    relay.until(lambda: not node.original.exists())

    write(node.home.path / "draft").rename(node.original)  # The same name and bytes.
    _, second = receipt_for(relay)
    relay.pass_on(true, true)
    relay.settle()
    altered = true.text.replace(receipt.shipment.encode(), second.shipment.encode())
    altered = altered.replace(receipt.digest.encode(), second.digest.encode())
    relay.pass_on(structs.replace(true, text=altered))
    assert "in the name of far have a bad signature" in relay.cut_off()
    assert node.is_unharmed() and node.original.exists()
    assert f"released shipment={second.shipment}" not in node.logged()


def test_one_sink_cannot_confirm_for_another_or_release(guarded):
    node = guarded.start(watch_to=["mirror", "rogue"])
    rogue = node.mock("rogue")
    topic, receipt = receipt_for(rogue)
    rogue.say(topic, receipt, receipt)
    rogue.pass_on(author("mirror", signed_by="rogue").batch(topic, receipt))
    rogue.say(topic, Holds(receipt.shipment, "mirror", 1 << 62, Ranges([0])))
    assert is_open(node, rogue)
    assert "events in the name of mirror are signed by another key" in node.logged()
    release = Released(receipt.shipment, Ranges([0]))
    rogue.say(topic, release)
    rogue.pass_on(author(SITE, signed_by="rogue").batch(topic, release))
    assert "events in the name of site are signed by another key" in rogue.cut_off()
    node.restart()  # What it said is in the log now, and still counts for nothing.
    assert node.is_unharmed() and node.original.exists()
    mirror = node.mock("mirror")
    mirror.say(*receipt_for(mirror))
    mirror.until(lambda: not node.original.exists())


def test_a_receipt_for_other_bytes_frees_nothing(guarded):
    node = guarded.start(watch_to=["rogue"])
    rogue = node.mock("rogue")
    topic, receipt = receipt_for(rogue)
    rogue.say(topic, structs.replace(receipt, digest="0" * 64))
    assert not rogue.hear(Released, receipt.shipment).delete
    assert node.is_unharmed() and node.original.exists()
    assert "its receipt does not confirm it" in node.said()


@pytest.mark.parametrize("origin", ["far", "unlisted"])
def test_only_its_origin_and_its_sink_free_what_a_relay_holds(node, origin):
    """`rogue` carries the origin's words here, and `mirror` is the second sink."""
    carrier, sinks, true = node.mock("rogue"), ("mirror", "summit"), author(origin)
    earlier, header = carrier.plan(sinks, by=true), carrier.plan(sinks, by=true)
    topic, name = header.bus_topic(), header.shipment
    carrier.pass_on(old := true.batch(topic, Released(earlier.shipment)))
    packet = forging.jar(header, true.key, [forging.entry(header, b"a")])
    assert carrier.is_kept(packet, ("summit",), (origin,))
    (queued,) = node.home.path.glob("queue/summit/*.jar")

    rogue, receipt = node.mock("mirror"), Receipt(name, "0" * 64, b"/in", "marker")
    rogue.pass_on(old)
    rogue.say(topic, Released(name), receipt)
    rogue.pass_on(author(origin, signed_by="mirror").batch(topic, Released(name)))
    rogue.pass_on(author("summit", signed_by="mirror").batch(topic, receipt))
    rogue.pass_on(author(origin, "mirror").batch(Topic(origin, ("mirror",)), Released(name)))
    rogue.settle()
    assert f"events in the name of {origin} are signed by another key" in node.logged()
    carrier.pass_on(true.batch(topic, Asked(name, "summit", 1, Ranges([0]))))
    assert carrier.hear(Holds, name).packets == Ranges([0]) and queued.exists()
    carrier.pass_on(true.batch(topic, Released(name)))
    carrier.until(lambda: not queued.exists())
    assert node.is_unharmed()


def test_a_replayed_shipment_is_not_delivered_again(node):
    relay, far = node.mock("rogue"), author("far")
    header = relay.plan(by=far)
    plan = far.batch(header.bus_topic(), Planned(header.shipment, (SITE,), "xxh3"))
    packet = forging.jar(header, far.key, [forging.entry(header, b"a")])
    relay.pass_on(plan)
    assert relay.is_kept(packet, came_by=("far",))
    relay.hear(Receipt)
    (node.inbox / "a").unlink()
    relay.is_kept(packet, came_by=("far",))
    relay.pass_on(far.batch(header.bus_topic(), Released(header.shipment)), plan)
    assert not relay.is_kept(packet, came_by=("far",))
    assert node.is_unharmed()


@pytest.mark.parametrize("name", ["rogue", "guest"])
def test_a_claim_to_be_another_origin(node, name):
    mock = node.mock(name)
    header = mock.plan(by=author("summit", signed_by=name))
    assert not mock.is_kept(mock.jar(header))
    node.await_logged("it is not signed by the key of summit")
    summits = keys.to_text(node.home.peers(node.home.read_config())["summit"].key)
    assert not mock.is_kept(mock.jar(structs.replace(header, origin_key=summits)))
    node.await_logged("its manifest does not match its signature")
    assert not mock.is_kept(mock.jar(structs.replace(mock.plan(), shipment=header.shipment)))
    node.await_logged("its manifest contradicts itself")
    assert node.is_unharmed()


def test_a_greeting_in_another_name(node):
    assert (
        "the key of rogue now goes by the name summit"
        in node.mock("rogue", greets_as="summit").cut_off()
    )
    assert node.is_unharmed()


def test_an_invited_sender_reaches_nobody_else(node):
    guest, mirror = node.mock("guest"), node.mock("mirror")
    header = guest.plan(("guest", "mirror"), by=author("unlisted", signed_by="guest"))
    guest.say(Topic("summit", ("guest", "mirror")), "hello")
    own = guest.plan(("mirror", SITE))
    for packet in (guest.jar(header), guest.jar(own)):
        assert not guest.is_kept(packet, ("mirror",))
    node.await_logged("guest was only invited, and may only deliver here")
    assert node.is_unharmed()
    mirror.settle()
    assert {batch.chain.topic.origin for batch in mirror.batches} <= {"mirror"}
    assert "honest" not in str(guest.batches) and not mirror.packets


def test_a_false_claim_to_have_read_far_ahead_does_not_silence_a_node(node):
    """The node moves its counter past what it is told. It must still be ahead after a restart."""
    chain = Chain(Topic("guest", (SITE,)), SITE)
    node.mock("guest", have=Have([(chain, Position("f" * 14 + "-ffffffff"))])).settle()
    streams = []
    for name in ("before", "after"):
        rogue = node.mock("rogue")
        header = rogue.plan()
        assert rogue.is_kept(rogue.jar(header, name.encode()))
        rogue.hear(Receipt, header.shipment)
        streams.append(rogue.batches[-1].start.stream)
        node.restart()
    assert streams[0] < streams[1] and node.is_unharmed("before", "after")
