"""Originals whose writers xfer cannot see: another user's, and another machine's."""

import json
import mmap
import os
import shutil
import subprocess
import time

import pytest

from scenarios import disks
from tests import clocks
from tests.programs import program
from tests.shims import environment_with
from tests.support import MIB, wait_until, write

CAMERA = 65534
DIE_WHILE_READING_AGAIN = """
    import os, sys, time
    if os.path.exists({flag!r}) and "run" in sys.orig_argv:
        from xfer.origin.ship.packing import LargeFilePacker
        make = LargeFilePacker.make
        def die_first(self, *arguments):
            if self.originals()[0].known_digest:
                time.sleep(1)  # The plan is logged meanwhile.
                os.unlink({flag!r})
                os.kill(os.getpid(), 9)
            return make(self, *arguments)
        LargeFilePacker.make = die_first
"""


def as_cameras(path):
    """The file then belongs to another user, about whose files the node may not ask."""
    if os.geteuid():
        pytest.skip("only root can give a file to another user")
    os.chown(path, CAMERA, CAMERA)
    return path


def names_in(directory):
    return sorted(path.name for path in directory.rglob("*") if path.is_file())


def consume(inbox):
    """Returns the names that were there."""
    taken = [path for path in inbox.rglob("*") if path.is_file() and ".xfer" not in path.parts]
    for path in taken:
        path.unlink()
    return sorted(path.name for path in taken)


@pytest.fixture
def hop(site):
    hop = site("single-hop")
    hop.edit("summit", 'settle = "1s"', 'settle = "0s"')
    return hop


def await_released(hop, count):
    wait_until(lambda: len(hop.events("deleted")) >= count, pause_s=0.2)


def test_f31_a_watch_keeps_another_users_open_file_and_ships_the_rest_of_it(hop):
    original, header, rest = hop.root / "summit/out/a.fits", b"h" * 2880, os.urandom(MIB)
    with as_cameras(write(original, header)).open("ab", buffering=0) as camera:
        hop.start()
        await_released(hop, 1)
        assert original.exists() and hop.held("archive/in") == {"a.fits": header}
        camera.write(rest)
    wait_until(lambda: hop.held("archive/in") == {"a.fits": header + rest})
    await_released(hop, 2)

    wait_until(lambda: "waiting out assume_closed_after" in hop.do("status"), pause_s=0.2)
    assert "cannot see writers" in hop.do("status") and not hop.do("status", "--check")
    assert "cannot see writers" in hop.nodes["summit"].run("check").stderr
    assert "cannot be seen" in hop.do("trace", "a.fits") and original.exists()

    hop.edit("summit", "settle =", 'assume_closed_after = "1s"\nsettle =')
    consume(hop.root / "archive/in")
    hop.stop("summit")
    time.sleep(1)
    hop.start("summit")
    hop.await_freed()
    assert not hop.held("archive/in")


def test_f31_a_watch_ships_what_another_user_stores_through_a_mapping(hop):
    original = as_cameras(write(hop.root / "summit/out/a", bytes(4096)))
    with original.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = 1  # Only this first store to the page would move the file's times.
        hop.start()
        await_released(hop, 1)
        mapped[1] = 2
    assert original.exists()
    wait_until(lambda: hop.held("archive/in")["a"].startswith(b"\1\2"))


def test_f31_a_move_keeps_a_fresh_file_and_a_later_one_frees_it_without_sending_it(net):
    night = net.root / "night"
    for name, size in {"a": 100, "big": 9 * MIB, "changing": 100}.items():
        as_cameras(write(night / name, size))
    write(night / "mine")

    first = net.try_send(night, "--move")
    assert first.returncode == 1 and names_in(night) == ["a", "big", "changing"]
    assert "belongs to another user" in first.stderr and "--assume-closed-after" in first.stderr
    assert consume(net.archive.inbox) == ["a", "big", "changing", "mine"]

    write(night / "changing", b"anew")
    shutil.rmtree(net.summit.home / "index")
    assert net.try_send(night, "--move").returncode == 1
    assert consume(net.archive.inbox) == ["changing"]

    time.sleep(1)
    report = net.send(night, "--move", "--assume-closed-after", "1s")
    assert report["deleted"] == 3 and not night.exists() and not consume(net.archive.inbox)


def test_f31_a_move_never_frees_a_file_whose_content_changes_while_its_times_do_not(
    net, small_disk
):
    original = as_cameras(write(small_disk("memory", "1m") / "a", bytes(4096)))
    with original.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = 1
        time.sleep(2)
        send, stores = net.start(original, "--move", "--assume-closed-after", "2s"), 0
        while send.poll() is None:
            stores += 1
            mapped[:8] = stores.to_bytes(8)
            time.sleep(0.1)
        assert net.finish(send).returncode == 1 and original.exists()
        last = mapped[:]
    wait_until(
        lambda: not net.try_send(original, "--move", "--assume-closed-after", "1s").returncode
    )
    assert (net.archive.inbox / "a").read_bytes() == last and not original.exists()


def test_f31_a_restart_does_not_extend_a_receipt_to_content_that_was_stored_since(hop, small_disk):
    original = as_cameras(write(small_disk("summit/out", "20m") / "a", 9 * MIB))
    shim = DIE_WHILE_READING_AGAIN.format(flag=str(write(hop.root / "flag")))
    hop.nodes["summit"]._options["env"] = environment_with(hop.root, shim)
    hop.edit("summit", "settle =", 'assume_closed_after = "1s"\nsettle =')
    with original.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = 1
        hop.start()
        hop.processes["summit"].wait(60)
        mapped[:5] = b"later"
    hop.start("summit")
    hop.await_freed()
    assert hop.held("archive/in")["a"].startswith(b"later")


def test_f32_a_lease_on_a_network_mount_proves_nothing(net, mounts):
    mount = mounts.network(net.root / "mount", net.root / "server")
    with (net.root / "server/log").open("wb", buffering=0) as other_client:
        other_client.write(b"line 1\n")
        result = net.try_send(mount / "log", "--move")
        assert (net.root / "server/log").exists()
        assert result.returncode == 1 and "FUSE" in result.stderr
        other_client.write(b"line 2\n")
    time.sleep(1.1)  # For the mount's cache of attributes, too.
    net.send(mount / "log", "--move", "--assume-closed-after", "1s")
    assert (net.archive.inbox / "log").read_bytes() == b"line 1\nline 2\n"
    wait_until(lambda: not os.listdir(net.root / "server"))


def test_receipts_stand_only_for_the_same_place_at_the_same_sinks(net):
    original = as_cameras(write(net.root / "a"))
    assert net.try_send(original, "--move").returncode == 1
    assert consume(net.archive.inbox) == ["a"]

    mirror = net.receiver("mirror")
    assert net.try_send(original, "--move", "--to", mirror.invitation).returncode == 1
    assert (consume(net.archive.inbox), consume(mirror.inbox)) == ([], ["a"])

    assert net.try_send(original, "--move", "--into", "other").returncode == 1
    assert consume(net.archive.inbox / "other") == ["a"]

    net.archive.kill()
    net.archive.inbox = net.root / "another inbox"
    net.archive.start()
    net.send(original, "--move", "--into", "other", "--assume-closed-after", "0s")
    assert consume(net.archive.inbox) == ["a"] and not original.exists()


def test_a_restored_sinks_receipts_do_not_stand(net):
    archive, original = net.archive, as_cameras(write(net.root / "a"))
    net.send(write(net.root / "first"))
    archive.kill()
    for directory in (archive.node.home, archive.inbox):
        subprocess.run(["cp", "-a", directory, f"{directory}.backup"], check=True)
    archive.start()
    assert net.try_send(original, "--move").returncode == 1
    archive.kill()
    for directory in (archive.node.home, archive.inbox):
        shutil.rmtree(directory)
        os.rename(f"{directory}.backup", directory)
    archive.start()

    wait_until(
        lambda: not net.try_send(original, "--move", "--assume-closed-after", "0s").returncode
    )
    assert (archive.inbox / "a").read_bytes() == b"data" and not original.exists()


def test_an_atomic_move_is_not_delivered_again_while_it_waits(net):
    night = net.root / "night"
    for name in "ab":
        as_cameras(write(night / "deep" / name))
    assert net.try_send(night, "--move", "--atomic").returncode == 1
    assert consume(net.archive.inbox) == ["a", "b"]
    time.sleep(1)
    net.send(night, "--move", "--atomic", "--assume-closed-after", "1s")
    assert not night.exists() and not consume(net.archive.inbox)


def test_a_clock_that_jumps_does_not_shorten_the_day(net, tmp_path, monkeypatch):
    clocks.install(tmp_path / "python", monkeypatch)
    seen, unseen = (as_cameras(write(net.root / name)) for name in ("seen", "unseen"))
    assert net.try_send(seen, "--move").returncode == 1
    clocks.shift(net.summit, 3)
    assert net.try_send(seen, unseen, "--move").returncode == 1
    assert seen.exists() and unseen.exists()


def test_only_a_file_whose_mtime_and_ctime_are_both_a_day_old_is_freed_at_once(net):
    image, disk = net.root / "image", net.root / "disk"
    old = time.strftime("%Y%m%d%H%M%S", time.gmtime(time.time() - clocks.DAY_S - 60))
    stamps = {"old": ("mtime", "ctime"), "copied": ("mtime",), "dated": ("ctime",)}
    for name in stamps:
        as_cameras(write(net.root / "files/night" / name))
    script = "".join(f"sif night/{n} {each} {old}\n" for n in stamps for each in stamps[n])
    subprocess.run([program("mkfs.ext4"), "-q", "-d", net.root / "files", image, "8M"], check=True)
    subprocess.run(
        [program("debugfs"), "-w", "-f", "-", image], input=script, text=True, check=True
    )
    disk.mkdir()
    if not disks.succeeds("mount", "-o", "loop", image, disk):
        pytest.skip("this user cannot mount a file system")
    try:
        dry = json.loads(net.try_send(disk / "night", "--move", "-n", "--json").stdout)
        assert net.try_send(disk / "night", "--move").returncode == 1
        assert names_in(disk / "night") == ["copied", "dated"] and dry["deleted"] == 1
    finally:
        disks.unmount(disk)


def test_a_notice_is_evidence_that_its_files_are_finished(hop):
    hop.edit("summit", 'exclude = ["*.tmp"]', 'notice = "*.md5"')
    original = as_cameras(write(hop.root / "summit/out/a"))
    write(hop.root / "summit/out/list.md5", b"8d777f385d3dfec8815d20f7496026dc  a\n")
    hop.start()
    wait_until(lambda: not original.exists())
    assert hop.held("archive/in")["a"] == b"data"


def test_a_waiting_original_is_not_deleted_while_the_sink_has_a_damaged_copy(net):
    original = as_cameras(write(net.root / "a", b"precious"))
    assert net.try_send(original, "--move").returncode == 1
    write(net.archive.inbox / "a", b"prec")
    net.send(original, "--move", "--assume-closed-after", "0s")
    assert (net.archive.inbox / "a").read_bytes() == b"precious" and not original.exists()


def test_a_watch_sends_again_what_an_audit_found_missing_before_it_deletes_it(hop):
    hop.edit("summit", '"delete"', '{ delete = "1d" }')
    hop.put("summit/out/a")
    hop.start()
    hop.await_logged(" released ")
    (hop.root / "archive/in/a").unlink()
    assert hop.nodes["summit"].run("audit", "archive").returncode == 1
    hop.edit("summit", '{ delete = "1d" }', '"delete"')
    hop.do("reload")
    hop.await_freed()
    assert hop.held("archive/in") == {"a": b"data"}


def test_an_atomic_move_delivers_only_what_is_new_since_the_last(net):
    for name in "abc":
        as_cameras(write(net.root / "night" / name))
        assert net.try_send("night", "--move", "--atomic").returncode == 1
        assert consume(net.archive.inbox) == [name]
    write(net.root / "night/d")
    net.send("night", "--move", "--atomic", "--assume-closed-after", "0s")
    assert consume(net.archive.inbox) == ["d"] and not (net.root / "night").exists()


def test_a_touch_does_not_restart_the_wait(net):
    original = as_cameras(write(net.root / "a"))
    assert net.try_send(original, "--move").returncode == 1
    time.sleep(2)
    os.link(original, net.root / "snapshot")
    net.send(original, "--move", "--assume-closed-after", "2s")
    assert not original.exists()


def test_a_move_names_only_some_waiting_files_and_promises_nothing_of_undeletable_ones(net):
    for number in range(30):
        as_cameras(write(net.root / "night" / str(number)))
    as_cameras(write(net.root / "night/own/fixed")).parent.chmod(0o555)
    lines = net.try_send("night", "--move").stderr.splitlines()
    assert sum("a writer may still have it open" in line for line in lines) == 20
    assert sum("10 more files" in line for line in lines) == 1
    assert sum("own/fixed: delivered, but not deleted: Permission" in line for line in lines) == 1


def test_a_move_leaves_the_directory_that_a_camera_has_just_made(net):
    (net.root / "out/tonight").mkdir(parents=True)
    as_cameras(net.root / "out/tonight")
    as_cameras(write(net.root / "out/yesterday/a").parent).chmod(0o777)
    would = net.send("out/.", "--move", "--dry-run")["would"]
    assert "tonight/: send to archive" in would and "yesterday/: send to archive; delete" in would
    net.send("out/.", "--move")
    assert os.listdir(net.root / "out") == ["tonight"]


def test_a_move_has_its_sink_mend_the_log_that_says_what_waits(net):
    as_cameras(write(net.root / "out/a"))
    assert json.loads(net.try_send("out", "--move", "--json").stdout)["deferred"] == 1
    net.try_send("out", "--move")
    assert consume(net.archive.inbox) == ["a"]
    os.truncate(max(net.summit.home.glob("log/summit+archive/summit/*.log")), 300)
    write(net.root / "out/b")
    result = net.try_send("out", "--move", "--json")
    assert json.loads(result.stdout)["deleted"] == 1, result.stderr
    assert consume(net.archive.inbox) == ["b"]
