from types import SimpleNamespace

import pytest

from bus import release_rules
from bus.clock import Clock
from bus.signed_streams import Topic
from tests.support import shipment
from xfer.base.ranges import Ranges
from xfer.formats.events import Answered, Packed, Planned, Receipt, Released
from xfer.origin.originals import Original, Reading
from xfer.origin.ship.releaser import Releaser
from xfer.origin.ship.shipment import Client, Observer, Order, Release, Shipment


def test_a_restored_sink_is_logged_as_owed_only_once_the_files_are_in_the_log():
    said, sinks = [], ("far", "near")
    releaser = Releaser(
        None, recovered=None, freer=None, busy_paths=None, clock=Clock(), emit=said.append
    )
    plan = Planned(shipment(), ("far",), "xxh3", held_by=("near",), watch=b"/out#1")
    order = Order(None, None, Topic("summit", sinks), plan, None, Release(sinks, True), 1)
    sending = Shipment(order, 5, 0)
    sending.on_sink_restored("near")
    releaser.review(sending)
    assert not said

    sending.packed = Packed(shipment(), "digest", 1, 1)
    releaser.review(sending)
    ((answered,),) = (post.events for post in said)
    assert isinstance(answered, Answered) and answered.sinks == ("near",)


class Rig:
    """A watch's packed shipment of two files to `a` and `b`, under the rule `a or b`."""

    def __init__(self):
        self.clock, self.actions, self.freed = Clock(), [], []
        self.clock.now_s, self.clock.utc_us = 0, 1_000_000
        table = SimpleNamespace(end_transfer=lambda shipment, sink: shipment.transfers.pop(sink))
        self.releaser = Releaser(
            table,
            recovered=None,
            freer=SimpleNamespace(free=lambda _, readings: self.freed.extend(readings)),
            busy_paths=lambda _: [],
            clock=self.clock,
            emit=self.actions.append,
        )
        sinks = ("a", "b")
        plan = Planned(shipment(), sinks, "xxh3", watch=b"/out#1")
        release = Release(sinks, True, rule=release_rules.parse("a or b"), grace_us=60_000_000)
        topic, lane = Topic("summit", sinks), ("read", b"/out")
        self.order = Order(Client(), Observer(), topic, plan, None, release, 2, lane)
        self.shipment = Shipment(self.order, 5, 0)
        self.shipment.packed = Packed(shipment(), "digest", 2, 2)
        original = Original(b"/out/f", b"f", "file", None, None)
        self.shipment.readings = [Reading(original, b""), Reading(original, b"")]

    def confirm(self, sink, refused=()):
        receipt = Receipt(shipment(), "digest", b"/in", "marker", refused=Ranges(refused))
        self.releaser.on_receipt(self.shipment, sink, receipt)

    def released_after(self, seconds):
        self.clock.now_s += seconds
        self.clock.utc_us += seconds * 1_000_000
        self.releaser.tick()
        events = [event for post in self.actions for event in post.events]
        return next((event for event in events if isinstance(event, Released)), None)


def test_a_lagging_sink_is_skipped_only_after_the_grace_and_only_for_confirmed_files():
    rig = Rig()
    rig.confirm("a", refused=[1])
    assert not rig.released_after(59)
    released = rig.released_after(1)
    assert (list(released.delete), released.skipped) == ([0], ("b",))


def test_within_the_grace_only_a_file_that_every_sink_has_is_freed():
    rig = Rig()
    rig.confirm("a")
    rig.confirm("b", refused=[0])
    assert list(rig.released_after(0).delete) == [1]


def test_a_low_disk_ends_the_grace_of_its_own_watch_only():
    rig = Rig()
    rig.confirm("a")
    rig.releaser.end_grace(Observer())
    assert not rig.released_after(1)
    rig.releaser.end_grace(rig.order.observer)
    assert list(rig.released_after(1).delete) == [0, 1]


def test_a_restored_sink_meets_no_rule():
    rig = Rig()
    rig.confirm("a")
    rig.shipment.on_sink_restored("a")
    assert not rig.released_after(999)


@pytest.mark.parametrize(("is_restored", "freed"), [(False, [0, 1]), (True, [])])
def test_freeing_runs_in_the_watchs_lane_and_heeds_a_restore_up_to_its_start(is_restored, freed):
    rig = Rig()
    rig.confirm("a")
    rig.releaser.on_released(rig.shipment, rig.released_after(60))
    work = rig.actions[-1]
    assert work.lane == ("free", rig.order.lane)
    if is_restored:
        rig.shipment.on_sink_restored("a")
    work.call()
    assert rig.freed == freed
