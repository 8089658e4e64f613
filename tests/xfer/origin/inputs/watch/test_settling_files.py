import pytest

from tests.support import scan, write
from xfer.origin.inputs.watch.next_action import PlannedAction
from xfer.origin.inputs.watch.settling_files import SettlingFiles

SHIP = PlannedAction(("archive",))


@pytest.fixture
def original(tmp_path):
    return scan(write(tmp_path / "a"))[0]


def test_only_a_new_version_restarts_the_wait(original, tmp_path):
    settling = SettlingFiles()
    settling.add(original, SHIP, now_s=0, wait_s=5)
    settling.add(original, SHIP, now_s=4, wait_s=5)
    assert settling.is_due(5)
    settling.add(*scan(write(tmp_path / "a", b"longer")), SHIP, now_s=4, wait_s=5)
    assert not settling.is_due(8.9) and settling.is_due(9)


def test_a_blocked_file_is_polled_and_falls_due_even_if_no_scan_finds_it_again(original):
    settling = SettlingFiles()
    settling.add(original, SHIP, now_s=0, wait_s=0)
    assert settling.take_due(0, most=9) == [(original, SHIP)] and settling.is_expecting()
    settling.block(original.source)
    assert not settling.is_due(99) and not settling.is_expecting()
    assert settling.to_poll(1) == [original.source]
    assert not settling.is_due(1.9) and settling.is_due(2)


def test_a_poll_while_a_file_is_being_confirmed_leaves_no_timer_behind(original):
    settling = SettlingFiles()
    settling.add(original, SHIP, now_s=0, wait_s=0)
    settling.take_due(0, most=9)
    settling.block(original.source)
    settling.to_poll(0)
    settling.done(original.source)
    assert settling.take_due(99, most=9) == []
