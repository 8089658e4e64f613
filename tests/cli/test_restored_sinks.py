"""A sink that is restored from a backup while a shipment that it has confirmed is still open."""

import shutil

import pytest

from tests.shims import environment_with
from tests.support import wait_until, write

DIE_AT_A_PAYLOAD = """
    import os, sys
    if os.path.exists({flag!r}) and "run" in sys.orig_argv:
        from xfer.sink.stores.directory import staging
        def die(*_):
            os.unlink({flag!r})
            os.kill(os.getpid(), 9)
        staging.write_small_files = die
"""


@pytest.fixture
def pair(site):
    """Summit deletes what it has sent to the given sinks. It reaches `far` through `near`."""

    def make(sinks):
        inbox = '[peers.summit]\nkey = "KEY OF summit"\n[[inbox]]\ndir = "in"\nfrom = ["summit"]\n'
        return site(
            "single-hop",
            summit=(
                'name = "summit"\n[peers.far]\nkey = "KEY OF far"\nvia = ["near"]\n'
                '[peers.near]\nkey = "KEY OF near"\naddress = "127.0.0.1:7001"\n'
                f'[[watch]]\ndir = "out"\nto = {sinks}\nsettle = "0s"\nafter = "delete"\n'
            ),
            near=(
                'name = "near"\nlisten = "127.0.0.1:7001"\n[peers.far]\nkey = "KEY OF far"\n'
                + inbox
            ),
            far=(
                'name = "far"\n[peers.near]\nkey = "KEY OF near"\naddress = "127.0.0.1:7001"\n'
                + inbox
            ),
        )

    return make


def empty_the_inbox(site, sink):
    """Put back a backup from before the sink's first delivery, once it has counted that."""
    home = site.root / sink
    wait_until(lambda: any(count.read_bytes() for count in home.glob("counts/*")))
    site.stop(sink)
    (home / "in/f").unlink()
    (home / f"in/.xfer/{sink}.count").unlink()
    site.start(sink)
    site.await_said(sink, "older than the last receipt")


def test_a_receipt_that_comes_with_the_news_of_a_restore_frees_nothing(pair):
    site = pair(["far"])
    site.put("summit/out/f")
    site.start("summit", "near")
    wait_until(lambda: list(site.root.glob("near/queue/**/*.jar")))
    site.stop("summit")
    site.start("far")
    empty_the_inbox(site, "far")
    wait_until(lambda: site.events("restored", "near"))
    site.start("summit")
    site.await_files("summit/out", 0)
    assert site.held("far/in") == {"f": b"data"}


def test_a_dead_sink_does_not_delay_the_repair_of_a_restored_one(pair):
    site = pair(["far", "near"])
    site.put("summit/out/f")
    site.start("summit", "near")
    wait_until(lambda: site.events("receipt"))
    empty_the_inbox(site, "near")
    site.await_files("near/in", 1)
    assert site.held("near/in") == site.held("summit/out") == {"f": b"data"}
    site.start("far")
    site.await_freed()
    assert site.held("near/in") == site.held("far/in") == {"f": b"data"}


def test_a_void_receipt_does_not_count_again_once_the_other_sink_is_taken_out(pair):
    site = pair(["far", "near"])
    home = site.root / "near"
    site.put("summit/out/f")
    site.start("summit", "near")
    wait_until(lambda: any(count.read_bytes() for count in home.glob("counts/*")))
    site.stop("near")
    (home / "in/f").unlink()
    (home / "in/.xfer/near.count").unlink()
    (home / "in/f").mkdir()  # So it cannot be repaired for now.
    site.start("near")
    wait_until(lambda: site.events("doubted"))
    site.stop("near")
    site.stop("summit")
    (home / "in/f").rmdir()

    site.edit("summit", "['far', 'near']", "['near']")
    site.start("summit")
    site.await_logged("its watch was changed")
    released = [event for event in site.events("released") if "changed" in str(event)]
    assert released and not any(event.get("holders") for event in released)
    site.start("near")
    site.await_files("summit/out", 0)
    assert site.held("near/in") == {"f": b"data"}


def test_a_sink_that_has_forgotten_what_it_lacked_takes_the_payload(site):
    site = site("single-hop")
    home, backup, flag = site.root / "archive", site.root / "backup", write(site.root / "flag")
    write(home / "in/f", b"old!")
    shutil.copytree(home, backup)
    shim = DIE_AT_A_PAYLOAD.format(flag=str(flag))
    site.nodes["archive"]._options["env"] = environment_with(site.root, shim)
    site.start()
    site.do("send", write(site.root / "f", b"new!"), "--to", "archive", "--checksum", "--no-wait")
    site.processes["archive"].wait(30)
    assert site.events("lacks")
    shutil.rmtree(home)
    backup.rename(home)

    site.start("archive")
    wait_until(lambda: site.held("archive/in").get("f") == b"new!")


def test_a_relay_does_not_go_by_a_receipt_that_its_sink_has_lost(pair):
    site = pair(["far"])
    home, backup = site.root / "far", site.root / "backup"
    shutil.copytree(home, backup)
    site.put("summit/out/f")
    site.start("summit", "near")
    wait_until(lambda: list(site.root.glob("near/queue/**/*.jar")))
    site.stop("summit")
    site.start("far")
    wait_until(lambda: site.events("receipt", "near"))
    site.stop("far")
    shutil.rmtree(home)
    backup.rename(home)

    # For a while the sink has no inbox, and a link of its own to the origin. The origin takes its
    # new stream from there, and so never reads the one with that receipt.
    site.stop("near")
    site.edit("summit", 'name = "summit"', 'name = "summit"\nlisten = "127.0.0.1:7002"')
    usual = site.texts["far"]
    site.configure("far", usual[: usual.index("[[inbox]]")] + 'address = "127.0.0.1:7002"\n')
    site.start("summit", "far")
    wait_until(lambda: site.events("continued"))
    site.stop("far")
    site.configure("far", usual)
    site.start("near", "far")
    site.await_files("summit/out", 0)
    assert site.held("far/in") == {"f": b"data"}
