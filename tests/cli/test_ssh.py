"""`send --to ssh://`, with a real sshd that forbids forwarding."""

import gc
import json
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec
import pytest

import xfer
from bus.link.messages import VERSION
from scenarios.benchmark.sshd import Sshd
from scenarios.nodes import XFER, Node, Receiver, describe
from tests.support import MIB, one_line, wait_until, write
from tests.xfer.guest import this_process
from xfer.base.errors import UsageError, XferError
from xfer.config.home import Home
from xfer.config.model import Peer
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.runtime.ssh import receiver_homes
from xfer.runtime.ssh.command import SshUrl, command
from xfer.runtime.ssh.direct_probe import first_to_answer
from xfer.runtime.ssh.protocol import ReceiverRequest, name_ending
from xfer.runtime.ssh.sender import SshSession
from xfer.runtime.tasks.target_peers import dials_for
from xfer.sink.stores.directory.inbox import Inbox

TUNNELLED = "env -u SSH_CONNECTION ~/.local/bin/xfer"  # It then offers no direct connection.


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    user = tmp_path_factory.mktemp("ssh") / "user"
    with Sshd(user) as sshd:
        for name in (".bashrc", ".zshenv"):
            write(user / name, b'echo Welcome; printf \'{"no": "newline"}\'\n')
        (user / ".local/bin").mkdir(parents=True)
        (user / ".local/bin/xfer").symlink_to(XFER)
        sshd.user, sshd.url = user, f"ssh://127.0.0.1:{sshd.port}"
        yield sshd
    shutil.rmtree(user)


def receivers(sshd):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_ours = b"HOME=%b\0" % bytes(sshd.user) in (process / "environ").read_bytes()
            if is_ours and b"--over-ssh" in (process / "cmdline").read_bytes():
                found.append(int(process.name))
    return found


def test_a_move_to_two_directories_beside_running_nodes(net, sshd):
    write(net.root / "night/sub/a", 1000)
    before, odd = describe(net.root / "night"), net.root / "a b'; $(touch hit) -x"
    net.receiver("summit")
    with Receiver(Node(sshd.user / ".local/state/xfer", "host"), net.root / "unused"):
        more = ("-e", sshd.rsh, "--to", f"{sshd.url}/~/in")
        report = net.send("night", "--move", *more, to=f"{sshd.url}{odd}")
    assert describe(odd / "night") == describe(sshd.user / "in/night") == before
    assert not (net.root / "night").exists()
    assert not report["notes"]  # So the connections were direct.
    assert not [*receivers(sshd), *net.summit.home.glob("peers/*"), *sshd.user.glob("hit")]


def test_a_tunnelled_send_ends_its_receiver_when_killed_and_resumes(net, sshd):
    content, inbox = write(net.root / "large", 40 * MIB).read_bytes(), net.root / "in"
    arguments, to = (
        ("large", "--move", "-e", sshd.rsh, "--xfer-path", TUNNELLED),
        f"{sshd.url}{inbox}",
    )

    def has_staged(size):
        blocks = 0
        for file in inbox.glob(".xfer/*/**/*"):
            with suppress(OSError), file.open("rb") as staged:
                staged.seek(size - 100)
                blocks += staged.read(100) == content[size - 100 : size]
        return blocks

    process = net.start(*arguments, "--bwlimit", "8M", to=to)
    wait_until(lambda: has_staged(15 * MIB))
    process.kill()
    wait_until(lambda: not receivers(sshd))

    process = net.start(*arguments, "--bwlimit", "1", "--timeout", "1h", to=to)
    assert "through ssh" in process.stderr.readline()
    os.kill(*receivers(sshd), signal.SIGKILL)
    result = net.finish(process)
    assert result.returncode == 1
    assert "ssh or the receiver has ended" in result.stderr

    (sink,) = net.send(*arguments, to=to)["sinks"].values()
    assert sink["wire_bytes"] < 34 * MIB
    assert (inbox / "large").read_bytes() == content
    assert not (net.root / "large").exists()


def test_two_sends_at_once_to_one_directory(net, sshd):
    options = {"to": f"{sshd.url}{net.root}/in", "home": net.summit.home, "rsh": sshd.rsh}
    gc.collect()
    before = this_process()
    with xfer.send(write(net.root / "slow", MIB), bwlimit=1, **options) as slow:
        wait_until(lambda: any(sink.wire_bytes for sink in slow.progress.sinks.values()))
        xfer.send(write(net.root / "fast"), xfer_path=TUNNELLED, **options).wait()
        slow.cancel()
    assert sorted(os.listdir(net.root / "in")) == [".xfer", "fast"]
    assert not receivers(sshd)
    wait_until(lambda: this_process() <= before)


def test_the_receiver_admits_only_its_sender_and_passes_for_no_peer(tmp_path, sshd):
    sender, stranger = Home(tmp_path / "sender"), Home(tmp_path / "stranger")
    with SshSession(f"{sshd.url}/~/private", sshd.rsh, "") as call:
        met = call.meet(sender, SendJob(paths=()), print, lambda: False)
        assert first_to_answer(stranger, met.key, {met.address}, 60) is None
        assert first_to_answer(sender, met.key, {met.address}, 60) == met.address
    with pytest.raises(XferError, match="cannot be called"):
        dials_for(sender, {met.name: Peer(stranger.key.public)}, [met])


def test_a_closed_or_filtered_port_is_gone_round(net, sshd):
    """The sender is in a network of its own, which only its ssh can leave."""
    if subprocess.run(["unshare", "-n", "nft", "list", "ruleset"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace")
    rsh = f"nsenter -t {os.getpid()} -n {sshd.rsh}"
    # The tunnel's entrance is spared, since the first port that is dialled is noted.
    drop = """table inet t { set first { type inet_service; size 1; flags dynamic; }
        chain c { type filter hook output priority 0; add @first { tcp dport };
        tcp dport @first drop; }; }"""
    for name, setup in (("closed", "true"), ("filtered", f"nft {shlex.quote(drop)}")):
        send = ("send", write(net.root / name), "--json", "-e", rsh, "--to", f"{sshd.url}/~/{name}")
        script = f'ip link set lo up && {setup} && exec "$@"'
        inside = ["unshare", "-n", "sh", "-c", script, "sh", *net.summit.command(*send)]
        report = json.loads(subprocess.check_output(inside))
        assert "through ssh" in report["notes"][0]
        assert (sshd.user / name / name).exists()


def test_what_goes_wrong_there_is_said_and_deletes_nothing(net, sshd):
    file = write(net.root / "file")

    def fail(*arguments, directory="/~/in"):
        return net.try_send(file, "--move", "-e", sshd.rsh, *arguments, to=sshd.url + directory)

    assert "xfer is not found there" in one_line(fail("--xfer-path", "xfer;true"), 1)
    assert "Host key verification" in one_line(fail("-e", "ssh -F/dev/null -oBatchMode=yes"), 1)
    assert "very inbox" in one_line(fail(directory=str(net.root)), 1)
    assert "as an inbox" in one_line(fail("--to", f"{sshd.url}/~/good", directory=f"{file}/in"), 1)
    assert file.read_bytes() == (sshd.user / "good/file").read_bytes()


def test_no_part_of_a_url_becomes_an_option_or_reaches_a_shell():
    for host in (
        "-oProxyCommand=x",
        "-l@host",
        "a$(x)",
        "a`x`@host",
        "a b",
        "u:secret@h",
        "h:0",
        "",
    ):
        with pytest.raises(UsageError) as error:
            SshUrl(f"ssh://{host}/dir")
        assert "secret" not in str(error.value)
    assert command(SshUrl("ssh://me@[::1]:2222/$(x)"), "rsh -v", "'/my bin/xfer'") == [
        *("rsh", "-v", "-l", "me", "-p", "2222", "::1"),
        "'/my bin/xfer' recv --over-ssh .",
    ]


def test_a_new_home_replaces_the_one_unused_for_longest_but_none_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(receiver_homes, "MOST_HOMES", 3)
    wanted, made = ReceiverRequest("summit", bytes(32), b""), []
    other = write(tmp_path / "ssh/notes/file")

    def use(number, keeps_claim=False, keeps_lock=False):
        home, claim = receiver_homes.claim_home(tmp_path, wanted, b"/in/%d" % number)
        os.utime(home.path, (number, number))
        made.append((home, claim))
        keeps_claim or claim.close()
        keeps_lock or home.unlock()

    use(0, keeps_claim=True)
    use(1, keeps_lock=True)
    for number in range(2, 7):
        use(number)
    kept = [made[number][0].path for number in (0, 1, 4, 5, 6)]
    claims = [path.with_suffix(".claim") for path in kept]
    assert set((tmp_path / "ssh").iterdir()) == {*kept, *claims, other.parent}
    made[0][1].close()
    made[1][0].unlock()


def test_a_home_that_is_replaced_takes_its_staging_along_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(receiver_homes, "MOST_HOMES", 2)
    delivered, staged = write(tmp_path / "in/delivered"), []
    for number in range(3):
        wanted = ReceiverRequest(f"summit{number}", bytes(32), b"")
        home, claim = receiver_homes.claim_home(tmp_path, wanted, bytes(tmp_path / "in"))
        inbox = Inbox(tmp_path / "in", home.name)
        inbox.create()
        staged.append(write(inbox.staging / "stage/piece"))
        os.utime(home.path, (number, number))
        claim.close(), home.unlock()
    kept = {inbox.staging.with_name("id"), *(piece.parents[1] for piece in staged[1:])}
    assert set(inbox.staging.parent.iterdir()) == kept
    assert all(file.exists() for file in (delivered, *staged[1:]))


def test_a_receiver_of_0_2_0_is_named_and_nothing_is_sent(net):
    key = Home(net.root / "old").key.public
    ready = {"error": "", "name": f"old{name_ending(key)}", "key": key, "address": ""}
    said = write(net.root / "said", b"\0xfer over ssh 1\n" + msgspec.json.encode(ready) + b"\n")
    file, rsh = write(net.root / "file"), f"sh -c 'cat {said}; read _' sh"
    line = one_line(net.try_send(file, "--move", "-e", rsh, to="ssh://127.0.0.1/in"), 1)
    assert "the xfer there is 0.2.0 and speaks link version 1" in line
    assert "Upgrade xfer there" in line and file.exists()


@pytest.mark.parametrize(("fields", "older"), [({}, "here"), ({"link_version": 99}, "there")])
def test_a_receiver_names_its_version_to_another_and_makes_nothing(tmp_path, fields, older):
    wanted = {"name": "summit", "key": bytes(32), "directory": bytes(tmp_path / "in"), **fields}
    said = subprocess.check_output(
        Node(tmp_path / "home").command("recv", "--over-ssh", "."),
        input=msgspec.json.encode(wanted) + b"\n",
    )
    error = json.loads(said.removeprefix(b"\0xfer over ssh 1\n"))["error"]
    assert f"there is {version('xfer-toolkit')} and speaks link version {VERSION}," in error
    assert error.endswith(f"Upgrade xfer {older}") and not os.listdir(tmp_path)
