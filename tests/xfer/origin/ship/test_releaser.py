from bus.clock import Clock
from bus.streams import Topic
from tests.support import shipment
from xfer.formats.events import Answered, Packed, Planned
from xfer.origin.ship.releaser import Releaser
from xfer.origin.ship.shipment import Order, Release, Shipment


def test_a_restored_sink_is_logged_as_owed_only_once_the_files_are_in_the_log():
    said, sinks = [], ("far", "near")
    releaser = Releaser(
        None, recovered=None, freer=None, covered=None, clock=Clock(), emit=said.append
    )
    plan = Planned(shipment(), ("far",), "xxh3", held_by=("near",), watch=b"/out#1")
    order = Order(None, None, Topic("summit", sinks), plan, None, Release(sinks, True), 1)
    sending = Shipment(order, 5, 0)
    sending.doubt("near")
    releaser.review(sending)
    assert not said

    sending.packed = Packed(shipment(), "digest", 1, 1)
    releaser.review(sending)
    ((answered,),) = (post.events for post in said)
    assert isinstance(answered, Answered) and answered.sinks == ("near",)
