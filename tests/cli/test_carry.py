"""Carried disks."""

import shutil

import pytest

from tests.shims import customise
from tests.support import MIB, one_line, wait_until


@pytest.fixture
def ship(site):
    ship = site("ship-with-disk")
    (ship.root / "disk").mkdir()
    return ship


def carry(ship, *names, disk="disk"):
    for name in names:
        result = ship.nodes[name].run("carry", ship.root / disk)
        assert result.returncode == 0 and "safe to unplug" in result.stdout, result.stderr
    return result.stdout


def packer(ship, large=120 * MIB):
    return {name: ship.put(f"summit/out/{name}", size) for name, size in (("a", 9), ("d/b", large))}


def test_with_no_link_and_no_running_node_a_round_trip_frees_the_originals(ship):
    sent = packer(ship)
    carry(ship, "summit", "archive")
    assert ship.held("archive/in") == ship.held("summit/out") == sent
    carry(ship, "summit")
    assert not ship.files("summit/out") and not list(ship.root.glob("disk/*/*.jar"))


def test_only_urgent_files_take_the_thin_link_and_a_disk_on_its_way_is_not_loaded_again(ship):
    sent = packer(ship, 20 * MIB)
    ship.start()
    sent["x.alert"] = ship.put("summit/out/x.alert")
    ship.await_files("archive/in", 1)
    carry(ship, "summit")
    wait_until(lambda: len(ship.events("holds")) >= 2)
    (ship.root / "second").mkdir()
    assert "; loaded 0 packets" in carry(ship, "summit", disk="second")
    carry(ship, "archive")
    ship.await_freed()  # The receipts take the link.
    assert ship.held("archive/in") == sent


SLOW_TO_START = """
import time
from xfer.origin.ship.recovery import RecoveredShipments

inspect = RecoveredShipments._inspect
RecoveredShipments._inspect = lambda *arguments: time.sleep(0.15) or inspect(*arguments)
"""
SLOW_TO_ANSWER = """
import time
from xfer.sink.stores.directory import staging

open_directory = staging.open_directory
staging.open_directory = lambda *a, **k: time.sleep(0.3) or open_directory(*a, **k)
"""
MANY_QUESTIONS = """
from xfer.origin.ship import shipment_table

shipment_table._MOST_DUE_PER_TICK = 1
"""


@pytest.mark.parametrize(
    ("loser", "timing"),
    [*(("summit", t) for t in (SLOW_TO_START, SLOW_TO_ANSWER, MANY_QUESTIONS)), ("archive", "")],
    ids=["slow to start", "slow to answer", "many questions", "on the way back"],
)
def test_a_lost_disk_costs_one_round_trip_and_no_file(ship, loser, timing, tmp_path, monkeypatch):
    sent = packer(ship, 9 * MIB) | {n: ship.put(f"summit/out/{n}", 9 * MIB) for n in "cef"}
    carry(ship, *["summit", "archive"][: 1 + (loser == "archive")])
    customise(tmp_path, monkeypatch, timing)
    shutil.rmtree(ship.root / "disk")
    (ship.root / "disk").mkdir()
    assert ship.held("summit/out") == sent
    carry(ship, "summit", "archive", "summit", "archive", "summit")
    assert ship.held("archive/in") == sent and not ship.files("summit/out")


def test_a_file_larger_than_the_disk_goes_over_several_trips(small_disk, ship):
    small_disk("small", 40 * MIB)
    sent = packer(ship, 70 * MIB)
    assert "The disk is full" in carry(ship, "summit", disk="small")
    carry(ship, *["archive", "summit"] * 3, disk="small")
    assert ship.held("archive/in") == sent and not ship.files("summit/out")


def test_a_damaged_packet_on_the_disk_is_named_and_comes_again(ship):
    sent = packer(ship, 20 * MIB)
    carry(ship, "summit")
    jar = sorted(ship.root.glob("disk/*/*.jar"))[1]
    jar.write_bytes(jar.read_bytes()[:-100])
    assert "damaged packet" in one_line(ship.nodes["archive"].run("carry", ship.root / "disk"), 1)
    carry(ship, *["summit", "archive"] * 2, "summit")
    assert ship.held("archive/in") == sent and not ship.files("summit/out")


def test_carry_names_what_is_wrong(ship):
    summit = ship.nodes["summit"]
    assert "not a directory" in one_line(summit.run("carry", ship.root / "unmounted"), 1)
    (ship.root / "disk").chmod(0o555)
    result = summit.run("carry", ship.root / "disk")
    assert "Permission denied" in one_line(result, 1) and "safe" not in result.stdout
    ship.edit("summit", "disk = true", "")
    assert "disk = true" in one_line(summit.run("carry", ship.root / "disk"), 2)


def test_a_disk_takes_packets_whole_though_the_hop_is_split(ship):
    ship.edit("summit", "disk = true", 'disk = true\nsplit = "256KiB"')
    sent = packer(ship, MIB)
    carry(ship, "summit", "archive", "summit")
    assert ship.held("archive/in") == sent and not ship.files("summit/out")


def test_a_relay_remembers_across_a_restart_what_it_put_on_a_disk(site):
    site = site("two-sinks")
    site.edit("summit", '["archive", "mirror"]', '["archive"]')
    site.edit("base", '7002"', '7002"\ndisk = true\nmin_priority = 9')
    site.edit("archive", 'KEY OF base"', 'KEY OF base"\ndisk = true')
    first = site.proxy("summit", 7001)
    site.start("summit", "base", "archive")
    site.put("summit/out/a", 5 * MIB)
    wait_until(lambda: list(site.root.glob("base/queue/*/*.jar")))
    (site.root / "disk").mkdir()
    carry(site, "base")
    site.stop("summit")  # Or a question could pass the stopping relay unanswered.
    site.stop("base")
    answers = len(site.events("holds"))
    site.start("base", "summit")
    wait_until(lambda: len(site.events("holds")) > answers + 3)
    carry(site, "archive")
    site.await_freed()
    assert first.passed[0] < 6 * MIB


def test_carry_says_while_a_send_has_more_for_the_next_trip(ship):
    file = ship.root / "summit/file"
    ship.put("summit/file")
    ship.start("summit")
    assert not ship.nodes["summit"].run("send", file, "--to", "archive", "--no-wait").returncode
    assert "waits for the next trip" in carry(ship, "summit")
    wait_until(lambda: "next trip" not in carry(ship, "archive", "summit"))
    carry(ship, "archive")
    assert (ship.root / "archive/in/file").read_bytes() == file.read_bytes()


def test_carry_works_beside_recv(ship):
    with ship.nodes["archive"].start("recv", ship.root / "guests", "--listen", "127.0.0.1:0") as p:
        try:
            p.stdout.readline()
            sent = packer(ship, 9)
            carry(ship, "summit", "archive")
        finally:
            p.terminate()
    assert ship.held("archive/in") == sent
