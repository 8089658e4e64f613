import gc
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import xfer
from tests.support import MIB, wait_until, write
from tests.xfer.guest import this_process
from xfer.config.home import Home


def test_the_examples_in_the_manual_run(net):
    for name in ("a.fits", "b.fits", "c.tmp"):
        write(net.root / "night1" / name)
    write(net.root / "night2/large", MIB)
    write(net.root / "socket.py", b"raise SystemExit('not the standard one')")
    page = (Path(__file__).parents[3] / "docs/python.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    program = "\n".join([f"invitation = {net.archive.invitation!r}", *examples])
    environment = os.environ | {"XFER_HOME": str(net.summit.home)}
    command = [sys.executable, "-P", "-Werror", "-c", program]
    result = subprocess.run(command, cwd=net.root, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "no-such-night: No such file" in result.stdout
    assert "archive holds summit/" in result.stdout
    assert os.listdir(net.root / "night1") == ["c.tmp"]


def test_importing_it_imports_nothing_else():
    program = "import sys; a = set(sys.modules); import xfer; print(*set(sys.modules) - a)"
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"xfer"]
    assert all(getattr(xfer, name).__name__ == name for name in xfer.__all__)


def test_sends_at_once_from_threads_leave_the_process_as_it_was(net):
    options = {"to": net.archive.invitation, "home": net.summit.home}
    gc.collect()
    before, threads = this_process(), set(threading.enumerate())
    slow = xfer.send(write(net.root / "out/slow", MIB), move=True, bwlimit=1, **options)
    wait_until(lambda: any(sink.wire_bytes for sink in slow.progress.sinks.values()))
    files = [write(net.root / f"file{number}") for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda file: xfer.send(file, **options).wait(), files))
    assert [result.sinks["archive"].sent_files for result in results] == [1] * 4
    with pytest.raises(xfer.UsageError, match="no sink called"):
        xfer.send(files, "nobody", home=net.summit.home).wait()
    with pytest.raises(xfer.UsageError, match="must start with"):
        xfer.send(files, rules="*.tmp", **options)
    with pytest.raises(xfer.UsageError, match=r"limit of 4 MiB.*files-from"):
        xfer.send(["/" + "a" * 4000] * 2000, **options).wait()
    with pytest.raises(TimeoutError):
        slow.wait(0)
    slow.cancel()
    with pytest.raises(xfer.Cancelled):
        slow.wait()
    assert (net.root / "out/slow").exists()
    assert set(threading.enumerate()) <= threads
    wait_until(lambda: this_process() <= before)  # The kernel lists a joined thread for a moment.

    net.receiver("summit")  # It could not start if the home were still locked.
    assert (
        xfer.send(net.root / "out", files_from=["slow"], move=True, **options).wait().deleted == 1
    )


def test_the_node_ends_with_a_program_that_is_killed(net):
    program = """import sys, xfer
transfer = xfer.send(*sys.argv[1:3], home=sys.argv[3], bwlimit=1)
transfer.wait(None, lambda p: p.files and print(flush=True))"""
    arguments = (write(net.root / "slow", MIB), net.archive.invitation, net.summit.home)
    with subprocess.Popen(
        [sys.executable, "-c", program, *arguments], stdout=subprocess.PIPE
    ) as run:
        assert run.stdout.readline()
        run.kill()
    wait_until(Home(net.summit.home).try_lock)


def test_a_bad_home_is_an_error_of_the_send(tmp_path):
    write(tmp_path / "xfer.toml", b'name = "a"\nlisten = 7\n')
    with pytest.raises(xfer.UsageError, match="listen"):
        xfer.send(__file__, "archive", home=tmp_path).wait()
