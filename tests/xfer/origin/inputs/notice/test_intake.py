"""A notice's steps from its claim to its verdict, with work and syncs done when the test says."""

import os
from hashlib import md5
from types import SimpleNamespace

import pytest

from bus.clock import Clock
from tests.support import TOPIC, scan, write
from xfer.base.actions import Post, Report, Work
from xfer.config.model import Config, Watch
from xfer.formats.events import Announced, Judged
from xfer.fs import paths, sparse
from xfer.ledger.fold import Ledger
from xfer.ledger.indexes.notice_deliveries import NoticeDeliveriesIndex, NoticeDelivery
from xfer.ledger.indexes.watched_versions import WatchedVersionsIndex
from xfer.ledger.log.log_files import LogFiles
from xfer.ledger.operator_decisions import PathMarks
from xfer.origin.inputs.notice import claim_and_check, judgement
from xfer.origin.inputs.notice.intake import NoticeIntake
from xfer.origin.inputs.notice.selector import NoticeSelector
from xfer.origin.inputs.watch.directory import WatchedDirectory
from xfer.origin.inputs.watch.next_action import ActionPlanner
from xfer.origin.inputs.watch.scanner import WatchScanner
from xfer.origin.inputs.watch.shipment_orders import WatchOrders


class Rig:
    def __init__(self, root):
        self.out, self.clock, self.actions = root / "out", Clock(), []
        self.events, self.reports, self.lanes = [], [], set()
        self.lane, self.shipped = "now", []
        write(self.out / "a", b"data")
        notice = write(self.out / "n.md5", f"{md5(b'data').hexdigest()}  a\n".encode())
        watch = Watch(bytes(self.out), TOPIC.sinks, notice=("*.md5",), wait_s=60)
        directory = WatchedDirectory(watch, Config("summit", watches=(watch,)), b"/home", {})
        index, log = root / "index", LogFiles(root / "log")
        versions = WatchedVersionsIndex(index, log)
        planner = ActionPlanner(directory, versions, PathMarks())
        selector = NoticeSelector(planner, NoticeDeliveriesIndex(index, log))
        emit = self.actions.append
        orders = WatchOrders(SimpleNamespace(ship=self.shipped.append), self.clock, emit)
        orders.configure(b"id", TOPIC, watch, is_paused=False)
        ids = SimpleNamespace(next=lambda: "1", move_past=lambda *_, **__: None)
        self.intake = NoticeIntake(orders, Ledger("summit"), self.clock, ids, emit)
        self.intake.configure(WatchScanner(selector, None))
        self.intake.take_up(scan(notice))

    def run(self, until=lambda: False):
        while not until() and (self.actions or not self.intake.is_idle()):
            if not self.intake.is_working():
                self.intake.step()
            match self.actions.pop(0):
                case Work() as work:
                    self.lane = work.lane
                    self.lanes.add(work.lane)
                    work.perform(on_unexpected=lambda _: None)()
                case Post(events=events, then=then):
                    self.events += events
                    then and then()
                case Report(text=text):
                    self.reports.append(text)

    def verdicts(self):
        return [event.verdict for event in self.events if isinstance(event, Judged)]

    def notice(self):
        (name,) = (name for name in os.listdir(self.out) if name.startswith("n.md5"))
        return name


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(claim_and_check, "_TICK_S", 0)
    return Rig(tmp_path)


def test_a_notice_is_renamed_for_its_verdict_only_once_that_is_synced(rig):
    rig.run(until=rig.verdicts)
    (sync,) = rig.actions
    assert isinstance(sync, Post) and rig.intake.is_working() and rig.notice() == "n.md5_proc"
    rig.run()
    assert rig.verdicts() == ["done"] and rig.notice() == "n.md5_done"
    assert rig.lanes == {"now", ("watch", bytes(rig.out)), ("check", bytes(rig.out))}


def test_a_watch_that_stops_logs_no_new_verdict(rig):
    rig.run(until=lambda: rig.notice() == "n.md5_proc")
    rig.intake.stop()
    rig.run()
    assert not rig.verdicts() and rig.notice() == "n.md5_proc"


def test_a_watch_that_stops_still_renames_a_notice_whose_verdict_is_logged(rig):
    rig.run(until=rig.verdicts)
    rig.intake.stop()
    rig.run()
    assert rig.notice() == "n.md5_done"


def test_a_notice_that_lacks_a_file_says_so_once_and_is_checked_again_after_a_pause(rig):
    (rig.out / "a").unlink()
    rig.run()
    rig.clock.now_s += 0.06
    rig.run()
    assert len(rig.reports) == 1 and "waits for 1 file" in rig.reports[0]
    write(rig.out / "a", b"data")
    rig.clock.now_s += 0.06  # The second pause is twice as long as the first.
    rig.run()
    assert not rig.verdicts()
    rig.clock.now_s += 0.06
    rig.run()
    assert rig.verdicts() == ["done"]


@pytest.mark.parametrize("where", ["worker", "coroutine"])
def test_a_bug_in_judging_fails_that_notice_and_leaves_the_intake_idle(rig, monkeypatch, where):
    target = (judgement, "judge") if where == "worker" else (NoticeIntake, "_judge")
    monkeypatch.setattr(*target, lambda *_: int("a bug"))
    rig.run()
    (report,) = rig.reports
    assert "n.md5_proc" in report and "ValueError" in report
    assert not rig.verdicts() and rig.intake.is_idle()


def test_only_a_worker_opens_the_files_of_a_set_to_look_for_holes(rig, monkeypatch):
    """On the cores' thread, a hung mount would stop the whole node."""
    lanes = set()
    monkeypatch.setattr(paths, "has_few_blocks", lambda _: True)
    monkeypatch.setattr(sparse, "is_sparse", lambda *_: bool(lanes.add(rig.lane)))
    rig.run()
    *members, judged = (event for event in rig.events if isinstance(event, Announced | Judged))
    monkeypatch.setattr(NoticeDeliveriesIndex, "open_in", lambda *_: [NoticeDelivery(judged, None)])
    monkeypatch.setattr(NoticeDeliveriesIndex, "members", lambda *_: members)
    rig.intake.on_scan_begun(None)
    rig.run()
    assert len(rig.shipped) == 1 and lanes == {("watch", bytes(rig.out))}
