import select
import threading
from functools import partial

from xfer.base.actions import Work
from xfer.runtime.workers import Workers


def results_of(*works):
    workers, results = Workers(), []
    for lane, call, strand in works:
        workers.submit(Work(lane, call, results.append, strand=strand))
    while len(results) < len(works):
        assert select.select([workers.wake_fd], [], [], 60)[0]
        workers.report()
    return results


def test_strands_overlap_and_still_report_in_order():
    overtaken = threading.Event()
    first = ("read", partial(overtaken.wait, 30), 0)
    # Once the third runs, the result of the second has been handed over.
    later = [("read", lambda: "second", 1), ("read", overtaken.set, 1)]
    assert results_of(first, *later) == [True, "second", None]


def test_work_of_one_strand_never_overlaps():
    threads = results_of(*[("read", threading.get_ident, 5)] * 50)
    assert len(set(threads)) == 1
