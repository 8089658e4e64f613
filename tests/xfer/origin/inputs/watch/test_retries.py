from bus.clock import Clock
from tests.support import scan, write
from xfer.origin.inputs.watch.retries import Retries


def test_each_failure_doubles_the_wait_and_a_change_to_the_file_ends_it(tmp_path):
    (original,) = scan(write(tmp_path / "a"))
    clock = Clock()
    clock.now_s, clock.utc_us = 0, original.status.st_ctime_ns // 1000 + 1
    retries = Retries(clock)
    for wait_s in (2, 4, 8):
        retries.add(original.failed("no"))
        clock.now_s += wait_s - 0.5
        assert not retries.take_due() and retries.holds_back(original)
        clock.now_s += 0.5
        assert retries.take_due() == [original.source] and not retries.holds_back(original)

    clock.utc_us -= 2  # The file's ctime is then later than the failure.
    retries.add(original.failed("no"))
    assert retries.is_backing_off(original.source) and not retries.holds_back(original)
