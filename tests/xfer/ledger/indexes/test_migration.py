"""Indexes and twins of schema version 1, as release 0.2.0 wrote them, are converted in place."""

import os
import sqlite3
from contextlib import closing

import pytest

from bus.signed_streams import Chain, Position, Topic
from xfer.base.errors import XferError
from xfer.ledger.holders import Holders
from xfer.ledger.indexes import index_base
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.indexes.shipped_files import ShippedFilesIndex
from xfer.ledger.indexes.stage_statuses import StageStatusIndex
from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
from xfer.ledger.log.log_files import LogFiles

TOPIC = Topic("summit", ("archive", "mirror"))
VERSIONS = """
CREATE TABLE versions (
    source BLOB PRIMARY KEY, status TEXT, digest TEXT, holders TEXT, held_us INTEGER,
    state TEXT, algorithm TEXT, shipment TEXT, n INTEGER) WITHOUT ROWID;
CREATE TABLE positions (topic TEXT PRIMARY KEY, stream TEXT, at INTEGER);
CREATE TABLE pruned (topic TEXT PRIMARY KEY, stream TEXT, at INTEGER);
INSERT INTO versions VALUES (x'61', 's', '00', 'mirror?,archive', 1, 'closed', 'md5', '', 0);
INSERT INTO positions VALUES ('summit:archive,mirror', 'b', 7), ('summit:', 'c', 8);
INSERT INTO pruned VALUES ('summit:archive,mirror', 'a', 9);
"""
STAGES = """
CREATE TABLE positions (origin TEXT, sinks TEXT, stream TEXT, offset INTEGER,
    PRIMARY KEY (origin, sinks));
INSERT INTO positions VALUES ('summit', 'archive,mirror', 'b', 7);
"""
OWNERS = """
CREATE TABLE owners (
    inbox TEXT, path TEXT, origin TEXT, id TEXT, PRIMARY KEY (inbox, path)) WITHOUT ROWID;
INSERT INTO owners VALUES ('marker', '{}', 'summit', '1');
"""
SENT = """
CREATE TABLE inboxes (sink TEXT, inbox BLOB, UNIQUE (sink, inbox));
CREATE TABLE positions (chain TEXT PRIMARY KEY, stream TEXT, at INTEGER);
INSERT INTO inboxes VALUES ('archive', x'61');
INSERT INTO positions VALUES ('summit:archive,mirror/mirror', 'b', 7);
"""


@pytest.fixture
def log(tmp_path):
    return LogFiles(tmp_path / "log")


def store(file, script):
    file.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(file)) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; {script}")
    return file


def dump(file):
    with closing(sqlite3.connect(file)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


def check_versions(log):
    with closing(WatchedVersionsIndex(log.kept, log)) as twin:
        assert twin.of([b"a"])[b"a"].holders == Holders.decode("archive,mirror?")
        assert twin._positions() == {
            Chain(TOPIC, "summit"): Position("b", 7),
            Chain(Topic("summit"), "summit"): Position("c", 8),
        }
        assert twin._pruned() == {Chain(TOPIC, "summit"): Position("a", 9)}


def test_a_twin_keeps_its_rows_and_positions(log):
    file = store(log.kept / "versions.1.db", VERSIONS)
    check_versions(log)
    converted = dump(file)
    check_versions(log)
    assert converted == dump(file) and converted[0] == 2


def test_a_kill_in_the_middle_leaves_the_old_version_whole(log):
    file = store(log.kept / "versions.1.db", VERSIONS)
    before, convert = dump(file), index_base.convert_positions
    if not (child := os.fork()):
        try:
            index_base.convert_positions = lambda *values: (convert(*values), os._exit(9))
            check_versions(log)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert dump(file) == before
    check_versions(log)


@pytest.mark.parametrize("directory", ["index", "log/.kept"])
def test_a_later_version_is_refused_and_left_alone(tmp_path, log, directory):
    file = store(tmp_path / directory / "versions.1.db", f"{VERSIONS} PRAGMA user_version = 3;")
    before = dump(file)
    with pytest.raises(XferError, match=r"later release of xfer.*version 3.*upgrade xfer"):
        WatchedVersionsIndex(file.parent, log).of([b"a"])
    assert dump(file) == before


def test_all_that_the_stages_twin_has_read_counts_as_pruned(log):
    store(log.kept / "stages.1.db", STAGES)
    with closing(StageStatusIndex(log.kept, log, "mirror")) as twin:
        assert twin._positions() == twin._pruned() == {Chain(TOPIC, "mirror"): Position("b", 7)}


@pytest.mark.parametrize(("was_built", "path"), [(1, b"live"), (0, b"kept")])
def test_the_owners_are_rebuilt_only_if_their_build_was_unfinished(tmp_path, log, was_built, path):
    script = f"{OWNERS.format('live')} PRAGMA user_version = {was_built};"
    store(tmp_path / "index/owners.1.db", script)
    store(log.kept / "owners.1.db", OWNERS.format("kept"))
    with closing(PathOwnersIndex.open(tmp_path / "index", "archive", log)) as owners:
        assert [p for p in (b"live", b"kept") if owners.shipment_of("marker", p)] == [path]


def test_the_audit_index_is_carried_over(tmp_path, log):
    store(tmp_path / "index/sent.1.summit.db", SENT)
    shipped = ShippedFilesIndex(tmp_path / "index", log, "summit")
    with shipped.opened():
        assert shipped.inboxes_of("archive") == [b"a"]
        assert shipped._positions() == {Chain(TOPIC, "mirror"): Position("b", 7)}
