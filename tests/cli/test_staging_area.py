"""Nothing that is put into `.xfer/`, or taken from it, loses a file or stops a sink."""

import os
import resource
import signal
import subprocess
import sys

import pytest

from scenarios.nodes import describe
from scenarios.proxy import UP
from tests.cli.test_notices import ALONE, drop
from tests.cli.test_renames import run_until_killed
from tests.support import MIB, as_ordinary_user, shipment, wait_until, write
from xfer.sink.pipeline.step_interface import DeliveredFile

PLAIN = ALONE.replace('notice = ["PNM_*", "*.PDR"]', 'after = "delete"')


def interrupted_set(net):
    """Returns the originals, and the stage of a sink that was killed in the midst of them."""
    night = write(net.root / "night/a.fits").parent
    write(night / "large", 30 * MIB)
    write(night / "0.fits")
    proxy, invitation = net.proxy()
    proxy.hold(UP, 20 * MIB)
    send = net.start(night, "--atomic", to=invitation)
    wait_until(lambda: len(list(net.archive.inbox.glob(".xfer/*/*/manifests/*"))) >= 2)
    net.archive.kill()
    send.kill()
    send.wait()
    proxy.cut()
    (stage,) = net.archive.inbox.glob(".xfer/*.staging/*")
    return night, stage


def make_deep(top, levels):
    """Returns a descriptor of the innermost directory."""
    fd = os.open(top, os.O_RDONLY)
    for _ in range(levels):
        os.mkdir("d", dir_fd=fd)
        fd, outer = os.open("d", os.O_RDONLY, dir_fd=fd), fd
        os.close(outer)
    return fd


def test_f45_strays_in_a_sets_stage_neither_end_the_sink_nor_show(net):
    night, stage = interrupted_set(net)
    write(stage / "manifests/.DS_Store")
    os.mkfifo(stage / "manifests/3")
    write(stage / "tree/night/stray/file")
    net.archive.start()
    net.send(night, "--atomic", "--timeout", "10s")
    assert describe(net.archive.inbox / "night") == describe(night)


def test_f45_strays_in_the_staging_directory_stop_no_delivery(net):
    net.send(write(net.root / "first"))
    net.archive.kill()
    (staging,) = net.archive.inbox.glob(".xfer/*.staging")
    write(staging / "directory.intent/file")
    write(staging / "damaged.intent", b"\xff\x00")
    os.close(make_deep(staging, 1100))
    foreign = write(staging / "foreign/file").parent
    if os.geteuid() == 0:
        os.chown(foreign, 4242, 4242)  # The sink cannot remove this one.
    try:
        net.archive.start()
        net.send(write(net.root / "second"), "--timeout", "5s")
        assert set(os.listdir(staging)) & {"d", "directory.intent", "damaged.intent"} == set()
    finally:
        subprocess.run(["rm", "-rf", staging / "d"], check=True)


@pytest.mark.parametrize("options", [(), ("--atomic",)])
def test_f45_a_deep_path_takes_few_descriptors_at_the_sink(net, options):
    def confined():
        as_ordinary_user()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    archive, into = net.receiver("archive", preexec_fn=confined), "/".join(["d"] * 1100)
    try:
        net.send(write(net.root / "a"), "--into", into, "--timeout", "10s", *options)
        assert (archive.inbox / into / "a").read_bytes() == b"data"
    finally:
        subprocess.run(["rm", "-rf", archive.inbox / "d"], check=True)


def test_f45_a_deep_path_takes_few_descriptors_in_a_stage(tmp_path):
    innermost = make_deep(tmp_path, 100)
    os.close(os.open("a", os.O_WRONLY | os.O_CREAT, dir_fd=innermost))
    os.close(innermost)
    path = b"d/" * 100 + b"a"
    before = len(os.listdir("/proc/self/fd"))
    with DeliveredFile("summit", shipment(), tmp_path, path, "", path, False, False).opened():
        assert len(os.listdir("/proc/self/fd")) <= before + 2


def run_with(net, fault):
    """Run the node, with some lines of Python ahead of it."""
    code = f"import os, signal\n{fault}\nfrom cli.main import main\nmain()"
    command = [sys.executable, "-c", code, "--home", net.root / "summit", "run"]
    with open(net.root / "summit.stderr", "a") as errors:
        return subprocess.Popen(command, stderr=errors, stdout=errors)


def test_f45_an_unexpected_error_in_one_shipment_stops_no_other(site):
    net = site("none", summit=PLAIN)
    fault = """
def utime(*arguments, real=os.utime, **options):
    if 7 in options.get("ns", ()):
        raise ZeroDivisionError
    real(*arguments, **options)
os.utime = utime"""
    net.put("summit/out/bad")
    os.utime(net.root / "summit/out/bad", ns=(7, 7))
    node = net.processes["summit"] = run_with(net, fault)
    net.await_said("summit", "ZeroDivisionError")
    net.put("summit/out/good")
    wait_until(lambda: node.poll() is not None or (net.root / "summit/in/good").exists())
    assert node.poll() is None and (net.root / "summit/out/bad").exists()
    net.stop("summit")
    (net.root / "summit.stderr").unlink()  # The fixture would take the planted bug for a real one.


def test_a_file_that_is_taken_from_an_unfinished_set_is_sent_again(net):
    night = write(net.root / "night/large.fits", 30 * MIB).parent
    proxy, invitation = net.proxy()
    proxy.hold(UP, 20 * MIB)
    expected = describe(night)
    send = net.start(night, "--atomic", "--move", to=invitation)
    wait_until(lambda: len(list(net.archive.inbox.glob(".xfer/*/*/manifests/*"))) >= 2)
    wait_until(lambda: list(net.archive.inbox.rglob("*.fits")))
    next(net.archive.inbox.rglob("*.fits")).unlink()
    proxy.release()
    assert net.finish(send).returncode == 0
    assert describe(net.archive.inbox / "night") == expected


@pytest.mark.parametrize("is_set", [False, True])
def test_a_file_that_is_taken_from_its_stage_after_a_crash_is_sent_again(site, is_set):
    net = site("none", summit=ALONE if is_set else PLAIN)
    drop(net, "PNM_1", {"a": b"precious"})
    run_until_killed(net, "intended")
    staged = [file for file in net.root.glob("summit/in/.xfer/*/*/**/*") if file.is_file()]
    next(file for file in staged if file.read_bytes() == b"precious").unlink()
    net.start()
    wait_until((net.root / "summit/in/a").exists, 30)
    assert (net.root / "summit/in/a").read_bytes() == b"precious"


def test_a_crash_between_link_and_unlink_delivers_once(site, mounts, tmp_path):
    inbox = mounts.network(tmp_path / "mount", tmp_path / "server")
    net = site("none", summit=PLAIN.replace('dir = "in"', f'dir = "{inbox}"'))
    net.put("summit/out/a")
    fault = """
def link(old, new, real=os.link, **options):
    real(old, new, **options)
    if new == b"a":
        os.kill(os.getpid(), signal.SIGKILL)
os.link = link"""
    assert run_with(net, fault).wait(60) == -signal.SIGKILL
    (inbox / "a").unlink()
    net.start()
    net.await_files("summit/out", 0)
    assert not (inbox / "a").exists()
