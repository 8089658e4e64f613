"""An inbox whose mount hangs stops no other inbox of its node."""

import json
import os
import signal
import subprocess

import pytest

from scenarios import disks
from tests.programs import program
from tests.support import MIB, wait_until

# The node `city` also sends files of its own, so one link carries the packets of both inboxes.
CITY_SENDS = '\n[[watch]]\ndir = "out"\nto = ["archive"]\nsettle = "0s"\nafter = "delete"\n'
INBOX_FOR_CITY = '\n[[inbox]]\ndir = "other"\nfrom = ["city"]\n'


@pytest.fixture
def file_server(tmp_path):
    """A bindfs process that serves `backing` at `mount`. Stopping it makes the mount hang."""
    program("bindfs")
    backing, mount = tmp_path / "backing", tmp_path / "mount"
    for directory in (backing, mount):
        directory.mkdir()
    with subprocess.Popen(["bindfs", "-f", "--xattr-none", backing, mount]) as server:
        try:
            wait_until(lambda: os.path.ismount(mount) or server.poll() is not None)
            if server.poll() is not None:
                pytest.skip("this user cannot mount a file system")
            yield server
        finally:
            server.kill()
            disks.succeeds("umount", "--lazy", mount)


def test_a_hung_inbox_stops_no_other_and_goes_on_when_its_mount_returns(site, file_server):
    net = site("relay-chain")
    net.edit("archive", 'dir = "in"', f'dir = "{net.root / "mount"}"')
    net.configure("archive", net.texts["archive"] + INBOX_FOR_CITY)
    net.configure("city", net.texts["city"] + CITY_SENDS)
    net.start()
    sent = {"before": net.put("summit/out/before")}
    net.await_files("summit/out", 0)

    file_server.send_signal(signal.SIGSTOP)
    try:
        # This is more than the receive credit of one link.
        sent |= {"large": net.put("summit/out/large", 100 * MIB), "a": net.put("summit/out/a")}
        net.await_said("archive", "mount does not answer")
        others = {"b": net.put("city/out/b"), "large": net.put("city/out/large", 20 * MIB)}
        net.await_files("city/out", 0)  # The originals are freed only after a receipt.
        assert net.held("archive/other") == others
        assert json.loads(net.do("status", "--json", at="archive"))["node"] == "archive"
        assert "2 sound" in net.do("audit", "archive", at="city")
        assert len(net.files("summit/out")) == 2
    finally:
        file_server.send_signal(signal.SIGCONT)
    net.await_files("summit/out", 0)
    assert net.held("backing") == sent


def test_a_node_with_a_hung_mount_gives_up_a_reload_and_still_reports_and_stops(site, file_server):
    net = site("single-hop")
    net.edit("archive", 'dir = "in"', f'dir = "{net.root / "mount"}"')
    net.start()
    net.put("summit/out/before")
    net.await_files("summit/out", 0)

    file_server.send_signal(signal.SIGSTOP)
    try:
        net.put("summit/out/a")
        # `xfer reload` would wait for the mount, because a command reads xfer.toml too.
        net.processes["archive"].send_signal(signal.SIGHUP)
        net.await_said("archive", "has not answered for 5 s")

        def troubles():
            status = json.loads(net.do("status", "--json", at="archive"))
            assert status["state"] == "running"
            return {disk["uses"][0].split()[0]: disk["trouble"] for disk in status["disks"]}

        wait_until(lambda: troubles().get("inbox"))
        assert troubles() == {"home": "", "inbox": "it does not answer. Check network mounts"}
        assert net.stop("archive") == 0
    finally:
        file_server.send_signal(signal.SIGCONT)
    assert len(net.files("summit/out")) == 1


def test_a_hung_watch_holds_up_neither_a_reload_nor_the_other_watches(site, file_server):
    net = site("single-hop")
    hung_watch = CITY_SENDS.replace('"out"', f'"{net.root / "mount"}"')
    net.configure("summit", net.texts["summit"] + hung_watch)
    net.start()

    file_server.send_signal(signal.SIGSTOP)
    try:
        net.processes["summit"].send_signal(signal.SIGHUP)
        # The reload is refused, unless the kernel still has the directory in its cache.
        wait_until(lambda: "configuration" in net.said("summit"))
        sent = {"a": net.put("summit/out/a")}
        net.await_files("summit/out", 0)
        assert net.held("archive/in") == sent
        assert json.loads(net.do("status", "--json"))["state"] == "running"
        assert net.stop("summit") == 0
    finally:
        file_server.send_signal(signal.SIGCONT)
