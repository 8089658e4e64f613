"""Which inboxes share their lanes."""

from types import SimpleNamespace

import pytest

from bus.clock import Clock
from xfer.ledger.fold import Ledger
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.sink.recovery import InboxRecovery
from xfer.sink.sinks_by_inbox import SinkRegistry
from xfer.sink.stores.directory.inbox import Inbox


@pytest.fixture(autouse=True)
def no_recovery(monkeypatch):
    monkeypatch.setattr(InboxRecovery, "start", lambda _: None)


def commit_lanes(root, *configurations):
    """Put each list of directories in force in turn, and return the lanes of the last."""
    store = SimpleNamespace(ledger=Ledger("archive"))
    registry = SinkRegistry(store, PathOwnersIndex(None), Clock(), [].append)
    for names in configurations:
        inboxes = [Inbox(root / name, "archive") for name in names]
        for inbox in inboxes:
            inbox.create()
        registry.configure(inboxes, lambda name: (root / name).resolve())
    return [registry.of(name).inbox.lane("commit") for name in names]


def test_inboxes_that_lie_inside_another_commit_in_its_lane(tmp_path):
    first, second, outer, apart = commit_lanes(tmp_path, ["in/a/b", "in/c", "in", "inner"])
    assert first == second == outer != apart


def test_a_reload_keeps_an_inbox_in_its_lane_and_adds_those_that_overlap_it(tmp_path):
    (before,) = commit_lanes(tmp_path, ["in/a"])
    assert commit_lanes(tmp_path, ["in/a"], ["in", "in/a", "in/a/b"]) == [before] * 3


def test_two_paths_to_one_directory_share_a_lane(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    (tmp_path / "bound").symlink_to("in")
    monkeypatch.setattr("os.path.realpath", lambda path, **_: path)  # As for a bind mount.
    first, second = commit_lanes(tmp_path, ["in", "bound"])
    assert first == second
