"""Ways in which a transfer loses, damages, repeats or stalls data. Originals are moved."""

import os
import random
import shutil
import socket

import pytest

from scenarios.nodes import describe
from scenarios.proxy import DOWN, UP
from tests.support import MIB, one_line, wait_until, write


def write_large(path, size):
    """Much cheaper than random bytes throughout. The odd length keeps any two pieces unlike."""
    block = random.randbytes(MIB + 1)
    with path.open("wb") as file:
        while left := size - file.tell():
            file.write(block[:left])
    return path


@pytest.mark.parametrize(
    ("inbox", "argument"), [("d", "d"), ("link", "d"), ("d/z", "d"), ("d", "d/a"), ("d", "link/.")]
)
def test_f1_the_destination_is_the_source(net, tmp_path, inbox, argument):
    for number in range(300):
        write(tmp_path / f"d/{number}")
    write(tmp_path / "d/a")
    (tmp_path / "link").symlink_to("d")
    net.receiver("archive", tmp_path / inbox)
    before = describe(tmp_path / "d")
    assert "the very inbox" in one_line(net.try_send(argument, "--move"), 1)
    assert describe(tmp_path / "d") == before
    assert "the very inbox" in net.events("failed")[0]["reason"]


@pytest.mark.parametrize("options", [["--move"], []])
@pytest.mark.parametrize("loses_index", [False, True])
def test_f2_the_same_name_from_two_origins(net, tmp_path, options, loses_index):
    first, second = write(tmp_path / "1/a.dat", b"first"), write(tmp_path / "2/a.dat", b"other")
    shutil.copystat(first, second)
    net.send(first, "--move")
    if loses_index:
        net.archive.kill()
        shutil.rmtree(net.archive.node.home / "index")
        net.archive.start()
    invitation = net.archive.node.run("invite").stdout.strip()
    result = net.try_send(second, *options, to=invitation, node=net.node("ship"))
    assert "another origin" in one_line(result, 1) and second.read_bytes() == b"other"
    assert [file.read_bytes() for file in net.archive.inbox.glob("a*")] == [b"first"]
    (refusal,) = net.events("refused", net.node("ship"))
    assert refusal["path"] == "a.dat" and "another origin" in refusal["reason"]


def test_f2_the_same_name_twice_in_one_send(net, tmp_path):
    first, second = write(tmp_path / "1/a.dat", b"first"), write(tmp_path / "2/a.dat", b"other")
    assert "same name" in one_line(net.try_send(first, second, "--move"), 1)
    assert (net.archive.inbox / "a.dat").read_bytes() == b"first" and second.exists()


def test_f6_a_file_grows_while_it_is_packed(net, tmp_path):
    file, (proxy, invitation) = write_large(tmp_path / "a.dat", 150 * MIB), net.proxy()
    proxy.hold(UP, MIB)
    sending = net.start(file, "--move", to=invitation)
    wait_until(lambda: proxy.passed[UP] >= MIB)
    with file.open("ab") as opened:
        opened.write(b"more")
    final = describe(file)
    proxy.release()
    assert net.finish(sending).returncode == 0 and net.events("changed")
    assert describe(net.archive.inbox / "a.dat") == final and not file.exists()
    assert sorted(os.listdir(net.archive.inbox)) == [".xfer", "a.dat"]
    wait_until(lambda: not list(net.archive.inbox.glob(".xfer/*/*")))


def replace_by_a_longer(file):
    write(file.with_name("new"), 50_000).rename(file)


def overwrite_keeping_size_and_mtime(file):
    status = file.stat()
    with file.open("r+b") as opened:
        opened.write(b"other bytes")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", [replace_by_a_longer, overwrite_keeping_size_and_mtime])
def test_f7_f8_a_file_changes_while_its_receipt_is_held_back(net, tmp_path, change):
    file, (proxy, invitation) = write(tmp_path / "a.dat", 40_000), net.proxy()
    old = file.read_bytes()
    proxy.hold(DOWN, 40_000)
    sending = net.start(file, "--move", to=invitation)
    wait_until((net.archive.inbox / "a.dat").exists)
    assert file.exists()  # Delivered, but no receipt has come.
    change(file)
    new = file.read_bytes()
    proxy.release()
    assert net.finish(sending).returncode == 0 and not file.exists()
    assert "changed" in net.events("kept")[0]["reason"]
    assert {f.name: f.read_bytes() for f in net.archive.inbox.glob("a*")} == {
        "a.dat": new,
        "a.dat.~1~": old,
    }
    assert len(net.events("planned")) == 2


@pytest.mark.parametrize(
    ("fault", "pieces"),
    [("cut", 100), ("kill sink", 30), ("kill origin", 30), ("kill both", 30), ("spoil", 30)],
)
def test_f19_an_interrupted_file_resumes(net, tmp_path, fault, pieces):
    size, (proxy, invitation) = pieces * 8 * MIB, net.proxy()
    file, inbox = write_large(tmp_path / "a.dat", size), net.archive.inbox
    before = describe(file)
    proxy.hold(UP, size * 6 // 10)
    sending = net.start(file, "--move", to=invitation)
    wait_until(lambda: proxy.passed[UP] >= size * 6 // 10)
    if fault not in ("cut", "kill sink"):
        sending.kill()
        sending.wait()
    if fault in ("kill sink", "kill both"):
        net.archive.kill()
        net.archive.start()
    if fault == "spoil":
        overwrite_keeping_size_and_mtime(next(inbox.glob(".xfer/*/*/0*")))
    assert file.exists() and not (inbox / "a.dat").exists()
    proxy.cut()
    if sending.returncode:
        sending = net.start(file, "--move", to=invitation)
    assert net.finish(sending).returncode == 0
    assert describe(inbox / "a.dat") == before and not file.exists()
    assert proxy.passed[UP] < size + 80 * MIB
    wait_until(lambda: not list(inbox.glob(".xfer/*/*")))
    assert len(net.events("released")) == len(net.events("planned"))
    assert net.events("file")[-1]["digest"] == before[b""][1].hex()


def test_f19_pieces_of_a_file_that_has_since_changed_are_freed(net, tmp_path):
    file, (proxy, invitation) = write(tmp_path / "a.dat", 40 * MIB), net.proxy()
    proxy.hold(UP, 20 * MIB)
    sending = net.start(file, to=invitation)
    wait_until(lambda: proxy.passed[UP] >= 20 * MIB)
    sending.kill()
    proxy.cut()
    overwrite_keeping_size_and_mtime(file)
    sending.wait()
    net.send(file, to=invitation)
    assert describe(net.archive.inbox / "a.dat") == describe(file)
    wait_until(lambda: not list(net.archive.inbox.glob(".xfer/*/*")))


def test_f20_one_bad_file_stops_no_other(net, tmp_path):
    for number in range(100):
        write(tmp_path / f"d/{number:02d}", 100)
    obstacle = net.archive.inbox / "d/00"
    obstacle.mkdir(parents=True)
    for _ in range(2):
        line = one_line(net.try_send("d", "--move"), 1)
        assert "d/00: archive refused it: Is a directory" in line
        assert os.listdir(tmp_path / "d") == ["00"] and len(os.listdir(obstacle.parent)) == 100
        net.archive.kill()
        net.archive.start()
    obstacle.rmdir()
    net.send("d", "--move")
    assert obstacle.is_file() and not (tmp_path / "d").exists()


def moved_intact(net, root, **options):
    before = describe(root)
    report = net.send(root, "--move", **options)
    assert describe(net.archive.inbox / root.name) == before and not os.path.lexists(root)
    return report


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
def test_f22_names_that_are_not_utf8(net, tmp_path, locale):
    environment = os.environ | {"LC_ALL": locale, "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    net.receiver("archive", env=environment)
    summit = net.node("summit", env=environment)
    for name in (b"caf\xe9", b"caf\xe8", b"dir\xe9/a", "café".encode()):
        write(bytes(tmp_path) + b"/d/" + name, name)
    moved_intact(net, tmp_path / "d")
    log = "".join(file.read_text("utf-8") for file in summit.home.glob("log/**/*.log"))
    assert r'"d/caf\xe9"' in log and r'"d/caf\xe8"' in log
    assert summit.run("trace", b"caf\xe9").stdout.count("signed a receipt") == 1
    assert summit.run("trace", "café").stdout.count("signed a receipt") == 1


def test_f23_control_characters(net, tmp_path):
    names = ["new\nline", "carriage\rreturn", "t\tab", "\x1b[2J", 'q"\\%0A', "a\r\nName: b"]
    for name in names:
        write(tmp_path / "d" / name)
    assert moved_intact(net, tmp_path / "d")["sinks"]["archive"]["sent_files"] == len(names)
    assert {event["path"] for event in net.events("file")} == {"d", *(f"d/{n}" for n in names)}
    assert all(line.isprintable() for line in net.summit.run("log").stdout.split("\n"))


def test_f25_leading_dashes(net, tmp_path):
    names = ["-1,0.dat", "--help"]
    for name in names:
        write(tmp_path / name)
        write(tmp_path / "d" / name)
    moved_intact(net, tmp_path / "d")
    net.send("--move", "--", *names)
    for name in names:
        assert (net.archive.inbox / name).read_bytes() == b"data" and not (tmp_path / name).exists()


def test_f26_symlinks(net, tmp_path):
    outside = write(tmp_path / "outside/keep").parent
    write(tmp_path / "d/file")
    for name, target in {"f": "file", "out": outside, "none": "nothing", "up": "."}.items():
        (tmp_path / "d" / name).symlink_to(target)
    before = describe(outside)
    moved_intact(net, tmp_path / "d")
    write(tmp_path / "d/out/intruder")
    assert net.try_send("d", "--move").returncode == 1
    assert describe(outside) == before and (tmp_path / "d/out/intruder").exists()


@pytest.mark.parametrize("size", [100, 9 * MIB])
def test_f27_hard_links(net, tmp_path, size):
    outside = write(tmp_path / "outside", size)
    before = describe(outside)
    (tmp_path / "d").mkdir()
    for name in ("a", "b"):
        (tmp_path / "d" / name).hardlink_to(outside)
    moved_intact(net, tmp_path / "d")
    assert describe(outside) == before


def test_f28_pipes_and_sockets(net, tmp_path, monkeypatch):
    for number in range(10):
        write(tmp_path / f"d/{number}")
    monkeypatch.chdir(tmp_path / "d")
    os.mkfifo("fifo")
    with socket.socket(socket.AF_UNIX) as unix:
        unix.bind("socket")
    report = net.send("d", "--move")
    assert len(os.listdir(net.archive.inbox / "d")) == 10 and len(report["notes"]) == 2
    assert sorted(os.listdir()) == ["fifo", "socket"]
    assert [event["path"] for event in net.events("skipped")] == ["d/fifo", "d/socket"]


def test_f29_empty_things(net, tmp_path):
    for name, size in zip("abcde", (0, 5, 0, 5, 0), strict=True):
        write(tmp_path / "d" / name, size)
    (tmp_path / "hollow").mkdir()
    for root in (tmp_path / "d", write(tmp_path / "nothing", 0), tmp_path / "hollow"):
        moved_intact(net, root)


def test_f30_unusual_times(net, tmp_path):
    net.receiver("archive", env=os.environ | {"TZ": "EAST-12"})
    net.node("summit", env=os.environ | {"TZ": "WEST+9"})
    for seconds in (-31_536_000, 0, 283_996_800, 2_208_988_800, 4_417_977_600, 1_700_000_001):
        os.utime(write(tmp_path / f"d/{seconds}"), ns=(0, seconds * 10**9 + 123_456_789))
    os.utime(write(tmp_path / "d/epoch"), ns=(0, 0))
    moved_intact(net, tmp_path / "d")
