"""Freeing originals where locks are missing, moves overlap, or a deletion keeps failing."""

import errno
import fcntl
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from scenarios.nodes import describe
from tests.shims import customise
from tests.support import MIB, wait_until, write

_WITHOUT_LOCKS = """
    import errno, fcntl, os

    def flock(fd, operation, flock=fcntl.flock):
        fd = fd if isinstance(fd, int) else fd.fileno()
        is_read_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        is_refused = {number} != errno.EBADF or (operation & fcntl.LOCK_EX and is_read_only)
        if is_refused and ".home" not in os.readlink(f"/proc/self/fd/{{fd}}"):
            raise OSError({number}, os.strerror({number}))
        flock(fd, operation)

    fcntl.flock = flock
"""


@pytest.fixture
def hop(site):
    hop = site("single-hop")
    hop.edit("summit", 'settle = "1s"', 'settle = "0s"')
    return hop


def bytes_read(process):
    return int(re.search(r"rchar: (\d+)", Path(f"/proc/{process.pid}/io").read_text())[1])


@pytest.mark.parametrize("kind", [fcntl.LOCK_EX, fcntl.LOCK_SH])
def test_f33_a_locked_file_stays_where_only_writers_get_exclusive_locks(net, monkeypatch, kind):
    customise(net.root / "python", monkeypatch, _WITHOUT_LOCKS.format(number=errno.EBADF))
    original = write(net.root / "a")
    with original.open("rb") as holder:
        fcntl.flock(holder, kind)
        result = net.try_send(original, "--move")
        assert original.exists() and "locked" in result.stderr
    assert net.send(original, "--move")["deleted"] == 1


_PAUSING_BEFORE_THE_RENAME = """
    import time

    def rename(old, new, rename=os.rename, **options):
        if os.fsencode(new).startswith(b".xfer-deleting-") and (flag := os.environ.get("PAUSE")):
            open(flag, "w").close()
            while os.path.exists(flag):
                time.sleep(0.01)
        rename(old, new, **options)

    os.rename = rename
"""


def test_f33_without_locks_two_nodes_that_move_a_file_to_each_other_keep_a_copy(net, monkeypatch):
    code = _WITHOUT_LOCKS.format(number=errno.ENOSYS) + _PAUSING_BEFORE_THE_RENAME
    customise(net.root / "python", monkeypatch, code)
    east, west, flag = net.receiver("east"), net.receiver("west"), net.root / "paused"
    copies = [write(receiver.inbox / "a") for receiver in (east, west)]
    pausing = net.node("from-east", env=os.environ | {"PAUSE": str(flag)})
    eastern = net.start(copies[0], "--move", to=west.invitation, node=pausing)
    wait_until(flag.exists)
    net.send(copies[1], "--move", to=east.invitation, node=net.node("from-west"))
    while eastern.poll() is None:
        flag.unlink(missing_ok=True)
        time.sleep(0.01)
    assert [copy.read_bytes() for copy in copies if copy.exists()] == [b"data"]


_CHANGING_DURING_THE_COPY = """
    import os

    def fsync(fd, fsync=os.fsync):
        copy = os.readlink(f"/proc/self/fd/{{fd}}")
        if copy.startswith("{sent}/.xfer-deleting-") and not os.path.exists("{done}"):
            open("{done}", "w").close()
            original = os.path.join("{out}", os.path.basename(copy))
            os.utime(original, ns=(0, 0))
        fsync(fd)

    os.fsync = fsync
"""


def test_f37_a_copy_of_a_file_that_changed_meanwhile_never_gets_its_name(
    hop, small_disk, monkeypatch
):
    sent, out, done = small_disk("sent", "20m"), hop.root / "summit/out", hop.root / "done"
    code = _CHANGING_DURING_THE_COPY.format(sent=sent, out=out, done=done)
    customise(hop.root / "python", monkeypatch, code)
    hop.edit("summit", '"delete"', f'{{ move = "{sent}" }}')
    content = hop.put("summit/out/a", 5 * MIB)
    hop.start()
    wait_until(done.exists)
    hop.await_freed()
    assert os.listdir(sent) == ["a"] and (sent / "a").stat().st_mtime_ns == 0
    assert (sent / "a").read_bytes() == content


def test_f45_a_very_deep_file_is_moved(hop):
    hop.edit("summit", '"delete"', '{ move = "sent" }')
    deep = "d"
    for _ in range(1100):
        os.mkdir(hop.root / "summit/out" / deep)
        deep += "/d"
    (hop.root / "summit/out" / deep).write_bytes(b"deep")
    hop.start()
    try:
        wait_until(
            lambda: hop.processes["summit"].poll() or (hop.root / "summit/sent" / deep).exists()
        )
        for place in ("summit/sent", "archive/in"):
            assert (hop.root / place / deep).read_bytes() == b"deep"
    finally:
        hop.stop("summit")
        # Python's own removal of a tree recurses.
        subprocess.run(["rm", "-rf", *hop.root.glob("*/*/d")], check=True)


def test_f47_overlapping_moves_take_turns(site):
    hop = site("single-hop")
    hop.configure("summit", hop.texts["summit"].partition("[[watch]]")[0])
    night = hop.root / "night"
    for number in range(24):
        write(night / f"part{number % 3}" / str(number), MIB // 2)
    expected = describe(night, times=False)
    hop.start("summit")
    move = ("send", night, "--to", "archive", "--move")
    first = hop.nodes["summit"].start(*move)
    wait_until(lambda: hop.events("offered"))
    second = hop.nodes["summit"].start(*move)
    wait_until(lambda: len(hop.events("offered")) == 2)
    hop.start("archive")
    assert [(each.communicate(), each.wait())[1] for each in (first, second)] == [0, 0]
    assert not night.exists() and describe(hop.root / "archive/in/night", times=False) == expected
    assert len([event for event in hop.events("file") if event["kind"] == "file"]) == 24


def test_f52_a_rewrite_within_one_coarse_tick_arrives(hop, mounts):
    disk = mounts.disk(hop.root / "summit/out", 8 * MIB, "ext4", "-I", "128")
    (disk / "lost+found").rmdir()
    hop.edit("summit", '"delete"', '"keep"')
    hop.start()
    hop.put("archive/in/warm")
    write(disk / "warm")
    hop.await_logged(" released ")
    for name in "ab":
        time.sleep(1.02 - time.time() % 1)
        second = int(write(disk / name, b"first").stat().st_mtime)
        while time.time() < second + 0.9 and not (hop.root / "archive/in" / name).exists():
            time.sleep(0.01)
        write(disk / name, b"later")
    wait_until(lambda: [hop.held("archive/in").get(n) for n in "ab"] == [b"later"] * 2, 30)


def test_f59_a_retry_does_not_read_what_it_still_cannot_delete(hop):
    content = hop.put("summit/out/own/a", 20 * MIB)
    (hop.root / "summit/out/own").chmod(0o555)
    hop.start()
    hop.await_said("summit", "not deleted: Permission denied")
    before = bytes_read(hop.processes["summit"])
    for _ in range(3):
        hop.do("retry")
        hop.put("summit/out/marker")
        hop.await_files("summit/out", 1)
    assert bytes_read(hop.processes["summit"]) - before < len(content) // 2
    wait_until(lambda: "cannot be deleted" in hop.do("status"))  # The last retry may be under way.

    (hop.root / "summit/out/own").chmod(0o755)
    hop.do("retry")
    hop.await_freed()
    assert hop.held("archive/in")["own/a"] == content


def test_f59_holes_are_never_read(hop, small_disk):
    sent, size = small_disk("sent", "8m"), 2 << 30
    hop.edit("summit", '"delete"', f'{{ move = "{sent}" }}')
    data = {offset: os.urandom(4096) for offset in (0, size // 2 + 12345, size - 4096)}
    with (hop.root / "sparse").open("wb") as file:
        for offset, part in data.items():
            os.pwrite(file.fileno(), part, offset)
    hop.start()
    before = sum(map(bytes_read, hop.processes.values()))
    (hop.root / "sparse").rename(hop.root / "summit/out/sparse")
    hop.await_logged(" deleted ")
    assert sum(map(bytes_read, hop.processes.values())) - before < 64 * MIB
    for copy in (hop.root / "archive/in/sparse", sent / "sparse"):
        assert copy.stat().st_size == size and copy.stat().st_blocks < 1000
        with copy.open("rb") as file:
            assert {offset: os.pread(file.fileno(), 4096, offset) for offset in data} == data


_COMPRESSING = """
    import os

    def compressed(stat):
        def changed(*arguments, **options):
            kind, (fields, more) = stat(*arguments, **options).__reduce__()
            return kind(fields, more | {"st_blocks": more["st_blocks"] // 3})

        return changed

    os.lstat, os.fstat = compressed(os.lstat), compressed(os.fstat)
"""


def test_f59_a_compressed_file_is_not_taken_for_a_sparse_one(net, mounts, monkeypatch):
    mount = mounts.network(net.root / "mount", net.root / "server")
    write(mount / "dense", 9 * MIB)
    with (mount / "sparse").open("wb") as file:
        os.pwrite(file.fileno(), b"end", 9 * MIB)
    customise(net.root / "python", monkeypatch, _COMPRESSING)
    for name, has_holes in {"dense": False, "sparse": True}.items():
        net.summit.run("pack", mount / name, "--output", net.root / name).check_returncode()
        first = min((net.root / name).iterdir()).read_bytes()
        assert (b"\r\nHoles: " in first) == has_holes  # A sink reserves no space for such a file.
