"""Stages at a sink behind relays."""

import gzip
import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import xxhash

from scenarios.nodes import Node
from tests.support import MIB, one_line, wait_until, write

SCRIPT = """#!/bin/sh
echo "$1 $XFER_DIGEST" >> ran
case "$1" in
*slow*) [ -e go ] || { sleep 600 & echo $! > child; wait; } ;;
*bad*) [ -e mended ] || { printf 'no\\n\\033[31mgood' >&2; exit 3; } ;;
esac
"""
VERIFY = """
[[inbox.stages]]
name = "verify"
command = ["./verify", "{path}"]
match = ["*.fits", "*.mrg"]
retries = 1
backoff = "10ms"
parallel = 2
"""
STAGES = '\n[[inbox.stages]]\nname = "gunzip"\n' + VERIFY


def is_alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def logged(home):
    text = ""
    for file in home.glob("log/*/*/*.log"):
        with suppress(FileNotFoundError):  # The node may be pruning it.
            text += file.read_text()
    return text


def test_files_pass_their_stages_once_through_kills_reloads_and_pruning(site):
    net = site("relay-chain")
    home, inbox = net.root / "archive", net.root / "archive/in"
    write(home / "verify", SCRIPT.encode(), 0o755)

    def stages(*arguments):
        return net.do("stages", *arguments, at="archive")

    def table():
        return {entry["path"]: entry for entry in json.loads(stages("--json"))}

    def letters():
        return {path: entry["letters"] for path, entry in table().items()}

    def await_logged(text, times=1, at="archive"):
        wait_until(lambda: logged(net.root / at).count(text) >= times)

    def ran():
        lines = (home / "ran").read_text().splitlines()
        return sorted(line.rsplit(" ", 1)[0].removeprefix(f"{inbox}/") for line in lines)

    net.start()
    net.put("summit/out/past.fits")
    net.await_files("archive/in", 1)
    assert not list(home.glob("index/stages*"))
    net.configure("archive", net.texts["archive"] + STAGES)
    net.do("reload", at="archive")

    odd = "-rf {origin} $(x).fits"
    packed = net.put("summit/out/T1.mrg-gz", gzip.compress(b"one"))
    net.put("summit/out/cut.fits.gz", packed[:-4])
    for name in ("bad.fits", "slow.fits", "note.txt", odd):
        net.put(f"summit/out/{name}")
    net.await_freed()  # Although a stage hangs.
    await_logged("stage=verify status=complete", 3)
    await_logged("status=error", 2, at="summit")
    wait_until(lambda: (home / "child").exists() and (home / "child").read_text())
    expected = {"T1.mrg-gz": "cc", "note.txt": "cc", odd: "cc", "cut.fits.gz": "e_"}
    expected |= {"bad.fits": "ce", "slow.fits": "cp"}
    assert letters() == expected
    assert (inbox / "T1.mrg").read_bytes() == b"one" and (inbox / "T1.mrg-gz").exists()
    assert ran() == sorted(["T1.mrg", "bad.fits", "bad.fits", "slow.fits", odd])
    assert r"bad.fits  (exit status 3: no\n\x1b[31mgood)" in stages("--status", "error")
    (story,) = json.loads(net.do("trace", "bad.fits", "--json"))
    assert story["stages"][0]["stages"] == {"gunzip": "complete", "verify": "error"}
    assert [wait["kind"] for wait in story["waits"]] == ["stage"]
    wait_until(lambda: "verify has failed on 1 file" in net.do("status", at="archive"))
    check = net.nodes["archive"].run("status", "--check")
    assert check.returncode == 1 and "gunzip has failed" in check.stdout + check.stderr

    # The node's death ends the command's children. A stopped node can be asked and steered.
    net.stop("archive", signal.SIGKILL)
    wait_until(lambda: not is_alive(int((home / "child").read_text())))
    shutil.rmtree(home / "index")
    assert stages("--hold", "slow.fits") == "held 1 file\n"
    expected["slow.fits"] = "ch"

    # The log of all this is pruned while it is unfinished.
    for file in home.glob("log/*/*/*.log"):
        os.utime(file, (0, 0))
    (home / "index/pruned").unlink(missing_ok=True)
    net.start("archive")
    wait_until(lambda: " entered " not in logged(home))
    net.stop("archive", signal.SIGKILL)
    shutil.rmtree(home / "index")
    assert letters() == expected
    write(home / "go"), write(home / "mended")
    net.start("archive")
    stages("--release")
    stages("--retry", "--stage", "verify")
    net.put("summit/out/cut.fits.gz", packed)
    net.put("summit/out/T1.mrg-gz", gzip.compress(b"two"))
    net.put(f"summit/out/{odd}")  # The same bytes again.
    await_logged("stage=verify status=complete", 4)
    net.await_freed()
    assert letters() == dict.fromkeys(expected, "cc")
    assert [(inbox / n).read_bytes() for n in ("T1.mrg", "T1.mrg.~1~")] == [b"two", b"one"]
    assert ran() == sorted([odd, "cut.fits", *["T1.mrg", "slow.fits"] * 2, *["bad.fits"] * 3])

    # A set is ready when its files are. A stage that is taken out makes nothing ready.
    (home / "mended").unlink()
    large = write(net.root / "summit/set/large.fits", 9 * MIB).read_bytes()
    write(net.root / "summit/set/bad.fits")
    net.do("send", "set", "--atomic", "--to", "archive")
    await_logged("path=set/bad.fits stage=verify status=error")
    await_logged("path=set/large.fits stage=verify status=complete")
    entry = table()["set/large.fits"]
    assert (entry["ready"], entry["set_ready"]) == (True, False)
    assert entry["digest"] == f"xxh3:{xxhash.xxh3_128_hexdigest(large)}"
    assert net.nodes["archive"].run("stages", "--check", "large.fits").returncode == 1
    net.edit("archive", VERIFY, "")
    net.do("reload", at="archive")
    stages("--retry")
    await_logged("no longer has this stage")
    stages("--skip", "--stage", "verify")
    ready = sorted(stages("--ready", "set").splitlines())
    assert ready == [f"{inbox}/set/{n}.fits" for n in ("bad", "large")]


def test_a_notice_to_the_node_itself_is_unzipped_and_again_only_when_shoved(site):
    text = """name = "summit"
[[watch]]
dir = "out"
to = "summit"
notice = "PNM_*.txt"
settle = "0s"
after = "delete"
[[inbox]]
dir = "in"
from = "summit"
stages = ["gunzip", { command = ["sh", "-c", "cat in/T1.mrg >> seen"], match = "PNM_*" }]
"""
    net = site("single-hop", summit=text)
    home, packed = net.root / "summit", gzip.compress(b"x")

    def deliver(notice, ending):
        net.put("summit/out/T1.mrg-gz", packed)
        net.put(f"summit/out/{notice}", b"T1.mrg-gz\n")
        wait_until((home / "out" / f"{notice}{ending}").exists)

    net.start("summit")
    deliver("PNM_1.txt", "_done")
    net.await_logged("path=PNM_1.txt stage=sh status=complete")
    net.do("stages", "--check", "T1.mrg", "PNM_1.txt")
    assert "T2" in one_line(net.nodes["summit"].run("stages", "--check", "T1.mrg", "T2"), 1)
    wait_until(lambda: not (home / "out/T1.mrg-gz").exists())
    (home / "in/T1.mrg").unlink()
    deliver("PNM_2.txt", "_duplicate")
    net.do("shove", "out/PNM_2.txt_duplicate")
    net.await_logged("path=PNM_2.txt stage=sh status=complete")
    assert (home / "seen").read_bytes() == b"xx"
    (story,) = json.loads(net.do("trace", "T1.mrg-gz", "--json"))
    assert story["state"].endswith("ready at summit")


def test_check_names_mistakes_in_stages_and_in_the_settings_of_built_in_ones(net):
    node = net.node("archive")
    head = 'name = "archive"\n[[inbox]]\ndir = "in"\nfrom = "archive"\n[[inbox.stages]]\n'
    for text, said in {
        'name = "gunzp"': "Did you mean `gunzip`?",
        'name = "gunzip"\nlimt = "1G"': "limt: unknown key. Did you mean `limit`?",
        'command = "gzip -t"': "line 6, [[inbox.stages]], command: it is run without a shell",
        'command = ["sh", "-c", "gzip {path}"]': "a file's name could be run as code",
        'command = ["{path}"]': "the program cannot be a placeholder",
    }.items():
        write(net.root / "archive.home/xfer.toml", (head + text).encode())
        assert said in one_line(node.run("check"), 2)


def test_only_one_mode_may_be_given(tmp_path):
    result = Node(tmp_path / "home").run("stages", "--ready", "--hold")
    assert "give only one of --ready, --check" in one_line(result, 2)
