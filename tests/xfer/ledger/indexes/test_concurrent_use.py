"""What one watch or inbox does to an index while another is in the middle of its own work."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from xfer.base.errors import XferError
from xfer.ledger.indexes.deferred_deletions import DeferralsIndex
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
from xfer.ledger.log.log_files import LogFiles


def put_version(versions, source, digest="00", state="closed"):
    row = (source, "old", digest, "", 0, state, "md5", "summit/1", 0)
    with versions._transaction() as db:
        db.execute("REPLACE INTO versions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


@pytest.fixture
def versions(tmp_path):
    with closing(WatchedVersionsIndex(tmp_path, LogFiles(tmp_path / "log"))) as versions:
        yield versions


def test_a_touch_is_not_credited_to_a_version_that_came_meanwhile(versions):
    put_version(versions, b"/out/a")
    (compared,) = versions.of([b"/out/a"]).values()
    versions.restate(compared, "touched")
    assert versions.of([b"/out/a"])[b"/out/a"].status == "touched"
    put_version(versions, b"/out/a", digest="11")
    versions.restate(compared, "touched")
    assert versions.of([b"/out/a"])[b"/out/a"].status == "old"


def test_a_version_that_was_shipped_again_meanwhile_is_not_forgotten(versions):
    sources = [b"/out/%04d" % number for number in range(600)]
    for source in (*sources, b"/out2/a"):
        put_version(versions, source)
    gone = list(versions.closed_under(b"/out"))
    assert gone == sources
    put_version(versions, sources[0], state="open")
    versions.forget(gone)
    assert list(versions.of(sources)) == sources[:1]


def test_deferrals_are_free_for_other_threads_while_a_file_is_looked_for(tmp_path):
    def put(*sources, deferral):
        with deferrals._transaction() as db:
            db.executemany("REPLACE INTO deferrals VALUES (?, ?)", [(s, deferral) for s in sources])

    def is_gone(source):
        if source == b"/out/a":
            other.submit(put, source, deferral=b"new").result(timeout=5)
        return True

    log = LogFiles(tmp_path / "log")
    with ThreadPoolExecutor(1) as other, closing(DeferralsIndex(tmp_path, log)) as deferrals:
        put(b"/out", b"/out/a", b"/out/b", deferral=b"old")
        deferrals.forget(b"/out", is_gone)
        left = deferrals._db.execute("SELECT * FROM deferrals").fetchall()
    assert left == [(b"/out/a", b"new")]


def test_an_error_in_one_inbox_loses_no_record_of_another(tmp_path):
    with closing(PathOwnersIndex(tmp_path / "owners.db")) as owners:
        owners.record("first", "summit/1", [b"a"], takes_over=True)
        with pytest.raises(XferError), owners._using() as db:
            db.rollback()  # As SQLite does when the disk is full.
            raise sqlite3.OperationalError("database or disk is full")
        owners.sync()
    with closing(PathOwnersIndex(tmp_path / "owners.db")) as owners:
        assert owners.shipment_of("first", b"a") == "summit/1"
