"""A watcher on a real directory, with its work done at once and its clock in hand."""

import gc
import os
import random
import tempfile
from types import SimpleNamespace

import pytest
from msgspec import structs

from bus.clock import Clock
from bus.signed_streams import Chain
from tests.support import TOPIC, write
from tests.xfer.origin.inputs.watch.support import scanner_for
from xfer.base import external_sort
from xfer.base.actions import Post, Work
from xfer.config.model import Watch
from xfer.fs.paths import status_text
from xfer.ledger.fold import Ledger
from xfer.ledger.holders import Holders
from xfer.ledger.indexes.watched_versions import Version, WatchedVersionsIndex
from xfer.ledger.restored_sinks import RestoredSink
from xfer.origin.inputs.watch import scanner as scanner_module
from xfer.origin.inputs.watch import watcher
from xfer.origin.inputs.watch.shipment_orders import WatchOrders

FILES = 60


class Rig:
    def __init__(self, root, newest_first=False, **terms):
        for age in random.sample(range(FILES), FILES):
            os.utime(write(root / f"out/{age % 3}/{age}"), (0, 1000 - age))
        self.clock, self.orders, self.shipped, self._actions = Clock(), [], [], []
        self.ledger, self.plans, out = Ledger("summit"), [], bytes(root / "out")
        watch = Watch(out, TOPIC.sinks, settle_s=5, newest_first=newest_first, **terms)
        self.scanner, self.cancelled = scanner_for(watch, root), []
        shipper = SimpleNamespace(
            ship=self.orders.append,
            cancel=lambda order, _: self.cancelled.append(order),
            **dict.fromkeys(["end_grace", "set_gate", "reconsider"], lambda *_: None),
        )
        clock, emit = self.clock, self._actions.append
        orders = WatchOrders(shipper, clock, emit)
        self.watcher = watcher.Watcher(orders, watcher.Intake(), self.ledger, clock, emit)
        self.watcher.configure(b"id", TOPIC, self.scanner, is_paused=False)

    def run_at(self, now_s):
        """Returns the names shipped so far. The sink takes each order as it comes."""
        self.clock.now_s = now_s
        for _ in range(10 * FILES):
            self.watcher.pump()
            self.finish_work()
            while self.orders:
                order = self.orders.pop(0)
                self.shipped += [int(os.path.basename(o.path)) for o in order.packer.originals()]
                self.plans.append(order.plan)
                order.client.logged(order)
        return self.shipped

    def finish_work(self):
        while self._actions:
            if isinstance(action := self._actions.pop(0), Work):
                action.perform()()
            else:
                assert isinstance(action, Post)


@pytest.fixture(autouse=True)
def small_memory(monkeypatch):
    for module in (scanner_module, watcher):
        monkeypatch.setattr(module, "MOST_IN_MEMORY", 6)
    monkeypatch.setattr(external_sort, "_SORTED_AT_ONCE", 10)


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_backlog_needs_one_scan_and_one_settling_and_keeps_its_order(tmp_path, newest_first):
    rig = Rig(tmp_path, newest_first)
    assert rig.run_at(0) == rig.run_at(4.9) == []
    pending = rig.watcher.pending
    assert rig.run_at(5) == sorted(range(FILES), reverse=not newest_first)
    assert rig.watcher.pending is pending and rig.watcher.is_idle()


def test_a_file_that_changes_in_the_backlog_settles_anew_and_one_that_goes_is_passed_over(tmp_path):
    rig = Rig(tmp_path)
    rig.run_at(0)
    changed = tmp_path / "out/0/3"
    before = changed.stat().st_ctime_ns
    while changed.stat().st_ctime_ns == before:
        write(changed, b"more")
    (tmp_path / "out/1/4").unlink()
    assert set(range(FILES)) - set(rig.run_at(5)) == {3, 4}


def test_on_a_full_disk_a_backlog_is_found_again_by_scanning(tmp_path, monkeypatch):
    def full(**_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    rig = Rig(tmp_path)
    rig.run_at(0)
    assert len(rig.run_at(5)) == 6
    rig.run_at(6)
    assert len(set(rig.run_at(11))) == 12


def test_a_backlog_that_a_scan_replaces_closes_its_files_at_once(tmp_path, monkeypatch):
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **k: files.append(make(**k)) or files[-1])
    rig = Rig(tmp_path)
    gc.disable()  # A node collects cycles only once in many scans.
    try:
        rig.run_at(0)
        first = files.copy()
        rig.watcher.hint(None)
        rig.run_at(1)
        assert first and [file.closed for file in files] == [file in first for file in files]
    finally:
        gc.enable()


@pytest.mark.parametrize("is_confirming", [False, True])
def test_receipts_found_before_a_sink_proves_restored_free_nothing(
    tmp_path, monkeypatch, is_confirming
):
    def versions(_, sources):
        status = {source: status_text(os.lstat(source)) for source in sources}
        held = Holders.decode(",".join(holders))
        return {s: Version(s, status[s], "00", held, 1, "closed", "md5", "", 0) for s in sources}

    monkeypatch.setattr(WatchedVersionsIndex, "of", versions)
    holders, restored = list(TOPIC.sinks), TOPIC.sinks[0]
    rig = Rig(tmp_path, delete_after_s=0)
    rig.watcher.pump()
    rig.finish_work()  # The scan has found that all may be deleted.
    if is_confirming:
        rig.watcher.pump()
    standing, chain = rig.ledger.restored_sinks.standing, Chain(TOPIC, restored)
    standing[chain] = RestoredSink("at", "its log has lost receipts")
    assert rig.run_at(0) == []

    # The index follows the log.
    standing[chain], holders[0] = (
        RestoredSink("at", "its log has lost receipts", True),
        f"{restored}?",
    )
    rig.run_at(0)
    assert sorted(rig.run_at(5)) == list(range(FILES))
    assert {(plan.to, plan.held_by) for plan in rig.plans} == {((restored,), TOPIC.sinks[1:])}


def test_a_file_that_grows_in_the_backlog_settles_anew_though_its_times_lag(tmp_path, monkeypatch):
    def lagging(stat):  # As a file server that keeps the times until the writer closes.
        times = {"st_blocks": 8, "st_mtime_ns": 0, "st_ctime_ns": 0}
        return lambda *a, **k: os.stat_result(stat(*a, **k), times)

    rig = Rig(tmp_path)
    for name in ("lstat", "fstat"):
        monkeypatch.setattr(os, name, lagging(getattr(os, name)))
    rig.run_at(0)
    write(tmp_path / "out/2/59", b"more than it had")
    assert set(range(FILES)) - set(rig.run_at(5)) == {59}


def test_what_has_not_begun_is_ordered_anew_when_a_retired_sink_is_resumed(tmp_path):
    rig = Rig(tmp_path)
    rig.run_at(0), rig.run_at(5)
    orders, watch = list(rig.watcher.orders.open), rig.watcher.watch
    rig.watcher.configure(b"id", TOPIC, rig.scanner, is_paused=False)
    assert orders and not rig.cancelled
    wider = structs.replace(watch, to=(*watch.to, "resumed"))
    rig.watcher.configure(b"id", TOPIC, scanner_for(wider, tmp_path), is_paused=False)
    assert rig.cancelled == orders


def test_what_a_scan_found_before_an_audits_finding_is_not_freed(tmp_path):
    rig = Rig(tmp_path, delete_after_s=0)
    orders = rig.watcher.orders
    rig.run_at(0)
    orders.on_unsound()
    rig.run_at(5)
    first, *_, last = orders.open  # The last comes from the backlog, which is scanned again.
    assert not first.release.delete and last.release.delete
    orders.on_unsound()
    assert not last.release.delete


@pytest.mark.parametrize("delays", [(60,), (None, 60), (60, 0, 60)])
def test_no_series_of_reloads_lets_a_first_shipment_free_before_a_delay(tmp_path, delays):
    rig = Rig(tmp_path, delete_after_s=0)
    rig.run_at(0), rig.run_at(5)
    orders = rig.watcher.orders.open
    assert orders and all(order.release.delete for order in orders)
    for delay_s in delays:
        watch = structs.replace(rig.watcher.watch, delete_after_s=delay_s)
        rig.watcher.configure(b"id", TOPIC, scanner_for(watch, tmp_path), is_paused=False)
    assert not any(order.release.delete for order in orders)
