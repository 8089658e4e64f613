"""A damaged log is a breach, is mended from a neighbour, and misleads nobody meanwhile."""

import json
import os
import shutil

import pytest

import xfer
from tests.support import wait_until, write


def _flip(file, where):
    data = bytearray(file.read_bytes())
    data[min(int(len(data) * where), len(data) - 2)] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "early": lambda file: _flip(file, 0.001),
    "middle": lambda file: _flip(file, 0.5),
    "last-batch": lambda file: _flip(file, 1),
    "truncated": lambda file: os.truncate(file, file.stat().st_size // 3),
    "emptied": lambda file: os.truncate(file, 0),
    "missing": lambda file: file.unlink(),
    "missing-directory": lambda file: shutil.rmtree(file.parent),
}


def _stream(home, author):
    return min(home.glob(f"log/summit+archive/{author}/*.log"))


def _breaches(node):
    findings = json.loads(node.run("status", "--json").stdout)["findings"]
    return {finding["check"] for finding in findings if finding["is_breach"]}


def _holds(file, text):
    return file.exists() and file.read_bytes().startswith(text)


@pytest.mark.parametrize(
    ("damage", "author", "has_index"),
    [
        ("early", "summit", True),
        ("middle", "summit", False),
        ("last-batch", "summit", False),
        ("truncated", "summit", True),
        ("emptied", "archive", False),
        ("missing", "summit", False),
        ("missing-directory", "archive", True),
    ],
)
def test_f48_an_audit_mends_the_log_and_misses_no_file(net, tmp_path, damage, author, has_index):
    for number in range(20):
        write(tmp_path / f"d/{number}", b"%d" % number)
    net.send("d")
    file = _stream(net.summit.home, author)
    sound = file.read_bytes()
    DAMAGE[damage](file)
    if not has_index:
        shutil.rmtree(net.summit.home / "index")
    (net.archive.inbox / "d/7").unlink()

    assert "log_damage" in _breaches(net.summit)
    audit = net.summit.run("audit", "archive", "--json")
    assert json.loads(audit.stdout)["counts"] == {"sound": 19, "missing": 1}, audit.stderr
    assert audit.returncode == 1 and _holds(file, sound)
    assert not _breaches(net.summit)


def test_f48_nothing_succeeds_on_a_log_that_nobody_can_mend_until_the_loss_is_accepted(
    net, tmp_path
):
    summit = net.summit
    for name in ("lost", "kept", "new"):
        write(tmp_path / name)
    net.send("lost")
    net.send("kept")
    for home in (summit.home, net.node("archive").home):
        DAMAGE["emptied"](_stream(home, "summit"))
    shutil.rmtree(summit.home / "index")

    for command in (
        ("status", "--check"),
        ("trace", "kept"),
        ("log",),
        ("audit", "archive"),
        ("fetch", "kept", "--from", "archive", "--into", "back", "--timeout", "1s"),
        ("send", "new", "--to", net.archive.invitation),
    ):
        result = summit.run(*command)
        assert result.returncode == 1 and "--accept-loss" in result.stderr, command
    for call in (
        lambda: xfer.trace("kept", home=summit.home),
        lambda: xfer.follow(home=summit.home),
    ):
        with pytest.raises(xfer.XferError, match="the log is damaged"):
            call()

    assert summit.run("log", "--accept-loss").returncode == 0
    net.send("new")
    audit = summit.run("audit", "archive")
    assert audit.returncode == 0 and "2 sound" in audit.stdout
    assert "some files may be left out" in audit.stderr
    assert not _breaches(summit)


@pytest.mark.parametrize("damage", ["early", "middle", "missing"])
def test_f48_a_keeping_watch_delivers_nothing_again(site, damage):
    net = site("single-hop")
    net.edit("summit", 'settle = "1s"\nafter = "delete"', 'settle = "0s"')
    for number in range(30):
        net.put(f"summit/out/{number}")
    net.start()
    net.await_logged(" released ", "archive")
    net.await_files("archive/in", 30)
    net.stop("summit")
    net.stop("archive")
    for delivered in net.files("archive/in"):
        delivered.unlink()
    DAMAGE[damage](_stream(net.root / "summit", "summit"))
    shutil.rmtree(net.root / "summit/index")

    net.start("summit")
    net.put("summit/out/new")
    assert "log_damage" in _breaches(net.nodes["summit"])
    net.start("archive")
    wait_until(lambda: (net.root / "archive/in/new").exists())
    assert net.held("archive/in").keys() == {"new"}
    assert "log_damage" not in _breaches(net.nodes["summit"])


@pytest.mark.parametrize("is_running", [True, False])
def test_f48_relays_and_sinks_mend_their_own_streams_and_those_of_others(site, is_running):
    net = site("relay-chain")
    net.start()
    net.put("summit/out/a")
    net.await_logged(" deleted ", "archive")
    damaged = {
        _stream(net.root / "base", "summit"): "middle",
        _stream(net.root / "base", "base"): "emptied",
        _stream(net.root / "archive", "archive"): "truncated",
        _stream(net.root / "archive", "summit"): "early",
    }
    for name in () if is_running else ("base", "archive"):
        net.stop(name)
        shutil.rmtree(net.root / name / "index")
    sound = {file: file.read_bytes() for file in damaged}
    for file, damage in damaged.items():
        DAMAGE[damage](file)
    if not is_running:
        net.start("base", "archive")

    for name in ("base", "archive"):
        wait_until(lambda name=name: "log_damage" not in _breaches(net.nodes[name]))
    assert all(_holds(file, text) for file, text in sound.items())
    net.put("summit/out/a", b"newer")
    net.await_freed()
    assert net.held("archive/in")["a"] == b"newer"
    assert not net.events("doubted")
    assert "1 sound" in net.do("audit", "archive")


def test_f48_an_origin_mends_the_stream_of_a_relay_whose_key_it_was_not_given(site):
    net = site("relay-chain")
    net.start()
    net.put("summit/out/a")
    net.await_freed()
    net.stop("summit")
    file = _stream(net.root / "summit", "city")
    sound = file.read_bytes()
    DAMAGE["missing"](file)
    shutil.rmtree(net.root / "summit/index")
    net.start("summit")
    wait_until(lambda: _holds(file, sound))


def test_f48_a_restored_origin_says_what_is_open_once_its_log_is_mended(site):
    net = site("single-hop")
    home, backup = net.root / "summit", net.root / "backup"
    net.put("summit/out/a")
    net.start()
    net.await_freed()
    net.stop("summit")
    shutil.copytree(home, backup, ignore=shutil.ignore_patterns("index", "control"))
    net.start("summit")
    net.put("summit/out/b")
    net.await_freed()
    net.stop("summit")
    shutil.rmtree(home)
    backup.rename(home)
    DAMAGE["middle"](_stream(home, "summit"))

    before = max(net.root.glob("archive/log/summit+archive/summit/*.log"))
    net.start("summit")
    streams = before.parent.iterdir
    wait_until(lambda: any(b" restated" in f.read_bytes() for f in streams() if f > before))


def test_f48_a_running_watch_goes_on_once_a_lost_release_is_accepted(site):
    net = site("single-hop")
    net.edit("summit", 'settle = "1s"\nafter = "delete"', 'settle = "0s"')
    net.put("summit/out/a")
    net.start()
    net.await_logged(" released ", "archive")
    for name in ("summit", "archive"):
        net.stop(name)
        file = _stream(net.root / name, "summit")
        os.truncate(file, file.read_bytes().index(b" released "))
        shutil.rmtree(net.root / name / "index")
    net.edit("summit", 'settle = "0s"', 'settle = "0s"\nafter = "delete"')
    net.start()
    net.put("summit/out/b")
    assert "log_damage" in _breaches(net.nodes["summit"])
    assert net.held("summit/out").keys() == {"a", "b"}

    for name in ("summit", "archive"):
        net.do("log", "--accept-loss", at=name)
        assert "log_damage" not in _breaches(net.nodes[name])
    net.await_freed()
    assert net.held("archive/in").keys() == {"a", "b"}


def test_f48_a_watch_ships_a_file_again_whose_plan_only_its_index_remembers(site):
    net = site("single-hop")
    net.start("summit")
    for name in "ab":  # The look that finds the second has the index read the plan of the first.
        net.put(f"summit/out/{name}")
        net.await_logged(f" path={name} ", "summit")
    net.stop("summit")
    DAMAGE["early"](_stream(net.root / "summit", "summit"))
    (checkpoint,) = net.root.glob("summit/index/ledger.*")
    checkpoint.unlink()
    net.do("log", "--accept-loss", at="summit")

    net.start()
    net.await_freed()
    assert net.held("archive/in").keys() == {"a", "b"}


def test_f48_a_sink_beyond_a_relay_hears_what_follows_a_part_that_it_never_had(site):
    net = site("relay-chain")
    net.start("summit", "base")
    net.put("summit/out/a")
    wait_until(lambda: list(net.root.glob("base/queue/*/*.jar")))
    for name in ("summit", "base"):
        DAMAGE["early"](_stream(net.root / name, "summit"))
    for name in ("summit", "base"):
        net.do("log", "--accept-loss", at=name)

    net.start("city", "archive")
    net.put("summit/out/b")
    net.await_freed()
    assert net.held("archive/in").keys() == {"a", "b"}


def test_f48_a_stream_that_is_longer_than_one_message_is_mended_whole(net, tmp_path):
    for number in range(1500):
        write(tmp_path / "d" / ("x" * 250) / ("y" * 250) / f"{number:0250}")
    net.send("d")
    file = _stream(net.summit.home, "summit")
    sound = file.read_bytes()
    assert len(sound) > 2 << 20
    file.unlink()
    assert "1,500 sound" in net.summit.run("audit", "archive").stdout
    assert file.read_bytes() == sound


@pytest.mark.parametrize("pattern", ["log/*+*/summit/*.log", "log/*+*/summit", "log/*+*"])
def test_f48_an_unreadable_log_is_a_breach_and_fails_its_readers(net, tmp_path, pattern):
    net.send(write(tmp_path / "a"))
    (place,) = net.summit.home.glob(pattern)
    place.chmod(0)
    for command in (("status", "--check"), ("trace", "a"), ("log",), ("audit", "archive")):
        result = net.summit.run(*command)
        assert result.returncode == 1 and "Permission denied" in result.stderr, command
        assert "Traceback" not in result.stderr
    place.chmod(0o700)
