from types import SimpleNamespace

from bus.clock import Clock
from xfer.origin.ship import timer_queue
from xfer.origin.ship.timer_queue import TimerQueue


def shipment(serial, priority=5):
    return SimpleNamespace(rank=(-priority, 0, serial))


def test_a_leg_falls_due_once_at_its_earliest_time_unless_it_has_ended():
    plan, one, other = TimerQueue(Clock()), shipment(1), shipment(2)
    for at_s in (5, 2, 9):
        plan.add(at_s, one, "a")
    plan.add(1, other, "a")
    plan.discard(other, "a")
    assert [plan.take_due(now_s) for now_s in (1, 2, 10)] == [[], [(one, "a")], []]


def test_many_that_fall_due_together_take_turns_and_an_urgent_one_passes_them(monkeypatch):
    monkeypatch.setattr(timer_queue, "_MOST_AT_A_TICK", 2)
    plan, usual, urgent = TimerQueue(Clock()), [shipment(n) for n in range(4)], shipment(9, 9)
    for each in usual:
        plan.add(0, each, "a")
    plan.add(1, urgent, "a")
    ticks = [[each for each, _ in plan.take_due(now_s)] for now_s in range(4)]
    assert ticks == [usual[:2], [urgent, usual[2]], [usual[3]], []]
