"""An inbox on a file system that ignores case: a real exFAT, as on most carried disks."""

import os
import shutil
import subprocess

import pytest

from scenarios.disks import succeeds, unmount
from tests.programs import program
from tests.support import write


@pytest.fixture
def exfat(tmp_path):
    image, disk = write(tmp_path / "exfat.image", 0), tmp_path / "disk"
    os.truncate(image, 32 << 20)
    disk.mkdir()
    program("mount.exfat-fuse")
    subprocess.run([program("mkfs.exfat"), image], check=True, capture_output=True)
    if not succeeds("mount", "-t", "exfat-fuse", "-o", "loop", image, disk):
        pytest.skip("this user cannot mount a file system")
    yield disk
    unmount(disk)


@pytest.mark.parametrize("conflict", ["keep", "replace"])
@pytest.mark.parametrize("sends", [1, 2])
def test_f24_names_that_differ_only_in_case(exfat, site, conflict, sends):
    site = site("single-hop")
    site.edit("archive", 'dir = "in"', f'dir = "{exfat}/in"\nconflict = "{conflict}"')
    site.start("archive")

    def move(files):
        for name, content in files.items():
            write(site.root / "d" / name, content)
        return site.nodes["summit"].run("send", site.root / "d", "--to", "archive", "--move")

    first = {"Run.dat": b"first", "Prefix": b"short", "Night/a": b"first"}
    second = {"run.dat": b"other", "prefix": b"short no more", "night/a": b"other", "night/b": b"b"}
    if sends == 2:
        assert move(first).returncode == 0
    result = move(second if sends == 2 else first | second)
    assert site.held("disk/in/d") == first and site.held("d") == second
    assert result.returncode == 1
    refusals = {event["path"]: event["reason"] for event in site.events("refused")}
    for name in second:
        assert "ignores case" in refusals[f"d/{name}"] and f"d/{name}" in result.stderr

    # A new version under the very same name is still taken.
    shutil.rmtree(site.root / "d")
    assert move({"Night/a": b"newer"}).returncode == 0
    assert (exfat / "in/d/Night/a").read_bytes() == b"newer"


def test_f24_another_spelling_is_not_already_there_by_its_size_and_time(exfat, net):
    net.receiver("archive", exfat / "in")
    files = [write(net.root / name, name.encode()) for name in ("Run.dat", "run.dat")]
    net.send(files[0])
    there = (exfat / "in/Run.dat").stat()
    files[1].chmod(there.st_mode)
    os.utime(files[1], ns=(0, there.st_mtime_ns))
    result = net.try_send(files[1])
    assert result.returncode == 1 and "ignores case" in result.stderr
