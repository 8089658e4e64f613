from xfer.config.model import Config, Watch
from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
from xfer.ledger.log.log_files import LogFiles
from xfer.ledger.operator_decisions import PathMarks
from xfer.origin.inputs import scan
from xfer.origin.inputs.watch.scanner import WatchScanner


def test_a_long_look_pauses_for_other_watches_and_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "LOT_FILES", 8)
    (watched := tmp_path / "out").mkdir()
    for number in range(100):
        (watched / str(number)).touch()
    watch = Watch(bytes(watched), ("archive",))
    versions = WatchedVersionsIndex(tmp_path / "index", LogFiles(tmp_path / "log"))
    scanner = WatchScanner(watch, Config("summit", watches=(watch,)), b"", versions, PathMarks())
    *pauses, seen = scanner.look(None, lambda _: False, {}, 0, {})
    assert len(pauses) >= 4 and not any(pauses)
    assert sorted(int(original.path) for original, _ in seen.wanted) == list(range(100))
