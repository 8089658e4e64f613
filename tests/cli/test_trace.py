import json
import re
import shutil

import pytest
import xxhash

from tests.support import MIB, wait_until, write
from xfer.observe.trace.trace import stories

JOURNEY = [
    ("summit", "planned"),
    ("summit", "file"),
    ("archive", "received"),
    ("archive", "receipt"),
    ("summit", "released"),
    ("summit", "deleted"),
]


def trace(node, *arguments):
    result = node.run("trace", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def journey(story):
    return [(step["node"], step["event"]) for step in story["steps"]]


@pytest.fixture
def moved(net, tmp_path):
    write(tmp_path / "night/a.fits", b"stars")
    write(tmp_path / "night/data.fits")
    write(tmp_path / "night/large", 9 * MIB)
    net.send("night", "--move", "--into", "2027")


def test_both_ends_find_a_file_by_path_name_or_digest(net, tmp_path, moved):
    digest = xxhash.xxh128(b"stars").hexdigest().upper()
    in_inbox = net.archive.inbox / "2027/night/a.fits"
    for node in (net.summit, net.archive.node):
        for query in ("a.fits", "./night/a.fits", tmp_path / "night/a.fits", in_inbox, digest):
            (story,) = trace(node, query)
            assert journey(story) == JOURNEY and story["path"] == "2027/night/a.fits"
            assert story["state"] == "delivered to archive; the original is deleted"
    assert journey(trace(net.summit, "large")[0]) == JOURNEY


@pytest.mark.parametrize("year", ["1999", "2999"])
def test_copied_logs_are_enough_whatever_their_line_ends_and_clocks(net, tmp_path, moved, year):
    for index, node in enumerate((net.summit, net.archive.node)):
        for file in node.home.glob("log/**/*.log"):
            text = re.sub(r"(?m)^\d{4}(?=\S+ archive )", year, file.read_text())
            saved = text.replace("\n", "\r\n\r\n").encode("utf-8-sig")
            write(tmp_path / f"logs/{index}{file.name}", saved)
    elsewhere = net.node("elsewhere")
    shutil.rmtree(elsewhere.home)
    for name in ("a.fits", "large"):
        assert journey(trace(elsewhere, name, "--logs", "logs")[0]) == JOURNEY
    assert not elsewhere.home.exists()


def test_what_log_prints_can_be_traced_too(net, tmp_path, moved):
    write(tmp_path / "saved.txt", net.summit.run("log").stdout.encode())
    assert journey(trace(net.summit, "a.fits", "--logs", "saved.txt")[0]) == JOURNEY
    write(tmp_path / "copies/saved.txt", (tmp_path / "saved.txt").read_bytes())
    passed_over = net.summit.run("trace", "a.fits", "--logs", "copies")
    assert passed_over.returncode == 1 and "only *.log files are read" in passed_over.stderr


def test_a_refusal_is_told_of_its_own_file_only(net, tmp_path):
    (net.archive.inbox / "bad").mkdir()
    net.try_send(write(tmp_path / "bad"), write(tmp_path / "good"), "--move")
    bad, good = (net.summit.run("trace", name).stdout for name in ("bad", "good"))
    assert "refused it: Is a directory" in bad and "signed a receipt" not in bad
    assert "Now: not delivered to archive; the original is kept." in bad
    assert "refused" not in good and "deleted the original" in good


def test_a_file_is_traced_and_followed_from_its_watch_through_a_relay(site):
    site = site("two-sinks")
    site.edit("summit", 'after = "delete"', 'after = { delete = "2d" }')
    summit = site.nodes["summit"]
    for name in ("a.fits", "b.fits"):
        site.put(f"summit/out/night/{name}")
    told = summit.run("trace", "*.fits", "--limit", "1")
    assert told.stdout.count("Waits at summit for a shipment to archive, mirror") == 1
    assert "--limit" in told.stderr and "not running" in told.stderr

    def waits(home="summit"):
        (story,) = stories("a.fits", site.root / home)
        return [(wait.node, wait.kind, wait.sink) for wait in story.waits]

    with summit.start("log", "-f", "--json", "--verb", "receipt", "a.fits") as follower:
        try:
            site.start("summit", "base", "archive")
            assert json.loads(follower.stdout.readline())["node"] == "archive"
            wait_until(lambda: waits() == [("base", "relay", "mirror")])
            assert site.nodes["base"].run("pause", "mirror").returncode == 0
            assert waits("base") == [("base", "paused", None), ("base", "relay", "mirror")]
            assert site.nodes["base"].run("resume", "mirror").returncode == 0
            site.start("mirror")
            nodes = (json.loads(line)["node"] for line in follower.stdout)
            assert next(node for node in nodes if node != "archive") == "mirror"  # It may repeat.
        finally:
            follower.kill()
    wait_until(lambda: waits() == waits("mirror") == [("summit", "delay", None)])
    (story,) = trace(summit, "a.fits")
    hops = [(hop["sender"], hop["receiver"]) for hop in story["hops"] if hop["seconds"] > 0]
    assert hops == [("summit", "base"), ("base", "archive"), ("base", "mirror")]
    told = summit.run("trace", story["steps"][0]["shipment"])
    assert "night/a.fits" in told.stdout and "[base > mirror: " in told.stdout and not told.stderr
