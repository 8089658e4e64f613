import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from scenarios.nodes import XFER, Node
from tests.programs import program
from tests.support import one_line, wait_until


@pytest.mark.parametrize("flags", [(), ("--user",)])
def test_systemd_accepts_the_unit(flags, tmp_path):
    node = Node(tmp_path / "100% of $HOME é", "summit")
    text = node.run("systemd", *flags).stdout
    assert f'ExecStart="{XFER}" run --home "{tmp_path}/100%% of $$HOME é"\n' in text
    assert (f"User={tmp_path.owner()}\n" in text) == (not flags)
    (unit := tmp_path / "xfer.service").write_text(text)
    done = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True)
    assert done.returncode == 0 and b"xfer.service" not in done.stderr, done.stderr


def test_f31_only_the_system_unit_grants_the_lease_capability(tmp_path):
    node = Node(tmp_path / "home", "summit")
    assert "\nAmbientCapabilities=CAP_LEASE\n" in node.run("systemd").stdout
    assert "Capabilit" not in node.run("systemd", "--user").stdout


def test_f31_the_node_keeps_the_lease_capability_and_its_stages_get_none(site):
    if os.geteuid():
        pytest.skip("only root can grant a capability")
    hop, lease = site("single-hop"), 1 << 28
    stage = """command = ["sh", "-c", "grep CapAmb /proc/self/status > ../ambient", "{path}"]"""
    hop.configure("archive", f'{hop.texts["archive"]}[[inbox.stages]]\nname = "look"\n{stage}\n')
    grant = [program("setpriv"), "--inh-caps=+lease", "--ambient-caps=+lease"]
    hop.processes["archive"] = node = subprocess.Popen(grant + hop.nodes["archive"].command("run"))
    hop.edit("summit", '"1s"', '"0s"')
    hop.put("summit/out/a")
    hop.start("summit")
    ambient = hop.root / "ambient"
    wait_until(lambda: ambient.exists() and ambient.read_text())
    assert int(ambient.read_text().split()[1], 16) == 0
    status = Path(f"/proc/{node.pid}/status").read_text()
    assert int(status.partition("CapEff:")[2].split()[0], 16) & lease


def test_no_unit_is_made_for_a_missing_home_or_a_path_that_would_add_a_line(tmp_path):
    assert "xfer init" in one_line(Node(tmp_path / "none").run("systemd"), 2)
    assert not (tmp_path / "none").exists()
    assert "cannot name" in one_line(Node(tmp_path / "a\nUser=root", "a").run("systemd"), 2)


@pytest.mark.parametrize("command", ["run", "recv"])
def test_a_node_notifies_and_only_its_turning_loop_feeds_the_watchdog(command, net, tmp_path):
    address = str(tmp_path / "n") if command == "run" else f"@xfer-test-{os.getpid()}"
    arguments = ["in", "--listen", "127.0.0.1:0"] if command == "recv" else []
    env = os.environ | {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        manager.settimeout(90)

        def news():
            return next(m for m in iter(lambda: manager.recv(99), b"") if m != b"WATCHDOG=1")

        with net.summit.start(command, *arguments, env=env) as process:
            try:
                assert manager.recv(99) == b"READY=1"
                assert (net.summit.home / "control/socket").exists()
                assert [manager.recv(99) for _ in range(3)] == [b"WATCHDOG=1"] * 3

                # Reading a FIFO hangs the loop, as a dead mount would.
                config = net.summit.home / "xfer.toml"
                config.unlink()
                os.mkfifo(config)
                process.send_signal(signal.SIGHUP)
                assert news().startswith(b"RELOADING=1\nMONOTONIC_USEC=")
                manager.settimeout(0.6)
                with pytest.raises(TimeoutError):
                    manager.recv(99)

                manager.settimeout(90)
                config.write_text("a mistake")
                assert news() == b"READY=1"
                assert manager.recv(99) == b"WATCHDOG=1"
            finally:
                process.kill()
