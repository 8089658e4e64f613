"""The main job, through the installed command."""

import hashlib
import json
import os
import pty
import re
import shutil
import signal
from contextlib import suppress

import pytest
import xxhash

from scenarios.nodes import describe
from scenarios.proxy import UP
from tests.shims import environment_with
from tests.support import MIB, wait_until, write


@pytest.fixture
def night(tmp_path):
    root = tmp_path / "night"
    shutil.copytree(os.path.dirname(json.__file__), root / "json")
    for number in range(300):
        write(root / f"frames/{number % 7}/{number}.fits", number * 10)
    write(root / "large", 20 * MIB + 1, 0o640)
    write(root / "exactly one packet", 8 * MIB)
    write(root / "private/script", b"#!/bin/sh\n", 0o700).parent.chmod(0o700)
    (root / "empty").mkdir()
    return root


def sent(report, sink="archive"):
    return report["sinks"][sink]["sent_files"]


def test_a_tree_arrives_identical_and_a_second_run_sends_no_payload(net, night):
    before, (proxy, invitation) = describe(night), net.proxy()
    net.send(night, to=invitation)
    assert describe(net.archive.inbox / "night") == describe(night) == before
    first = proxy.passed[UP]
    again = net.send(night, to="archive")
    assert sent(again) == 0 and again["sinks"]["archive"]["already_there"] == again["files"]
    assert proxy.passed[UP] - first < 100_000
    assert not list(net.archive.inbox.glob(".xfer/*/*"))


@pytest.mark.parametrize("was_sent", [False, True])
def test_move_deletes_the_originals_and_sends_only_what_is_lacking(net, night, was_sent):
    before = describe(night)
    if was_sent:
        net.send(night)
    report = net.send(night, "--move")
    assert describe(net.archive.inbox / "night") == before and not night.exists()
    assert report["deleted"] == report["files"]
    assert (report["sinks"]["archive"]["wire_bytes"] < MIB) == was_sent


def spoil(file, at=0):
    """Other bytes, under the same size and mtime."""
    status = file.stat()
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(b"spoilt")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("option", ["--move", "--checksum"])
def test_bytes_are_compared_before_deleting_or_when_asked(net, night, option):
    before, copy = describe(night), net.archive.inbox / "night"
    net.send(night)
    spoil(copy / "large", 17 * MIB)
    spoil(copy / "frames/1/8.fits")
    assert sent(net.send(night)) == 0
    assert sent(net.send(night, option)) == 2
    assert describe(copy).items() > before.items()


def test_what_a_consumer_took_is_sent_again_on_request(net, night):
    net.send(night)
    (net.archive.inbox / "night/frames/1/8.fits").unlink()
    assert sent(net.send(night)) == 1
    assert describe(net.archive.inbox / "night") == describe(night)


def test_a_new_mode_or_mtime_is_carried_without_payload(net, night):
    net.send(night)
    (night / "large").chmod(0o600)
    os.utime(night / "exactly one packet", (5, 5))
    assert net.send(night)["sinks"]["archive"]["wire_bytes"] < MIB
    assert describe(net.archive.inbox / "night") == describe(night)


@pytest.mark.parametrize(
    ("argument", "into", "arrives", "stays"),
    [
        ("d", "", "d/a", False),
        ("d/", "./x//y/", "x/y/d/a", False),
        ("d/a", "x", "x/a", True),
        ("d/.", "", "a", True),
        ("link/", "", "link/a", True),
    ],
)
def test_paths_are_named_as_cp_would(net, tmp_path, argument, into, arrives, stays):
    write(tmp_path / "d/a")
    (tmp_path / "link").symlink_to("d")
    net.send(argument, "--into", into, "--move")
    assert (net.archive.inbox / arrives).read_bytes() == b"data"
    assert not (tmp_path / "d/a").exists() and (tmp_path / "d").exists() == stays


def test_a_dry_run_lists_and_changes_nothing(net, tmp_path):
    net.send(write(tmp_path / "d/old").parent)
    write(tmp_path / "d/new")
    before = describe(tmp_path / "d"), describe(net.archive.inbox)
    assert net.try_send("d", "--dry-run").stdout.splitlines() == [
        "d/new: send to archive",
        "d/: send to archive",
        "would send 1 file (4 B) to archive, 1 already there",
    ]
    assert "d/old: already at archive; delete" in net.try_send("d", "-n", "--move").stdout
    assert (describe(tmp_path / "d"), describe(net.archive.inbox)) == before


@pytest.mark.parametrize(
    ("name", "oracle"), [("xxh3", xxhash.xxh128), ("SHA-256", hashlib.sha256), ("md5", hashlib.md5)]
)
def test_the_log_has_each_whole_files_digest(net, tmp_path, name, oracle):
    files = [write(tmp_path / "small"), write(tmp_path / "large", 9 * MIB)]
    net.send(*files, "--digest", name)
    logged = {event["path"]: event["digest"] for event in net.events("file")}
    assert logged == {file.name: oracle(file.read_bytes()).hexdigest() for file in files}


def test_holes_attributes_and_modes_are_carried_but_not_setuid(net, tmp_path):
    for name, size in (("small", MIB), ("large", 200 * MIB)):
        with write(tmp_path / "d" / name, b"start").open("r+b") as file:
            file.seek(size // 2)
            file.write(b"middle")
            file.truncate(size)
        os.setxattr(tmp_path / "d" / name, "user.night", b"\xff1")
    write(tmp_path / "d/setuid", mode=0o6755)
    assert net.send("d")["sinks"]["archive"]["wire_bytes"] < 20 * MIB
    for name in ("small", "large"):
        copy = net.archive.inbox / "d" / name
        assert describe(copy) == describe(tmp_path / "d" / name)
        assert copy.stat().st_blocks < 200 and os.getxattr(copy, "user.night") == b"\xff1"
    assert (net.archive.inbox / "d/setuid").stat().st_mode & 0o7777 == 0o755


def test_a_read_only_directory_still_receives(net, tmp_path):
    for name in ("first", "second", "sub/third"):
        (tmp_path / "d").mkdir(exist_ok=True)
        (tmp_path / "d").chmod(0o755)
        write(tmp_path / "d" / name, mode=0o444)
        (tmp_path / "d").chmod(0o555)
        net.send("d")
        assert describe(net.archive.inbox / "d") == describe(tmp_path / "d")


def test_a_private_directory_is_private_from_its_first_file(net, tmp_path):
    write(tmp_path / "d/a").parent.chmod(0o700)
    write(tmp_path / "d/z", 30 * MIB)
    write(tmp_path / "d/b", 8 * MIB)
    proxy, invitation = net.proxy()
    proxy.hold(UP, 35 * MIB)
    net.start("d", "--into", "shared", to=invitation)
    wait_until((net.archive.inbox / "shared/d").exists)
    assert (net.archive.inbox / "shared/d").stat().st_mode & 0o777 == 0o700
    assert (net.archive.inbox / "shared").stat().st_mode == net.archive.inbox.stat().st_mode


def test_the_nodes_own_home_is_never_sent(net, tmp_path):
    node = net.node("inner")
    node.home = node.home.rename(write(tmp_path / "d/a").with_name("home"))
    report = net.send("d", "--move", node=node)
    assert "secret key" in report["notes"][0] and (node.home / "secret.key").exists()
    assert os.listdir(net.archive.inbox / "d") == ["a"]


def test_several_sinks_each_get_what_they_lack_before_anything_goes(net, night):
    before, archive, mirror = describe(night), net.archive, net.receiver("mirror")
    net.send(night)
    report = net.send(night, "--move", "--to", mirror.invitation)
    assert describe(archive.inbox / "night") == describe(mirror.inbox / "night") == before
    assert (sent(report), sent(report, "mirror")) == (0, report["files"]) and not night.exists()


def test_a_dead_sink_delays_no_other_and_keeps_the_originals(net, night):
    before, archive, mirror = describe(night), net.archive, net.receiver("mirror")
    mirror.kill()
    sending = net.start(night, "--move", "--to", mirror.invitation, "--timeout", "5m")
    wait_until(
        lambda: (archive.inbox / "night").exists() and describe(archive.inbox / "night") == before
    )
    assert describe(night) == before
    mirror.start()
    result = net.finish(sending)
    assert result.returncode == 0, result.stderr
    assert describe(mirror.inbox / "night") == before and not night.exists()


def test_giving_up_on_one_sink_deletes_nothing(net, night):
    before, archive, mirror = describe(night), net.archive, net.receiver("mirror")
    mirror.kill()
    result = net.try_send(night, "--move", "--to", mirror.invitation, "--timeout", "4s")
    assert result.returncode == 1 and result.stderr.startswith("xfer: mirror: no progress for 4s")
    assert describe(archive.inbox / "night") == describe(night) == before


def test_two_nodes_that_move_a_file_to_each_other_cannot_both_delete_it(net, tmp_path):
    east, west = net.receiver("east"), net.receiver("west")
    names = [f"{number}" for number in range(200)]
    for name in names:
        shutil.copy2(write(east.inbox / "d" / name, 100), write(west.inbox / "d" / name))
    sendings = [
        net.start(here.inbox / "d", "--move", to=there.invitation, node=net.node(f"from{index}"))
        for index, (here, there) in enumerate([(east, west), (west, east)])
    ]
    for sending in sendings:
        net.finish(sending)
    assert all((east.inbox / "d" / n).exists() or (west.inbox / "d" / n).exists() for n in names)


def test_ctrl_c_stops_cleanly_and_the_next_run_resumes(net, tmp_path):
    file, (proxy, invitation) = write(tmp_path / "large", 60 * MIB), net.proxy()
    proxy.hold(UP, 45 * MIB)
    sending = net.start(file, "--move", to=invitation)
    wait_until(lambda: proxy.passed[UP] >= 45 * MIB)
    sending.send_signal(signal.SIGINT)
    result = net.finish(sending)
    assert result.returncode == 1 and "again resumes" in result.stderr and file.exists()
    proxy.cut()
    assert net.send(file, "--move", to=invitation)["sinks"]["archive"]["wire_bytes"] < 30 * MIB


def test_a_terminal_shows_a_bar_with_rate_and_time_left(net, tmp_path):
    _, invitation = net.proxy(bytes_per_s=15e6)
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    arguments = ("send", write(tmp_path / "large", 40 * MIB), "--to", invitation)
    with net.summit.start(*arguments, stderr=terminal, env=environment) as sending:
        os.close(terminal)
        shown = b""
        with suppress(OSError), open(screen, "rb", buffering=0) as opened:
            while part := opened.read(4096):
                shown += part
        assert re.fullmatch(r"sent 1 file \(41.9 MB\) to archive; .* MB/s\n", sending.stdout.read())
    assert re.search(rb"/41.9 MB.*MB/s.*0:00:\d\d", shown)


def test_a_receiver_holds_no_more_descriptors_after_many_sends(net, night):
    def descriptors():
        return len(os.listdir(f"/proc/{net.archive.process.pid}/fd"))

    net.send(night, "--into", "0")
    before = descriptors()
    for number in range(1, 4):
        net.send(night, "--into", f"{number}")
    wait_until(lambda: descriptors() <= before)


def test_a_late_sink_makes_no_other_get_a_file_twice(net, tmp_path):
    archive, mirror = net.archive, net.receiver("mirror")
    mirror.kill()
    file = write(tmp_path / "a")
    sending = net.start(file, "--move", "--to", mirror.invitation)
    wait_until((archive.inbox / "a").exists)
    (archive.inbox / "a").unlink()
    mirror.start()
    assert net.finish(sending).returncode == 0 and not file.exists()
    assert (mirror.inbox / "a").exists() and not (archive.inbox / "a").exists()


def test_what_a_lagging_sink_needs_is_read_back_from_the_log(net, tmp_path):
    archive, mirror = net.archive, net.receiver("mirror")
    mirror.kill()
    little_memory = """from xfer.origin.ship import originals_from_log, shipment_table
shipment_table.FILES_IN_MEMORY //= 20
def readings(*arguments, real=originals_from_log.readings):
    open("read back", "w").close()
    return real(*arguments)
originals_from_log.readings = readings"""
    net.node("summit", env=environment_with(tmp_path, little_memory))
    for number in range(3000):
        write(tmp_path / f"d/{number // 1000:02d}/{number}", b"%d" % number)
    sending = net.start("d", "--move", "--json", "--to", mirror.invitation, "--timeout", "5m")
    before = describe(tmp_path / "d")
    wait_until(lambda: (archive.inbox / "d").exists() and describe(archive.inbox / "d") == before)
    mirror.start()
    assert json.loads(net.finish(sending).stdout)["deleted"] == 3000
    assert (tmp_path / "read back").exists()
    assert describe(mirror.inbox / "d") == before and not (tmp_path / "d").exists()


def test_only_a_directorys_first_origin_sets_its_mode(net, tmp_path):
    write(tmp_path / "1/d/a").parent.chmod(0o700)
    write(tmp_path / "2/d/b").parent.chmod(0o777)
    net.send("1/d")
    net.send("2/d", to=net.archive.node.run("invite").stdout, node=net.node("ship"))
    assert (net.archive.inbox / "d").stat().st_mode & 0o777 == 0o700
    assert sorted(os.listdir(net.archive.inbox / "d")) == ["a", "b"]


def test_a_read_only_file_with_attributes_can_be_confirmed_later(net, tmp_path):
    os.setxattr(file := write(tmp_path / "a"), "user.night", b"1")
    file.chmod(0o444)
    net.send(file)
    assert sent(net.send(file, "--move")) == 0 and not file.exists()


def test_only_a_true_leftover_of_a_deletion_is_held_back_and_it_is_named(net, tmp_path):
    write(tmp_path / "d/.xfer-deleting-notes")
    leftover = write(tmp_path / f"d/.xfer-deleting-{'f' * 14}-00000000-3")
    result = net.try_send("d", "--move")
    assert result.returncode == 1 and "interrupted --move" in result.stderr and leftover.exists()
    assert os.listdir(net.archive.inbox / "d") == [".xfer-deleting-notes"]


def test_a_large_file_starts_over_if_its_staging_directory_is_replaced(net, tmp_path):
    file, (proxy, invitation) = write(tmp_path / "a", 40 * MIB), net.proxy()
    proxy.hold(UP, 20 * MIB)
    sending = net.start(file, to=invitation)
    wait_until(
        lambda: proxy.passed[UP] >= 20 * MIB and list(net.archive.inbox.glob(".xfer/*/*/pieces"))
    )
    sink = net.archive.process
    sink.send_signal(signal.SIGSTOP)  # Otherwise it may write there during the removal.
    try:
        os.waitpid(sink.pid, os.WUNTRACED)
        shutil.rmtree(net.archive.inbox / ".xfer")
        (net.archive.inbox / ".xfer").mkdir()
    finally:
        sink.send_signal(signal.SIGCONT)
    proxy.release()
    assert net.finish(sending).returncode == 0
    assert describe(net.archive.inbox / "a") == describe(file)


def test_an_original_is_put_back_after_a_crash_between_its_rename_and_its_unlink(net, tmp_path):
    crash = (
        "import os; os.unlink = lambda name, real=os.unlink, **k: os._exit(9) if k else real(name)"
    )
    file = write(tmp_path / "d/a")
    arguments = ("send", file, "--move", "--to", net.archive.invitation)
    net.summit.run(*arguments, env=environment_with(tmp_path, crash))
    (private,) = file.parent.iterdir()
    assert private != file and "d/a" in net.summit.run("trace", private).stdout
    net.send(write(tmp_path / "other"))
    assert os.listdir(file.parent) == ["a"] and file.read_bytes() == b"data"
