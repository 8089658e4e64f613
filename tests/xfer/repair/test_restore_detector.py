from pathlib import Path

import pytest

from xfer.fs import durable
from xfer.repair import restore_detector


def test_a_count_is_not_raised_until_its_name_is_synced(tmp_path, monkeypatch):
    """Or a power loss could take the inbox's count, which would look like a restore."""

    def full(*_):
        raise OSError

    count, synced = tmp_path / ".xfer/archive.count", []
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(durable, "write_at", full)
        restore_detector._write(count, 1)
    monkeypatch.setattr(durable, "sync_path", lambda path: synced.append(Path(path)))
    restore_detector._write(count, 1)
    assert count.parent in synced
