"""One clear line, the right exit status, and nothing lost."""

import os
import resource
import shutil
import subprocess

import pytest
import zmq

from bus import keys
from scenarios.nodes import Node
from tests.support import MIB, one_line, wait_until, write


@pytest.fixture
def file(tmp_path):
    file = write(tmp_path / "a")
    yield file
    assert file.read_bytes() == b"data"


def test_a_missing_or_unreadable_path_stops_no_other(net, tmp_path):
    write(tmp_path / "d/good")
    write(tmp_path / "d/secret", mode=0)
    write(tmp_path / "d/closed/a").parent.chmod(0)
    result = net.try_send("missing", "d", "--move")
    assert result.returncode == 1
    assert sorted(
        line.removeprefix(f"xfer: {tmp_path}/") for line in result.stderr.splitlines()
    ) == [
        "d/closed: Permission denied; make it readable and run again",
        "d/secret: Permission denied; make it readable and run again",
        "missing: No such file or directory; check the path",
    ]
    assert os.listdir(net.archive.inbox / "d") == ["good"]
    assert sorted(os.listdir(tmp_path / "d")) == ["closed", "secret"]


def test_an_original_that_cannot_be_deleted_is_named(net, tmp_path):
    write(tmp_path / "d/a").parent.chmod(0o555)
    assert "delivered, but not deleted: Permission denied" in one_line(
        net.try_send("d", "--move"), 1
    )


def test_an_unreachable_sink(net, file):
    net.archive.kill()
    line = one_line(net.try_send(file, "--move", "--timeout", "1s"), 1)
    assert f"127.0.0.1:{net.archive.port}" in line and "is xfer running?" in line
    assert "gave up on archive" in net.summit.run("trace", file).stdout


def test_another_node_at_the_sinks_address(net, file):
    other = net.receiver("other")
    invitation = net.receiver("archive").node.run("invite", "--address", f"127.0.0.1:{other.port}")
    result = net.try_send(file, "--move", "--timeout", "2s", to=invitation.stdout)
    assert "handshake fails" in one_line(result, 1)


def test_a_mistyped_invitation_is_not_echoed(net, file):
    line = one_line(net.try_send(file, "--move", to=net.archive.invitation[:-1]), 2)
    assert "cut short" in line and net.archive.invitation[-30:-1] not in line


def test_an_invitation_that_the_sink_never_gave(net, file):
    shutil.rmtree(net.archive.node.home / "invitations")
    assert "does not know that invitation" in one_line(net.try_send(file, "--move"), 1)


def test_an_invitation_admits_one_sender_who_may_use_it_again(net, file):
    net.send(file)
    shutil.rmtree(net.summit.home / "peers")
    net.send(file)
    assert "spent" in one_line(net.try_send(file, "--move", node=net.node("ship")), 1)
    net.send(file, to=net.archive.node.run("invite").stdout, node=net.node("ship"))


def test_an_expired_invitation(net, file):
    invitation = net.archive.node.run("invite", "--expires", "0s").stdout
    assert "has expired" in one_line(net.try_send(file, "--move", to=invitation), 1)


def test_a_key_that_the_sink_does_not_know(net, file):
    net.send(file)
    (net.summit.home / "secret.key").unlink()
    assert "does not know this node's key" in one_line(
        net.try_send(file, "--move", to="archive"), 1
    )


def test_no_sender_takes_anothers_name(net, file, tmp_path):
    net.send(file)
    impostor, invitation = (
        Node(tmp_path / "impostor", "summit"),
        net.archive.node.run("invite").stdout,
    )
    assert "another node is called summit" in one_line(
        net.try_send(file, to=invitation, node=impostor), 1
    )
    impostor.run("init", "honest").check_returncode()
    net.send(file, to=invitation, node=impostor)


def test_no_sink_takes_anothers_name(net, file, tmp_path):
    net.send(file)
    invitation = (
        Node(tmp_path / "impostor", "archive").run("invite", "--address", "127.0.0.1:1").stdout
    )
    assert "remembers another key" in one_line(net.try_send(file, "--move", to=invitation), 1)


@pytest.mark.parametrize("curve", [False, True])
def test_a_stranger_gets_no_connection(net, file, curve):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        if curve:
            public = keys.from_text(net.archive.node.run("key").stdout.strip())
            dealer.curve_serverkey = keys.curve_public(public)
            dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with dealer.get_monitor_socket(outcomes) as monitor:
            dealer.connect(f"tcp://127.0.0.1:{net.archive.port}")
            assert (
                memoryview(monitor.recv_multipart()[0])[:2].cast("H")[0] == zmq.EVENT_DISCONNECTED
            )
    net.send(file)


def test_nothing_crosses_in_the_clear_and_no_secret_is_stored_in_the_open(net, tmp_path):
    proxy, invitation = net.proxy()
    proxy.recorded = bytearray()
    net.send(write(tmp_path / "telltale", b"telltale" * 100), to=invitation)
    assert len(proxy.recorded) > 800 and b"telltale" not in proxy.recorded
    for home in (net.summit.home, net.archive.node.home):
        assert home.stat().st_mode & 0o077 == (home / "secret.key").stat().st_mode & 0o077 == 0
        stored = b"".join(file.read_bytes() for file in home.rglob("*") if file.is_file())
        assert invitation[-44:].encode() not in stored


def test_a_sink_without_permission_says_so(net, file):
    net.archive.inbox.chmod(0o555)
    assert "archive refused it: Permission denied" in one_line(net.try_send(file, "--move"), 1)


def test_a_file_too_large_for_the_sink_stops_no_other(net, tmp_path):
    limit = (5 * MIB, 5 * MIB)
    net.receiver("archive", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    for name, size in (("bundled", 6 * MIB), ("cut", 20 * MIB), ("small", 5)):
        write(tmp_path / "d" / name, size)
    result = net.try_send("d", "--move")
    assert result.returncode == 1 and result.stderr.count("File too large") == 2
    assert sorted(os.listdir(tmp_path / "d")) == ["bundled", "cut"]


def test_a_full_sink_says_so_and_the_send_goes_on_once_there_is_room(small_disk, net, tmp_path):
    inbox = net.receiver("archive", small_disk("disk", 30 * MIB)).inbox
    ballast, large = write(inbox / "ballast", 20 * MIB), write(tmp_path / "large", 20 * MIB)
    result = net.try_send(large, write(tmp_path / "small"), "--move", "--timeout", "3s")
    assert "No space left on device" in one_line(result, 1)
    assert large.exists() and (inbox / "small").exists() and not (inbox / "large").exists()
    waits = len(net.events("waiting"))
    sending = net.start(large, "--move")
    wait_until(lambda: len(net.events("waiting")) > waits)
    ballast.unlink()
    assert net.finish(sending).returncode == 0 and not large.exists()


def test_a_sink_whose_log_is_on_a_full_disk_still_says_why(small_disk, net, file):
    node = net.node("archive")
    node.home = shutil.move(node.home, small_disk("disk", 4 * MIB) / "home")
    net.archive.errors = file.with_name("archive.stderr")
    net.send(file)
    subprocess.run(["dd", "if=/dev/zero", f"of={node.home}/ballast"], capture_output=True)
    result = net.try_send(file, "--move", "--into", "x" * 200 + "/y" * 1500, "--timeout", "3s")
    assert "No space left on device" in one_line(result, 1)


def test_an_inbox_that_has_lost_its_mount_gets_nothing(net, file, tmp_path):
    inbox = net.archive.inbox
    inbox.rename(tmp_path / "away")
    inbox.mkdir()
    assert "mount it again" in one_line(net.try_send(file, "--move", "--timeout", "2s"), 1)
    assert os.listdir(inbox) == []


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["send", "a"], 2, "--to"),
        (["send", "a", "--to", "nobody"], 2, "no sink called 'nobody'"),
        (["send", "a", "--to", "x", "--timeout", "soon"], 2, "not a duration"),
        (["send", "a", "--to", "x", "--digest", "crc"], 2, "not a digest"),
        (["recv", "in", "--listen", "7337"], 2, "not an address"),
        (["recv", "a", "--listen", "127.0.0.1:0"], 1, "as an inbox"),
        (["init", "a/b"], 2, "cannot name a node"),
        (["invite"], 2, "never listened"),
        (["trace", "nothing"], 1, "does not mention"),
        (["trace", "a", "--logs", "nowhere"], 1, "No such file"),
        (["key", "--home", "a"], 1, "as a home"),
        (["sned"], 2, "sned"),
    ],
)
def test_wrong_usage(net, file, arguments, status, cause):
    assert cause in one_line(net.summit.run(*arguments), status)


@pytest.mark.parametrize("into", ["../out", "/out", ".xfer"])
def test_into_stays_in_the_inbox(net, file, into):
    assert "--into" in one_line(net.try_send(file, "--move", "--into", into), 2)


def test_a_port_or_a_home_in_use(net):
    listen = ("recv", "in", "--listen", f"127.0.0.1:{net.archive.port}")
    assert "Address already in use" in one_line(net.summit.run(*listen), 1)
    assert "another xfer is running" in one_line(net.archive.node.run(*listen), 1)


def test_the_home_comes_from_the_option_or_the_environment(net, tmp_path):
    key = net.summit.run("key").stdout
    command = [net.summit.command()[0], "key"]
    for extra, home in ((["--home", net.summit.home], tmp_path / "other"), ([], net.summit.home)):
        environment = os.environ | {"XFER_HOME": str(home)}
        assert subprocess.check_output(command + extra, env=environment, text=True) == key
    assert net.summit.run("init", "summit").stdout == key
