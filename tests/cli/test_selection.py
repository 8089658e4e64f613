"""`send` with rules, a list of names and a limit on its rate."""

import os
import subprocess

import msgspec
import pytest

from bus import wire
from scenarios.nodes import describe
from tests.shims import environment_with
from tests.support import MIB, one_line, wait_until, write
from xfer.origin.inputs.send.job_and_tally import SendJob
from xfer.runtime.control.requests import SendRequest


def names(directory):
    return sorted(os.fsdecode(name) for name in describe(directory) if name)


def test_a_move_deletes_only_what_was_chosen(net):
    for name in ("a.fits", "keep.tmp", "b.tmp", "sub/c.tmp", "sub/d", "cache/e", "all/f"):
        write(net.root / "night" / name)
    (net.root / "night/cache").chmod(0)  # To enter it would be an error.
    write(net.root / "rules", b"\xef\xbb\xbf# Scratch\r\n\r\n*.tmp\r\n")
    rules = ("--exclude", "cache/", "--include", "keep.*", "--exclude-from", "rules")
    net.send("night", "--move", *rules, "--include", "*.tmp")
    (net.root / "night/cache").chmod(0o700)
    assert names(net.root / "night") == ["b.tmp", "cache", "cache/e", "sub", "sub/c.tmp"]
    assert names(net.archive.inbox / "night") == [
        "a.fits",
        "all",
        "all/f",
        "keep.tmp",
        "sub",
        "sub/d",
    ]

    for name in ("x/y/new\nline", "x/other", "z/1", "full/2"):
        write(net.root / "day" / name)
    listed = "x/y/new\nline\0full\0gone/1\0z/1/2\0"
    arguments = ("day", "--move", "--into", "in", "--files-from", "-", "-0", "--to", "archive")
    with net.summit.start("send", *arguments, stdin=subprocess.PIPE) as process:
        errors = process.communicate(listed)[1]
    assert process.returncode == 1
    assert [line.split(": ")[1] for line in errors.splitlines()] == [
        f"{net.root}/day/{name}" for name in ("gone/1", "z/1/2")
    ]
    assert names(net.root / "day") == ["full", "full/2", "x", "x/other", "x/y", "z", "z/1"]
    assert names(net.archive.inbox / "in") == ["full", "x", "x/y", "x/y/new\nline"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--exclude", "a[b"], "is not closed"),
        (["--exclude-from", "list"], "ends in a space"),
        (["--files-from", "list"], "not inside"),
        (["--files-from", "list", "."], "needs one path"),
    ],
)
def test_a_bad_choice_is_refused(net, arguments, cause):
    write(net.root / "list", b"a \n../secret\n")
    assert cause in one_line(net.try_send(".", *arguments, to="archive"), 2)


def test_a_move_leaves_the_same_directories_once_memory_has_let_them_go(site, tmp_path):
    """As it does in a large send, while one sink lags."""
    hook = "from xfer.origin.ship import shipment_table\nshipment_table.FILES_IN_MEMORY = 0\n"
    env = environment_with(tmp_path, hook)
    net = site("two-sinks")
    net.start("base", "archive")
    write(net.root / "day/x/y/z/a")
    listing = ("--files-from", write(net.root / "list", b"x/y/z/a"))
    net.do("send", net.root / "day", "--move", *listing, "--to=archive", env=env)
    assert names(net.root / "day") == ["x", "x/y", "x/y/z"]


def test_a_limited_send_holds_up_no_other_and_its_list_outlasts_a_restart(site):
    net = site("relay-chain")
    net.start()
    summit, inbox = net.nodes["summit"], net.root / "archive/in"
    write(net.root / "slow/large", 100 * MIB)  # More than a sink's share of packets in memory.
    write(net.root / "slow/unlisted")
    listing = ("--files-from", write(net.root / "list", b"large\n"))
    slow = (net.root / "slow", "--to", "archive", "--no-wait", *listing)
    summit.run("send", *slow, "--bwlimit", "8").check_returncode()
    wait_until(lambda: net.events("planned"))
    fast = write(net.root / "fast", 20 * MIB)
    summit.run("send", fast, "--to", "archive").check_returncode()
    assert os.listdir(inbox) in ([".xfer", "fast"], ["fast", ".xfer"])

    net.stop("summit")
    (file,) = (summit.home / "jobs").glob("*.job")
    request = msgspec.msgpack.decode(file.read_bytes())
    assert request["job"].pop("rate") == 8192
    file.write_bytes(msgspec.msgpack.encode(request))
    net.start("summit")
    wait_until(lambda: not os.listdir(summit.home / "jobs"))
    assert sorted(os.listdir(inbox)) == [".xfer", "fast", "large"]


def test_a_job_that_the_first_release_stored_still_loads():
    flags = {"move": True, "checksum": False, "dry_run": False}
    job = {"paths": [b"/a"], "sinks": [], "into": b"", "algorithm": "xxh3", "timeout_s": 60.0}
    stored = {"type": "send", "job": job | flags, "targets": ["archive"], "wait": False}
    expected = SendRequest(SendJob(paths=(b"/a",), move=True), ("archive",), wait=False)
    assert wire.decode(wire.encode(stored), SendRequest) == expected
