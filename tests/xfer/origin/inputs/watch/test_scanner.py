from xfer.config.model import Config, Watch
from xfer.ledger.indexes.watched_versions import Versions
from xfer.ledger.log.log_files import LogFiles
from xfer.ledger.operator_decisions import Marks
from xfer.origin.inputs import scan
from xfer.origin.inputs.watch.scanner import Looker


def test_a_long_look_pauses_for_other_watches_and_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "LOT_FILES", 8)
    (watched := tmp_path / "out").mkdir()
    for number in range(100):
        (watched / str(number)).touch()
    watch = Watch(bytes(watched), ("archive",))
    versions = Versions(tmp_path / "index", LogFiles(tmp_path / "log"))
    looker = Looker(watch, Config("summit", watches=(watch,)), b"", versions, Marks())
    *pauses, seen = looker.look(None, lambda _: False, {}, 0, {})
    assert len(pauses) >= 4 and not any(pauses)
    assert sorted(int(original.path) for original, _ in seen.wanted) == list(range(100))
