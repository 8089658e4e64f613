import pytest

from tests.support import write
from xfer.base.ranges import Ranges
from xfer.formats import events
from xfer.formats.events import Asked
from xfer.origin.ship import shipment_table


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a")


def answer(summit, author="archive", holds=()):
    summit.hear(author, summit.events(Asked)[-1].answer(Ranges(holds), ()))


def seconds_until_asked(summit):
    before = len(summit.events(Asked))
    for seconds in range(1, 100):
        summit.wait(1)
        if len(summit.events(Asked)) > before:
            return seconds
    return None


def test_a_packet_that_the_sink_lacks_is_made_again(summit, file):
    summit.ship(file)
    (first,) = summit.take()
    summit.wait(5)
    assert not summit.queued
    answer(summit)
    assert summit.take() == [first]


def test_questions_back_off_and_an_unanswered_one_is_not_repeated(summit, file):
    summit.ship(file)
    summit.take()
    waits = []
    for _ in range(5):
        waits.append(seconds_until_asked(summit))
        answer(summit, holds=[0])
    assert waits == [5, 5, 5, 8, 16] and not summit.queued
    assert [seconds_until_asked(summit), seconds_until_asked(summit)] == [32, None]


@pytest.mark.parametrize("relay_holds", [[0], []])
def test_a_packet_is_not_made_again_while_a_relay_holds_it(summit, file, relay_holds):
    name = summit.ship(file).plan.shipment
    summit.take(via="base")
    summit.wait(5)
    serial = summit.events(Asked)[-1].serial
    answer(summit)
    summit.hear("base", events.Holds(name, "archive", serial, Ranges(relay_holds)))
    summit.wait(2)
    assert bool(summit.queued) != bool(relay_holds)


def test_a_sink_that_holds_other_bytes_gets_the_payload(summit, file):
    name = summit.ship(file, compare=("archive",)).plan.shipment
    assert [is_hollow for *_, is_hollow in summit.queued] == [True]
    summit.take()
    summit.hear("archive", events.Lacks(name))
    assert [is_hollow for *_, is_hollow in summit.queued] == [False]


def test_nothing_goes_to_a_full_sink_until_it_has_room(summit, file):
    order = summit.ship(file)
    summit.hear("archive", events.Waiting(order.plan.shipment, "disk full", needs=4))
    later = summit.ship(file)
    assert not summit.queued and order.observer.troubles == [("archive", "disk full")]
    assert [(q.shipment, q.needs) for q in summit.events(Asked)] == [(later.plan.shipment, 4)]
    summit.hear("archive", events.Fits(order.plan.shipment))
    answer(summit)
    assert [header.shipment for header in summit.take()] == [order.plan.shipment]


def test_only_a_receipt_ends_a_withdrawn_shipment_of_a_watch(summit, file):
    order = summit.ship(file, watch=b"/out#1")
    summit.shipper.withdraw(order)
    summit.run()
    (withdrawal,) = summit.events(Asked)
    assert withdrawal.withdrawn and not summit.queued
    answer(summit)
    assert seconds_until_asked(summit) == 5 and not order.client.is_closed and not summit.queued
    summit.hear("archive", events.Receipt(order.plan.shipment, "", b"", "", refused=Ranges([0])))
    assert order.client.is_closed


def test_a_relay_that_missed_the_plan_is_told_it_but_a_sink_cancels_the_shipment(summit, file):
    order = summit.ship(file)
    summit.hear("base", events.Unknown(order.plan.shipment))
    assert summit.events(events.Planned) == [order.plan] * 2 and not order.client.is_closed
    summit.hear("archive", events.Unknown(order.plan.shipment))
    assert "archive does not know it" in summit.events(events.Released)[0].cancelled


def test_a_transfer_asks_once_at_its_earliest_time_unless_it_has_ended(summit, file):
    one, other = (summit.ship(file).plan.shipment for _ in range(2))
    summit.take(via="base")
    summit.hear("base", events.Started())
    summit.confirm(other)
    for seconds in (0, 10):
        summit.wait(seconds)
        assert [asked.shipment for asked in summit.events(Asked)] == [one]


def test_many_that_fall_due_together_take_turns_and_an_urgent_one_passes_them(
    summit, file, monkeypatch
):
    monkeypatch.setattr(shipment_table, "_MOST_DUE_PER_TICK", 2)
    usual = [summit.ship(file).plan.shipment for _ in range(4)]
    summit.take()
    summit.wait(1)
    urgent = summit.ship(file, priority=9).plan.shipment
    summit.take()
    ticks = []
    for seconds in (4, 1, 1, 1):
        summit.logged.clear()
        summit.wait(seconds)
        ticks.append([asked.shipment for asked in summit.events(Asked)])
    assert ticks == [usual[:2], [urgent, usual[2]], [usual[3]], []]
