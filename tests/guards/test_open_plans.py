"""An origin may have only so many shipments open at another node."""

from bus.signed_streams import Topic
from tests import support
from tests.guards.mock import SITE
from xfer.base.ranges import Ranges
from xfer.formats.events import Asked, Planned, Receipt, Released, Unknown, Waiting
from xfer.formats.packet.manifest import header_of


def test_f58_an_origin_that_opens_plans_without_end_is_told_to_wait(node):
    guest, topic = node.mock("guest"), Topic("guest", (SITE,))
    names = [support.shipment(number, "guest") for number in range(1, 241)]
    ballast = ("ab",) * 25_000  # Each plan then weighs as much as 2,000 ordinary ones.
    for name in names:
        guest.say(topic, Planned(name, (SITE,), "xxh3", held_by=ballast))
        guest.settle()
    assert "as many shipments open" in guest.hear(Waiting, names[-1]).reason
    assert not guest.events(Waiting, names[0]) and not guest.events(Unknown)
    assert node.is_unharmed()

    guest.say(topic, *(Released(name, cancelled="given up") for name in names[:-1]))
    guest.say(topic, Asked(names[-1], SITE, 1, Ranges()))
    guest.hear(Unknown, names[-1])  # Which has an origin plan it anew.
    plan = Planned(support.shipment(1000, "guest"), (SITE,), "xxh3")
    guest.say(topic, plan)
    header = header_of(plan, topic, guest.key.public)
    assert guest.is_kept(guest.jar(header)) and not guest.hear(Receipt).refused
