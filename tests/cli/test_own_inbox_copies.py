"""What a node delivers to itself shares no inode with the provider's file."""

import os

from tests.cli.test_notices import drop
from tests.cli.test_renames import MOVING, run_until_killed
from tests.support import MIB, write


def test_f34_a_provider_that_rewrites_its_file_does_not_change_the_inbox(site):
    net = site("none", summit=MOVING)
    out, inbox = net.root / "summit/out", net.root / "summit/in"
    files = {"small": b"checked", "large": os.urandom(9 * MIB)}
    drop(net, "PNM_1", files)
    run_until_killed(net, "released")  # The files show, and the originals still have their names.
    for name, content in files.items():
        with open(out / name, "r+b") as original:
            original.write(b"changed")
        assert (inbox / name).read_bytes() == content


def test_f34_reflinks_need_no_room_and_share_no_inode(site, mounts, tmp_path):
    disk = mounts.disk(tmp_path / "disk", 320 * MIB, "xfs")
    net = site("none", summit=MOVING.replace('dir = "', f'dir = "{disk}/'))
    original = write(disk / "out/large", 20 * MIB)
    content, inode, free = original.read_bytes(), original.stat().st_ino, os.statvfs(disk)
    with open(disk / "ballast", "wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, free.f_bavail * free.f_frsize - 10 * MIB)
    write(disk / "out/PNM_1", b"large\n")
    net.start()
    net.await_logged(" finished ")
    assert (disk / "in/large").read_bytes() == content and not original.exists()
    assert (disk / "in/large").stat().st_ino != inode
