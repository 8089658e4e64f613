"""Other programs' unfinished files are neither shipped nor deleted."""

import json
import os
import subprocess
from contextlib import contextmanager

from tests.programs import program
from tests.support import wait_until, write

LOCAL = """
name = "summit"

[[watch]]
dir = "out"
to = ["summit"]
settle = "0s"
after = "delete"

[[inbox]]
dir = "in"
from = ["summit"]
"""
UNFINISHED = """
    .~tmp~/a sub/.rsync-partial/b .c.fits.Gx81Qz d.fits.9f3ac01e.partial .syncthing.e.tmp .in.f.
    .pureftpd-upload.4d549482.15.529a.eba1ee30 g.crdownload h.filepart i._COPYING_ j j.aria2
    k.partial k.aspera-ckpt l l.lftp-pget-status job/_temporary/0/part-0 .__afs1F2E .m.txt.swp
    .nfs000000000012abcd00000001 .fuse_hidden0000000200000001 .smbdeleteAAA59fc4.4 .~lock.n.odt#
    .xfer-fetching-0123456789abcdef01234567
""".split()  # noqa: SIM905
DATA = """
    a.tmp b.part c.partial d.20240131.partial .env.sample .config.backup .log.202401 .nfsconfig
    .in.txt page.aspx model.swp _temporary/notes x.crdownload/inside .hidden notes~
    .venv.py311a/lib
""".split()  # noqa: SIM905


def held(site):
    (watch,) = json.loads(site.do("status", "--json"))["watches"]
    return {each["reason"]: each["amount"]["files"] for each in watch["held"]}


@contextmanager
def rsync_under_way(root, target):
    """It has staged the small files, and is slowly writing the large one."""
    files = {"a1": b"1", "a2": b"2", "large": os.urandom(1 << 20), "later/z": b"z"}
    for name, content in files.items():
        write(root / "provider" / name, content)
    flags = ["-a", "--delay-updates", "--bwlimit=300"]
    with subprocess.Popen([program("rsync"), *flags, f"{root}/provider/", target]) as rsync:
        wait_until((target / ".~tmp~/a2").exists)
        yield files
    assert rsync.returncode == 0


def test_f38_rsync_fills_a_deleting_watch_and_only_the_real_names_arrive(site):
    site = site("none", summit=LOCAL)
    site.start()
    with rsync_under_way(site.root, site.root / "summit/out") as files:
        pass
    site.await_files("summit/out", 0)
    assert site.held("summit/in") == files


def test_f38_a_watch_counts_unfinished_files_and_ships_them_only_if_told_to(site):
    site = site("none", summit=LOCAL)
    for name in UNFINISHED + DATA:
        write(site.root / "summit/out" / name)
    site.start()
    wait_until(lambda: not set(DATA) & site.held("summit/out").keys())
    assert sorted(site.held("summit/in")) == sorted(DATA)
    wait_until(lambda: held(site) == {"unfinished": len(UNFINISHED)})

    (site.root / "summit/out/j.aria2").unlink()
    site.edit("summit", "settle", "priority = 6\nsettle")
    site.do("reload")
    wait_until((site.root / "summit/in/j").exists)
    site.edit("summit", "settle", "skip_unfinished = false\nsettle")
    site.do("reload")
    site.await_files("summit/out", 0)
    assert site.held("summit/in").keys() == {*UNFINISHED, *DATA} - {"j.aria2"}


def test_f38_a_move_leaves_a_running_rsync_unharmed_and_says_so(net):
    write(net.root / "night/done")
    assert net.archive.invitation
    with rsync_under_way(net.root, net.root / "night") as files:
        result = net.try_send("--move", "night")
    assert result.returncode == 1 and "a1: it is an unfinished file of rsync" in result.stderr
    assert not (net.root / "night/done").exists()
    assert {name: (net.root / "night" / name).read_bytes() for name in files} == files
    assert not list(net.archive.inbox.glob("night/.*"))


def test_f38_a_move_leaves_unfinished_files_however_they_are_named(net):
    for name in UNFINISHED:
        write(net.root / "night" / name)
    write(net.root / "list", "\n".join(UNFINISHED).encode())
    for arguments in (["night/j", "night/g.crdownload"], ["night", "--files-from", "list"]):
        assert net.try_send("--move", *arguments).returncode == 1
        assert all((net.root / "night" / name).exists() for name in UNFINISHED)
    assert net.send("night")["files"] == len(UNFINISHED)


def test_f38_a_staged_notice_is_no_notice_and_a_listed_file_ships_whatever_its_name(site):
    site = site("none", summit=LOCAL.replace("settle", 'notice = "PNM_*"\nsettle'))
    staged = {".~tmp~/PNM_1": b"a\n", ".~tmp~/a": b"1", "PNM_2.filepart": b"b\n"}
    listed = {"x.filepart": b"x", "PNM_3": b"x.filepart\n"}
    for name, content in (staged | listed).items():
        write(site.root / "summit/out" / name, content)
    site.start()
    wait_until(lambda: not (site.root / "summit/out/x.filepart").exists())
    wait_until(
        lambda: site.held("summit/in") == listed or site.held("summit/in").keys() > {*listed}
    )
    assert site.held("summit/in") == listed
    assert staged.items() <= site.held("summit/out").items()
