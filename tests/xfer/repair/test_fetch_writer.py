"""How fetched files come to have their names, on a real disk, with its syncs watched."""

import os

import pytest

from tests.support import TOPIC, scan, write
from xfer.formats.packet.digests import XXH3
from xfer.formats.packet.jar import PAYLOAD_BYTES
from xfer.fs import durable, linux
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.shipped_files import LoggedShipment, ShippedFile
from xfer.origin.ship.packing import ShipmentSettings
from xfer.repair.fetch_writer import FetchWriter, PartialFile

PART = (memoryview(b"data"), ())


@pytest.fixture
def destination(tmp_path):
    return FetchWriter(bytes(tmp_path / "back"), bytes(tmp_path))


def logged(tmp_path, content=b"data"):
    (o,) = scan(write(tmp_path / "original", content))
    shipped = LoggedShipment(ShipmentSettings(TOPIC, "xxh3").plan([o], TOPIC.sinks), {}, set(), b"")
    what = (o.path, o.source, o.kind, o.status, XXH3.of(content))
    return ShippedFile(shipped, "", *what, Holders(), b"night/a", set())


def land_large(destination, file):
    draft = PartialFile(destination, file)
    draft.add(PART)
    assert draft.finish()


def land_small(destination, file):
    assert destination.put([(file, PART)]) == [""]


@pytest.mark.parametrize("land", [land_small, land_large])
def test_its_bytes_are_synced_before_its_name_and_its_name_before_the_end(
    tmp_path, destination, monkeypatch, land
):
    def rename(*arguments, real=durable.rename_new):
        steps.append("rename")
        real(*arguments)

    steps = []
    monkeypatch.setattr(linux, "syncfs_reports_errors", lambda: False)
    monkeypatch.setattr(durable, "sync", lambda fd: steps.append(os.fstat(fd).st_ino))
    monkeypatch.setattr(durable, "rename_new", rename)
    land(destination, logged(tmp_path))
    file, at = tmp_path / "back/night/a", steps.index("rename")
    assert file.read_bytes() == b"data" and file.stat().st_ino in steps[:at]
    assert {directory.stat().st_ino for directory in file.parents[:2]} <= set(steps[at:])


def test_a_draft_that_has_another_name_is_not_written_into(tmp_path, destination):
    """Where a rename is a link and an unlink, a crash can leave it with both."""
    file = logged(tmp_path)
    PartialFile(destination, file).add(PART)
    (draft,) = (tmp_path / "back/night").iterdir()
    os.link(draft, tmp_path / "moved")
    write(tmp_path / "moved", b"edited since")
    land_large(destination, file)
    assert (tmp_path / "moved").read_bytes() == b"edited since"


def test_a_draft_is_resumed_from_the_disk_and_not_from_its_cache(
    tmp_path, destination, monkeypatch
):
    """After a failed write-back the two differ, and a later sync says nothing of it."""
    file = logged(tmp_path, bytes(PAYLOAD_BYTES) + b"data")
    PartialFile(destination, file).add((memoryview(bytes(PAYLOAD_BYTES)), ()))
    monkeypatch.setattr(linux, "drop_clean_pages", lambda fd: os.pwrite(fd, b"stale", 0))
    draft = PartialFile(destination, file)
    draft.add(PART)
    assert not draft.finish() and not os.listdir(tmp_path / "back/night")
