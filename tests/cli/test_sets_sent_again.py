"""Atomic sets that have to be sent a second time."""

import mmap
import tempfile
from pathlib import Path

import pytest

from tests.cli.test_lagging_sinks import fan, obstruct  # noqa: F401
from tests.cli.test_unseen_writers import as_cameras
from tests.support import wait_until, write


@pytest.fixture
def tmpfs():
    """Its pages are never written back, so only the first store to a mapped one moves any time."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)


def test_a_write_that_moves_no_time_does_not_fail_every_later_set(net, tmpfs):
    original = as_cameras(write(tmpfs / "set/a", b"old"))
    arguments = (original.parent, "--move", "--atomic")
    with original.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:] = b"one"
        assert net.try_send(*arguments).returncode == 1
        mapping[:] = b"two"
    write(tmpfs / "set/b")
    for _ in range(2):  # The first may find the change, and a set is not tried again by itself.
        net.try_send(*arguments)
    assert (net.archive.inbox / "set/a").read_bytes() == b"two"


def test_a_notice_is_completed_after_a_sink_has_had_its_set_apart_from_the_others(fan):  # noqa: F811
    site = fan('notice = ["*.lst"]')
    obstruct(site, "a")
    site.put("summit/out/n.lst", b"f\n")
    site.start("summit", "a", "b")
    wait_until(lambda: site.events("refused"))
    (site.root / "a/in/f").rmdir()
    site.await_files("a/in", 2)
    site.start("c")
    wait_until(lambda: site.events("completed"))
    assert site.held("c/in") == site.held("a/in")
