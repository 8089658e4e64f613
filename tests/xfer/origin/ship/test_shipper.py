import pytest

from tests.support import MIB, write
from xfer.formats import events
from xfer.origin.ship import pack_scheduler
from xfer.origin.ship.pack_scheduler import STALLED_AFTER_S

HUNG = ("read", "hung mount")


@pytest.fixture
def file(tmp_path, monkeypatch):
    """The read-ahead has room for two of its packets."""
    monkeypatch.setattr(pack_scheduler, "_AHEAD_BYTES", 2 * MIB)
    return write(tmp_path / "a")


def queued(summit, sink="archive"):
    return [header.shipment for header, to, _ in summit.queued if to == sink]


def names(*orders):
    return [order.plan.shipment for order in orders]


def test_no_more_is_read_than_the_read_ahead_until_packets_leave(summit, file):
    orders = [summit.ship(file) for _ in range(3)]
    assert queued(summit) == names(*orders[:2]) and len(summit.events(events.Planned)) == 2
    summit.take()
    assert queued(summit) == names(orders[2])


def test_an_urgent_shipment_needs_no_room_from_those_below_it(summit, file):
    usual = [summit.ship(file) for _ in range(3)]
    urgent = summit.ship(file, priority=9)
    assert queued(summit) == names(*usual[:2], urgent)


def test_a_reordered_shipment_passes_those_before_it(summit, file):
    orders = [summit.ship(file) for _ in range(4)]
    summit.shipper.reorder({orders[3]: 9})
    summit.run()
    assert queued(summit) == names(*orders[:2], orders[3])


def test_a_sink_that_takes_nothing_holds_up_no_other(summit, file):
    orders = [summit.ship(file, ("archive", "mirror")) for _ in range(3)]
    taken = [header.shipment for _ in orders for header in summit.take("archive")]
    assert taken == names(*orders) and queued(summit, "mirror") == names(orders[0])


def test_only_the_receipts_of_all_its_sinks_close_a_shipment(summit, file):
    order = summit.ship(file, ("archive", "mirror"))
    summit.take("archive")
    summit.take("mirror")
    summit.confirm(order.plan.shipment, "archive")
    assert not order.client.is_closed and not summit.events(events.Released)
    summit.confirm(order.plan.shipment, "mirror")
    (released,) = summit.events(events.Released)
    assert set(released.holders) == {"archive", "mirror"}
    assert order.client.is_closed and summit.shipper.is_idle()


def test_a_cancelled_shipment_leaves_the_queue_and_its_room_to_the_next(summit, file):
    orders = [summit.ship(file) for _ in range(3)]
    summit.shipper.cancel(orders[0], "not wanted")
    summit.run()
    assert queued(summit) == names(*orders[1:])
    assert [event.cancelled for event in summit.events(events.Released)] == ["not wanted"]


def test_a_shipment_for_no_sink_is_read_before_it_is_released(summit, file):
    order = summit.ship(file, sinks=(), held_by=("archive",))
    kinds = [events.Planned, events.Packed, events.Released]
    assert list(map(type, summit.logged)) == kinds and order.client.is_closed


def test_a_hung_source_gives_its_read_ahead_to_the_others_and_reads_no_more(summit, file):
    summit.hung[HUNG] = []
    for _ in range(5):
        summit.ship(file, lane=HUNG)
    healthy = [summit.ship(file) for _ in range(3)]
    assert not queued(summit)
    summit.wait(STALLED_AFTER_S)
    assert queued(summit) == names(*healthy[:2]) and len(summit.hung[HUNG]) == 2


def test_a_source_that_comes_back_counts_against_the_read_ahead_again(summit, file):
    summit.hung[HUNG] = []
    orders = [summit.ship(file, lane=HUNG) for _ in range(5)]
    summit.wait(STALLED_AFTER_S)
    summit.unhang(HUNG)
    for first in (0, 2, 4):
        assert [header.shipment for header in summit.take()] == names(*orders[first : first + 2])


def test_cancelling_what_hangs_gives_its_room_back_only_once(summit, file):
    summit.hung[HUNG] = []
    order = summit.ship(file, lane=HUNG)
    summit.wait(STALLED_AFTER_S)
    summit.shipper.cancel(order, "not wanted")
    healthy = [summit.ship(file) for _ in range(4)]
    summit.unhang(HUNG)
    assert queued(summit) == names(*healthy[:2])


def test_each_stalled_source_makes_the_next_wait_longer_to_count_as_stalled(summit, file):
    for lane in (HUNG, ("read", "slow disk")):
        summit.hung[lane] = []
        summit.ship(file, lane=lane)
        summit.ship(file, lane=lane)
    healthy = summit.ship(file)
    for _ in range(3):
        assert not queued(summit)
        summit.wait(STALLED_AFTER_S)
    assert queued(summit) == names(healthy)
