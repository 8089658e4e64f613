"""File events follow no symlink, and keep up with the tree."""

import os
from pathlib import Path

import pytest

from tests.shims import environment_with
from tests.support import wait_until, write


@pytest.fixture
def hop(site):
    """After its first scan, the watch finds files only by their events."""
    hop = site("single-hop")
    code = "from xfer.origin.inputs.watch import watcher; watcher.RESCAN_S = 600"
    hop.nodes["summit"]._options["env"] = environment_with(hop.root, code)
    hop.edit("summit", '"1s"', '"0s"')
    hop.edit("summit", '"delete"', '"keep"')
    return hop


def inotify_watches(hop):
    count = 0
    for file in Path(f"/proc/{hop.processes['summit'].pid}/fdinfo").iterdir():
        try:
            count += file.read_text().count("inotify wd:")
        except FileNotFoundError:  # The node has closed that descriptor meanwhile.
            continue
    return count


def arrives(hop, top, name):
    hop.put(f"summit/{top}/{name}")
    wait_until((hop.root / "archive/in" / name).exists, seconds=30)


def test_f44_symlinks_ship_as_links_and_cost_no_watches(hop):
    out = hop.root / "summit/out"
    write(hop.root / "elsewhere/sub/file")
    (out / "d0").mkdir()
    (out / "d0/outside").symlink_to(hop.root / "elsewhere")
    for number in range(1, 30):
        (out / f"d{number}").mkdir()
        for name in "ab":
            (out / f"d{number}/{name}").symlink_to(f"../d{number - 1}")
    hop.start()
    wait_until(lambda: len(hop.files("archive/in")) == 59, seconds=30)
    (out / "late").symlink_to(hop.root / "elsewhere")
    arrives(hop, "out", "d29/file")
    assert inotify_watches(hop) == 31
    hop.do("priority", "9", "out/**/file")
    assert hop.stop("summit") == 0


def test_f44_events_come_under_any_name_and_follow_directories_that_move(hop):
    hop.edit("summit", '"out"', '".xferdata/out"')
    out = hop.root / "summit/.xferdata/out"
    hop.start()
    wait_until(lambda: inotify_watches(hop) == 1)
    for name in ("first", "a/b/.xfer-notes", os.fsdecode(b"a/b/\xe9")):
        arrives(hop, ".xferdata/out", name)
    (out / "a").rename(out / "moved")
    hop.await_files("archive/in/moved", 2)
    arrives(hop, ".xferdata/out", "moved/b/late")
    (out / "moved").rename(hop.root / "away")
    wait_until(lambda: inotify_watches(hop) == 1)
