"""Watched directories, and the running of a standing node."""

import os
import shutil
import signal
import socket
import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import pytest

from scenarios.nodes import describe
from tests.shims import environment_with
from tests.support import MIB, one_line, wait_until, write


@pytest.fixture
def hop(site):
    hop = site("single-hop")
    hop.edit("summit", 'settle = "1s"', 'settle = "0s"')
    return hop


def shipped(hop):
    return [event["path"] for event in hop.events("file") if event["kind"] != "directory"]


def sync_point(hop, name="marker"):
    """Once this has arrived, the node has looked at all that came before."""
    hop.put(f"summit/out/{name}")
    wait_until((hop.root / "archive/in" / name).exists)


@pytest.mark.parametrize("settle", ["0s", "1s"])
def test_a_file_waits_for_its_writer(hop, settle):
    hop.edit("summit", 'settle = "0s"', f'settle = "{settle}"')
    hop.start()
    with (hop.root / "summit/out/a").open("wb", buffering=0) as file:
        file.write(b"half")
        sync_point(hop)
        assert shipped(hop) == ["marker"]
        file.write(b" and half")
    hop.await_freed()
    assert hop.held("archive/in")["a"] == b"half and half" and shipped(hop) == ["marker", "a"]


def test_a_file_waits_until_it_has_settled(hop):
    quick = '[[watch]]\ndir = "quick"\nto = "archive"\nsettle = "0s"\n'
    hop.configure("summit", hop.texts["summit"].replace('"0s"', '"1h"') + quick)
    hop.put("summit/out/a")
    hop.start()
    hop.put("summit/quick/b")
    hop.await_files("archive/in", 1)
    assert shipped(hop) == ["b"]


@pytest.mark.parametrize("loses_index", [False, True])
def test_each_version_of_a_kept_file_ships_once_though_a_consumer_takes_it(hop, loses_index):
    hop.edit("summit", '"delete"', '"keep"')
    hop.start()
    hop.put("summit/out/a", b"first")
    wait_until(lambda: hop.events("released"))
    (hop.root / "archive/in/a").unlink()
    hop.stop("summit", signal.SIGKILL)
    if loses_index:
        shutil.rmtree(hop.root / "summit/index")
    os.link(hop.root / "summit/out/a", hop.root / "moves its ctime")
    hop.start("summit")
    sync_point(hop)
    status = (hop.root / "summit/out/a").stat()
    write(hop.root / "summit/out/a", b"other")
    os.utime(hop.root / "summit/out/a", ns=(0, status.st_mtime_ns))
    wait_until(lambda: hop.held("archive/in").get("a") == b"other")
    assert shipped(hop)[:3] == ["a", "marker", "a"] and len(hop.files("summit/out")) == 2


def test_a_growing_file_ships_what_it_holds_and_is_never_deleted(hop):
    hop.edit("summit", "after =", 'growing = ["*.log"]\nafter =')
    hop.start()
    with (hop.root / "summit/out/night.log").open("wb", buffering=0) as file:
        for content in (b"dusk\n", b"dusk\ndawn\n"):
            file.write(content[file.tell() :])
            wait_until(lambda content=content: hop.held("archive/in") == {"night.log": content})
    sync_point(hop)
    hop.await_files("summit/out", 1)
    assert list(hop.held("summit/out")) == ["night.log"]


def test_deleting_can_wait(hop):
    hop.edit("summit", '"delete"', '{ delete = "1h" }')
    hop.start()
    hop.put("summit/out/a")
    wait_until(lambda: hop.events("released"))
    (hop.root / "archive/in/a").unlink()
    hop.processes["summit"].send_signal(signal.SIGHUP)
    sync_point(hop)
    assert len(hop.files("summit/out")) == 2
    hop.edit("summit", '"1h"', '"1s"')
    hop.processes["summit"].send_signal(signal.SIGHUP)
    hop.await_freed()
    assert list(hop.held("archive/in")) == ["marker"]


@pytest.mark.parametrize("is_other_disk", [False, True])
def test_released_files_can_be_moved_and_overwrite_nothing(small_disk, hop, is_other_disk):
    sent = small_disk("sent", 10 * MIB) if is_other_disk else hop.root / "sent"
    hop.edit("summit", '"delete"', f'{{ move = "{sent}" }}')
    hop.start()
    for content in (b"first", b"second"):
        hop.put("summit/out/d/a", content)
        hop.await_freed()
    assert hop.held("sent") == {"d/a": b"first", "d/a.~1~": b"second"}


def test_a_file_belongs_to_the_deepest_watch_and_then_the_first_that_matches(site):
    site = site("two-sinks")
    watches = """[[watch]]\ndir = "out"\nto = "archive"\ninclude = ["*.fits"]
exclude = ["skip"]\nsettle = 0
[[watch]]\ndir = "out"\nto = "mirror"\nexclude = ["*.tmp", "logs/old"]\nsettle = 0
[[watch]]\ndir = "out/deep"\nto = "mirror"\nexclude = ["x.*"]\nsettle = 0"""
    site.configure("summit", site.texts["summit"].partition("[[watch]]")[0] + watches)
    for name in (
        "a.fits",
        "skip/b.fits",
        "c.txt",
        "d.tmp",
        "logs/old/e",
        "deep/f.fits",
        "deep/x.fits",
    ):
        site.put(f"summit/out/{name}")
    (site.root / "summit/out/empty").mkdir()
    site.start()
    site.await_files("mirror/in", 3)
    site.await_files("archive/in", 1)
    wait_until((site.root / "mirror/in/empty").is_dir)
    assert list(site.held("mirror/in")) == ["c.txt", "f.fits", "skip/b.fits"]
    assert sorted(shipped(site)) == ["a.fits", "c.txt", "f.fits", "skip/b.fits"]


@pytest.mark.parametrize("order", ["oldest", "newest"])
def test_a_backlog_goes_in_the_order_asked_for(hop, order):
    hop.edit("summit", "after =", f'order = "{order}"\nafter =')
    hop.edit("summit", '7001"', '7001"\nrate = "20M"')
    for name, age in (("b", 1), ("c", 3), ("a", 2)):
        hop.put(f"summit/out/{name}", 5 * MIB)
        os.utime(hop.root / "summit/out" / name, (0, 1000 - age))
    hop.start("summit")
    wait_until(lambda: len(hop.queued()) == 3)
    hop.start("archive")
    hop.await_freed()
    names = {event["shipment"]: event["path"] for event in hop.events("file")}
    arrived = "".join(names[event["shipment"]] for event in hop.events("received"))
    assert arrived == {"oldest": "cab", "newest": "bac"}[order]


@pytest.mark.parametrize("inbox", ["../summit/out", "link", "../summit/out/below"])
def test_f1_a_watch_on_the_inbox_that_it_sends_to_deletes_nothing(hop, inbox):
    (hop.root / "archive/link").symlink_to("../summit/out")
    hop.edit("archive", 'dir = "in"', f'dir = "{inbox}"')
    hop.start("archive")
    hop.put("summit/out/a")
    hop.start("summit")
    hop.await_said("summit", "the very inbox")
    wait_until(lambda: "the very inbox" in hop.nodes["summit"].run("log").stdout)
    assert hop.held("summit/out") == {"a": b"data"}


def test_f5_the_watched_directory_disappears(hop):
    out = hop.root / "summit/out"
    hop.put("summit/out/pending")
    hop.start("summit")
    wait_until(hop.queued)
    out.rename(hop.root / "away")
    hop.put("summit/out/on-the-stand-in")
    hop.await_said("summit", "is unavailable")
    hop.start("archive")
    hop.await_files("archive/in", 1)
    assert "unavailable" in hop.events("noted")[0]["text"]
    out.rename(hop.root / "stand-in")
    (hop.root / "away").rename(out)
    hop.await_freed()
    assert list(hop.held("archive/in")) == ["pending"] and hop.files("stand-in")


@pytest.mark.parametrize("restarts", [False, True])
def test_f5_the_inbox_disappears(hop, restarts):
    inbox = hop.root / "archive/in"
    hop.start()
    inbox.rename(hop.root / "away")
    inbox.mkdir()
    if restarts:
        hop.stop("archive")
        hop.start("archive")
    hop.put("summit/out/a")
    hop.await_said("summit", "mount it again")
    assert not os.listdir(inbox) and hop.files("summit/out")
    assert "mount it again" in hop.events("waiting", "archive")[0]["reason"]
    assert not hop.events("receipt", "archive")
    (hop.root / "away").rename(inbox)
    hop.await_freed()
    assert list(hop.held("archive/in")) == ["a"]


def test_f9_more_files_than_the_kernel_has_room_for_events(hop):
    hop.start()
    sync_point(hop)
    limit = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    names = [f"{n % 3}/{n}" if n % 2 else f"{n}.dat" for n in range(min(limit, 16384) + 2000)]
    hop.processes["summit"].send_signal(signal.SIGSTOP)
    for name in names:
        write(hop.root / "summit/out" / name)
    hop.processes["summit"].send_signal(signal.SIGCONT)
    wait_until(lambda: not any(files for *_, files in os.walk(hop.root / "summit/out")), 400)
    hop.await_freed()
    assert sorted(shipped(hop)) == sorted(hop.held("archive/in")) == sorted([*names, "marker"])


def test_a_node_that_wakes_does_not_wait_its_turn_behind_a_busy_machine(hop):
    hop.start()
    sync_point(hop)
    threads = map(int, os.listdir(f"/proc/{hop.processes['summit'].pid}/task"))
    assert set(map(os.sched_getscheduler, threads)) == {os.sched_getscheduler(0)}


def test_f10_a_directory_is_moved_in(hop):
    hop.start()
    for name in ("a", "b/c", "b/d/e"):
        write(hop.root / "tree" / name)
    (hop.root / "tree").rename(hop.root / "summit/out/tree")
    hop.await_freed()
    hop.put("summit/out/tree/b/d/late")
    hop.await_freed()
    assert (
        sorted(shipped(hop))
        == list(hop.held("archive/in"))
        == ["tree/a", "tree/b/c", "tree/b/d/e", "tree/b/d/late"]
    )


def test_f11_no_events_at_all(hop):
    shim = "from xfer.fs import linux\nlinux._inotify_init1 = linux._missing"
    hop.nodes["summit"]._options["env"] = environment_with(hop.root, shim)
    hop.edit("summit", 'settle = "0s"', "")
    os.mkfifo(hop.root / "summit/out/fifo")
    hop.start()
    hop.await_said("summit", "fifo")  # The first scan is over.

    def seconds_to_arrive(name):
        began = time.monotonic()
        sync_point(hop, name)
        return time.monotonic() - began

    # A scan every 10 s, and 5 s to settle. A busy machine may spoil a try.
    assert any(5 <= seconds_to_arrive(name) < 18 for name in "abc")


def test_f12_written_under_a_temporary_name(hop):
    hop.start()
    for content in (b"first", b"second"):
        draft = write(hop.root / "summit/out/a.dat.tmp", content)
        sync_point(hop, content.decode())
        draft.rename(draft.with_suffix(""))
        hop.await_freed()
        assert hop.held("archive/in")["a.dat"] == content
    assert shipped(hop) == ["first", "a.dat", "second", "a.dat"]


def test_f13_age_never_decides_what_has_been_handled(hop):
    def move_in_old(name):
        os.utime(write(hop.root / name), (0, 1e9))
        (hop.root / name).rename(hop.root / "summit/out" / name)

    hop.start()
    sync_point(hop)
    move_in_old("old")
    hop.await_freed()
    assert hop.stop("summit") == 0
    move_in_old("older")
    hop.start("summit")
    hop.await_freed()
    assert shipped(hop) == ["marker", "old", "older"]


def test_f20_a_refused_file_is_tried_ever_more_slowly_and_named_again_after_a_restart(hop):
    (obstacle := hop.root / "archive/in/a").mkdir(parents=True)
    hop.put("summit/out/a")
    hop.start()
    wait_until(lambda: hop.said("archive").count("refused a from") >= 3)
    wait_until(lambda: len(hop.events("refused")) >= 3)
    times = [datetime.fromisoformat(event["time"]) for event in hop.events("refused")]
    first, second = ((b - a).total_seconds() for a, b in pairwise(times[:3]))
    assert first > 1.5 and second > 3.5
    hop.stop("summit", signal.SIGKILL)
    hop.start("summit")
    wait_until(lambda: "Is a directory" in hop.said("summit").rpartition(" is running")[2])
    assert hop.held("summit/out") == {"a": b"data"}
    obstacle.rmdir()
    hop.await_freed()
    assert hop.held("archive/in") == {"a": b"data"}


def test_f26_a_watch_ships_symlinks_as_links(hop):
    outside = write(hop.root / "outside/keep").parent
    before = describe(outside)
    targets = {"f": f"{outside}/keep", "out": f"{outside}", "none": "nothing", "up": "."}
    hop.start()
    for name, target in targets.items():
        (hop.root / "summit/out" / name).symlink_to(target)
    hop.await_freed()
    assert {link.name: os.readlink(link) for link in hop.files("archive/in")} == targets
    assert describe(outside) == before and sorted(shipped(hop)) == sorted(targets)


def test_f27_a_watch_notices_hard_links_to_a_file_outside(hop):
    outside = write(hop.root / "outside", 100_000)
    before = describe(outside)
    hop.start()
    sync_point(hop)
    for name in "ab":
        (hop.root / "summit/out" / name).hardlink_to(outside)
    hop.await_freed()
    assert all(describe(hop.root / "archive/in" / name) == before for name in "ab")
    assert describe(outside) == before and outside.stat().st_nlink == 1


def test_f28_a_watch_names_a_pipe_or_a_socket_once_however_often_it_looks(hop, monkeypatch):
    monkeypatch.chdir(hop.root / "summit/out")
    os.mkfifo("fifo")
    with socket.socket(socket.AF_UNIX) as unix:
        unix.bind("socket")
    sent = {f"{number}": hop.put(f"summit/out/{number}", 100) for number in range(10)}
    hop.start()
    hop.await_files("summit/out", 2)
    assert hop.held("archive/in") == sent
    hop.processes["summit"].send_signal(signal.SIGHUP)  # For another scan.
    hop.await_said("summit", "reloaded")
    sync_point(hop)
    hop.await_files("summit/out", 2)
    assert sorted(os.listdir()) == ["fifo", "socket"]
    assert sorted(event["path"] for event in hop.events("skipped")) == ["fifo", "socket"]


def test_f29_f30_a_watch_takes_empty_things_and_waits_for_no_date(hop):
    hop.edit("summit", 'settle = "0s"', 'settle = "1s"')
    for seconds in (-31_536_000, 0, 283_996_800, 2_208_988_800, 4_417_977_600):
        os.utime(write(hop.root / f"summit/out/{seconds}", 0), (0, seconds))
    before = {file.name: describe(file) for file in hop.files("summit/out")}
    hop.start()
    hop.await_freed()
    assert {file.name: describe(file) for file in hop.files("archive/in")} == before
    (hop.root / "summit/out/hollow").mkdir()
    wait_until((hop.root / "archive/in/hollow").is_dir)


@pytest.mark.parametrize(("conflict", "held"), [("replace", b"ours"), ("refuse", b"theirs")])
def test_an_inbox_can_replace_or_refuse(hop, conflict, held):
    hop.edit("archive", 'dir = "in"', f'dir = "in"\nconflict = "{conflict}"')
    hop.put("archive/in/a", b"theirs")
    hop.put("summit/out/a", b"ours")
    hop.start()
    wait_until(lambda: hop.events("released"))
    assert hop.held("archive/in") == {"a": held}


def test_a_reload_takes_a_good_file_and_survives_a_bad_one(hop):
    hop.start()
    sound = hop.texts["summit"]
    hop.edit("summit", "settle", "setle")
    hop.processes["summit"].send_signal(signal.SIGHUP)
    hop.await_said("summit", "stays in force")
    assert "Did you mean `settle`?" in hop.said("summit")
    sync_point(hop)
    for name, text in (
        ("summit", sound.replace('"delete"', '"keep"')),
        ("archive", hop.texts["archive"]),
    ):
        hop.configure(name, text.replace("7001", "7002"))
        hop.processes[name].send_signal(signal.SIGHUP)
        hop.await_said(name, "reloaded")
    sync_point(hop, "kept")
    wait_until(lambda: len(hop.events("released")) == 2)
    assert "delete" not in hop.events("released")[1] and (hop.root / "summit/out/kept").exists()


def test_a_job_handed_over_with_no_wait_outlasts_a_restart(hop):
    summit, file = hop.nodes["summit"], write(hop.root / "a")
    arguments = ("send", file, "--to", "archive", "--move", "--no-wait")
    assert "needs a running node" in one_line(summit.run(*arguments), 2)
    hop.start("summit")
    assert summit.run(*arguments).returncode == 0
    assert "no sink called" in one_line(summit.run("send", file, "--to", "nobody"), 2)
    hop.stop("summit", signal.SIGKILL)
    hop.start()
    wait_until(lambda: not file.exists() and not hop.files("summit/jobs"))
    assert hop.held("archive/in") == {"a": b"data"}


def test_a_send_beside_a_running_node_takes_invitations_and_stops_with_ctrl_c(hop, net):
    hop.start("summit")
    summit, file, guest = hop.nodes["summit"], write(hop.root / "a"), net.receiver("guest")
    stuck = net.start(file, "--move", to="archive", node=summit)
    wait_until(lambda: hop.events("offered"))
    result = net.try_send(file, "--move", to=guest.invitation, node=summit)
    assert "another send" in one_line(result, 1) and (guest.inbox / "a").exists()
    stuck.send_signal(signal.SIGINT)
    assert "again resumes" in one_line(net.finish(stuck), 1)
    wait_until(lambda: hop.events("stalled"))
    net.send(file, "--move", to="guest", node=summit)
    assert not file.exists()


def test_a_reload_while_files_are_being_moved_deletes_none(hop):
    hop.edit("summit", '"delete"', '{ move = "sent" }')
    for number in range(6000):
        write(hop.root / f"summit/out/{number}")
    hop.start()
    hop.edit("summit", '{ move = "sent" }', '"keep"')
    wait_until((hop.root / "summit/sent").exists)
    hop.processes["summit"].send_signal(signal.SIGHUP)
    hop.await_files("archive/in", 6000)
    wait_until(
        lambda: len(hop.events("deleted")) == sum("delete" in e for e in hop.events("released"))
    )
    hop.stop("summit")
    assert len(hop.files("summit/out")) + len(hop.files("summit/sent")) == 6000


def test_a_move_that_fails_is_tried_again_without_delivering_again(hop):
    hop.edit("summit", '"delete"', '{ move = "sent" }')
    obstacle = write(hop.root / "summit/sent")
    hop.start()
    hop.put("summit/out/a")
    hop.await_files("archive/in", 1)
    (hop.root / "archive/in/a").unlink()
    hop.await_said("summit", "not deleted: cannot write in")
    obstacle.unlink()
    hop.await_files("summit/sent", 1)
    assert not hop.files("archive/in")


def test_a_delayed_deletion_outlasts_a_new_digest_and_a_crash_in_its_reading(hop):
    hop.edit("summit", '"delete"', '{ delete = "1h" }')
    hop.start()
    hop.put("summit/out/a", 20 * MIB)
    wait_until(lambda: hop.events("released"))
    (hop.root / "archive/in/a").unlink()
    hop.stop("summit")
    hop.edit("summit", '"1h" }', '"1s" }\ndigest = "sha256"')
    crash = "import os, time; os.preadv = lambda *_: (time.sleep(1), os._exit(9))"
    assert hop.nodes["summit"].run("run", env=environment_with(hop.root, crash)).returncode == 9
    hop.start("summit")
    hop.await_freed()
    assert not hop.files("archive/in") and not hop.events("changed")


def test_new_patterns_let_an_open_shipment_finish_but_delete_only_what_is_still_watched(site):
    site = site("two-sinks")
    site.start("summit", "base")
    for name in ("a", "b.mine"):
        site.put(f"summit/out/{name}")
    wait_until(
        lambda: (
            len(site.events("file")) == 2
            and len(site.events("sent")) == 2 * len(site.events("planned"))
        )
    )
    site.stop("summit")
    site.start("archive", "mirror")
    for sink in ("archive", "mirror"):
        site.await_files(f"{sink}/in", 2)
        (site.root / sink / "in/a").unlink()
    site.edit("summit", "after =", 'exclude = ["*.mine"]\nafter =')
    site.start("summit")
    site.await_files("summit/out", 1)
    assert list(site.held("summit/out")) == list(site.held("archive/in")) == ["b.mine"]


def test_a_watch_takes_a_disk_that_is_mounted_after_the_start(small_disk, hop):
    hop.start()
    sync_point(hop)
    hop.await_freed()
    write(small_disk("summit/out", MIB) / "a")
    wait_until((hop.root / "archive/in/a").exists)


def test_f27_deleting_one_hard_link_does_not_ship_another_twice(site):
    site = site("two-sinks")
    other = '[[watch]]\ndir = "other"\nto = "archive"\nsettle = "0s"\nafter = "delete"\n'
    site.configure("summit", site.texts["summit"] + other)
    site.put("summit/out/a")
    (site.root / "summit/other/b").hardlink_to(site.root / "summit/out/a")
    site.start("summit", "base")
    wait_until(lambda: len(site.events("file")) == 2)
    site.start("archive")
    site.await_files("summit/other", 0)
    site.processes["summit"].send_signal(signal.SIGHUP)  # For a scan.
    site.await_said("summit", "reloaded")
    sync_point(site)
    site.start("mirror")
    site.await_freed()
    assert sorted(shipped(site)) == ["a", "b", "marker"]


def test_f22_a_watch_takes_names_that_are_not_text(hop):
    hop.start()
    sync_point(hop)
    names = [os.fsdecode(name) for name in (b"caf\xe9", b"new\nline", b"dir\xe8/a")]
    for name in names:
        hop.put(f"summit/out/{name}")
    hop.await_freed()
    assert sorted(hop.held("archive/in")) == sorted([*names, "marker"])
    assert all(line.startswith("xfer: ") for line in hop.said("summit").splitlines())
