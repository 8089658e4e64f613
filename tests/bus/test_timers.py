from hypothesis import given
from hypothesis import strategies as st

from bus.timers import Timers

steps = st.tuples(st.sampled_from(["set", "cancel", "take"]), st.integers(0, 5), st.integers(0, 9))


@given(st.lists(steps))
def test_each_key_falls_due_once_at_its_newest_time_and_in_order(history):
    timers, expected = Timers(), {}
    for verb, key, time_s in history:
        if verb == "take":
            due = sorted((k for k in expected if expected[k] <= time_s), key=expected.get)
            assert timers.is_due(time_s) == bool(due)
            assert timers.take_due(time_s, most=key) == due[:key]
            expected = {k: due_s for k, due_s in expected.items() if k not in due[:key]}
        else:
            expected.pop(key, None)
            timers.cancel(key) if verb == "cancel" else timers.set(key, time_s)
            expected |= {key: time_s} if verb == "set" else {}
        assert {k: timers.due_s(k) for k in timers} == expected


def test_a_key_that_is_set_again_and_again_takes_bounded_memory():
    timers = Timers()
    for due_s in range(100_000):
        timers.set("key", due_s)
    assert len(timers._heap) < 2000
    assert timers.take_due(99_998) == []
    assert timers.take_due(99_999) == ["key"]
