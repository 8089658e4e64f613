import errno
import fcntl
import mmap
import os
import time
from contextlib import ExitStack

import pytest

from tests.clocks import DAY_S
from tests.support import pack, packer, shipment, write
from xfer.formats.events import UNLINK, File, Released
from xfer.formats.packet.digests import XXH3
from xfer.fs import durable, linux
from xfer.fs.paths import status_text
from xfer.origin.release import delete, inode_lock
from xfer.origin.release.writer_evidence import FileClocks


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "a", b"read")


def free(made, least_age_s=DAY_S, move_to=b""):
    how = delete.FreeRequest(
        shipment=shipment(), algorithm=XXH3, least_age_s=least_age_s, move_to=move_to
    )
    return delete.Freer(FileClocks()).free(how, dict(enumerate(made.contents.readings)))


def test_an_unchanged_original_is_deleted(file):
    assert list(free(pack(file)).deleted) == [0]
    assert not os.listdir(file.parent)


def test_a_write_that_moved_no_timestamp_is_noticed(file):
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapped:
        mapped[0:1] = b"r"  # Only the first write to a page moves the times.
        made = pack(file)
        mapped[:] = b"anew"
    assert free(made).changed and file.read_bytes() == b"anew"


def test_a_file_that_a_sink_touched_is_kept(file):
    made, status = pack(file), file.stat()
    while file.stat().st_ctime_ns == status.st_ctime_ns:
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert free(made).changed and file.exists()


def test_a_file_with_a_writer_or_a_lock_is_kept(file):
    made = pack(file)
    with file.open("ab"):
        assert "writer" in free(made).kept[0].reason
    with file.open("rb") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        assert "locked" in free(made).kept[0].reason
    assert file.exists()


def test_a_file_swapped_in_after_the_first_check_is_put_back(file, monkeypatch):
    made, take_away = pack(file), durable.take_away

    def swap_first(*arguments):
        write(file.with_name("new"), b"swap").rename(file)
        take_away(*arguments)

    monkeypatch.setattr(durable, "take_away", swap_first)
    assert free(made).changed
    assert os.listdir(file.parent) == ["a"] and file.read_bytes() == b"swap"


def test_a_writer_that_comes_at_the_last_moment_saves_the_file(file, monkeypatch):
    made, take_away = pack(file), durable.take_away

    def open_first(*arguments):
        with pytest.raises(BlockingIOError):  # A blocking writer would wait for us here.
            os.open(file, os.O_WRONLY | os.O_NONBLOCK)
        take_away(*arguments)

    monkeypatch.setattr(durable, "take_away", open_first)
    assert free(made).changed and file.read_bytes() == b"read"


@pytest.fixture
def crashed(file):
    """Leaves the file under its private name. Returns that, and what recovers from it."""
    status, digest = status_text(file.stat()), XXH3.of(b"read").hex()
    logged = File(shipment(), 7, b"a", bytes(file), "file", 4, digest, status)
    private = file.rename(file.with_name(delete.private_name(shipment(), 7).decode()))
    return private, lambda fate: delete.put_back([logged], Released(shipment(), fate=fate), XXH3)


def test_after_a_crash_a_file_is_put_back(file, crashed):
    private, recover = crashed
    assert not recover(UNLINK)
    assert file.read_bytes() == b"read" and not private.exists()


@pytest.mark.parametrize("moves", [False, True])
def test_a_released_file_whose_name_is_taken_meanwhile_is_freed(file, crashed, tmp_path, moves):
    private, recover = crashed
    write(file, b"newer")
    assert not recover(bytes(tmp_path / "sent") if moves else UNLINK)
    assert file.read_bytes() == b"newer" and not private.exists()
    assert [moved.read_bytes() for moved in tmp_path.glob("sent/*")] == [b"read"] * moves


@pytest.mark.parametrize(("content", "fate"), [(b"READ", UNLINK), (b"read", b"")])
def test_it_stays_if_it_differs_or_the_log_does_not_say_where_it_goes(file, crashed, content, fate):
    private, recover = crashed
    before = private.stat()
    private.write_bytes(content)
    os.utime(private, ns=(0, before.st_mtime_ns))
    write(file, b"newer")
    assert "a new file took its name" in recover(fate)[0].reason
    assert (file.read_bytes(), private.read_bytes()) == (b"newer", content)


def test_without_a_lease_a_fresh_file_is_deferred(file, monkeypatch):
    monkeypatch.setattr(linux, "take_read_lease", lambda _: None)
    (deferred,) = free(pack(file)).deferred
    assert deferred.digest == XXH3.of(b"read").hex() and file.exists()


def test_a_lease_proves_nothing_in_a_directory_that_nfs3_exports(file, tmp_path, monkeypatch):
    versions = write(tmp_path / "versions", b"-2 +3 +4 +4.1\n")
    exported = file.parent / "a b"
    line = b"%b\t*(rw,sync,wdelay)\n" % bytes(exported).replace(b" ", b"\\040")
    monkeypatch.setattr(linux, "_NFS_VERSIONS", versions)
    monkeypatch.setattr(linux, "_NFS_EXPORTS", write(tmp_path / "etab", line))
    assert "NFSv3" in free(pack(write(exported / "b"))).deferred[0].reason
    assert free(pack(file)).deleted
    versions.write_bytes(b"-2 -3 +4 +4.1\n")
    assert free(pack(exported / "b")).deleted


def test_a_clock_that_jumps_forward_ages_no_file_for_a_day(file, monkeypatch):
    clocks, true_s, monotonic = FileClocks(), linux.kernel_time_s, time.monotonic
    monkeypatch.setattr(linux, "kernel_time_s", lambda: true_s() + 3 * DAY_S)
    with durable.opened(file.parent, durable.DIRECTORY) as directory:
        assert clocks.now_s(directory) - true_s() < 60
        monkeypatch.setattr(time, "monotonic", lambda: monotonic() + DAY_S + 1)
        assert clocks.now_s(directory) - true_s() > 3 * DAY_S - 60


def refuse_lock(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


@pytest.mark.parametrize("kind", ["file", "symlink"])
def test_without_locks_a_file_that_a_sink_confirms_at_the_last_moment_stays(
    file, monkeypatch, kind
):
    if kind == "symlink":
        file.unlink()
        file.symlink_to("elsewhere")
    made, take_away = pack(file), durable.take_away

    def confirm_first(*arguments):
        status = file.lstat()
        times = status.st_atime_ns - 2 * 10**9, status.st_mtime_ns
        os.utime(file, ns=times, follow_symlinks=False)
        take_away(*arguments)

    monkeypatch.setattr(fcntl, "flock", refuse_lock)
    monkeypatch.setattr(durable, "take_away", confirm_first)
    assert free(made).changed and os.listdir(file.parent) == ["a"]
    monkeypatch.setattr(durable, "take_away", take_away)
    assert free(pack(file)).deleted


def test_a_large_file_is_hashed_again_where_a_new_mapping_moves_no_time(small_disk):
    file = write(small_disk("memory", "20m") / "a", bytes(9 << 20))
    time.sleep(2.1)  # Until its times would do, on another file system.
    make = packer(file)
    made = [make(number) for number in (0, 1)][-1]
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapped:
        mapped[0] += 1
    assert free(made).changed and file.exists()


@pytest.mark.parametrize("role", ["original", "target"])
def test_a_file_stays_while_another_lane_is_freeing_it_or_moving_into_its_target(
    file, tmp_path, monkeypatch, role
):
    monkeypatch.setattr(inode_lock, "_MOST_POLLS", 2)
    (done := tmp_path / "done").mkdir()
    status = (file if role == "original" else done).stat()
    with inode_lock.InodeLock(role, status.st_dev, status.st_ino):
        (kept,) = free(pack(file), move_to=bytes(done)).kept
    assert "another send or a watch" in kept.reason
    assert file.read_bytes() == b"read" and not os.listdir(done)
    assert list(free(pack(file), move_to=bytes(done)).deleted) == [0]


def test_a_symlink_waits_for_another_lane_that_has_locked_its_directory(tmp_path, monkeypatch):
    def let_other_lane_finish(_):
        other_lane.close()

    (link := tmp_path / "link").symlink_to("anywhere")
    made, status = pack(link), tmp_path.stat()
    monkeypatch.setattr(time, "sleep", let_other_lane_finish)
    with ExitStack() as other_lane:
        other_lane.enter_context(inode_lock.InodeLock("original", status.st_dev, status.st_ino))
        fd = other_lane.enter_context(durable.opened(bytes(tmp_path), durable.DIRECTORY))
        fcntl.flock(fd, fcntl.LOCK_EX)
        assert list(free(made).deleted) == [0]
