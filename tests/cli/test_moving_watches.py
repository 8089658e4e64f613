"""A watched directory that changes under the node: a symlink is repointed, or a mount renewed."""

import time

import pytest

from scenarios import disks
from tests.support import wait_until, write


@pytest.fixture
def hop(site):
    hop = site("single-hop")
    hop.edit("summit", 'settle = "1s"', 'settle = "0s"')
    return hop


def point(hop, target):
    (hop.root / "summit" / target).mkdir(exist_ok=True)
    (hop.root / "summit/next").symlink_to(target)
    (hop.root / "summit/next").rename(hop.root / "summit/out")


@pytest.fixture
def nightly(hop):
    (hop.root / "summit/out").rmdir()
    point(hop, "night1")
    return hop


@pytest.mark.parametrize("is_running", [True, False])
def test_f51_a_watch_follows_its_link_and_finishes_the_old_directory(nightly, is_running):
    nightly.start("summit")
    nightly.put("summit/night1/a")
    nightly.await_logged(" planned ")
    with (nightly.root / "summit/night1/last").open("wb", buffering=0) as camera:
        camera.write(b"half")
        if not is_running:
            nightly.stop("summit")
        point(nightly, "night2")
        nightly.put("summit/night2/b")
        nightly.start("archive", *(() if is_running else ("summit",)))
        wait_until(lambda: nightly.held("archive/in").keys() == {"a", "b"}, 30)
        camera.write(b" and half")
    wait_until(lambda: not nightly.files("summit/night1") and not nightly.files("summit/night2"))
    assert nightly.held("archive/in")["last"] == b"half and half"

    assert "night2/b" in nightly.do("trace", "out") and "1 sound" in nightly.do(
        "audit", "archive", "out"
    )

    time.sleep(1.5)
    nightly.put("summit/night1/later")
    wait_until(lambda: not nightly.files("summit/night1"))
    nightly.edit("summit", "settle =", 'assume_closed_after = "1s"\nsettle =')
    nightly.do("reload")
    wait_until(lambda: "night1" not in nightly.do("status"), pause_s=0.3)
    assert len(nightly.events("file")) == 4


def test_a_paused_watch_stays_paused_when_its_link_is_repointed(nightly):
    nightly.start()
    nightly.do("pause", "out/")
    point(nightly, "night2")
    nightly.put("summit/night2/b")
    wait_until(lambda: "night2  " in nightly.do("status"), pause_s=0.3)
    assert not nightly.events("planned")
    nightly.do("resume", "out/")
    wait_until(lambda: not nightly.files("summit/night2"))
    assert nightly.held("archive/in") == {"b": b"data"}


def test_a_link_that_is_repointed_at_the_home_is_a_breach_and_ships_nothing(nightly):
    nightly.start()
    point(nightly, ".")
    wait_until(
        lambda: "the node's home" in nightly.nodes["summit"].run("status").stdout, pause_s=0.3
    )
    assert nightly.nodes["summit"].run("status", "--check").returncode == 1
    point(nightly, "night2")
    nightly.put("summit/night2/b")
    wait_until(lambda: not nightly.nodes["summit"].run("status", "--check").returncode, pause_s=0.3)
    wait_until(lambda: nightly.held("archive/in") == {"b": b"data"})


def test_f51_a_watch_below_a_mount_point_goes_on_after_a_remount(hop, mounts):
    mount, server = hop.root / "summit/mount", hop.root / "server"
    hop.edit("summit", 'dir = "out"', 'dir = "mount/out"')
    hop.edit("summit", '"delete"', '"keep"')
    write(mount / "out/stand-in")  # It shows only while the mount is gone.
    write(server / "out/a")
    mounts.network(mount, server)
    hop.start()
    hop.await_files("archive/in", 1)

    disks.unmount(mount)
    hop.do("retry")
    hop.await_said("summit", "is unavailable")
    mounts.network(hop.root / "other", hop.root / "other server")  # It takes the old device number.
    write(server / "out/b")
    mounts.network(mount, server)
    wait_until(lambda: len(hop.files("archive/in")) == 2, 30)
    assert sorted(event["path"] for event in hop.events("file")) == ["a", "b"]


def test_what_shows_under_a_lost_bind_mount_is_not_shipped(hop):
    out = write(hop.root / "summit/out/stand-in").parent
    if not disks.succeeds("mount", "--bind", write(hop.root / "real/a").parent, out):
        pytest.skip("this user cannot mount a file system")
    try:
        hop.start()
        hop.await_freed()
    finally:
        disks.unmount(out)
    hop.do("retry")
    hop.await_said("summit", "is unavailable")
    assert hop.held("archive/in") == {"a": b"data"} and (out / "stand-in").exists()
