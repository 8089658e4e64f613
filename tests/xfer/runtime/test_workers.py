import select
import threading
from functools import partial

from xfer.base.actions import Work
from xfer.runtime import workers as module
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


def report_until(workers, is_done):
    while not is_done():
        assert select.select([workers.wake_fd], [], [], 30)[0]
        workers.report()


def test_a_write_is_reported_before_an_earlier_one_that_is_still_running():
    workers, results, go_on = Workers(), [], threading.Event()
    workers.submit(Work("write", partial(go_on.wait, 30), results.append))
    workers.submit(Work("write", lambda: "later", results.append))
    report_until(workers, lambda: results)
    assert results == ["later"] and workers.is_busy("write")
    go_on.set()
    report_until(workers, lambda: not workers.is_busy("write"))
    assert results == ["later", True]


def test_the_threads_of_an_idle_keyed_lane_end_and_the_lane_can_be_used_again(monkeypatch):
    monkeypatch.setattr(module, "_IDLE_S", 0.01)
    workers, threads = Workers(), []
    for count in (1, 2):
        workers.submit(Work(("read", "send"), threading.current_thread, threads.append))
        report_until(workers, lambda count=count: len(threads) == count)
        for _ in range(3000):
            workers.report()
            threads[-1].join(0.01)
        assert not threads[-1].is_alive()


def test_a_lane_keeps_its_order_while_one_partition_is_idle_and_another_is_slow(monkeypatch):
    monkeypatch.setattr(module, "_IDLE_S", 0.01)
    workers, results, go_on, lane = Workers(), [], threading.Event(), ("read", "send")
    workers.submit(Work(lane, partial(go_on.wait, 30), results.append))
    workers.submit(Work(lane, lambda: "second", results.append, partition=1))
    for _ in range(3):  # The second result, and then word that its thread is idle.
        assert select.select([workers.wake_fd], [], [], 30)[0]
        workers.report()
    workers.submit(Work(lane, lambda: "third", results.append))
    go_on.set()
    report_until(workers, lambda: len(results) == 3)
    assert results == [True, "second", "third"]
