import pytest

from xfer.formats.events import Cancelled, Lapsed, Paused, Prioritised, Retired, Retried
from xfer.ledger.operator_decisions import OperatorDecisions


def decided(*events):
    decisions = OperatorDecisions()
    for event in events:
        decisions.fold(event)
    return decisions


@pytest.mark.parametrize("path", [b"/", b"/out", b"/out/a"])
def test_a_cancel_covers_what_lies_under_it_as_it_was_then(path):
    marks = decided(Cancelled(path, since_us=5)).marks
    assert marks.is_cancelled(b"/out/a", 5000) and not marks.is_cancelled(b"/out/a", 5001)
    assert marks.is_cancelled(b"/outer", 0) == (path == b"/")


def test_the_latest_mark_counts_and_restating_keeps_that():
    decisions = decided(
        Cancelled(b"/out", since_us=1),
        Retried(b"/out/a", since_us=2),
        Cancelled(b"/out/a/x", since_us=3),
        Prioritised(b"/out/a", 9, since_us=4),
        Prioritised(b"/out", 2, since_us=5),
        Cancelled(b"/gone", since_us=6),
        Lapsed(b"/gone"),
        Paused("base"),
        Retired("mirror"),
    )
    paths = (b"/out/b", b"/out/a/y", b"/out/a/x", b"/gone")
    assert [decisions.marks.is_cancelled(path, 0) for path in paths] == [True, False, True, False]
    assert decisions.marks.priority(b"/out/a/y", 0) == 2
    assert decided(*decisions.standing()) == decisions
