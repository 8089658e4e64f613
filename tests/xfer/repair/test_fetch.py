"""A fetch's steps, with no node behind them."""

from unittest.mock import MagicMock

from xfer.repair.fetch import Fetch
from xfer.repair.job_and_tally import FetchJob


def test_fetches_into_nested_directories_never_write_at_once():
    """`night/a` into `/back` and `a` into `/back/night` have one draft and one final path."""
    context = MagicMock()
    for into in (b"/back", b"/back/night"):
        Fetch(FetchJob(sink="archive", into=into), context)._write(print)
    outer, inner = (call.args[0] for call in context.emit.call_args_list)
    assert outer.lane == inner.lane
