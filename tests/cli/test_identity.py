"""Nodes that are restored from a backup, wiped, copied, or given the wrong time."""

import shutil
import signal
import time

import pytest

from scenarios.network import configurations
from scenarios.nodes import Node
from scenarios.proxy import UP
from tests import clocks
from tests.cli.test_carry import carry
from tests.support import MIB, wait_until, write

_STATE = ("log", "index", "queue", "disks")


@pytest.fixture(autouse=True)
def _clocks(tmp_path, monkeypatch):
    clocks.install(tmp_path / "python", monkeypatch)


def single_hop(site):
    texts = configurations("single-hop")
    return site("single-hop", summit=texts["summit"].replace('"1s"', '"0s"'))


def copy_state(old, new):
    for part in _STATE:
        shutil.rmtree(new / part, ignore_errors=True)
        if (old / part).exists():
            shutil.copytree(old / part, new / part)


def back_up(site):
    copy_state(site.root / "summit", site.root / "backup")


def restore(site, days):
    copy_state(site.root / "backup", site.root / "summit")
    clocks.shift(site.nodes["summit"], days)


def put(site, names):
    return {name: site.put(f"summit/out/{name}", 100) for name in names}


def staged(site):
    return list(site.root.glob("archive/in/.xfer/*/*"))


@pytest.mark.parametrize(("days", "conflict"), [(0, "replace"), (-1, "keep")])
def test_f15_a_restored_origin_delivers_new_files_under_old_names(site, days, conflict):
    site = single_hop(site)
    site.configure("archive", site.texts["archive"] + f'conflict = "{conflict}"\n')
    site.start("summit")
    site.stop("summit")
    back_up(site)
    old = put(site, map(str, range(10)))
    site.start()
    site.await_freed()
    site.stop("summit")
    site.stop("archive")
    restore(site, days)
    new = put(site, map(str, range(5, 15)))
    site.start("summit")
    wait_until(lambda: site.events("packed"))  # Planned before anybody can tell it its past.
    site.start("archive")
    site.await_freed()
    aside = {f"{name}.~1~": old[name] for name in old if name in new and conflict == "keep"}
    assert site.held("archive/in") == old | new | aside


@pytest.mark.parametrize("days", [0, -1])
def test_f15_what_the_backup_never_knew_is_freed_at_every_hop(site, days):
    site = site("relay-chain")
    back_up(site)
    first_hop, last_hop = site.proxy("summit", 7001), site.proxy("city", 7002)
    first_hop.hold(UP, 23 * MIB)  # So that it can never be finished.
    last_hop.hold(UP, 10 * MIB)
    site.put("summit/out/large", 24 * MIB)
    site.start()
    wait_until(lambda: staged(site) and list(site.root.glob("city/queue/*/*.jar")))
    for name in ("summit", "city"):
        site.stop(name)
    first_hop.cut()
    last_hop.cut()
    (site.root / "summit/out/large").unlink()
    restore(site, days)
    site.stop("base", signal.SIGKILL)
    shutil.rmtree(site.root / "base/log")  # So its neighbour cannot tell the origin either.
    new = put(site, ["new"])
    site.start("summit", "base")
    wait_until(lambda: site.events("relayed", "base"))
    assert staged(site) and site.queued()
    site.start("city")
    site.await_freed()
    assert site.held("archive/in") == new


def test_f15_a_restored_origin_is_told_and_heard_by_carried_disk(site):
    site = site("ship-with-disk")
    (site.root / "disk").mkdir()
    back_up(site)
    old = put(site, ["a"])
    carry(site, "summit", "archive")
    site.put("summit/out/large", 20 * MIB)
    carry(site, "summit")
    sorted(site.root.glob("disk/*/*.jar"))[-1].unlink()
    carry(site, "archive")
    assert staged(site)
    (site.root / "summit/out/large").unlink()
    restore(site, -1)
    new = put(site, ["a"])
    for _ in range(4):
        carry(site, "summit", "archive")
        if not site.files("summit/out"):
            break
    assert not (site.files("summit/out") or staged(site))
    assert site.held("archive/in") == new | {"a.~1~": old["a"]}


def test_f15_a_send_from_a_restored_home_with_its_clock_behind_is_the_newer(net):
    file = write(net.root / "file", b"first")
    net.send(file)
    copy_state(net.summit.home, net.root / "backup")
    net.send(write(file, b"second"))
    copy_state(net.root / "backup", net.summit.home)
    clocks.shift(net.summit, -1)
    net.send(write(file, b"the third"), "--move")
    assert (net.archive.inbox / "file").read_bytes() == b"the third" and not file.exists()


def test_a_relay_that_missed_a_plan_is_told_it_again_and_cancels_nothing(site):
    site = site("relay-chain")
    site.edit("base", "[peers.city]", '[peers.city]\nrate = "0"')
    sent = put(site, ["a"])
    site.start()
    wait_until(lambda: site.queued() and site.events("planned", "archive"))
    site.stop("summit")
    site.start("summit")
    wait_until(lambda: len(site.events("restated", "base")) == 2)
    for name in ("summit", "base"):
        site.stop(name)
    min(site.root.glob("base/log/summit+archive/summit/*.log")).unlink()
    shutil.rmtree(site.root / "base/log/.lengths")  # Or it would mend the stream as a lost one.
    shutil.rmtree(site.root / "base/index")
    site.edit("base", 'rate = "0"', "")
    site.start("base", "summit")
    site.await_freed()
    plans = [event["shipment"] for event in site.events("planned")]
    assert site.held("archive/in") == sent and len(plans) > len(set(plans)) == 1


def test_f16_with_packets_queued_a_clock_jumps_back_a_day_and_forward_a_year(site):
    site = site("relay-chain")
    for name, text in site.texts.items():
        site.configure(name, 'keep_log = "30d"\n' + text.replace('"0s"', '"1s"'))
    sent = put(site, ["before"])
    site.start("summit", "base", "city")

    def are_all_queued():
        return len(list(site.root.glob("city/queue/*/*.jar"))) == len(sent)

    wait_until(are_all_queued)
    for name, days in (("back", -1), ("forward", 365)):
        began_s = time.monotonic()
        sent |= put(site, [name])
        for node in ("summit", "city"):
            clocks.shift(site.nodes[node], days)
        wait_until(are_all_queued, 30)
        assert time.monotonic() - began_s >= 1  # It still had to settle.
    assert site.held("summit/out") == sent
    site.stop("summit")
    site.stop("city")
    for name in ("summit", "city"):
        shutil.rmtree(site.root / name / "index")
    site.start("summit", "city", "archive")
    site.await_freed()
    assert site.held("archive/in") == sent
    assert len({event["shipment"] for event in site.events("receipt", "archive")}) == len(sent)


@pytest.mark.parametrize("name", ["base", "archive"])
def test_f16_a_node_wiped_while_its_clock_is_behind_is_still_heard(site, name):
    site = site("relay-chain")
    sent = put(site, ["first"])
    site.start()
    site.await_freed()
    site.stop(name, signal.SIGKILL)
    copy_state(site.root / "nothing", site.root / name)
    clocks.shift(site.nodes[name], -1)
    sent |= put(site, ["second"])
    site.start(name)
    site.await_freed()
    assert site.held("archive/in") == sent
    verb = "relayed" if name == "base" else "received"
    wait_until(lambda: sum(event["node"] == name for event in site.events(verb)) == 2)


def test_f17_two_copies_of_a_home_send_at_once(net):
    net.send(write(net.root / "first"))
    shutil.copytree(
        net.summit.home, net.root / "twin.home", ignore=shutil.ignore_patterns("control")
    )
    nodes = {"one": net.summit, "other": Node(net.root / "twin.home")}
    _, invitation = net.proxy(bytes_per_s=8 * MIB)
    sent = {name: write(net.root / name, 10 * MIB).read_bytes() for name in nodes}
    sends = [net.start(net.root / n, "--move", to=invitation, node=nodes[n]) for n in nodes]
    for result in map(net.finish, sends):
        assert result.returncode == 0, result.stderr
    assert {name: (net.archive.inbox / name).read_bytes() for name in nodes} == sent
    assert not any((net.root / name).exists() for name in nodes)
    assert len(net.events("restated", net.archive.node)) < 12


def test_f17_two_copies_of_a_home_watch_at_once_and_say_so(site):
    site = single_hop(site)
    sent = put(site, ["shared"])
    site.start("summit")
    wait_until(lambda: site.events("packed"))
    site.stop("summit")
    twin = site.root / "twin"
    shutil.copytree(site.root / "summit", twin, ignore=shutil.ignore_patterns("control"))
    site.nodes["twin"] = Node(twin)
    theirs = site.put("twin/out/shared", b"the copy's own, under a name in an open shipment")
    site.start()
    sent |= put(site, ["one"]) | {"other": site.put("twin/out/other", 100)}
    site.await_freed()
    site.await_files("twin/out", 0)
    assert sorted(site.held("archive/in").values()) == sorted([*sent.values(), theirs])
    wait_until(lambda: "a copy of summit" in site.said("summit") + site.said("twin"))
    assert len(site.events("restated", "archive")) < 12


def test_f15_a_standing_sink_believes_the_disk_of_an_origin_whose_clock_is_behind(site):
    site = site("ship-with-disk")
    site.edit("summit", 'address = "127.0.0.1:7001"', "")
    (site.root / "disk").mkdir()
    back_up(site)
    site.start("archive")
    sent = put(site, ["a"])
    carry(site, "summit", "archive", "summit", "archive")
    restore(site, -1)
    sent |= put(site, ["b"])
    for _ in range(4):
        carry(site, "summit", "archive")
    assert site.held("archive/in") == sent and not site.files("summit/out")
