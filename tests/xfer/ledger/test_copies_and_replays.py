"""A copied log, a shortened topic, a keyless mend and a replay near the allowance."""

import os
import shutil
import subprocess
import tracemalloc

import pytest

from bus.broadcast import Append
from bus.signed_streams import Topic
from tests.support import TOPIC, shipment, write
from tests.xfer.ledger.test_fold import NAME, RECEIPT, batch, plan
from xfer.base.errors import XferError
from xfer.config.home import Home
from xfer.formats.events import Planned
from xfer.ledger import checkpoint, open_shipment_limits
from xfer.ledger.fold import Ledger
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log import synced_lengths
from xfer.ledger.log.damage_check import accept_loss, gaps_in
from xfer.ledger.log.log_files import LogFiles

LONG = Topic("summit", ("archive", *(letter * 60 for letter in "bcde")))


def two_batches(home, topic=TOPIC):
    first = batch("summit", plan(1), topic)
    second = batch("summit", plan(2), topic, first.end)
    LogFiles(home / "log").append([first, second])
    return first, second


def stream_in(home):
    (file,) = home.glob("log/*/summit/*.log")
    return file


def flip_first_batch(file):
    file.write_bytes(file.read_bytes().replace(b"planned", b"plannee", 1))


@pytest.mark.parametrize("copy", ["cp -a a/log b", "cp -r a/log b", "tar cC a log | tar xC b"])
def test_f48_a_short_stream_in_a_backup_is_no_damage_but_a_flipped_bit_is(tmp_path, copy):
    first, _ = two_batches(tmp_path / "a")
    os.truncate(stream_in(tmp_path / "a"), first.end.offset + 10)
    (home := tmp_path / "b").mkdir()
    subprocess.run(["sh", "-c", copy], cwd=tmp_path, check=True)
    assert gaps_in(tmp_path / "a") and not gaps_in(home)

    ledger, gaps = checkpoint.load("summit", home / "index", LogFiles(home / "log"))
    assert list(ledger.shipments) == [NAME] and not gaps and not gaps_in(home)
    flip_first_batch(stream_in(home))
    assert gaps_in(home)
    stream_in(home).unlink()  # The node has used the copy, so its record counts again.
    assert gaps_in(home)


def test_f48_a_flipped_bit_is_found_in_a_copy_that_no_node_has_used(tmp_path):
    two_batches(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    flip_first_batch(stream_in(tmp_path / "b"))
    assert gaps_in(tmp_path / "b")


def test_f48_a_backup_that_is_restored_in_place_is_no_damage(tmp_path):
    first, _ = two_batches(tmp_path)
    os.truncate(stream_in(tmp_path), first.end.offset)
    (record,) = tmp_path.glob("log/.lengths/*/summit")
    saved, written_ns = record.read_bytes(), record.stat().st_ctime_ns
    while record.stat().st_ctime_ns - written_ns <= synced_lengths._STAMP_SLACK_NS:
        record.write_bytes(saved)
    assert not gaps_in(tmp_path)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_f48_a_damaged_first_batch_is_found_under_a_shortened_name(tmp_path, is_recorded):
    two_batches(tmp_path, LONG)
    flip_first_batch(stream_in(tmp_path))
    if not is_recorded:
        shutil.rmtree(tmp_path / "log/.lengths")
    assert [gap.chain.topic for gap in gaps_in(tmp_path)] == [LONG]


def test_f48_a_deleted_stream_is_found_under_a_shortened_name(tmp_path):
    two_batches(tmp_path, LONG)
    stream_in(tmp_path).unlink()
    assert [gap.chain.topic for gap in gaps_in(tmp_path)] == [LONG]

    next(tmp_path.glob("log/.lengths/*/.topic")).unlink()
    ledger, gaps = checkpoint.load("summit", tmp_path / "index", LogFiles(tmp_path / "log"))
    assert gaps == gaps_in(tmp_path) and len(gaps) == 1 and not ledger.positions
    assert accept_loss(tmp_path) and not gaps_in(tmp_path)


def test_f48_a_stream_that_needs_a_key_is_not_mended_without_one(tmp_path):
    log, receipt = LogFiles(tmp_path / "log"), batch("archive", RECEIPT)
    log.append([receipt])
    (file,) = log.files(receipt.chain)
    file.unlink()
    (gap,) = gaps_in(tmp_path)
    with pytest.raises(XferError, match="the key of archive is not known"):
        log.mend(gap, [receipt], (), needs_key=True)
    assert not file.exists()
    log.mend(gap, [receipt], (receipt.key,), needs_key=True)
    assert not gaps_in(tmp_path)


def test_f58_a_replay_keeps_a_receipt_though_an_earlier_topic_spends_the_allowance(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(open_shipment_limits, "_LIMIT_BYTES", 1)
    monkeypatch.setattr(open_shipment_limits, "_ASSURED_BYTES", 1)
    later = Topic("summit", ("archive", "mirror"))
    delivered = batch("summit", plan(1), later)
    refused = batch("summit", Planned(shipment(3), ("archive",), "xxh3"), later, delivered.end)
    log = LogFiles(tmp_path / "log")
    log.append([delivered, batch("archive", RECEIPT, later), batch("summit", plan(2)), refused])
    ledger, _ = checkpoint.load("archive", tmp_path, log)
    assert ledger.shipments[NAME].receipts == {"archive": RECEIPT}
    assert shipment(3) not in ledger.shipments


def test_an_origin_is_charged_about_the_memory_that_its_open_shipments_take():
    ledger, batches = Ledger("archive"), [batch("summit", plan(1))]
    for number in range(2, 1000):
        batches.append(batch("summit", plan(number), TOPIC, batches[-1].end))
    tracemalloc.start()
    for each in batches:
        assert all(fact.shipment.kind for fact in ledger.fold(each))
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(known.cost for known in ledger.shipments.values()) > 0.9 * taken


def test_a_nodes_own_events_reach_its_disk_after_those_that_they_answer(tmp_path):
    ledger_store = LedgerStore(Home(tmp_path, "archive"))
    heard, own = batch("summit", plan(1)), batch("archive", RECEIPT)
    write(tmp_path / "log/summit+archive/archive")  # So the write of its own chain fails.
    with pytest.raises(OSError):
        ledger_store.work_for(Append([own, heard]), None).call()
    assert stream_in(tmp_path).read_bytes() == heard.text
