"""The core that runs commits, with real work done in line and a disk that fails on request."""

import errno
import os
from types import SimpleNamespace

import pytest

from bus.clock import Clock
from tests.support import pack, write
from xfer.base.actions import Post, Work
from xfer.formats.events import Receipt
from xfer.formats.packet.jar import Packet
from xfer.fs import durable
from xfer.ledger.indexes.path_owners import PathOwnersIndex
from xfer.ledger.log.damaged_ranges import LogDamaged
from xfer.sink.committer import Committer
from xfer.sink.stores.directory import staging
from xfer.sink.stores.directory.inbox import Inbox


class Rig:
    def __init__(self, root):
        self.inbox, self.clock, self.events, self.waits = (
            Inbox(root / "in", "archive"),
            Clock(),
            [],
            [],
        )
        self.inbox.create()
        context = SimpleNamespace(
            name="archive",
            inbox=self.inbox,
            owners=PathOwnersIndex(None),
            awaited=lambda _: True,
            clock=self.clock,
            emit=self._perform,
        )
        self.committer = Committer(context, say_waiting=lambda *said: self.waits.append(said[2]))
        made = pack(write(root / "a"), write(root / "b"))
        self.committer.add(staging.write_small_files(self.inbox, Packet(made.jar)))

    def _perform(self, action):
        if isinstance(action, Work):
            action.perform()()
        elif isinstance(action, Post):
            self.events += action.events
            if action.then:
                action.then()

    def later(self):
        self.clock.now_s += 10
        self.committer.tick()


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def fail(monkeypatch, module, name, code, when):
    real = getattr(module, name)

    def failing(*arguments, **options):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return real(*arguments, **options)

    monkeypatch.setattr(module, name, failing)


def test_a_staging_directory_is_not_used_again_while_its_intent_cannot_be_removed(rig, monkeypatch):
    fail(monkeypatch, durable, "sync_path", errno.EIO, lambda _: True)
    fail(monkeypatch, os, "unlink", errno.EIO, lambda name: os.fsdecode(name).endswith(".intent"))
    rig.committer.pump(False)
    rig.later()
    assert list(rig.inbox.staging.glob("*.intent")) and rig.committer.busy and not rig.events
    monkeypatch.undo()
    rig.later()
    assert not rig.committer.busy and not os.listdir(rig.inbox.staging)


def test_a_disk_that_fills_between_two_renames_means_waiting_not_refusing(rig, monkeypatch):
    fail(monkeypatch, durable, "rename_new", errno.ENOSPC, lambda *arguments: arguments[3] == b"b")
    rig.committer.pump(False)
    assert rig.waits[0].errno == errno.ENOSPC and not rig.events
    monkeypatch.undo()
    rig.later()
    (receipt,) = rig.events
    assert isinstance(receipt, Receipt) and not receipt.refused
    assert sorted(os.listdir(rig.inbox.path)) == [".xfer", "a", "b"]


def test_a_bug_after_the_files_show_leaves_their_intent(rig, monkeypatch):
    perform, bugs = Work.perform, []
    monkeypatch.setattr(Work, "perform", lambda work: perform(work, bugs.append))
    monkeypatch.setattr(rig.committer, "conclude", lambda _: 1 / 0)
    rig.committer.pump(False)
    assert len(bugs) == 1 and (rig.inbox.path / "a").exists()
    assert list(rig.inbox.staging.glob("*.intent")) and rig.waits


def test_a_damaged_log_means_waiting_not_refusing(rig, monkeypatch):
    def damaged(*_):
        raise LogDamaged([])

    write(rig.inbox.path / "a", b"older")
    monkeypatch.setattr(PathOwnersIndex, "shipment_of", damaged)
    rig.committer.pump(False)
    assert not rig.events
    assert isinstance(rig.waits[0], LogDamaged)
    monkeypatch.undo()
    rig.later()
    assert isinstance(rig.events[-1], Receipt) and not rig.events[-1].refused


def test_a_bug_in_the_receipts_of_a_resumed_commit_is_reported_and_retried(rig, monkeypatch):
    perform, bugs = Work.perform, []
    monkeypatch.setattr(Work, "perform", lambda work: perform(work, bugs.append))
    with monkeypatch.context() as patch:
        fail(patch, durable, "rename_new", errno.ENOSPC, lambda *arguments: arguments[3] == b"b")
        rig.committer.pump(False)
    with monkeypatch.context() as patch:
        patch.setattr(rig.committer, "_announce", lambda _: 1 / 0)
        rig.later()
    assert len(bugs) == 1 and not rig.events
    (rig.inbox.path / "b").unlink()  # A consumer takes it.
    rig.later()
    (receipt,) = rig.events
    assert not receipt.refused and not rig.committer.busy
    assert sorted(os.listdir(rig.inbox.path)) == [".xfer", "a"]
