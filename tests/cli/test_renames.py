"""A notice's files go to the node's own inbox with no packets."""

import os
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from tests.cli.test_notices import ALONE, appears, drop, drop_pdr
from tests.support import wait_until, write

MOVING = ALONE.replace('settle = "0s"', 'settle = "0s"\nafter = "delete"')


def inodes(directory, names):
    return {name: (directory / name).stat().st_ino for name in names}


def run_until_killed(net, step):
    command = [sys.executable, "-m", "scenarios.notices.kill_at_step", step]
    command += ["--home", net.root / "summit", "run"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], timeout=90)
    assert result.returncode == -signal.SIGKILL


def test_each_file_gets_an_inode_of_its_own(site):
    count = '[[inbox.stages]]\nname = "links"\nmatch = "large"\n'
    count += 'command = ["sh", "-c", \'stat -c %h "$XFER_PATH" >> links\']'
    net = site("none", summit=MOVING + count)
    out, inbox = net.root / "summit/out", net.root / "summit/in"
    files = {"large": os.urandom(9 << 20), "sub/a": b"1", "empty": b"", "setuid": b"2"}
    files |= {"shared": os.urandom(9 << 20)}
    drop(net, "PNM_1", files)
    os.link(out / "shared", net.root / "elsewhere")
    (out / "setuid").chmod(0o4755)
    before = inodes(out, files)
    net.start()
    net.await_logged(" finished ")
    after = inodes(inbox, files)
    assert {name for name in files if before[name] == after[name]} == set()
    assert net.held("summit/in") == files | {"PNM_1": (inbox / "PNM_1").read_bytes()}
    assert (inbox / "setuid").stat().st_mode & 0o7777 == 0o755
    assert net.held("summit/out") == {"PNM_1_done": (inbox / "PNM_1").read_bytes()}
    assert not (inbox / "PNM_1").samefile(out / "PNM_1_done")
    links = appears(net, "summit/links")
    wait_until(links.read_text)
    assert links.read_text() == "1\n"

    write(inbox / "taken/by a directory")  # A refused set must rest before its next try.
    drop(net, "PNM_2", {"taken": b"3"})

    def refusals():
        lines = (
            x for log in net.root.glob("summit/log/**/*.log") for x in log.read_text().split("\n")
        )
        return sorted(
            datetime.fromisoformat(x.split()[0]) for x in lines if " summit refused " in x
        )

    wait_until(lambda: len(refusals()) >= 2)
    first, second, *_ = refusals()
    assert (second - first).total_seconds() > 1


def test_a_kill_loses_and_doubles_nothing_and_no_rewrite_reaches_the_inbox(site):
    net = site("none", summit=MOVING)
    out, files = net.root / "summit/out", {"a": b"1", "b": b"2"}
    drop_pdr(net, "good.PDR", files)
    for step in ("linked", "intended", "released", "deleting"):
        run_until_killed(net, step)
    net.start()
    assert "SUCCESSFUL" in appears(net, "summit/out/good.PAN").read_text()
    net.await_files("summit/out", 2)
    assert net.held("summit/in") == files | {"good.PDR": (out / "good.PDR_done").read_bytes()}

    net.stop("summit")
    drop_pdr(net, "overwritten.PDR", {"c": b"3"})
    run_until_killed(net, "intended")
    (out / "c").write_bytes(b"X")
    net.start()
    assert appears(net, "summit/in/c").read_bytes() == b"3"
    appears(net, "summit/out/overwritten.PAN")
    assert (out / "c").read_bytes() == b"X"


def test_neither_a_pause_nor_another_after_stops_a_delivery_that_has_begun(site):
    net = site("none", summit=MOVING)
    out, inbox = net.root / "summit/out", net.root / "summit/in"
    drop(net, "PNM_1", {"a": b"1"})
    run_until_killed(net, "intended")
    net.do("pause", out)
    net.configure("summit", ALONE)
    net.start()
    net.await_logged(" released ")
    wait_until(lambda: not (out / "a").exists(), 20)
    assert (inbox / "a").read_bytes() == b"1"
