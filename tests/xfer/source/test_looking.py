from xfer.config import Config, Watch
from xfer.ledger.decisions import Marks
from xfer.ledger.logfiles import LogFiles
from xfer.ledger.versions import Versions
from xfer.source import scan
from xfer.source.watching.looking import Looker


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
