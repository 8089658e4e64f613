"""Link-local addresses, and ssh configurations that were written for logins."""

import socket
import subprocess

import pytest

from scenarios.benchmark.sshd import Sshd
from scenarios.nodes import XFER
from tests.programs import program
from tests.support import wait_until, write


@pytest.fixture
def inside():
    """The start of a command that runs in a new network namespace, with fe80::1 on `lan-0`."""
    setup = (
        "ip link set lo up && ip link add lan-0 type veth peer name lan-1 && ip link set lan-0 up"
        " && ip link set lan-1 up && ip address add fe80::1/64 dev lan-0 nodad && echo up && cat"
    )
    program("ip")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([program("unshare"), "--net", "sh", "-c", setup], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user cannot make a network namespace")
        yield [program("nsenter"), f"--target={holder.pid}", "--net"]


def test_f60_a_link_local_address_serves_for_listening_dialling_and_the_page(site, inside):
    hop = site("single-hop")
    for name in hop.nodes:
        hop.edit(name, "127.0.0.1:7001", "[fe80::1%lan-0]:7337")
    hop.configure("archive", f'web = "[fe80::1%lan-0]:7380"\n{hop.texts["archive"]}')
    hop.edit("summit", '"1s"', '"0s"')
    hop.put("summit/out/a")
    for name, node in hop.nodes.items():
        with (hop.root / f"{name}.stderr").open("w") as errors:
            hop.processes[name] = subprocess.Popen(inside + node.command("run"), stderr=errors)
    wait_until(lambda: not hop.files("summit/out") or hop.processes["archive"].poll())
    assert list(hop.held("archive/in")) == ["a"]
    assert "cannot" not in hop.said("archive")

    hop.edit("archive", ":7337", ":7380")  # That port is taken, so the node keeps the old one.
    assert "Address already in use" in hop.nodes["archive"].run("reload").stderr
    hop.put("summit/out/b")
    hop.await_files("archive/in", 2)
    hop.edit("archive", 'listen = "[fe80::1%lan-0]:7380"', 'listen = "[fe80::1%lan-0]:7338"')
    hop.do("reload", at="archive")


def test_f60_ssh_sets_up_nothing_that_is_configured_for_logins(net):
    write(net.root / "a")
    with Sshd(net.root / "user") as sshd, socket.create_server(("127.0.0.1", 0)) as busy:
        settings = (
            f"LocalForward 127.0.0.1:{busy.getsockname()[1]} 127.0.0.1:{sshd.port}\n"
            f"ExitOnForwardFailure yes\nPermitLocalCommand yes\nLocalCommand touch {net.root}/ran\n"
        )
        rsh = sshd.rsh.replace("/dev/null", str(write(net.root / "config", settings.encode())))
        net.send("a", "-e", rsh, "--xfer-path", XFER, to=f"ssh://127.0.0.1:{sshd.port}/~/in")
    assert (net.root / "user/in/a").exists()
    assert not (net.root / "ran").exists()
