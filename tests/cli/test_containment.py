"""A bug in one file's or one shipment's work fails only that, and depth costs no stack."""

import os
import subprocess

import pytest

from tests.shims import environment_with
from tests.support import one_line, wait_until, write

# Each raises for a file named `bad`: in a worker, in a callback, and in work on many files.
BUGS = {
    "worker": """
        from xfer.origin.ship import packing
        real = packing.packer
        def packer(originals, *more, **options):
            made = real(originals, *more, **options)
            if originals[0].path == b"bad":
                made.make = lambda *_: int("a bug")
            return made
        packing.packer = packer
    """,
    "callback": """
        from xfer.origin.ship.shipper import Shipper
        real = Shipper._on_made
        def on_made(self, read, made):
            if read.shipment.order.packer.originals()[0].path == b"bad":
                if not isinstance(made, Exception):
                    int("a bug")
            real(self, read, made)
        Shipper._on_made = on_made
    """,
    "lot": """
        from xfer.origin.inputs.watch.scanner import WatchScanner
        real = WatchScanner.confirm
        def confirm(self, wanted):
            if any(original.path == b"bad" for original, _ in wanted):
                int("a bug")
            return real(self, wanted)
        WatchScanner.confirm = confirm
    """,
}


@pytest.mark.parametrize("where", BUGS)
def test_f45_a_bug_in_one_files_work_fails_that_file_and_the_rest_go_on(site, where):
    hop = site("single-hop")
    hop.nodes["summit"]._options["env"] = environment_with(hop.root, BUGS[where])
    hop.edit("summit", '"1s"', '"0s"')
    hop.put("summit/out/bad")
    if where == "lot":
        hop.put("summit/out/beside")
    hop.start()
    hop.await_said("summit", "ValueError")
    hop.put("summit/out/good")
    node = hop.processes["summit"]
    wait_until(lambda: list(hop.held("summit/out")) == ["bad"] or node.poll())
    assert "good" in hop.held("archive/in")
    hop.await_said("summit", "bad: ")
    hop.await_logged("unexpected ValueError")
    assert hop.stop("summit") == 0
    (hop.root / "summit.stderr").unlink()  # The fixture would take the planted bug for a real one.


def test_f45_a_bug_in_one_send_fails_that_send_and_not_the_node(site):
    hop = site("single-hop")
    code = """
        from xfer.origin.inputs.send import task
        real = task.roots_of
        task.roots_of = lambda job: int("a bug") if job.into else real(job)
    """
    hop.nodes["summit"]._options["env"] = environment_with(hop.root, code)
    hop.start()
    arguments = ("send", write(hop.root / "a"), "--to", "archive")
    failed = hop.nodes["summit"].run(*arguments, "--into", "x")
    assert failed.returncode == 1 and "cannot go on: unexpected ValueError" in failed.stderr
    hop.do(*arguments)
    assert hop.stop("summit") == 0
    (hop.root / "summit.stderr").unlink()


def test_f45_packets_are_found_at_any_depth(net):
    write(net.root / "a")
    assert net.summit.run("pack", "a", "--output", "packets").returncode == 0
    deep = "disk" + "/d" * 1100
    subprocess.run(["mkdir", "-p", deep], cwd=net.root, check=True)
    try:
        os.rename(net.root / "packets", net.root / deep / "packets")
        result = net.summit.run("unpack", "disk", "--into", "back")
        assert result.returncode == 0, result.stderr[-500:]
        assert (net.root / "back/a").read_bytes() == b"data"
        assert "no such file" in one_line(net.summit.run("cancel", "disk/**/none"), 1)
    finally:
        subprocess.run(["rm", "-rf", net.root / "disk"], check=True)
