import os

import pytest

from bus import streams
from bus.streams import Chain, Position, Topic
from tests.support import KEY, TOPIC, shipment
from xfer import durable, events
from xfer.events import Planned, Receipt, Released
from xfer.ledger import checkpoint
from xfer.ledger.fold import Ledger
from xfer.ledger.logfiles import LogFiles

TIME = "2027-01-01T00:00:00.000000Z"
START = Position("00000000000001-00000000")
NAME = shipment()
RECEIPT = Receipt(NAME, "digest", b"/inbox", "marker")


def batch(author, event, topic=TOPIC, start=START):
    line = events.to_line(TIME, author, event).encode()
    return streams.seal(Chain(topic, author), start, line, TIME, KEY)


def plan(number=1):
    return Planned(shipment(number), ("archive",), "xxh3")


@pytest.mark.parametrize(
    ("author", "event", "topic"),
    [
        ("archive", Released(NAME), TOPIC),
        ("summit", RECEIPT, TOPIC),
        ("relay", RECEIPT, TOPIC),
        ("other", Released(NAME), Topic("other", ("archive",))),
        ("other", RECEIPT, Topic("summit", ("other",))),
    ],
)
def test_nobody_speaks_for_another(author, event, topic):
    ledger = Ledger("summit")
    ledger.fold(batch("summit", plan()))
    assert ledger.fold(batch(author, event, topic)) == []
    assert ledger.shipments[NAME].receipts == {}


def test_a_receipt_counts_and_a_release_closes():
    ledger = Ledger("archive")
    ledger.fold(batch("summit", plan()))
    ledger.fold(batch("archive", RECEIPT))
    assert ledger.shipments[NAME].receipts == {"archive": RECEIPT}
    ledger.fold(batch("summit", Released(NAME)))
    assert ledger.shipments == {}


@pytest.fixture
def log(tmp_path):
    """Two plans and a receipt, with a checkpoint after the first plan."""
    log, first = LogFiles(tmp_path / "log"), batch("summit", plan(1))
    log.append([first])
    checkpoint.save(tmp_path, checkpoint.encode(checkpoint.load("summit", tmp_path, log)))
    log.append([batch("summit", plan(2), start=first.end), batch("archive", RECEIPT)])
    return log


@pytest.mark.parametrize(
    "spoil", [lambda f: f.unlink(), lambda f: f.write_bytes(f.read_bytes()[:-1] + b"?")]
)
def test_the_ledger_is_the_same_with_or_without_its_checkpoint(log, tmp_path, spoil):
    quick = checkpoint.load("summit", tmp_path, log)
    assert list(quick.shipments) == [NAME, shipment(2)] and quick.shipments[NAME].receipts
    spoil(tmp_path / "ledger.1")
    assert checkpoint.load("summit", tmp_path, log) == quick


def test_a_torn_batch_does_not_count_and_writing_it_again_mends_it(log, tmp_path):
    (file,) = tmp_path.glob("log/*/archive/*.log")
    file.write_bytes(file.read_bytes()[:-10])
    assert not checkpoint.load("summit", tmp_path, log).shipments[NAME].receipts
    log.append([batch("archive", RECEIPT)])
    assert checkpoint.load("summit", tmp_path, log).shipments[NAME].receipts


def test_a_checkpoint_ahead_of_the_log_is_not_believed(log, tmp_path):
    next(tmp_path.glob("log/*/summit/*.log")).unlink()
    assert checkpoint.load("summit", tmp_path, log).shipments == {}


def test_an_append_syncs_its_file_and_every_directory_that_it_made(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(durable, "sync", lambda fd: synced.add(os.fstat(fd).st_ino))
    LogFiles(tmp_path / "log").append([batch("summit", plan())])
    assert synced == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}
