from hypothesis import given
from hypothesis import strategies as st

from xfer.ledger.holders import Holders

CHANGES = [Holders.with_receipt, Holders.with_restored, Holders.with_unsound]


def test_a_restored_sink_is_no_longer_confirmed():
    holders = Holders.of("ab", restored="bc")
    assert holders == Holders.of("ab").with_restored("b").with_restored("c")
    assert (holders.confirmed, holders.restored) == ({"a"}, {"b"})


def test_a_new_receipt_makes_a_restored_sink_count_again():
    assert Holders.of("a", restored="a").with_receipt("a") == Holders.of("a")


def test_only_a_confirmed_copy_can_be_found_unsound():
    holders = Holders.of("ab", restored="b").with_unsound("a").with_unsound("b").with_unsound("c")
    assert holders.unsound == {"a"}


def test_holders_are_false_only_if_no_sink_gave_a_receipt():
    assert not Holders.decode("")
    assert Holders.decode("a?")


def test_what_earlier_releases_stored_is_read():
    holders = Holders.decode("b?,a?,a?,b,b!")
    assert (holders.confirmed, holders.restored, holders.unsound) == ({"b"}, {"a"}, {"b"})


@given(st.lists(st.tuples(st.sampled_from(CHANGES), st.sampled_from(["a", "ab", "b"]))))
def test_holders_are_stored_without_loss(history):
    holders = Holders()
    for change, sink in history:
        holders = change(holders, sink)
    assert Holders.decode(holders.encode()) == holders
