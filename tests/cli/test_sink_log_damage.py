"""A sink whose log is damaged delivers nothing twice, and tells no origin of another's files."""

import shutil

import pytest

from scenarios.proxy import UP
from tests.cli.test_log_damage import _breaches, _flip, _stream
from tests.shims import environment_with
from tests.support import MIB, wait_until, write

DIE_AT_A_RECEIPT = """
    import os, sys
    if os.path.exists({flag!r}) and "run" in sys.orig_argv:
        from bus.broadcast import Broadcast
        on_batch = Broadcast._on_batch
        def die_first(self, link, neighbour, batch):
            if b" receipt " in batch.text:
                os.unlink({flag!r})
                os.kill(os.getpid(), 9)
            on_batch(self, link, neighbour, batch)
        Broadcast._on_batch = die_first
"""
DIE_BEFORE_A_RECEIPT = """
    import os, sys
    if os.path.exists({flag!r}) and "run" in sys.orig_argv:
        from xfer.sink.committer import Committer
        def die(*_):
            os.unlink({flag!r})
            os.kill(os.getpid(), 9)
        Committer.conclude = die
"""


@pytest.mark.parametrize(
    ("dying", "shim", "author", "line"),
    [
        ("summit", DIE_AT_A_RECEIPT, "archive", b" receipt "),
        ("archive", DIE_BEFORE_A_RECEIPT, "summit", b" planned "),
    ],
    ids=["lost-receipt", "lost-plan-of-an-intent"],
)
def test_f48_a_sink_waits_for_its_log_and_delivers_nothing_again(site, dying, shim, author, line):
    net = site("single-hop")
    net.edit("summit", 'settle = "1s"', 'settle = "0s"')
    flag = str(write(net.root / "flag"))
    net.nodes[dying]._options["env"] = environment_with(net.root, shim.format(flag=flag))
    net.start()
    net.put("summit/out/a")
    net.processes[dying].wait(30)
    net.stop("archive" if dying == "summit" else "summit")
    (net.root / "archive/in/a").unlink()
    file = _stream(net.root / "archive", author)
    sound = file.read_bytes()
    file.write_bytes(sound.replace(line, line.upper()))
    shutil.rmtree(net.root / "archive/index")

    net.start("archive")
    assert "log_damage" in _breaches(net.nodes["archive"])
    net.start("summit")
    if author == "archive":  # No neighbour has that part.
        net.await_logged("must be mended first", "summit")
        assert net.held("summit/out").keys() == {"a"}
        file.write_bytes(sound)
    net.await_freed()
    assert not net.held("archive/in")
    wait_until(lambda: not list(net.root.glob("archive/in/.xfer/*.staging/*")))


def test_f48_a_sink_removes_leftover_stages_once_its_log_is_mended(site):
    net = site("single-hop")
    net.put("summit/out/a")
    net.start()
    net.await_freed()
    net.stop("summit")
    net.stop("archive")
    _flip(_stream(net.root / "archive", "summit"), 0.5)
    shutil.rmtree(net.root / "archive/index")
    leftover = write(net.root / "archive/in/.xfer/archive.staging/summit.cancelled/pieces")

    net.start("archive")
    assert "log_damage" in _breaches(net.nodes["archive"]) and leftover.exists()
    net.start("summit")
    wait_until(lambda: not leftover.parent.exists())


@pytest.mark.parametrize("is_mended", [False, True])
def test_f56_no_guess_is_confirmed_after_damage_has_kept_the_owners_unknown(net, is_mended):
    secret, archive = write(net.root / "secret", 2 * MIB), net.archive
    net.send(secret)
    archive.process.terminate()
    archive.process.wait()
    file = _stream(archive.node.home, "summit")
    _flip(file, 0.5)
    shutil.rmtree(archive.node.home / "index")
    archive.start()
    if is_mended:
        _flip(file, 0.5)
        wait_until(lambda: not _breaches(archive.node))

    proxy = net.proxy()[0]
    invitation = archive.node.run("invite", "--address", f"127.0.0.1:{proxy.port}").stdout.strip()
    guest = {"to": invitation, "node": net.node("guest")}
    guess = net.try_send(secret, "--checksum", "--dry-run", **guest)
    assert guess.returncode == 0 and "already" not in guess.stdout
    assert proxy.passed[UP] < MIB

    assert net.try_send(write(net.root / "other"), **guest).returncode == 0
    clash = net.try_send(write(net.root / "x/secret"), "--timeout", "2s", **guest)
    assert "summit" not in clash.stdout + clash.stderr
