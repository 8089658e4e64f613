import errno
import os
import shutil

import pytest
from msgspec import structs

from bus import signed_streams
from bus.keys import SecretKey
from bus.names import id_of
from bus.signed_streams import Chain, Position, Topic
from tests.support import KEY, TOPIC, scan, shipment, write
from xfer.base.errors import XferError
from xfer.formats import event_lines
from xfer.formats.events import Asked, Deleted, Planned, Receipt, Released, Restated, Unknown
from xfer.formats.packet.manifest import header_of, write_header
from xfer.fs import durable
from xfer.ledger import checkpoint, restatements
from xfer.ledger.fold import Ledger
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.log.log_files import LogFiles
from xfer.origin.ship.packing import ShipmentSettings

TIME = "2027-01-01T00:00:00.000000Z"
START = Position("00000000000001-00000000")
NAME = shipment()
RECEIPT = Receipt(NAME, "digest", b"/inbox", "marker")


def batch(author, event, topic=TOPIC, start=START):
    line = event_lines.to_line(TIME, author, event).encode()
    return signed_streams.seal(Chain(topic, author), start, line, TIME, KEY)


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


def test_a_restatement_releases_all_but_the_open_and_only_on_its_origins_own_topic():
    ledger, other = Ledger("relay"), Topic("summit", ("mirror",))
    for number, topic in ((1, TOPIC), (2, TOPIC), (3, other)):
        ledger.fold(batch("summit", plan(number), topic))
    restated = Restated((id_of(shipment(2)),))
    assert ledger.fold(batch("archive", restated)) == []
    (fact,) = ledger.fold(batch("summit", restated))
    assert isinstance(fact.event, Released) and not fact.event.delete
    assert fact.shipment.plan == plan(1) and list(ledger.shipments) == [shipment(2), shipment(3)]


@pytest.mark.parametrize("node", ["archive", "relay"])
def test_a_sink_never_opens_a_shipment_below_one_it_has_heard_of_but_a_relay_does(node):
    ledger, highest = Ledger(node), id_of(shipment(5))
    ledger.fold(batch("summit", Restated((), highest)))
    said = [plan(5), Asked(shipment(5), "archive", 1, RECEIPT.had), plan(6)]
    facts = [fact for event in said for fact in ledger.fold(batch("summit", event))]
    unknown = [Unknown(shipment(5), highest)] if node == "archive" else []
    assert [restatements.replies(Ledger(node, highest={TOPIC: highest}), f) for f in facts] == [
        unknown,
        unknown,
        [],
    ]
    assert (shipment(5) in ledger.shipments) == (node == "relay")


def test_a_plan_that_is_read_back_from_the_log_gives_the_same_manifest(tmp_path):
    planned = ShipmentSettings(TOPIC, "xxh3").plan(scan(write(tmp_path / "file")), TOPIC.sinks)
    planned = structs.replace(planned, shipment=NAME)
    (fact,) = Ledger("summit").fold(batch("summit", planned))
    first, again = (write_header(header_of(p, TOPIC, KEY.public)) for p in (planned, fact.event))
    assert first == again


@pytest.fixture
def log(tmp_path):
    """Two plans and a receipt, with a checkpoint after the first plan."""
    log, first = LogFiles(tmp_path / "log"), batch("summit", plan(1))
    log.append([first])
    checkpoint.save(tmp_path, checkpoint.encode(checkpoint.load("summit", tmp_path, log)[0]))
    log.append([batch("summit", plan(2), start=first.end), batch("archive", RECEIPT)])
    return log


@pytest.mark.parametrize(
    "spoil", [lambda f: f.unlink(), lambda f: f.write_bytes(f.read_bytes()[:-1] + b"?")]
)
def test_the_ledger_is_the_same_with_or_without_its_checkpoint(log, tmp_path, spoil):
    quick = checkpoint.load("summit", tmp_path, log)[0]
    assert list(quick.shipments) == [NAME, shipment(2)] and quick.shipments[NAME].receipts
    spoil(*tmp_path.glob("ledger.*"))
    assert checkpoint.load("summit", tmp_path, log)[0] == quick


def test_a_torn_batch_does_not_count_and_writing_it_again_mends_it(log, tmp_path):
    (file,) = tmp_path.glob("log/*/archive/*.log")
    file.write_bytes(file.read_bytes()[:-10])
    assert not checkpoint.load("summit", tmp_path, log)[0].shipments[NAME].receipts
    log.append([batch("archive", RECEIPT)])
    assert checkpoint.load("summit", tmp_path, log)[0].shipments[NAME].receipts


def test_a_checkpoint_ahead_of_the_log_is_not_believed(log, tmp_path):
    next(tmp_path.glob("log/*/summit/*.log")).unlink()
    shutil.rmtree(tmp_path / "log/.lengths")  # As when an older log is restored.
    assert checkpoint.load("summit", tmp_path, LogFiles(tmp_path / "log"))[0].shipments == {}


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_flipped_bit_anywhere_is_a_gap_and_a_torn_end_is_none(log, tmp_path, is_recorded):
    (file,) = tmp_path.glob("log/*/summit/*.log")
    sound, chain = file.read_bytes(), batch("summit", plan(1)).chain
    if not is_recorded:
        shutil.rmtree(tmp_path / "log/.lengths")

    def gaps(text):
        file.write_bytes(text)
        return LogFiles(tmp_path / "log", is_writable=False).verify(chain, file.stem)

    for at in range(len(sound)):
        flipped = bytearray(sound)
        flipped[at] ^= 1 << at % 5
        (gap,) = gaps(flipped)
        assert gap.start.offset <= at < gap.end.offset
        assert bool(gaps(sound[:at])) == is_recorded


def test_a_copy_that_another_key_signed_mends_nothing(log, tmp_path):
    (file,) = tmp_path.glob("log/*/summit/*.log")
    sound = file.read_bytes()
    first, second = signed_streams.batches(sound)
    file.write_bytes(first.text)
    (gap,) = log.verify(first.chain, file.stem)
    lines, time = second.lines()[0] + b"\n", second.text[:27].decode()
    log.mend(
        gap, [signed_streams.seal(first.chain, first.end, lines, time, SecretKey(b"x" * 32))], ()
    )
    assert file.read_bytes() == first.text
    log.mend(gap, [second], ())
    assert file.read_bytes() == sound


def _to_be_synced(top):
    """All but the record of lengths, which may fall behind the log."""
    return [top, *(path for path in top.rglob("*") if ".lengths" not in path.parts)]


def test_an_append_syncs_its_file_and_every_directory_that_it_made(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(durable, "sync", lambda fd: synced.add(os.fstat(fd).st_ino))
    LogFiles(tmp_path / "log").append([batch("summit", plan())])
    assert synced == {path.stat().st_ino for path in _to_be_synced(tmp_path)}


def test_what_a_failed_sync_left_visible_is_written_again_before_it_counts(
    log, tmp_path, monkeypatch
):
    """As Linux does it: the failure drops the dirty pages, and the next sync has nothing to say."""
    dirty, lasting, write_at = {}, {}, durable.write_at

    def write_pages(fd, data, offset):
        write_at(fd, data, offset)
        dirty[os.fstat(fd).st_ino] = bytes(data)

    def fail(fd):
        if dirty.pop(os.fstat(fd).st_ino, None):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(durable, "write_at", write_pages)
    monkeypatch.setattr(durable, "sync", fail)
    late = batch("summit", plan(3), start=Position("00000000000002-00000000"))
    with pytest.raises(OSError, match="Input/output"):
        log.append([late])
    monkeypatch.setattr(
        durable, "sync", lambda fd: lasting.update({dirty.pop(os.fstat(fd).st_ino, None): True})
    )
    assert (
        shipment(3) in checkpoint.load("summit", tmp_path, LogFiles(tmp_path / "log"))[0].shipments
    )
    assert late.text in lasting


@pytest.mark.parametrize("failing", range(5))
@pytest.mark.parametrize("is_killed", [False, True])
def test_the_way_to_a_file_is_synced_though_a_sync_of_it_failed(
    tmp_path, monkeypatch, failing, is_killed
):
    synced, log = [], LogFiles(tmp_path / "log")

    def sync(fd):
        synced.append(None if len(synced) == failing else os.fstat(fd).st_ino)
        if synced[-1] is None:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(durable, "sync", sync)
    with pytest.raises(OSError, match="Input/output"):
        log.append([batch("summit", plan())])
    if is_killed:
        log = LogFiles(tmp_path / "log")
    if not (is_killed and checkpoint.load("summit", tmp_path, log)[0].shipments):
        log.append([batch("summit", plan())])
    assert {path.stat().st_ino for path in _to_be_synced(tmp_path)} <= set(synced)


def test_a_topic_is_told_only_of_its_own_disk_peers():
    ledger = Ledger("archive", {Chain(TOPIC, "summit"): Position()}, loads={"summit": 1, "ship": 2})
    assert ledger.unloaded(TOPIC) == ("summit:1",)


def test_a_damaged_record_of_pruned_logs_is_not_thrown_away(tmp_path):
    kept = write(tmp_path / ".kept/owners.1.db", b"damaged" * 1000)
    with pytest.raises(XferError, match="restore it from a backup"):
        PathOwnersIndex(kept).sync()
    assert kept.read_bytes() == b"damaged" * 1000


def test_a_deletion_stands_for_a_release_that_was_missed():
    ledger = Ledger("archive")
    ledger.fold(batch("summit", plan()))
    ledger.fold(batch("summit", Restated((id_of(NAME),), id_of(NAME))))
    released, deleted = ledger.fold(batch("summit", Deleted(NAME)))
    assert isinstance(released.event, Released) and released.shipment.plan == plan()
    assert not ledger.shipments and ledger.fold(batch("summit", Deleted(NAME))) == [deleted]
