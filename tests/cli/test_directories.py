"""A directory or a glob stands for all that is in it, and no command claims more than it knows."""

import json
import subprocess
import sys

import pytest

import xfer
from tests.support import one_line, wait_until, write


@pytest.fixture
def night(site):
    """Four files of night1 are delivered, and a fifth waits in the paused watch."""
    net = site("single-hop")
    net.edit("summit", 'settle = "1s"\nafter = "delete"', 'settle = "0s"')
    for number in range(4):
        net.put(f"summit/out/night1/{number}.fits")
    net.put("summit/out/night1/never.tmp")
    net.put("summit/out/night10/other.dat")
    net.start()
    net.await_files("archive/in", 5)
    wait_until(lambda: net.do("trace", "*.fits").count("Now: delivered to archive") == 4)
    wait_until(lambda: "Now: delivered to archive" in net.do("trace", "other.dat"))
    net.do("pause", net.root / "summit/out")
    net.put("summit/out/night1/sub/late.fits")
    return net


def _states(stories):
    return {story["path"]: story["state"].split(";")[0] for story in stories}


def test_f49_a_trace_of_a_directory_has_all_its_files(night):
    home = night.root / "summit"
    expected = {f"night1/{number}.fits": "delivered to archive" for number in range(4)}
    expected["night1/sub/late.fits"] = "not sent"
    inbox = night.root / "archive/in"
    for query in ("night1", "out/night1/", home / "out/night1", "nigh?1", inbox / "night1"):
        assert _states(json.loads(night.do("trace", query, "--json"))) == expected, query
    assert {story.path for story in xfer.trace("night1", home=home)} == expected.keys()
    for query in ("night1", "night1/*.fits"):
        cut = json.loads(night.do("trace", query, "--json", "--limit", "2"))
        assert len(cut) == 2 and "night1/sub/late.fits" in _states(cut)
    search = [sys.executable, "-m", "xfer.observe.web.search_process", home]
    page = subprocess.run(search, input=b"night1", capture_output=True, check=True)
    assert _states(json.loads(page.stdout)["stories"]) == expected
    assert "night1/3.fits" in night.do("log", "night1", "--verb", "file")


def test_f49_an_audit_and_a_fetch_of_a_directory_name_its_unsent_file(night, tmp_path):
    summit, home = night.nodes["summit"], night.root / "summit"
    for path in ("night1", home / "out/night1", night.root / "archive/in/night1", "*.fits"):
        audit = summit.run("audit", "archive", path, "--json", cwd=home)
        assert audit.returncode == 1, path
        assert json.loads(audit.stdout)["counts"] == {"sound": 4, "unsent": 1}
        assert json.loads(audit.stdout)["findings"][0]["path"] == "night1/sub/late.fits"
    assert "1 sound" in night.do("audit", "archive", "night10")
    assert "5 sound, 1 unsent" in night.do("audit", "archive")

    fetch = summit.run("fetch", "night1", "--from", "archive", "--into", tmp_path / "back")
    assert "night1/sub/late.fits" in one_line(fetch, 1) and len(night.files("back")) == 4
    with pytest.raises(xfer.XferError, match=r"late\.fits"):
        xfer.fetch("night1", "archive", tmp_path / "again", home=home)


def test_f49_a_directory_that_was_sent_stands_for_what_it_has_gained_since(net, tmp_path):
    for name in ("touched", "changed"):
        write(tmp_path / "d" / name)
    net.send("d")
    (tmp_path / "d/touched").touch()
    assert net.summit.run("audit", "archive", "d").returncode == 0
    write(tmp_path / "d/changed", b"other bytes")
    write(tmp_path / "d/sub/new")

    for path in ("d", tmp_path / "d", "d/*"):
        audit = net.summit.run("audit", "archive", path, "--json")
        unsent = {finding["path"] for finding in json.loads(audit.stdout)["findings"]}
        assert (audit.returncode, unsent) == (1, {"d/changed", "d/sub/new"}), path
    stories = json.loads(net.summit.run("trace", "d", "--json").stdout)
    states = {story["path"]: story["state"] for story in stories}
    assert states["d/sub/new"] == "not sent" and "has changed" in states["d/changed"]

    (tmp_path / "d/sub").chmod(0)
    assert "cannot tell what" in net.summit.run("audit", "archive", "d").stderr
    assert "cannot list it" in net.summit.run("trace", "d").stdout
    (tmp_path / "d/sub").chmod(0o700)


def test_f49_a_fetch_names_a_file_that_the_sink_refused(net, tmp_path):
    (net.archive.inbox / "d").mkdir()
    (net.archive.inbox / "d/shut").symlink_to(tmp_path)
    for name in ("shut/taken", "free"):
        write(tmp_path / "d" / name)
    assert net.try_send("d").returncode == 1

    assert "unsent d/shut/taken" in net.summit.run("audit", "archive", "d").stdout
    (tmp_path / "d/shut/taken").unlink()
    fetch = net.summit.run("fetch", "d", "--from", "archive", "--into", "back")
    assert "d/shut/taken: archive has not confirmed it" in one_line(fetch, 1)


def test_f49_log_fails_on_a_path_or_a_home_that_it_does_not_know(net, tmp_path):
    net.send(write(tmp_path / "a"))
    assert "does not mention b" in one_line(net.summit.run("log", "a", "b"), 1)
    assert net.summit.run("log", "a", "--verb", "refused").returncode == 0
    assert "there is no node" in one_line(net.summit.run("log", "--home", "typo"), 1)
