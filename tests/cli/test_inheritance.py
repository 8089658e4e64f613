"""A delivered file gets what its directory hands down, and its attributes where it can."""

import ctypes
import gzip
import os
import subprocess

import pytest

from scenarios import disks
from tests.programs import program
from tests.support import MIB, as_ordinary_user, wait_until, write

GROUP = 4242
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to give away a directory")


def output(*command):
    program(command[0])
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def deliver(net, *options):
    """Send files into `project/` of the inbox, and return where they should be."""
    out, names = net.root / "out", ["small", "large", "new/a", "new/b"]
    for name in names:
        write(out / name, 9 * MIB if name == "large" else 10)
    (out / "link").symlink_to("small")
    net.send(*out.iterdir(), "--into", "project", "--timeout", "10s", *options)
    project = net.archive.inbox / "project"
    assert sorted(os.listdir(project)) == ["large", "link", "new", "small"]
    assert os.readlink(project / "link") == "small"
    for name in names:
        assert (project / name).read_bytes() == (out / name).read_bytes()
        assert (project / name).stat().st_mtime_ns == (out / name).stat().st_mtime_ns
        assert (project / name).stat().st_mode == (out / name).stat().st_mode
    return [project / name for name in names]


def without_chown():
    """As for an ordinary user, who can give a file only to a group of their own."""
    as_ordinary_user()
    assert ctypes.CDLL(None).prctl(24, 0, 0, 0, 0) == 0  # Drops CAP_CHOWN.


@needs_root
@pytest.mark.parametrize(
    ("confine", "options"), [(as_ordinary_user, ["--atomic"]), (without_chown, [])]
)
def test_f54_files_get_the_group_and_acl_of_their_directory(net, confine, options):
    project = net.receiver("archive", preexec_fn=confine).inbox / "project"
    project.mkdir()
    os.chown(project, -1, GROUP)
    project.chmod(0o2770)
    output("setfacl", "-m", "d:g:4343:rx", project)
    for file in deliver(net, *options):
        assert file.stat().st_gid == GROUP
        assert "group:4343:r-x" in output("getfacl", "-n", file)
    assert (project / "link").lstat().st_gid == GROUP
    assert (project / "new").stat().st_mode & 0o2000


@needs_root
def test_f54_an_unpacked_file_gets_the_group_of_its_directory(site):
    net = site("single-hop")
    net.edit("archive", 'dir = "in"', 'dir = "in"\nstages = ["gunzip"]')
    project = net.root / "archive/in/project"
    project.mkdir(parents=True)
    os.chown(project, -1, GROUP)
    project.chmod(0o2770)
    net.put("summit/out/project/a.gz", gzip.compress(b"data"))
    net.start()
    wait_until((project / "a").exists)
    assert (project / "a").stat().st_gid == GROUP


def test_f54_files_get_the_project_id_of_their_directory(net, mounts):
    disk = mounts.disk(net.root / "disk", 320 * MIB, "xfs")
    project = net.receiver("archive", disk / "in").inbox / "project"
    project.mkdir()
    output("xfs_io", "-c", "chproj 42", "-c", "chattr +P", project)
    for file in deliver(net):
        assert output("xfs_io", "-r", "-c", "lsproj", file).strip() == "projid = 42"


@pytest.mark.parametrize("options", [[], ["--atomic"]])
def test_f54_files_go_into_a_bind_mount(net, options):
    project, elsewhere = net.archive.inbox / "project", net.root / "elsewhere"
    project.mkdir()
    elsewhere.mkdir()
    if not disks.succeeds("mount", "--bind", elsewhere, project):
        pytest.skip("this user cannot mount a file system")
    try:
        deliver(net, *options)
        assert (elsewhere / "small").exists()
        (elsewhere / "taken").mkdir()
        refused = net.try_send(write(net.root / "taken"), "--into", "project", *options)
        assert refused.returncode == 1 and not (elsewhere / ".xfer").exists()
    finally:
        disks.unmount(project)


def test_f55_a_refusal_for_attributes_says_how_to_do_without(net, mounts):
    inbox = mounts.network(net.root / "mount", net.root / "server")
    net.receiver("archive", inbox)
    files = [write(net.root / "small"), write(net.root / "large", 9 * MIB)]
    for file in files:
        os.setxattr(file, "user.xdg.origin.url", b"https://example.org/")
    refused = net.try_send(*files)
    assert refused.returncode == 1 and not (inbox / "small").exists()
    assert 'attributes = "optional"' in refused.stderr
    assert ".xfer/attributes-optional" in refused.stderr
    (inbox / ".xfer/attributes-optional").touch()
    net.send(*files)
    assert all((inbox / file.name).read_bytes() == file.read_bytes() for file in files)


def test_f55_an_inbox_can_be_set_to_take_files_without_their_attributes(site, mounts, tmp_path):
    inbox = mounts.network(tmp_path / "mount", tmp_path / "server")
    net = site("single-hop")
    net.edit("archive", 'dir = "in"', f'dir = "{inbox}"\nattributes = "optional"')
    os.setxattr(write(net.root / "summit/out/a"), "user.xdg.origin.url", b"https://example.org/")
    net.start()
    wait_until((inbox / "a").exists)
    assert (inbox / "a").read_bytes() == b"data"


def test_a_set_with_a_large_sparse_file_goes_to_a_network_mount(net, mounts):
    inbox = mounts.network(net.root / "mount", net.root / "server")
    net.receiver("archive", inbox)
    sparse = write(net.root / "night/sparse", 5000)
    os.truncate(sparse, 40 * MIB)
    net.send("night", "--atomic", "--timeout", "10s")
    assert (inbox / "night/sparse").read_bytes() == sparse.read_bytes()
