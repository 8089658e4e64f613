"""`send --atomic`: all of it arrives, or none."""

import json
import os
import subprocess
from pathlib import Path

from scenarios.nodes import describe
from scenarios.proxy import UP
from tests.programs import program
from tests.support import MIB, wait_until, write

FIXTURE = Path(__file__).parents[1] / "fixtures/format-2"
NOTHING = "the send is atomic, so none of it is delivered to "


def night(root, large=17 * MIB):
    top = root / "night"
    for name, content in {"a": 9, "d/b": 300_000, "d/large": large, "closed/c": 5}.items():
        write(top / name, content)
    os.truncate(write(top / "sparse"), 20 * MIB)
    os.setxattr(top / "a", "user.note", b"kept")
    (top / "empty").mkdir()
    (top / "link").symlink_to("d/large")
    (top / "closed").chmod(0o555)
    return top


def staged(inbox):
    return list(inbox.glob(".xfer/*/*"))


def problems(result):
    assert result.returncode == 1, result.stderr
    return [line.removeprefix("xfer: ") for line in result.stderr.splitlines()]


def test_a_set_arrives_whole_and_only_what_a_sink_lacks_is_sent_again(net, tmp_path):
    top, inbox = night(tmp_path), net.archive.inbox
    top.chmod(0o555)

    def send(*more):
        return net.send(top, "--atomic", "--into", "x/y", *more)["sinks"]["archive"]

    assert send()["sent_files"] == 6
    there = inbox / "x/y/night"
    assert describe(there) == describe(top) and os.getxattr(there / "a", "user.note") == b"kept"
    assert (there / "sparse").stat().st_blocks * 512 < MIB
    assert len(net.events("planned")) == len(net.events("receipt")) == 1

    write(top / "a", 9)  # Its size is the same, so only comparing can tell.
    os.utime(top / "d/large")
    again = send()
    assert (again["sent_files"], again["already_there"]) == (1, 5) and again["wire_bytes"] < 50_000
    with (top / "d/large").open("r+b") as file:
        file.write(b"in its first piece")
    top.chmod(0o755)
    (top / "closed").chmod(0o755)
    before, older = describe(top), describe(there / "d/large")
    assert send("--move")["sent_files"] == 1 and not top.exists()
    assert describe(there).items() >= before.items()
    assert describe(there / "d/large.~1~") == older
    wait_until(lambda: not staged(inbox))


def test_one_bad_file_holds_back_the_whole_set_and_each_is_named(net, tmp_path):
    top, inbox = night(tmp_path, 9 * MIB), net.archive.inbox
    for name in ("d/large", "closed/c"):
        (top / name).chmod(0)
    *named, last = problems(net.try_send(top, "--atomic", "--move"))
    assert sorted(line.split(";")[0] for line in named) == [
        f"{top}/{name}: Permission denied" for name in ("closed/c", "d/large")
    ]
    assert last == NOTHING + "archive, and no original is deleted"
    for name in ("d/large", "closed/c"):
        (top / name).chmod(0o644)
    missing, last = problems(net.try_send(top, tmp_path / "missing", "--atomic"))
    assert "missing: No such file" in missing and last == NOTHING + "archive"
    assert os.listdir(inbox) == [".xfer"]

    (inbox / "night/a").mkdir(parents=True)
    write(inbox / "night/closed")
    net.send(write(tmp_path / "b"), "--into", "night/d", to=invite(net), node=net.node("other"))
    before, there = describe(top), describe(inbox / "night")
    *named, last = problems(net.try_send(top, "--atomic", "--move"))
    causes = dict(line.split(": archive refused it: ") for line in named)
    assert set(causes) == {f"{top}/{name}" for name in ("a", "closed", "closed/c", "d/b")}
    assert "another origin" in causes[f"{top}/d/b"] and last.startswith(NOTHING)
    assert (describe(top), describe(inbox / "night")) == (before, there)
    wait_until(lambda: not staged(inbox))


def invite(net):
    return net.archive.node.run("invite").stdout.strip()


def test_an_interrupted_set_shows_nothing_holds_its_space_and_resumes(net, tmp_path):
    top, inbox, (proxy, invitation) = night(tmp_path, 48 * MIB), net.archive.inbox, net.proxy()
    write(top / "z", 16 * MIB)
    before = describe(top)
    proxy.hold(UP, 42 * MIB)
    sending = net.start(top, "--atomic", to=invitation)
    wait_until(lambda: len(list(inbox.glob(".xfer/*/*/manifests/*"))) >= 5)
    sending.kill()
    net.archive.kill()
    held = sum(file.lstat().st_blocks * 512 for file in inbox.glob(".xfer/**/*"))
    assert os.listdir(inbox) == [".xfer"] and held >= 64 * MIB
    with next(inbox.glob(".xfer/*/*/tree/night/d/large")).open("r+b") as file:
        file.write(b"as a power loss may leave it")
    proxy.cut()
    net.archive.start()
    report = net.send(top, "--atomic", to=invitation)
    assert report["sinks"]["archive"]["wire_bytes"] < 58 * MIB
    assert describe(inbox / "night") == before
    wait_until(lambda: not staged(inbox))


def test_a_file_that_changes_after_it_was_read_cancels_its_set(net, tmp_path):
    top, inbox, (proxy, invitation) = night(tmp_path, 9), net.archive.inbox, net.proxy()
    write(top / "a", 9 * MIB)
    os.truncate(top / "sparse", 160 * MIB)  # More packets than are made ahead.
    proxy.hold(UP, 100_000)
    sending = net.start(top, "--atomic", "--move", to=invitation)
    wait_until(lambda: proxy.passed[UP] >= 100_000)
    os.truncate(top / "a", 9)
    before = describe(top)
    proxy.release()
    changed, last = problems(net.finish(sending))
    assert changed == f"{top}/a: it changed while it was being sent" and last.startswith(NOTHING)
    wait_until(lambda: not staged(inbox))
    assert os.listdir(inbox) == [".xfer"] and describe(top) == before


def test_through_a_split_hop_originals_go_only_once_every_sink_holds_the_set(site):
    net = site("two-sinks")
    net.edit("summit", '127.0.0.1:7001"', '127.0.0.1:7001"\nsplit = "1MiB"')
    top = night(net.root, 9 * MIB)
    (top / "closed").chmod(0o755)
    before = describe(top)
    net.start("base", "archive", "mirror")
    (net.root / "mirror/in/night/a").mkdir(parents=True)
    command = ("send", top, "--atomic", "--move", "--to", "archive", "--to", "mirror")
    assert problems(net.nodes["summit"].run(*command))[-1].startswith(NOTHING + "mirror,")
    assert describe(top) == describe(net.root / "archive/in/night") == before
    assert not net.files("mirror/in")
    (net.root / "mirror/in/night/a").rmdir()
    assert net.nodes["summit"].run(*command).returncode == 0 and not top.exists()
    assert describe(net.root / "mirror/in/night") == before
    net.await_freed()


def released_packets(directory):
    """The files that were packed are put there too, in `night`."""
    subprocess.run(["tar", "-xof", FIXTURE / "set.tar.xz", "-C", directory], check=True)
    return sorted(directory.glob("packets/*.jar"))


def test_unzip_reads_the_released_packets_of_a_set(tmp_path):
    for jar in released_packets(tmp_path):
        subprocess.run([program("unzip"), "-qo", jar, "-d", tmp_path / "by hand"], check=True)
    first = min(tmp_path.glob("by hand/night/large.txt.piece-*"))
    assert (tmp_path / "night/large.txt").read_bytes().startswith(first.read_bytes())


def test_the_released_packets_of_a_set_are_inspected_and_unpacked_whole(net, tmp_path):
    jars, node = released_packets(tmp_path), net.node("guest")
    told = json.loads(node.run("inspect", "--json", *jars).stdout)
    assert [len(packet["entries"]) for packet in told] == [1, 1, 4, 0]
    assert {(packet["set_files"], packet["notice"]) for packet in told} == {(5, True)}
    (line,) = problems(node.run("unpack", *jars[1:], "--into", tmp_path / "new"))
    assert "packets 0 of its set are missing" in line and not os.listdir(tmp_path / "new")
    assert node.run("unpack", *jars, "--into", tmp_path / "new").returncode == 0
    assert describe(tmp_path / "new/night", False) == describe(tmp_path / "night", False)
