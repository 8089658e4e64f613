import pytest
from hypothesis import given
from hypothesis import strategies as st

from bus import release_rules
from bus.clock import Clock
from tests.support import MIB, packer, write
from xfer.base.ranges import Ranges
from xfer.formats.events import Holds, Packed, Planned, Receipt
from xfer.origin.ship.packing import HasChanged
from xfer.origin.ship.shipment import Order, Release, Shipment
from xfer.origin.ship.sink_transfer import SinkTransfer

files = st.sets(st.integers(0, 2))
answers = st.dictionaries(st.sampled_from("ab"), st.tuples(st.booleans(), files))


@given(answers, st.sampled_from([None, "a or b", "2 of (a, b)"]))
def test_the_rule_is_judged_per_file_on_receipts_with_the_right_digest(answers, text):
    release = Release(("a", "b"), True, rule=text and release_rules.parse(text), grace_us=10)
    shipment = Shipment(
        Order(None, None, None, Planned("s/1", ("a", "b"), "xxh3"), None, release, 3), 5, 0
    )
    shipment.packed = Packed("s/1", "right", 3, 0)
    held = {"a": set(), "b": set()}
    for sink, (is_right, refused) in answers.items():
        digest = "right" if is_right else "other"
        shipment.on_receipt(sink, Receipt("s/1", digest, b"", "", refused=Ranges(refused)))
        held[sink] = {0, 1, 2} - refused if is_right else set()
    shipment.order.satisfied_us = 100
    assert set(shipment.freeable(now_us=109)) == held["a"] & held["b"]
    assert set(shipment.freeable(now_us=110)) == (
        held["a"] | held["b"] if text == "a or b" else held["a"] & held["b"]
    )


def test_a_sinks_refusal_overrides_its_receipt_for_an_earlier_shipment():
    plan = Planned("s/1", ("a",), "xxh3", held_by=("a",))
    shipment = Shipment(Order(None, None, None, plan, None, Release(("a",), True), 2), 5, 0)
    shipment.packed = Packed("s/1", "right", 2, 0)
    shipment.on_receipt("a", Receipt("s/1", "right", b"", "", refused=Ranges([1])))
    assert list(shipment.freeable(now_us=0)) == [0]


def gone(via, count=4):
    """A leg whose first packets have left, and the question about them."""
    transfer = SinkTransfer(Planned("s/1", ("sink",), "xxh3", 6), "sink")
    for number in range(count):
        transfer.start(number, 1)
        transfer.passed(number, via, 0)
    return transfer, transfer.ask("s/1", 100)


def resent(transfer, answers, has_other_route=False):
    before, clock = transfer.todo.copy(), Clock()
    clock.utc_us = 200
    for node, holds in answers.items():
        transfer.on_holds(node, holds, 0)
    transfer.decide("s", has_other_route, clock)
    return list(transfer.todo - before)


def test_only_what_the_sink_missed_is_sent_again():
    transfer, asked = gone("sink")
    transfer.start(4, 1)
    transfer.passed(4, "sink", 0)  # After the question, so the answer need not have it.
    assert resent(transfer, {"sink": asked.answer(Ranges([0, 2]), ())}) == [1, 3]


@pytest.mark.parametrize(
    ("sink_answers", "stuck", "has_other_route", "expected"),
    [
        (False, True, False, [3]),
        (True, False, True, [1, 3]),
        (True, True, False, [1, 3]),
        (True, True, True, [1, 2, 3]),
    ],
)
def test_what_a_relay_holds_is_not_sent_again_unless_it_is_cut_off_and_there_is_another_way(
    sink_answers, stuck, has_other_route, expected
):
    transfer, asked = gone("relay")
    answers = {"relay": Holds("s/1", "sink", 100, Ranges([2]), passed=Ranges([0, 1]), stuck=stuck)}
    if sink_answers:
        answers["sink"] = asked.answer(Ranges([0]), ())
    assert resent(transfer, answers, has_other_route) == expected


@pytest.mark.parametrize(("unloaded", "expected"), [("s:49", []), ("s:50", [0]), ("other:60", [])])
def test_a_disk_counts_as_lost_once_a_later_one_has_arrived(unloaded, expected):
    transfer, asked = gone("sink", 1)
    transfer.loaded_us = 50
    assert resent(transfer, {"sink": asked.answer(Ranges(), (unloaded,))}) == expected


def test_a_small_file_that_changes_is_left_out_of_its_packet(tmp_path):
    growing, steady = write(tmp_path / "growing"), write(tmp_path / "steady")
    bundle = packer(growing, steady)
    growing.write_bytes(b"data and more")
    contents = bundle(0).contents
    assert [reading.original.path for reading in contents.readings] == [b"steady"]
    assert [original.path for original in contents.changed] == [b"growing"]


def test_a_packet_made_again_is_the_same_or_not_made(tmp_path):
    file = write(tmp_path / "a")
    bundle = packer(file)
    assert bytes(bundle(0).jar) == bytes(bundle(0).jar)
    file.write_bytes(b"DATA")
    with pytest.raises(HasChanged):
        bundle(0)


def test_a_large_file_that_changes_gets_no_last_packet(tmp_path):
    file = write(tmp_path / "a", 9 * MIB)
    cutter = packer(file)
    cutter(0)
    with file.open("ab") as opened:
        opened.write(b"more")
    with pytest.raises(HasChanged):
        cutter(1)
