"""Both ends of the control socket, with a stand-in for the node and no event loop."""

import socket
import threading
from unittest.mock import Mock

import msgpack
import msgspec
import pytest

from bus import wire
from scenarios.nodes import Node
from tests.xfer.ledger.indexes.test_migration import STAGES, dump, store
from xfer.base.errors import UsageError, XferError
from xfer.config.home import Home
from xfer.repair.job_and_tally import RepairTally, audit_job
from xfer.runtime.control import client
from xfer.runtime.control.client import VERSION, ControlReply, OtherVersion
from xfer.runtime.control.requests import Task
from xfer.runtime.control.server import ControlServer
from xfer.runtime.get_status import status

AUDIT = audit_job("archive")


class Rig:
    def __init__(self, home):
        self.loop, self.bus = Mock(readers={}, after_each_turn=[]), Mock(trouble="")
        self.task = Task(RepairTally(), abandon=Mock())
        self.begin, self.reports = Mock(return_value=self.task), []
        self.loop.node.bus, self.loop.node.home.path = self.bus, home
        self.server = ControlServer(self.loop, self.begin, self.reports.append)
        self.ours, self.theirs = socket.socketpair()
        self.server.serve(self.theirs)

    def ask(self, message):
        self.ours.sendall(wire.encode(message))
        self.read()

    def read(self):
        self.loop.readers[self.theirs.fileno()]()

    def turn(self):
        for call in (*self.loop.after_each_turn, self.server.tick):
            call()

    def heard(self):
        replies = msgpack.Unpacker()
        replies.feed(self.ours.recv(1 << 16, socket.MSG_DONTWAIT))
        return [r if r == VERSION else msgspec.convert(r, ControlReply) for r in replies]


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    with rig.ours, rig.theirs:
        yield rig


@pytest.mark.parametrize("ending", ["the log is synced", "the log cannot be written"])
def test_a_command_hears_of_the_end_only_once_the_log_has_it(rig, ending):
    rig.task.progress.is_done = True
    rig.ask((VERSION, AUDIT))
    assert rig.heard() == [VERSION]
    rig.turn()
    with pytest.raises(BlockingIOError):
        rig.heard()
    if ending == "the log is synced":
        rig.bus.when_synced.call_args.args[0]()
    else:
        rig.bus.trouble = "No space left on device"
        rig.server.tick()
    assert rig.heard()[0].progress["is_done"]


def test_a_task_is_abandoned_when_its_command_goes_away(rig):
    rig.ask((VERSION, AUDIT))
    assert not rig.task.abandon.called
    rig.ours.close()
    rig.read()
    assert rig.task.abandon.called and not rig.loop.readers


def test_no_task_begins_for_a_command_that_has_already_gone(rig):
    rig.ours.sendall(wire.encode((VERSION, AUDIT)))
    rig.ours.close()
    rig.read()
    assert not rig.begin.called and not rig.loop.readers


def test_a_refusal_keeps_its_kind(rig):
    rig.begin.side_effect = UsageError("archive is retired")
    rig.ask((VERSION, AUDIT))
    assert rig.heard() == [VERSION, ControlReply(error="archive is retired", is_usage=True)]


@pytest.mark.parametrize("message", [AUDIT, (VERSION + 1, AUDIT), (VERSION + 1, {"type": "new"})])
def test_a_command_of_another_version_starts_nothing_and_is_told_why(rig, message):
    rig.ask(message)
    (reply,) = rig.heard()
    assert "another version of xfer" in reply.error and not rig.begin.called


@pytest.mark.parametrize("tag", ["send", "send-2"])
def test_a_stored_send_is_resumed_without_a_timeout_and_removed_when_done(rig, tmp_path, tag):
    stored = {"type": tag, "job": {"paths": [b"/a"], "rate": 8}, "targets": ["b"], "wait": False}
    (file := tmp_path / "jobs/1.job").parent.mkdir()
    file.write_bytes(wire.encode(stored))
    rig.server.listen().close()
    job = rig.begin.call_args.args[0].job
    assert (job.paths, job.rate, job.timeout_s) == ((b"/a",), 8, float("inf"))
    rig.task.progress.is_done = True
    rig.turn()
    assert file.exists()
    rig.bus.when_synced.call_args.args[0]()
    assert not file.exists() and not rig.reports


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (b"", "Restart the node with this version"),  # This is what release 0.2.0 does.
        (wire.encode(VERSION + 1), "Restart the node with this version"),
        (wire.encode(ControlReply.refusing(OtherVersion())), "Restart the node with this version"),
        (wire.encode(VERSION), "the running node stopped"),
    ],
)
def test_a_command_tells_a_node_of_another_version_from_one_that_stopped(answer, error):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(answer)
        theirs.shutdown(socket.SHUT_WR)
        with pytest.raises(XferError, match=error):
            client.follow(ours, AUDIT, RepairTally, print)


@pytest.fixture
def old_node(tmp_path):
    """The home of a node that treats one request as release 0.2.0 does."""

    def hang_up_on_a_request():
        with listener.accept()[0] as connection:
            connection.recv(1000)

    home = Home(tmp_path / "home").path
    with socket.socket(socket.AF_UNIX) as listener, client.address(home) as path:
        listener.bind(path)
        listener.listen()
        threading.Thread(target=hang_up_on_a_request, daemon=True).start()
        yield home


def test_status_says_to_restart_a_node_of_another_version(old_node):
    snapshot = status(old_node)
    assert snapshot.state == "incompatible"
    assert any(f.is_breach and "Restart it with this" in f.advice for f in snapshot.findings)


def test_the_stages_command_converts_no_index_that_an_old_node_is_using(old_node):
    file = store(old_node / "index/stages.1.db", STAGES)
    before, result = dump(file), Node(old_node).run("stages")
    assert result.returncode == 1 and "Restart the node with this version" in result.stderr
    assert dump(file) == before
