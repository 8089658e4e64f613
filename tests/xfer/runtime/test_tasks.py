"""A command's task, where the order of events is too fine for real nodes to show."""

import socket
import subprocess
import sys
from unittest.mock import Mock

import pytest

from bus.link.address import Address
from xfer.base.errors import UsageError
from xfer.config.home import Home
from xfer.config.model import Peer
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.repair.job_and_tally import RepairTally, audit_job
from xfer.repair.operation import Operation
from xfer.runtime import tasks
from xfer.runtime.control import client
from xfer.runtime.control.requests import SendRequest


def test_a_send_that_is_refused_leaves_no_dial_behind():
    runtime = Mock(**{"node.origin.send.side_effect": UsageError("archive is retired")})
    address = Address("127.0.0.1", 1)
    runtime.node.routes.peers = {"archive": Peer(bytes(32), address, is_configured=False)}
    with pytest.raises(UsageError, match="retired"):
        tasks.begin(runtime, SendRequest(SendJob(paths=()), ("archive",)), print)
    assert runtime.add_dials.call_count == runtime.remove_dials.call_count


def test_an_audit_or_fetch_that_is_abandoned_before_its_start_never_starts():
    tools = Mock()
    operation = Operation(audit_job("archive"), tools)
    operation.abandon()
    tools.emit.reset_mock()
    operation.start()
    assert not tools.emit.called


def test_a_request_past_the_limit_is_refused_by_name():
    ours, theirs = socket.socketpair()
    theirs.close()
    request = SendRequest(SendJob(paths=(), rules=(b"- x" * 1000,) * 2000), ("archive",))
    with pytest.raises(UsageError, match="limit of 4 MiB"):
        client.follow(ours, request, RepairTally, print)


def test_a_one_off_gives_the_home_back_however_it_ends(tmp_path):
    script = """if True:
        import sys
        from xfer.base.errors import XferError
        from xfer.config.home import Home
        from xfer.runtime.control.requests import CarryRequest, SteerRequest
        from xfer.runtime.run_request import perform
        from xfer.sink.pipeline.requests import EntrySelection, StagesRequest

        home = Home(sys.argv[1])
        hold = StagesRequest("held", EntrySelection())
        for request in (SteerRequest("retry"), CarryRequest(b"/"), hold):
            try:
                perform(home, request, object, print)
                print("done")
            except XferError:
                print("refused")
            assert home.try_lock(), request
            home.unlock()
    """
    said = subprocess.check_output([sys.executable, "-c", script, Home(tmp_path).path], text=True)
    assert said.split() == ["refused", "refused", "done"]
