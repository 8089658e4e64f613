import pytest
from hypothesis import given
from hypothesis import strategies as st

from bus.streams import Topic
from tests.support import MIB, pack, packer, scan, write
from xfer.events import Receipt
from xfer.ranges import Ranges
from xfer.source.packing import HasChanged, Terms
from xfer.source.shipment import Leg, Order, Shipment

files = st.sets(st.integers(0, 2))
answers = st.dictionaries(st.sampled_from("ab"), st.tuples(st.booleans(), files, files))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    paths = [write(tmp_path_factory.mktemp("three") / name) for name in "xyz"]
    return scan(*paths), pack(*paths).contents


@given(answers, st.booleans())
def test_a_file_may_go_only_when_every_sink_confirms_it_with_the_right_digest(three, answers, move):
    originals, contents = three
    shipment = Shipment(
        Order(None, None, Terms(Topic("s", ("a", "b")), "xxh3"), originals, ("a",), ("b",), move)
    )
    shipment.contents = contents
    allowed = {0, 1, 2} if move and len(answers) == 2 else set()
    for sink, (is_right, lacks, refused) in answers.items():
        digest = contents.digest if is_right else "other"
        shipment.on_receipt(
            sink, Receipt("s/1", digest, b"", "", Ranges(), Ranges(lacks), Ranges(refused))
        )
        allowed = allowed - lacks - refused if is_right else set()
    assert set(shipment.deletable()) == allowed


def test_only_what_was_missed_in_the_answer_is_sent_again():
    leg = Leg(5)
    for number in range(4):
        leg.start(number, 1)
    for number in range(3):
        leg.passed(number, True, 0)
    leg.ask(0)
    leg.passed(3, True, 0)  # After the question, so the answer need not have it.
    leg.on_holds(Ranges([0, 2]))
    assert list(leg.todo) == [1, 4]


def test_a_small_file_that_changes_is_left_out_of_its_packet(tmp_path):
    growing, steady = write(tmp_path / "growing"), write(tmp_path / "steady")
    bundle = packer(growing, steady)
    growing.write_bytes(b"data and more")
    contents = bundle.make(0, 0).contents
    assert [reading.original.path for reading in contents.readings] == [b"steady"]
    assert [original.path for original in contents.changed] == [b"growing"]


def test_a_packet_made_again_is_the_same_or_not_made(tmp_path):
    file = write(tmp_path / "a")
    bundle = packer(file)
    assert bytes(bundle.make(0, 0).jar) == bytes(bundle.make(0, 1).jar)
    file.write_bytes(b"DATA")
    with pytest.raises(HasChanged):
        bundle.make(0, 2)


def test_a_large_file_that_changes_gets_no_last_packet(tmp_path):
    file = write(tmp_path / "a", 9 * MIB)
    cutter = packer(file)
    cutter.make(0, 0)
    with file.open("ab") as opened:
        opened.write(b"more")
    with pytest.raises(HasChanged):
        cutter.make(1, 0)
