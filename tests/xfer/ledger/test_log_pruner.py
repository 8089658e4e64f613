"""A real node with no links, whose work is done at once. It is both an origin and a sink."""

import errno
import itertools
import os
import shutil
import time
from contextlib import closing
from random import Random

import pytest

from bus import signed_streams
from bus.clock import Clock
from bus.names import id_of
from bus.signed_streams import Chain, Position, Topic
from tests.support import KEY, shipment
from xfer.base.actions import Post, Report, Work
from xfer.base.ranges import Ranges
from xfer.config.home import Home
from xfer.config.model import Config
from xfer.formats import event_lines
from xfer.formats.events import (
    Carried,
    File,
    Packed,
    Planned,
    Receipt,
    Released,
    Restated,
    Unloaded,
)
from xfer.fs import durable
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
from xfer.ledger.ledger_store import LedgerStore
from xfer.ledger.log.log_files import LogFiles
from xfer.runtime.node import Node

OUT, IN = Topic("base", ("archive",)), Topic("summit", ("base",))
TIME = "2027-01-01T00:00:00.000000Z"
YEAR_US = 365 * 86400 * 10**6


def run(home, *posts, ahead_us=0, keep_s=None):
    """One process. Returns its reports."""
    clock, ledger_store, reports = Clock(), LedgerStore(home), []
    clock.utc_us = time.time_ns() // 1000 + ahead_us
    node = Node(
        home=home,
        ledger_store=ledger_store,
        clock=clock,
        random=Random(),
        on_link_up=print,
        on_unexpected=None,
    )
    node.configure(Config("base", keep_log_s=keep_s), {}, False)
    node.tick()
    for topic, *said in posts:
        node.emit(Post(topic, said))
    while effects := node.drain():
        reports += [effect.text for effect in effects if isinstance(effect, Report)]
        for work in (effect for effect in effects if isinstance(effect, Work)):
            work.perform()()
    ledger_store.save()
    return reports


def prune(home, years=1):
    return run(home, ahead_us=years * YEAR_US, keep_s=86400.0)


def packed(number, origin, to):
    name, path = shipment(number, origin), b"file%d" % number
    return [
        Planned(name, to, "xxh3", watch=b"/out#0"),
        Packed(name, "digest", 1, 0),
        File(name, 0, path, b"/out/" + path, "file", 0, "00", f"status{number}"),
    ]


def hear(home, stream, *said):
    text = "".join(event_lines.to_line(TIME, "summit", event) for event in said).encode()
    start = Position(id_of(shipment(stream)))
    LogFiles(home.log).append([signed_streams.seal(Chain(IN, "summit"), start, text, TIME, KEY)])


def receipt(number):
    return Receipt(shipment(number), "digest", b"/in", "marker")


def released(number):
    return Released(shipment(number, "base"), holders={"archive": Ranges([0])})


@pytest.fixture
def home(tmp_path):
    """Each way, shipment 1 is planned and closed in two streams, and 2 is open in a third."""
    home = Home(tmp_path / "base", "base")
    hear(home, 1, Restated(), *packed(1, "summit", ("base",)))
    run(
        home,
        (OUT, *packed(1, "base", ("archive",)), Carried("north", onward=True)),
        (IN, receipt(1), Carried("south")),
        (Topic("base"), Unloaded("summit", 7)),
    )
    hear(home, 2, Restated((id_of(shipment(1)),), id_of(shipment(1))), Released(shipment(1)))
    run(home, (OUT, released(1)))
    hear(home, 3, Restated((), id_of(shipment(1))), *packed(2, "summit", ("base",)))
    run(home, (OUT, *packed(2, "base", ("archive",))), (IN, receipt(2)))
    return home


def state(home):
    """All that a promise rests on."""
    ledger_store = LedgerStore(home)
    ledger = ledger_store.ledger
    with closing(WatchedVersionsIndex(home.index, ledger_store.log)) as versions:
        versions.catch_up(ledger.own_positions())
        shipped = versions.of([b"/out/file1", b"/out/file2"])
    with closing(PathOwnersIndex.open(home.index, "base", ledger_store.log)) as owners:
        delivered = [owners.shipment_of("marker", path) for path in (b"file1", b"file2")]
    still_open = {name: (s.plan, s.packed, s.receipts) for name, s in ledger.shipments.items()}
    assert len(shipped) == len(still_open) == 2 and all(delivered)
    known = ledger.carriers, ledger.keys, ledger.loads, ledger.highest
    return still_open, shipped, delivered, known


def rebuilt(home):
    shutil.rmtree(home.index)
    return state(home)


def files(home):
    return {file: file.read_bytes() for file in home.log.glob("*/*/*.log")}


def text(home):
    return b"".join(files(home).values())


def test_a_clock_a_year_ahead_prunes_what_is_closed_and_nothing_that_is_open(home):
    before = rebuilt(home)
    assert not prune(home)
    assert b"file1" not in text(home) and b"receipt shipment=" + shipment(1).encode() not in text(
        home
    )
    assert state(home) == rebuilt(home) == before


def test_pruning_needs_no_lane_that_a_hung_watch_could_block(home, monkeypatch):
    lanes, perform = set(), Work.perform
    monkeypatch.setattr(Work, "perform", lambda w, *rest: lanes.add(w.lane) or perform(w, *rest))
    prune(home)
    assert b"file1" not in text(home) and lanes <= {"now", "log", "spool", "prune"}


def test_nothing_younger_than_the_setting_is_pruned(home):
    before = files(home)
    run(home, ahead_us=YEAR_US, keep_s=366 * 86400.0)
    assert before.items() <= files(home).items()


def test_an_index_that_had_yet_to_read_a_pruned_stream_misses_nothing(home):
    before = state(home)
    (home.index / "versions.1.db").unlink()
    ledger_store = LedgerStore(home)
    first = next(ledger_store.log.after(Chain(OUT, "base"), Position()))
    with closing(WatchedVersionsIndex(home.index, ledger_store.log)) as versions:
        versions.catch_up({first.chain: first.end})
    prune(home)
    assert state(home) == before


def test_whichever_unlinks_a_power_loss_undoes_the_state_is_the_same(home):
    before, old = rebuilt(home), files(home)
    prune(home)
    gone = sorted(set(old) - set(files(home)))
    assert len(gone) >= 6
    for chain in {file.parent for file in gone}:
        ours = [file for file in gone if file.parent == chain]
        for are_back in itertools.product([True, False], repeat=len(ours)):
            for file, is_back in zip(ours, are_back, strict=True):
                file.write_bytes(old[file]) if is_back else file.unlink(missing_ok=True)
            assert rebuilt(home) == before


def test_nothing_is_unlinked_until_what_outlives_it_is_synced(home, monkeypatch):
    before, old, sync_path = rebuilt(home), files(home), durable.sync_path

    def fail(path):
        if path == home.log / ".kept":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        sync_path(path)

    with monkeypatch.context() as patch:
        patch.setattr(durable, "sync_path", fail)
        assert prune(home) == ["cannot prune the log: Input/output error"]
    assert old.items() <= files(home).items() and rebuilt(home) == before
    assert not prune(home) and b"file1" not in text(home) and rebuilt(home) == before


def test_a_release_that_is_pruned_a_round_after_its_plan_is_not_missed(home):
    def closed(home):
        shutil.rmtree(home.index)
        ledger_store = LedgerStore(home)
        with closing(WatchedVersionsIndex(home.index, ledger_store.log)) as versions:
            versions.catch_up(ledger_store.ledger.own_positions())
            version = versions.of([b"/out/file2"])[b"/out/file2"]
        return version.state, version.holders.encode()

    run(home, (OUT, released(2)))
    os.utime(
        max(home.log.glob("base+archive/base/*")), ns=(0, time.time_ns() + 3 * YEAR_US // 2 * 1000)
    )
    prune(home)
    assert b"/out/file2" not in b"".join(
        t for f, t in files(home).items() if "summit" not in str(f)
    )
    assert closed(home) == ("closed", "archive")
    prune(home, years=2)
    assert b"base released" not in text(home) and closed(home) == ("closed", "archive")


def test_the_chain_of_an_origin_that_never_restates_stays_whole(tmp_path):
    home = Home(tmp_path / "base", "base")
    hear(home, 1, *packed(1, "summit", ("base",)), Released(shipment(1)))
    hear(home, 2, Released(shipment(9)))
    prune(home)
    assert b"file1" in text(home)


def test_an_idle_log_comes_to_rest(tmp_path):
    home = Home(tmp_path / "base", "base")
    run(home, (OUT, *packed(1, "base", ("archive",)), released(1)))
    prune(home)
    rested = files(home)
    prune(home, years=2)
    assert files(home) == rested and b"file1" not in text(home)
