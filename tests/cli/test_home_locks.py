"""The home's lock: on file systems with other rules for flock, and at a command's end."""

import os
import subprocess
import threading

import pytest

from tests.shims import environment_with
from tests.support import one_line, wait_until, write
from xfer.base.actions import Work
from xfer.config.home import Home
from xfer.runtime import catalog_launcher, one_off_node, tasks
from xfer.runtime.control.requests import SteerRequest
from xfer.runtime.tasks.steering import SteeringProgress

NO_LOCKS = """
    import errno, fcntl, os
    def flock(*_):
        raise OSError(errno.{0}, os.strerror(errno.{0}))
    fcntl.flock = flock
"""
AS_ON_NFS = """
    import errno, fcntl, os
    real = fcntl.flock
    def flock(fd, operation):
        if operation & fcntl.LOCK_EX and not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        real(fd, operation)
    fcntl.flock = flock
"""


@pytest.mark.parametrize("error", ["ENOSYS", "ENOLCK"])
def test_f33_a_home_that_cannot_be_locked_is_refused_with_the_cause(net, error):
    env, names = environment_with(net.root, NO_LOCKS.format(error)), write(net.root / "names", b"a")
    write(net.root / "a")
    send = ("send", ".", "--to", net.archive.invitation)
    for arguments in (
        ("init", "summit"),
        ("check",),
        ("run",),
        send,
        (*send, "--files-from", names),
    ):
        line = one_line(net.summit.run(*arguments, env=env), 1)
        assert f"{net.summit.home} as a home: its file system gives no locks" in line


def test_f33_a_home_on_nfs_keeps_no_list_of_a_finished_send(net):
    node = net.node("summit", env=environment_with(net.root, AS_ON_NFS))
    write(net.root / "night/a")
    net.send("night", "--files-from", write(net.root / "names", b"a"), node=node)
    assert (net.archive.inbox / "a").exists()
    assert not os.listdir(node.home / "jobs")


def test_f33_a_node_that_waits_for_a_home_on_nfs_is_seen_to_wait(net):
    home, env = Home(net.summit.home), environment_with(net.root, AS_ON_NFS)
    assert home.try_lock() and not catalog_launcher.is_awaited(home.path)
    with net.summit.start("run", env=env, stdout=subprocess.DEVNULL) as node:
        try:
            assert "waiting for another xfer" in node.stderr.readline()
            assert catalog_launcher.is_awaited(home.path)
        finally:
            node.kill()
            home.unlock()


def test_f60_the_home_stays_locked_until_every_worker_has_ended(tmp_path, monkeypatch):
    home, may_end = Home(tmp_path, "summit"), threading.Event()

    def begin_with_slow_write(runtime, request, report):
        runtime.node.emit(Work("write", may_end.wait))
        runtime.loop.stop_on_signals = lambda: None  # The test's process keeps its handlers.
        return tasks.Task(SteeringProgress(is_done=True))

    monkeypatch.setattr(tasks, "begin", begin_with_slow_write)
    assert home.try_lock()
    request = SteerRequest("pause", (b"archive",), 5, "")
    one_off_node.run(home, request, SteeringProgress, lambda _: None, lambda _: None)
    other = Home(tmp_path)
    assert not other.try_lock()
    may_end.set()
    wait_until(other.try_lock)
    other.unlock()
