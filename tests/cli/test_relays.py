"""Standing nodes with relays between them."""

import json
import os
import shutil
import signal
import time
from datetime import datetime

import pytest

from scenarios.network import configurations
from scenarios.proxy import DOWN, UP
from tests.support import MIB, one_line, wait_until, write


def night(site, large=30 * MIB):
    files = {f"frames/{number}.fits": 5000 for number in range(30)} | {"large.fits": large}
    return {name: site.put(f"summit/out/{name}", size) for name, size in files.items()}


def journey(site, name, node="summit"):
    (story,) = json.loads(site.nodes[node].run("trace", "--json", name).stdout)
    return [(step["node"], step["event"]) for step in story["steps"]]


def delivered_once(site, sink, sent):
    assert site.held(f"{sink}/in") == sent
    receipts = {
        event["shipment"] for event in site.events("receipt", sink) if event["node"] == sink
    }
    lines = [event for event in site.events("file") if event["shipment"] in receipts]
    assert sorted(event["path"] for event in lines if event["kind"] == "file") == sorted(sent)


def test_a_sink_that_is_down_delays_no_other_and_keeps_the_originals(site):
    site = site("two-sinks")
    sent = night(site, 120 * MIB)
    site.start("summit", "base", "archive")
    wait_until(lambda: len(site.files("archive/in")) == len(sent))
    wait_until(
        lambda: (
            sum(jar.stat().st_size for jar in site.root.glob("base/queue/mirror/*.jar")) > 120 * MIB
        )
    )
    assert site.held("archive/in") == site.held("summit/out") == sent
    assert (
        "waiting for a receipt from mirror"
        in site.nodes["summit"].run("trace", "large.fits").stdout
    )
    site.start("mirror")
    site.await_freed()
    delivered_once(site, "mirror", sent)
    wait_until(lambda: ("summit", "deleted") in journey(site, "large.fits"))
    hops = [
        step for step in journey(site, "large.fits") if step[1] in ("relayed", "receipt", "deleted")
    ]
    assert hops == [
        ("base", "relayed"),
        ("archive", "receipt"),
        ("mirror", "receipt"),
        ("summit", "deleted"),
    ]


def test_a_packet_crosses_a_shared_link_once(site):
    site = site("broadcast")
    proxy = site.proxy("summit", 7001)
    site.start()
    wait_until(lambda: site.said("base").count("linked") == 4)
    sent = night(site, 100 * MIB)
    site.await_freed()
    assert all(site.held(f"{sink}/in") == sent for sink in ("archive", "mirror", "cloud"))
    assert proxy.passed[UP] < 110 * MIB


@pytest.mark.parametrize("sink_is_up", [True, False])
def test_a_relay_that_is_killed_and_wiped_loses_nothing(site, sink_is_up):
    site = site("two-sinks")
    onward = site.proxy("base", 7002)
    onward.hold(UP, 20 * MIB)
    sent = night(site, 60 * MIB)
    site.start("summit", "base", "mirror", *["archive"] * sink_is_up)

    def queued():
        return sum(jar.stat().st_size for jar in site.root.glob("base/queue/archive/*.jar"))

    wait_until(lambda: len(site.files("mirror/in")) == len(sent) and queued() > 30 * MIB)
    site.stop("base", signal.SIGKILL)
    for part in ("queue", "log"):
        shutil.rmtree(site.root / "base" / part)
    onward.cut()
    site.start("base")
    if not sink_is_up:
        wait_until(lambda: queued() > 60 * MIB)
        site.start("archive")
    site.await_freed()
    delivered_once(site, "archive", sent)
    delivered_once(site, "mirror", sent)


def test_links_need_never_be_up_together_and_nothing_is_sent_twice(site):
    site = site("relay-chain")
    first, sent = site.proxy("summit", 7001), night(site)
    site.start("summit", "base")
    wait_until(lambda: len({event["shipment"] for event in site.events("sent")}) == 2)
    wait_until(lambda: not list(site.root.glob("summit/queue/*/*.jar")))
    for leaving, coming, is_done in [
        ("summit", "city", lambda: not list(site.root.glob("base/queue/*/*.jar"))),
        ("base", "archive", lambda: len(site.events("receipt", "city")) >= 2),
        ("archive", "base", lambda: len(site.events("receipt", "base")) >= 2),
        ("city", "summit", lambda: not site.files("summit/out")),
    ]:
        assert site.stop(leaving) == 0
        site.start(coming)
        wait_until(is_done)
    delivered_once(site, "archive", sent)
    assert first.passed[UP] < 33 * MIB


@pytest.mark.parametrize(("dialler", "port"), [("summit", 7001), ("summit", 7002), ("south", 7003)])
def test_one_file_takes_two_routes_and_cutting_either_loses_nothing(site, dialler, port):
    site = site("two-routes")
    proxy = site.proxy(dialler, port)
    site.start()
    wait_until(lambda: site.said("archive").count("linked") == 2)
    proxy.hold(UP, 10 * MIB)
    sent = {"a": site.put("summit/out/a", 100 * MIB)}
    wait_until(lambda: proxy.passed[UP] >= 10 * MIB)
    proxy.close()
    site.await_freed()
    delivered_once(site, "archive", sent)


def test_a_fallback_is_used_only_while_the_usual_route_is_down(site):
    site = site("two-routes")
    site.edit("summit", 'via = ["north", "south"]', 'via = ["north"]\nfallback = ["south"]')
    spare = site.proxy("summit", 7002)
    site.start()
    site.await_said("north", "archive: linked")
    first = site.put("summit/out/first", 20 * MIB)
    site.await_freed()
    assert spare.passed[UP] < MIB
    site.stop("north")
    second = site.put("summit/out/second", 2 * MIB)
    site.await_freed()
    assert spare.passed[UP] > 2 * MIB
    assert site.held("archive/in") == {"first": first, "second": second}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (('address = "127.0.0.1:7002"', 'via = ["base"]'), "city: the route to archive is a loop"),
        (("[peers.archive]", "[peers.other]"), "city: there is no route to archive"),
    ],
)
def test_a_loop_or_a_missing_route_is_reported_at_the_origin_until_it_is_mended(
    site, change, cause
):
    site = site("relay-chain")
    sound = site.texts["city"]
    site.edit("city", *change)
    site.start("summit", "base", "city")
    sent = {"a": site.put("summit/out/a")}
    site.await_said("summit", cause)
    assert cause.removeprefix("city: ") in site.nodes["summit"].run("trace", "a").stdout
    assert site.files("summit/out") and not list(site.root.glob("city/queue/*/*"))
    site.configure("city", sound)
    site.processes["city"].send_signal(signal.SIGHUP)
    site.start("archive")
    site.await_freed()
    assert site.held("archive/in") == sent


def test_f3_only_the_failing_sinks_own_receipt_frees_the_original(site):
    site = site("two-sinks")
    answers = site.proxy("base", 7002)
    answers.hold(DOWN, 100_000)  # So the archive is asked again, and confirms twice.
    site.start()
    site.await_said("base", "archive: linked")  # Or the first question would overtake the packet.
    (site.root / "mirror/in").chmod(0o555)
    content = site.put("summit/out/a", 100_000)

    def receipts(heard_by):
        return [event for event in site.events("receipt", heard_by) if event["node"] == "archive"]

    wait_until(lambda: len(receipts("archive")) >= 2)
    answers.release()
    wait_until(lambda: len(receipts("summit")) >= 2)
    wait_until(lambda: len(site.events("refused")) >= 2)
    assert {event["node"] for event in site.events("refused")} == {"mirror"}
    assert "mirror refused it: Permission denied" in site.said("summit") and site.files(
        "summit/out"
    )
    (site.root / "archive/in/a").unlink()  # A consumer takes it, and must not get it again.
    (site.root / "mirror/in").chmod(0o755)
    site.await_freed()
    assert (site.held("mirror/in"), site.held("archive/in")) == ({"a": content}, {})


@pytest.mark.parametrize("has_hole", [False, True])
def test_f4_a_sinks_disk_fills_in_the_middle_of_a_file(small_disk, site, has_hole):
    """Space is reserved at the first piece, but not for a file with holes: that gets half way."""
    site = site("single-hop")
    ballast = write(small_disk("disk", 32 * MIB) / "ballast", bytes(20 * MIB))
    site.edit("archive", 'dir = "in"', 'dir = "../disk/in"')
    file = write(site.root / "summit/out/a", 20_000_000)
    os.truncate(file, 20_000_000 + has_hole * MIB)
    sent = {"a": file.read_bytes()}
    site.start()
    site.await_said("summit", "No space left on device")
    site.stop("archive", signal.SIGKILL)
    staged = site.root.glob("disk/in/.xfer/*/*/0*")
    assert (sum(file.stat().st_blocks for file in staged) * 512 > 3 * MIB) == has_hole
    assert not site.files("disk/in") and not site.events("receipt", "archive")
    assert "No space left on device" in site.events("waiting", "archive")[0]["reason"]
    assert site.held("summit/out") == sent
    ballast.unlink()
    site.start("archive")
    site.await_freed()
    assert site.held("disk/in") == sent and len(site.events("received", "archive")) == 1
    wait_until(lambda: not list(site.root.glob("disk/in/.xfer/*/*")))


def test_f4_a_relays_disk_fills_in_the_middle_of_a_file(small_disk, site):
    ballast = write(small_disk("base", 40 * MIB) / "ballast", bytes(26 * MIB))
    site = site("two-sinks")
    site.edit("summit", '["archive", "mirror"]', '["archive"]')
    sent = {"a": site.put("summit/out/a", 20_000_000)}
    site.start("summit", "base")
    site.await_said("summit", "the spool is full")
    wait_until(lambda: list(site.root.glob("base/queue/archive/*.jar")))
    site.stop("base", signal.SIGKILL)
    jars = list(site.root.glob("base/queue/archive/*.jar"))
    assert len(jars) < 3 and site.nodes["base"].run("inspect", *jars).returncode == 0
    assert "the spool is full" in site.events("dropped", "base")[0]["reason"]
    assert site.held("summit/out") == sent and not site.events("receipt")
    ballast.unlink()
    site.start("base", "archive")
    site.await_freed()
    delivered_once(site, "archive", sent)


def test_f7_a_late_packet_of_the_old_version_does_not_overwrite_the_new(site):
    site = site("two-routes")
    site.edit("archive", 'dir = "in"', 'dir = "in"\nconflict = "replace"')
    site.start("summit", "north")
    site.put("summit/out/a", b"old")
    wait_until(lambda: list(site.root.glob("north/queue/*/*.jar")))
    site.stop("north")
    new = site.put("summit/out/a", b"the new one")
    site.start("south", "archive")
    site.await_files("summit/out", 0)
    for name in ("summit", "south"):
        site.stop(name)
    site.start("north")
    wait_until(lambda: not list(site.root.glob("north/queue/*/*.jar")))
    site.start("summit")
    wait_until(lambda: len(site.events("released", "archive")) == 2)
    assert site.held("archive/in") in ({"a": new}, {"a": new, "a.~1~": b"old"})


def test_a_weaker_rule_frees_the_disk_only_after_the_grace_and_logs_who_was_skipped(site):
    site = site("broadcast")
    site.start("summit", "base", "archive")
    sent = {"a": site.put("summit/out/a")}
    site.await_files("archive/in", 1)
    assert not site.events("satisfied")
    site.start("mirror")
    wait_until(lambda: site.events("satisfied"))
    assert site.files("summit/out")
    site.stop("summit")
    site.edit(
        "summit", 'name = "summit"', 'name = "summit"\nmin_free = "1000T"'
    )  # The disk runs short.
    site.start("summit")
    site.await_freed()
    assert site.held("archive/in") == site.held("mirror/in") == sent
    assert site.events("released")[0]["skipped"] == "cloud"


def test_the_grace_ends_by_itself_but_never_for_files_that_are_kept(site):
    site = site("broadcast")
    kept = (
        site.texts["summit"]
        .partition("[[watch]]")[2]
        .replace('"out"', '"kept"')
        .replace('"delete"', '"keep"')
    )
    site.configure("summit", f"{site.texts['summit']}[[watch]]{kept}".replace('"1d"', '"1s"'))
    site.start("summit", "base", "archive", "mirror")
    sent = {"k": site.put("summit/kept/k", b"kept")}
    site.await_files("mirror/in", 1)
    sent["a"] = site.put("summit/out/a")
    site.await_files("summit/out", 0)
    site.start("cloud")
    site.await_freed()
    assert site.held("archive/in") == site.held("mirror/in") == sent
    assert site.held("cloud/in") == {"k": b"kept"}


def test_f18_a_half_open_link_is_noticed_and_replaced(site):
    site = site("single-hop")
    proxy = site.proxy("summit", 7001)
    site.start()
    sent = {}

    def go_silent_in_the_middle_of(name):
        midway = proxy.passed[UP] + 10 * MIB
        proxy.hold(UP, midway)
        sent[name] = site.put(f"summit/out/{name}", 20 * MIB)
        wait_until(lambda: proxy.passed[UP] >= midway)
        proxy.silence()
        proxy.release()
        return time.time()

    silent_since = go_silent_in_the_middle_of("a")
    site.await_freed()
    noticed = site.events("disconnected")[0]
    assert "silent" in noticed["reason"]
    # It is documented as 15 s. The rest is for a busy machine.
    assert datetime.fromisoformat(noticed["time"]).timestamp() < silent_since + 25
    go_silent_in_the_middle_of("b")
    site.stop("summit", signal.SIGKILL)
    site.start("summit")
    site.await_freed()
    delivered_once(site, "archive", sent)


@pytest.mark.parametrize(
    ("node", "restarts"), [("base", False), ("base", True), ("summit", False), ("summit", True)]
)
def test_f20_a_truncated_packet_and_a_blocked_name_stop_no_other_file(site, node, restarts):
    site = site("two-sinks")
    site.edit("summit", '["archive", "mirror"]', '["archive"]')
    sent = {f"{number:02d}": site.put(f"summit/out/{number:02d}", 200_000) for number in range(100)}
    obstacle = site.root / "archive/in/00"
    obstacle.mkdir(parents=True)
    site.start(*{"summit", node})
    wait_until(lambda: len(list(site.root.glob(f"{node}/queue/archive/*.jar"))) == 3)
    if restarts:
        site.stop(node)
    jar = sorted(site.root.glob(f"{node}/queue/archive/*.jar"))[1]
    jar.write_bytes(jar.read_bytes()[:-1000])
    assert site.held("summit/out") == sent
    site.start(*(name for name in ("summit", "base", "archive") if name not in site.processes))
    site.await_files("summit/out", 1)
    assert "cut short" in site.events("dropped")[0]["reason"] and "Is a directory" in site.said(
        "summit"
    )
    assert site.held("archive/in") | site.held("summit/out") == sent and obstacle.is_dir()
    obstacle.rmdir()
    site.await_freed()
    assert site.held("archive/in") == sent


@pytest.mark.parametrize("finishes", [True, False])
def test_f21_a_late_attempt_on_another_route_changes_nothing(site, finishes):
    site = site("two-routes")
    late = site.proxy("north", 7003)
    late.hold(UP, 100_000)
    site.start("summit", "north", "archive")
    site.await_said("north", "archive: linked")
    sent = {"a": site.put("summit/out/a", 2 * MIB)}
    wait_until(lambda: late.passed[UP] >= 100_000)
    site.processes["north"].send_signal(signal.SIGSTOP)
    site.start("south")
    site.await_files("summit/out", 0)
    before = (site.root / "archive/in/a").stat()
    late.release() if finishes else late.cut()
    site.processes["north"].send_signal(signal.SIGCONT)
    wait_until(lambda: site.events("released", "north"))
    site.await_freed()
    after = (site.root / "archive/in/a").stat()
    assert (before.st_ino, before.st_ctime_ns) == (after.st_ino, after.st_ctime_ns)
    assert len(site.events("received", "archive")) == 1
    delivered_once(site, "archive", sent)


def test_a_file_arrives_once_though_another_of_its_packet_has_changed(site):
    site = site("two-sinks")
    site.edit("base", 'name = "base"', 'name = "base"\nspool = "memory"')
    receipts = site.proxy("base", 7002)
    receipts.hold(DOWN, 100_000)
    steady = site.put("summit/out/steady", 100_000)
    site.put("summit/out/rewritten", b"old")
    site.start("archive", "base")
    site.await_said("base", "archive: linked")
    site.start("summit")
    site.await_files("archive/in", 2)
    (site.root / "archive/in/steady").unlink()  # A consumer takes it.
    site.put("summit/out/rewritten", b"new")
    site.start("mirror")  # The packet cannot be made again for it.
    site.await_files("mirror/in", 2)
    assert any("withdrawn" in event for event in site.events("asked"))
    receipts.release()
    site.await_freed()
    assert site.held("mirror/in") == {"steady": steady, "rewritten": b"new"}
    assert site.held("archive/in") == {"rewritten": b"new", "rewritten.~1~": b"old"}


def test_a_cut_inside_a_packet_loses_only_what_was_in_flight(site):
    site = site("single-hop")
    proxy = site.proxy("summit", 7001, bytes_per_s=2e6)
    sent = {"a": site.put("summit/out/a", 6 * MIB)}
    site.start()
    for cut_at in (2, 4):
        wait_until(lambda cut_at=cut_at: proxy.passed[UP] > cut_at * MIB)
        proxy.cut()
    site.await_freed()
    assert site.held("archive/in") == sent and proxy.passed[UP] < 7.5 * MIB


def test_an_urgent_file_overtakes_bulk_data_inside_a_packet(site):
    site = site("single-hop")
    urgent = '[[watch]]\ndir = "urgent"\nto = "archive"\nsettle = "0s"\npriority = 9\n'
    site.configure("summit", site.texts["summit"].replace('7001"', '7001"\nrate = "200k"') + urgent)
    proxy = site.proxy("summit", 7001)
    site.put("summit/out/bulk", 150 * MIB)
    site.start()
    wait_until(lambda: proxy.passed[UP] > 100_000)
    alert = site.put("summit/urgent/alert", 100_000)
    site.await_files("archive/in", 1)
    assert proxy.passed[UP] < 8 * MIB and site.held("archive/in") == {"alert": alert}


def test_senders_to_one_sink_learn_nothing_of_each_other_but_a_monitor_does(site):
    texts = configurations("two-sinks")
    monitor = 'name = "noc"\n[peers.base]\nkey = "KEY OF base"\naddress = "127.0.0.1:7001"\n'
    site = site("two-sinks", ship=texts["summit"].replace("summit", "ship"), noc=monitor)
    for name in ("base", "archive", "mirror"):
        site.edit(name, "[peers.summit]", '[peers.ship]\nkey = "KEY OF ship"\n[peers.summit]')
    for name in ("archive", "mirror"):
        site.edit(
            name, 'dir = "in"\nfrom = ["summit"]', 'dir = "in/{from}"\nfrom = ["summit", "ship"]'
        )
    site.edit("base", "[peers.ship]", '[peers.noc]\nkey = "KEY OF noc"\n[peers.ship]')
    site.edit(
        "summit",
        "[peers.base]",
        'monitors = ["noc"]\n[peers.noc]\nkey = "KEY OF noc"\nvia = "base"\n[peers.base]',
    )
    site.start()
    for name in ("summit", "ship"):
        site.put(f"{name}/out/secret-of-{name}", name.encode())
        site.await_files(f"{name}/out", 0)
    wait_until(lambda: site.events("deleted", "noc"))
    sent = {"ship/secret-of-ship": b"ship", "summit/secret-of-summit": b"summit"}
    assert site.held("archive/in") == site.held("mirror/in") == sent
    assert ("archive", "receipt") in journey(site, "secret-of-summit", "noc")
    for name, other in (("summit", "ship"), ("ship", "summit"), ("noc", "ship")):
        stored = b"".join(file.read_bytes() for file in site.files(name) if file.is_file())
        assert f"secret-of-{other}".encode() not in stored and f" {other} ".encode() not in stored


def test_an_origin_without_an_inbox_is_told_so(site):
    site = site("two-sinks")
    site.edit("mirror", 'from = ["summit"]', 'from = ["base"]')
    site.start()
    site.put("summit/out/a")
    site.await_said("summit", "mirror: it has no inbox for summit")
    assert site.files("summit/out") and not site.files("mirror/in")


@pytest.mark.parametrize("spool", ["memory", "10M"])
def test_a_full_spool_holds_up_no_live_sink(site, spool):
    site = site("two-sinks")
    site.edit("base", 'name = "base"', f'name = "base"\nspool = "{spool}"')
    sent = night(site, 150 * MIB)
    site.start("summit", "base", "archive")
    wait_until(lambda: len(site.files("archive/in")) == len(sent))
    assert sum(jar.stat().st_size for jar in site.root.glob("base/queue/*/*.jar")) <= 10e6 * (
        spool != "memory"
    )
    site.start("mirror")
    site.await_freed()
    delivered_once(site, "mirror", sent)


def test_packets_nest_three_deep_and_a_parents_release_frees_its_children(site):
    site = site("nested-split")
    site.put("summit/out/a", 3 * MIB)
    site.start("summit", "north")  # Only this route nests three deep, so it must get a packet.
    wait_until(lambda: list(site.root.glob("north/queue/city/*.jar")))
    site.start("south")
    assert max(len(event.get("inherits", "").split(",")) for event in site.events("planned")) == 3
    jar = next(site.root.glob("[ns]o*th/queue/city/*.jar"))
    (packet,) = json.loads(site.nodes["summit"].run("inspect", "--json", jar).stdout)
    assert packet["names"][-1] == site.events("file")[0]["shipment"] and len(packet["names"]) == 3
    site.configure("summit", site.texts["summit"].partition("[[watch]]")[0])
    site.processes["summit"].send_signal(signal.SIGHUP)  # Its watch has gone, so it cancels.
    wait_until(lambda: not site.queued())
    assert site.files("summit/out")


def test_a_split_hop_survives_the_loss_of_its_far_end(site):
    site = site("nested-split")
    proxy = site.proxy("city", 7004)
    proxy.hold(UP, 12 * MIB)
    sent = night(site)
    site.start()
    wait_until(lambda: proxy.passed[UP] >= 12 * MIB)
    for name in ("archive", "city"):
        site.stop(name, signal.SIGKILL)
    proxy.cut()
    site.start("archive", "city")
    site.await_freed()
    delivered_once(site, "archive", sent)


@pytest.mark.parametrize("is_running", [True, False])
def test_send_goes_through_the_configured_relays(site, tmp_path, is_running):
    site = site("two-sinks")
    site.start("base", "archive", "mirror", *["summit"] * is_running)
    sent = {"d/a": write(tmp_path / "d/a", 20 * MIB).read_bytes()}
    arguments = ("send", "d", "--to", "archive", "--to", "mirror")
    result = site.nodes["summit"].run(*arguments, cwd=tmp_path)
    assert result.returncode == 0 and not result.stderr and "sent 1 file" in result.stdout
    assert site.held("archive/in") == site.held("mirror/in") == sent
    result = site.nodes["summit"].run(*arguments, "missing", "--move", cwd=tmp_path)
    assert "No such file" in one_line(result, 1) and not (tmp_path / "d").exists()


def test_a_split_hop_that_dies_gives_its_packets_to_another_route(site):
    site = site("two-routes")
    site.edit("summit", 'rate = "20M"', 'rate = "1M"\nsplit = "256KiB"')
    site.start("summit", "north", "archive")
    sent = {"a": site.put("summit/out/a", 20 * MIB)}
    wait_until(lambda: len(site.events("planned")) > 1)
    site.stop("north", signal.SIGKILL)
    site.start("south")
    site.await_files("summit/out", 0)
    assert site.held("archive/in") == sent


def test_a_dead_sink_beyond_a_split_hop_delays_no_other_at_a_relay_without_room(site):
    mirror = configurations("relay-chain")["archive"].replace("7002", "7003")
    site = site("relay-chain", mirror=mirror.replace("archive", "mirror").replace("city", "base"))
    peer = '[peers.mirror]\nkey = "KEY OF mirror"\n'
    site.edit("base", 'name = "base"', 'name = "base"\nspool = "memory"')
    site.edit(
        "base",
        'via = ["city"]',
        f'via = ["city"]\nsplit = "1MiB"\n{peer}address = "127.0.0.1:7003"',
    )
    site.edit("summit", "[[watch]]", f'{peer}via = ["base"]\n[[watch]]')
    site.edit("summit", 'to = ["archive"]', 'to = ["archive", "mirror"]')
    site.start("city", "base", "mirror", "summit")
    sent = {"a": site.put("summit/out/a", 150 * MIB)}
    site.await_files("mirror/in", 1)
    site.start("archive")
    site.await_files("summit/out", 0)
    assert site.held("archive/in") == site.held("mirror/in") == sent


def test_a_fork_after_the_first_hop_fails_over(site):
    texts = configurations("two-routes")
    summit = configurations("relay-chain")["summit"].replace("7001", "7004")
    base = (
        texts["summit"]
        .partition("[[watch]]")[0]
        .replace('"summit"', '"base"\nlisten = "127.0.0.1:7004"')
    )
    relays = {name: texts[name].replace("summit", "base") for name in ("north", "south")}
    site = site(
        "two-routes", summit=summit, base=f'{base}[peers.summit]\nkey = "KEY OF summit"', **relays
    )
    site.proxy("north", 7003).close()
    site.start("summit", "base", "north", "archive")
    sent = {"a": site.put("summit/out/a")}
    wait_until(lambda: list(site.root.glob("north/queue/*/*.jar")))
    site.start("south")
    site.await_freed()
    assert site.held("archive/in") == sent


def test_bulk_data_avoids_a_route_with_a_thin_link_further_on(site):
    site = site("two-routes")
    site.edit("north", '7003"', '7003"\nmin_priority = 8')
    site.start()
    wait_until(lambda: site.said("archive").count("linked") == 2)
    sent = {"a": site.put("summit/out/a", 40 * MIB)}
    site.await_freed()
    assert site.held("archive/in") == sent


def test_a_fallback_may_store_and_forward_too(site):
    site = site("two-routes")
    site.edit("summit", 'via = ["north", "south"]', 'via = ["north"]\nfallback = ["south"]')
    site.proxy("north", 7003).close()
    site.start("summit", "north", "south")
    sent = {}

    def has_fallen_back():
        name = str(len(sent))
        sent[name] = site.put(f"summit/out/{name}", 100)
        time.sleep(0.5)
        return list(site.root.glob("south/queue/*/*.jar"))

    wait_until(has_fallen_back)
    site.start("archive")
    site.await_freed()
    assert site.held("archive/in") == sent


def test_a_relay_keeps_its_queue_while_the_sink_cannot_take_it(site):
    site = site("two-sinks")
    first, inbox = site.proxy("summit", 7001), site.root / "archive/in"
    site.start()
    inbox.rename(site.root / "away")
    sent = {"a": site.put("summit/out/a", 20 * MIB)}
    wait_until(lambda: len(site.events("waiting")) > 6)
    (site.root / "away").rename(inbox)
    site.await_freed()
    assert site.held("archive/in") == sent and first.passed[UP] < 22 * MIB


def test_a_relay_taken_out_of_the_route_still_frees_what_it_holds(site):
    site = site("two-routes")
    site.edit("summit", '["north", "south"]', '["north"]')
    site.proxy("north", 7003).close()
    site.start()
    sent = {"a": site.put("summit/out/a")}
    wait_until(lambda: list(site.root.glob("north/queue/*/*.jar")))
    site.edit("summit", '["north"]', '["south"]')
    site.processes["summit"].send_signal(signal.SIGHUP)
    site.await_freed()
    assert site.held("archive/in") == sent


def test_an_origin_set_up_anew_passes_a_relay_that_does_not_list_it(site):
    site = site("relay-chain")
    site.start()
    sent = {"a": site.put("summit/out/a", 100)}
    site.await_freed()
    site.stop("summit")
    shutil.rmtree(site.root / "summit")
    site.keys["summit"] = site.nodes["summit"].run("init", "summit").stdout.strip()
    for name, text in site.texts.items():
        site.configure(name, text)
    for name in ("base", "archive"):
        site.processes[name].send_signal(signal.SIGHUP)
    site.start("summit")
    sent["b"] = site.put("summit/out/b", 100)
    site.await_freed()
    assert site.held("archive/in") == sent


def test_a_delayed_deletion_goes_on_without_a_dead_sink_however_large_the_file(site):
    site = site("two-sinks")
    site.edit(
        "summit", 'after = "delete"', 'after = { delete = "3s" }\nrelease = "archive"\ngrace = "1s"'
    )
    site.edit("base", 'name = "base"', 'name = "base"\nspool = "memory"')
    site.start("summit", "base", "archive")
    sent = {"a": site.put("summit/out/a", 120 * MIB)}
    site.await_freed()
    assert site.held("archive/in") == sent
