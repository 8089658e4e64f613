"""Nodes of different link versions refuse each other, say which to upgrade, and lose nothing."""

import json
import os

import pytest

from bus.link.messages import VERSION
from scenarios.nodes import Node
from tests.shims import environment_with
from tests.support import as_ordinary_user, wait_until, write

_NEXT_VERSION = """
from bus.link import messages, version_mismatch
messages.VERSION += 1
version_mismatch.RETRY_S = 0.5
"""


@pytest.mark.parametrize(("older", "newer"), [("summit", "archive"), ("archive", "summit")])
def test_both_ends_name_the_older_node_and_its_upgrade_lets_the_data_flow(site, older, newer):
    net = site("single-hop")
    environment = environment_with(net.root, _NEXT_VERSION)
    advice = f"Upgrade xfer on {older}, and restart it"

    def upgrade(name):
        net.nodes[name] = Node(net.root / name, env=environment, preexec_fn=as_ordinary_user)

    upgrade(newer)
    net.start("archive")
    job = write(net.root / "job")
    said = net.nodes["summit"].run("send", job, "--to", "archive", "--timeout", "2s").stderr
    at_once, at_the_timeout = said.splitlines()
    assert advice in at_once and advice in at_the_timeout

    net.start("summit")
    net.put("summit/out/watched")
    net.do("send", job, "--to", "archive", "--move", "--no-wait")
    for name, version in ((older, VERSION + 1), (newer, VERSION)):
        net.await_said(name, advice)
        snapshot = json.loads(net.do("status", "--json", at=name))
        (finding,) = (each for each in snapshot["findings"] if each["check"] == "link_version")
        assert finding["is_breach"] and finding["advice"] == advice
        (peer,) = snapshot["peers"]
        assert peer["link_version"] == version and peer["state"] != "up"
    assert f"{advice}.\n" in net.do("status")
    assert job.exists() and net.files("summit/out") and not net.files("archive/in")

    net.stop(older)
    upgrade(older)
    net.start(older)
    wait_until(lambda: not job.exists() and not os.listdir(net.root / "summit/out"))
    assert net.held("archive/in") == {"job": b"data", "watched": b"data"}
    assert "link version" not in net.do("status", at=newer)
    refusals = [e for e in net.events("disconnected", "archive") if advice in e["reason"]]
    assert len(refusals) == net.said("archive").count(advice) == 1
