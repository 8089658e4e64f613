import select
import threading
from functools import partial

from xfer.base.actions import Work
from xfer.runtime.workers import Workers


def results_of(*works):
    workers, results = Workers(), []
    for lane, call, partition in works:
        workers.submit(Work(lane, call, results.append, partition=partition))
    while len(results) < len(works):
        assert select.select([workers.wake_fd], [], [], 60)[0]
        workers.report()
    return results


def test_partitions_overlap_and_still_report_in_order():
    overtaken = threading.Event()
    first = ("read", partial(overtaken.wait, 30), 0)
    # Once the third runs, the result of the second has been handed over.
    later = [("read", lambda: "second", 1), ("read", overtaken.set, 1)]
    assert results_of(first, *later) == [True, "second", None]


def test_work_of_one_partition_never_overlaps():
    threads = results_of(*[("read", threading.get_ident, 5)] * 50)
    assert len(set(threads)) == 1


def test_a_lane_that_hangs_does_not_hold_up_the_same_lane_of_another_resource():
    answered = threading.Event()
    hung = (("commit", "first inbox"), partial(answered.wait, 30), 0)
    assert True in results_of(hung, (("commit", "second inbox"), answered.set, 0))
