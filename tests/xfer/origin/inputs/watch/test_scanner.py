from tests.xfer.origin.inputs.watch.support import scanner_for
from xfer.config.model import Watch
from xfer.origin.inputs import scan
from xfer.origin.inputs.watch.backlog import new_backlogs


def test_a_long_scan_pauses_for_other_work_and_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "BATCH_FILES", 8)
    (watched := tmp_path / "out").mkdir()
    for number in range(100):
        (watched / str(number)).touch()
    watch = Watch(bytes(watched), ("archive",))
    scanner = scanner_for(watch, tmp_path)
    backlogs = new_backlogs(bytes(tmp_path))
    *pauses, seen = scanner.scan(
        None, is_busy=lambda _: False, synced={}, utc_us=0, backlogs=backlogs
    )
    assert len(pauses) >= 4 and not any(pauses)
    assert sorted(int(original.path) for original, _ in seen.wanted) == list(range(100))
