import gzip
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scenarios.notices.story import ARCHIVE, SUMMIT, pdr
from tests.support import one_line, wait_until, write
from xfer.base.errors import BadConfig
from xfer.config import config_file

ALONE = """
name = "summit"

[[watch]]
dir = "out"
to = ["summit"]
notice = ["PNM_*", "*.PDR"]
settle = "0s"

[[inbox]]
dir = "in"
from = ["summit"]
"""


def drop(net, notice, files, text=None):
    for name, content in files.items():
        net.put(f"summit/out/{name}", content)
    net.put(f"summit/out/{notice}", (text or "".join(f"{name}\n" for name in files)).encode())


def drop_pdr(net, notice, files):
    drop(net, notice, files, pdr({name: len(content) for name, content in files.items()}))


def appears(net, path):
    wait_until((net.root / path).exists)
    return net.root / path


def held(net):
    (watch,) = json.loads(net.do("status", "--json"))["watches"]
    return {each["reason"]: each["amount"]["files"] for each in watch["held"]}


def test_the_whole_story_with_a_kill_at_each_step():
    command = [sys.executable, "-m", "scenarios.notices"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert "T4.mrg-gz" in result.stdout and "it is missing" in result.stdout
    assert "and none twice" in result.stdout


def test_a_node_takes_deliveries_into_its_own_inbox_and_remembers_their_names(site):
    net = site("none", summit='keep_log = "1d"\n' + ALONE)
    out = net.root / "summit/out"
    net.put("summit/out/stray", b"unlisted")
    drop(net, "PNM_1", {"a": b"1", "sub/b": b"2"})
    drop(net, "PNM_2", {"c": b"3"}, "c\na\n")  # Both are there at the start, and name one file.
    os.utime(out / "PNM_1", (1, 1))
    net.start()
    appears(net, "summit/in/PNM_1"), appears(net, "summit/out/PNM_2_duplicate")
    assert net.held("summit/in") == {"a": b"1", "sub/b": b"2", "PNM_1": b"a\nsub/b\n"}
    wait_until(lambda: held(net) == {"kept": 2, "unlisted": 2, "duplicate": 1, "answered": 1})
    assert "xfer shove" in net.nodes["summit"].run("status", "--check").stderr
    assert "for a good notice" in net.do("trace", "out/stray")

    for name, cause in [("PNM_1_done", "not a duplicate"), ("../xfer.toml", "in no watch")]:
        assert cause in one_line(net.nodes["summit"].run("shove", out / name), 1)
    (out / "c").unlink()
    assert "c: it is missing" in one_line(
        net.nodes["summit"].run("shove", out / "PNM_2_duplicate"), 1
    )

    def is_pruned():
        logs = (net.root / "summit/log").rglob("*.log")
        return not any(" announced " in file.read_text() for file in logs)

    net.edit("summit", 'keep_log = "1d"', 'keep_log = "1s"')  # Only now, since `trace` needed it.
    net.do("reload")
    wait_until(lambda: _despite_pruning(is_pruned))
    net.stop("summit", signal.SIGKILL)
    shutil.rmtree(net.root / "summit/index")
    net.start()
    drop(net, "PNM_2", {}, "sub/b\n")  # No rename may overwrite the first of that name.
    assert appears(net, "summit/out/PNM_2_duplicate.~1~").read_text() == "sub/b\n"
    assert (out / "PNM_2_duplicate").read_text() == "c\na\n"

    net.put("summit/out/a", b"changed, and so not what was received")
    net.edit("summit", 'settle = "0s"', 'settle = "0s"\nafter = "delete"')
    net.do("reload")
    wait_until(lambda: not (out / "sub/b").exists())
    assert {"a", "stray", "PNM_1_done"} <= net.held("summit/out").keys()
    assert net.held("summit/in")["a"] == b"1"


def _despite_pruning(condition):
    try:
        return condition()
    except FileNotFoundError:
        return False


def test_a_notice_waits_for_its_writer_and_its_files_and_obeys_the_operator(site):
    net = site("none", summit=ALONE.replace('settle = "0s"', 'settle = "0s"\nwait = "1h"'))
    out = net.root / "summit/out"
    net.start()
    with (out / "PNM_open").open("w") as unfinished:
        print("x", file=unfinished, flush=True)
        net.put("summit/out/x", b"x")
        drop(net, "PNM_late", {"early": b"1"}, "early\nlate\n")
        net.await_said("summit", "PNM_late_proc waits for 1 file")
        assert "to be judged" in net.do("trace", "out/PNM_late_proc")
        net.put("summit/out/late", b"2")
        appears(net, "summit/in/PNM_late")
        assert (out / "PNM_open").exists()
        net.put("summit/out/y", b"y")
        print("y", file=unfinished)
    assert appears(net, "summit/in/PNM_open").read_text() == "x\ny\n"
    assert net.held("summit/in")["y"] == b"y"

    net.do("pause", out)
    drop(net, "PNM_paused", {"p": b"1"})
    wait_until(lambda: held(net).get("unjudged") == 1)
    assert (out / "PNM_paused").exists()
    net.do("resume", out)
    appears(net, "summit/in/PNM_paused")

    write(net.root / "summit/in/taken/by a directory")
    drop(net, "PNM_refused", {"fellow": b"1", "taken": b"2"})
    net.await_said("summit", "summit refused it")
    net.do("cancel", "out/fellow")
    wait_until(lambda: held(net).get("cancelled") == 2)
    shutil.rmtree(net.root / "summit/in/taken")
    assert "fellow" not in net.held("summit/in")
    net.do("retry", "out/fellow")
    appears(net, "summit/in/PNM_refused")
    assert net.held("summit/in")["taken"] == b"2"


def test_a_plain_watch_delivers_to_its_own_node_and_through_its_stages(site):
    plain = ALONE.replace('notice = ["PNM_*", "*.PDR"]', 'after = "delete"')
    net = site("none", summit=plain + 'stages = ["gunzip"]')
    large = net.put("summit/out/large", 20 << 20)
    net.put("summit/out/a.gz", gzip.compress(b"unpacked"))
    net.start()
    net.await_freed()
    assert appears(net, "summit/in/a").read_bytes() == b"unpacked"
    assert net.held("summit/in")["large"] == large
    assert "signed a receipt" in net.do("trace", "out/large")
    net.do("audit", "summit")
    (net.root / "summit/in/large").unlink()
    assert "large" in net.nodes["summit"].run("audit", "summit").stdout


def test_a_shove_starts_the_stages_over_though_the_sink_holds_the_bytes(site):
    count = '[[inbox.stages]]\nname = "count"\nmatch = "a"\ncommand = ["sh", "-c", "echo >> runs"]'
    net = site("none", summit=ALONE + count)
    drop(net, "PNM_1", {"a": b"1"})
    net.start()
    runs = appears(net, "summit/runs")
    net.await_logged(" finished ")
    drop(net, "PNM_2", {}, "a\n")
    net.do("shove", appears(net, "summit/out/PNM_2_duplicate"))
    wait_until(lambda: runs.read_text() == "\n\n")
    assert "was told to shove" in net.do("trace", "PNM_2")


def test_success_is_told_only_when_no_sink_is_waited_for_and_a_changed_set_never_shows(site):
    mirror = ARCHIVE.replace("archive", "mirror").replace("7001", "7002")
    summit = SUMMIT.replace('["archive"]', '["archive", "mirror"]\nrelease = "archive"')
    summit += '[peers.mirror]\nkey = "KEY OF mirror"\naddress = "127.0.0.1:7002"\n'
    net = site("none", summit=summit, archive=ARCHIVE, mirror=mirror)
    out = net.root / "summit/out"
    net.start("summit")
    drop_pdr(net, "changed.PDR", {"kept": b"1", "changed": b"2"})
    drop(net, "PNM_1.txt", {"sum": b"3"}, f"{hashlib.md5(b'other').hexdigest()}  sum\n")
    drop_pdr(net, "good.PDR", {"good": b"4"})
    appears(net, "summit/out/PNM_1.txt_bad")
    appears(net, "summit/out/changed.PDR_done"), appears(net, "summit/out/good.PDR_done")
    net.stop("summit", signal.SIGKILL)
    net.put("summit/out/changed", b"X")
    (out / "good").chmod(0o640)  # Its bytes are still those that were checked.
    net.start("summit", "archive", "mirror")
    appears(net, "summit/out/changed.PDR_bad")
    assert "SUCCESSFUL" not in (out / "changed.PAN").read_text()
    net.await_said("summit", "changed: it has changed since its notice was accepted")
    assert "gave it up with the rest" in net.do("trace", "out/kept")
    assert "SUCCESSFUL" in appears(net, "summit/out/good.PAN").read_text()
    assert net.held("archive/in").keys() == net.held("mirror/in").keys() == {"good", "good.PDR"}

    net.stop("mirror")
    drop_pdr(net, "changed.PDR", {"kept": b"1", "changed": b"2"})  # No sink has had those names.
    appears(net, "archive/in/changed.PDR")
    wait_until(lambda: held(net).get("grace") == 2)
    assert "SUCCESSFUL" not in (out / "changed.PAN").read_text()
    net.do("retire", "--yes", "mirror")
    appears(net, "summit/out/changed.PAN.~1~")
    assert "SUCCESSFUL" in appears(net, "summit/out/changed.PAN").read_text()
    assert not (out / "kept").exists() and (out / "sum").exists()


def test_what_can_never_go_on_by_itself_is_named_and_a_read_only_directory_is_unpacked_in(site):
    summit = SUMMIT.replace('["archive"]', '["archive", "summit"]').replace('"delete"', '"keep"')
    summit = summit.replace('"*.PDR"', '"*/bagit.txt"')
    summit += '[[inbox]]\ndir = "in"\nfrom = ["summit"]\nstages = ["gunzip"]'
    net = site("none", summit=summit, archive=ARCHIVE)
    out, packed = net.root / "summit/out", gzip.compress(b"1")
    (net.root / "summit/in/sub").mkdir(0o555, parents=True)
    net.put("summit/out/bag/manifest-md5.txt")
    net.start("summit")
    net.await_said("summit", "its bag has no bagit.txt")
    net.do("retire", "--yes", "archive")
    drop(net, "PNM_1.txt", {"sub/a.gz": packed})
    net.await_logged(" finished ")
    assert appears(net, "summit/in/sub/a").read_bytes() == b"1"
    wait_until(lambda: (net.root / "summit/in/sub").stat().st_mode & 0o777 == 0o555)

    net.do("resume", "archive")
    net.edit("summit", '"keep"', '"delete"')
    net.do("reload")
    net.await_said("summit", "its set was completed without archive")
    assert (out / "sub/a.gz").exists()
    net.start("archive")
    drop(net, "PNM_1.txt", {}, "sub/a.gz\n")
    net.do("shove", appears(net, "summit/out/PNM_1.txt_duplicate"))
    wait_until(lambda: not (out / "sub/a.gz").exists())
    assert net.held("archive/in")["sub/a.gz"] == packed


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('dir = "in"', 'dir = "out/in"', "overlap"),
        ('[[inbox]]\ndir = "in"\nfrom = ["summit"]', "", "no [[inbox]]"),
        ("settle", 'growing = ["*"]\nsettle', "the notices say"),
        ("[[inbox]]", '[[watch]]\ndir = "out"\nto = ["summit"]\n[[inbox]]', "another watch"),
    ],
)
def test_a_watch_that_could_not_keep_its_promise_is_refused(tmp_path, old, new, cause):
    with pytest.raises(BadConfig) as raised:
        config_file.load(write(tmp_path / "xfer.toml", ALONE.replace(old, new).encode()))
    assert cause in str(raised.value)
