"""A fetch's steps, with no node behind them."""

from collections import deque
from unittest.mock import MagicMock

from xfer.base.actions import Work
from xfer.repair.fetch import Fetch
from xfer.repair.job_and_tally import FetchJob


def run(actions, stalled_lane=None):
    """Perform the work of every other lane. Returns the work that was stalled."""
    stalled = []
    while actions:
        if isinstance(work := actions.popleft(), Work):
            stalled.append(work) if work.lane == stalled_lane else work.perform()()
    return stalled


def writing(into):
    """Start a fetch. Returns it, the queue of its actions, and the lane in which it writes."""
    actions = deque()
    context = MagicMock(home=b"/", emit=actions.append)
    fetch = Fetch(FetchJob(sink="archive", into=bytes(into)), context)
    fetch.start()
    run(actions)
    fetch._write(lambda: None)
    return fetch, actions, actions[-1].lane


def test_fetches_into_nested_directories_never_write_at_once(tmp_path):
    """`night/a` into `back` and `a` into `back/night` have one draft and one final path."""
    *_, inner = writing(tmp_path / "back/night")
    (tmp_path / "back").mkdir()
    *_, outer = writing(tmp_path / "back")
    assert outer == inner


def test_a_fetch_does_not_wait_for_one_into_another_file_system(tmp_path):
    *_, here = writing(tmp_path)
    *_, elsewhere = writing(b"/dev/back")  # Nothing is written.
    assert here != elsewhere


def test_a_fetch_that_is_cut_short_is_done_only_once_its_writes_have_ended(tmp_path):
    fetch, actions, lane = writing(tmp_path)
    fetch.abandon()
    stalled = run(actions, lane)
    assert not fetch.tally.is_done
    run(deque(stalled))
    assert fetch.tally.is_done
