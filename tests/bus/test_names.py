from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bus import names, release_rules
from bus.clock import Clock
from bus.names import Holdings, Ids

paths = st.lists(st.sampled_from(["a", "ab", "b"]), min_size=1, max_size=3).map("/".join)


@given(st.lists(st.lists(paths, min_size=1, max_size=2)), paths)
def test_a_release_frees_all_under_the_name_and_nothing_else(held, released):
    holdings = Holdings()
    for resource, its_names in enumerate(held):
        holdings.hold(resource, its_names)
    under = [r for r, ns in enumerate(held) if any(f"{n}/".startswith(f"{released}/") for n in ns)]
    assert holdings.release(released) == under
    assert len(holdings) == len(held) - len(under)
    assert holdings.release(released) == []


@given(st.lists(st.integers(0, 1 << 54)), st.from_regex(names.NODE, fullmatch=True))
def test_ids_keep_their_order_and_form_however_the_clock_jumps(times, node):
    clock, made = Clock(), []
    ids = Ids(clock, Random(0))
    for clock.utc_us in times:
        made.append(ids.next())
        name = f"{node}/{made[-1]}"
        assert names.is_shipment(name)
        assert (names.owner(name), names.id_of(name)) == (node, made[-1])
    assert made == sorted(set(made))


def test_no_quoted_counter_makes_ids_overflow():
    ids = Ids(Clock(), Random(0))
    ids.move_past("f" * 14 + "-00000000")
    assert names.is_shipment(f"summit/{ids.next()}")


@pytest.mark.parametrize(
    ("rule", "enough"),
    [
        ("a and gone", [{"a"}]),
        ("a or gone", [{"a"}]),
        ("2 of (a, b, gone)", [{"a", "b"}]),
        ("2 of (a, gone)", [{"a"}]),
        ("gone or (a and b)", [{"a", "b"}]),
        ("(gone and a) or b", [{"a"}, {"b"}]),
    ],
)
def test_a_retired_sink_never_counts_as_a_copy(rule, enough):
    left = release_rules.parse(rule).without({"gone"})
    for holders in (set(), {"a"}, {"b"}, {"a", "b"}):
        assert left.holds(holders | {"gone"}) == any(holders >= each for each in enough)
