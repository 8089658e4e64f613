"""What users mainly do with the installed command, in each setting of `conftest.py`."""

import hashlib
import os
import time
from pathlib import Path

from scenarios.nodes import Receiver, describe
from tests.conftest import has_bug
from tests.journeys import users
from tests.support import MIB, wait_until

LARGE = 9 * MIB  # This takes more than one packet.


def night(world):
    sizes = {"a.fits": 5000, "empty": 0, "deep/er/ñandú 1.fits": 70_000, "large.fits": LARGE}
    return {f"night/{name}": world.produce(f"night/{name}", size) for name, size in sizes.items()}


def wait_for_attribute_caches(world):
    """A network mount may take a second to show what another client has done."""
    if "out" in world.setting.on_network:
        time.sleep(1.1)


def test_a_send_delivers_a_tree_once_and_keeps_what_it_displaces(world):
    sent = night(world)
    with world.begin("night/sparse") as file:
        file.truncate(3 * MIB)
        file.write(b"header")
    (world.out / "night/latest").symlink_to("a.fits")
    (world.out / "night/nothing yet").mkdir()
    (world.out / "night/a.fits").chmod(0o444)
    before = describe(world.out / "night")
    for name in world.nodes:  # These two know each other only by the invitation.
        world.configure(name, f'name = "{name}"\n')

    with Receiver(world.nodes["archive"], world.inbox) as archive:
        assert "sent 6 files" in world.xfer("send", "out/night", "--to", archive.invitation)
        assert describe(world.inbox / "night") == before == describe(world.out / "night")
        assert "sent 0 files" in world.xfer("send", "out/night", "--to", "archive")

        newer = world.produce("night/large.fits", LARGE)
        wait_for_attribute_caches(world)
        slowly = ["--bwlimit", "6M"] if world.setting.has_terminal else []
        seen = world.xfer("send", "out/night", "--to", "archive", *slowly)
        message, summary = seen.splitlines()
        assert message.startswith("xfer: ") and "large.fits.~1~" in message
        assert "sent 1 file" in summary
        if world.setting.has_terminal:
            assert "━" in world.last_output.partition("xfer: ")[0], "the bar did not show"
    assert not has_bug(archive.errors.read_text())
    assert (world.inbox / "night/large.fits").read_bytes() == newer
    assert (world.inbox / "night/large.fits.~1~").read_bytes() == sent["night/large.fits"]
    assert "Now: delivered to archive" in world.xfer("trace", "a.fits")


def test_a_move_deletes_only_what_has_arrived_and_is_finished(world):
    sent, move = night(world), ("send", "out/night", "--to", "archive", "--move")
    world.xfer(*move, "--timeout", "0.5s", exits=1)
    assert world.held("out") == sent

    world.start("archive")
    with world.begin("night/open.fits") as camera:
        camera.write(b"header")
        wait_for_attribute_caches(world)
        seen = world.xfer(*move, exits=1)
        assert sent.items() <= world.held("in").items()
        if world.setting.sees_writers:
            assert world.held("out") == {"night/open.fits": b"header"} and "open.fits" in seen
        else:
            assert world.held("out") == sent | {"night/open.fits": b"header"}
            assert "--assume-closed-after" in seen
        camera.write(b" and data")
    for name in world.held("in"):  # A consumer takes these, and must not get them again.
        (world.inbox / name).unlink()

    wait_for_attribute_caches(world)
    vouching = [] if world.setting.sees_writers else ["--assume-closed-after", "0s"]
    world.xfer(*move, *vouching)
    assert world.held("in") == {"night/open.fits": b"header and data"}
    wait_until(lambda: not os.listdir(world.out))
    assert "deleted" in world.xfer("trace", "large.fits")


def test_a_watch_ships_every_byte_and_deletes_only_what_is_finished(world):
    keys = 'after = "delete"\nexclude = "*.tmp"\n'
    world.watch(keys)
    sent, draft = night(world), {"draft.tmp": world.produce("draft.tmp")}
    with world.begin("open.fits") as camera:
        camera.write(b"header")
        world.start()
        if world.setting.sees_writers:
            world.await_held(writing=1, excluded=1)
            world.await_left(draft | {"open.fits": b"header"})
            assert world.held("in") == sent
        else:
            world.await_held(deferred=5, excluded=1)
            assert world.held("out") == draft | sent | {"open.fits": b"header"}
            assert "cannot be seen" in world.xfer("trace", "a.fits")
        for command in ("status", "check"):
            assert ("cannot see writers" in world.xfer(command)) != world.setting.sees_writers
        camera.write(b" and data")

    if not world.setting.sees_writers:
        wait_for_attribute_caches(world)
        world.watch(f'{keys}assume_closed_after = "1s"')
        world.xfer("reload")
    world.await_held(excluded=1)
    world.await_left(draft)
    delivered = world.held("in")
    assert delivered.pop("open.fits.~1~", b"header") == b"header"
    assert delivered == sent | {"open.fits": b"header and data"}
    world.xfer("status", "--check")
    assert world.stop("summit") == world.stop("archive") == 0


def test_a_notice_delivers_and_frees_what_it_lists_and_a_bad_one_moves_nothing(world):
    world.watch('notice = "*.sha256"\nafter = "delete"')
    sent = night(world)
    lines = [f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in sent.items()]
    good = world.produce("good.sha256", "".join(lines).encode())
    bad = world.produce("bad.sha256", f"{'0' * 64}  wrong.fits\n".encode())
    kept = {name: world.produce(name) for name in ("wrong.fits", "unlisted.fits")}

    world.start()
    world.await_held(answered=1, bad=1, unlisted=2)
    assert world.held("in") == sent | {"good.sha256": good}
    world.await_left(kept | {"good.sha256_done": good, "bad.sha256_bad": bad})
    assert "bad.sha256" in world.xfer("status", "--check", exits=1)
    assert "wrong.fits" in world.xfer("trace", "bad.sha256")
    assert not world.xfer("log", "--verb", "failed"), "a failure was logged where there was none"


def test_status_and_trace_say_why_a_file_is_still_here(world):
    world.watch('after = "delete"\nassume_closed_after = "0s"')
    sent = {name: world.produce(name) for name in ("a.fits", "locked/b.fits")}
    (world.out / "locked").chmod(0o555)

    world.start("summit")
    world.await_held(waiting=2)
    assert "waiting for archive" in world.xfer("status")
    seen = world.xfer("trace", "a.fits")
    assert "archive" in seen.partition("Now: ")[2] and "delivered" not in seen
    assert world.held("out") == sent

    world.start("archive")
    world.await_held(undeletable=1)
    world.await_left({"locked/b.fits": sent["locked/b.fits"]})
    assert world.held("in") == sent
    assert "Permission denied" in world.xfer("status", "--check", exits=1)
    assert "Permission denied" in world.xfer("trace", "b.fits")
    wait_until(lambda: "deleted" in world.xfer("trace", "a.fits", at="archive"), pause_s=0.3)

    (world.out / "locked").chmod(0o2775)
    world.xfer("retry")
    world.await_held()
    world.await_left({})
    world.xfer("status", "--check")


def test_an_audit_finds_and_repairs_damage_and_a_fetch_brings_the_files_back(world):
    sent = night(world)
    world.start("archive")
    world.xfer("send", "out/night", "--to", "archive")
    assert "4 sound" in world.xfer("audit", "archive")

    (world.inbox / "night/a.fits").unlink()
    with (world.inbox / "night/large.fits").open("r+b") as file:
        file.write(b"rot" * 10)
    seen = world.xfer("audit", "archive", exits=1)
    assert "missing night/a.fits" in seen and "damaged night/large.fits" in seen
    assert "2 sound" in seen

    assert "2 repaired" in world.xfer("audit", "archive", "--repair")
    delivered = world.held("in")
    assert delivered.pop("night/large.fits.~1~").startswith(b"rot")
    assert delivered == sent == world.held("out")

    world.xfer("fetch", "night", "--from", "archive", "--into", "out/back")
    assert world.held("out/back") == sent


def test_a_node_runs_as_the_user_and_on_the_terminal_that_the_setting_names(world):
    world.start("archive")
    process = Path(f"/proc/{world.processes['archive'].pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    if world.setting.has_users:
        assert status["Uid"].split() == [str(users.NODE)] * 4 and not int(status["CapPrm"], 16)
    assert (process / "fd/2").readlink().is_relative_to("/dev/pts") == world.setting.has_terminal
