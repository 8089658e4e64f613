from bus.clock import Clock
from xfer.base.errors import show
from xfer.observe.status.disks import DiskMonitor


def test_a_directory_that_hangs_is_named_and_the_others_are_still_measured(tmp_path):
    home, hung, gone = bytes(tmp_path), bytes(tmp_path / "hung"), bytes(tmp_path / "gone")
    (tmp_path / "hung").mkdir()
    clock, work = Clock(), []
    monitor = DiskMonitor(
        lambda: [("home", home), ("inbox", hung), ("watch", gone)], clock, work.append
    )
    monitor.tick()
    stuck = work.pop(1)

    def troubles_after(seconds):
        for _ in range(seconds):
            clock.now_s += 1
            monitor.tick()
            while work:
                assert work[0].lane != stuck.lane
                work.pop(0).perform()()
        return {disk.path: disk.trouble for disk in monitor.disks()}

    assert troubles_after(1) == {show(home): "", show(gone): "No such file or directory"}
    (tmp_path / "gone").mkdir()
    assert troubles_after(10) == {
        show(home): "",
        show(hung): "it does not answer. Check network mounts",
    }
    stuck.perform()()
    [disk] = monitor.disks()
    assert disk.uses == ["home", f"inbox {show(hung)}", f"watch {show(gone)}"] and disk.total_bytes
